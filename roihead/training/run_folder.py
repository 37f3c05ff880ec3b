"""The files of a run."""

import csv
import dataclasses
import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .._files import DRAFT_PREFIX, atomic_write
from ..evaluation.plots import plot_history
from ..models.spec import SPEC_KEY, ModelSpec
from ..upgrades import check_format
from .config import Settings


class RunFolder:
    """A run's output folder, with its checkpoint, settings, metrics and ONNX file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoint = path / "checkpoint.pth"
        self.onnx = path / "model.onnx"

    def checkpoint_to_resume(self, resume: bool) -> dict[str, Any] | None:
        """Returns the checkpoint to go on from, or None to start. Raises if starting would replace someone's work."""
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"{self.path} is a file. Give a folder with -o")
        if not self.checkpoint.exists():
            if self.onnx.exists():
                raise FileExistsError(f"{self.onnx} would be replaced. Give another folder with -o")
            return None
        problem = f"{self.checkpoint} is damaged, or not from `roihead train`"
        try:
            checkpoint = torch.load(self.checkpoint, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged file can raise nearly anything
            raise ValueError(problem) from error
        if not isinstance(checkpoint, dict) or not checkpoint.keys() >= {"roihead_format", SPEC_KEY}:
            raise ValueError(problem)
        check_format(self.checkpoint, checkpoint["roihead_format"])
        if resume:
            return checkpoint
        # A checkpoint from before the first step holds no work, so a new run may replace it.
        if checkpoint["last"]["step"] > 0:
            raise FileExistsError(f"{self.path} holds a run. Pass --resume, or another folder with -o")
        return None

    def begin(self, settings: Settings, spec: ModelSpec) -> None:
        """Makes the folder, removes the drafts of a run that was killed, and writes settings.json."""
        self.path.mkdir(parents=True, exist_ok=True)
        for old_draft in self.path.glob(f"{DRAFT_PREFIX}*"):
            shutil.rmtree(old_draft)
        contents = dataclasses.asdict(settings) | {"plan": dataclasses.asdict(spec)}
        with atomic_write(self.path / "settings.json") as draft:
            draft.write_text(json.dumps(contents, indent=2), encoding="utf-8")

    def save(self, checkpoint: Mapping[str, Any], history: Sequence[Mapping[str, float]]) -> None:
        """Writes the checkpoint and, once there has been a validation, the table and the plot of the metrics."""
        with atomic_write(self.checkpoint) as draft, draft.open("wb") as file:
            torch.save(checkpoint, file)
        if history:
            with atomic_write(self.path / "metrics.csv") as draft, draft.open("w", newline="") as table:
                writer = csv.DictWriter(table, list(history[-1]))
                writer.writeheader()
                writer.writerows(history)
            plot_history(history, self.path / "metrics.png")
