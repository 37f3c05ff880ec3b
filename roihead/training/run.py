"""A run's settings, and its folder."""

import csv
import dataclasses
import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .._files import DRAFTS, atomic_write
from ..evaluation.plots import plot_metrics
from ..models.spec import KEY
from ..upgrades import FORMAT_VERSION, UnsupportedFormatError


@dataclass(frozen=True)
class Settings:
    """All that decides a run's result. `train` explains those that a user gives."""

    data: str
    model: str
    weights: str | None
    steps: int
    batch: int
    lr: float
    size: int | None
    tile: int | None
    bands: list[int] | None
    value_range: list[float] | None
    flips: str
    amp: str
    seed: int
    processes: int
    labels: str  # a digest of what was read
    ignore: list[str] | None = None
    detectron2: str | None = None
    oriented: bool = False
    rotation: float = 0


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder, self.checkpoint, self.model = folder, folder / "checkpoint.pth", folder / "model.onnx"

    def stored(self, resume: bool) -> dict[str, Any] | None:
        """The checkpoint to go on from. A run that was killed before its first one starts again."""
        if self.folder.exists() and not self.folder.is_dir():
            raise NotADirectoryError(f"{self.folder} is a file. Give a folder with -o")
        if not self.checkpoint.exists():
            if self.model.exists():
                raise FileExistsError(f"{self.model} would be replaced. Give another folder with -o")
            return None
        try:
            stored: dict[str, Any] = torch.load(self.checkpoint, map_location="cpu", weights_only=True)
            version, _ = stored["roihead_format"], stored[KEY]
        except Exception as error:  # a damaged file can raise nearly anything
            raise ValueError(f"{self.checkpoint} is damaged, or not from `roihead train`") from error
        if version not in range(1, FORMAT_VERSION + 1):
            raise UnsupportedFormatError(self.checkpoint, version)
        if not resume and stored["last"]["step"]:
            raise FileExistsError(f"{self.folder} holds a run. Pass --resume, or another folder with -o")
        return stored if resume else None  # one that never took a step is replaced

    def begin(self, settings: Settings, notes: Mapping[str, Any]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        for draft in self.folder.glob(f"{DRAFTS}*"):  # of a run that was killed
            shutil.rmtree(draft)
        with atomic_write(self.folder / "settings.json") as draft:
            draft.write_text(
                json.dumps(dataclasses.asdict(settings) | {"plan": notes[KEY]}, indent=2), encoding="utf-8"
            )

    def save(self, state: Mapping[str, Any], rows: Sequence[Mapping[str, float]]) -> None:
        with atomic_write(self.checkpoint) as draft, draft.open("wb") as file:
            torch.save(state, file)
        if rows:
            with atomic_write(self.folder / "metrics.csv") as draft, draft.open("w", newline="") as table:
                writer = csv.DictWriter(table, list(rows[-1]))
                writer.writeheader()
                writer.writerows(rows)
            plot_metrics(rows, self.folder / "metrics.png")
