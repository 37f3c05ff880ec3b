"""Prepares a run without starting it: reads the labels, chooses the settings, and builds the model and the batches."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path

import torch

from .._files import PathLike
from ..data.labels import read_dataset
from ..data.training_images import record_training
from ..detector import Detector
from ..models.sources import ModelSource, model_source
from ..models.spec import ModelSpec
from ..structures.bands import Bands
from ..structures.dataset import Dataset
from ..structures.metadata import Resize
from . import machine, planning
from .band_statistics import measure_bands
from .band_weights import weigh_bands
from .batches import Batches
from .config import FLIP_AXES, Settings, TrainConfig
from .crops import Cropper
from .digests import digest_contents, digest_images
from .model import StartingModel, build_model, describe_model, parent_spec
from .processes import Processes
from .run import Run
from .run_folder import RunFolder
from .splits import Splits, choose_splits
from .targets import TargetMaker
from .tile_choice import check_tile, choose_tile
from .trainer import Trainer

_SMALL_MODEL_LR = 6e-4
_LARGE_MODEL_LR = 1e-4
_MAX_SMALL_MODEL = 20_000_000  # parameters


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
    checkpoint = folder.checkpoint_to_resume(config.resume)
    if checkpoint:
        settings = Settings(**checkpoint["settings"])
        settings.check_options(config, processes.world_size)
        dataset = read_dataset(data, settings.label_options(config))
    else:
        dataset = read_dataset(data, config.label_options())
        settings = _initial_settings(config, dataset, processes)
    file_digests = digest_images(dataset)
    contents = digest_contents(dataset, file_digests)
    if checkpoint:
        settings.check_data(dataset.digest(), contents)

    source = model_source(settings.model, settings.ignore or (), settings.detectron2, prefix=settings.prefix)
    with source.extend_import_path():
        parent = parent_spec(source, settings.weights)
        parent_record = parent.trained_on if parent else None
        splits = choose_splits(dataset, file_digests, parent_record, settings.include_trained)
        processes.print(*planning.describe_dataset(dataset, {"train": splits.train, "val": splits.val}), *splits.notes)

        stored_spec = ModelSpec.stored_in(checkpoint, folder.checkpoint) if checkpoint else None
        if stored_spec:
            model, spec, kept = _build(source, settings, stored_spec, dataset)
            if settings.contents and spec.config != stored_spec.config:
                raise ValueError(f"{settings.model} has changed since the run began. Restore it, or start a new run")
        else:
            model, spec, kept = _plan_and_build(source, settings, dataset, splits, processes, config.tile is None)
        bands = Bands(len(model.transform.image_mean), model.transform.bands, model.transform.value_range)
        spec = dataclasses.replace(spec, trained_on=record_training(splits.train, parent_record, file_digests, bands))
        model.trained_on = spec.trained_on  # which its export records

        train_samples = splits.train
        if spec.oriented:  # a config or a checkpoint may be oriented without --oriented
            train_samples = [sample.to_oriented() for sample in train_samples]
        elif config.rotation:
            raise ValueError("--rotation needs --oriented")
        settings = dataclasses.replace(
            settings, data=str(Path(data).resolve()), oriented=spec.oriented, tile=spec.tile, contents=contents
        )
        if not checkpoint and config.lr is None:
            settings = dataclasses.replace(settings, lr=_default_lr(model))
        if not checkpoint and config.rotation is None and spec.oriented:
            settings = dataclasses.replace(settings, rotation=planning.default_rotation(train_samples, processes.print))
        if not checkpoint and config.flips is None:
            flips = planning.default_flips(dataset, train_samples, processes.print)
            settings = dataclasses.replace(settings, flips=flips)
        processes.print(*describe_model(model, spec, kept))

        batches = Batches(
            samples=planning.epoch_samples(train_samples, spec.tile),
            targets=TargetMaker(model, spec),
            transform=model.transform,
            batch_size=settings.batch,
            seed=settings.seed,
            flip_axes=FLIP_AXES[settings.flips],
            flip_indices=dataset.keypoint_flip_indices(),
            max_rotation=settings.rotation,
            cropper=Cropper(spec.tile, spec.oriented) if spec.tile else None,
            rank=processes.rank,
            world_size=processes.world_size,
        )
        weigh_bands(model, batches)
        model.to(processes.device)
        if not checkpoint and config.batch is None and processes.on_gpu:
            max_batch = planning.max_batch(train_samples, spec.tile, processes.world_size)
            batches.batch_size = machine.fit_batch(model, batches, settings.amp, processes, max_batch)
            settings = dataclasses.replace(settings, batch=batches.batch_size)
            if config.lr is None:  # a larger batch has fewer steps, which AdamW makes up for at this rate
                lr = settings.lr * math.sqrt(settings.batch / planning.DEFAULT_BATCH)
                settings = dataclasses.replace(settings, lr=lr)
        if not checkpoint and config.steps is None:
            steps = planning.default_steps(train_samples, spec.tile, settings.batch * processes.world_size)
            settings = dataclasses.replace(settings, steps=steps)
        processes.print(_describe_recipe(settings, processes))
        trainer = Trainer(model, settings, processes)
    if checkpoint:
        trainer.load_state_dict(checkpoint)
        processes.print(f"Resuming after step {trainer.step:,}")
    workers = machine.default_workers(processes, batches) if config.workers is None else config.workers
    return Run(
        settings=settings,
        spec=spec,
        source=source,
        trainer=trainer,
        batches=batches,
        validation_samples=splits.val,
        folder=folder,
        processes=processes,
        workers=workers,
        keypoint_names=dataset.keypoint_names,
        was_finished=trainer.step == settings.steps,
    )


def _plan_and_build(
    source: ModelSource, settings: Settings, dataset: Dataset, splits: Splits, processes: Processes, may_tile: bool
) -> StartingModel:
    """Builds a new run's model. With `may_tile`, it is planned again for tiles if its resizing would lose objects."""
    if settings.tile:
        check_tile(settings.tile, splits.train)
    statistics = measure_bands(splits.train, settings.bands, settings.value_range, others=splits.val)
    samples = [sample.to_oriented() for sample in splits.train] if settings.oriented else splits.train
    class_names = dataset.class_names()
    start = _build(source, settings, planning.plan_model(settings, samples, class_names, statistics), dataset)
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
    settings = dataclasses.replace(settings, tile=choice.side)
    return _build(source, settings, planning.plan_model(settings, samples, class_names, statistics), dataset)


def _build(source: ModelSource, settings: Settings, spec: ModelSpec, dataset: Dataset) -> StartingModel:
    torch.manual_seed(settings.seed)
    spec = dataclasses.replace(spec, nms_across_classes=settings.nms_across_classes, skeleton=dataset.skeleton or None)
    return build_model(source, settings.weights, spec, settings.size is not None, dataset.keypoint_names)


def _initial_settings(config: TrainConfig, dataset: Dataset, processes: Processes) -> Settings:
    """Fills in the settings that the user left open.

    The default tile, steps, flips, learning rate and rotation depend on the splits or on the model, and so does a GPU's
    batch. `prepare_run` sets those once the model is built.
    """
    samples = dataset.samples()
    if config.oriented:
        samples = [sample.to_oriented() for sample in samples]
    defaults = Settings(
        data=dataset.source,
        model=planning.default_model(samples, processes.on_gpu),
        weights=None,
        steps=0,
        batch=planning.DEFAULT_BATCH,
        lr=_LARGE_MODEL_LR,
        size=None,
        tile=None,
        bands=None,
        value_range=None,
        flips="none",
        amp=_default_amp(processes),
        seed=0,
        processes=processes.world_size,
        labels=dataset.digest(),
        include_trained=False,
    )
    return dataclasses.replace(defaults, **config.chosen_settings())


def _default_amp(processes: Processes) -> str:
    if not processes.on_gpu:
        return "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"


def _default_lr(model: Detector) -> float:
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    return _SMALL_MODEL_LR if parameter_count < _MAX_SMALL_MODEL else _LARGE_MODEL_LR


def _describe_recipe(settings: Settings, processes: Processes) -> str:
    text = (
        f"Training {settings.steps:,} steps of {settings.batch * processes.world_size} images on "
        f"{processes.device.type} in {settings.amp}, at a learning rate of {settings.lr:g}, "
        f"with flips: {settings.flips}"
    )
    if settings.rotation:
        text += f", and rotations of up to {settings.rotation:g} degrees"
    return text
