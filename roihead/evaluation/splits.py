"""Chooses which of a data set's images to score, and keeps out those that the model was trained on."""

import warnings
from pathlib import Path
from typing import NamedTuple

from ..data.labels.split_names import split_named
from ..data.training_images import find_trained
from ..structures.dataset import NO_SPLIT, Dataset, Sample
from ..structures.training_record import TrainingRecord
from ..upgrades import lies_in_run_on

ALL = "all"  # the name that asks for every image


class Selection(NamedTuple):
    samples: list[Sample]
    splits: list[str]  # the names of the splits that the samples come from
    trained: int = 0  # how many more images those splits have, which the model was trained on


def select_samples(
    dataset: Dataset, requested: str | None, model_path: Path, record: TrainingRecord | None
) -> Selection:
    """Returns the images of the requested split, which is "val" by default.

    Images in the record's digests are left out, unless "train" or "all" is requested. For the rest, the first of these
    rules that applies decides:

    1. If the data set has that split, the split is taken.
    2. If the model was trained on some of the images, the others are "val".
    3. If no split was requested and the data set has only one, all images are taken.
    4. Otherwise the images are divided into "train" and "val" as `roihead train` divides them.
    """
    if requested is not None and requested.lower() == ALL:
        return Selection(dataset.samples(), list(dataset.splits))
    split = split_named(requested or "val")
    if split != NO_SPLIT and split in dataset.splits:
        selection = Selection(dataset.splits[split], [split])
        return selection if split == "train" else without_trained(selection, record, dataset.source)

    made = dataset.training_split()
    if not made.is_held_out or split not in ("train", "val"):
        available = ", ".join(name for name in dataset.splits if name != NO_SPLIT)
        raise ValueError(f"{dataset.source} has no split {requested!r}. It has {available or 'none'}")
    splits = list(dataset.splits) if len(dataset.splits) == 1 else ["train", NO_SPLIT]
    undivided = Selection([sample for name in splits for sample in dataset.splits.get(name, ())], splits)

    if record and record.digests is not None and (trained := find_trained(undivided.samples, record)):
        if split == "val":
            return _leave_out(undivided, trained, dataset.source)
        return Selection([sample for sample in undivided.samples if sample.path in trained], splits)

    if requested is None and _may_score_all(dataset, model_path, record):
        return undivided

    warnings.warn(
        f"{dataset.source} has no validation split, so this takes the one that `roihead train` makes", stacklevel=3
    )
    return Selection(made.val if split == "val" else made.train, splits)


def _may_score_all(dataset: Dataset, model_path: Path, record: TrainingRecord | None) -> bool:
    """Tells whether data with no validation split is scored whole. Raises if the model may have seen its images."""
    if record and record.digests is None and list(dataset.splits) != ["test"]:
        raise ValueError(
            f"{dataset.source} has no validation split, and {model_path} was exported without the digests of its "
            "training images. Give --split val for the validation images as `roihead train` finds them, or --split all "
            "if the model has seen none"
        )
    if len(dataset.splits) > 1 or (record is None and lies_in_run_on(model_path, dataset.digest)):
        return False
    if record is None and "train" in dataset.splits:
        warnings.warn(f"{dataset.source} has only a training split, so that is what is scored", stacklevel=4)
    return True


def without_trained(selection: Selection, record: TrainingRecord | None, source: str) -> Selection:
    """Leaves out the images that are in the record's digests. Raises if no others are left."""
    if record is None or record.digests is None:
        return selection
    return _leave_out(selection, find_trained(selection.samples, record), source)


def _leave_out(selection: Selection, trained: set[str], source: str) -> Selection:
    if not trained:
        return selection
    samples = [sample for sample in selection.samples if sample.path not in trained]
    if not samples:
        raise ValueError(
            f"the model was trained on all {len(trained):,} of these images of {source}, so their AP would be too "
            "high. Give other images, or --split all to score these anyway"
        )
    warnings.warn(
        f"the model was trained on {len(trained):,} of these images, so only the other {len(samples):,} are scored. "
        "--split all scores every image",
        stacklevel=4,
    )
    return Selection(samples, selection.splits, len(trained))
