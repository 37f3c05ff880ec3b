"""NMS and rotated overlap in standard ONNX. NonMaxSuppression knows neither groups nor angles, so NMS is a loop."""

import math
from collections.abc import Callable

import numpy as np
import onnx

from .graph import FLOAT, INT32, INT64, Graph, Value


def _greedy(
    g: Graph,
    boxes: Value,
    scores: Value,
    groups: Value | None,
    threshold: Value | float,
    iou: Callable[[Value, Value], Value],
) -> list[Value]:
    """iou(one [1, _], all [N, _]) gives [1, N], in the graph of its first argument."""
    size = boxes.size(0)
    _, order = g.node("TopK", g.Where(g.IsNaN(scores), -np.inf, scores), size, outputs=2)
    alive = (boxes.is_finite().all() & g.Not(g.IsNaN(scores))).take(order)
    boxes, groups, rank = boxes.take(order), g.full([size], 0) if groups is None else groups.take(order), g.arange(size)

    def body(step: Graph, turn: Value, still: Value) -> list[Value]:
        clashes = (iou(step.Gather(boxes, turn).unsqueeze(0), boxes) > threshold).reshape(size)
        clashes = clashes & step.Equal(groups, step.Gather(groups, turn)) & (turn < rank) & still.take(turn)
        return [still & step.Not(clashes)]

    kept = order.take(g.where_true(g.loop(size, body, [onnx.TensorProto.BOOL], carried=alive)[0]))
    return [g.Concat(kept, g.full([size - kept.size(0)], 0), axis=0).to(INT32), kept.size(0).to(INT32)]


def _upright_iou(one: Value, boxes: Value) -> Value:
    g = one.graph
    boxes = g.Identity(boxes)
    shared = g.Relu(g.Min(one.narrow(2, 4), boxes.narrow(2, 4)) - g.Max(one.narrow(0, 2), boxes.narrow(0, 2)))
    shared, own, theirs = (
        sides.narrow(0, 1) * sides.narrow(1, 2)
        for sides in (shared, *(box.narrow(2, 4) - box.narrow(0, 2) for box in (one, boxes)))
    )
    return g.Transpose(shared / (own + theirs - shared))


def nms(g: Graph, boxes: Value, scores: Value, *, iou_threshold: float) -> list[Value]:
    return _greedy(g, boxes, scores, None, iou_threshold, _upright_iou)


def batched_nms(g: Graph, boxes: Value, scores: Value, groups: Value, *, iou_threshold: float) -> list[Value]:
    return _greedy(g, boxes, scores, groups.to(INT64), iou_threshold, _upright_iou)


def nms_rotated(
    g: Graph, boxes: Value, scores: Value, groups: Value, *, iou_threshold: Value | float, degrees: int, clockwise: int
) -> list[Value]:
    def iou(one: Value, others: Value) -> Value:
        return box_iou_rotated(one.graph, one, one.graph.Identity(others), degrees=degrees, clockwise=clockwise)[0]

    return _greedy(g, boxes, scores, groups.to(INT64), iou_threshold, iou)


def box_iou_rotated(g: Graph, boxes1: Value, boxes2: Value, *, degrees: int, clockwise: int) -> list[Value]:
    """The integral of csrc/kernels/rotated_iou, in double, with the four edges along a last axis."""

    def double(value: object) -> Value:
        return g.Constant(value=onnx.numpy_helper.from_array(np.asarray(value, np.float64)))

    def turned(x: Value, y: Value, angle: Value) -> tuple[Value, Value]:
        cos, sin = g.Sin(angle + double(math.pi / 2)), g.Sin(angle)  # older ONNX Runtimes have no Cos in double
        return x * cos - y * sin, x * sin + y * cos

    def within(value: Value, bound: Value) -> Value:
        return g.Min(g.Max(value, g.Neg(bound)), bound)

    units = double([1, 1, 0.5, 0.5, (math.pi / 180 if degrees else 1) * (1 if clockwise else -1)])
    pair: tuple[Value, ...] = boxes1.unsqueeze(1), boxes2.unsqueeze(0)
    usable = [box.is_finite().all(2) & (box.narrow(2, 4) > 0.0).all(2) for box in pair]
    if degrees:
        pair = tuple(g.Concat(box.narrow(0, 4), g.Mod(box.narrow(4, 5), 360.0, fmod=1), axis=2) for box in pair)
    (x, y, w, h, angle), (x2, y2, w2, h2, angle2) = (
        [(box.to(onnx.TensorProto.DOUBLE) * units).narrow(i, i + 1) for i in range(5)] for box in pair
    )
    centre_x, centre_y = turned(x2 - x, y2 - y, g.Neg(angle))
    dx, dy = turned(w2 * double([1, 1, -1, -1]), h2 * double([1, -1, -1, 1]), angle2 - angle)
    x0, y0 = centre_x + dx, centre_y + dy
    x1, y1 = (corner.take([1, 2, 3, 0], axis=2) for corner in (x0, y0))

    zero, tiny = double(0), double(1e-200)
    start, end = within(x0, w), within(x1, w)
    slope = g.Where(g.Abs(end - start) > zero, (y1 - y0) / (x1 - x0), zero)
    a, b = y0 + slope * (start - x0), y1 + slope * (end - x1)
    low, high = g.Min(a, b), g.Max(a, b)
    bottom, top = within(low, h), within(high, h)
    outside = g.Max(high - h, zero) - g.Max(g.Neg(h) - low, zero)
    mean = g.Where(
        top > bottom, ((top - bottom) * (top + bottom) * double(0.5) + h * outside) / (high - low + tiny), top
    )
    area, area2 = w * h * double(4), w2 * h2 * double(4)
    shared = g.Min(g.Abs(g.MatMul((end - start) * mean, double(np.ones((4, 1))))), area, area2)
    return [g.Where(usable[0] & usable[1], g.Squeeze(shared / (area + area2 - shared), [2]).to(FLOAT), 0.0)]
