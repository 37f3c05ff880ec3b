"""Oriented boxes [..., 5]: centre x, centre y, width, height, and the angle in degrees, counter-clockwise.

These functions take anything that NumPy can read, return float64 arrays, and need no torch.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

__all__ = ["from_convention", "from_corners", "to_convention", "to_corners"]

Array = NDArray[Any]
_CORNER_SIGNS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])  # x and y from the centre, clockwise from the top left
_TINY_AREA = 1e-300  # keeps the IoU of boxes with no area from being 0 / 0


class _Convention(NamedTuple):
    """How another library writes angles. In all these conventions a positive angle turns a box clockwise."""

    degrees_per_unit: float
    # If the convention makes the longer side the width, its angles span 180 degrees, starting from this many degrees.
    # None stands for a convention whose angles lie in (0, 90].
    min_angle: int | None


_CONVENTIONS = {
    "opencv": _Convention(1, None),
    "oc": _Convention(180 / np.pi, None),
    "le90": _Convention(180 / np.pi, -90),
    "le135": _Convention(180 / np.pi, -45),
}


def _as_boxes(boxes: ArrayLike) -> Array:
    array = np.asarray(boxes, float)
    if array.shape == (0,):
        return array.reshape(0, 5)
    if array.shape[-1:] != (5,):
        raise ValueError(f"an oriented box has 5 numbers, but these have the shape {list(array.shape)}")
    return array


def to_corners(boxes: ArrayLike) -> Array:
    """Returns the corners [..., 4, 2] of the boxes, as x and y.

    The corners run clockwise, starting from the corner that is at the top left when the angle is 0.
    """
    array = _as_boxes(boxes)[..., None, :]
    radians = np.radians(np.fmod(array[..., 4], 360))
    cos, sin = np.cos(radians), np.sin(radians)
    offsets = array[..., 2:4] * _CORNER_SIGNS / 2
    x, y = offsets[..., 0], offsets[..., 1]
    # This rotates the offsets counter-clockwise on the image, where y runs down.
    corners: Array = array[..., :2] + np.stack([x * cos + y * sin, y * cos - x * sin], -1)
    return corners


def from_corners(points: ArrayLike) -> Array:
    """Returns the smallest rectangle around each set of `points` [..., P, 2], such as four corners or an outline.

    Its longer side is the width, and its angle is in (-90, 90].
    """
    import shapely

    array = np.asarray(points, float)
    if array.ndim < 2 or array.shape[-1] != 2 or array.shape[-2] == 0 or not np.isfinite(array).all():
        raise ValueError(f"points must be finite and have the shape [..., P, 2], but have {list(array.shape)}")
    result_shape = (*array.shape[:-2], 5)
    point_sets = array.reshape(-1, *array.shape[-2:])
    if len(point_sets) == 0:
        return np.zeros(result_shape)
    origins = point_sets[:, :1]
    # Each set is moved to start at 0, for precision. Its first point is repeated, since a line needs two points.
    lines = shapely.linestrings(np.concatenate([point_sets, origins], 1) - origins)
    # shapely returns the corners of all rectangles in one list. `first` and `last` are each rectangle's range in it.
    corners, set_index = shapely.get_coordinates(shapely.oriented_envelope(lines), return_index=True)
    first = np.searchsorted(set_index, np.arange(len(point_sets)), "left")
    last = np.searchsorted(set_index, np.arange(len(point_sets)), "right") - 1
    # a, b and c are consecutive corners, so a and c are opposite. If the rectangle has collapsed to a line or a point,
    # it has fewer corners, and its last corner stands in for the missing corners.
    a = corners[first]
    b = corners[np.minimum(first + 1, last)]
    c = corners[np.minimum(first + 2, last)]
    centres = origins[:, 0] + (a + c) / 2
    widths = np.linalg.norm(b - a, axis=1)
    heights = np.linalg.norm(c - b, axis=1)
    angles = -np.degrees(np.arctan2(b[:, 1] - a[:, 1], b[:, 0] - a[:, 0]))
    return by_long_side(np.column_stack([centres, widths, heights, angles])).reshape(result_shape)


def _subtract_quarter_turns(boxes: Array, turns: Array) -> Array:
    """Returns the same rectangles, described by angles that are less by `turns` times 90 degrees.

    An odd number of turns swaps the width and the height.
    """
    sides = np.where(turns[..., None] % 2 == 1, boxes[..., [3, 2]], boxes[..., [2, 3]])
    return np.concatenate([boxes[..., :2], sides, boxes[..., 4:] - 90 * turns[..., None]], -1)


def near_angle(boxes: ArrayLike, angle: Any) -> Array:
    """Returns the same rectangles, described by angles that lie within 45 degrees of `angle`."""
    array = _as_boxes(boxes).copy()
    array[..., 4] = np.fmod(array[..., 4], 180)
    return _subtract_quarter_turns(array, np.floor((array[..., 4] - angle) / 90 + 0.5))


def by_long_side(boxes: ArrayLike) -> Array:
    """Returns the same rectangles, described with the longer side as the width and an angle in (-90, 90]."""
    array = near_angle(boxes, angle=0)
    # A tall box needs one more quarter turn, in the direction that keeps its angle within (-90, 90].
    is_tall = array[..., 3] > array[..., 2]
    direction = np.where(array[..., 4] > 0, 1, -1)
    return _subtract_quarter_turns(array, np.where(is_tall, direction, 0))


def _convention(name: str) -> _Convention:
    if name not in _CONVENTIONS:
        raise ValueError(f"the convention must be one of {', '.join(_CONVENTIONS)}, not {name!r}")
    return _CONVENTIONS[name]


def to_convention(boxes: ArrayLike, name: str) -> Array:
    """Writes the same boxes as another library does, with clockwise angles.

    Args:
        name: "opencv" has degrees in (0, 90], and MMRotate's "oc" the same in radians. Its "le90" and "le135" have
            the longer side as the width, and radians in [-pi / 2, pi / 2) and in [-pi / 4, 3 pi / 4).
    """
    degrees_per_unit, min_angle = _convention(name)
    if min_angle is None:
        array = near_angle(boxes, angle=-45)  # gives [-90, 0), which is (0, 90] when measured clockwise
        clockwise = -array[..., 4]
    else:
        array = by_long_side(boxes)
        clockwise = (-array[..., 4] - min_angle) % 180 + min_angle
    array[..., 4] = clockwise / degrees_per_unit
    return array


def from_convention(boxes: ArrayLike, name: str) -> Array:
    """Reverses `to_convention`, for any angles. The sides stay as they are."""
    array: Array = _as_boxes(boxes) * np.array([1, 1, 1, 1, -_convention(name).degrees_per_unit])
    return array


def enclosing_boxes(boxes: ArrayLike) -> Array:
    """Returns the upright box around each oriented box, as x1, y1, x2, y2."""
    corners = to_corners(boxes)
    return np.concatenate([corners.min(-2), corners.max(-2)], -1)


def box_iou(first: ArrayLike, second: ArrayLike, is_crowd: ArrayLike = False) -> Array:
    """Returns the IoU [N, M] of each pair of oriented boxes [N, 5] and [M, 5].

    `is_crowd` [M] marks the crowd regions among `second`. As in COCO, the intersection with a crowd is divided by the
    area of the box from `first`, rather than by the union.
    """
    import shapely

    first_polygons = _to_polygons(first)
    second_polygons = _to_polygons(second)
    rows, columns = shapely.STRtree(second_polygons).query(first_polygons)  # the pairs that may overlap
    intersections = shapely.area(shapely.intersection(first_polygons[rows], second_polygons[columns]))
    first_areas = shapely.area(first_polygons[rows])
    unions = first_areas + shapely.area(second_polygons[columns]) - intersections
    denominators = np.where(np.broadcast_to(is_crowd, len(second_polygons))[columns], first_areas, unions)
    iou = np.zeros((len(first_polygons), len(second_polygons)))
    iou[rows, columns] = intersections / np.maximum(denominators, _TINY_AREA)
    return iou


def clip_to_image(box: ArrayLike, width: float, height: float) -> Array:
    """Returns the smallest rectangle around the part of one box that lies in an image of this size."""
    import shapely

    inside = _to_polygons(box) & shapely.box(0, 0, width, height)
    return np.zeros(5) if inside.is_empty else from_corners(shapely.get_coordinates(inside))


def _to_polygons(boxes: ArrayLike) -> Any:
    """Returns the boxes as shapely geometries. They are convex hulls, which are valid even for a box of no size."""
    import shapely

    return shapely.convex_hull(shapely.multipoints(to_corners(boxes)))
