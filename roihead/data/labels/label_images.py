"""Label images, whose values number objects, mark all objects alike, or stand for classes."""

import csv
import functools
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from ..._files import read_text
from ..._numbers import evenly_spaced
from ...structures.annotation import Annotation
from ...structures.dataset import UNKNOWN_SIZE, Sample
from ...structures.masks import decode_rle, find_contours
from .builder import DatasetBuilder
from .folder import Folder
from .label_values import LabelImage, annotations_by_value, number_regions, read_label_image
from .mask_files import MaskFiles, is_label_image, pair_with_images

FORMAT = "label-image"
CLASS_NAME = "object"  # unless `--classes` gives a name
_CLASS_TABLE = "_classes.csv"  # Roboflow's, with the class of each value
_BACKGROUND_NAMES = ("background", "_background_", "__background__")
_SURVEYED_FILES = 8
_MIN_WHITE_EDGE_SHARE = 0.75  # masks whose edges have this much white are drawn on white
_CHECKED_IMAGES = 20
_CHECKED_OBJECTS = 20  # the number of objects that are checked in each image
# If more than this share of the checked objects have several regions, the pixel values must stand for classes.
_MAX_SCATTERED_SHARE = 1 / 3
_MAX_SCATTERED_SHARE_OF_FEW = 1 / 2  # of fewer than `_CHECKED_OBJECTS`


class _Survey(NamedTuple):
    """What a few of a data set's label images say about its background."""

    is_white: bool
    has_zero: bool


def read(folder: Folder, builder: DatasetBuilder) -> bool:
    """Adds the label images of images that no other format labels, and returns whether there were any."""
    unlabelled = [path for path in folder.images if not builder.is_labelled_elsewhere(path)]
    files = [path for path in unlabelled if is_label_image(folder.relative(path)) or folder.is_among_masks(path)]
    if len(files) in (0, len(unlabelled)):
        return False
    groups = [group for group in pair_with_images(files, folder) if not builder.is_labelled_elsewhere(group.image)]
    paired_files = [path for group in groups if group.image for path in group.paths]
    if not paired_files:
        return False
    survey = _survey(evenly_spaced(paired_files, _SURVEYED_FILES))
    class_table = functools.cache(lambda mask_folder: _read_class_table(mask_folder, builder))
    given_names = list(builder.options.classes or [CLASS_NAME])
    if len(given_names) > 1 and given_names[0].lower() in _BACKGROUND_NAMES:
        del given_names[0]
    given_table = dict(enumerate(given_names, start=1)) if len(given_names) > 1 else {}
    class_names = dict.fromkeys(given_table.values())
    numbered: list[tuple[str, Sample]] = []  # the images whose values are not classes, with their label images

    for group in tqdm(groups, "reading label images", disable=None, leave=False):
        path = group.paths[0]
        image = _read(path, survey) if group.image else None
        size = image.values.shape if image else UNKNOWN_SIZE
        sample = builder.add_image(group.image, f"the image of {path}", folder.split_of(path), size, label_file=path)
        if image is None or sample is None:
            continue
        builder.use(*group.paths)
        if group.is_per_object:
            if given_table:
                raise ValueError(f"{path} is the mask of one object, with no class. Give --classes a single name")
            sample.annotations.extend(_read_object_files(group, image, survey, given_names[0], builder))
            continue
        if table := class_table(os.path.dirname(path)) or given_table:
            class_names |= dict.fromkeys(table.values())
            sample.annotations.extend(_objects_of_classes(image.values, table, path))
        else:
            sample.annotations.extend(annotations_by_value(image.values, given_names[0]).values())
            numbered.append((path, sample))
        sample.annotations.extend(_ignored_regions(image, next(iter(table.values()), given_names[0])))
        if survey.is_white:
            builder.note("White is the background", path)

    if all(len(_objects_of(sample)) <= 1 for _, sample in numbered):
        _split_binary_masks(numbered, builder)
    else:
        _require_numbered_objects(numbered)
    builder.finish_per_image_format(folder)
    if class_names:
        builder.dataset.categories = dict(enumerate(class_names, start=1))
    return True


def _survey(paths: Sequence[str]) -> _Survey:
    white_shares = []
    has_zero = False
    for path in paths:
        image = read_label_image(path)
        white_shares.append(np.mean(_edge_of(image.values) == image.white))
        has_zero = has_zero or not image.values.all()
    return _Survey(bool(np.mean(white_shares) >= _MIN_WHITE_EDGE_SHARE), has_zero)


def _read(path: str, survey: _Survey) -> LabelImage:
    """Reads a label image, and makes its background 0. An object that had the value 0 takes the background's."""
    image = read_label_image(path)
    background = _background_of(image, survey)
    if background == 0:
        return image
    values = np.where((image.values == 0) & ~image.void, background, image.values)
    values[image.values == background] = 0
    return image._replace(values=values)


def _background_of(image: LabelImage, survey: _Survey) -> int:
    """Returns white for a set that is drawn on white, and otherwise 0 or, without that, the value around the edge."""
    if survey.is_white and (image.values == image.white).any():
        return image.white
    if not image.values.all():
        return 0
    edge = _edge_of(image.values)
    [(value, count)] = Counter(edge.tolist()).most_common(1)
    if count <= len(edge) / 2:
        return 0
    # Where other masks have a background of 0, a mask without one is a tile that objects fill.
    is_picture = image.is_colour or (value == image.white and (image.values != value).any())
    return int(value) if is_picture or not survey.has_zero else 0


def _edge_of(values: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])


def _read_object_files(
    group: MaskFiles, first: LabelImage, survey: _Survey, class_name: str, builder: DatasetBuilder
) -> list[Annotation]:
    """Returns the object of each file. Such objects may overlap, and may lie in pieces."""
    annotations: list[Annotation] = []
    for index, path in enumerate(group.paths):
        values = _read(path, survey).values if index else first.values
        if values.shape != first.values.shape:
            raise ValueError(f"{path} and {group.paths[0]} are masks of {group.image}, but differ in size")
        objects = annotations_by_value(values, class_name)
        if len(objects) > 1:
            raise ValueError(
                f"{path} lies where each file is one object of {group.image}, but has {len(objects)} values besides "
                "the background. Name it as its image if it holds all objects"
            )
        if not objects:
            builder.note("An empty mask gives no object", path)
        annotations += objects.values()
    return annotations


def _read_class_table(mask_folder: str, builder: DatasetBuilder) -> dict[int, str]:
    """Returns the class of each value above 0, from the nearest table in or above a folder. Empty if there is none."""
    path = os.path.join(mask_folder, _CLASS_TABLE)
    if not path.startswith(builder.folder.root):
        return {}
    rows = [row for row in csv.reader(read_text(path).splitlines()) if row] if os.path.isfile(path) else []
    # Roboflow's classification sets have a file of this name too, with other columns.
    if not rows or rows[0][0].strip().lower() != "pixel value":
        return _read_class_table(os.path.dirname(mask_folder), builder) if mask_folder != os.sep else {}
    builder.use(path)
    table = {}
    for value, *name_parts in rows[1:]:
        name = ",".join(name_parts).strip()
        if not value.strip().isdecimal() or not name:
            raise ValueError(f"each row of {path} needs a pixel value and a class, but one starts with {value!r}")
        if int(value) > 0:
            table[int(value)] = name
    return table


def _objects_of_classes(values: NDArray[Any], table: dict[int, str], path: str) -> list[Annotation]:
    """Returns an object for each connected region of each class."""
    annotations: list[Annotation] = []
    for value in np.unique(values[values > 0]).tolist():
        if value not in table:
            raise ValueError(
                f"{path} has the value {value:.0f}, but {_CLASS_TABLE} or --classes names only {sorted(table)}. If "
                "its values number objects, give --classes a single name"
            )
        annotations += annotations_by_value(number_regions(values == value), table[value]).values()
    return annotations


def _ignored_regions(image: LabelImage, class_name: str) -> list[Annotation]:
    """Returns the void regions that lie apart from the objects, as regions to ignore.

    A region is ignored by its box. So a border around an object, or a collar around the image, is left as background.
    So is no data in a file that has no other background.
    """
    if not image.void.any() or (image.values.astype(bool) | image.void).all():
        return []
    regions = []
    for region in annotations_by_value(number_regions(image.void), class_name).values():
        left, top, right, bottom = map(int, region.box)
        if not image.values[top:bottom, left:right].any():
            regions.append(region._replace(is_crowd=True))
    return regions


def _objects_of(sample: Sample) -> list[Annotation]:
    return [annotation for annotation in sample.annotations if not annotation.is_crowd]


def _split_binary_masks(numbered: list[tuple[str, Sample]], builder: DatasetBuilder) -> None:
    """Makes each region an object, in a set whose masks only tell objects from the background."""
    for path, sample in numbered:
        for whole in _objects_of(sample):
            mask = decode_rle(whole.segmentation)
            if _is_plainly_connected(mask.pixels):
                continue
            numbers = np.zeros(sample.size, np.int32)
            canvas, pixels = mask.overlapping_views(numbers)
            canvas[...] = number_regions(pixels)
            regions = annotations_by_value(numbers, whole.class_name)
            sample.annotations[:1] = regions.values()
            if len(regions) > 1:
                builder.note("Each region is an object, since no mask has more than two values", path)


def _is_plainly_connected(mask: NDArray[np.bool_]) -> bool:
    """Tells quickly that a cropped mask is one region: each row is a single run, which overlaps the next row's."""
    runs = mask[:, 0].sum() + np.count_nonzero(mask[:, 1:] > mask[:, :-1])
    return bool(runs == len(mask) and (mask[1:] & mask[:-1]).any(1).all())


def _require_numbered_objects(numbered: list[tuple[str, Sample]]) -> None:
    """Raises if so many objects lie in pieces that the values must stand for classes."""
    checked = [
        (path, annotation)
        for path, sample in numbered[:_CHECKED_IMAGES]
        for annotation in _objects_of(sample)[:_CHECKED_OBJECTS]
    ]
    scattered = [path for path, item in checked if len(find_contours(decode_rle(item.segmentation))) > 1]
    max_share = _MAX_SCATTERED_SHARE if len(checked) >= _CHECKED_OBJECTS else _MAX_SCATTERED_SHARE_OF_FEW
    if len(scattered) > max_share * len(checked):
        raise ValueError(
            f"{scattered[0]} gives one value to several regions, as many do. If the values 1, 2 and so on are classes, "
            "name them with --classes, and each region is an object. Otherwise number each object"
        )
