"""The options of a Predictor, which are all that it needs to open its file again in another process."""

import dataclasses
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..structures.mask_forms import MASK_FORMS
from ..structures.metadata import Metadata
from ..structures.selection import Classes, ScoreThresholds
from .runners import RunnerOptions
from .runners.onnx import PROVIDERS


@dataclass(frozen=True)
class PredictorOptions:
    """The arguments of `Predictor`, whose docstring explains each of them."""

    path: Path
    masks: str | None
    provider: str | None
    score_thresh: ScoreThresholds | None
    classes: Classes | None
    nms_thresh: float | None
    device: int | str | None
    bgr: bool
    on_device: bool
    cuda_graphs: bool
    batch_size: int
    threads: int | None
    tile: int | None
    overlap: float
    bands: Sequence[int] | None
    value_range: Sequence[float] | None

    def __post_init__(self) -> None:
        if self.batch_size < 1 or (self.threads is not None and self.threads < 1):
            raise ValueError("batch_size and threads must be at least 1")
        if self.masks not in (None, *MASK_FORMS):
            raise ValueError(f"masks must be one of {', '.join(MASK_FORMS)}, not {self.masks!r}")
        if self.provider not in (None, *PROVIDERS):
            raise ValueError(f"provider must be one of {', '.join(PROVIDERS)}, not {self.provider!r}")
        if self.nms_thresh is not None and not 0 <= self.nms_thresh <= 1:
            raise ValueError(f"a threshold must be within 0..1, not {self.nms_thresh}")

    def override(self, metadata: Metadata) -> Metadata:
        """Replaces the file's tile, bands and range by any that the user gave."""
        changes: dict[str, Any] = {}
        if self.tile is not None:
            changes["tile"] = self.tile
        if self.bands is not None:
            changes["bands"] = np.asarray(self.bands).tolist()
        if self.value_range is not None:
            changes["value_range"] = np.asarray(self.value_range).tolist()
        return dataclasses.replace(metadata, **changes)

    def for_runner(self) -> RunnerOptions:
        """Works out the provider and the GPU that `device` implies."""
        if self.device is None:
            return RunnerOptions(self.provider, gpu_index=None, cuda_graphs=self.cuda_graphs, threads=self.threads)
        match = re.fullmatch(r"cpu|cuda|(?:cuda:)?(?P<index>[0-9]+)", str(self.device))
        if not match:
            raise ValueError(f"device must be a GPU's number, such as 1 or 'cuda:1', or 'cpu', not {self.device!r}")
        provider = "cpu" if match[0] == "cpu" else "cuda"
        if self.provider not in (None, provider):
            raise ValueError(f"the device {self.device!r} contradicts the provider {self.provider!r}")
        gpu_index = int(match["index"]) if match["index"] else None
        return RunnerOptions(provider, gpu_index, self.cuda_graphs, self.threads)


def thread_count(requested: int | None) -> int | None:
    """Returns the requested number of CPU threads, or else that of OMP_NUM_THREADS, or None for one on each core."""
    if requested is not None:
        return requested
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()  # a list is for nested regions
    if not outermost.isdecimal():
        return None
    return min(int(outermost), len(os.sched_getaffinity(0))) or None
