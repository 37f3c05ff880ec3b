"""Collects what the reader of one format finds, and what it must leave out."""

import contextlib
import enum
import math
import os
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

from ..._files import PathLike
from ...structures.annotation import Annotation
from ...structures.dataset import NO_SPLIT, UNKNOWN_SIZE, UNUSED, Dataset, Note, Sample, Skipped, list_some
from ...structures.limits import MAX_OVERHANG
from ...structures.metadata import Size
from ..images import read_size
from .angles import Angles
from .class_lists import ClassLists
from .folder import Folder
from .manifest_scope import ManifestScope
from .options import LabelOptions

MISSING_IMAGE = "the image is missing"
_MAX_UNKNOWN_SIDE = 1 << 20  # stands for the side of an image that has not been opened


class SplitSource(enum.IntEnum):
    """What gives an image its split. A greater one wins."""

    FOLDER = 0
    LIST = 1  # a file of many images, such as train.json
    MANIFEST = 2


class Reading(NamedTuple):
    """What one label file says of one image."""

    sample: Sample
    format: str
    label_file: str  # empty for an image that is background since it has no label file
    split: str
    split_source: SplitSource
    is_from_other_split: bool = False  # whether the image was found only in the folder of another split


class ListedImage(NamedTuple):
    """An image that a label file names, and where it was found."""

    name: str
    label_file: str
    split: str
    path: str | None  # None if it is missing
    is_from_other_split: bool


class DatasetBuilder:
    """Takes a reader's images after checking them. A file that no reader uses or skips is listed as unused later.

    Attributes:
        dataset: takes the categories, the keypoint names, the skipped files and the notes, but no samples.
        readings: the images that passed the checks. Several may be of one image.
        used: the files that were read, other than the images and label files of `readings`.
        manifests: the manifests that were followed.
        keeps_fields: whether the reader is to give each annotation its `attributes`.
    """

    def __init__(
        self,
        folder: Folder,
        options: LabelOptions | None = None,
        format: str = "",
        claimed: Container[str] = (),
        keeps_fields: bool = False,
    ) -> None:
        self.folder = folder
        self.options = options or LabelOptions()
        self.keeps_fields = keeps_fields
        self.angles = Angles(self.options.angles)
        self.dataset = Dataset(folder.root, format, root=os.path.dirname(folder.root))
        self.readings: list[Reading] = []
        self.used: set[str] = set()
        self.manifests: list[str] = []
        self._claimed = claimed
        self._class_lists = ClassLists(folder)
        self._with_unread_shapes: set[int] = set()  # the `id` of each such sample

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

    def is_labelled_elsewhere(self, path: str | None) -> bool:
        """Tells whether a format that was read before this one has taken an image or a label file."""
        return path in self._claimed

    def class_list(self, label_file: str) -> list[str]:
        """Returns the names in the list of classes that speaks for a file, or none."""
        names, files = self._class_lists.for_folder(os.path.dirname(label_file))
        self.use(*files)
        return names

    def add_categories(self, categories: Iterable[tuple[Any, str]]) -> None:
        """Declares classes, by their ids and names."""
        for id, name in categories:
            if self.dataset.categories.setdefault(id, name) != name:  # another file uses this id for another class
                self.dataset.categories[name, id] = name

    def name_keypoints(self, names: list[str], flip_indices: list[int], source: str) -> None:
        """Sets the keypoints' names and mirror images. Raises if other labels have them in another order."""
        dataset = self.dataset
        if names and names != dataset.keypoint_names and sorted(names) == sorted(dataset.keypoint_names):
            raise ValueError(f"the keypoints are in another order in {source} than in the other labels")
        dataset.keypoint_names = dataset.keypoint_names or names
        dataset.flip_indices = dataset.flip_indices or flip_indices

    def add_image(
        self,
        path: str | None,
        name: str,
        split: str,
        labelled_size: Size = UNKNOWN_SIZE,
        label_file: str = "",
        split_source: SplitSource = SplitSource.FOLDER,
    ) -> Sample | None:
        """Adds an image that has a label file of its own. Returns its sample to fill, or None if it was left out.

        Args:
            path: the image's path, or None if the image was not found.
            name: what messages call the image if it is missing.
            split: the label file's split.
            labelled_size: the height and width that the label file states, which must be the image's.
            label_file: the file that has the image's objects.
        """
        sample = self._open(path, split, labelled_size, name, missing_path=label_file or name)
        if sample:
            self.readings.append(Reading(sample, self.dataset.format, label_file, split, split_source))
        else:
            self.use(label_file)  # the skipped image speaks for it
        return sample

    def find_listed_image(self, name: str, label_file: str, split: str) -> ListedImage:
        """Looks for an image that a file of many images names."""
        folder = self.folder
        path = self._find_listed(name, label_file, split)
        if path is None and split != NO_SPLIT and folder.split_of(label_file) == NO_SPLIT:
            found = folder.find_images(name, label_file, split, in_any_split=True)  # the files were split anew
            if len(found) == 1:
                return ListedImage(name, label_file, split, found[0], is_from_other_split=True)
        return ListedImage(name, label_file, split, path, is_from_other_split=False)

    def add_listed_image(
        self, image: ListedImage, labelled_size: Size = UNKNOWN_SIZE, is_for_rotated: Callable[[], bool] | None = None
    ) -> Sample | None:
        """Does what `add_image` does, for a result of `find_listed_image`.

        Args:
            is_for_rotated: asked if the stated size is that from before the image's EXIF rotation. It tells whether
                the labels are for the rotated image all the same.
        """
        name, label_file, split, path, is_from_other_split = image
        self.used.add(label_file)
        sample = self._open(path, split, labelled_size, name, None, is_for_rotated)
        if sample:
            source = SplitSource.FOLDER if split == NO_SPLIT else SplitSource.LIST
            self.readings.append(Reading(sample, self.dataset.format, label_file, split, source, is_from_other_split))
        return sample

    def finish_per_image_format(self, folder: Folder) -> None:
        """Takes the order of the classes from the folder's list of them, for a format that names each object's."""
        with contextlib.suppress(ValueError):  # lists that disagree, or are no text, give no order
            self.dataset.categories = dict(enumerate(self.class_list(folder.root), start=1))

    def finish(self) -> None:
        """Leaves out the images whose only shapes could not be read, once the reader is done."""
        if not self._with_unread_shapes:
            return
        readings = self.readings
        self.readings = []
        for reading in readings:
            sample = reading.sample
            if id(sample) in self._with_unread_shapes and not any(item.is_object for item in sample.annotations):
                self.skip(UNUSED, "the image has only shapes that give no object", sample.path, image_path=sample.path)
                self.use(reading.label_file)
            else:
                self.readings.append(reading)

    def claimed_files(self) -> set[str]:
        """Returns the images and the other files that the reader has taken."""
        images = {reading.sample.path for reading in self.readings}
        images.update(skipped.image_path for skipped in self.dataset.skipped if skipped.image_path)
        return images | {reading.label_file for reading in self.readings} | self.used

    def open_subfolders(self) -> tuple[str, ...] | None:
        """Returns where other labels may count, if a manifest at the root has labels for all its images. Else None."""
        scope = manifest_scope([self])
        if self.folder.root not in scope.homes or not all(reading.label_file for reading in self.readings):
            return None
        return scope.subfolders_apart(self.folder.image_folders)

    def _find_listed(self, name: str, label_file: str, split: str) -> str | None:
        for base in (label_file.rpartition("/")[0], self.folder.root):
            path = os.path.join(base, name)
            if os.path.isfile(path):
                return os.path.normpath(path)
        return self.folder.find_image(name, label_file, split)

    def _open(
        self,
        path: str | None,
        split: str,
        labelled_size: Size,
        name: str,
        missing_path: str | None,
        is_for_rotated: Callable[[], bool] | None = None,
    ) -> Sample | None:
        """Returns a sample with the image's size and no annotations, or records why the image is left out."""
        if path is None or not os.path.isfile(path):
            self.skip(split, MISSING_IMAGE, missing_path or os.path.join(self.folder.root, name), name)
            return None
        try:
            size, is_rotated = read_size(path)
        except Exception as error:  # a damaged file can raise nearly anything
            self.skip(split, "the image cannot be read", path, f"{path} ({error})", path)
            return None
        if min(labelled_size) <= 0 or labelled_size == size:
            return Sample(path, size, [])
        reason = "the labels state another size than the image has"
        if is_rotated and labelled_size == size[::-1]:
            if is_for_rotated and is_for_rotated():
                self.note("The labels state the size before EXIF's rotation, and are for the rotated image", path)
                return Sample(path, size, [])
            reason = "EXIF rotates the image, and its labels state the size before that, so they may be for either"
        sizes = f"is {size[1]}x{size[0]}, labelled as {labelled_size[1]}x{labelled_size[0]}"
        self.skip(split, reason, path, f"{path} ({sizes})", path)
        return None


def manifest_scope(builders: Iterable[DatasetBuilder]) -> ManifestScope:
    """Returns what the manifests that these builders followed speak for."""
    manifests, images = [], []
    for builder in builders:
        manifests += builder.manifests
        images += [item.sample.path for item in builder.readings if item.split_source == SplitSource.MANIFEST]
    return ManifestScope(manifests, images)


def check_coordinates(coordinates: Sequence[float], image_size: Size) -> None:
    """Raises unless these x and y are finite, and in or near the image. pycocotools crashes on any others."""
    if not len(coordinates):
        return
    if not math.isfinite(sum(coordinates)):
        raise ValueError("its coordinates are not all finite")
    side = max(image_size) or _MAX_UNKNOWN_SIDE
    for extreme in (min(coordinates), max(coordinates)):
        if not -MAX_OVERHANG <= extreme <= side + MAX_OVERHANG:
            raise ValueError(f"its coordinate {extreme:g} lies more than {MAX_OVERHANG:,} pixels outside the image")


def check_annotation(annotation: Annotation, image_size: Size) -> Annotation:
    """Returns the annotation, after `check_coordinates` on its polygons, its box and its keypoints."""
    if isinstance(annotation.segmentation, list):
        for polygon in annotation.segmentation:
            check_coordinates(polygon, image_size)
    check_coordinates(annotation.box, image_size)
    if annotation.keypoints:
        check_coordinates(annotation.keypoints, image_size)
    return annotation


def nested_too_deeply(path: PathLike) -> ValueError:
    """Returns the error for a JSON or YAML file whose parser has raised RecursionError."""
    return ValueError(f"{path} cannot be read: its lists or objects are nested too deeply")


def finite_floats(values: Sequence[Any]) -> list[float]:
    """Converts the values to floats, and raises ValueError for NaN or infinity."""
    numbers = list(map(float, values))
    if not math.isfinite(sum(numbers)):
        raise ValueError(f"{list_some(map(str, values))} are not all finite")
    return numbers
