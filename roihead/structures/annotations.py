"""A labelled object and a labelled image, whatever format they were read from."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask

from .. import rotated
from .masks import LONGEST_RUN, CroppedMask, decode, encode

Size = tuple[int, int]  # height and width
KINDS = {"bbox": "box", "segm": "mask", "keypoints": "keypoint"}  # of labels and of AP: COCO's name, and ours


class Object(NamedTuple):
    name: str  # of its class
    box: Sequence[float]  # x1, y1, x2, y2
    shape: Any = None  # COCO's list of outlines, or its run lengths
    keypoints: Sequence[float] | None = None  # for each, x, y and whether it is labelled
    is_crowd: bool = False  # a region to ignore
    area: float = 0  # where the file states one
    rectangle: Sequence[float] | None = None  # an oriented box, which `box` is then around

    @property
    def has_size(self) -> bool:
        return self.box[2] > self.box[0] and self.box[3] > self.box[1]

    def with_rectangle(self, rectangle: Any) -> "Object":
        return self._replace(
            box=rotated.enclosing_boxes(rectangle).tolist(), rectangle=rotated.by_long_side(rectangle).tolist()
        )

    def oriented(self) -> "Object":
        """With only a rectangle: its own, or else the smallest around its shape, or else its box."""
        x1, y1, x2, y2 = self.box
        rectangle: Any = self.rectangle or [(x1 + x2) / 2, (y1 + y2) / 2, max(x2 - x1, 0), max(y2 - y1, 0), 0]
        if not self.rectangle and self.shape and len(points := _points_of(self.shape)):
            rectangle = rotated.from_corners(points)
        own = self._replace(shape=None, keypoints=None)
        return own.with_rectangle(rectangle if min(rectangle[2:4]) > 1e-6 else [*rectangle[:2], 0, 0, 0])

    def run_lengths(self, size: Size) -> dict[str, Any]:
        """Those of its mask or, if it has none, of its box."""
        if size[0] * size[1] > LONGEST_RUN:
            return encode(self.window(size), size)
        if isinstance(self.shape, dict):
            is_plain = isinstance(self.shape["counts"], list)
            return mask.frPyObjects(self.shape, *size) if is_plain else self.shape
        return mask.merge(mask.frPyObjects(self._outlines(), *size))  # type: ignore[no-any-return]

    def window(self, size: Size) -> CroppedMask:
        """The same pixels, in an image of any size."""
        if isinstance(self.shape, dict):
            return decode(self.shape)
        points = _points_of(self._outlines())
        low, high = (np.clip(x, 0, size[::-1]).astype(int) for x in (points.min(0) - 1, points.max(0) + 2))
        moved = [(_points_of([outline]) - low).ravel().tolist() for outline in self._outlines()]
        inside, top, left = decode(mask.merge(mask.frPyObjects(moved, *(high - low)[::-1].tolist())))
        return CroppedMask(inside, top + int(low[1]), left + int(low[0]))

    def _outlines(self) -> Any:
        x1, y1, x2, y2 = self.box
        return self.shape or [[x1, y1, x2, y1, x2, y2, x1, y2]]


class Example(NamedTuple):
    path: str
    size: Size
    objects: list[Object]

    def oriented(self) -> "Example":
        return self._replace(objects=[item.oriented() for item in self.objects])


def _points_of(shape: Any) -> Any:
    """[P, 2]: those of outlines, or the outer corners of each row of a mask's pixels."""
    if not isinstance(shape, dict):
        return np.concatenate([np.reshape(outline[: len(outline) // 2 * 2], (-1, 2)) for outline in shape])
    inside, top, left = decode(shape)
    if not len(rows := np.flatnonzero(inside.any(1))):
        return []
    ends = inside[rows].argmax(1), inside.shape[1] - inside[rows, ::-1].argmax(1)
    return np.concatenate([np.column_stack([left + x, top + rows + down]) for x in ends for down in (0, 1)])


def outlined(name: str, outlines: list[list[float]], is_crowd: bool = False) -> Object:
    """Each outline is x, y, x, y and so on."""
    xs, ys = ([number for outline in outlines for number in outline[axis::2]] for axis in (0, 1))
    shape = [outline for outline in outlines if len(outline) >= 6]
    return Object(name, (min(xs), min(ys), max(xs), max(ys)), shape or None, is_crowd=is_crowd)


def kinds_of(objects: Iterable[Object]) -> list[str]:
    """What they can train and score, by COCO's names. Masks count if most objects have one."""
    single = [item for item in objects if not item.is_crowd]
    has_masks = 2 * sum(item.shape is not None for item in single) > len(single)
    has_keypoints = any(any(item.keypoints[2::3]) for item in single if item.keypoints)
    return ["bbox", *["segm"] * has_masks, *["keypoints"] * has_keypoints]
