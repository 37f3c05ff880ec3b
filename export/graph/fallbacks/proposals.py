"""Proposals in standard ONNX: TopK and NonMaxSuppression for each level, then TopK over all levels."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .boxes import TopCandidates, decode_boxes, gather_boxes, nms_mask, top_k
from .graph import FLOAT, Graph, Value

_MAX_FLOAT = float(np.finfo(np.float32).max)


@dataclass
class LevelAnchors:
    """The N anchors of one level with the highest objectness, in that order."""

    anchors: Value  # [B, N, 4]
    index_in_cell: Value  # [B, N]: which of its cell's anchors each one is
    deltas: Value  # [B, N, deltas per anchor]
    logits: Value  # [B, N]
    valid: Value  # [B, N] bool
    priorities: Value  # [N], from N down to 1. NMS takes these as scores, since probabilities would round to ties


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
    **coder_attributes: Any,
) -> list[Value]:
    levels = top_anchors_per_level(
        g, images, maps, cell_anchors, strides, top_per_level, score_threshold, deltas_per_anchor=4
    )
    boxes_per_level = []
    keep_per_level = []
    for level in levels:
        boxes, valid_box = decode_boxes(g, level.anchors, level.deltas, image_sizes, **coder_attributes)
        keep = nms_mask(g, boxes, level.priorities, level.valid & valid_box, [iou_threshold], max_proposals)
        boxes_per_level.append(boxes)
        keep_per_level.append(keep)
    return top_proposals(g, levels, boxes_per_level, keep_per_level, max_proposals)


def top_anchors_per_level(
    g: Graph,
    images: Value,
    maps: list[Value],
    cell_anchors: list[float],
    strides: list[int],
    top_per_level: int,
    score_threshold: float,
    *,
    deltas_per_anchor: int,
) -> list[LevelAnchors]:
    """Selects each level's best anchors. `maps` holds every level's objectness, then every level's deltas."""
    num_levels = len(maps) // 2
    base_anchors = g.constant(np.reshape(cell_anchors, (-1, 4)))  # one cell's anchors, for each level in turn
    first_base_anchor = g.constant([0])
    levels = []
    for level, (objectness, deltas) in enumerate(zip(maps[:num_levels], maps[num_levels:], strict=True)):
        batch_size = objectness.size(0)
        anchors_per_cell = objectness.size(1)
        height = objectness.size(2)
        width = objectness.size(3)
        num_anchors = anchors_per_cell * height * width
        logits = g.Transpose(objectness, perm=[0, 2, 3, 1]).reshape(batch_size, num_anchors)
        # -inf marks an anchor to leave out, so NaN becomes -inf, and real infinities become finite.
        logits = g.Where(g.IsNaN(logits), -np.inf, g.Clip(logits, -_MAX_FLOAT, _MAX_FLOAT))
        num_selected = g.Min(num_anchors, top_per_level)
        logits, index = top_k(g, logits, num_selected)

        # A stride that is missing or 0 follows from the sizes of the images and of the map.
        stride = strides[level] if strides else 0
        stride_y = stride or images.size(2) // height
        stride_x = stride or images.size(3) // width
        # An anchor's index is (row * width + column) * anchors_per_cell + index_in_cell.
        y = (index // (anchors_per_cell * width) * stride_y).unsqueeze(2)
        x = (index // anchors_per_cell % width * stride_x).unsqueeze(2)
        index_in_cell = index % anchors_per_cell
        anchors = g.Concat(x, y, x, y, axis=2).to(FLOAT) + base_anchors.take(first_base_anchor + index_in_cell)
        first_base_anchor += anchors_per_cell

        deltas = g.Transpose(deltas, perm=[0, 2, 3, 1]).reshape(batch_size, num_anchors, deltas_per_anchor)
        valid = (logits > -np.inf) & (g.Sigmoid(logits) >= score_threshold)
        priorities = (num_selected - g.arange(num_selected)).to(FLOAT)
        levels.append(LevelAnchors(anchors, index_in_cell, gather_boxes(g, deltas, index), logits, valid, priorities))
    return levels


def top_proposals(
    g: Graph, levels: list[LevelAnchors], boxes_per_level: list[Value], keep_per_level: list[Value], max_proposals: int
) -> list[Value]:
    """Returns the op's outputs: the best of all levels' surviving boxes, their scores and their count."""
    boxes = g.Concat(*boxes_per_level, axis=1)
    logits = g.Concat(*[level.logits for level in levels], axis=1)
    top = TopCandidates(g, logits, g.Concat(*keep_per_level, axis=1), max_proposals)
    return [top.take_boxes(boxes), top.take_scores(g.Sigmoid(logits)), top.count]
