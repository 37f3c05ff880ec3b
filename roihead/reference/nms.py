"""NMS of one list of N boxes. Each op returns the survivors' indices [N], padded with zeros, and their count [1].

`nms`, `batched_nms` and `nms_rotated` in `roihead.ops` document the arguments.
"""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from .boxes import IouFunction, box_iou, greedy_nms
from .rotated import box_iou_rotated


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> tuple[Tensor, Tensor]:
    """Suppresses each box that a better one overlaps by more than the threshold."""
    one_group = torch.zeros(len(boxes), dtype=torch.int64)
    return batched_nms(boxes, scores, one_group, iou_threshold)


def batched_nms(boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float) -> tuple[Tensor, Tensor]:
    """Runs NMS within each group."""

    def float32_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
        return box_iou(boxes1.float(), boxes2.float())

    return _padded_nms(boxes, scores, groups, iou_threshold, float32_iou)


def nms_rotated(
    boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float, degrees: bool, clockwise: bool
) -> tuple[Tensor, Tensor]:
    """Runs NMS of rotated boxes [N, 5] within each group."""
    rotated_iou = functools.partial(box_iou_rotated, degrees=degrees, clockwise=clockwise)
    return _padded_nms(boxes, scores, groups, iou_threshold, rotated_iou)


def _padded_nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float, iou_function: IouFunction
) -> tuple[Tensor, Tensor]:
    is_valid = boxes.isfinite().all(1) & ~scores.isnan()
    keep = greedy_nms(boxes, scores.float(), groups, is_valid, iou_threshold, len(boxes), iou_function)
    # Append zeros, so that there is one entry for each box.
    padded = functional.pad(keep, (0, len(boxes) - len(keep)))
    return padded.int(), torch.tensor([len(keep)], dtype=torch.int32)
