"""A run that is ready to start: its loop of steps, validations and checkpoints, and its export."""

import contextlib
import dataclasses
import itertools
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader
from torchvision.ops import FrozenBatchNorm2d
from tqdm import tqdm

from ..data.images.source import ImageError
from ..data.sample_reader import SampleReader
from ..evaluation.evaluator import Evaluator
from ..evaluation.metrics import Metrics
from ..export.graph.inputs import describe
from ..export.graph.onnx_file import export_onnx, hide_exporter_warnings
from ..export.torch_predictor import TorchPredictor
from ..models.sources import ModelSource
from ..models.spec import SPEC_KEY, ModelSpec
from ..structures.annotation import IOU_TYPES
from ..structures.dataset import Sample, list_some
from .batches import Batches
from .config import Settings
from .padded_batches import PaddedBatches
from .processes import Processes
from .run_folder import RunFolder
from .thresholds import choose_thresholds
from .trainer import Trainer

_VALIDATIONS = 10
_MIN_STEPS_BETWEEN_VALIDATIONS = 10  # a shorter run validates only halfway and at its end
_SECONDS_BETWEEN_SAVES = 300


@dataclass
class Run:
    """What `prepare_run` returns. Nothing has been written yet."""

    settings: Settings
    spec: ModelSpec
    source: ModelSource
    trainer: Trainer
    batches: Batches
    validation_samples: list[Sample]
    folder: RunFolder
    processes: Processes
    workers: int
    keypoint_names: list[str]
    was_finished: bool  # whether it is resumed after its last step

    @property
    def class_names(self) -> list[str]:
        """The names by label, with the background's."""
        return self.spec.names_by_label(self.trainer.model.roi_heads.background_last)

    def train(self) -> dict[str, float]:
        """Takes the remaining steps, and returns the best validation's AP by IoU type."""
        with (
            self.folder.hold(),
            self.source.extend_import_path(),
            self.processes.process_group(),
            hide_exporter_warnings(),
        ):
            self._take_steps()
        best = self.trainer.best_record()
        return {name: best[name] for name in IOU_TYPES if name in best}

    def export(self) -> None:
        """Writes the best weights to model.onnx, unless the run had finished and has that file."""
        if self.was_finished and self.folder.onnx.exists():
            self.processes.print(f"The run had finished, so {self.folder.onnx} stays as it is")
            return
        if self.processes.is_main:
            self.trainer.ema_model.load_state_dict(self.trainer.best_weights)
            background_last = self.trainer.model.roi_heads.background_last
            self.trainer.ema_model.class_thresholds = self.spec.thresholds_by_label(background_last)
            with self.source.extend_import_path(), hide_exporter_warnings(), self.folder.write_onnx() as draft:
                export_onnx(self.trainer.ema_model, draft, class_names=self.class_names)
        best = self.trainer.best_record()
        self.processes.print(f"Wrote {self.folder.onnx}, from step {best['step']:,}: {_describe_ap(best)}")
        if self.spec.class_thresholds:
            pairs = zip(self.spec.class_names, self.spec.class_thresholds, strict=True)
            self.processes.print(f"Score thresholds: {list_some(f'{name} {score:.2f}' for name, score in pairs)}")

    def validate(self) -> Metrics:
        """Scores the averaged weights. Each process takes its share of the images."""
        model = self.trainer.ema_model
        processes = self.processes
        metadata = describe(model, self.class_names)
        predictor = TorchPredictor(model, metadata, processes.device)
        evaluator = Evaluator.for_model(
            metadata, model.roi_heads.output_names, self.validation_samples, dict(enumerate(self.class_names))
        )
        reader = SampleReader(metadata.pixel_format, windowed=bool(metadata.tile))
        share = self.validation_samples[processes.rank :: processes.world_size]
        for sample, image in reader.read(share, progress=processes.is_main):
            try:
                evaluator.add(sample, predictor(image))
            except ImageError as error:  # a large file shows damaged pixels only now
                reader.skip(sample.path, error)
        matches_by_process = processes.all_gather(evaluator.matches)
        return Metrics(itertools.chain.from_iterable(matches_by_process))

    def _take_steps(self) -> None:
        trainer = self.trainer
        steps = self.settings.steps
        module = trainer.wrap_model()
        if self.processes.is_main:
            self.folder.begin(self.settings, self.spec)
        self._save()
        last_saved = time.monotonic()
        validation_steps = _validation_steps(steps)
        loader: DataLoader[Any] = DataLoader(
            PaddedBatches(self.batches, trainer.model) if self.processes.on_gpu else self.batches,
            batch_size=None,  # each item is a whole batch already, and its index is the step
            sampler=range(trainer.step, steps),
            num_workers=self.workers,
            pin_memory=self.processes.on_gpu,
        )
        hide_progress = None if self.processes.is_main else True  # None shows it on a terminal
        with tqdm(loader, desc="training", total=steps, initial=trainer.step, disable=hide_progress) as progress:
            for batch in progress:
                trainer.take_step(module, batch)
                progress.set_postfix(loss=f"{trainer.loss_log.latest:.3f}", refresh=False)
                if trainer.step in validation_steps:
                    self._record_validation()
                if trainer.step in validation_steps or time.monotonic() > last_saved + _SECONDS_BETWEEN_SAVES:
                    self._save()
                    last_saved = time.monotonic()
        trainer.release_graphs()

    def _record_validation(self) -> None:
        """Validates, and keeps the classes' thresholds if these weights are the best so far."""
        trainer = self.trainer
        trainer.loss_log.check()
        metrics = self._validate_beside_graphs()
        record = trainer.record_validation(metrics.ap())
        if trainer.best_record() is record:
            thresholds = choose_thresholds(metrics, self.spec.class_names, trainer.model.roi_heads.score_thresh)
            self.spec = dataclasses.replace(self.spec, class_thresholds=thresholds)
        self.processes.print(f"Step {trainer.step:,}: loss {record['loss']:.3f}, {_describe_ap(record)}")

    def _validate_beside_graphs(self) -> Metrics:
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
            # Bands and oriented boxes need format 2. Any other run is marked 1, so that older releases can read it.
            "roihead_format": 2 if self.spec.mean or self.spec.oriented else 1,
            SPEC_KEY: dataclasses.asdict(self.spec),
            "settings": dataclasses.asdict(self.settings),
            "class_names": self.class_names,
            "keypoint_names": self.keypoint_names or None,
            "frozen_norm_eps": norms[0].eps if norms else None,
        }


def _validation_steps(steps: int) -> set[int]:
    """Returns the steps after which the model is validated. The last step is always among them."""
    if steps < _VALIDATIONS * _MIN_STEPS_BETWEEN_VALIDATIONS:
        return {steps // 2, steps}
    return {math.ceil(steps * number / _VALIDATIONS) for number in range(1, _VALIDATIONS + 1)}


def _describe_ap(record: Mapping[str, float]) -> str:
    return ", ".join(f"{word} AP {record[name]:.3f}" for name, word in IOU_TYPES.items() if name in record)
