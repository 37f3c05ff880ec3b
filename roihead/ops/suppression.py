"""Non-maximum suppression, with torchvision's signatures and results, and in a padded form for export.

A box is suppressed if its IoU with a higher-scoring survivor is greater than the threshold. At equal scores the box
with the lower index wins. A box that is not finite, or whose score is NaN, takes no part. Boxes and scores are compared
as float32.

Kernels: csrc/kernels/nms/.
Reference implementations: reference/nms.py.
"""

import torch
from torch import Tensor

from . import _library  # noqa: F401

# torch.fx cannot trace through the branches of these functions, so it records each call as one node.
torch.fx.wrap("padded_nms")
torch.fx.wrap("drop_padding")


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Returns the int64 indices of the survivors among `boxes` [N, 4], best first. Computed in csrc/kernels/nms/."""
    keep, count = padded_nms(boxes, scores, iou_threshold)
    return drop_padding(keep, count)


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """Does `nms` in which only boxes with equal `idxs` [N] suppress each other. Computed in csrc/kernels/nms/."""
    keep, count = padded_nms(boxes, scores, iou_threshold, idxs)
    return drop_padding(keep, count)


def padded_nms(
    boxes: Tensor, scores: Tensor, iou_threshold: float, idxs: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Does `nms` or `batched_nms` with fixed shapes and no sync, as TensorRT needs. Computed in csrc/kernels/nms/.

    Returns:
        The int32 indices [N], which are zero past the count, and the int32 count [1].
    """
    if boxes.dim() == 1 and boxes.size(0) == 0:  # torch.tensor([]), which torchvision accepts
        boxes = boxes.reshape(0, 4).float()
    if idxs is None:
        keep, count = torch.ops.roihead.nms(boxes, scores, iou_threshold)
    else:
        keep, count = torch.ops.roihead.batched_nms(boxes, scores, idxs.long(), iou_threshold)
    return keep, count


def drop_padding(keep: Tensor, count: Tensor) -> Tensor:
    """Returns the first `count` [1] of the indices `keep`, as int64.

    Eager code takes a slice. A script, a trace or a compiler uses a mask, so that the count stays a tensor.
    """
    if not torch.jit.is_scripting():  # noqa: SIM102, since TorchScript must skip the whole block
        if not torch.compiler.is_compiling() and not torch._C._is_tracing():  # a trace would freeze int(count)
            return keep[: int(count)].long()
    return keep.long()[torch.arange(keep.size(0), device=keep.device) < count]
