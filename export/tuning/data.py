"""Chooses the images that tuning judges by, and measures what the rest of the data set holds."""

import contextlib
import math
import os
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from roihead._files import refuse_to_replace
from roihead._numbers import evenly_spaced
from roihead.data.images import Pixels
from roihead.data.images.source import ImageError, read_square
from roihead.data.labels import read_dataset
from roihead.data.sample_reader import print_problem
from roihead.evaluation.evaluator import match_classes
from roihead.evaluation.splits import ALL, select_samples, without_trained
from roihead.inference.input_checks import ImageTooLargeError, checked_reader
from roihead.structures.annotation import Annotation
from roihead.structures.dataset import NO_SPLIT, Dataset, Sample, list_some
from roihead.structures.metadata import Metadata
from roihead.structures.training_record import digest_file

from .options import TuningOptions

MIN_OBJECTS = 100  # with fewer, one object is worth over 0.01 of AP
_MIN_VIEWS = 10
_SPREAD_EXAMPLES = 16
_STRAY_OBJECTS = 2  # so many of the smallest boxes may be slips of the hand
_SIZE_MARGIN = 1.5  # an object counts as smaller than another if its side is shorter by this factor


class TuningData:
    """A data set as tuning sees it. The constructor runs no model, and raises if there is too little to judge by.

    A view is what the model gets at once: an image, or a tile for a model that has tiles.

    Attributes:
        validation: the images to judge by. The model was not trained on them.
        others: the rest of the data set. It says what else the model will meet, and is never scored.
        class_names: the data set's class for each of the model's labels that has one.
    """

    def __init__(self, options: TuningOptions, metadata: Metadata, output: Path) -> None:
        try:
            dataset = read_dataset(options.data, options.labels)
        except ValueError as error:
            if "--classes" not in str(error):
                raise
            raise ValueError(f"{error}\nWith --tune, the flag for the labels' classes is --label-classes") from error
        if output.exists():
            refuse_to_replace(output, options.data, *(sample.path for sample in dataset.samples()))
        self.source = dataset.source
        self.metadata = metadata
        self.class_names = match_classes(dataset, metadata, options.class_map)
        self._known_classes = set(self.class_names.values())
        self.validation = _choose_validation(dataset, options.split, metadata, output)
        validation_paths = {sample.path for sample in self.validation}
        self.others = [sample for sample in dataset.samples() if sample.path not in validation_paths]
        self._check_enough()
        is_range_given = metadata.value_range is not None and metadata.trained_on is None
        try:
            self.reader = checked_reader(self.validation, metadata, is_range_given, print_problem)
        except ImageTooLargeError as error:
            raise ValueError(
                f"{self.source} has images far larger than those that the model was trained on, and the model has no "
                "tiles. Tune it on images of the size that it will get"
            ) from error

    def _check_enough(self) -> None:
        """Raises if the validation images are too few, or lack a class that the other images have."""
        objects = self._objects(self.validation)
        views = sum(len(self._objects_by_view(sample)) for sample in self.validation)
        if len(objects) < MIN_OBJECTS or views < _MIN_VIEWS:
            unit = "tiles" if self.metadata.tile else "images"
            raise ValueError(
                f"{self.source} has too little to tune by: its validation split has {len(objects):,} objects of the "
                f"model's classes in {views:,} {unit}, and it takes {MIN_OBJECTS} in {_MIN_VIEWS}. Label more, or "
                "export without --tune"
            )
        lacking = {item.class_name for item in self._objects(self.others)} - {item.class_name for item in objects}
        if lacking:
            name = next(self.metadata.name_of(label) for label, name in self.class_names.items() if name in lacking)
            raise ValueError(
                f"{self.source} has objects of {list_some(sorted(lacking))}, but none to validate on, so tuning could "
                f"lose them unnoticed. Add some to the validation split, or give --class-map '{name}=' for a class "
                "that may be lost"
            )

    def drop_unreadable(self) -> None:
        """Leaves out the validation images that could not be read, and checks that enough remain."""
        self.validation = [sample for sample in self.validation if sample.path not in self.reader.failed]
        self._check_enough()

    def unjudged_classes(self) -> list[str]:
        """Returns the model's names for its classes of which the validation images have no objects."""
        judged = {item.class_name for item in self._objects(self.validation)}
        labels = [label for label in range(self.metadata.num_classes or 0) if label != self.metadata.background]
        return [self.metadata.name_of(label) for label in labels if self.class_names.get(label) not in judged]

    def max_objects(self, samples: Sequence[Sample]) -> int:
        """Returns the number of objects in the fullest view of these images."""
        return max((count for sample in samples for count in self._objects_by_view(sample).values()), default=0)

    def unjudged_side(self) -> float:
        """Returns the side of the data's smallest objects if validation has none so small, and otherwise infinity.

        The side is in the pixels of a resized image.
        """
        smallest = self._smallest_side(self.others)
        return smallest if smallest * _SIZE_MARGIN < self._smallest_side(self.validation) else math.inf

    def example_views(self) -> Iterator[Pixels]:
        """Yields a few views to observe the layers on, with each class and with the smallest and largest objects.

        They are not from the validation images if there are others, so that nothing is judged by what it was fitted to.
        """
        count = 0
        for samples in (self.others, self.validation):
            for sample, annotation in self._examples(samples):
                view = self._view_of(sample, annotation)
                if view is not None:
                    count += 1
                    yield view
            if count >= _MIN_VIEWS:
                return

    def typical_view(self) -> Pixels:
        """Returns a view of the validation image that has the median number of objects."""
        samples = [sample for sample in self.validation if self._objects([sample])]
        samples.sort(key=lambda sample: len(sample.annotations))
        for sample in samples[len(samples) // 2 :]:
            view = self._view_of(sample, self._objects([sample])[0])
            if view is not None:
                return view
        raise ValueError(f"the validation images of {self.source} cannot be read")

    def _objects(self, samples: Sequence[Sample]) -> list[Annotation]:
        return [
            item
            for sample in samples
            for item in sample.annotations
            if item.is_object and item.class_name in self._known_classes
        ]

    def _objects_by_view(self, sample: Sample) -> Counter[tuple[float, float]]:
        """Counts the objects in each view that has any. An object belongs to the tile of its top left corner."""
        tile = self.metadata.tile
        corners = [item.box[:2] for item in self._objects([sample])]
        return Counter((x // tile, y // tile) if tile else (0, 0) for x, y in corners)

    def _side(self, sample: Sample, annotation: Annotation) -> float:
        """Returns the square root of an object's area, once its view is resized."""
        assert self.metadata.resize is not None
        tile = self.metadata.tile
        height, width = (tile, tile) if tile else sample.size
        return math.sqrt(annotation.box_area) * self.metadata.resize.size_for(height, width)[0] / height

    def _smallest_side(self, samples: Sequence[Sample]) -> float:
        sides = sorted(self._side(sample, item) for sample in samples for item in self._objects([sample]))
        return sides[_STRAY_OBJECTS] if len(sides) > _STRAY_OBJECTS else math.inf

    def _examples(self, samples: Sequence[Sample]) -> list[tuple[Sample, Annotation]]:
        """Returns objects that are spread over these images, one of each class, and the smallest and the largest."""
        objects = [(sample, item) for sample in samples for item in self._objects([sample])]
        objects_by_size = sorted(objects, key=lambda pair: pair[1].box_area)
        one_of_each_class = {item.class_name: (sample, item) for sample, item in objects}
        chosen = [*evenly_spaced(objects, _SPREAD_EXAMPLES), *one_of_each_class.values()]
        chosen += objects_by_size[:1] + objects_by_size[-1:]
        if self.metadata.tile:
            return chosen
        return list({sample.path: (sample, item) for sample, item in chosen}.values())

    def _view_of(self, sample: Sample, annotation: Annotation) -> Pixels | None:
        """Returns the image, or the tile around this object. Returns None after reporting a damaged file."""
        image = None if sample.path in self.reader.failed else self.reader.open(sample)
        if image is None:
            return None
        tile = self.metadata.tile
        try:
            if not tile:
                return image.read()
            x1, y1, x2, y2 = annotation.box
            height, width = image.size
            top = max(min(int(y1 + y2 - tile) // 2, height - tile), 0)
            left = max(min(int(x1 + x2 - tile) // 2, width - tile), 0)
            return read_square(image, top, left, tile)
        except ImageError as error:  # a large file shows damaged pixels only now
            self.reader.skip(sample.path, error)
            return None


def _choose_validation(dataset: Dataset, split: str | None, metadata: Metadata, output: Path) -> list[Sample]:
    """Returns the images that `roihead eval` would score, without any that the model is known to have trained on."""
    record = metadata.trained_on
    knows_its_images = record is not None and record.digests is not None
    if not knows_its_images and split is None and "val" not in dataset.splits and list(dataset.splits) != ["test"]:
        choices = ["--split val if `roihead train` held out its validation images from these"]
        if "test" in dataset.splits:
            choices.append("--split test for the test split")
        if NO_SPLIT in dataset.splits:
            choices.append("--split all if the model has seen none of them")
        raise ValueError(
            f"{dataset.source} has no validation split, and the model does not record which images it was trained on. "
            f"Give other labels, or {', or '.join(choices)}"
        )
    selection = select_samples(dataset, split, output, record)
    for line in dataset.describe_skipped(selection.splits):
        warnings.warn(line, stacklevel=2)
    if knows_its_images:
        return without_trained(selection, record, dataset.source).samples
    if split is not None and split.lower() == ALL:
        return _without_copies(selection.samples, dataset.splits.get("train", []))
    chosen = {sample.path for sample in selection.samples}
    training = [sample for sample in dataset.training_split().train if sample.path not in chosen]
    return _without_copies(selection.samples, training)


def _without_copies(samples: Sequence[Sample], training: Sequence[Sample]) -> list[Sample]:
    """Leaves out the samples whose files are among the training images, under any name."""
    lengths = {os.path.getsize(sample.path) for sample in samples}
    digests = set()
    for sample in training:
        with contextlib.suppress(OSError):  # a file that cannot be read was not trained on
            if os.path.getsize(sample.path) in lengths:
                digests.add(digest_file(sample.path))
    if not digests:
        return list(samples)
    unseen = [sample for sample in samples if digest_file(sample.path) not in digests]
    if len(unseen) < len(samples):
        count = len(samples) - len(unseen)
        warnings.warn(f"{count:,} of the images are training images, so tuning does not judge by them", stacklevel=2)
    return unseen
