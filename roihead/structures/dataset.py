"""A data set: splits of images with their annotations, and the files that were skipped."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .annotation import Annotation
from .detections import BUILTIN_KINDS, Detections
from .metadata import Size

NO_SPLIT = ""  # the split of images whose files name none
UNUSED = "unused"  # recorded as the split of a skipped file that belongs to no split
UNKNOWN_SIZE = (0, 0)
VALIDATION_SHARE = 0.2  # the share of the images that is held out if the data has no validation split
_MAX_NAMES_LISTED = 5
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}
# Matches one word of a name in snake case, in camel case or in plain text.
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W_]")


class Category(NamedTuple):
    """A class as a label file declares it."""

    id: Any
    name: str


class Sample(NamedTuple):
    """An image file and its annotations."""

    path: str
    size: Size  # it is UNKNOWN_SIZE if the image has not been opened
    annotations: list[Annotation]
    id: Any = None  # what COCO results call it

    def to_oriented(self) -> "Sample":
        return self._replace(annotations=[annotation.to_oriented() for annotation in self.annotations])

    def to_detections(self, class_names: Sequence[str], oriented: bool = False) -> Detections:
        """Returns the sample's objects as detections without scores, to draw or write them.

        If only some objects have a mask or keypoints, that column holds None for the other objects.
        """
        sample = self.to_oriented() if oriented else self
        objects = [annotation for annotation in sample.annotations if annotation.is_object]
        if oriented:
            boxes = np.array([annotation.oriented_box for annotation in objects]).reshape(-1, 5)
        else:
            boxes = np.array([annotation.box for annotation in objects]).reshape(-1, 4)
        labels = np.array([class_names.index(annotation.class_name) for annotation in objects], np.int64)
        columns: dict[str, Any] = {"boxes": boxes, "labels": labels}
        if any(annotation.segmentation for annotation in objects):
            columns["masks"] = [item.to_rle(self.size) if item.segmentation else None for item in objects]
        if any(annotation.keypoints for annotation in objects):
            columns["keypoints"] = [np.reshape(item.keypoints, (-1, 3)) if item.keypoints else None for item in objects]
        kinds = BUILTIN_KINDS | {"boxes": "oriented"} if oriented else BUILTIN_KINDS
        return Detections(columns, kinds, class_names, "rle")


class Skipped(NamedTuple):
    """A file that was left out."""

    split: str
    reason: str  # a clause that can follow "since"
    path: str  # absolute. For a missing image, its own label file or else the place where it should be
    name: str  # what messages call the file
    image_path: str | None = None  # the path of the labelled image, if that image exists but cannot be used


class Note(NamedTuple):
    """What the user should know about a file that was used, such as that a part of it was not."""

    text: str  # a sentence with no full stop, the same for all files of its kind
    path: str


class TrainingSplit(NamedTuple):
    train: list[Sample]
    val: list[Sample]
    is_held_out: bool  # whether the data has no validation split, so that `val` was taken from the training images


@dataclass
class Dataset:
    """What every command knows of its images and labels.

    Attributes:
        source: the file or folder that it was read from, for messages.
        format: the name of the label format, or of several with "and" between them.
        splits: the samples of "train", "val" and "test", or of `NO_SPLIT`.
        categories: each class's name by its id, as far as the files declare them, and in their order.
        keypoint_names: where the files have them.
        flip_indices: for each keypoint, the one that takes its place in a mirror image, where the files say so.
        root: the absolute path of the folder that was read. For a label file, that is the folder of its data set.
        skeleton: the pairs of keypoints that the files join, counted from 0.
    """

    source: str
    format: str = ""
    splits: dict[str, list[Sample]] = field(default_factory=dict)
    categories: dict[Any, str] = field(default_factory=dict)
    keypoint_names: list[str] = field(default_factory=list)
    flip_indices: list[int] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    root: str = ""
    skeleton: list[list[int]] = field(default_factory=list)

    def samples(self) -> list[Sample]:
        """Returns the samples of all splits."""
        return [sample for samples in self.splits.values() for sample in samples]

    def declared_categories(self) -> list[Category]:
        return [Category(id, name) for id, name in self.categories.items()]

    def class_names(self) -> list[str]:
        """Returns the classes that have objects: declared classes in their order, then the rest alphabetically."""
        used = {annotation.class_name for annotation in annotations_of(self.samples()) if not annotation.is_crowd}
        ordered = dict.fromkeys([*self.categories.values(), *sorted(used)])
        return [name for name in ordered if name in used]

    def keypoint_flip_indices(self) -> list[int] | None:
        """Returns, for each keypoint, the index of the keypoint that takes its place in a mirror image.

        Without `flip_indices`, keypoints are paired by "left" and "right" in their names. Returns None if no name has a
        side, or if some name has no counterpart.
        """
        if self.flip_indices:
            return self.flip_indices
        names = [[word.lower() for word in _WORD.findall(name)] for name in self.keypoint_names]
        mirrored = [[_OTHER_SIDE.get(word, word) for word in name] for name in names]
        if mirrored == names or any(name not in names for name in mirrored):
            return None
        return [names.index(name) for name in mirrored]

    def training_split(self) -> TrainingSplit:
        """Returns the images to train on and the images to validate on.

        Images of no split count as training images. Unless the data has both training and validation images,
        `VALIDATION_SHARE` is held out from the first of the training, validation and test splits that has images.
        """
        samples = self.splits.get("train", []) + self.splits.get(NO_SPLIT, [])
        if "val" in self.splits and ("train" in self.splits or NO_SPLIT in self.splits):
            return TrainingSplit(samples, self.splits["val"], is_held_out=False)
        samples = samples or self.splits.get("val") or self.splits.get("test", [])
        held_out = _hold_out(samples)
        train = [sample for sample in samples if sample.path not in held_out]
        val = [sample for sample in samples if sample.path in held_out]
        return TrainingSplit(train, val, is_held_out=True)

    def digest(self) -> str:
        """Returns a hash of what a run trains on, which does not change when the data moves. Runs store it."""
        digest = hashlib.sha256()
        split = self.training_split()
        for sample in split.train + split.val:
            annotations = [
                (item.class_name, item.box, item.keypoints, item.is_crowd, item.segmentation is None)
                for item in sample.annotations
            ]
            digest.update(ascii((os.path.basename(sample.path), sample.size, annotations)).encode())
        return digest.hexdigest()

    def count_skipped(self, splits: Collection[str]) -> int:
        return sum(skipped.split in splits for skipped in self.skipped)

    def describe_skipped(self, splits: Collection[str] | None = None) -> list[str]:
        """Returns a line for each reason why files were left out of these splits, or out of any."""
        names_by_reason = defaultdict(list)
        for skipped in self.skipped:
            if splits is None or skipped.split in splits:
                names_by_reason[skipped.reason].append(skipped.name)
        return [
            f"Left out {len(names):,}, since {reason}: {list_some(names)}" for reason, names in names_by_reason.items()
        ]

    def describe_notes(self) -> list[str]:
        """Returns a line for each kind of note."""
        paths_by_text = defaultdict(list)
        for note in self.notes:
            paths_by_text[note.text].append(note.path)
        return [f"{text}: {list_some(paths)}" for text, paths in paths_by_text.items()]


def annotations_of(samples: Iterable[Sample]) -> Iterator[Annotation]:
    for sample in samples:
        yield from sample.annotations


def common_folder(samples: Iterable[Sample]) -> str:
    """Returns the absolute path of the innermost folder that holds all these images."""
    return os.path.commonpath({os.path.dirname(os.path.abspath(sample.path)) for sample in samples})


def list_some(names: Iterable[str]) -> str:
    """Joins the first few distinct names, and counts the rest."""
    distinct = list(dict.fromkeys(names))
    text = ", ".join(distinct[:_MAX_NAMES_LISTED])
    if len(distinct) > _MAX_NAMES_LISTED:
        text += f" and {len(distinct) - _MAX_NAMES_LISTED:,} more"
    return text


def _hold_out(samples: Sequence[Sample]) -> set[str]:
    """Returns the paths of the images to validate on.

    The choice follows a hash of each file's stem, so it does not depend on the label format, the folder or the order of
    the files. Images with objects and background images are each held out in the same proportion.
    """

    def name_hash(sample: Sample) -> bytes:
        stem = os.path.splitext(os.path.basename(sample.path))[0]
        return hashlib.sha256(os.fsencode(stem)).digest()

    shuffled = sorted(samples, key=name_hash)
    with_objects = [sample for sample in shuffled if sample.annotations]
    background = [sample for sample in shuffled if not sample.annotations]
    count = round(VALIDATION_SHARE * len(with_objects))
    if len(with_objects) > 1:
        count = max(count, 1)
    held_out = with_objects[:count] + background[: round(VALIDATION_SHARE * len(background))]
    return {sample.path for sample in held_out}
