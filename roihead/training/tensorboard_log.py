"""Writes a run's losses, APs and pictures for TensorBoard."""

import importlib.util
import itertools
import math
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from ..data.drawing import draw
from ..data.images import open_image
from ..evaluation.evaluator import MatchedImage
from ..structures.annotation import IOU_TYPES
from ..structures.bands import Bands

_MAX_LOGGED_STEPS = 2000  # a longer run logs only every so many steps
_PICTURES = 4
_PICTURE_SIDE = 640
_FLUSH_SECONDS = 10


def uses_tensorboard(choice: bool | None) -> bool:
    """Tells whether a run logs to TensorBoard. By default it does if that is installed."""
    is_installed = importlib.util.find_spec("tensorboard") is not None
    if choice and not is_installed:
        raise ImportError("--tensorboard needs tensorboard. Run pip install tensorboard")
    return is_installed if choice is None else choice


class TensorBoardLog:
    """One event file. TensorBoard hides what a killed run had logged after `first_step`. Call `close` at the end."""

    def __init__(self, folder: Path, first_step: int, steps: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # An absolute path cannot be taken for the address of a remote file system.
        self._writer = SummaryWriter(str(folder.absolute()), purge_step=first_step + 1, flush_secs=_FLUSH_SECONDS)
        self._interval = math.ceil(steps / _MAX_LOGGED_STEPS)

    def add_step(self, step: int, metrics: Mapping[str, float]) -> None:
        if step % self._interval == 0:
            self._add_scalars(step, {f"step/{name}": value for name, value in metrics.items()})

    def add_validation(self, record: Mapping[str, float]) -> None:
        """Logs a row of the history: the mean losses since the last row, and the scores."""
        scalars = {_tag_of(name): value for name, value in record.items() if name not in ("step", "lr")}
        self._add_scalars(int(record["step"]), scalars)

    def add_pictures(self, step: int, examples: Iterable[MatchedImage], bands: Bands, min_score: float) -> None:
        """Logs the first few validation images, with their detections."""
        for number, example in enumerate(itertools.islice(examples, _PICTURES), start=1):
            image = open_image(example.sample.path, bands, windowed=True)
            detections = example.detections[example.detections.scores >= min_score]
            picture = draw(image, detections, fit=_PICTURE_SIDE if max(image.size) > _PICTURE_SIDE else None)
            self._writer.add_image(f"detections/{number}", np.asarray(picture), step, dataformats="HWC")
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def _add_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        for tag, value in scalars.items():
            if math.isfinite(value):  # a GPU's first losses have not been read yet
                self._writer.add_scalar(tag, value, step)


def _tag_of(name: str) -> str:
    if name in IOU_TYPES:
        return f"AP/{name}"
    return f"losses/{name}" if name.startswith("loss") else f"validation/{name}"
