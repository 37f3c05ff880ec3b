"""Proposals and detections of oriented boxes: centre x, centre y, width, height, and degrees counter-clockwise.

Kernels: csrc/kernels/proposals/ and csrc/kernels/detections/, which decode with oriented.h.
Reference implementations: reference/oriented.py.
"""

import torch
from torch import Tensor

from .detections import Detections
from .presets import TORCHVISION
from .proposals import strides_attribute

MAX_ANGLES = 12  # the longest list of anchor `angles` that the kernels take


def select_oriented_proposals(
    images: Tensor,
    image_sizes: Tensor,
    objectness: list[Tensor],
    deltas: list[Tensor],
    cell_anchors: list[float],
    strides: list[int],
    coder_weights: list[float],
    top_per_level: int = 1000,
    max_proposals: int = 1000,
    score_threshold: float = 0.0,
    iou_threshold: float = 0.8,
    max_log_scale: float = TORCHVISION.max_log_scale,
    min_size: float = 0.001,
    as_detectron2: bool = False,
    angles: list[float] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Selects rotated proposals [B, R, 5], as `select_proposals` selects upright proposals.

    Computed in csrc/kernels/proposals/. The arguments that are not listed mean the same as in `select_proposals`.

    Args:
        coder_weights: one weight for each of an anchor's deltas.
        as_detectron2: False follows Oriented R-CNN. An anchor then has 6 deltas: four give an upright box, and two
            place the proposal's corners on that box's top and right sides. NMS compares the upright boxes around the
            proposals. With True, an anchor has the 5 deltas of `select_oriented_detections`, and NMS compares the
            rotated proposals themselves.
        angles: with `as_detectron2`, the angles of a cell's anchors. The list repeats if there are more anchors.
    """
    if angles is None:
        angles = torch.jit.annotate(list[float], [])
    boxes, scores, count = torch.ops.roihead.oriented_proposals(
        images,
        image_sizes,
        objectness + deltas,
        cell_anchors,
        strides_attribute(strides, len(objectness)),
        top_per_level,
        max_proposals,
        score_threshold,
        iou_threshold,
        coder_weights,
        max_log_scale,
        min_size,
        as_detectron2,
        angles,
    )
    return boxes, scores, count


def select_oriented_detections(
    proposals: Tensor,
    proposal_count: Tensor,
    image_sizes: Tensor,
    scores: Tensor,
    deltas: Tensor,
    score_threshold: Tensor,
    iou_threshold: Tensor,
    coder_weights: list[float],
    max_detections: int = 100,
    across_classes: bool = False,
    background_last: bool = TORCHVISION.background_last,
    max_log_scale: float = TORCHVISION.max_log_scale,
    min_size: float = TORCHVISION.min_size,
    as_detectron2: bool = False,
) -> Detections:
    """Selects rotated detections, as `select_detections` selects upright detections.

    Computed in csrc/kernels/detections/. The arguments that are not listed mean the same as in `select_detections`.

    Args:
        scores: [B, R, classes]. These are final scores, not logits: the op applies no softmax.
        coder_weights: one weight for each of a box's 5 deltas.
        as_detectron2: False follows Oriented R-CNN. The deltas then shift a box along the box's sides, scale it, and
            rotate it clockwise in radians. A detection has its centre in the image, its longer side as the width, and
            its angle in (-90, 90]. With True, the deltas shift a box along the image's sides, and rotate it
            counter-clockwise. The angle is then in [-180, 180), and a box is clipped to the image only if its angle is
            within a degree of 0.
    """
    boxes, out_scores, labels, source, count = torch.ops.roihead.oriented_detections(
        proposals,
        proposal_count,
        image_sizes,
        scores,
        deltas,
        score_threshold,
        iou_threshold,
        max_detections,
        background_last,
        across_classes,
        coder_weights,
        max_log_scale,
        min_size,
        as_detectron2,
    )
    return Detections(boxes, out_scores, labels, source, count)
