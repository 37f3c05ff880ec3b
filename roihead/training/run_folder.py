"""The files of a run."""

import contextlib
import csv
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .._output_folder import OutputFolder
from ..data.sample_reader import print_problem
from ..evaluation.plots import plot_history
from ..models.spec import SPEC_KEY, ModelSpec
from ..models.weights_file import write_weights
from ..upgrades import check_format
from .config import Settings
from .schedule import has_finished

_CHECKPOINT = "checkpoint.pth"
_ONNX = "model.onnx"
_WEIGHTS = "model.safetensors"
_SETTINGS = "settings.json"
_TABLE = "metrics.csv"
_PLOT = "metrics.png"


class RunFolder:
    """A run's output folder, with its checkpoint, settings, metrics, exported model and report.

    Args:
        path: the folder.
        is_writer: whether this is the one process of the run that writes to the folder. The others only read.
    """

    def __init__(self, path: Path, is_writer: bool = True) -> None:
        self.path = path
        self.checkpoint = path / _CHECKPOINT
        self.onnx = path / _ONNX
        self.weights = path / _WEIGHTS
        self.report = path / "report"
        self.tensorboard = path / "tensorboard"
        self._is_writer = is_writer
        self._output = OutputFolder(path, "train", earlier="keep")
        self._is_held = False
        self._inherited: list[str] = []  # the run's files that the folder's record may not list

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        """Keeps other jobs out of the folder, or raises if one is there. The blocks may be nested."""
        if self._is_held or not self._is_writer:
            yield
            return
        with self._output:
            self._is_held = True
            try:
                yield
            finally:
                self._is_held = False

    def checkpoint_to_resume(self, resume: bool) -> dict[str, Any] | None:
        """Returns the checkpoint to go on from, or None to start. Raises if the run would replace someone's work."""
        with self.hold():
            checkpoint = self._read_checkpoint() if self.checkpoint.exists() else None
            # A checkpoint from before the first step holds no work, so a new run may replace it.
            if checkpoint and checkpoint["last"]["step"] > 0 and not resume:
                raise FileExistsError(f"{self.path} holds a run. Pass --resume, or another folder with -o")
            if self._is_writer:
                self._check_files(checkpoint)
        return checkpoint if resume else None

    def begin(self, settings: Settings, spec: ModelSpec) -> None:
        """Writes settings.json."""
        self._output.adopt(self._inherited)
        contents = dataclasses.asdict(settings) | {"plan": dataclasses.asdict(spec.without_digests())}
        with self._output.write(_SETTINGS) as draft:
            draft.write_text(json.dumps(contents, indent=2), encoding="utf-8")

    def save(self, checkpoint: Mapping[str, Any], history: Sequence[Mapping[str, float]]) -> None:
        """Writes the checkpoint and, once there has been a validation, the table and the plot of the metrics."""
        with self._advice_to_resume():
            with self._output.write(_CHECKPOINT) as draft:
                _save_checkpoint(checkpoint, draft)
            try:
                if history:
                    self._save_metrics(history)
            except FileExistsError as error:  # a table that the user has edited is no reason to end the run
                print_problem(f"the metrics are not updated: {error}")

    @contextlib.contextmanager
    def write_onnx(self) -> Iterator[Path]:
        """Yields the draft of model.onnx."""
        with self.hold(), self._advice_to_resume(), self._output.write(_ONNX) as draft:
            yield draft

    def write_weights(self, weights: Mapping[str, torch.Tensor], notes: Mapping[str, Any]) -> None:
        """Writes model.safetensors."""
        with self.hold(), self._advice_to_resume(), self._output.write(_WEIGHTS) as draft:
            write_weights(draft, weights, notes)

    def remove_exports(self) -> None:
        """Removes the model files that an interrupted run left, so that they cannot pass for the finished run's."""
        for name in (_ONNX, _WEIGHTS):
            if self._output.wrote(name):
                (self.path / name).unlink()

    def report_folder(self) -> OutputFolder:
        """Returns the report's subfolder. It is a folder of `roihead eval`, which may write there again."""
        return OutputFolder(self.report, "eval", report=print_problem)

    def _read_checkpoint(self) -> dict[str, Any]:
        problem = f"{self.checkpoint} is damaged, or not from `roihead train`. Move it, or give another folder with -o"
        try:
            checkpoint = torch.load(self.checkpoint, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged file can raise nearly anything
            raise ValueError(problem) from error
        if not isinstance(checkpoint, dict) or "roihead_format" not in checkpoint:
            raise ValueError(problem)
        check_format(self.checkpoint, checkpoint["roihead_format"])
        if not checkpoint.keys() >= {SPEC_KEY, "settings", "last"}:
            raise ValueError(problem)
        return checkpoint

    def _check_files(self, checkpoint: Mapping[str, Any] | None) -> None:
        """Raises if the run would write over a file that is neither this checkpoint's nor to be left alone."""
        names = [_SETTINGS, _TABLE, _PLOT, _ONNX, _WEIGHTS]
        if checkpoint is None:
            for name in (_ONNX, _WEIGHTS, _TABLE, _PLOT):  # they may be all that is left of an earlier run
                if (self.path / name).exists():
                    raise FileExistsError(f"{self.path / name} would be replaced. Give another folder with -o")
        else:
            self._inherited = [_CHECKPOINT]
            # A run that was copied without the folder's record, or that began with none, is known by its settings.
            if not self._output.files() and self._has_settings_of(checkpoint):
                self._inherited += [_SETTINGS, _TABLE, _PLOT] if checkpoint["metrics"] else [_SETTINGS]
            settings = checkpoint["settings"]
            step = checkpoint["last"]["step"]
            if has_finished(step, settings["steps"], checkpoint["metrics"], settings.get("patience")):
                names = [_SETTINGS, _TABLE, _PLOT]  # a finished run keeps the model files that it has
        self._output.check(name for name in names if name not in self._inherited)

    def _has_settings_of(self, checkpoint: Mapping[str, Any]) -> bool:
        try:
            return bool(json.loads((self.path / _SETTINGS).read_bytes())["labels"] == checkpoint["settings"]["labels"])
        except (OSError, ValueError, KeyError, TypeError):
            return False

    def _save_metrics(self, history: Sequence[Mapping[str, float]]) -> None:
        with self._output.write(_TABLE) as draft, draft.open("w", newline="", encoding="utf-8") as table:
            writer = csv.DictWriter(table, list(history[-1]))
            writer.writeheader()
            writer.writerows(history)
        with self._output.write(_PLOT) as draft:
            plot_history(history, draft)

    @contextlib.contextmanager
    def _advice_to_resume(self) -> Iterator[None]:
        """Adds to a system error, such as a full disk, that the run's work is safe."""
        try:
            yield
        except OSError as error:
            if not error.errno or not self.checkpoint.exists():
                raise
            raise OSError(
                f"cannot write {error.filename}: {error.strerror}. The last checkpoint is kept, and --resume goes on "
                "from it"
            ) from error


def _save_checkpoint(checkpoint: Mapping[str, Any], path: Path) -> None:
    with path.open("wb") as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:
            # After a failed write torch still tries to finish the archive, and that error hides the cause.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise
