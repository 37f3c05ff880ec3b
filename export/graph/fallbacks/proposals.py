"""Proposals in standard ONNX: TopK and NonMaxSuppression for each level, then TopK over all."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .boxes import Best, decode, survives_nms, take_boxes, top_k
from .graph import FLOAT, Graph, Value


def proposals(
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
    **decoder: Any,
) -> list[Value]:
    def keep(anchors: Value, _: Value, deltas: Value, ranks: Value, usable: Value) -> tuple[Value, Value]:
        boxes, fit = decode(g, anchors, deltas, image_sizes, **decoder)
        return boxes, survives_nms(g, boxes, ranks, usable & fit, [iou_threshold], max_proposals)

    return select(g, images, maps, cell_anchors, strides, top_per_level, max_proposals, score_threshold, 4, keep)


def select(
    g: Graph,
    images: Value,
    maps: list[Value],
    cell_anchors: list[float],
    strides: list[int],
    top_per_level: int,
    max_proposals: int,
    score_threshold: float,
    deltas_each: int,
    keep: Callable[..., tuple[Value, Value]],
) -> list[Value]:
    """keep(anchors, their places in their cells, deltas, ranks, usable) gives a level's boxes and which stay."""
    levels = len(maps) // 2
    cells, first_cell = g.constant(np.reshape(cell_anchors, (-1, 4))), g.constant([0])
    largest = float(np.finfo(np.float32).max)
    found = []
    for level, (objectness, deltas) in enumerate(zip(maps[:levels], maps[levels:], strict=True)):
        batch, per_cell, height, width = (objectness.size(axis) for axis in range(4))
        total = per_cell * height * width
        logits = g.Transpose(objectness, perm=[0, 2, 3, 1]).reshape(batch, total)
        logits = g.Where(g.IsNaN(logits), -np.inf, g.Clip(logits, -largest, largest))
        top = g.Min(total, top_per_level)
        logits, index = top_k(g, logits, top)

        y = index // (per_cell * width) * (strides[level] if strides and strides[level] else images.size(2) // height)
        x = index // per_cell % width * (strides[level] if strides and strides[level] else images.size(3) // width)
        shifts = g.Concat(*(value.unsqueeze(2) for value in (x, y, x, y)), axis=2).to(FLOAT)
        anchors = shifts + cells.take(first_cell + index % per_cell)
        first_cell += per_cell
        deltas = take_boxes(g, g.Transpose(deltas, perm=[0, 2, 3, 1]).reshape(batch, total, deltas_each), index)
        usable = (logits > -np.inf) & (g.Sigmoid(logits) >= score_threshold)
        # The anchors are in order already. Ranks keep that order where probabilities would round to ties.
        boxes, kept = keep(anchors, index % per_cell, deltas, (top - g.arange(top)).to(FLOAT), usable)
        found.append((boxes, logits, kept))

    boxes, logits, kept = (g.Concat(*parts, axis=1) for parts in zip(*found, strict=True))
    best = Best(g, logits, kept, max_proposals)
    return [best.take(boxes, True), best.take(g.Sigmoid(logits)), best.count]
