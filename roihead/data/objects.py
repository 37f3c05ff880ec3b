"""A labelled object and a labelled image, whatever format they were read from."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from pycocotools import mask

Size = tuple[int, int]  # height and width
KINDS = {"bbox": "box", "segm": "mask", "keypoints": "keypoint"}  # of labels and of AP: COCO's name, and ours


class Object(NamedTuple):
    name: str  # of its class
    box: Sequence[float]  # x1, y1, x2, y2
    shape: Any = None  # COCO's list of outlines, or its run lengths
    keypoints: Sequence[float] | None = None  # for each, x, y and whether it is labelled
    is_crowd: bool = False  # a region to ignore
    area: float = 0  # where the file states one

    @property
    def has_size(self) -> bool:
        return self.box[2] > self.box[0] and self.box[3] > self.box[1]

    def run_lengths(self, size: Size) -> dict[str, Any]:
        """Those of its mask or, if it has none, of its box."""
        if isinstance(self.shape, dict):
            is_plain = isinstance(self.shape["counts"], list)
            return mask.frPyObjects(self.shape, *size) if is_plain else self.shape
        x1, y1, x2, y2 = self.box
        outlines = self.shape or [[x1, y1, x2, y1, x2, y2, x1, y2]]
        return mask.merge(mask.frPyObjects(outlines, *size))  # type: ignore[no-any-return]


class Example(NamedTuple):
    path: str
    size: Size
    objects: list[Object]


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
