"""The steps that the bodies of detections and proposals share."""

from typing import Any

import numpy as np

from .graph import FLOAT, INT32, Graph, Value


def decode(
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
    """From [B, N, 4] references and deltas to clipped boxes [B, N, 4], and [B, N] which of them are usable."""
    offsets = deltas / coder_weights + coder_means
    size = references.narrow(2, 4) - references.narrow(0, 2)
    centre = offsets.narrow(0, 2) * size + (references.narrow(0, 2) + size * 0.5)
    # Where, since Clip and Min may turn a NaN into a number.
    log_scale = offsets.narrow(2, 4)
    log_scale = g.Where(log_scale > max_log_scale, max_log_scale, log_scale)
    if clamp_both_signs:
        log_scale = g.Where(log_scale < -max_log_scale, -max_log_scale, log_scale)
    half = g.Exp(log_scale) * size * 0.5
    return clip(g, g.Concat(centre - half, centre + half, axis=-1), image_sizes, min_size)


def clip(g: Graph, boxes: Value, image_sizes: Value, min_size: float) -> tuple[Value, Value]:
    finite = boxes.is_finite()
    limits = image_sizes.take([1, 0, 1, 0], axis=1).to(FLOAT).unsqueeze(1)
    boxes = g.Min(g.Max(g.Where(finite, boxes, 0.0), 0.0), limits)
    return boxes, finite.all(2) & (boxes.narrow(2, 4) - boxes.narrow(0, 2) >= min_size).all(2)


def survives_nms(g: Graph, boxes: Value, scores: Value, usable: Value, threshold: Any, limit: int) -> Value:
    """[G, N] bool, for G separate groups of boxes [G, N, 4] with scores [G, N] that are not negative."""
    scores = g.Where(usable, scores, -2.0).unsqueeze(1)
    selected = g.NonMaxSuppression(boxes, scores, [limit], g.Clip(threshold, 0.0, 1.0), [-1.0])
    marks = g.ScatterND(g.Expand(0, g.Shape(scores)), selected, g.full([selected.size(0)], 1))
    return g.Squeeze(marks, [1]) > 0


class Best:
    """The `limit` highest of each image's kept candidates, given [B, N] finite scores and [B, N] bool."""

    def __init__(self, g: Graph, scores: Value, kept: Value, limit: int) -> None:
        self.g = g
        self.limit = limit
        # With `limit` losers appended, there are always enough for TopK.
        padded = g.Pad(g.Where(kept, scores, -np.inf), [0, limit], -np.inf, [1])
        top, index = top_k(g, padded, [limit])
        self.real = top > -np.inf
        self.index = g.Where(self.real, index, scores.size(1))
        self.count = g.ReduceSum(self.real.to(INT32), [1], keepdims=0)

    def take(self, values: Value, are_boxes: bool = False) -> Value:
        """From [B, N] or [B, N, 4] to `limit` rows, with zeros past the count."""
        padded = self.g.Pad(values, [0, 1], self.g.CastLike(0, values), [1])
        return (
            take_boxes(self.g, padded, self.index) if are_boxes else self.g.GatherElements(padded, self.index, axis=1)
        )


def top_k(g: Graph, rows: Value, k: Any) -> list[Value]:
    """With a spare row meanwhile, since older releases of ONNX Runtime crash on none."""
    return [value.narrow(0, -1, 0) for value in g.node("TopK", g.Pad(rows, [0, 1], None, [0]), k, outputs=2)]


def take_boxes(g: Graph, boxes: Value, index: Value) -> Value:
    """Rows [B, K] of [B, N, n]."""
    return g.GatherElements(boxes, g.Expand(index.unsqueeze(2), g.vector(1, 1, boxes.size(2))), axis=1)
