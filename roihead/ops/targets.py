"""A training step's targets for a whole batch: matching, sampling and encoding boxes.

Kernels: csrc/kernels/match_boxes/, csrc/kernels/sample_boxes/ and csrc/kernels/encode_boxes/.
Reference implementations: reference/targets.py.
"""

import torch
from torch import Tensor

from . import _library  # noqa: F401
from .presets import TORCHVISION


def match_boxes(
    boxes: Tensor,
    gt_boxes: Tensor,
    gt_count: Tensor,
    foreground_iou: float,
    background_iou: float,
    keep_best: bool = False,
) -> Tensor:
    """Matches each box of a batch to a ground-truth object. Computed in csrc/kernels/match_boxes/.

    It does the work of torchvision's `box_iou` and `Matcher`, without storing the matrix of IoUs.

    Args:
        boxes: [B, N, 4], or oriented ones [B, N, 5].
        gt_boxes: [B, G, 4] or [B, G, 5], padded.
        gt_count: [B] integers: how many of an image's G objects are real.
        foreground_iou: a box whose highest IoU is at least this is matched to the object with that IoU. Ties go to
            the first object.
        background_iou: a box whose highest IoU is below this is background.
        keep_best: whether the boxes that overlap an object best are foreground, however low their IoU is. This is
            torchvision's `allow_low_quality_matches`.

    Returns:
        [B, N] int32: the object's index, -1 for background, or -2 for a box between the thresholds or not finite.
    """
    if boxes.size(-1) == 5:
        match: Tensor = torch.ops.roihead.match_oriented(
            boxes, gt_boxes, gt_count, foreground_iou, background_iou, keep_best
        )
    else:
        match = torch.ops.roihead.match_boxes(boxes, gt_boxes, gt_count, foreground_iou, background_iou, keep_best)
    return match


def match_regions(boxes: Tensor, regions: Tensor, region_count: Tensor, share: float = 0.5) -> Tensor:
    """Finds the boxes that lie in a region, such as a crowd. Computed in csrc/kernels/match_boxes/.

    The arguments and the result have the same forms as in `match_boxes`, with regions in place of objects. A box is
    matched to the region that covers most of the box, if the covered part is more than `share` of the box's area.
    """
    match: Tensor = torch.ops.roihead.match_regions(boxes, regions, region_count, share)
    return match


def sample_boxes(
    match: Tensor, priority: Tensor, samples: int = 512, most_foreground: int = 128
) -> tuple[Tensor, Tensor]:
    """Fills each image's slots with foreground, then background, then padding. Computed in csrc/kernels/sample_boxes/.

    Args:
        match: [B, N], from `match_boxes`.
        priority: [B, N]. Boxes are taken by falling priority, and then by rising index. Pass random numbers to sample
            at random.
        samples: how many boxes to sample from each image. The result has S = min(samples, N) slots for each image.
        most_foreground: the maximum number of foreground slots.

    Returns:
        The index of each slot's box, and that box's match: two [B, S] int32. Padding has the index 0 and the match -2.
    """
    indices, matches = torch.ops.roihead.sample_boxes(match, priority, samples, most_foreground)
    return indices, matches


def encode_boxes(
    references: Tensor,
    boxes: Tensor,
    coder_weights: tuple[float, float, float, float] = TORCHVISION.coder_weights,
    coder_means: tuple[float, float, float, float] = TORCHVISION.coder_means,
) -> Tensor:
    """Returns the deltas that lead from `references` to `boxes`, all [K, 4]. Computed in csrc/kernels/encode_boxes/.

    A row gets zeros where its deltas would not be finite, as for a box of no size. There is no gradient.

    `references` are anchors or proposals. `Preset` documents `coder_weights` and `coder_means`.
    """
    deltas: Tensor = torch.ops.roihead.encode_boxes(references, boxes, list(coder_weights), list(coder_means))
    return deltas
