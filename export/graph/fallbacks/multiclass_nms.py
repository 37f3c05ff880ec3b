"""Hard and soft NMS in standard ONNX: a loop that keeps one box of each image at every step."""

import numpy as np

from .boxes import clip, take_boxes, top_k
from .graph import FLOAT, INT32, INT64, Graph, Value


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
    # One more row, which is never real, spares every step below the case of no rows.
    class_boxes, class_scores = (g.Pad(value, [0, 1], None, [1]) for value in (class_boxes, class_scores))
    images, rows, classes, columns = *(class_scores.size(axis) for axis in range(3)), class_boxes.size(2)
    row, label = g.arange(rows * classes) // classes, g.arange(rows * classes) % classes
    boxes = class_boxes.reshape(images, rows * columns, 4).take(row * columns + g.Min(label, columns - 1), axis=1)
    boxes, usable = clip(g, boxes, image_sizes, min_size)
    scores, thresholds = class_scores.reshape(images, rows * classes), g.Expand(score_thresholds, classes)
    usable &= (row < g.Min(row_count.to(INT64), rows - 1).unsqueeze(1)) & g.Not(g.Equal(label, background))
    usable &= (scores > thresholds.take(label)) & scores.is_finite()

    # The loop sees only as many candidates as any image has, by rising index. One that is gone has a score of -inf.
    width = g.ReduceMax(g.vector(g.ReduceSum(usable.to(INT64), [1], keepdims=0), 1))
    _, index = top_k(g, usable.to(FLOAT), width)
    boxes, labels = take_boxes(g, boxes, index), index % classes
    scores = g.GatherElements(g.Where(usable, scores, -np.inf), index, axis=1)
    floors, places = g.Min(thresholds, min_score).take(labels), g.arange(width)

    def keep_one(step: Graph, _: Value, state: Value) -> list[Value]:
        now, rivals = step.Reshape(state, step.Shape(scores), allowzero=1), Value(step, boxes.name)
        score, place = top_k(step, now, [1])
        iou = _overlap(step, take_boxes(step, rivals, place), rivals)
        touched = iou > 0.0 if method == 2 else iou > iou_threshold
        if not across_classes:
            touched &= step.Equal(labels, step.GatherElements(labels, place, axis=1))
        lowered = now * (step.Exp(step.Neg(iou * iou) / sigma) if method == 2 else step.Sub(1.0, iou))
        now = step.Where(touched, lowered if method else -np.inf, now)
        now = step.Where((now > floors) & step.Not(step.Equal(places, place)), now, -np.inf)
        return [step.Reshape(value, [-1]) for value in (now, score, place)]

    steps = g.Min(width, max_detections)
    _, *stacked = g.loop(steps, keep_one, [FLOAT, FLOAT, INT64], scores.reshape(images * width))
    best, place = (g.Transpose(value) for value in stacked)
    real, kept = best > -np.inf, g.GatherElements(index, place, axis=1)
    outputs = (
        g.Where(real.unsqueeze(2), take_boxes(g, boxes, place), 0.0),
        g.Where(real, best, 0.0),
        g.Where(real, kept % classes, 0).to(INT32),
        g.Where(real, kept // classes, 0).to(INT32),
    )
    padding = g.vector(0, g.Sub(max_detections, steps))
    return [*(g.Pad(value, padding, None, [1]) for value in outputs), g.ReduceSum(real.to(INT32), [1], keepdims=0)]


def _overlap(g: Graph, one: Value, others: Value) -> Value:
    """The [B, N] IoU of [B, 1, 4] and [B, N, 4]."""

    def area(sides: Value) -> Value:
        return sides.take(0, 2) * sides.take(1, 2)

    shared = area(g.Relu(g.Min(one.narrow(2, 4), others.narrow(2, 4)) - g.Max(one.narrow(0, 2), others.narrow(0, 2))))
    own, theirs = (area(boxes.narrow(2, 4) - boxes.narrow(0, 2)) for boxes in (one, others))
    return shared / (own + theirs - shared)
