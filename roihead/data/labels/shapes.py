"""Makes objects of the shapes that people draw in LabelMe and CVAT, where a group of shapes is one object."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pycocotools.mask
from numpy.typing import NDArray

from ...structures.annotation import Annotation
from ...structures.attributes import Fields, as_text
from ...structures.dataset import Sample
from ...structures.masks import CroppedMask, encode_rle
from ...structures.metadata import Size

Keypoints = dict[str, list[float]]  # x, y and COCO's visibility, by name
_ELLIPSE_CORNERS = 32  # an ellipse becomes a polygon with this many corners


class DrawnObject(NamedTuple):
    """An object whose keypoints are not yet in order, since that takes the names of the whole data set."""

    annotation: Annotation
    keypoints: Keypoints


class Drawing:
    """Collects the shapes of one image. Shapes with one class and one group are the parts of one object."""

    def __init__(self, image_size: Size) -> None:
        self._image_size = image_size
        self._parts: dict[tuple[str, Hashable], list[Annotation]] = defaultdict(list)
        self._keypoints: dict[Hashable, Keypoints] = defaultdict(dict)
        self._name_counts: dict[tuple[Hashable, str], int] = defaultdict(int)

    def add_part(self, part: Annotation, group: Hashable | None) -> None:
        self._parts[part.class_name, object() if group is None else group].append(part)

    def add_keypoints(self, keypoints: Keypoints, group: Hashable) -> None:
        """Adds keypoints to a group. If it has an `eye` already, the next is `eye_2`."""
        for name, point in keypoints.items():
            self._name_counts[group, name] += 1
            count = self._name_counts[group, name]
            self._keypoints[group][name if count == 1 else f"{name}_{count}"] = point

    def has_stray_keypoints(self) -> bool:
        """Tells whether some group has keypoints, but no object."""
        return bool(self._keypoints and self._keypoints.keys() - {group for _, group in self._parts})

    def objects(self) -> list[DrawnObject]:
        """Returns the objects. Where a group has several, such as a person and a hat, the largest has its keypoints."""
        joined = {key: _join_parts(parts, self._image_size) for key, parts in self._parts.items()}
        owners = {}
        if self._keypoints:
            owners = {key[1]: key for key in sorted(joined, key=lambda key: joined[key].box_area)}
        return [
            DrawnObject(annotation, self._keypoints[key[1]] if owners.get(key[1]) == key else {})
            for key, annotation in joined.items()
        ]


def add_objects(objects: Iterable[tuple[Sample, DrawnObject]], keypoint_names: Sequence[str]) -> None:
    """Appends each object to its sample, with its keypoints in the order of the names."""
    for sample, (annotation, keypoints) in objects:
        if keypoints:
            numbers = [number for name in keypoint_names for number in keypoints.get(name, [0, 0, 0])]
            annotation = annotation._replace(keypoints=numbers)
        sample.annotations.append(annotation)


def ellipse_polygon(x: float, y: float, x_radius: float, y_radius: float, clockwise_degrees: float = 0) -> list[float]:
    """Returns the polygon of an ellipse with its centre at x, y."""
    cos, sin = math.cos(math.radians(clockwise_degrees)), math.sin(math.radians(clockwise_degrees))
    polygon = []
    for corner in range(_ELLIPSE_CORNERS):
        angle = corner * math.tau / _ELLIPSE_CORNERS
        along, across = x_radius * math.cos(angle), y_radius * math.sin(angle)
        polygon += [x + along * cos - across * sin, y + along * sin + across * cos]
    return polygon


def painted_object(class_name: str, pixels: NDArray[Any], top: int, left: int, image_size: Size) -> Annotation:
    """Returns the object of a mask that was cropped at `top`, `left`. Pixels outside the image are dropped."""
    height, width = image_size
    inside = pixels[max(-top, 0) : max(height - top, 0), max(-left, 0) : max(width - left, 0)]
    mask = CroppedMask(inside, max(top, 0), max(left, 0)) if inside.size else CroppedMask(np.zeros((1, 1), bool), 0, 0)
    return Annotation(class_name, box=()).with_rle(encode_rle(mask, image_size))


def _joint_box(parts: Sequence[Annotation]) -> tuple[float, float, float, float]:
    x1s, y1s, x2s, y2s = zip(*(part.box for part in parts), strict=True)
    return min(x1s), min(y1s), max(x2s), max(y2s)


def _join_parts(parts: list[Annotation], image_size: Size) -> Annotation:
    """Returns one annotation for an object that was drawn as several shapes, with their joint box and mask."""
    if len(parts) == 1:
        return parts[0]
    parts = [part for part in parts if part.has_size] or parts
    masks = [part for part in parts if part.segmentation]
    boxes = [part for part in parts if not part.segmentation]
    if any(isinstance(part.segmentation, dict) for part in masks):
        segmentation = pycocotools.mask.merge([part.to_rle(image_size) for part in masks])
    else:
        segmentation = [polygon for part in masks for polygon in part.segmentation] or None
    joined = Annotation(parts[0].class_name, _joint_box(parts))
    if masks and len(boxes) == 1:
        x1, y1, x2, y2 = _joint_box(masks)
        left, top, right, bottom = boxes[0].box
        if left <= (x1 + x2) / 2 <= right and top <= (y1 + y2) / 2 <= bottom:  # the box was drawn for the mask
            joined = boxes[0]
    joined = joined._replace(segmentation=segmentation, is_crowd=any(part.is_crowd for part in parts))
    return joined._replace(attributes=_joint_fields(parts))


def _joint_fields(parts: Sequence[Annotation]) -> Fields | None:
    """Returns each field of the first part that has it. A flag counts if any part has it set."""
    fields: dict[str, Any] = {}
    for part in parts:
        for name, value in (part.attributes or {}).items():
            if as_text(fields.get(name)) is None or (as_text(fields[name]), as_text(value)) == ("false", "true"):
                fields[name] = value
    return fields or None
