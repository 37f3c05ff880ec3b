"""NMS in standard ONNX. NonMaxSuppression knows neither groups nor angles, so this is a loop over the boxes."""

from collections.abc import Callable

import numpy as np

from .boxes import box_sizes, intersection_sizes
from .graph import BOOL, INT32, INT64, Graph, Value
from .rotated_iou import box_iou_rotated

# Takes a graph, one box [1, n] and all the boxes [N, n], and returns their IoU [1, N].
IouFunction = Callable[[Graph, Value, Value], Value]


def nms(g: Graph, boxes: Value, scores: Value, *, iou_threshold: float) -> list[Value]:
    return _greedy_nms(g, boxes, scores, groups=None, iou_threshold=iou_threshold, box_iou=_box_iou)


def batched_nms(g: Graph, boxes: Value, scores: Value, groups: Value, *, iou_threshold: float) -> list[Value]:
    return _greedy_nms(g, boxes, scores, groups.to(INT64), iou_threshold, _box_iou)


def nms_rotated(
    g: Graph, boxes: Value, scores: Value, groups: Value, *, iou_threshold: Value | float, degrees: int, clockwise: int
) -> list[Value]:
    def rotated_iou(step: Graph, box: Value, all_boxes: Value) -> Value:
        # Like every fallback, `box_iou_rotated` returns the list of its op's outputs.
        [iou] = box_iou_rotated(step, box, all_boxes, degrees=degrees, clockwise=clockwise)
        return iou

    return _greedy_nms(g, boxes, scores, groups.to(INT64), iou_threshold, rotated_iou)


def _greedy_nms(
    g: Graph, boxes: Value, scores: Value, groups: Value | None, iou_threshold: Value | float, box_iou: IouFunction
) -> list[Value]:
    """Returns the survivors' indices [N], by falling score and padded with zeros, and their count."""
    num_boxes = boxes.size(0)
    _, order = g.node("TopK", g.Where(g.IsNaN(scores), -np.inf, scores), num_boxes, outputs=2)
    valid = (boxes.is_finite().all(1) & ~g.IsNaN(scores)).take(order)
    boxes = boxes.take(order)
    groups = g.full([num_boxes], 0) if groups is None else groups.take(order)
    ranks = g.arange(num_boxes)

    def suppress(step: Graph, rank: Value, alive: Value) -> list[Value]:
        """Lets the box at `rank`, if it is still alive, suppress the lower-scoring boxes that it overlaps."""
        # Identity makes `boxes` a value of the loop's body, so that the nodes computed from it are added to the body
        # and not to the outer graph. See "Note: values in loops" in graph.py.
        step_boxes = step.Identity(boxes)
        iou = box_iou(step, step.Gather(boxes, rank).unsqueeze(0), step_boxes)
        overlaps = (iou > iou_threshold).reshape(num_boxes)
        same_group = step.Equal(groups, step.Gather(groups, rank))
        suppressed = overlaps & same_group & (rank < ranks) & alive.take(rank)
        return [alive & ~suppressed]

    [survives] = g.loop(num_boxes, suppress, [BOOL], state=valid)
    keep = order.take(g.nonzero(survives))
    count = keep.size(0)
    return [g.Concat(keep, g.full([num_boxes - count], 0), axis=0).to(INT32), count.to(INT32)]


def _box_iou(g: Graph, box: Value, boxes: Value) -> Value:
    """Returns the IoU [1, N] of one box [1, 4] with all the boxes [N, 4]."""

    def area(sizes: Value) -> Value:
        width, height = sizes.first_columns(2)
        return width * height

    intersection = area(intersection_sizes(g, box, boxes))
    iou = intersection / (area(box_sizes(box)) + area(box_sizes(boxes)) - intersection)  # [N, 1]
    return g.Transpose(iou)
