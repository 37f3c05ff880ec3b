"""Loads the batches of a run's remaining steps."""

from typing import Any

from torch.utils.data import DataLoader

from .batches import Batches
from .padded_batches import PaddedBatches
from .trainer import Trainer


def load_batches(batches: Batches, trainer: Trainer, workers: int) -> DataLoader[Any]:
    """Returns the batches from the trainer's next step to its last. A GPU gets them padded and pinned."""
    on_gpu = trainer.processes.on_gpu
    return DataLoader(
        PaddedBatches(batches, trainer.model) if on_gpu else batches,
        batch_size=None,  # each item is a whole batch already, and its index is the step
        sampler=range(trainer.step, trainer.settings.steps),
        num_workers=workers,
        pin_memory=on_gpu,
    )
