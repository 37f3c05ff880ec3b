"""Windows of large images, with the objects that they show."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from .. import rotated
from ..structures.annotations import Example, Object
from ..structures.masks import CroppedMask, decode, encode

_MIN_SHARE = 0.1  # of an object's box. A smaller piece is ignored
_AROUND_OBJECTS = 0.75  # of the windows. The others lie anywhere


def cells(examples: Sequence[Example], side: int) -> Iterator[Example]:
    """Each image's objects by the tile that holds their corner, to plan sizes and limits by."""
    for example in examples:
        held = defaultdict(list)
        for item in example.objects:
            held[item.box[0] // side, item.box[1] // side].append(item)
        yield from (Example(example.path, (side, side), objects) for objects in held.values())


def tiles_in(example: Example, side: int) -> int:
    return math.ceil(example.size[0] / side) * math.ceil(example.size[1] / side)


class Crops:
    def __init__(self, side: int, oriented: bool = False) -> None:
        self.side, self.oriented = side, oriented
        self._boxes: dict[str, np.ndarray] = {}

    def draw(self, example: Example) -> tuple[int, int]:
        """A window's top and left, from torch's generator. One at the image's edge is as likely as any other."""
        where, (y, x) = torch.rand(2).tolist(), torch.rand(2).tolist()
        y, x = y * example.size[0], x * example.size[1]
        if example.objects and torch.rand(1) < _AROUND_OBJECTS:
            x1, y1, x2, y2 = example.objects[int(torch.randint(len(example.objects), []))].box
            y, x = (y1 + y2) / 2, (x1 + x2) / 2
        top, left = (
            int(max(min(at - self.side * share, size - self.side), 0))
            for at, share, size in zip((y, x), where, example.size, strict=True)
        )
        return top, left

    def __call__(self, example: Example, top: int, left: int) -> Example:
        if example.path not in self._boxes:
            self._boxes[example.path] = np.reshape([item.box for item in example.objects], (-1, 4))
        boxes, corner = self._boxes[example.path], np.array([left, top])
        near = np.flatnonzero(((boxes[:, 2:] > corner) & (boxes[:, :2] < corner + self.side)).all(1))
        return Example(example.path, (self.side, self.side), [self._cut(example.objects[i], top, left) for i in near])

    def _cut(self, item: Object, top: int, left: int) -> Object:
        whole = np.subtract(item.box, [left, top] * 2)
        if self.oriented and item.rectangle:
            moved = np.subtract(item.rectangle, [left, top, 0, 0, 0])
            shown = moved if 0 <= whole.min() <= whole.max() <= self.side else rotated.cut(moved, self.side, self.side)
            is_scrap = np.prod(shown[2:4]) < _MIN_SHARE * min(np.prod(moved[2:4]), self.side**2)
            return item.with_rectangle(shown)._replace(is_crowd=item.is_crowd or bool(is_scrap))
        box, shape, size = whole.clip(0, self.side), None, (self.side, self.side)
        if isinstance(item.shape, dict):
            part, inside = decode(item.shape).overlap(top, left, canvas := np.zeros(size, bool))
            part[...] = inside
            shape = encode(CroppedMask(canvas, 0, 0), size)
        elif item.shape:
            outlines = [(np.reshape(outline, (-1, 2)) - [left, top]).ravel().tolist() for outline in item.shape]
            shape = item._replace(shape=outlines).run_lengths(size)
        if shape and (box != whole).any():  # what is left of it may be narrower than what is left of its box
            inside, y, x = decode(shape)
            box = np.array([x, y, x + inside.shape[1], y + inside.shape[0]])
        points = item.keypoints and (np.reshape(item.keypoints, (-1, 3)) - [left, top, 0]).ravel().tolist()
        is_scrap = np.prod(box[2:] - box[:2]) < _MIN_SHARE * min(np.prod(whole[2:] - whole[:2]), self.side**2)
        return Object(item.name, box.tolist(), shape, points, item.is_crowd or bool(is_scrap))
