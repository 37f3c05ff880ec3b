"""The ops of an oriented detector. A point is a complex number here, so that turning it is a product."""

import math

import torch
from torch import Tensor

from .boxes import box_iou
from .detections import select as select_detections
from .proposals import select as select_proposals
from .rotated import oriented_iou
from .sampling import roi_align_rotated


def oriented_roi_align(
    boxes: Tensor,
    image_index: Tensor,
    features: list[Tensor],
    output_height: int,
    output_width: int,
    scales: list[float],
    level_areas: list[float],
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    level = (boxes[:, 2:4].float().prod(1, keepdim=True) >= torch.tensor(level_areas)).sum(1)
    parts = []
    for index, (own, scale) in enumerate(zip(features, scales, strict=True)):
        others_as_nan = boxes.masked_fill((level != index)[:, None], math.nan)
        sizes = output_height, output_width, scale, sampling_ratio
        parts.append(roi_align_rotated(others_as_nan, image_index, own, *sizes, aligned, True, False))
    return torch.stack(parts).sum(0)


def _clockwise(degrees: Tensor) -> Tensor:
    return torch.polar(torch.ones_like(degrees), -degrees.fmod(360).deg2rad())


def _by_long_side(centre: Tensor, width: Tensor, height: Tensor, angle: Tensor) -> Tensor:
    angle = 90 - (90 - torch.where(width > height, angle, angle - 90)) % 180
    return torch.stack([centre.real, centre.imag, torch.maximum(width, height), torch.minimum(width, height), angle], 1)


def _decode(
    references: Tensor, offsets: Tensor, image_size: Tensor, max_log_scale: float, as_detectron2: bool
) -> Tensor:
    """A box that is not finite is all NaN."""
    centre, sides, angle = references[:, :2], references[:, 2:4], references[:, 4].fmod(360)
    shift, turn, limits = offsets[:, :2] * sides, offsets[:, 4].rad2deg(), image_size.flip(0).float()
    sides = sides * offsets[:, 2:4].clamp(-math.inf if as_detectron2 else -max_log_scale, max_log_scale).exp()
    if not as_detectron2:
        shift, turn = torch.view_as_real(torch.view_as_complex(shift) * _clockwise(angle)), -turn
    centre, angle = centre + shift, (angle + turn).fmod(360)
    finite = torch.cat([centre, sides, angle[:, None]], 1).isfinite().all(1, keepdim=True)
    if as_detectron2:
        angle = (angle[:, None] + 180) % 360 - 180
        low, high = ((centre + half * sides).clamp(min=0).minimum(limits) for half in (-0.5, 0.5))
        clipped = torch.cat([(low + high) / 2, sides.minimum(high - low), angle], 1)
        boxes = torch.where(angle.abs() <= 1, clipped, torch.cat([centre, sides, angle], 1))
    else:
        inside = torch.view_as_complex(centre.clamp(min=0).minimum(limits - 1))
        boxes = _by_long_side(inside, sides[:, 0], sides[:, 1], angle)
    return torch.where(finite, boxes, math.nan)


def _decode_midpoints(anchors: Tensor, offsets: Tensor, max_log_scale: float) -> Tensor:
    centre = torch.view_as_complex(anchors[:, :2] + offsets[:, :2] * anchors[:, 2:4])
    width, height = (anchors[:, 2:4] * offsets[:, 2:4].clamp(-max_log_scale, max_log_scale).exp()).unbind(1)
    along_top, along_right = offsets[:, 4:].clamp(-0.5, 0.5).unbind(1)
    top, right = torch.complex(along_top * width, -height / 2), torch.complex(width / 2, along_right * height)
    radius = torch.maximum(top.abs(), right.abs())
    first, second = (radius * (right.sgn() + sign * top.sgn()) for sign in (-1, 1))
    angle = torch.where(first.abs() > second.abs(), -first.angle().rad2deg(), 90 - second.angle().rad2deg())
    return _by_long_side(centre, first.abs(), second.abs(), angle)


def _with_usable(boxes: Tensor, min_size: float) -> tuple[Tensor, Tensor]:
    return boxes, boxes.isfinite().all(1) & (boxes[:, 2:4] >= min_size).all(1)


def _iou_of_hulls(first: Tensor, second: Tensor) -> Tensor:
    def enclosing_boxes(boxes: Tensor) -> Tensor:
        corners = torch.stack([torch.complex(boxes[:, 2], sign * boxes[:, 3]) / 2 for sign in (-1, 1)])
        reach = torch.view_as_real(corners * _clockwise(boxes[:, 4])).abs().amax(0)
        return torch.cat([boxes[:, :2] - reach, boxes[:, :2] + reach], 1)

    return box_iou(enclosing_boxes(first), enclosing_boxes(second))


def oriented_proposals(
    images: Tensor,
    image_sizes: Tensor,
    maps: list[Tensor],
    cell_anchors: list[float],
    strides: list[int],
    top_per_level: int,
    max_proposals: int,
    score_threshold: float,
    iou_threshold: float,
    coder_weights: list[float],
    max_log_scale: float,
    min_size: float,
    as_detectron2: bool,
    angles: list[float],
) -> tuple[Tensor, Tensor, Tensor]:
    def decoder(corners: Tensor, places: Tensor, deltas: Tensor, image: int) -> tuple[Tensor, Tensor]:
        angle = torch.tensor(angles or [0.0])[places % max(len(angles), 1), None]
        anchors = torch.cat([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2], angle], 1)
        offsets = deltas.float() / torch.tensor(coder_weights)
        if as_detectron2:
            return _with_usable(_decode(anchors, offsets, image_sizes[image], max_log_scale, True), min_size)
        return _with_usable(_decode_midpoints(anchors, offsets, max_log_scale), min_size)

    limits = top_per_level, max_proposals, score_threshold, iou_threshold
    iou = oriented_iou if as_detectron2 else _iou_of_hulls
    return select_proposals(images, maps, cell_anchors, strides, *limits, decoder, iou, (len(coder_weights), 5))


def oriented_detections(
    proposals: Tensor,
    proposal_count: Tensor,
    image_sizes: Tensor,
    class_scores: Tensor,
    deltas: Tensor,
    score_threshold: Tensor,
    iou_threshold: Tensor,
    max_detections: int,
    background_last: bool,
    across_classes: bool,
    coder_weights: list[float],
    max_log_scale: float,
    min_size: float,
    as_detectron2: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    def decoder(references: Tensor, own: Tensor, image: int) -> tuple[Tensor, Tensor]:
        offsets = own.float() / torch.tensor(coder_weights)
        return _with_usable(
            _decode(references.float(), offsets, image_sizes[image], max_log_scale, as_detectron2), min_size
        )

    limits = score_threshold, iou_threshold, max_detections, background_last, across_classes
    return select_detections(proposals, proposal_count, class_scores.float(), deltas, *limits, decoder, oriented_iou)
