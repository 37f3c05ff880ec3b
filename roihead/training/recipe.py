"""Chooses the settings that the user has left open, to suit the data, the model and the machine."""

import dataclasses
import math

import torch

from ..detector import Detector
from ..detector.designs import DESIGNS
from ..models.spec import ModelSpec
from ..structures.dataset import Dataset, Sample
from . import machine, planning
from .batches import Batches
from .config import Settings, TrainConfig
from .processes import Processes
from .schedule import MIN_STEPS_OF_LONG_RUN, VALIDATIONS

_DESIGNED_MODEL_LR = 2e-3
_SMALL_MODEL_LR = 6e-4
_LARGE_MODEL_LR = 1e-4
_MAX_SMALL_MODEL = 20_000_000  # parameters


def initial_settings(config: TrainConfig, dataset: Dataset, processes: Processes) -> Settings:
    """Fills in the settings that the user left open.

    The default tile, steps, flips, learning rate and rotation depend on the splits or on the model, and so does a GPU's
    batch. The functions below set those once the model is built.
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


def with_augmentation(
    settings: Settings, config: TrainConfig, dataset: Dataset, samples: list[Sample], processes: Processes
) -> Settings:
    """Chooses the flips and the rotation. With augmentation turned off, there are only those that the user asks for."""
    if settings.augment == 0:
        return settings
    if config.rotation is None and settings.oriented:
        settings = dataclasses.replace(settings, rotation=planning.default_rotation(samples, processes.print))
    if config.flips is None:
        settings = dataclasses.replace(settings, flips=planning.default_flips(dataset, samples, processes.print))
    return settings


def with_batch_and_steps(
    settings: Settings,
    config: TrainConfig,
    model: Detector,
    spec: ModelSpec,
    batches: Batches,
    samples: list[Sample],
    processes: Processes,
) -> Settings:
    """Chooses the batch, the optimiser, its learning rate and the count of steps. The model must be on its device."""
    batch = settings.batch
    is_designed = spec.source in DESIGNS
    optimiser = "muon" if is_designed else "adamw"
    lr = config.lr or (_DESIGNED_MODEL_LR if is_designed else _default_lr(model))
    if config.batch is None and processes.on_gpu:
        max_batch = planning.max_batch(samples, settings.tile, processes.world_size)
        batch = machine.fit_batch(model, batches, settings.amp, processes, max_batch)
        if config.lr is None:  # a larger batch has fewer steps, which AdamW makes up for at this rate
            lr *= math.sqrt(batch / planning.DEFAULT_BATCH)
    steps = config.steps or planning.default_steps(spec.source, samples, settings.tile, batch * processes.world_size)
    return dataclasses.replace(settings, batch=batch, optimiser=optimiser, lr=lr, steps=steps)


def _default_amp(processes: Processes) -> str:
    if not processes.on_gpu:
        return "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"


def _default_lr(model: Detector) -> float:
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    return _SMALL_MODEL_LR if parameter_count < _MAX_SMALL_MODEL else _LARGE_MODEL_LR


def describe_recipe(settings: Settings, processes: Processes) -> list[str]:
    text = (
        f"Training {settings.steps:,} steps of {settings.batch * processes.world_size} images on "
        f"{processes.device.type} in {settings.amp}, at a learning rate of {settings.lr:g}, "
        f"with flips: {settings.flips}"
    )
    if settings.rotation:
        text += f", and rotations of up to {settings.rotation:g} degrees"
    lines = [text]
    if settings.augment == 0:
        lines.append("  the images' sizes and colours are not varied")
    elif settings.augment != 1:
        lines.append(f"  the images' sizes and colours vary {settings.augment:g} times as much as by default")
    if settings.transform:
        lines.append(f"  transform: {settings.transform}")
    if settings.patience and settings.steps < MIN_STEPS_OF_LONG_RUN:
        lines.append("  so short a run validates only twice, so --patience cannot stop it")
    elif settings.patience:
        lines.append(f"  it stops early after {settings.patience} of its {VALIDATIONS} validations with no higher AP")
    return lines
