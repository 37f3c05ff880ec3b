"""Hard and soft NMS in standard ONNX: a loop that keeps one box of each image at every step."""

import numpy as np

from .boxes import box_sizes, clip_boxes, gather_boxes, intersection_sizes, top_k
from .graph import FLOAT, INT32, INT64, Graph, Value

# The values of the attribute `method`, other than 0 for hard NMS.
_LINEAR = 1
_GAUSSIAN = 2


def multiclass_nms(
    g: Graph,
    class_boxes: Value,
    class_scores: Value,
    row_count: Value,
    image_sizes: Value,
    score_thresholds: Value,
    iou_threshold: Value,
    *,
    max_detections: int,
    background: int,
    across_classes: int,
    method: int,
    sigma: float,
    min_score: float,
    min_size: float,
) -> list[Value]:
    num_classes = class_scores.size(2)
    class_thresholds = g.Expand(score_thresholds, num_classes)
    boxes, scores, valid = _list_candidates(
        g, class_boxes, class_scores, row_count, image_sizes, class_thresholds, background, min_size
    )

    # To keep the loop cheap, the candidates are cut down to the largest number of valid candidates in any image, or 1.
    # TopK on `valid` moves the valid candidates to the front, and keeps their order. From here on, a candidate that is
    # invalid, suppressed or already kept has a score of -inf.
    num_candidates = g.ReduceMax(g.vector(g.ReduceSum(valid.to(INT64), [1], keepdims=0), 1))
    _, candidate_index = top_k(g, valid.to(FLOAT), num_candidates)
    boxes = gather_boxes(g, boxes, candidate_index)
    scores = g.GatherElements(g.Where(valid, scores, -np.inf), candidate_index, axis=1)
    labels = candidate_index % num_classes
    min_scores = g.Min(class_thresholds, min_score).take(labels)
    positions = g.arange(num_candidates)

    def keep_best(step: Graph, _: Value, flat_scores: Value) -> list[Value]:
        """Keeps each image's best candidate. Returns the updated scores, and the kept candidate's score and index."""
        current_scores = step.Reshape(flat_scores, step.Shape(scores), allowzero=1)
        step_boxes = Value(step, boxes.name)  # see "Note: values in loops" in graph.py
        best_score, best = top_k(step, current_scores, [1])
        iou = _box_iou(step, gather_boxes(step, step_boxes, best), step_boxes)

        lowered_scores: Value | float
        if method == _GAUSSIAN:
            overlaps = iou > 0.0
            lowered_scores = current_scores * step.Exp(-(iou * iou) / sigma)
        elif method == _LINEAR:
            overlaps = iou > iou_threshold
            lowered_scores = current_scores * (1.0 - iou)
        else:
            overlaps = iou > iou_threshold
            lowered_scores = -np.inf
        if not across_classes:
            overlaps &= step.Equal(labels, step.GatherElements(labels, best, axis=1))

        next_scores = step.Where(overlaps, lowered_scores, current_scores)
        remains = (next_scores > min_scores) & ~step.Equal(positions, best)
        next_scores = step.Where(remains, next_scores, -np.inf)
        return [step.Reshape(value, [-1]) for value in (next_scores, best_score, best)]

    num_steps = g.Min(num_candidates, max_detections)
    flat_scores = scores.reshape(scores.size(0) * num_candidates)
    _, scores_by_step, best_by_step = g.loop(num_steps, keep_best, [FLOAT, FLOAT, INT64], flat_scores)

    best_scores = g.Transpose(scores_by_step)
    best = g.Transpose(best_by_step)
    is_real = best_scores > -np.inf
    index = g.GatherElements(candidate_index, best, axis=1)
    outputs = [
        g.Where(is_real.unsqueeze(2), gather_boxes(g, boxes, best), 0.0),
        g.Where(is_real, best_scores, 0.0),
        g.Where(is_real, index % num_classes, 0).to(INT32),  # labels
        g.Where(is_real, index // num_classes, 0).to(INT32),  # the row that each came from
    ]
    # Axis 1 is padded with zeros to `max_detections`. Pad's last two inputs are the value and the axes.
    padding = g.vector(0, max_detections - num_steps)
    padded_outputs = [g.Pad(value, padding, None, [1]) for value in outputs]
    return [*padded_outputs, g.ReduceSum(is_real.to(INT32), [1], keepdims=0)]


def _list_candidates(
    g: Graph,
    class_boxes: Value,
    class_scores: Value,
    row_count: Value,
    image_sizes: Value,
    class_thresholds: Value,
    background: int,
    min_size: float,
) -> tuple[Value, Value, Value]:
    """Pairs each row with each class. Returns clipped boxes [B, N, 4], scores [B, N], and which are valid [B, N]."""
    num_classes = class_scores.size(2)
    # One more row, which is never valid, spares every later step the case of no rows.
    class_boxes = g.pad_end(class_boxes, axis=1, count=1)
    class_scores = g.pad_end(class_scores, axis=1, count=1)
    batch_size = class_scores.size(0)
    num_rows = class_scores.size(1)
    num_candidates = num_rows * num_classes
    row = g.arange(num_candidates) // num_classes
    label = g.arange(num_candidates) % num_classes

    # A row has a box for each class, or one for them all.
    boxes_per_row = class_boxes.size(2)
    box_index = row * boxes_per_row + g.Min(label, boxes_per_row - 1)
    boxes = class_boxes.reshape(batch_size, num_rows * boxes_per_row, 4).take(box_index, axis=1)
    boxes, valid = clip_boxes(g, boxes, image_sizes, min_size)
    scores = class_scores.reshape(batch_size, num_candidates)
    valid &= (row < g.Min(row_count.to(INT64), num_rows - 1).unsqueeze(1)) & ~g.Equal(label, background)
    valid &= (scores > class_thresholds.take(label)) & scores.is_finite()
    return boxes, scores, valid


def _box_iou(g: Graph, box: Value, boxes: Value) -> Value:
    """Returns the IoU [B, N] of each image's one box [B, 1, 4] with its boxes [B, N, 4]."""

    def area(sizes: Value) -> Value:
        return sizes.take(0, axis=2) * sizes.take(1, axis=2)

    intersection = area(intersection_sizes(g, box, boxes))
    return intersection / (area(box_sizes(box)) + area(box_sizes(boxes)) - intersection)
