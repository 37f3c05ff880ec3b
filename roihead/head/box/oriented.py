"""The geometry, the coders and the IoU loss of rotated boxes.

A box is centre x, centre y, width, height, and degrees counter-clockwise. A box that is rotated by 180 degrees, or by
90 with its sides swapped, counts as the same box throughout.
"""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ...ops import Detections, select_oriented_detections
from ...ops.presets import TORCHVISION, Preset
from ..tensors import constant_vector
from .coder import BoxCoder, BoxPredictions
from .suppression import Limits


def _wrap_angle(boxes: Tensor, min_angle: float) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the width, height and angle of the same boxes [..., 5], with the angle in [min_angle, min_angle + 90).

    Each turn by 90 degrees swaps the width and the height, so that the box still covers the same pixels.
    """
    width = boxes[..., 2]
    height = boxes[..., 3]
    angle = boxes[..., 4].fmod(180.0)
    quarter_turns = ((angle - min_angle) / 90).floor()
    swaps_sides = quarter_turns.fmod(2.0) != 0
    return torch.where(swaps_sides, height, width), torch.where(swaps_sides, width, height), angle - 90 * quarter_turns


def by_long_side(boxes: Tensor) -> Tensor:
    """Returns the same boxes in a canonical form: the longer side is the width, and the angle is in (-90, 90].

    A square gets the equivalent angle that is nearest to 0.
    """
    width, height, angle = _wrap_angle(boxes, min_angle=-45.0)
    perpendicular_angle = torch.where(angle > 0, angle - 90, angle + 90)
    angle = torch.where(height > width, perpendicular_angle, angle)
    long_side = torch.maximum(width, height)
    short_side = torch.minimum(width, height)
    return torch.stack([boxes[..., 0], boxes[..., 1], long_side, short_side, angle], dim=-1)


def _cos_and_sin(degrees: Tensor) -> tuple[Tensor, Tensor]:
    radians = degrees.fmod(360.0) * (math.pi / 180)
    return radians.cos(), radians.sin()


def rotate_points(points: Tensor, degrees: Tensor) -> Tensor:
    """Rotates `points` [..., 2] about the origin, counter-clockwise on the image."""
    cos, sin = _cos_and_sin(degrees)
    x = points[..., 0]
    y = points[..., 1]
    # An image's y axis points down, so the sines have the opposite signs to those of the usual rotation matrix.
    return torch.stack([x * cos + y * sin, y * cos - x * sin], dim=-1)


def enclosing_boxes(boxes: Tensor) -> Tensor:
    """Returns the upright boxes [..., 4] around rotated ones."""
    cos, sin = _cos_and_sin(boxes[..., 4:])
    sides = boxes[..., 2:4]
    # The enclosing width is w |cos| + h |sin|, and the enclosing height is h |cos| + w |sin|.
    half_size = (sides * cos.abs() + sides.flip(-1) * sin.abs()) / 2
    return torch.cat([boxes[..., :2] - half_size, boxes[..., :2] + half_size], dim=-1)


def from_upright(boxes: Tensor, angles: Tensor) -> Tensor:
    """Rotates upright `boxes` [K, 4] about their centres by `angles` [K]. Returns [K, 5]."""
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    sides = boxes[:, 2:] - boxes[:, :2]
    return torch.cat([centres, sides, angles[:, None]], dim=1)


def jitter_boxes(boxes: Tensor) -> Tensor:
    """Shifts, resizes and rotates boxes [..., 5] at random, about as far as a good proposal lies from its object."""
    noise = torch.randn_like(boxes)
    sides = boxes[..., 2:4]
    shift = rotate_points(0.1 * noise[..., :2] * sides, boxes[..., 4])
    scale = (0.15 * noise[..., 2:4]).exp()
    degrees = 12 * noise[..., 4:]
    return torch.cat([boxes[..., :2] + shift, sides * scale, boxes[..., 4:] + degrees], dim=-1)


def scale_rotated_boxes(boxes: Tensor, x: float, y: float) -> Tensor:
    """Returns the rotated boxes [..., 5] after their image is stretched by the factors `x` and `y`.

    This is the TorchScript version of `OrientedBoxes.scale`. Unequal factors shear a box into a parallelogram. The
    result has the side lengths of that parallelogram, and takes its angle from the side that is the height.
    """
    cos, sin = _cos_and_sin(boxes[..., 4])
    # The width runs along (cos, -sin) and the height along (sin, cos). Each grows as its direction vector does.
    width = boxes[..., 2] * torch.hypot(x * cos, y * sin)
    height = boxes[..., 3] * torch.hypot(x * sin, y * cos)
    # The angle from (sin, cos) to (x sin, y cos): its tangent is their cross product over their dot product.
    rotation = ((x - y) * sin * cos / (y * cos * cos + x * sin * sin)).atan().rad2deg()
    return torch.stack([boxes[..., 0] * x, boxes[..., 1] * y, width, height, boxes[..., 4] + rotation], dim=-1)


class OrientedCoder(BoxCoder):
    """Encodes the deltas of `roihead.ops.select_oriented_detections`, with the smallest rotation that reaches a box.

    Args:
        turn_weight: the weight of the fifth delta, which is the angle. By default the weight of the first delta.
        as_detectron2: whether to follow detectron2, where shifts run along the image's axes and not the box's axes, the
            angle has the opposite sign, and the log scales have no lower limit.
        preset: gives the weights of the first four deltas, and the limit on the log scales.
    """

    if TYPE_CHECKING:  # five weights in a list, where the base class has a tuple of four
        weights: Any

    def __init__(
        self, preset: Preset = TORCHVISION, turn_weight: float | None = None, as_detectron2: bool = False
    ) -> None:
        super().__init__(preset, width=5, box_width=5)
        self.weights = [*self.weights, float(turn_weight or self.weights[0])]
        self.as_detectron2 = as_detectron2
        self.is_oriented = True

    def encode(self, references: Tensor, boxes: Tensor) -> Tensor:
        relative_angle = boxes[:, 4:].fmod(180.0) - references[:, 4:].fmod(180.0)
        width, height, rotation = _wrap_angle(torch.cat([boxes[:, :4], relative_angle], dim=1), min_angle=-45.0)
        shift = boxes[:, :2] - references[:, :2]
        if not self.as_detectron2:
            shift = rotate_points(shift, -references[:, 4])
            rotation = -rotation
        sides = references[:, 2:4]
        log_scale = (torch.stack([width, height], dim=1) / sides).log()
        offsets = torch.cat([shift / sides, log_scale, rotation.deg2rad()[:, None]], dim=1)
        return offsets * constant_vector(self.weights, references)

    def decode(self, references: Tensor, deltas: Tensor) -> Tensor:
        offsets = deltas / constant_vector(self.weights, deltas)
        sides = references[:, 2:4]
        angle = references[:, 4]
        shift = offsets[:, :2] * sides
        rotation = offsets[:, 4] * (180 / math.pi)
        log_scale = offsets[:, 2:4].clamp(max=self.max_log_scale)
        if not self.as_detectron2:
            shift = rotate_points(shift, angle)
            rotation = -rotation
            log_scale = log_scale.clamp(min=-self.max_log_scale)
        new_angle = angle.fmod(360.0) + rotation
        return torch.cat([references[:, :2] + shift, sides * log_scale.exp(), new_angle[:, None]], dim=1)

    def clip(self, boxes: Tensor, image_sizes: Tensor) -> Tensor:
        """Moves each box's centre into its image, and returns the boxes in the form of `by_long_side`."""
        centre = torch.minimum(boxes[:, :2].clamp(min=0.0), image_sizes.float().flip(1) - 1)
        return by_long_side(torch.cat([centre, boxes[:, 2:]], dim=1))

    def has_size(self, boxes: Tensor) -> Tensor:
        return (boxes[:, 2:4] > 0).all(1)

    def nms_from_scores(
        self,
        predictions: BoxPredictions,
        scores: Tensor,
        count: Tensor,
        image_sizes: Tensor,
        limits: Limits,
        background_last: bool,
    ) -> Detections:
        """Decodes the boxes and runs rotated NMS, in one op."""
        return select_oriented_detections(
            predictions.padded_rois,
            count,
            image_sizes,
            scores,
            predictions.deltas[predictions.position],
            limits.score_threshold,
            limits.iou_threshold,
            self.weights,
            limits.max_detections,
            limits.across_classes,
            background_last,
            self.max_log_scale,
            limits.min_size,
            self.as_detectron2,
        )


class MidpointCoder(nn.Module):
    """Encodes the deltas of `roihead.ops.select_oriented_proposals`, from Oriented R-CNN (Xie et al., 2021).

    A rotated box has six deltas. The first four lead from the anchor to the upright box around the rotated box. The
    last two say where the top corner and the right corner lie along the sides of that upright box. `weights` scales the
    six. Only the op decodes the deltas.
    """

    __constants__ = ("is_oriented",)  # see "Note: conditions in TorchScript" in stage.py

    def __init__(self, weights: tuple[float, ...] = (1.0, 1.0, 1.0, 1.0, 2.0, 2.0)) -> None:
        super().__init__()
        self.weights = [float(weight) for weight in weights]
        self.width = 6
        self.box_width = 5
        self.max_log_scale = TORCHVISION.max_log_scale
        self.as_detectron2 = False
        self.is_oriented = True

    def encode(self, anchors: Tensor, boxes: Tensor) -> Tensor:
        """Returns the deltas [K, 6] that lead from upright `anchors` [K, 4] to rotated `boxes` [K, 5]."""
        # With the angle in [-90, 0), neither `cos` nor `sin` is negative, so the same corner is always on top.
        width, height, angle = _wrap_angle(boxes, min_angle=-90.0)
        cos, sin = _cos_and_sin(-angle)
        enclosing_size = torch.stack([width * cos + height * sin, width * sin + height * cos], dim=1)
        # How far the top corner is to the right of the centre, and the right corner below it.
        corner_offsets = torch.stack([height * sin - width * cos, width * sin - height * cos], dim=1) / 2
        anchor_size = anchors[:, 2:] - anchors[:, :2]
        # The shift is measured from the anchor's centre, in units of the anchor's size.
        shift = (boxes[:, :2] - anchors[:, :2]) / anchor_size - 0.5
        offsets = torch.cat([shift, (enclosing_size / anchor_size).log(), corner_offsets / enclosing_size], dim=1)
        return offsets * constant_vector(self.weights, anchors)


class RotatedIoULoss(nn.Module):
    """Compares rotated boxes [K, 5]: `weight` times one minus their IoU. Boxes that are apart get no gradient."""

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__()
        self.weight = float(weight)
        self.takes_boxes = True  # as in IoULoss

    def forward(self, predicted: Tensor, wanted: Tensor) -> Tensor:
        boxes = predicted.double()
        targets = wanted.double()
        intersection = _intersection_area(boxes, targets)
        union = boxes[:, 2] * boxes[:, 3] + targets[:, 2] * targets[:, 3] - intersection
        min_union = 1e-30  # avoids 0 / 0 for boxes of no size
        return (self.weight * (1 - intersection / union.clamp(min=min_union))).to(predicted.dtype)


def _intersection_area(boxes: Tensor, targets: Tensor) -> Tensor:
    """Returns the area [K] that each box shares with its target, by the integral of csrc/kernels/rotated_iou.

    In the target's frame, the target is upright and centred. There the area is the integral of y along the box's
    outline, with both x and y clamped to the target.
    """
    diagonal = boxes[:, 2:4] / 2
    other_diagonal = torch.cat([boxes[:, 2:3], -boxes[:, 3:4]], dim=1) / 2
    relative_angle = boxes[:, 4:].fmod(360.0) - targets[:, 4:].fmod(360.0)
    centre = rotate_points(boxes[:, :2] - targets[:, :2], -targets[:, 4])[:, None]
    corners = torch.stack([diagonal, other_diagonal, -diagonal, -other_diagonal], dim=1)
    corners = centre + rotate_points(corners, relative_angle)

    # Each of the following is [K, 4], with a column for each edge from (x0, y0) to (x1, y1).
    x0, y0 = corners.unbind(2)
    x1, y1 = corners.roll(-1, 1).unbind(2)
    half_width = targets[:, 2:3] / 2
    half_height = targets[:, 3:4] / 2
    # Cut each edge to the target's range of x, and find y at both ends of the part that is left.
    start_x = _clamp_symmetric(x0, half_width)
    end_x = _clamp_symmetric(x1, half_width)
    slope = _safe_divide(y1 - y0, x1 - x0, torch.zeros_like(x0))
    start_y = y0 + slope * (start_x - x0)
    end_y = y1 + slope * (end_x - x1)
    start_clamped = _clamp_symmetric(start_y, half_height)
    end_clamped = _clamp_symmetric(end_y, half_height)
    # The edge adds its length in x times the mean of clamp(y). As y is linear along the edge, that mean is the integral
    # of clamp(y) over y, divided by the change in y. The antiderivative is clamp(y) * (y - clamp(y) / 2).
    integral = end_clamped * (end_y - end_clamped / 2) - start_clamped * (start_y - start_clamped / 2)
    mean_y = _safe_divide(integral, end_y - start_y, (start_clamped + end_clamped) / 2)
    return ((end_x - start_x) * mean_y).sum(1).abs()


def _clamp_symmetric(values: Tensor, bound: Tensor) -> Tensor:
    return torch.minimum(torch.maximum(values, -bound), bound)


def _safe_divide(numerator: Tensor, denominator: Tensor, fallback: Tensor) -> Tensor:
    """Divides, or returns `fallback` where the denominator is near zero.

    The inner `where` replaces such a denominator, since an infinite quotient would make the gradient NaN even though
    the outer `where` discards the quotient.
    """
    is_safe = denominator.abs() > 1e-7
    return torch.where(is_safe, numerator / torch.where(is_safe, denominator, 1.0), fallback)
