"""The overlap of rotated boxes, by clipping one box's polygon with each side of the other.

A point here is a complex number x + iy, so that rotating it is a product.

`roihead.ops.box_iou_rotated` documents the arguments.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class _Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    angle: float


def box_iou_rotated(boxes1: Tensor, boxes2: Tensor, degrees: bool, clockwise: bool) -> Tensor:
    """Returns the IoU [N, M] of each pair of boxes [N, 5] and [M, 5], computed in doubles."""
    first_boxes = [_Box(*box) for box in boxes1.tolist()]
    second_boxes = [_Box(*box) for box in boxes2.tolist()]
    ious = [_iou(box1, box2, degrees, clockwise) for box1 in first_boxes for box2 in second_boxes]
    return torch.tensor(ious, dtype=torch.float32).view(len(boxes1), len(boxes2))


def oriented_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Returns the IoU [N, M] of an oriented detector's boxes, whose angles are degrees counter-clockwise."""
    return box_iou_rotated(boxes1, boxes2, degrees=True, clockwise=False)


def _iou(box1: _Box, box2: _Box, degrees: bool, clockwise: bool) -> float:
    if not all(math.isfinite(number) for number in (*box1, *box2)):
        return 0
    if min(box1.width, box1.height, box2.width, box2.height) <= 0:
        return 0
    max_touching_distance = (math.hypot(box1.width, box1.height) + math.hypot(box2.width, box2.height)) / 2
    if math.dist((box1.x, box1.y), (box2.x, box2.y)) > max_touching_distance:
        return 0
    intersection = _area(_clip_polygon(_corners(box1, degrees, clockwise), _corners(box2, degrees, clockwise)))
    return intersection / (box1.width * box1.height + box2.width * box2.height - intersection)


def _corners(box: _Box, degrees: bool, clockwise: bool) -> list[complex]:
    radians = math.radians(math.fmod(box.angle, 360)) if degrees else box.angle
    if not clockwise:
        radians = -radians
    rotation = complex(math.cos(radians), math.sin(radians))
    centre = complex(box.x, box.y)
    signs = ((-1, -1), (1, -1), (1, 1), (-1, 1))
    return [centre + rotation * complex(x_sign * box.width, y_sign * box.height) / 2 for x_sign, y_sign in signs]


def _clip_polygon(polygon: list[complex], window: list[complex]) -> list[complex]:
    """Returns the part of `polygon` inside the convex polygon `window`, by the Sutherland-Hodgman algorithm."""
    for window_start, window_end in _edges(window):
        direction = window_end - window_start
        clipped = []
        for start, end in _edges(polygon):
            # How far each end lies on the inner side of the window's edge, up to a common factor.
            start_depth = _cross(direction, start - window_start)
            end_depth = _cross(direction, end - window_start)
            if start_depth >= 0:
                clipped.append(start)
            if (start_depth >= 0) != (end_depth >= 0):
                clipped.append(start + (end - start) * start_depth / (start_depth - end_depth))
        polygon = clipped
    return polygon


def _area(polygon: list[complex]) -> float:
    """Returns a polygon's area by the shoelace formula, as a sum of triangles that meet at its first corner."""
    return sum(_cross(start - polygon[0], end - polygon[0]) for start, end in _edges(polygon)) / 2


def _edges(polygon: list[complex]) -> list[tuple[complex, complex]]:
    """Returns the start and the end of each edge, including the edge from the last corner to the first."""
    return list(zip(polygon, polygon[1:] + polygon[:1], strict=True))


def _cross(a: complex, b: complex) -> float:
    return a.real * b.imag - a.imag * b.real
