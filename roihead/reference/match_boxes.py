"""Matching, through each image's whole matrix of overlaps."""

import torch
from torch import Tensor

from .boxes import box_iou


def match_boxes(
    boxes: Tensor, gt_boxes: Tensor, gt_count: Tensor, foreground_iou: float, background_iou: float, keep_best: bool
) -> Tensor:
    result = torch.full(boxes.shape[:2], -2, dtype=torch.int32)
    for image in range(len(boxes)):
        finite = boxes[image].isfinite().all(1)
        iou = box_iou(gt_boxes[image, : max(int(gt_count[image]), 0)].float(), boxes[image, finite].float())
        iou = iou.nan_to_num(-1)
        # The padding stands for no object and no box.
        best, match = torch.nn.functional.pad(iou, (0, 0, 0, 1), value=-1).max(0)
        highest = torch.nn.functional.pad(iou, (0, 1)).amax(1, keepdim=True)
        foreground = (best >= foreground_iou) | (keep_best & (iou == highest).any(0))
        result[image, finite] = torch.where(foreground, match, torch.where(best < background_iou, -1, -2)).int()
    return result
