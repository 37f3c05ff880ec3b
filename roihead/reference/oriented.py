"""The ops of an oriented detector, whose boxes are centre x, centre y, width, height, and degrees counter-clockwise.

Some points here are complex numbers x + iy, so that rotating one is a product.

`pyramid_roi_align`, `select_oriented_proposals` and `select_oriented_detections` in `roihead.ops` document the
arguments.
"""

import math

import torch
from torch import Tensor

from .boxes import box_iou
from .detections import select_detections
from .proposals import select_proposals
from .rotated import oriented_iou
from .sampling import roi_align_rotated

MAX_CLIPPED_ANGLE = 1  # in degrees: detectron2 clips only the boxes that are this close to upright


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
    """Pools each box [K, 5] from the level that its area selects."""
    areas = boxes[:, 2].float() * boxes[:, 3].float()
    box_levels = (areas[:, None] >= torch.tensor(level_areas)).sum(1)
    pooled_per_level = []
    for level, (feature_map, scale) in enumerate(zip(features, scales, strict=True)):
        # The boxes of other levels become NaN, and so pool to zeros. Summing over the levels then merges the results.
        level_boxes = boxes.masked_fill((box_levels != level)[:, None], math.nan)
        pooled = roi_align_rotated(
            level_boxes,
            image_index,
            feature_map,
            output_height,
            output_width,
            scale,
            sampling_ratio,
            aligned,
            degrees=True,
            clockwise=False,
        )
        pooled_per_level.append(pooled)
    return torch.stack(pooled_per_level).sum(0)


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
    """Returns rotated proposals [B, R, 5], their probabilities [B, R] and their counts [B]."""
    anchor_angles = torch.tensor(angles or [0.0])

    def decode(corners: Tensor, index_in_cell: Tensor, deltas: Tensor, image: int) -> tuple[Tensor, Tensor]:
        centre = (corners[:, :2] + corners[:, 2:]) / 2
        size = corners[:, 2:] - corners[:, :2]
        angle = anchor_angles[index_in_cell % len(anchor_angles)]
        anchors = _join(centre, size, angle)
        offsets = deltas.float() / torch.tensor(coder_weights)
        if as_detectron2:
            boxes = _decode_as_detectron2(anchors, offsets, image_sizes[image], max_log_scale)
        else:
            boxes = _decode_midpoint_offsets(anchors, offsets, max_log_scale)
        return boxes, _is_valid(boxes, min_size)

    return select_proposals(
        images,
        maps,
        cell_anchors,
        strides,
        top_per_level,
        max_proposals,
        score_threshold,
        iou_threshold,
        decode,
        iou_function=oriented_iou if as_detectron2 else _enclosing_box_iou,
        deltas_per_anchor=len(coder_weights),
        box_width=5,
    )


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
    """Returns the fields of `roihead.ops.Detections` for rotated boxes."""

    def decode(references: Tensor, box_deltas: Tensor, image: int) -> tuple[Tensor, Tensor]:
        offsets = box_deltas.float() / torch.tensor(coder_weights)
        if as_detectron2:
            boxes = _decode_as_detectron2(references.float(), offsets, image_sizes[image], max_log_scale)
        else:
            boxes = _decode_along_box_sides(references.float(), offsets, image_sizes[image], max_log_scale)
        return boxes, _is_valid(boxes, min_size)

    return select_detections(
        proposals,
        proposal_count,
        class_scores.float(),
        deltas,
        score_threshold,
        iou_threshold,
        max_detections,
        background_last,
        across_classes,
        decode,
        oriented_iou,
    )


def _decode_as_detectron2(references: Tensor, offsets: Tensor, image_size: Tensor, max_log_scale: float) -> Tensor:
    """Shifts boxes along the image's sides, scales them, and rotates them counter-clockwise.

    A box that is not finite comes out all NaN.
    """
    centre = references[:, :2] + offsets[:, :2] * references[:, 2:4]
    size = references[:, 2:4] * offsets[:, 2:4].clamp(max=max_log_scale).exp()
    angle = (references[:, 4].fmod(360) + offsets[:, 4].rad2deg()).fmod(360)
    angle = (angle + 180) % 360 - 180  # into [-180, 180)
    boxes = _join(centre, size, angle)

    image_width_height = image_size.flip(0).float()
    top_left = (centre - 0.5 * size).clamp(min=0).minimum(image_width_height)
    bottom_right = (centre + 0.5 * size).clamp(min=0).minimum(image_width_height)
    clipped = _join((top_left + bottom_right) / 2, size.minimum(bottom_right - top_left), angle)

    is_finite = boxes.isfinite().all(1, keepdim=True)
    is_nearly_upright = angle[:, None].abs() <= MAX_CLIPPED_ANGLE
    return torch.where(is_finite, torch.where(is_nearly_upright, clipped, boxes), math.nan)


def _decode_along_box_sides(references: Tensor, offsets: Tensor, image_size: Tensor, max_log_scale: float) -> Tensor:
    """Shifts boxes along their sides, scales them, and rotates them clockwise. Their centres stay in the image.

    A box that is not finite comes out all NaN.
    """
    reference_angle = references[:, 4].fmod(360)
    shift = torch.view_as_complex(offsets[:, :2] * references[:, 2:4]) * _rotation(reference_angle)
    centre = references[:, :2] + torch.view_as_real(shift)
    size = references[:, 2:4] * offsets[:, 2:4].clamp(-max_log_scale, max_log_scale).exp()
    angle = (reference_angle - offsets[:, 4].rad2deg()).fmod(360)
    is_finite = _join(centre, size, angle).isfinite().all(1, keepdim=True)

    last_pixel = image_size.flip(0).float() - 1
    centre = centre.clamp(min=0).minimum(last_pixel)
    return torch.where(is_finite, _with_long_side_as_width(centre, size[:, 0], size[:, 1], angle), math.nan)


def _decode_midpoint_offsets(anchors: Tensor, offsets: Tensor, max_log_scale: float) -> Tensor:
    """Decodes Oriented R-CNN's six offsets.

    The first four offsets give an upright box. The last two move a vertex away from the midpoint of that box's top
    side, and another from the midpoint of its right side. The two vertices and their mirror images through the centre
    make a parallelogram. Stretching its shorter diagonal to the length of the longer diagonal makes it a rectangle.
    """
    centre = anchors[:, :2] + offsets[:, :2] * anchors[:, 2:4]
    size = anchors[:, 2:4] * offsets[:, 2:4].clamp(-max_log_scale, max_log_scale).exp()
    width, height = size.unbind(1)
    top_offset, right_offset = offsets[:, 4:].clamp(-0.5, 0.5).unbind(1)
    top_vertex = torch.complex(top_offset * width, -height / 2)
    right_vertex = torch.complex(width / 2, right_offset * height)

    half_diagonal = torch.maximum(top_vertex.abs(), right_vertex.abs())
    # sgn() scales a complex number to length 1. The rectangle's sides run to the right vertex from the top vertex, and
    # from the mirror image of the top vertex.
    side1 = half_diagonal * (right_vertex.sgn() - top_vertex.sgn())
    side2 = half_diagonal * (right_vertex.sgn() + top_vertex.sgn())
    # The longer side gives the angle, since the shorter one may have no length.
    angle = torch.where(side1.abs() > side2.abs(), -side1.angle().rad2deg(), 90 - side2.angle().rad2deg())
    return _with_long_side_as_width(centre, side1.abs(), side2.abs(), angle)


def _join(centre: Tensor, size: Tensor, angle: Tensor) -> Tensor:
    """Makes boxes [N, 5] of centres [N, 2], sizes [N, 2] and angles [N]."""
    return torch.cat([centre, size, angle[:, None]], dim=1)


def _with_long_side_as_width(centre: Tensor, width: Tensor, height: Tensor, angle: Tensor) -> Tensor:
    """Returns the same boxes [N, 5], each with its longer side as its width and its angle in (-90, 90]."""
    angle = torch.where(width > height, angle, angle - 90)
    angle = 90 - (90 - angle) % 180  # into (-90, 90]
    size = torch.stack([torch.maximum(width, height), torch.minimum(width, height)], dim=1)
    return _join(centre, size, angle)


def _rotation(degrees: Tensor) -> Tensor:
    """Returns the complex factors that rotate points counter-clockwise on the image, whose y runs down."""
    return torch.polar(torch.ones_like(degrees), -degrees.fmod(360).deg2rad())


def _is_valid(boxes: Tensor, min_size: float) -> Tensor:
    return boxes.isfinite().all(1) & (boxes[:, 2:4] >= min_size).all(1)


def _enclosing_boxes(boxes: Tensor) -> Tensor:
    """Returns the upright boxes [N, 4] around rotated ones [N, 5]."""
    centre = boxes[:, :2]
    width, height, angle = boxes[:, 2:].unbind(1)
    # Two adjacent corners are enough, since the others are their opposites.
    corners = torch.stack([torch.complex(width, -height), torch.complex(width, height)]) / 2
    half_size = torch.view_as_real(corners * _rotation(angle)).abs().amax(0)
    return torch.cat([centre - half_size, centre + half_size], dim=1)


def _enclosing_box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    return box_iou(_enclosing_boxes(boxes1), _enclosing_boxes(boxes2))
