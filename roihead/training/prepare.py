"""Prepares a run without starting it: reads the labels, chooses the settings, and builds the model and the batches."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from .._files import PathLike
from ..data.labels import read_dataset
from ..data.training_images import record_training
from ..detector import Detector
from ..models.sources import ModelSource, model_source
from ..models.spec import ModelSpec
from ..structures.bands import Bands
from ..structures.dataset import Dataset, Sample
from ..structures.metadata import Resize
from . import machine, planning, recipe
from .attributes import add_attributes, needs_fields
from .band_statistics import measure_bands
from .band_weights import weigh_bands
from .batches import Batches
from .config import FLIP_AXES, Settings, TrainConfig
from .crops import Cropper
from .digests import digest_contents, digest_images
from .fields import FieldTargets
from .fine_tuning import describe_weights, freeze_backbone
from .model import StartingModel, build_model, describe_model, parent_spec
from .processes import Processes
from .run import Run
from .run_folder import RunFolder
from .splits import Splits, choose_splits
from .targets import TargetMaker
from .tensorboard_log import uses_tensorboard
from .tile_choice import check_tile, choose_tile
from .time_budget import fit_steps
from .trainer import Trainer


def prepare_run(data: PathLike, output: PathLike, config: TrainConfig) -> Run:
    """Returns the run, and prints what it read and what it chose. It writes nothing."""
    with holding_run(data, output, config) as run:
        return run


@contextlib.contextmanager
def holding_run(data: PathLike, output: PathLike, config: TrainConfig) -> Iterator[Run]:
    """Yields the result of `prepare_run`. No other job can use the folder from its first check to the block's end."""
    processes = Processes(config.device)
    folder = RunFolder(Path(output), is_writer=processes.is_main)
    with folder.hold():
        yield _prepare(data, folder, config, processes)


def _prepare(data: PathLike, folder: RunFolder, config: TrainConfig, processes: Processes) -> Run:
    started = time.monotonic()
    machine.enlarge_kernel_cache()
    logs_to_tensorboard = uses_tensorboard(config.tensorboard)
    checkpoint = folder.checkpoint_to_resume(config.resume)
    if not checkpoint:
        config.check_new_run()
    dataset, settings, file_digests = _read_data(data, config, checkpoint, processes)
    knew_its_files = bool(checkpoint and checkpoint["settings"].get("contents"))

    source = model_source(settings.model, settings.ignore or (), settings.detectron2, prefix=settings.prefix)
    with source.extend_import_path():
        parent = parent_spec(source, settings.weights)
        parent_record = parent.trained_on if parent else None
        splits = choose_splits(dataset, file_digests, parent_record, settings.include_trained)
        processes.print(*planning.describe_dataset(dataset, {"train": splits.train, "val": splits.val}), *splits.notes)

        stored_spec = ModelSpec.stored_in(checkpoint, folder.checkpoint) if checkpoint else None
        if stored_spec:
            start = _build(source, settings, stored_spec, dataset)
            if knew_its_files and start.spec.config != stored_spec.config:
                raise ValueError(f"{settings.model} has changed since the run began. Restore it, or start a new run")
        else:
            start = _plan_and_build(source, parent, settings, dataset, splits, processes, config.tile is None)
            start = start._replace(spec=add_attributes(start.model, start.spec, settings.attributes, splits.train))
        model = start.model
        bands = Bands(len(model.transform.image_mean), model.transform.bands, model.transform.value_range)
        record = record_training(splits.train, parent_record, file_digests, bands)
        spec = dataclasses.replace(start.spec, trained_on=record)
        model.trained_on = record  # which its export records

        train_samples = splits.train
        if spec.oriented:  # a config or a checkpoint may be oriented without --oriented
            train_samples = [sample.to_oriented() for sample in train_samples]
        elif config.rotation:
            raise ValueError("--rotation needs --oriented")
        settings = dataclasses.replace(settings, oriented=spec.oriented, tile=spec.tile)
        if not checkpoint:
            settings = recipe.with_augmentation(settings, config, dataset, train_samples, processes)
        processes.print(*describe_model(model, spec, start.kept))
        if not checkpoint:
            processes.print(describe_weights(start, source, settings.weights))
        fields = FieldTargets.for_model(model, splits.train)
        processes.print(*fields.describe(splits.train))

        targets = TargetMaker(model, spec, fields)
        batches = _make_batches(model, targets, settings, config, dataset, train_samples, processes)
        weigh_bands(model, batches)
        if settings.freeze:
            processes.print(freeze_backbone(start))
        model.to(processes.device)
        if not checkpoint:
            settings = recipe.with_batch_and_steps(settings, config, model, spec, batches, train_samples, processes)
            batches.batch_size = settings.batch
        workers = machine.default_workers(processes, batches) if config.workers is None else config.workers
        if not checkpoint and settings.minutes:
            class_names = spec.names_by_label(model.roi_heads.background_last)
            steps = fit_steps(model, settings, batches, processes, workers, class_names, splits.val, started)
            settings = dataclasses.replace(settings, steps=steps)
        processes.print(*recipe.describe_recipe(settings, processes))
        trainer = Trainer(model, settings, processes)
    if checkpoint:
        trainer.load_state_dict(checkpoint)
        processes.print(f"Resuming after step {trainer.step:,}")
    return Run(
        settings=settings,
        spec=spec,
        source=source,
        trainer=trainer,
        batches=batches,
        validation_samples=splits.val,
        bands=bands,
        folder=folder,
        processes=processes,
        workers=workers,
        was_finished=trainer.has_finished,
        callbacks=config.callbacks,
        logs_to_tensorboard=logs_to_tensorboard,
    )


def _read_data(
    data: PathLike, config: TrainConfig, checkpoint: Mapping[str, Any] | None, processes: Processes
) -> tuple[Dataset, Settings, dict[str, bytes]]:
    """Returns the data set, the settings so far, and each image's digest. Raises if a resumed run's have changed."""
    if checkpoint:
        settings = Settings(**checkpoint["settings"])
        settings.check_options(config, processes.world_size)
        dataset = read_dataset(data, settings.label_options(config), keeps_fields=needs_fields(settings))
    else:
        dataset = read_dataset(data, config.label_options(), keeps_fields=needs_fields(config))
        settings = recipe.initial_settings(config, dataset, processes)
    file_digests = digest_images(dataset)
    contents = digest_contents(dataset, file_digests)
    if checkpoint:
        settings.check_data(dataset.digest(), contents)
    return dataset, dataclasses.replace(settings, data=str(Path(data).resolve()), contents=contents), file_digests


def _make_batches(
    model: Detector,
    targets: TargetMaker,
    settings: Settings,
    config: TrainConfig,
    dataset: Dataset,
    samples: list[Sample],
    processes: Processes,
) -> Batches:
    flip_indices = dataset.keypoint_flip_indices()
    user_transform = None
    if config.transform is not None:
        from .user_transform import UserTransform  # which needs a newer torchvision than the rest

        has_fixed_size = bool(model.transform.fixed_size)
        user_transform = UserTransform(config.transform, targets.kinds, flip_indices, has_fixed_size, targets.fields)
    return Batches(
        samples=planning.epoch_samples(samples, settings.tile),
        targets=targets,
        transform=model.transform,
        batch_size=settings.batch,
        seed=settings.seed,
        flip_axes=FLIP_AXES[settings.flips],
        flip_indices=flip_indices,
        max_rotation=settings.rotation,
        strength=settings.augment,
        user_transform=user_transform,
        cropper=Cropper(settings.tile, settings.oriented) if settings.tile else None,
        rank=processes.rank,
        world_size=processes.world_size,
    )


def _plan_and_build(
    source: ModelSource,
    parent: ModelSpec | None,
    settings: Settings,
    dataset: Dataset,
    splits: Splits,
    processes: Processes,
    may_tile: bool,
) -> StartingModel:
    """Builds a new run's model. With `may_tile`, it is planned again for tiles if its resizing would lose objects."""
    if settings.tile:
        check_tile(settings.tile, splits.train)
    statistics = measure_bands(splits.train, settings.bands, settings.value_range, others=splits.val)
    samples = [sample.to_oriented() for sample in splits.train] if settings.oriented else splits.train
    class_names = dataset.class_names()
    model_name = parent.source if parent else settings.model  # a run that goes on from another has that one's model
    choices = planning.ModelChoices(model_name, settings.size, settings.tile, settings.oriented)
    start = _build(source, settings, planning.plan_model(choices, samples, class_names, statistics), dataset)
    if not may_tile:
        return start

    # Only the built model shows the size of a config, a factory or an earlier run.
    transform = start.model.transform
    fixed_size = list(transform.fixed_size) if transform.fixed_size else None
    resize = Resize(transform.min_size[-1], transform.max_size, fixed_size)
    is_size_planned = settings.size is None and fixed_size is None and model_source(start.spec.source).is_name
    choice = choose_tile(samples, resize, has_fixed_input=not is_size_planned)
    if choice is None:
        return start
    processes.print(choice.reason)
    spec = planning.plan_model(choices._replace(tile=choice.side), samples, class_names, statistics)
    return _build(source, settings, spec, dataset)


def _build(source: ModelSource, settings: Settings, spec: ModelSpec, dataset: Dataset) -> StartingModel:
    torch.manual_seed(settings.seed)
    spec = dataclasses.replace(spec, nms_across_classes=settings.nms_across_classes, skeleton=dataset.skeleton or None)
    return build_model(source, settings.weights, spec, settings.size is not None, dataset.keypoint_names)
