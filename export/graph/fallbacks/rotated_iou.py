"""The IoU of rotated boxes in standard ONNX, in float64.

"Note: overlap without clipping polygons" in csrc/kernels/rotated_iou/rotated_iou.h explains the method.
"""

import math
from typing import NamedTuple

import numpy as np
import onnx
from numpy.typing import ArrayLike

from .graph import DOUBLE, FLOAT, Graph, Value

_TINY = 1e-200  # keeps a divisor from being zero


class _RotatedBoxes(NamedTuple):
    x: Value
    y: Value
    half_width: Value
    half_height: Value
    angle: Value  # in radians, clockwise


def box_iou_rotated(g: Graph, boxes1: Value, boxes2: Value, *, degrees: int, clockwise: int) -> list[Value]:
    # Pairs of boxes lie along the first two axes, and the four corners or edges along the third.
    boxes1 = boxes1.unsqueeze(1)
    boxes2 = boxes2.unsqueeze(0)
    first = _unpack(g, boxes1, degrees, clockwise)
    second = _unpack(g, boxes2, degrees, clockwise)

    # The second box's corners, in the frame where the first is upright and centred on the origin.
    centre_x, centre_y = _rotate(g, second.x - first.x, second.y - first.y, -first.angle)
    corner_x = second.half_width * _double(g, [1, 1, -1, -1])
    corner_y = second.half_height * _double(g, [1, -1, -1, 1])
    corner_x, corner_y = _rotate(g, corner_x, corner_y, second.angle - first.angle)
    integrals = _edge_integrals(g, centre_x + corner_x, centre_y + corner_y, first.half_width, first.half_height)

    area1 = first.half_width * first.half_height * _double(g, 4)
    area2 = second.half_width * second.half_height * _double(g, 4)
    # By Green's theorem, the four edges' integrals add up to the area of the intersection, up to its sign.
    sum_over_edges = g.MatMul(integrals, _double(g, np.ones((4, 1))))
    intersection = g.Min(g.Abs(sum_over_edges), area1, area2)
    iou = g.Squeeze(intersection / (area1 + area2 - intersection), [2]).to(FLOAT)
    return [g.Where(_is_valid(boxes1) & _is_valid(boxes2), iou, 0.0)]


def _double(g: Graph, value: ArrayLike) -> Value:
    return g.Constant(value=onnx.numpy_helper.from_array(np.asarray(value, np.float64)))


def _is_valid(boxes: Value) -> Value:
    return boxes.is_finite().all(2) & (boxes[..., 2:4] > 0.0).all(2)


def _unpack(g: Graph, boxes: Value, degrees: int, clockwise: int) -> _RotatedBoxes:
    radians_per_unit = 1.0
    if degrees:
        # Dropping whole turns first is exact, so an angle of any magnitude keeps its meaning.
        boxes = g.Concat(boxes[..., 0:4], g.Mod(boxes[..., 4:5], 360.0, fmod=1), axis=2)
        radians_per_unit = math.pi / 180
    if not clockwise:
        radians_per_unit = -radians_per_unit
    # One product halves the width and the height, and converts the angle.
    converted = boxes.to(DOUBLE) * _double(g, [1, 1, 0.5, 0.5, radians_per_unit])
    return _RotatedBoxes(*converted.first_columns(5))


def _rotate(g: Graph, x: Value, y: Value, angle: Value) -> tuple[Value, Value]:
    cos = g.Sin(angle + _double(g, math.pi / 2))  # older ONNX Runtimes have no Cos in float64
    sin = g.Sin(angle)
    return x * cos - y * sin, x * sin + y * cos


def _clamp_magnitude(g: Graph, value: Value, bound: Value) -> Value:
    return g.Min(g.Max(value, -bound), bound)


def _edge_integrals(g: Graph, x0: Value, y0: Value, half_width: Value, half_height: Value) -> Value:
    """Integrates clamp(y) d clamp(x) along each edge of a polygon, whose four corners are `x0` and `y0`.

    "clamp" limits a coordinate to the upright box of this half width and half height, which is centred on the origin.
    """
    zero = _double(g, 0)
    next_corner = [1, 2, 3, 0]
    x1 = x0.take(next_corner, axis=2)
    y1 = y0.take(next_corner, axis=2)

    # The part of the edge that lies within the box's width.
    start_x = _clamp_magnitude(g, x0, half_width)
    end_x = _clamp_magnitude(g, x1, half_width)
    slope = g.Where(g.Abs(end_x - start_x) > zero, (y1 - y0) / (x1 - x0), zero)
    start_y = y0 + slope * (start_x - x0)
    end_y = y1 + slope * (end_x - x1)

    # The mean of clamp(y) over that part. Beyond the box's height, clamp(y) is half_height or its negative.
    min_y = g.Min(start_y, end_y)
    max_y = g.Max(start_y, end_y)
    low = _clamp_magnitude(g, min_y, half_height)
    high = _clamp_magnitude(g, max_y, half_height)
    inside = (high - low) * (high + low) * _double(g, 0.5)
    outside = half_height * (g.Max(max_y - half_height, zero) - g.Max(-half_height - min_y, zero))
    mean_y = g.Where(high > low, (inside + outside) / (max_y - min_y + _double(g, _TINY)), high)
    return (end_x - start_x) * mean_y
