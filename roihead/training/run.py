"""A run that is ready to start: its loop of steps, validations and checkpoints, and its export."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torchvision.ops import FrozenBatchNorm2d

from ..data.sample_reader import print_problem
from ..detector.designs import DESIGNS
from ..evaluation.metrics import Metrics
from ..evaluation.report_files import PAGE_NAME
from ..export.graph.onnx_file import export_onnx, hide_exporter_warnings
from ..models.kept_weights import lend_mask_weights
from ..models.sources import ModelSource
from ..models.spec import SPEC_KEY, ModelSpec
from ..structures.annotation import IOU_TYPES
from ..structures.bands import Bands
from ..structures.dataset import Sample, list_some
from .batches import Batches
from .callbacks import Callback, Event, EventName
from .config import Settings
from .interrupts import deferring_interrupt
from .loading import load_batches
from .processes import Processes
from .progress import Progress
from .run_folder import RunFolder
from .schedule import attribute_scores, validation_steps
from .tensorboard_log import TensorBoardLog
from .thresholds import choose_thresholds
from .trainer import Trainer
from .validation import Validation, Validator

_SECONDS_BETWEEN_SAVES = 300
_GPU_STEPS_BETWEEN_VOTES = 20  # asking the other processes whether to stop makes a GPU wait


@dataclass
class Run:
    """What `prepare_run` returns. Nothing has been written yet."""

    settings: Settings
    spec: ModelSpec
    source: ModelSource
    trainer: Trainer
    batches: Batches
    validation_samples: list[Sample]
    bands: Bands
    folder: RunFolder
    processes: Processes
    workers: int
    was_finished: bool  # whether it is resumed after its last step
    callbacks: Sequence[Callback] = ()
    logs_to_tensorboard: bool = False
    _tensorboard: TensorBoardLog | None = field(default=None, init=False)
    _best_validation: Validation | None = field(default=None, init=False)  # unless it was before a resume
    _is_asked_to_stop: bool = field(default=False, init=False)  # by a callback

    @property
    def class_names(self) -> list[str]:
        """The names by label, with the background's."""
        return self.spec.names_by_label(self.trainer.model.roi_heads.background_last)

    def train(self) -> dict[str, float]:
        """Takes the remaining steps, and returns the best validation's AP by IoU type.

        Ctrl-C ends the step, writes the checkpoint, and then raises `KeyboardInterrupt`.
        """
        with (
            self.folder.hold(),
            self.source.extend_import_path(),
            self.processes.process_group(),
            hide_exporter_warnings(),
            deferring_interrupt() as interrupted,
        ):
            if self.processes.is_main:
                self.folder.begin(self.settings, self.spec)
            self._save()
            if not self.trainer.has_finished:
                self._take_steps(interrupted)
            best = self.trainer.best_record() if self.trainer.history else {}
            self._notify("end", best)
        return {name: best[name] for name in IOU_TYPES if name in best}

    def export(self) -> None:
        """Writes the best weights so far, alone and as model.onnx. A finished run also gets its report.

        A run that is resumed after it had finished keeps those of the files that it has.
        """
        if not self.processes.is_main:
            return
        trainer = self.trainer
        self._lend_mask_weights()
        trainer.keep_latest_if_unscored()
        trainer.ema_model.load_state_dict(trainer.best_weights)
        background_last = trainer.model.roi_heads.background_last
        trainer.ema_model.class_thresholds = self.spec.thresholds_by_label(background_last)
        with self.source.extend_import_path(), hide_exporter_warnings():
            if not (self.was_finished and self.folder.weights.exists()):
                self.folder.write_weights(trainer.best_weights, self._checkpoint_notes())
            if self.was_finished and self.folder.onnx.exists():
                self.processes.print(f"The run had finished, so {self.folder.onnx} stays as it is")
            else:
                self._write_onnx()
            if not trainer.has_finished:
                self.processes.print(f"The run stopped after step {trainer.step:,}. --resume goes on with it")
            elif not (self.was_finished and (self.folder.report / PAGE_NAME).exists()):
                self._write_report()

    def export_if_trained(self) -> None:
        """Exports an interrupted run, if it has weights that are worth it."""
        if self.trainer.history or (self.trainer.step > 0 and self.trainer.loss_log.is_finite()):
            self.processes.print("Exporting the best model so far. Ctrl-C again skips that")
            self.export()

    def validate(self) -> Validation:
        """Scores the averaged weights. Each process takes its share of the images."""
        processes = self.processes
        self._lend_mask_weights()
        samples = self.validation_samples[processes.rank :: processes.world_size]
        share = self._validator().score(samples, progress=processes.is_main)
        if not processes.is_main:
            share.examples.clear()
        return Validation.join(processes.all_gather(share))

    def _lend_mask_weights(self) -> None:
        head = self.trainer.ema_model.roi_heads
        lend_mask_weights(head, self.spec.class_names, self.spec.classes_without_masks or ())

    def _validator(self) -> Validator:
        return Validator(self.trainer.ema_model, self.class_names, self.validation_samples, self.processes.device)

    def _write_onnx(self) -> None:
        with self.folder.write_onnx() as draft:
            export_onnx(self.trainer.ema_model, draft, class_names=self.class_names)
        if not self.trainer.history:
            self.processes.print(f"Wrote {self.folder.onnx}, from step {self.trainer.step:,}, before any validation")
            return
        best = self.trainer.best_record()
        self.processes.print(f"Wrote {self.folder.onnx}, from step {best['step']:,}: {_describe_scores(best)}")
        if self.spec.class_thresholds:
            pairs = zip(self.spec.class_names, self.spec.class_thresholds, strict=True)
            self.processes.print(f"Score thresholds: {list_some(f'{name} {score:.2f}' for name, score in pairs)}")

    def _write_report(self) -> None:
        """Writes the report of `roihead eval`. The averaged model must hold the best weights."""
        with self.processes.select_device():
            validator = self._validator()
            validation = self._best_validation or validator.score(self.validation_samples, progress=True)
            try:
                with self.folder.report_folder() as folder:
                    report = validator.write_report(
                        validation, folder, self.folder.onnx.name, self.settings.data, self.spec.class_names
                    )
            except OSError as error:  # the model is written, and `roihead eval` can make the report elsewhere
                print_problem(f"the report is not written: {error}")
                return
        self.processes.print(
            "Best F1: {f1:.3f}, with precision {precision:.3f} and recall {recall:.3f}".format(**report.best_f1),
            f"Open {self.folder.report / PAGE_NAME} in a browser",
        )

    def _take_steps(self, interrupted: threading.Event) -> None:
        trainer = self.trainer
        steps = self.settings.steps
        module = trainer.wrap_model()
        validated_steps = validation_steps(steps)
        last_saved = time.monotonic()
        with contextlib.ExitStack() as stack:
            stack.callback(trainer.release_graphs)
            progress = stack.enter_context(contextlib.closing(Progress(trainer.step, steps, self.processes)))
            if self.logs_to_tensorboard and self.processes.is_main:
                self._tensorboard = TensorBoardLog(self.folder.tensorboard, trainer.step, steps)
                stack.callback(self._tensorboard.close)

            for batch in load_batches(self.batches, trainer, self.workers):
                lr = trainer.lr()
                trainer.take_step(module, batch)
                self._record_step(lr, progress)
                is_validated = trainer.step in validated_steps
                if is_validated:
                    self._record_validation(progress)
                must_stop = trainer.has_finished or self._agree_to_stop(interrupted, is_validated)
                if trainer.has_finished and self.processes.is_main:
                    self.folder.remove_exports()
                if must_stop or is_validated or time.monotonic() > last_saved + _SECONDS_BETWEEN_SAVES:
                    self._save()
                    last_saved = time.monotonic()
                if must_stop:
                    break
        trainer.loss_log.check()
        if trainer.has_finished and trainer.step < steps:
            self.processes.print(f"Stopping early, since the AP has not risen in {self.settings.patience} validations")

    def _agree_to_stop(self, interrupted: threading.Event, is_validated: bool) -> bool:
        """Tells whether Ctrl-C or a callback has stopped any process. All processes must call it at every step."""
        processes = self.processes
        would_wait = processes.on_gpu and processes.world_size > 1 and not is_validated
        if would_wait and self.trainer.step % _GPU_STEPS_BETWEEN_VOTES:
            return False
        votes = processes.all_gather((interrupted.is_set(), self._is_asked_to_stop))
        if any(is_interrupted for is_interrupted, _ in votes):
            interrupted.set()
        return any(map(any, votes))

    def _notify(self, name: EventName, metrics: Mapping[str, float]) -> None:
        """Calls the callbacks, in the main process."""
        if not self.processes.is_main:
            return
        for callback in self.callbacks:
            event = Event(name, self.trainer.step, self.settings.steps, dict(metrics), self.trainer.ema_model)
            if callback(event) is True:
                self._is_asked_to_stop = True

    def _record_step(self, lr: float, progress: Progress) -> None:
        metrics = {"loss": self.trainer.loss_log.latest, "lr": lr}
        progress.advance(metrics["loss"])
        if self._tensorboard:
            self._tensorboard.add_step(self.trainer.step, metrics)
        self._notify("step", metrics)

    def _record_validation(self, progress: Progress) -> None:
        """Validates, and keeps the classes' thresholds if these weights are the best so far."""
        trainer = self.trainer
        trainer.loss_log.check()
        validation = self._validate_beside_graphs()
        metrics = Metrics(validation.matches)
        record = trainer.record_validation(metrics.ap() | metrics.attribute_scores())
        if trainer.best_record() is record:
            thresholds = choose_thresholds(metrics, self.spec.class_names, trainer.model.roi_heads.score_thresh)
            self.spec = dataclasses.replace(self.spec, class_thresholds=thresholds)
            self._best_validation = validation
        line = f"Step {trainer.step:,}: loss {record['loss']:.3f}, {_describe_scores(record)}"
        self.processes.print(line if trainer.has_finished else f"{line}, {progress.time_left()}")
        if self._tensorboard:
            self._tensorboard.add_validation(record)
            examples = validation.examples.values()
            self._tensorboard.add_pictures(trainer.step, examples, self.bands, metrics.best_f1().threshold)
        self._notify("validation", record)

    def _validate_beside_graphs(self) -> Validation:
        """Validates. The steps' CUDA graphs keep their memory to themselves, and are given up if it is needed."""
        if self.trainer.has_graphs:
            with contextlib.suppress(torch.OutOfMemoryError):
                return self.validate()
            self.trainer.release_graphs()
            self.processes.print("Validation needs the memory of the CUDA graphs, so the steps are eager from here on")
        return self.validate()

    def _save(self) -> None:
        """Writes the checkpoint, unless a step has diverged. The log stops the run within a few steps of that."""
        if self.processes.is_main and self.trainer.loss_log.is_finite():
            self.folder.save(self.trainer.state_dict() | self._checkpoint_notes(), self.trainer.history)

    def _checkpoint_notes(self) -> dict[str, Any]:
        """Returns what a checkpoint holds beside the trainer's state."""
        layers = self.trainer.model.backbone.modules()
        norms = [layer for layer in layers if isinstance(layer, FrozenBatchNorm2d | torch.nn.BatchNorm2d)]
        return {
            "roihead_format": _oldest_format(self.spec),
            SPEC_KEY: dataclasses.asdict(self.spec),
            "settings": dataclasses.asdict(self.settings),
            "class_names": self.class_names,
            "keypoint_names": self.spec.keypoint_names,
            "frozen_norm_eps": norms[0].eps if norms else None,
        }


def _oldest_format(spec: ModelSpec) -> int:
    """Returns the oldest format whose readers can build this model, so that older releases open all that they can."""
    if spec.source in DESIGNS:
        return 3
    return 2 if spec.mean or spec.oriented else 1


def _describe_scores(record: Mapping[str, float]) -> str:
    scores = {f"{word} AP": record[name] for name, word in IOU_TYPES.items() if name in record}
    return ", ".join(f"{name} {score:.3f}" for name, score in (scores | attribute_scores(record)).items())
