"""Parses one COCO annotation file, as tools and people really write it."""

import contextlib
import itertools
import json
import math
import os
import re
from collections import defaultdict
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import numpy as np
import pycocotools.mask

from ..._files import PathLike, read_text
from ...structures.annotation import MIN_POLYGON_NUMBERS, Annotation
from ...structures.dataset import Category
from ...structures.masks import check_rle
from ...structures.metadata import Size
from .angles import Angles
from .builder import check_annotation, nested_too_deeply
from .fields import fields_of
from .marks import IGNORE_MARKS, is_marked_ignored

Record = dict[str, Any]  # an object of the JSON file
# What tools write in place of a number, such as for `iscrowd`, `area` or `height`.
_WORDS_FOR_NUMBERS = {"true": 1, "false": 0, "none": 0, "": 0, "n/a": 0, "unknown": 0}
# Matches "7" and "7.0". The digits are limited because Python refuses to convert very long numbers.
_INTEGER = re.compile(r"(-?[0-9]{1,100})(\.0*)?")
_LABEL_STUDIO_FILE = "result.json"
_OTHER_MARKS = IGNORE_MARKS - {"iscrowd"}
_STANDARD_KEYS = frozenset(
    ("id", "image_id", "category_id", "bbox", "segmentation", "keypoints", "num_keypoints", "iscrowd")
)
_FIELDS = "roihead fields"  # the key under which a record keeps its further fields


class CocoImage(NamedTuple):
    id: Any
    file_name: str
    size: Size  # 0 for a side that the file does not state


class CocoFile:
    """An annotation file.

    Ids stay as the file lists them. Where an annotation refers to one, 7 and "7" are the same.

    Attributes:
        images: in the file's order.
        categories: sorted by id.
        keypoint_names: the keypoint names of the first category that lists any.
        skeleton: the pairs of keypoints that the first category with a skeleton joins, counted from 0.
        angles: has seen the angles of the annotations that were asked for.
    """

    def __init__(self, path: PathLike, angles: Angles | None = None, keeps_fields: bool = False) -> None:
        self.path = path
        self.angles = angles or Angles()
        text = read_text(path)
        try:
            contents = json.loads(text)
            records = [dict(record) for record in contents.get("annotations") or []]
            self.images = [_parse_image(record) for record in contents["images"]]
            categories = sorted(contents["categories"], key=lambda record: _sort_key(record["id"]))
            self.categories = list(dict.fromkeys(_parse_category(record) for record in categories))
            name_lists = [record["keypoints"] for record in categories if record.get("keypoints")]
            self.keypoint_names = [str(name) for name in name_lists[0]] if name_lists else []
            self.skeleton = next(filter(None, map(_parse_skeleton, categories)), [])
            is_named_so = os.path.basename(path) == _LABEL_STUDIO_FILE
            self._is_from_label_studio = is_named_so or "label studio" in str(contents.get("info")).lower()
        except RecursionError as error:
            raise nested_too_deeply(path) from error
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
            raise ValueError(f"{path} is not COCO JSON with images, annotations and categories: {error!r}") from error

        image_ids = {normalise_id(image.id) for image in self.images}
        self._class_names = {normalise_id(category.id): category.name for category in self.categories}
        if len(image_ids) < len(self.images) or len(self._class_names) < len(self.categories):
            raise ValueError(f"{path} gives one id to two images or to two categories")
        self._records_by_image = defaultdict(list)
        for number, record in enumerate(records, start=1):
            if record.get("id") is None:
                record["id"] = number
            name = f"annotation {record['id']} of {path}"
            if normalise_id(record.get("image_id")) not in image_ids:
                raise ValueError(f"{name} has an unlisted image, {record.get('image_id')!r}")
            if normalise_id(record.get("category_id")) not in self._class_names:
                raise ValueError(f"{name} has an unlisted category, {record.get('category_id')!r}")
            if keeps_fields:  # before a missing area is filled in
                record[_FIELDS] = fields_of(record, _STANDARD_KEYS)
            try:
                _complete_annotation(record)
            except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
                raise ValueError(f"{name} cannot be read: {error}") from error
            self._records_by_image[normalise_id(record.get("image_id"))].append(record)

    @property
    def has_normalised_boxes(self) -> bool:
        """Whether all its boxes lie within 0..1, and so cannot be in pixels."""
        boxes = [record["bbox"] for records in self._records_by_image.values() for record in records]
        return bool(boxes) and all(0 < max(box) <= 1 for box in boxes)

    def is_for_rotated(self, image: CocoImage) -> bool:
        """Tells whether an image's boxes are for it after a quarter turn, although its stated size is from before.

        Label Studio writes such files. In any other, the boxes must fit the rotated image alone.
        """
        boxes = [record["bbox"] for record in self._records_by_image.get(normalise_id(image.id), ())]

        def fit(height: int, width: int) -> bool:
            return all(box[0] + box[2] <= width + 1 and box[1] + box[3] <= height + 1 for box in boxes)

        if not boxes:
            return True
        return fit(*image.size[::-1]) and (self._is_from_label_studio or not fit(*image.size))

    def annotations(self, image: CocoImage, size: Size | None = None) -> list[Annotation]:
        """Returns the annotations of one of `images`, whose real `size` may be known. Raises for one that misfits."""
        size = size or image.size
        annotations = []
        for record in self._records_by_image.get(normalise_id(image.id), ()):
            try:
                annotations.append(check_annotation(self._to_annotation(record, size), size))
            except (ValueError, TypeError) as error:
                raise ValueError(f"annotation {record['id']} of {self.path} cannot be read: {error}") from error
        return annotations

    def _to_annotation(self, record: Record, image_size: Size) -> Annotation:
        segmentation = record.get("segmentation") or None
        is_rle = isinstance(segmentation, dict)
        if isinstance(segmentation, list):
            segmentation = [polygon for polygon in segmentation if len(polygon) >= MIN_POLYGON_NUMBERS] or None
        elif segmentation and min(image_size) > 0 and tuple(segmentation["size"]) != image_size:
            raise ValueError("its mask does not have its image's size")

        x, y, width, height = record["bbox"][:4]
        # detectron2 writes a rotated box as a `bbox` of five numbers.
        oriented_box = None
        if len(record["bbox"]) == 5:
            oriented_box = [x, y, width, height, self.angles.to_degrees(record["bbox"][4], str(self.path))]
        is_crowd = record["iscrowd"]
        attributes = record.get("attributes")
        is_from_cvat = isinstance(attributes, dict) and "occluded" in attributes
        # CVAT marks every painted (run-length) mask as a crowd, so its `iscrowd` is ignored for such masks. It stores a
        # rotated box as the unrotated box and a clockwise angle.
        if is_from_cvat:
            is_crowd = bool(record["attributes"].get("is_crowd", is_crowd and not is_rle))
            clockwise_angle = 0 if segmentation else float(record["attributes"].get("rotation") or 0)
            if clockwise_angle:
                clockwise_angle = self.angles.to_degrees(clockwise_angle, str(self.path))
                oriented_box = [x + width / 2, y + height / 2, width, height, -clockwise_angle]
        if not _OTHER_MARKS.isdisjoint(record):
            is_crowd = is_crowd or is_marked_ignored({key: record[key] for key in _OTHER_MARKS & record.keys()})
        if isinstance(attributes, dict):
            is_crowd = is_crowd or is_marked_ignored(attributes)
        annotation = Annotation(
            class_name=self._class_names[normalise_id(record.get("category_id"))],
            box=(x, y, x + width, y + height),
            segmentation=segmentation,
            keypoints=record.get("keypoints") or None,
            is_crowd=is_crowd,
            area=record["area"],
            attributes=record.get(_FIELDS),
        )
        return annotation.with_oriented_box(oriented_box) if oriented_box else annotation


def normalise_id(id: Any) -> int | str:
    """Returns the same value for an id that is written as a number and as text."""
    if type(id) is int:
        return id
    text = str(id).strip()
    match = _INTEGER.fullmatch(text)
    return int(match[1]) if match else text


def _sort_key(id: Any) -> tuple[bool, int | str]:
    """Puts numbers before text."""
    return isinstance(normalise_id(id), str), normalise_id(id)


def _parse_image(record: Record) -> CocoImage:
    hash(record["id"])  # raises for a list or a dict
    size = round(_number_or_zero(record.get("height"))), round(_number_or_zero(record.get("width")))
    if "file_name" not in record and "coco_url" in record:  # LVIS, whose addresses end as in train2017/1.jpg
        return CocoImage(record["id"], unquote(urlsplit(str(record["coco_url"])).path).lstrip("/"), size)
    return CocoImage(record["id"], str(record["file_name"]).replace("\\", "/"), size)


def _parse_skeleton(category: dict[str, Any]) -> list[list[int]]:
    """Returns a category's limbs, counted from 0. They serve only pictures, so one that is malformed is passed over."""
    listed = category.get("skeleton")
    limbs = [
        limb
        for limb in (listed if isinstance(listed, list) else ())
        if isinstance(limb, list) and len(limb) == 2 and all(isinstance(end, int) and end >= 0 for end in limb)
    ]
    first = 0 if any(0 in limb for limb in limbs) else 1  # COCO counts from 1, but some tools write from 0
    return [[start - first, end - first] for start, end in limbs]


def _parse_category(record: Record) -> Category:
    return Category(record["id"], str(record["name"]).strip())


def _number_or_zero(value: Any) -> float:
    """Converts a value to a number, with 0 for a negative number and for a word that means a missing number."""
    if type(value) in (int, float):
        number = value
    else:
        text = str(value).strip().lower()
        number = float(_WORDS_FOR_NUMBERS.get(text, text))
    return number if number > 0 else 0


def _flatten(numbers: Any) -> list[float]:
    """Returns a flat list of floats, from a list of numbers or from a list of points."""
    if not isinstance(numbers, list):
        raise TypeError(f"{numbers!r} is not a list")
    if numbers and isinstance(numbers[0], list):
        numbers = itertools.chain.from_iterable(numbers)
    return [float(number) for number in numbers]


def _complete_annotation(record: Record) -> None:
    """Gives an annotation, in place, the numbers that scoring needs. Files often lack them, or have them as text."""
    record["iscrowd"] = _number_or_zero(record.get("iscrowd")) > 0
    segmentation = record.get("segmentation")
    if segmentation and isinstance(segmentation, list):
        first = segmentation[0]
        # COCO wants a list of polygons, but some tools write one polygon, as numbers or as [x, y] points.
        is_list_of_polygons = first is None or (isinstance(first, list) and len(first) != 2)
        polygons = segmentation if is_list_of_polygons else [segmentation]
        segmentation = record["segmentation"] = [_flatten(polygon) for polygon in polygons if polygon]
        if not math.isfinite(sum(map(sum, segmentation))):
            raise ValueError("the coordinates of its polygon are not all finite")
    elif segmentation and isinstance(segmentation, dict):
        check_rle(segmentation)
        segmentation["size"] = [int(side) for side in segmentation["size"]]
    elif segmentation:
        raise TypeError("its segmentation is neither polygons nor run lengths")
    # A missing box is taken from the outline: the segmentation, or else the labelled keypoints.
    outline = segmentation
    if record.get("keypoints"):
        keypoints = np.reshape(_flatten(record["keypoints"]), (-1, 3))
        keypoints[(keypoints[:, 2:] == 0) & np.isnan(keypoints)] = 0  # some tools write NaN for an unlabelled point
        record["keypoints"] = keypoints.ravel().tolist()
        outline = segmentation or [keypoints[keypoints[:, 2] > 0, :2]]

    box = record.get("bbox")
    area = _number_or_zero(record.get("area"))
    if not box or not area:
        with contextlib.suppress(ValueError, KeyError, TypeError):  # there may be no outline, and a box needs none
            outline_box, outline_area = _box_and_area(outline)
            box = box or outline_box
            if segmentation:
                area = area or outline_area
    if not box:
        raise ValueError("it has no bbox, and no segmentation to take one from")
    record["bbox"] = _flatten(box)
    if len(record["bbox"]) not in (4, 5) or not math.isfinite(sum(record["bbox"])):
        raise ValueError(f"its bbox is {box}")
    record["area"] = area or max(math.prod(record["bbox"][2:4]), 0)


def _box_and_area(segmentation: Any) -> tuple[list[float], float]:
    """Returns the box (x, y, width, height) and the area of polygons or of run lengths."""
    if isinstance(segmentation, dict):
        rle = segmentation
        if isinstance(rle["counts"], list):
            rle = pycocotools.mask.frPyObjects(rle, *rle["size"])
        return pycocotools.mask.toBbox(rle).tolist(), float(pycocotools.mask.area(rle))
    polygons = [np.reshape(polygon, (-1, 2)) for polygon in segmentation]
    area = 0.0
    for polygon in polygons:
        x, y = polygon.T
        area += float(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2)  # the shoelace formula
    points = np.concatenate(polygons)
    return [*points.min(0), *np.ptp(points, axis=0)], area
