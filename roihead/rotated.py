"""Oriented boxes [..., 5]: centre x, centre y, width, height, and the angle in degrees, counter-clockwise.

These take anything that NumPy can read, give float64 arrays, and need no torch.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

__all__ = ["from_convention", "from_corners", "to_convention", "to_corners"]

Array = NDArray[Any]
_SIGNS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
# All turn clockwise. Each has its degrees per unit and, if its width is the longer side, its least angle.
_CONVENTIONS = {"opencv": (1, None), "oc": (180 / np.pi, None), "le90": (180 / np.pi, -90), "le135": (180 / np.pi, -45)}


def _boxes(boxes: ArrayLike) -> Array:
    array = np.asarray(boxes, float)
    if array.shape != (0,) and array.shape[-1:] != (5,):
        raise ValueError(f"an oriented box has 5 numbers, but these have the shape {list(array.shape)}")
    return array.reshape(0, 5) if array.shape == (0,) else array


def _cos_and_sin(boxes: Array) -> tuple[Array, Array]:
    radians = np.radians(np.fmod(boxes[..., 4], 360))
    return np.cos(radians), np.sin(radians)


def to_corners(boxes: ArrayLike) -> Array:
    """[..., 4, 2]: x and y, clockwise from the corner that is the top left one at an angle of 0."""
    own = _boxes(boxes)[..., None, :]
    (cos, sin), (across, down) = _cos_and_sin(own), np.moveaxis(own[..., 2:4] * _SIGNS / 2, -1, 0)
    corners: Array = own[..., :2] + np.stack([across * cos + down * sin, down * cos - across * sin], -1)
    return corners


def from_corners(points: ArrayLike) -> Array:
    """The smallest rectangle around each set of `points` [..., P, 2], such as four corners or an outline.

    Its longer side is the width, and its angle is in (-90, 90].
    """
    import shapely

    given = np.asarray(points, float)
    if given.ndim < 2 or given.shape[-1] != 2 or not given.shape[-2] or not np.isfinite(given).all():
        raise ValueError(f"points must be finite and have the shape [..., P, 2], but have {list(given.shape)}")
    sets = given.reshape(-1, *given.shape[-2:])
    if not len(sets):
        return np.zeros((*given.shape[:-2], 5))
    lines = shapely.linestrings(np.concatenate([sets, sets[:, :1]], 1) - sets[:, :1])  # near 0, for precision
    found, owner = shapely.get_coordinates(shapely.oriented_envelope(lines), return_index=True)
    first, last = (np.searchsorted(owner, np.arange(len(sets)), side) for side in ("left", "right"))
    a, b, c = (found[np.minimum(first + step, last - 1)] for step in range(3))  # it may be a line or a point
    sides, angle = np.linalg.norm([b - a, c - b], axis=2).T, -np.degrees(np.arctan2(*(b - a).T[::-1]))
    return by_long_side(np.column_stack([sets[:, 0] + (a + c) / 2, sides, angle])).reshape(*given.shape[:-2], 5)


def _quarter_turned(boxes: Array, quarters: Array) -> Array:
    """The same boxes, with so many times 90 taken from the last number."""
    sides = np.where(quarters[..., None] % 2 == 1, boxes[..., 3:1:-1], boxes[..., 2:4])
    return np.concatenate([boxes[..., :2], sides, boxes[..., 4:] - 90 * quarters[..., None]], -1)


def near_angle(boxes: ArrayLike, angle: Any) -> Array:
    """The same boxes, with their angles within 45 degrees of this one."""
    own = _boxes(boxes).copy()
    own[..., 4] = np.fmod(own[..., 4], 180)
    return _quarter_turned(own, np.floor((own[..., 4] - angle) / 90 + 0.5))


def by_long_side(boxes: ArrayLike) -> Array:
    own = near_angle(boxes, 0)
    return _quarter_turned(own, (own[..., 3] > own[..., 2]) * np.where(own[..., 4] > 0, 1, -1))


def _convention(name: str) -> tuple[float, int | None]:
    if name not in _CONVENTIONS:
        raise ValueError(f"the convention must be one of {', '.join(_CONVENTIONS)}, not {name!r}")
    return _CONVENTIONS[name]


def to_convention(boxes: ArrayLike, name: str) -> Array:
    """The same boxes as another library writes them, with clockwise angles.

    Args:
        name: "opencv" has degrees in (0, 90], and MMRotate's "oc" the same in radians. Its "le90" and "le135" have
            the longer side as the width, and radians in [-pi / 2, pi / 2) and in [-pi / 4, 3 pi / 4).
    """
    unit, least = _convention(name)
    own = near_angle(boxes, -45) if least is None else by_long_side(boxes)
    own[..., 4] = (-own[..., 4] if least is None else (-own[..., 4] - least) % 180 + least) / unit
    return own


def from_convention(boxes: ArrayLike, name: str) -> Array:
    """The reverse of `to_convention`, for any angles. The sides stay as they are."""
    own: Array = _boxes(boxes) * np.array([1, 1, 1, 1, -_convention(name)[0]])
    return own


def enclosing_boxes(boxes: ArrayLike) -> Array:
    """The upright boxes around them, as x1, y1, x2, y2."""
    corners = to_corners(boxes)
    return np.concatenate([corners.min(-2), corners.max(-2)], -1)


def from_coco(box: ArrayLike) -> Array:
    """One box of a COCO file. Four numbers are an upright one's corner and sides."""
    own = np.asarray(box, float)
    return own if len(own) == 5 else np.array([*own[:2] + own[2:] / 2, *own[2:], 0])


def scaled(boxes: Array, x: float, y: float) -> Array:
    """As `scaled` in head/box/oriented.py."""
    cos, sin = _cos_and_sin(boxes)
    factors = np.broadcast_arrays(x, y, np.hypot(x * cos, y * sin), np.hypot(x * sin, y * cos), 1)
    result: Array = boxes * np.stack(factors, -1)
    result[..., 4] += np.degrees(np.arctan((x - y) * sin * cos / (y * cos**2 + x * sin**2)))
    return result.astype(boxes.dtype)


def overlaps(first: ArrayLike, second: ArrayLike, is_region: ArrayLike = False) -> Array:
    """[N, M]: their IoU or, where one of the second `is_region`, the share of the first that it covers."""
    import shapely

    own, others = (shapely.convex_hull(shapely.multipoints(to_corners(boxes))) for boxes in (first, second))
    rows, columns = shapely.STRtree(others).query(own)
    shared, areas = shapely.area(shapely.intersection(own[rows], others[columns])), shapely.area(own[rows])
    whole = np.where(
        np.broadcast_to(is_region, len(others))[columns], areas, areas + shapely.area(others[columns]) - shared
    )
    result = np.zeros((len(own), len(others)))
    result[rows, columns] = shared / np.maximum(whole, 1e-300)
    return result


def cut(box: ArrayLike, width: float, height: float) -> Array:
    """The smallest rectangle around what an image of this size shows of one box."""
    import shapely

    inside = shapely.convex_hull(shapely.multipoints(to_corners(box))) & shapely.box(0, 0, width, height)
    return np.zeros(5) if inside.is_empty else from_corners(shapely.get_coordinates(inside))
