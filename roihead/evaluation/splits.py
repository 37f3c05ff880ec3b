"""Chooses which of a data set's images to score."""

import warnings
from pathlib import Path
from typing import NamedTuple

from .._files import read_text
from ..data.labels.folder import split_named
from ..structures.dataset import NO_SPLIT, Dataset, Sample


class Selection(NamedTuple):
    samples: list[Sample]
    splits: list[str]  # the names of the splits that the samples come from


def select_samples(dataset: Dataset, requested: str | None, model_path: Path) -> Selection:
    """Returns the images of the requested split, which is "val" by default.

    The first of these rules that applies decides:

    1. If the data set has that split, the split is taken.
    2. If no split was requested and the data set has only one, all images are taken, unless the model at `model_path`
    was trained on this data set.
    3. Otherwise the images are divided into "train" and "val" as `roihead train` divides them.
    """
    # The warnings below use `stacklevel=3` to point at the code that called `evaluate`.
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
    """Returns whether the model lies in the folder of a training run on this data set.

    A run's settings.json records the digest of its data set.
    """
    settings = model_path.with_name("settings.json")
    return settings.is_file() and dataset.digest() in read_text(settings)
