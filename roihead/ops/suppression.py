"""Non-maximum suppression, with torchvision's signatures and results, and in a padded form for export.

A box is suppressed by a better one that it overlaps by more than the threshold, and ties go to the lower index. A box
that is not finite, or whose score is NaN, takes no part. Boxes and scores are compared as float32.

Kernels: csrc/kernels/nms/. Twins: reference/nms.py.
"""

import torch
from torch import Tensor

from . import _library  # noqa: F401

# torch.fx records a call of these, whose branches it could not follow.
torch.fx.wrap("padded_nms")
torch.fx.wrap("unpadded")


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """The int64 indices of the survivors among `boxes` [N, 4], by falling score. Computed in csrc/kernels/nms/."""
    keep, count = padded_nms(boxes, scores, iou_threshold)
    return unpadded(keep, count)


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """`nms` in which only boxes with equal `idxs` [N] suppress each other. Computed in csrc/kernels/nms/."""
    keep, count = padded_nms(boxes, scores, iou_threshold, idxs)
    return unpadded(keep, count)


def padded_nms(
    boxes: Tensor, scores: Tensor, iou_threshold: float, idxs: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`nms` or `batched_nms` with fixed shapes and no sync, as TensorRT needs. Computed in csrc/kernels/nms/.

    Returns:
        The int32 indices [N], which are zero past the count, and the int32 count [1].
    """
    if boxes.dim() == 1 and boxes.size(0) == 0:  # as torch.tensor([]) is
        boxes = boxes.reshape(0, 4).float()
    if idxs is None:
        keep, count = torch.ops.roihead.nms(boxes, scores, iou_threshold)
    else:
        keep, count = torch.ops.roihead.batched_nms(boxes, scores, idxs.long(), iou_threshold)
    return keep, count


def unpadded(keep: Tensor, count: Tensor) -> Tensor:
    if not torch.jit.is_scripting():  # noqa: SIM102, since TorchScript must skip the whole block
        if not torch.compiler.is_compiling() and not torch._C._is_tracing():  # which would freeze the count
            return keep[: int(count)].long()
    return keep.long()[torch.arange(keep.size(0), device=keep.device) < count]
