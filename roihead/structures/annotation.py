"""A labelled object, whatever format it was read from."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pycocotools.mask
from numpy.typing import ArrayLike, NDArray

from .. import rotated
from .masks import MAX_RUN_LENGTH, CroppedMask, Rle, decode_rle, encode_rle
from .metadata import Size

Polygons = list[list[float]]  # as in COCO, each is x, y, x, y and so on
MIN_POLYGON_NUMBERS = 6  # three points
_MIN_ORIENTED_SIDE = 1e-6  # in pixels. A thinner box is a line, whose thickness is only rounding error
HIDDEN = 1  # COCO's flag for a keypoint that is labelled, but hidden. One that is not labelled has 0
VISIBLE = 2
MIN_MASKS_TO_TRAIN = 20  # fewer, among many boxes, are strays that would not teach a mask branch
IOU_TYPES = {"bbox": "box", "segm": "mask", "keypoints": "keypoint"}  # COCO's names for what is scored, and our words


class Annotation(NamedTuple):
    """One labelled object, or a region to ignore, in the pixels of its image."""

    class_name: str
    box: Sequence[float]  # x1, y1, x2, y2
    segmentation: Any = None  # Polygons or Rle
    keypoints: Sequence[float] | None = None  # each keypoint's x, y and whether it is labelled
    is_crowd: bool = False  # a region to ignore
    area: float = 0  # 0 unless the label file states an area
    oriented_box: Sequence[float] | None = None  # if there is one, `box` is the upright box around it
    attributes: Mapping[str, Any] | None = None  # its further fields as the file has them, if the reader kept them

    @classmethod
    def from_polygons(cls, class_name: str, polygons: Polygons, is_crowd: bool = False) -> "Annotation":
        """Returns an annotation whose box encloses all the points. Polygons of under three points give no mask."""
        xs = [x for polygon in polygons for x in polygon[0::2]]
        ys = [y for polygon in polygons for y in polygon[1::2]]
        segmentation = [polygon for polygon in polygons if len(polygon) >= MIN_POLYGON_NUMBERS]
        return cls(class_name, (min(xs), min(ys), max(xs), max(ys)), segmentation or None, is_crowd=is_crowd)

    @property
    def has_size(self) -> bool:
        x1, y1, x2, y2 = self.box
        return x2 > x1 and y2 > y1

    @property
    def box_area(self) -> float:
        x1, y1, x2, y2 = self.box
        return (x2 - x1) * (y2 - y1)

    @property
    def is_object(self) -> bool:
        """Whether it is one object with a size, and not a region to ignore."""
        return self.has_size and not self.is_crowd

    @property
    def has_labelled_keypoints(self) -> bool:
        return bool(self.keypoints and any(self.keypoints[2::3]))

    def reason_not_trained(self, image_size: Size) -> str | None:
        """Returns why training leaves this annotation out, or None if training uses it.

        The reason is a plural noun phrase, to follow a count in a message.
        """
        x1, y1, x2, y2 = self.box
        height, width = image_size
        if self.is_crowd:
            return "crowds or difficult objects, whose regions are ignored"
        if not self.has_size:
            return "boxes of no size"
        if x2 <= 0 or y2 <= 0 or x1 >= width or y1 >= height:
            return "boxes outside their image"
        return None

    def with_oriented_box(self, oriented_box: ArrayLike) -> "Annotation":
        """Returns a copy with this oriented box, and with the upright box around it as `box`."""
        return self._replace(
            box=rotated.enclosing_boxes(oriented_box).tolist(), oriented_box=rotated.by_long_side(oriented_box).tolist()
        )

    def with_rle(self, rle: Rle) -> "Annotation":
        """Returns a copy with this mask, and with the box around it."""
        x, y, width, height = pycocotools.mask.toBbox(rle).tolist()
        return self._replace(box=(x, y, x + width, y + height), segmentation=rle)

    def to_oriented(self) -> "Annotation":
        """Returns a copy that has an oriented box, and no mask or keypoints.

        The oriented box is the labelled one if there is one, or else the smallest rectangle around the mask, or else
        the upright box at an angle of 0.
        """
        oriented_box: Any = self.oriented_box
        if not oriented_box:
            points = _outline_points(self.segmentation) if self.segmentation else np.zeros((0, 2))
            oriented_box = rotated.from_corners(points) if len(points) else _box_as_oriented(self.box)
        if min(oriented_box[2:4]) <= _MIN_ORIENTED_SIDE:
            oriented_box = [*oriented_box[:2], 0, 0, 0]
        return self._replace(segmentation=None, keypoints=None).with_oriented_box(oriented_box)

    def to_rle(self, image_size: Size) -> Rle:
        """Returns the run lengths of its mask or, if it has none, of its box."""
        height, width = image_size
        if height * width > MAX_RUN_LENGTH:
            return encode_rle(self.to_cropped_mask(image_size), image_size)
        rle: Rle
        if not isinstance(self.segmentation, dict):
            rle = pycocotools.mask.merge(pycocotools.mask.frPyObjects(self._polygons(), height, width))
        elif isinstance(self.segmentation["counts"], list):
            rle = pycocotools.mask.frPyObjects(self.segmentation, height, width)
        else:
            rle = self.segmentation
        return rle

    def to_cropped_mask(self, image_size: Size) -> CroppedMask:
        """Returns the same pixels as `to_rle`, in an image of any size."""
        if isinstance(self.segmentation, dict):
            return decode_rle(self.segmentation)
        height, width = image_size
        points = _outline_points(self._polygons())
        # Draw the polygons in a window around them, with a margin for pycocotools' rounding.
        left, top = np.clip(points.min(0) - 1, 0, [width, height]).astype(int).tolist()
        right, bottom = np.clip(points.max(0) + 2, 0, [width, height]).astype(int).tolist()
        polygons = [(_polygon_points(polygon) - [left, top]).ravel().tolist() for polygon in self._polygons()]
        mask = decode_rle(pycocotools.mask.merge(pycocotools.mask.frPyObjects(polygons, bottom - top, right - left)))
        return CroppedMask(mask.pixels, mask.top + top, mask.left + left)

    def _polygons(self) -> Polygons:
        x1, y1, x2, y2 = self.box
        return self.segmentation or [[x1, y1, x2, y1, x2, y2, x1, y2]]


def labelled_iou_types(annotations: Iterable[Annotation], min_masks: int = MIN_MASKS_TO_TRAIN) -> list[str]:
    """Returns the keys of `IOU_TYPES` that the annotations are labelled for.

    "segm" needs `min_masks` objects with a mask, or masks on most objects.
    """
    objects = [annotation for annotation in annotations if not annotation.is_crowd]
    with_masks = [annotation for annotation in objects if annotation.segmentation is not None]
    iou_types = ["bbox"]
    if len(with_masks) >= min_masks or len(with_masks) > len(objects) / 2:
        iou_types.append("segm")
    if any(annotation.has_labelled_keypoints for annotation in objects):
        iou_types.append("keypoints")
    return iou_types


def _box_as_oriented(box: Sequence[float]) -> list[float]:
    x1, y1, x2, y2 = box
    return [(x1 + x2) / 2, (y1 + y2) / 2, max(x2 - x1, 0), max(y2 - y1, 0), 0]


def _polygon_points(polygon: list[float]) -> NDArray[Any]:
    """Returns [P, 2], without a last x that has no y."""
    return np.reshape(polygon[: len(polygon) // 2 * 2], (-1, 2))


def _outline_points(segmentation: Polygons | Rle) -> NDArray[Any]:
    """Returns [P, 2]: the points of polygons, or the outer corners of each row of a mask's pixels."""
    if not isinstance(segmentation, dict):
        return np.concatenate([_polygon_points(polygon) for polygon in segmentation])
    mask = decode_rle(segmentation)
    rows = np.flatnonzero(mask.pixels.any(1))
    if len(rows) == 0:
        return np.zeros((0, 2))
    # `argmax` finds the first pixel that is set in each row, and in the reversed row the last.
    lefts = mask.left + mask.pixels[rows].argmax(1)
    rights = mask.left + mask.pixels.shape[1] - mask.pixels[rows, ::-1].argmax(1)
    tops = mask.top + rows
    return np.concatenate([np.column_stack([x, y]) for x in (lefts, rights) for y in (tops, tops + 1)])
