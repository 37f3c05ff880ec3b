"""Ops on rotated boxes, each (centre x, centre y, width, height, angle).

Libraries disagree on the angle, so every call states it: `degrees` is False for radians, and `clockwise` says which way
a positive angle turns a box on the image. detectron2's and torchvision's are degrees, counter-clockwise.

Kernels: csrc/kernels/sampling/, csrc/kernels/rotated_iou/ and csrc/kernels/nms/.
Reference implementations: reference/sampling.py, reference/rotated.py and reference/nms.py.
"""

import torch
from torch import Tensor

from .single_map import BroadcastingList2, pair, split_boxes
from .suppression import drop_padding


def roi_align_rotated(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    output_size: BroadcastingList2[int],
    degrees: bool,
    clockwise: bool,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = True,
    channels_last: bool = False,
) -> Tensor:
    """Does `roi_align` on a grid that rotates with each box. Computed in csrc/kernels/sampling/.

    `boxes` is [K, 6] with the image's index first, or a list of each image's [R, 5]. Gradients reach `input`.
    """
    rois, image_index = split_boxes(boxes, columns=5)
    size = pair(output_size)
    pooled: Tensor = torch.ops.roihead.roi_align_rotated(
        rois,
        image_index,
        input,
        size[0],
        size[1],
        spatial_scale,
        max(sampling_ratio, 0),
        aligned,
        degrees,
        clockwise,
        channels_last,
    )
    return pooled


def box_iou_rotated(boxes1: Tensor, boxes2: Tensor, degrees: bool, clockwise: bool) -> Tensor:
    """Returns the float32 IoU [N, M], within 0..1, of each pair of boxes [N, 5] and [M, 5].

    Computed in csrc/kernels/rotated_iou/. It has no gradient, and a backward pass through it is an error.
    """
    iou: Tensor = torch.ops.roihead.box_iou_rotated(boxes1, boxes2, degrees, clockwise)
    return iou


def nms_rotated(
    boxes: Tensor, scores: Tensor, iou_threshold: float, degrees: bool, clockwise: bool, idxs: Tensor | None = None
) -> Tensor:
    """Does `nms`, or with `idxs` `batched_nms`, of rotated boxes [N, 5]. Computed in csrc/kernels/nms/."""
    keep, count = padded_nms_rotated(boxes, scores, iou_threshold, degrees, clockwise, idxs)
    return drop_padding(keep, count)


def padded_nms_rotated(
    boxes: Tensor, scores: Tensor, iou_threshold: float, degrees: bool, clockwise: bool, idxs: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Does `nms_rotated` with the fixed shapes of `padded_nms`. Computed in csrc/kernels/nms/."""
    groups = torch.zeros_like(scores, dtype=torch.int32) if idxs is None else idxs.long()
    keep, count = torch.ops.roihead.nms_rotated(boxes, scores, groups, iou_threshold, degrees, clockwise)
    return keep, count
