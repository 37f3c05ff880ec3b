"""The ops of an oriented detector, in standard ONNX. They follow csrc/kernels/oriented.h."""

import math
from typing import Any

import numpy as np

from . import detections, proposals
from .boxes import survives_nms
from .graph import FLOAT, INT64, Graph, Value
from .nms import nms_rotated
from .sampling import roi_align_rotated

_DEGREES = 180 / math.pi


def oriented_roi_align(
    g: Graph,
    boxes: Value,
    image_index: Value,
    features: list[Value],
    *,
    scales: list[float],
    level_areas: list[float],
    **grid: Any,
) -> list[Value]:
    area, level = boxes.take(2, axis=1) * boxes.take(3, axis=1), g.full([boxes.size(0)], 0)
    for threshold in level_areas:
        level += (area >= threshold).to(INT64)
    pooled = g.full([boxes.size(0), features[0].size(1), grid["output_height"], grid["output_width"]], 0.0)
    for index, (level_map, scale) in enumerate(zip(features, scales, strict=True)):
        rows = g.where_true(g.Equal(level, index))
        given = boxes.take(rows), image_index.take(rows), level_map.to(FLOAT)
        [part] = roi_align_rotated(g, *given, spatial_scale=scale, degrees=1, clockwise=0, **grid)
        pooled = g.ScatterND(pooled, rows.unsqueeze(1), part)
    return [g.CastLike(pooled, features[0])]


def _columns(values: Value, count: int) -> list[Value]:
    return [values.narrow(index, index + 1) for index in range(count)]


def _within(value: Value, low: Any, high: Any) -> Value:
    """Clip and Min may turn a NaN into a number."""
    value = value.graph.Where(value < low, low, value)
    return value.graph.Where(value > high, high, value)


def _half_turned(angle: Value) -> Value:
    """Into (-90, 90]."""
    return angle + angle.graph.Floor((angle - 90.0) / -180.0) * 180.0


def _decode(g: Graph, references: Value, offsets: Value, image_sizes: Value, most: float, as_detectron2: int) -> Value:
    """A box that is not finite is all NaN."""
    centre, sides = references.narrow(0, 2), references.narrow(2, 4)
    start, turn = g.Mod(references.narrow(4, 5), 360.0, fmod=1), offsets.narrow(4, 5) * _DEGREES
    shift, limits = offsets.narrow(0, 2) * sides, image_sizes.take([1, 0], axis=1).to(FLOAT).unsqueeze(1)
    sides *= g.Exp(_within(offsets.narrow(2, 4), -np.inf if as_detectron2 else -most, most))
    if not as_detectron2:
        shift = shift * g.Cos(start / _DEGREES) + shift.take([1, 0], axis=2) * [1.0, -1.0] * g.Sin(start / _DEGREES)
    centre, angle = centre + shift, g.Mod(start + turn if as_detectron2 else start - turn, 360.0, fmod=1)
    finite = g.Concat(centre, sides, angle, axis=2).is_finite().all(2).unsqueeze(2)
    if as_detectron2:
        angle -= g.Floor((angle + 180.0) / 360.0) * 360.0
        low, high = (_within(centre + sides * half, 0.0, limits) for half in (-0.5, 0.5))
        clipped = g.Concat((low + high) * 0.5, g.Min(sides, high - low), angle, axis=2)
        boxes = g.Where(g.Abs(angle) <= 1.0, clipped, g.Concat(centre, sides, angle, axis=2))
    else:
        width, height = _columns(sides, 2)
        angle = _half_turned(g.Where(width > height, angle, angle - 90.0))
        boxes = g.Concat(_within(centre, 0.0, limits - 1.0), g.Max(width, height), g.Min(width, height), angle, axis=2)
    return g.Where(finite, boxes, np.nan)


def _decode_midpoints(g: Graph, anchors: Value, offsets: Value, most: float) -> Value:
    def length(vector: Value) -> Value:
        x, y = _columns(vector * vector, 2)
        return g.Sqrt(x + y)

    centre = anchors.narrow(0, 2) + offsets.narrow(0, 2) * anchors.narrow(2, 4)
    width, height = _columns(anchors.narrow(2, 4) * g.Exp(_within(offsets.narrow(2, 4), -most, most)), 2)
    along_top, along_right = _columns(_within(offsets.narrow(4, 6), -0.5, 0.5), 2)
    top, right = g.Concat(along_top * width, height * -0.5, axis=2), g.Concat(width * 0.5, along_right * height, axis=2)
    radius = g.Max(length(top), length(right))
    top, right = top * (radius / length(top)), right * (radius / length(right))
    is_first = length(right - top) > length(right + top)
    long, short = g.Where(is_first, right - top, right + top), g.Where(is_first, right + top, right - top)
    angle = _half_turned(g.Atan(long.narrow(1, 2) / long.narrow(0, 1)) * -_DEGREES)
    return g.Concat(centre, length(long), length(short), angle, axis=2)


def _with_usable(boxes: Value, min_size: float) -> tuple[Value, Value]:
    return boxes, boxes.is_finite().all(2) & (boxes.narrow(2, 4) >= min_size).all(2)


def _survives(g: Graph, boxes: Value, scores: Value, groups: Value, usable: Value, threshold: Any) -> Value:
    """[B, N] bool, for boxes [B, N, 5]. `groups` are below N."""
    images, each = usable.size(0), usable.size(1)
    total, own = images * each, (g.arange(images) * each).unsqueeze(1)
    rows = g.where_true(usable.reshape(total))
    scores, groups = (g.Expand(x, g.Shape(usable)).reshape(total).take(rows) for x in (scores, own + groups))
    boxes = boxes.reshape(total, 5).take(rows)
    keep, count = nms_rotated(g, boxes, scores, groups, iou_threshold=threshold, degrees=1, clockwise=0)
    kept = rows.take(g.Slice(keep, [0], count.to(INT64)))
    return g.ScatterND(g.full([total], 0), kept.unsqueeze(1), g.full([kept.size(0)], 1)).reshape(images, each) > 0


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
    def decoder(references: Value, own: Value) -> tuple[Value, Value]:
        return _with_usable(
            _decode(g, references, own / coder_weights, image_sizes, max_log_scale, as_detectron2), min_size
        )

    def suppress(boxes: Value, scores: Value, usable: Value, _: Value, label: Value) -> Value:
        return _survives(g, boxes, scores, label * int(not across_classes), usable, iou_threshold)

    given = proposals, proposal_count, class_scores, deltas, score_threshold
    return detections.select(g, given, 5, max_detections, background_last, g.Identity, decoder, suppress)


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
    def keep(corners: Value, places: Value, deltas: Value, ranks: Value, usable: Value) -> tuple[Value, Value]:
        low, high, offsets = corners.narrow(0, 2), corners.narrow(2, 4), deltas / coder_weights
        angle = g.constant(list(angles) or [0.0]).take(places % max(len(angles), 1)).unsqueeze(2)
        anchors = g.Concat((low + high) * 0.5, high - low, angle, axis=2)
        if as_detectron2:
            boxes, fit = _with_usable(_decode(g, anchors, offsets, image_sizes, max_log_scale, 1), min_size)
            return boxes, _survives(g, boxes, ranks, places * 0, usable & fit, iou_threshold)
        boxes, fit = _with_usable(_decode_midpoints(g, anchors, offsets, max_log_scale), min_size)
        centre, sides, radians = boxes.narrow(0, 2), boxes.narrow(2, 4), boxes.narrow(4, 5) / _DEGREES
        reach = (sides * g.Abs(g.Cos(radians)) + sides.take([1, 0], axis=2) * g.Abs(g.Sin(radians))) * 0.5
        enclosing_boxes = g.Where(fit.unsqueeze(2), g.Concat(centre - reach, centre + reach, axis=2), 0.0)
        return boxes, survives_nms(g, enclosing_boxes, ranks, usable & fit, [iou_threshold], max_proposals)

    limits = top_per_level, max_proposals, score_threshold
    return proposals.select(g, images, maps, cell_anchors, strides, *limits, len(coder_weights), keep)
