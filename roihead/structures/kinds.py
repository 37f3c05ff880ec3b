"""The kinds of output and target, and how each follows a resize, a crop, a flip and a merge of tiles.

The methods take NumPy arrays and torch tensors alike, with one row for each object. To add a kind, subclass `Kind`
and put an instance in `KINDS`. A `roihead.head.Branch` can then declare it by that name.
"""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import rotated
from .mask_forms import finish_masks

ArrayOrTensor = Any


class Kind:
    """Says how a column of per-object numbers changes with the image. This base class changes no number.

    Attributes:
        min_width, max_width: the sizes that the last axis may have. 0 means no limit.

    In `scale_factors`, `width` is also the size of the last axis, and not a width in pixels.
    """

    min_width = 0
    max_width = 0

    @staticmethod
    def scale_factors(width: int, x: float, y: float) -> list[float]:
        """Returns the factor for each of `width` numbers, when the image is stretched by `x` and `y`.

        A scripted detector compiles this function, so it must be valid TorchScript.
        """
        return [1.0] * width

    def scale(self, values: ArrayOrTensor, x: float, y: float) -> ArrayOrTensor:
        """Follows an image that is stretched by the factors `x` and `y`."""
        return values * constant_like(values, self.scale_factors(values.shape[-1], x, y))

    def shift(self, values: ArrayOrTensor, x: float, y: float) -> ArrayOrTensor:
        """Moves by `x` and `y` pixels, into or out of a crop."""
        return values

    def flip(self, values: ArrayOrTensor, axis: int, size: tuple[int, int]) -> ArrayOrTensor:
        """Follows an image of this height and width that is mirrored along x (`axis` 0) or y (`axis` 1)."""
        return values

    def merge(self, parts: NDArray[Any], boxes: NDArray[Any], union: NDArray[Any]) -> NDArray[Any]:
        """Joins the rows that several tiles gave for one object. By default the first part stands for all.

        Args:
            parts: one row from each tile, starting with the tile that saw most of the object.
            boxes: [P, 4], the upright box of each part.
            union: [4], the box around them all.
        """
        first: NDArray[Any] = parts[0]
        return first


class Values(Kind):
    """Anything that does not depend on position, of any shape and dtype."""

    def scale(self, values: ArrayOrTensor, x: float, y: float) -> ArrayOrTensor:
        return values


class Sizes(Kind):
    """Lengths or areas of any shape. A length has no direction, so it follows the geometric mean of two stretches."""

    power = 1  # of a length

    def merge(self, parts: NDArray[Any], boxes: NDArray[Any], union: NDArray[Any]) -> NDArray[Any]:
        """Scales the first part's size from its box to the whole object's."""
        growth = np.prod(union[2:] - union[:2]) / max(np.prod(boxes[0, 2:] - boxes[0, :2]), 1)
        return np.asarray(parts[0] * max(growth, 1) ** (self.power / 2), parts.dtype)


class Lengths(Sizes):
    @staticmethod
    def scale_factors(width: int, x: float, y: float) -> list[float]:
        return [math.sqrt(x * y)] * width


class Areas(Sizes):
    power = 2

    @staticmethod
    def scale_factors(width: int, x: float, y: float) -> list[float]:
        return [x * y] * width


class Points(Kind):
    """[..., 2 or more], with x and y first."""

    min_width = 2

    @staticmethod
    def scale_factors(width: int, x: float, y: float) -> list[float]:
        return [x, y] + [1.0] * (width - 2)

    def shift(self, values: ArrayOrTensor, x: float, y: float) -> ArrayOrTensor:
        return values + constant_like(values, [x, y] + [0.0] * (values.shape[-1] - 2))

    def flip(self, values: ArrayOrTensor, axis: int, size: tuple[int, int]) -> ArrayOrTensor:
        height, width = size
        if axis == 0:
            return self.shift(self.scale(values, -1, 1), width, 0)
        return self.shift(self.scale(values, 1, -1), 0, height)


class Boxes(Kind):
    """[..., 4]: x1, y1, x2, y2."""

    min_width = 4
    max_width = 4

    @staticmethod
    def scale_factors(width: int, x: float, y: float) -> list[float]:
        return [x, y, x, y]

    def shift(self, values: ArrayOrTensor, x: float, y: float) -> ArrayOrTensor:
        return values + constant_like(values, [x, y, x, y])

    def flip(self, values: ArrayOrTensor, axis: int, size: tuple[int, int]) -> ArrayOrTensor:
        """Mirrors the boxes. The two mirrored edges change places, so that x1 <= x2 and y1 <= y2 still hold."""
        height, width = size
        if axis == 0:
            return self.shift(self.scale(values[..., [2, 1, 0, 3]], -1, 1), width, 0)
        return self.shift(self.scale(values[..., [0, 3, 2, 1]], 1, -1), 0, height)

    def merge(self, parts: NDArray[Any], boxes: NDArray[Any], union: NDArray[Any]) -> NDArray[Any]:
        return np.concatenate([parts[..., :2].min(0), parts[..., 2:].max(0)], -1)

    def corners(self, values: NDArray[Any]) -> NDArray[Any]:
        """Returns [..., 4, 2]: x and y of each corner, clockwise from the top left."""
        return values[..., [0, 1, 2, 1, 2, 3, 0, 3]].reshape(*values.shape[:-1], 4, 2)

    def to_upright(self, values: NDArray[Any]) -> NDArray[Any]:
        """Returns [..., 4]: the upright box around each box."""
        return values

    def to_oriented(self, values: NDArray[Any]) -> NDArray[Any]:
        """Returns [..., 5]: each box as an oriented box."""
        xywh = self.to_xywh(values)
        sides = xywh[..., 2:]
        return np.concatenate([xywh[..., :2] + sides / 2, sides, np.zeros_like(sides[..., :1])], -1)

    def to_xywh(self, values: NDArray[Any]) -> NDArray[Any]:
        """Returns [..., 4]: the upright box around each box as COCO writes it, with x, y, width and height."""
        boxes = self.to_upright(values).astype(float)
        return np.concatenate([boxes[..., :2], boxes[..., 2:] - boxes[..., :2]], -1)


class OrientedBoxes(Boxes):
    """[..., 5]: centre x, centre y, width, height, and the angle in degrees, counter-clockwise."""

    min_width = 5
    max_width = 5

    def scale(self, values: ArrayOrTensor, x: float, y: float) -> ArrayOrTensor:
        """Follows a stretched image. Stretching shears a rotated box, so this approximates it as detectron2 does.

        With y pointing down, the box's width lies along (cos, -sin) and its height along (sin, cos). Stretching turns
        these unit vectors into (x cos, -y sin) and (x sin, y cos), whose lengths multiply the width and the height.

        The new angle follows the height's axis, so its tangent is x sin / (y cos). The formula for the tangent of a
        difference gives the change of angle. Adding that change keeps the angle within the turn that it started in.
        """
        library = _library_of(values)
        centre_x, centre_y, width, height, angle = (values[..., column] for column in range(5))
        radians = library.deg2rad(library.fmod(angle, 360))
        cos, sin = library.cos(radians), library.sin(radians)
        width = width * library.hypot(x * cos, y * sin)
        height = height * library.hypot(x * sin, y * cos)
        angle = angle + library.rad2deg(library.arctan((x - y) * sin * cos / (y * cos**2 + x * sin**2)))
        return library.stack([centre_x * x, centre_y * y, width, height, angle], -1)

    def shift(self, values: ArrayOrTensor, x: float, y: float) -> ArrayOrTensor:
        return values + constant_like(values, [x, y, 0, 0, 0])

    def flip(self, values: ArrayOrTensor, axis: int, size: tuple[int, int]) -> ArrayOrTensor:
        height, width = size
        if axis == 0:
            return self.shift(values * constant_like(values, [-1, 1, 1, 1, -1]), width, 0)
        return self.shift(values * constant_like(values, [1, -1, 1, 1, -1]), 0, height)

    def merge(self, parts: NDArray[Any], boxes: NDArray[Any], union: NDArray[Any]) -> NDArray[Any]:
        return rotated.from_corners(self.corners(parts).reshape(-1, 2))

    def corners(self, values: NDArray[Any]) -> NDArray[Any]:
        return rotated.to_corners(values)

    def to_upright(self, values: NDArray[Any]) -> NDArray[Any]:
        return rotated.enclosing_boxes(values)

    def to_oriented(self, values: NDArray[Any]) -> NDArray[Any]:
        return values.astype(float)


class Masks(Kind):
    """In an output, probabilities [..., M, M] within each box, which follow their box. In a target, [N, H, W].

    The detector's transform resizes a target's masks together with the image.
    """

    def scale(self, values: ArrayOrTensor, x: float, y: float) -> ArrayOrTensor:
        return values

    def flip(self, values: ArrayOrTensor, axis: int, size: tuple[int, int]) -> ArrayOrTensor:
        # x (`axis` 0) is a mask's last dimension, and y (`axis` 1) is the dimension before it.
        return _library_of(values).flip(values, [-1 - axis])

    def merge(self, parts: NDArray[Any], boxes: NDArray[Any], union: NDArray[Any]) -> NDArray[Any]:
        """Pastes each part into a mask of the same size that covers `union`, and keeps the highest probability."""
        height, width = parts.shape[-2:]
        left, top, right, bottom = union.tolist()
        # The parts' boxes, measured in the cells of the merged mask.
        cells = BOXES.scale(BOXES.shift(boxes, -left, -top), width / (right - left), height / (bottom - top))
        masks = parts.reshape(-1, height, width).astype(np.float32)
        pasted: NDArray[Any] = finish_masks(masks, cells, (height, width), aligned=True, form="float")
        return pasted.max(0).reshape(parts.shape[1:])  # type: ignore[no-any-return]


VALUES = Values()
POINTS = Points()
BOXES = Boxes()
ORIENTED_BOXES = OrientedBoxes()
MASKS = Masks()

# The names are stored in exported files.
KINDS: dict[str, Kind] = {
    "values": VALUES,
    "points": POINTS,
    "boxes": BOXES,
    "oriented": ORIENTED_BOXES,
    "masks": MASKS,
    "lengths": Lengths(),
    "areas": Areas(),
}


def kind_named(name: str) -> Kind:
    if name not in KINDS:
        raise ValueError(
            f"there is no kind {name!r}. The kinds are {', '.join(KINDS)}. To use another, import the module that "
            "adds it to roihead.structures.KINDS"
        )
    return KINDS[name]


def constant_like(values: ArrayOrTensor, numbers: Sequence[float]) -> ArrayOrTensor:
    """Returns `numbers` as float32: an array if `values` is one, or else a tensor on the same device."""
    if isinstance(values, np.ndarray):
        return np.array(numbers, np.float32)
    torch = _library_of(values)
    return torch.tensor(numbers, dtype=torch.float32, device=values.device)


def _library_of(values: ArrayOrTensor) -> Any:
    """Returns numpy or torch. Whoever holds a tensor has imported torch, so this module never imports it."""
    return np if isinstance(values, np.ndarray) else sys.modules["torch"]
