"""The overlap of rotated boxes, by cutting one box's polygon with each side of the other."""

import math

import torch
from torch import Tensor


def _corners(box: list[float], radians_per_unit: float) -> list[complex]:
    x, y, width, height, angle = box
    angle = math.fmod(angle, 360) if abs(radians_per_unit) < 1 else angle
    turn = complex(math.cos(angle * radians_per_unit), math.sin(angle * radians_per_unit))
    return [complex(x, y) + turn * complex(i * width, j * height) / 2 for i, j in ((-1, -1), (1, -1), (1, 1), (-1, 1))]


def _edges(polygon: list[complex]) -> list[tuple[complex, complex]]:
    return list(zip(polygon, polygon[1:] + polygon[:1], strict=True))


def _cross(a: complex, b: complex) -> float:
    return (a.conjugate() * b).imag


def _shared_area(polygon: list[complex], window: list[complex]) -> float:
    for start, end in _edges(window):
        cut = []
        for a, b in _edges(polygon):
            side_a, side_b = _cross(end - start, a - start), _cross(end - start, b - start)
            if side_a >= 0:
                cut.append(a)
            if (side_a >= 0) != (side_b >= 0):
                cut.append(a + (b - a) * side_a / (side_a - side_b))
        polygon = cut
    return sum(_cross(a - polygon[0], b - polygon[0]) for a, b in _edges(polygon)) / 2


def box_iou_rotated(boxes1: Tensor, boxes2: Tensor, degrees: bool, clockwise: bool) -> Tensor:
    unit = (math.pi / 180 if degrees else 1) * (1 if clockwise else -1)

    def iou(a: list[float], b: list[float]) -> float:
        if not all(map(math.isfinite, a + b)) or min(a[2:4] + b[2:4]) <= 0:
            return 0
        if math.dist(a[:2], b[:2]) > (math.hypot(*a[2:4]) + math.hypot(*b[2:4])) / 2:
            return 0
        shared = _shared_area(_corners(a, unit), _corners(b, unit))
        return shared / (a[2] * a[3] + b[2] * b[3] - shared)

    second = boxes2.tolist()
    return torch.tensor([iou(a, b) for a in boxes1.tolist() for b in second], dtype=torch.float32).view(
        len(boxes1), len(boxes2)
    )


def oriented_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    return box_iou_rotated(boxes1, boxes2, degrees=True, clockwise=False)
