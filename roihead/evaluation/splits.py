"""Chooses which of a data set's images to score."""

import warnings
from pathlib import Path
from typing import NamedTuple

from .._files import read_text
from ..data.labels.folder import split_named
from ..structures.dataset import NO_SPLIT, Dataset, Sample


class Selection(NamedTuple):
    samples: list[Sample]
    splits: list[str]  # that they come from


def select_samples(dataset: Dataset, requested: str | None, model_path: Path) -> Selection:
    """Takes the requested split, by default "val".

    Data with only one split is scored whole, unless the model's run held out some of its images.
    """
    split = split_named(requested or "val")
    if split != NO_SPLIT and split in dataset.splits:
        return Selection(dataset.splits[split], [split])
    if requested is None and len(dataset.splits) == 1 and not _was_trained_on(model_path, dataset):
        if "train" in dataset.splits:
            warnings.warn(f"{dataset.source} has only a training split, so that is what is scored", stacklevel=3)
        return Selection(dataset.samples(), list(dataset.splits))
    training_split = dataset.training_split()
    if not training_split.is_held_out or split not in ("train", "val"):
        available = ", ".join(name for name in dataset.splits if name != NO_SPLIT)
        raise ValueError(f"{dataset.source} has no split {requested!r}. It has {available or 'none'}")
    warnings.warn(
        f"{dataset.source} has no validation split, so this takes the one that `roihead train` makes", stacklevel=3
    )
    return Selection(training_split.val if split == "val" else training_split.train, ["train", NO_SPLIT])


def _was_trained_on(model_path: Path, dataset: Dataset) -> bool:
    settings = model_path.with_name("settings.json")
    return settings.is_file() and dataset.digest() in read_text(settings)
