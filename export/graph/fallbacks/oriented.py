"""The ops of an oriented detector, in standard ONNX. They follow csrc/kernels/oriented.h.

A box is its centre, width, height and angle, in degrees and counter-clockwise.
"""

import math
from typing import Any

import numpy as np

from .boxes import box_sizes, nms_mask
from .detections import list_candidates, top_detections
from .graph import FLOAT, INT64, Graph, Value
from .nms import nms_rotated
from .proposals import top_anchors_per_level, top_proposals
from .roi_align import assign_levels
from .sampling import roi_align_rotated

_DEGREES_PER_RADIAN = 180 / math.pi
_MAX_CLIPPED_ANGLE = 1.0  # detectron2 clips only the boxes that are this close to upright, in degrees


def oriented_roi_align(
    g: Graph,
    boxes: Value,
    image_index: Value,
    features: list[Value],
    *,
    output_height: int,
    output_width: int,
    scales: list[float],
    level_areas: list[float],
    sampling_ratio: int,
    aligned: int,
) -> list[Value]:
    levels = assign_levels(g, boxes, boxes.take(2, axis=1) * boxes.take(3, axis=1), level_areas)
    pooled = g.full([boxes.size(0), features[0].size(1), output_height, output_width], 0.0)
    for level, (feature_map, scale) in enumerate(zip(features, scales, strict=True)):
        index = g.nonzero(g.Equal(levels, level))
        [pooled_at_level] = roi_align_rotated(
            g,
            boxes.take(index),
            image_index.take(index),
            feature_map.to(FLOAT),
            output_height=output_height,
            output_width=output_width,
            spatial_scale=scale,
            sampling_ratio=sampling_ratio,
            aligned=aligned,
            degrees=1,
            clockwise=0,
        )
        pooled = g.ScatterND(pooled, index.unsqueeze(1), pooled_at_level)
    return [g.CastLike(pooled, features[0])]


def oriented_detections(
    g: Graph,
    proposals: Value,
    proposal_count: Value,
    image_sizes: Value,
    class_scores: Value,
    deltas: Value,
    score_threshold: Value,
    iou_threshold: Value,
    *,
    max_detections: int,
    background_last: int,
    across_classes: int,
    coder_weights: list[float],
    max_log_scale: float,
    min_size: float,
    as_detectron2: int,
) -> list[Value]:
    candidates = list_candidates(
        g, proposals, proposal_count, class_scores, deltas, score_threshold, background_last, box_width=5, softmax=False
    )
    decode = _decode_as_detectron2 if as_detectron2 else _decode_as_oriented_rcnn
    boxes = decode(g, candidates.references, candidates.deltas / coder_weights, image_sizes, max_log_scale)
    valid = _is_valid(boxes, min_size) & candidates.valid
    groups = g.constant(0) if across_classes else candidates.labels
    keep = _rotated_nms_mask(g, boxes, candidates.scores, groups, valid, iou_threshold)
    return top_detections(g, candidates, boxes, keep, max_detections)


def oriented_proposals(
    g: Graph,
    images: Value,
    image_sizes: Value,
    maps: list[Value],
    *,
    cell_anchors: list[float],
    strides: list[int],
    top_per_level: int,
    max_proposals: int,
    score_threshold: float,
    iou_threshold: float,
    coder_weights: list[float],
    max_log_scale: float,
    min_size: float,
    as_detectron2: int,
    angles: list[float],
) -> list[Value]:
    levels = top_anchors_per_level(
        g, images, maps, cell_anchors, strides, top_per_level, score_threshold, deltas_per_anchor=len(coder_weights)
    )
    angles = list(angles) or [0.0]
    boxes_per_level = []
    keep_per_level = []
    for level in levels:
        centre = (level.anchors[..., 0:2] + level.anchors[..., 2:4]) * 0.5
        angle = g.constant(angles).take(level.index_in_cell % len(angles)).unsqueeze(2)
        anchors = g.Concat(centre, box_sizes(level.anchors), angle, axis=2)
        offsets = level.deltas / coder_weights
        if as_detectron2:
            boxes = _decode_as_detectron2(g, anchors, offsets, image_sizes, max_log_scale)
            valid = level.valid & _is_valid(boxes, min_size)
            one_group = g.constant(0)
            keep = _rotated_nms_mask(g, boxes, level.priorities, one_group, valid, iou_threshold)
        else:
            boxes = _decode_midpoint_offsets(g, anchors, offsets, max_log_scale)
            valid_box = _is_valid(boxes, min_size)
            upright = g.Where(valid_box.unsqueeze(2), _enclosing_boxes(g, boxes), 0.0)
            keep = nms_mask(g, upright, level.priorities, level.valid & valid_box, [iou_threshold], max_proposals)
        boxes_per_level.append(boxes)
        keep_per_level.append(keep)
    return top_proposals(g, levels, boxes_per_level, keep_per_level, max_proposals)


def _decode_as_detectron2(
    g: Graph, references: Value, offsets: Value, image_sizes: Value, max_log_scale: float
) -> Value:
    """Applies offsets [B, N, 5] along the image's axes. A box that is not finite becomes all NaN."""
    reference_size = references[..., 2:4]
    centre = references[..., 0:2] + offsets[..., 0:2] * reference_size
    size = reference_size * g.Exp(_clamp(g, offsets[..., 2:4], -np.inf, max_log_scale))
    reference_angle = _drop_whole_turns(g, references[..., 4:5])
    angle = _drop_whole_turns(g, reference_angle + offsets[..., 4:5] * _DEGREES_PER_RADIAN)
    finite = _all_finite(g, centre, size, angle)

    angle -= g.Floor((angle + 180.0) / 360.0) * 360.0  # into [-180, 180)
    limits = _widths_and_heights(image_sizes)
    top_left = _clamp(g, centre + size * -0.5, 0.0, limits)
    bottom_right = _clamp(g, centre + size * 0.5, 0.0, limits)
    clipped = g.Concat((top_left + bottom_right) * 0.5, g.Min(size, bottom_right - top_left), angle, axis=2)
    boxes = g.Where(g.Abs(angle) <= _MAX_CLIPPED_ANGLE, clipped, g.Concat(centre, size, angle, axis=2))
    return g.Where(finite, boxes, np.nan)


def _decode_as_oriented_rcnn(
    g: Graph, references: Value, offsets: Value, image_sizes: Value, max_log_scale: float
) -> Value:
    """Applies offsets [B, N, 5] along each reference's axes. A box that is not finite becomes all NaN."""
    reference_size = references[..., 2:4]
    reference_angle = _drop_whole_turns(g, references[..., 4:5])
    radians = reference_angle / _DEGREES_PER_RADIAN
    shift = offsets[..., 0:2] * reference_size
    # Rotating (x, y) counter-clockwise on the image, where y runs down, gives (x, y) * cos + (y, -x) * sin.
    rotated_shift = shift * g.Cos(radians) + shift.take([1, 0], axis=2) * [1.0, -1.0] * g.Sin(radians)
    centre = references[..., 0:2] + rotated_shift
    size = reference_size * g.Exp(_clamp(g, offsets[..., 2:4], -max_log_scale, max_log_scale))
    angle = _drop_whole_turns(g, reference_angle - offsets[..., 4:5] * _DEGREES_PER_RADIAN)
    finite = _all_finite(g, centre, size, angle)

    # The longer side becomes the width.
    width, height = size.first_columns(2)
    angle = _wrap_to_half_turn(g, g.Where(width > height, angle, angle - 90.0))
    centre = _clamp(g, centre, 0.0, _widths_and_heights(image_sizes) - 1.0)
    boxes = g.Concat(centre, g.Max(width, height), g.Min(width, height), angle, axis=2)
    return g.Where(finite, boxes, np.nan)


def _decode_midpoint_offsets(g: Graph, anchors: Value, offsets: Value, max_log_scale: float) -> Value:
    """Applies Oriented R-CNN's offsets [B, N, 6]: an upright box, and a corner on its top side and on its right."""

    def length(vector: Value) -> Value:
        x_squared, y_squared = (vector * vector).first_columns(2)
        return g.Sqrt(x_squared + y_squared)

    centre = anchors[..., 0:2] + offsets[..., 0:2] * anchors[..., 2:4]
    size = anchors[..., 2:4] * g.Exp(_clamp(g, offsets[..., 2:4], -max_log_scale, max_log_scale))
    width, height = size.first_columns(2)
    along_top, along_right = _clamp(g, offsets[..., 4:6], -0.5, 0.5).first_columns(2)

    # `top` and `right` lead from the centre to two corners. With their mirror images through the centre, the corners
    # make a parallelogram. Stretching both vectors to the same length turns the parallelogram into a rectangle.
    top = g.Concat(along_top * width, height * -0.5, axis=2)
    right = g.Concat(width * 0.5, along_right * height, axis=2)
    radius = g.Max(length(top), length(right))
    top *= radius / length(top)
    right *= radius / length(right)

    first_side = right - top
    second_side = right + top
    first_is_longer = length(first_side) > length(second_side)
    long_side = g.Where(first_is_longer, first_side, second_side)
    short_side = g.Where(first_is_longer, second_side, first_side)
    long_x, long_y = long_side.first_columns(2)
    angle = _wrap_to_half_turn(g, g.Atan(long_y / long_x) * -_DEGREES_PER_RADIAN)
    return g.Concat(centre, length(long_side), length(short_side), angle, axis=2)


def _rotated_nms_mask(g: Graph, boxes: Value, scores: Value, groups: Value, valid: Value, iou_threshold: Any) -> Value:
    """Returns [B, N] bool: which valid boxes [B, N, 5] survive NMS within their image and group.

    `scores` and `groups` broadcast to [B, N], and the groups must be below N.
    """
    batch_size = valid.size(0)
    boxes_per_image = valid.size(1)
    total = batch_size * boxes_per_image
    index = g.nonzero(valid.reshape(total))

    def take_valid(values: Value) -> Value:
        return g.Expand(values, g.Shape(valid)).reshape(total).take(index)

    # All images go through one NMS, so each image's group numbers are shifted into a separate range.
    groups = (g.arange(batch_size) * boxes_per_image).unsqueeze(1) + groups
    boxes = boxes.reshape(total, 5).take(index)
    padded_keep, count = nms_rotated(
        g, boxes, take_valid(scores), take_valid(groups), iou_threshold=iou_threshold, degrees=1, clockwise=0
    )
    keep = index.take(g.Slice(padded_keep, [0], count.to(INT64)))
    marks = g.ScatterND(g.full([total], 0), keep.unsqueeze(1), g.full([keep.size(0)], 1))
    return marks.reshape(batch_size, boxes_per_image) > 0


def _enclosing_boxes(g: Graph, boxes: Value) -> Value:
    """Returns the upright boxes [B, N, 4] around oriented boxes [B, N, 5]."""
    centre = boxes[..., 0:2]
    size = boxes[..., 2:4]
    radians = boxes[..., 4:5] / _DEGREES_PER_RADIAN
    # The enclosing box is w |cos| + h |sin| wide, and h |cos| + w |sin| high.
    half_extent = (size * g.Abs(g.Cos(radians)) + size.take([1, 0], axis=2) * g.Abs(g.Sin(radians))) * 0.5
    return g.Concat(centre - half_extent, centre + half_extent, axis=2)


def _is_valid(boxes: Value, min_size: float) -> Value:
    return boxes.is_finite().all(2) & (boxes[..., 2:4] >= min_size).all(2)


def _all_finite(g: Graph, centre: Value, size: Value, angle: Value) -> Value:
    """Returns [B, N, 1] bool: which boxes have only finite numbers."""
    return g.Concat(centre, size, angle, axis=2).is_finite().all(2).unsqueeze(2)


def _widths_and_heights(image_sizes: Value) -> Value:
    """Returns each image's width and height as floats [B, 1, 2]."""
    return image_sizes.take([1, 0], axis=1).to(FLOAT).unsqueeze(1)


def _clamp(g: Graph, value: Value, low: Any, high: Any) -> Value:
    """Clamps a value and keeps a NaN, which Clip and Min may turn into a number."""
    value = g.Where(value < low, low, value)
    return g.Where(value > high, high, value)


def _drop_whole_turns(g: Graph, angle: Value) -> Value:
    return g.Mod(angle, 360.0, fmod=1)


def _wrap_to_half_turn(g: Graph, angle: Value) -> Value:
    """Brings an angle into (-90, 90] by adding multiples of 180."""
    return angle + g.Floor((angle - 90.0) / -180.0) * 180.0
