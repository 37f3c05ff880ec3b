"""Matching boxes to objects, for training.

Kernels: csrc/kernels/match_boxes/. Twin: reference/match_boxes.py.
"""

import torch
from torch import Tensor

from . import _library  # noqa: F401


def match_boxes(
    boxes: Tensor,
    gt_boxes: Tensor,
    gt_count: Tensor,
    foreground_iou: float,
    background_iou: float,
    keep_best: bool = False,
) -> Tensor:
    """Matches a whole batch, with no matrix of overlaps. Computed in csrc/kernels/match_boxes/.

    Args:
        boxes: [B, N, 4].
        gt_boxes: [B, G, 4], padded.
        gt_count: [B] integers.
        foreground_iou: a box with at least this overlap gets the first object that it overlaps most.
        background_iou: a box with less is background.
        keep_best: whether a box that ties an object's highest overlap is foreground, however low that is.

    Returns:
        [B, N] int32: the object, or -1 for the background, or -2 for a box that is in between or not finite.
    """
    match: Tensor = torch.ops.roihead.match_boxes(boxes, gt_boxes, gt_count, foreground_iou, background_iou, keep_best)
    return match
