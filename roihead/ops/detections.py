"""From a box branch's outputs to detections.

Kernels: csrc/kernels/detections/. Twin: reference/detections.py.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from . import _library  # noqa: F401
from .presets import TORCHVISION


class Detections(NamedTuple):
    """Each image's detections by falling score, with the rows past its count zeroed."""

    boxes: Tensor  # [B, D, 4] float32
    scores: Tensor  # [B, D] float32
    labels: Tensor  # [B, D] int32: the column of the logits
    source: Tensor  # [B, D] int32: the row of the proposal
    count: Tensor  # type: ignore[assignment]  # [B] int32


def select_detections(
    proposals: Tensor,
    proposal_count: Tensor,
    image_sizes: Tensor,
    logits: Tensor,
    deltas: Tensor,
    score_threshold: Tensor,
    iou_threshold: Tensor,
    max_detections: int = 100,
    across_classes: bool = False,
    background_last: bool = TORCHVISION.background_last,
    coder_weights: tuple[float, float, float, float] = TORCHVISION.coder_weights,
    coder_means: tuple[float, float, float, float] = TORCHVISION.coder_means,
    max_log_scale: float = TORCHVISION.max_log_scale,
    clamp_both_signs: bool = TORCHVISION.clamp_both_signs,
    min_size: float = TORCHVISION.min_size,
) -> Detections:
    """Softmax, decoding, clipping, filtering, NMS and top-k in one op. Computed in csrc/kernels/detections/.

    Every pair of a proposal and a class is a candidate, with no cap. Ties go to the lower row, then the lower class.
    The arguments from `background_last` on are those of `Preset`.

    Args:
        proposals: [B, R, 4].
        proposal_count: [B] integers: how many of an image's rows are real.
        image_sizes: [B, 2] integers: the height and width to clip to.
        logits: [B, R, classes], the background included.
        deltas: [B, R, 4 * classes], or [B, R, 4] for one box whatever the class. A last background needs no columns.
        score_threshold: [1]. A detection's score is greater.
        iou_threshold: [1]. A box is suppressed by a better one that it overlaps by more.
        max_detections: D.
        across_classes: whether boxes of different classes suppress each other.
    """
    boxes, scores, labels, source, count = torch.ops.roihead.detections(
        proposals,
        proposal_count,
        image_sizes,
        logits,
        deltas,
        score_threshold,
        iou_threshold,
        max_detections,
        background_last,
        across_classes,
        list(coder_weights),
        list(coder_means),
        max_log_scale,
        clamp_both_signs,
        min_size,
    )
    return Detections(boxes, scores, labels, source, count)
