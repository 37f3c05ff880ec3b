"""Fills a data set for the readers of each format, and records what must be left out."""

import math
import os
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from ..._files import PathLike
from ...structures.annotation import Annotation
from ...structures.dataset import UNKNOWN_SIZE, Dataset, Note, Sample, Skipped, list_some
from ...structures.limits import MAX_OVERHANG
from ...structures.metadata import Size
from ..images import read_size
from .folder import Folder
from .options import LabelOptions

_MAX_UNKNOWN_SIDE = 1 << 20  # stands for the side of an image that has not been opened


class Reading(NamedTuple):
    """What one label file says of one image."""

    sample: Sample
    split: str
    label_file: str  # empty for an image that is background since it has no label file
    is_split_listed: bool  # whether a manifest or a list gives the split, and not a folder's name


class DatasetBuilder:
    """Collects what the reader of one format finds. Any file that no reader uses or skips is listed as skipped later.

    Attributes:
        dataset: takes the categories, the keypoint names, the skipped files and the notes. Its splits stay empty.
        readings: the images that passed the checks. Several may be of one image.
        used: the files that hold something of the data set, other than the images and label files of `readings`.
    """

    def __init__(self, folder: Folder, options: LabelOptions, labelled_elsewhere: Container[str] = ()) -> None:
        self.folder = folder
        self.options = options
        self.dataset = Dataset(folder.root)
        self.readings: list[Reading] = []
        self.used: set[str] = set()
        self._labelled_elsewhere = labelled_elsewhere
        self._with_unread_shapes: set[int] = set()  # the `id` of each such sample
        self._largest_angle = 0.0
        self._file_of_largest_angle = ""

    def use(self, *paths: str) -> None:
        """Records that these files were read, such as a list of classes or the mask of one object."""
        self.used.update(paths)

    def skip(self, split: str, reason: str, path: str, name: str = "", image_path: str | None = None) -> None:
        """Records that a file was left out. The arguments are the fields of `Skipped`."""
        self.dataset.skipped.append(Skipped(split, reason, path, name or path, image_path))

    def note(self, text: str, path: str) -> None:
        """Records something about a file that is used. The arguments are the fields of `Note`."""
        self.dataset.notes.append(Note(text, path))

    def skip_shape(self, sample: Sample, kind: str, label_file: str) -> None:
        """Notes a shape that gives no object, such as a "line". An image with only such shapes is not background."""
        self.note(f"Shapes of the kind {kind!r} are left out", label_file)
        self._with_unread_shapes.add(id(sample))

    def is_labelled_elsewhere(self, image: str | None) -> bool:
        """Tells whether a format that was read before this one has labels for the image."""
        return image in self._labelled_elsewhere

    def class_list(self, path: str | None = None) -> list[str]:
        """Returns the names in the lists of classes that speak for a file, or in all the folder's lists."""
        return self.folder.class_list()

    def to_degrees(self, angle: float, label_file: str) -> float:
        """Returns an angle that should be in degrees, converted if `--angles` says that it is not."""
        if abs(angle) > self._largest_angle:
            self._largest_angle = abs(angle)
            self._file_of_largest_angle = label_file
        return math.degrees(angle) if self.options.angles == "radians" else angle

    def add_image(
        self, path: str | None, name: str, split: str, labelled_size: Size = UNKNOWN_SIZE, label_file: str = ""
    ) -> Sample | None:
        """Adds an image that has a label file of its own. Returns its sample to fill, or None if it was left out.

        Args:
            path: the image's path, or None if the image was not found.
            name: what messages call the image if it is missing.
            split: the split that the label file's folders name. A list of a split wins over it.
            labelled_size: the height and width that the label file states, which must be the image's.
            label_file: the file that has the image's objects.
        """
        return self._add(path, name, split, labelled_size, label_file, missing_path=label_file or name)

    def add_listed_image(self, name: str, label_file: str, split: str, size: Size = UNKNOWN_SIZE) -> Sample | None:
        """Finds and adds an image that a file of many images names. It returns what `add_image` does."""
        self.use(label_file)
        path = self.folder.find_image(name, label_file, split)
        return self._add(path, name, split, size, label_file, missing_path=os.path.join(self.folder.root, name))

    def _add(
        self, path: str | None, name: str, split: str, labelled_size: Size, label_file: str, missing_path: str
    ) -> Sample | None:
        samples = self.dataset.splits.setdefault(split, [])
        if path is None or not os.path.isfile(path):
            self.skip(split, "the image is missing", missing_path, name)
            return None
        try:
            size, is_rotated = read_size(path)
        except Exception as error:  # a damaged file can raise nearly anything
            self.skip(split, "the image cannot be read", path, f"{path} ({error})", path)
            return None
        if min(labelled_size) > 0 and labelled_size != size:
            reason = "the labels state another size than the image has"
            if is_rotated and labelled_size == size[::-1]:
                reason = "EXIF rotates the image, but the labels are for it unrotated"
            sizes = f"is {size[1]}x{size[0]}, labelled as {labelled_size[1]}x{labelled_size[0]}"
            self.skip(split, reason, path, f"{path} ({sizes})", path)
            return None
        samples.append(Sample(path, size, []))
        return samples[-1]

    def finish_per_image_format(self, folder: Folder) -> None:
        """Takes the order of the classes from the folder's list of them, for a format that names each object's."""
        self.dataset.categories = dict(enumerate(self.class_list(), start=1))


def check_coordinates(coordinates: Sequence[float], image_size: Size) -> None:
    """Raises unless these x and y are finite, and in or near the image. pycocotools crashes on any others."""
    if not math.isfinite(sum(coordinates)):
        raise ValueError("its coordinates are not all finite")
    side = max(image_size) or _MAX_UNKNOWN_SIDE
    for extreme in (min(coordinates, default=0), max(coordinates, default=0)):
        if not -MAX_OVERHANG <= extreme <= side + MAX_OVERHANG:
            raise ValueError(f"its coordinate {extreme:g} lies more than {MAX_OVERHANG:,} pixels outside the image")


def check_annotation(annotation: Annotation, image_size: Size) -> Annotation:
    """Returns the annotation, after `check_coordinates` on its polygons, its box and its keypoints."""
    polygons = annotation.segmentation if isinstance(annotation.segmentation, list) else []
    for coordinates in (*polygons, annotation.box, annotation.keypoints or ()):
        check_coordinates(coordinates, image_size)
    return annotation


def nested_too_deeply(path: PathLike) -> ValueError:
    """Returns the error for a JSON or YAML file whose parser has raised RecursionError."""
    return ValueError(f"{path} cannot be read: its lists or objects are nested too deeply")


def finite_floats(values: Sequence[Any]) -> list[float]:
    """Converts the values to floats, and raises ValueError for NaN or infinity."""
    numbers = [float(value) for value in values]
    if not math.isfinite(sum(numbers)):
        raise ValueError(f"{list_some(map(str, values))} are not all finite")
    return numbers
