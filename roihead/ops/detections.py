"""From a box branch's outputs to detections.

Kernels: csrc/kernels/detections/ and csrc/kernels/multiclass_nms/.
Reference implementations: reference/detections.py and reference/multiclass_nms.py.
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
    labels: Tensor  # [B, D] int32: the class, as an index into the last axis of the logits
    source: Tensor  # [B, D] int32: the index of the proposal that the detection came from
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
    """Does softmax, decoding, clipping, filtering, NMS and top-k in one op. Computed in csrc/kernels/detections/.

    Every pair of a proposal and a class is a candidate, with no cap. Ties go to the lower row, then the lower class.
    `Preset` documents `background_last`, `coder_weights`, `coder_means`, `max_log_scale`, `clamp_both_signs` and
    `min_size`.

    Args:
        proposals: [B, R, 4].
        proposal_count: [B] integers: how many of an image's rows are real.
        image_sizes: [B, 2] integers: the height and width to clip to.
        logits: [B, R, classes], the background included.
        deltas: [B, R, 4 * classes], or [B, R, 4] for one box whatever the class. If the background is the last
            class, its four columns may be left out.
        score_threshold: [1]. Only a candidate with a greater score can become a detection.
        iou_threshold: [1]. A box is suppressed if its IoU with a higher-scoring detection is greater than this.
        max_detections: D, the number of rows that the result has for each image.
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


def multiclass_nms(
    boxes: Tensor,
    scores: Tensor,
    count: Tensor,
    image_sizes: Tensor,
    score_thresholds: Tensor,
    iou_threshold: Tensor,
    max_detections: int = 100,
    background: int = -1,
    across_classes: bool = False,
    method: str = "hard",
    sigma: float = 0.5,
    min_score: float = 1.0,
    min_size: float = 0.0,
) -> Detections:
    """Does clipping, hard or soft NMS and top-k of any boxes and scores. Computed in csrc/kernels/multiclass_nms/.

    The arguments that are not listed mean the same as in `select_detections`.

    Args:
        boxes: [B, R, classes, 4], or [B, R, 1, 4] for one box whatever the class. If the background is the last
            class, its box may be left out.
        scores: [B, R, classes].
        count: [B] integers: how many of an image's rows are real.
        score_thresholds: [classes], or [1] for all classes. Only a box with a greater score is a candidate.
        background: a column of `scores` that takes no part, or -1 if all columns take part.
        method: what a detection does to the remaining candidates. "hard" drops those that it overlaps by more than
            `iou_threshold`, and "linear" multiplies their scores by 1 - IoU. "gaussian" multiplies every score by
            exp(-IoU ** 2 / `sigma`).
        min_score: a candidate is dropped once its score has sunk to the lower of this and its class's threshold.
    """
    if method == "hard":
        method_code = 0
    elif method == "linear":
        method_code = 1
    elif method == "gaussian":
        method_code = 2
    else:
        raise ValueError(f"method must be 'hard', 'linear' or 'gaussian', not '{method}'")
    out_boxes, out_scores, labels, source, out_count = torch.ops.roihead.multiclass_nms(
        boxes,
        scores,
        count,
        image_sizes,
        score_thresholds,
        iou_threshold,
        max_detections,
        background,
        across_classes,
        method_code,
        sigma,
        min_score,
        min_size,
    )
    return Detections(out_boxes, out_scores, labels, source, out_count)
