"""Detections in standard ONNX. Each class of each image is its own batch entry for NonMaxSuppression."""

from collections.abc import Callable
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
    def suppress(boxes: Value, scores: Value, usable: Value, row: Value, label: Value) -> Value:
        if across_classes:
            return survives_nms(g, boxes, scores, usable, iou_threshold, max_detections)
        images, total, classes = scores.size(0), scores.size(1), logits.size(2)
        rows = total // classes
        order = g.Transpose(g.arange(total).reshape(rows, classes))

        def by_class(values: Value, *tail: int) -> Value:
            return values.take(order, axis=1).reshape(images * classes, rows, *tail)

        kept = survives_nms(g, by_class(boxes, 4), by_class(scores), by_class(usable), iou_threshold, max_detections)
        return kept.reshape(images, total).take(label * rows + row, axis=1)

    given = proposals, proposal_count, logits, deltas, score_threshold
    steps = g.Softmax, lambda references, own: decode(g, references, own, image_sizes, **decoder), suppress
    return select(g, given, 4, max_detections, background_last, *steps)


def select(
    g: Graph,
    given: tuple[Value, Value, Value, Value, Value],
    width: int,
    max_detections: int,
    background_last: int,
    activate: Callable[[Value], Value],
    decoder: Callable[..., tuple[Value, Value]],
    suppress: Callable[..., Value],
) -> list[Value]:
    """For boxes of `width` numbers. `decoder` gets references and deltas, and `suppress` says which candidates stay."""
    proposals, proposal_count, logits, deltas, score_threshold = given
    # One more row, which is never real, spares every step below the case of no rows.
    proposals, logits, deltas = (g.Pad(value, [0, 0, 0, 0, 1, 0]) for value in (proposals, logits, deltas))
    images, rows, classes = logits.size(0), logits.size(1), logits.size(2)
    total = rows * classes
    row, label = g.arange(total) // classes, g.arange(total) % classes
    scores = activate(logits).reshape(images, total)

    boxes_per_row = deltas.size(2) // width
    delta_index = row * boxes_per_row + g.Min(label, boxes_per_row - 1)
    deltas = deltas.reshape(images, rows * boxes_per_row, width).take(delta_index, axis=1)
    boxes, usable = decoder(proposals.take(row, axis=1), deltas)
    usable &= (row < g.Min(proposal_count.to(INT64), rows - 1).unsqueeze(1)) & (scores > score_threshold)
    usable &= label < classes - 1 if background_last else label > 0

    best = Best(g, scores, suppress(boxes, scores, usable, row, label), max_detections)
    index = g.Where(best.real, best.index, 0)
    return [
        best.take(boxes, True),
        best.take(scores),
        (index % classes).to(INT32),
        (index // classes).to(INT32),
        best.count,
    ]
