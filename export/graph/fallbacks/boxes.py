"""The steps that the bodies of detections, proposals and NMS share."""

from typing import Any

import numpy as np

from .graph import FLOAT, INT32, Graph, Value

# NonMaxSuppression skips a box whose score is below its threshold. Real scores are not negative.
_SCORE_THRESHOLD = -1.0
_SKIPPED_SCORE = -2.0


def box_sizes(boxes: Value) -> Value:
    """Returns the width and height [..., 2] of boxes [..., 4]."""
    return boxes[..., 2:4] - boxes[..., 0:2]


def intersection_sizes(g: Graph, boxes1: Value, boxes2: Value) -> Value:
    """Returns the width and height [..., 2] of the intersections of boxes that broadcast together."""
    return g.Relu(g.Min(boxes1[..., 2:4], boxes2[..., 2:4]) - g.Max(boxes1[..., 0:2], boxes2[..., 0:2]))


def decode_boxes(
    g: Graph,
    references: Value,
    deltas: Value,
    image_sizes: Value,
    *,
    coder_weights: list[float],
    coder_means: list[float],
    max_log_scale: float,
    clamp_both_signs: int,
    min_size: float,
) -> tuple[Value, Value]:
    """Applies deltas [B, N, 4] to reference boxes [B, N, 4], and returns the results of `clip_boxes`."""
    offsets = deltas / coder_weights + coder_means
    size = box_sizes(references)
    centre = offsets[..., 0:2] * size + (references[..., 0:2] + size * 0.5)
    # This clamps with Where, since Clip and Min may turn a NaN into a number.
    log_scale = offsets[..., 2:4]
    log_scale = g.Where(log_scale > max_log_scale, max_log_scale, log_scale)
    if clamp_both_signs:
        log_scale = g.Where(log_scale < -max_log_scale, -max_log_scale, log_scale)
    half_size = g.Exp(log_scale) * size * 0.5
    return clip_boxes(g, g.Concat(centre - half_size, centre + half_size, axis=-1), image_sizes, min_size)


def clip_boxes(g: Graph, boxes: Value, image_sizes: Value, min_size: float) -> tuple[Value, Value]:
    """Clips boxes [B, N, 4] to their images. Also returns [B, N] bool: which are finite and large enough."""
    finite = boxes.is_finite()
    limits = image_sizes.take([1, 0, 1, 0], axis=1).to(FLOAT).unsqueeze(1)  # width, height, width, height
    boxes = g.Min(g.Max(g.Where(finite, boxes, 0.0), 0.0), limits)
    return boxes, finite.all(2) & (box_sizes(boxes) >= min_size).all(2)


def nms_mask(g: Graph, boxes: Value, scores: Value, valid: Value, iou_threshold: Any, limit: int) -> Value:
    """Returns [G, N] bool: which valid boxes survive NMS, in G separate groups of boxes [G, N, 4].

    The scores [G, N] must not be negative. At most `limit` boxes of each group survive.
    """
    scores = g.Where(valid, scores, _SKIPPED_SCORE).unsqueeze(1)
    selected = g.NonMaxSuppression(boxes, scores, [limit], g.Clip(iou_threshold, 0.0, 1.0), [_SCORE_THRESHOLD])
    # NonMaxSuppression lists the survivors' indices into `scores` [G, 1, N]. Writing 1 at each index makes a mask.
    marks = g.ScatterND(g.Expand(0, g.Shape(scores)), selected, g.full([selected.size(0)], 1))
    return g.Squeeze(marks, [1]) > 0


class TopCandidates:
    """The `limit` candidates of each image with the highest scores, among those that `keep` marks.

    Args:
        scores: [B, N], finite.
        keep: [B, N] bool.

    Attributes:
        valid: [B, limit] bool, which is false for padding.
        index: [B, limit], the index of each selected candidate. For padding it is N, where the methods append zeros.
        count: [B] int32.
    """

    def __init__(self, g: Graph, scores: Value, keep: Value, limit: int) -> None:
        self._g = g
        # TopK needs at least `limit` candidates, so that many are appended, with a score of -inf.
        padded = g.pad_end(g.Where(keep, scores, -np.inf), axis=1, count=limit, value=-np.inf)
        top_scores, index = top_k(g, padded, [limit])
        self.valid = top_scores > -np.inf
        self.index = g.Where(self.valid, index, scores.size(1))
        self.count = g.ReduceSum(self.valid.to(INT32), [1], keepdims=0)

    def take_scores(self, scores: Value) -> Value:
        """Selects [B, limit] from [B, N], with zeros for padding."""
        return self._g.GatherElements(self._append_zeros(scores), self.index, axis=1)

    def take_boxes(self, boxes: Value) -> Value:
        """Selects [B, limit, n] from [B, N, n], with zeros for padding."""
        return gather_boxes(self._g, self._append_zeros(boxes), self.index)

    def _append_zeros(self, values: Value) -> Value:
        return self._g.pad_end(values, axis=1, count=1, value=self._g.CastLike(0, values))


def top_k(g: Graph, scores: Value, k: Any) -> list[Value]:
    """Returns the `k` highest of each row of scores [B, N], and their indices."""
    # Older releases of ONNX Runtime crash if there are no rows, so TopK gets a spare row, which is then dropped.
    values, indices = g.node("TopK", g.pad_end(scores, axis=0, count=1), k, outputs=2)
    return [values.slice(0, -1, axis=0), indices.slice(0, -1, axis=0)]


def gather_boxes(g: Graph, boxes: Value, index: Value) -> Value:
    """Selects [B, K, n] from boxes [B, N, n], by each image's indices [B, K]."""
    return g.GatherElements(boxes, g.Expand(index.unsqueeze(2), g.vector(1, 1, boxes.size(2))), axis=1)
