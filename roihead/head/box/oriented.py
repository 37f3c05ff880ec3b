"""The parts that make a head oriented. Its boxes are centre x, centre y, width, height, and degrees counter-clockwise.

A box that is turned half a circle, or a quarter with its sides swapped, is the same box to each of them.
"""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ...ops.presets import TORCHVISION, Preset
from .coder import BoxCoder, constants


def _from_angle(boxes: Tensor, least: float) -> tuple[Tensor, Tensor, Tensor]:
    """The width, the height and the angle of the same boxes [..., 5], with the angle in [least, least + 90)."""
    width, height, angle = boxes[..., 2], boxes[..., 3], boxes[..., 4].fmod(180.0)
    quarters = ((angle - least) / 90).floor()
    swaps = quarters.fmod(2.0) != 0
    return torch.where(swaps, height, width), torch.where(swaps, width, height), angle - 90 * quarters


def by_long_side(boxes: Tensor) -> Tensor:
    """One form for each box: its longer side is the width, and its angle is in (-90, 90]. A square's is the least."""
    width, height, angle = _from_angle(boxes, -45.0)
    angle = torch.where(height > width, torch.where(angle > 0, angle - 90, angle + 90), angle)
    sides = [torch.maximum(width, height), torch.minimum(width, height)]
    return torch.stack([boxes[..., 0], boxes[..., 1], sides[0], sides[1], angle], dim=-1)


def _cos_and_sin(degrees: Tensor) -> tuple[Tensor, Tensor]:
    radians = degrees.fmod(360.0) * (math.pi / 180)
    return radians.cos(), radians.sin()


def turned(points: Tensor, degrees: Tensor) -> Tensor:
    """`points` [..., 2] about the origin, counter-clockwise on the image."""
    (cos, sin), x, y = _cos_and_sin(degrees), points[..., 0], points[..., 1]
    return torch.stack([x * cos + y * sin, y * cos - x * sin], dim=-1)


def enclosing_boxes(boxes: Tensor) -> Tensor:
    """The upright boxes [..., 4] around them."""
    (cos, sin), sides = _cos_and_sin(boxes[..., 4:]), boxes[..., 2:4]
    reach = (sides * cos.abs() + sides.flip(-1) * sin.abs()) / 2
    return torch.cat([boxes[..., :2] - reach, boxes[..., :2] + reach], dim=-1)


def from_upright(boxes: Tensor, angles: Tensor) -> Tensor:
    """`boxes` [K, 4], turned about their centres by `angles` [K]."""
    return torch.cat([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2], angles[:, None]], dim=1)


def scaled(boxes: Tensor, x: float, y: float) -> Tensor:
    """On a resized image. Where `x` and `y` differ a box would shear, so it follows the direction of its height."""
    cos, sin = _cos_and_sin(boxes[..., 4])
    width, height = boxes[..., 2] * torch.hypot(x * cos, y * sin), boxes[..., 3] * torch.hypot(x * sin, y * cos)
    turn = ((x - y) * sin * cos / (y * cos * cos + x * sin * sin)).atan().rad2deg()
    return torch.stack([boxes[..., 0] * x, boxes[..., 1] * y, width, height, boxes[..., 4] + turn], dim=-1)


class OrientedCoder(BoxCoder):
    """The deltas of `roihead.ops.select_oriented_detections`. A box is reached by the least turn.

    Args:
        turn_weight: that of the fifth delta. By default that of the first.
    """

    if TYPE_CHECKING:  # a list here
        weights: Any

    def __init__(
        self, preset: Preset = TORCHVISION, turn_weight: float | None = None, as_detectron2: bool = False
    ) -> None:
        super().__init__(preset, width=5, box_width=5)
        self.weights = [*self.weights, float(turn_weight or self.weights[0])]
        self.as_detectron2, self.is_oriented = as_detectron2, True  # see "Note: markers" in stage.py

    def encode(self, references: Tensor, boxes: Tensor) -> Tensor:
        relative = torch.cat([boxes[:, :4], boxes[:, 4:].fmod(180.0) - references[:, 4:].fmod(180.0)], dim=1)
        (width, height, turn), shift = _from_angle(relative, -45.0), boxes[:, :2] - references[:, :2]
        if not self.as_detectron2:
            shift, turn = turned(shift, -references[:, 4]), -turn
        sides = references[:, 2:4]
        offsets = [shift / sides, (torch.stack([width, height], dim=1) / sides).log(), turn.deg2rad()[:, None]]
        return torch.cat(offsets, dim=1) * constants(self.weights, references)

    def decode(self, references: Tensor, deltas: Tensor) -> Tensor:
        offsets, sides, angle = deltas / constants(self.weights, deltas), references[:, 2:4], references[:, 4]
        shift, turn = offsets[:, :2] * sides, offsets[:, 4] * (180 / math.pi)
        log_scale = offsets[:, 2:4].clamp(max=self.max_log_scale)
        if not self.as_detectron2:
            shift, turn, log_scale = turned(shift, angle), -turn, log_scale.clamp(min=-self.max_log_scale)
        return torch.cat(
            [references[:, :2] + shift, sides * log_scale.exp(), (angle.fmod(360.0) + turn)[:, None]], dim=1
        )

    def clip(self, boxes: Tensor, image_sizes: Tensor) -> Tensor:
        centre = torch.minimum(boxes[:, :2].clamp(min=0.0), image_sizes.float().flip(1) - 1)
        return by_long_side(torch.cat([centre, boxes[:, 2:]], dim=1))

    def has_size(self, boxes: Tensor) -> Tensor:
        return (boxes[:, 2:4] > 0).all(1)


class MidpointCoder(nn.Module):
    """The deltas of `roihead.ops.select_oriented_proposals`: Oriented R-CNN's (Xie et al., 2021)."""

    def __init__(self, weights: tuple[float, ...] = (1.0, 1.0, 1.0, 1.0, 2.0, 2.0)) -> None:
        super().__init__()
        self.weights, self.width, self.box_width = [float(weight) for weight in weights], 6, 5
        self.max_log_scale, self.as_detectron2, self.is_oriented = TORCHVISION.max_log_scale, False, True

    def encode(self, anchors: Tensor, boxes: Tensor) -> Tensor:
        """From upright `anchors` [K, 4] to `boxes` [K, 5]."""
        width, height, angle = _from_angle(boxes, -90.0)
        cos, sin = _cos_and_sin(-angle)
        hull = torch.stack([width * cos + height * sin, width * sin + height * cos], dim=1)
        # How far the top corner is to the right of the centre, and the right one below it.
        slides = torch.stack([height * sin - width * cos, width * sin - height * cos], dim=1) / 2
        sides = anchors[:, 2:] - anchors[:, :2]
        offsets = [(boxes[:, :2] - anchors[:, :2]) / sides - 0.5, (hull / sides).log(), slides / hull]
        return torch.cat(offsets, dim=1) * constants(self.weights, anchors)


class RotatedIoULoss(nn.Module):
    """Compares oriented boxes [K, 5]: `weight` times one minus their IoU. Boxes that are apart get no gradient."""

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__()
        self.weight, self.takes_boxes = float(weight), True

    def forward(self, predicted: Tensor, wanted: Tensor) -> Tensor:
        """By the integral of csrc/kernels/rotated_iou, in the frame of `wanted`, with a column for each edge."""
        own, other = predicted.double(), wanted.double()
        first, second = own[:, 2:4] / 2, torch.cat([own[:, 2:3], -own[:, 3:4]], dim=1) / 2
        turn = own[:, 4:].fmod(360.0) - other[:, 4:].fmod(360.0)
        start = turned(own[:, :2] - other[:, :2], -other[:, 4])[:, None]
        start = start + turned(torch.stack([first, second, -first, -second], dim=1), turn)
        x0, y0, (x1, y1) = start[:, :, 0], start[:, :, 1], start.roll(-1, 1).unbind(2)
        across, down = other[:, 2:3] / 2, other[:, 3:4] / 2
        begin, end = _within(x0, across), _within(x1, across)
        slope = _ratio(y1 - y0, x1 - x0, torch.zeros_like(x0))
        a, b = y0 + slope * (begin - x0), y1 + slope * (end - x1)
        low, high = _within(a, down), _within(b, down)
        mean = _ratio(high * (b - high / 2) - low * (a - low / 2), b - a, (low + high) / 2)
        shared = ((end - begin) * mean).sum(1).abs()
        union = own[:, 2] * own[:, 3] + other[:, 2] * other[:, 3] - shared
        return (self.weight * (1 - shared / union.clamp(min=1e-30))).to(predicted.dtype)


def _within(values: Tensor, bound: Tensor) -> Tensor:
    return torch.minimum(torch.maximum(values, -bound), bound)


def _ratio(top: Tensor, bottom: Tensor, otherwise: Tensor) -> Tensor:
    """It never divides by nothing, which would spoil the gradient even where it is not chosen."""
    is_safe = bottom.abs() > 1e-7
    return torch.where(is_safe, top / torch.where(is_safe, bottom, 1.0), otherwise)
