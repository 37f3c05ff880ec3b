"""Detections in standard ONNX. Each class of each image is its own batch entry for NonMaxSuppression."""

from typing import Any

from .boxes import Best, decode, survives_nms
from .graph import INT32, INT64, Graph, Value


def detections(
    g: Graph,
    proposals: Value,
    proposal_count: Value,
    image_sizes: Value,
    logits: Value,
    deltas: Value,
    score_threshold: Value,
    iou_threshold: Value,
    *,
    max_detections: int,
    background_last: int,
    across_classes: int,
    **decoder: Any,
) -> list[Value]:
    # One more row, which is never real, spares every step below the case of no rows.
    proposals, logits, deltas = (g.Pad(value, [0, 0, 0, 0, 1, 0]) for value in (proposals, logits, deltas))
    images, rows, classes = logits.size(0), logits.size(1), logits.size(2)
    total = rows * classes
    row, label = g.arange(total) // classes, g.arange(total) % classes
    scores = g.Softmax(logits).reshape(images, total)

    boxes_per_row = deltas.size(2) // 4
    delta_index = row * boxes_per_row + g.Min(label, boxes_per_row - 1)
    deltas = deltas.reshape(images, rows * boxes_per_row, 4).take(delta_index, axis=1)
    boxes, usable = decode(g, proposals.take(row, axis=1), deltas, image_sizes, **decoder)
    usable &= (row < g.Min(proposal_count.to(INT64), rows - 1).unsqueeze(1)) & (scores > score_threshold)
    usable &= label < classes - 1 if background_last else label > 0

    if across_classes:
        kept = survives_nms(g, boxes, scores, usable, iou_threshold, max_detections)
    else:
        order = g.Transpose(g.arange(total).reshape(rows, classes))

        def by_class(values: Value, *tail: int) -> Value:
            return values.take(order, axis=1).reshape(images * classes, rows, *tail)

        kept = survives_nms(g, by_class(boxes, 4), by_class(scores), by_class(usable), iou_threshold, max_detections)
        kept = kept.reshape(images, total).take(label * rows + row, axis=1)

    best = Best(g, scores, kept, max_detections)
    index = g.Where(best.real, best.index, 0)
    return [
        best.take(boxes, True),
        best.take(scores),
        (index % classes).to(INT32),
        (index // classes).to(INT32),
        best.count,
    ]
