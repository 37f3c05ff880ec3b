"""NMS of one list of boxes, padded."""

import torch
from torch import Tensor

from . import boxes as box_steps
from .rotated import box_iou_rotated


def _padded(kept: Tensor, size: int) -> tuple[Tensor, Tensor]:
    return torch.nn.functional.pad(kept, (0, size - len(kept))).int(), torch.tensor([len(kept)], dtype=torch.int32)


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> tuple[Tensor, Tensor]:
    return batched_nms(boxes, scores, torch.zeros(len(boxes), dtype=torch.int64), iou_threshold)


def batched_nms(boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float) -> tuple[Tensor, Tensor]:
    usable = boxes.isfinite().all(1) & ~scores.isnan()
    return _padded(box_steps.nms(boxes.float(), scores.float(), groups, usable, iou_threshold, len(boxes)), len(boxes))


def nms_rotated(
    boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float, degrees: bool, clockwise: bool
) -> tuple[Tensor, Tensor]:
    usable = boxes.isfinite().all(1) & ~scores.isnan()
    kept = box_steps.nms(
        boxes,
        scores.float(),
        groups,
        usable,
        iou_threshold,
        len(boxes),
        lambda a, b: box_iou_rotated(a, b, degrees, clockwise),
    )
    return _padded(kept, len(boxes))
