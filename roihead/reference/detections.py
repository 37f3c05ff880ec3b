"""Detections: every pair of a proposal and a class is a candidate for NMS.

`roihead.ops.select_detections` documents the arguments.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .boxes import IouFunction, box_iou, clip_boxes, decode_boxes, greedy_nms

# Takes N proposals, their deltas and the image's index. Returns N boxes, and whether each box is valid.
ProposalDecoder = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]


def detections(
    proposals: Tensor,
    proposal_count: Tensor,
    image_sizes: Tensor,
    logits: Tensor,
    deltas: Tensor,
    score_threshold: Tensor,
    iou_threshold: Tensor,
    max_detections: int,
    background_last: bool,
    across_classes: bool,
    coder_weights: list[float],
    coder_means: list[float],
    max_log_scale: float,
    clamp_both_signs: bool,
    min_size: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns the fields of `roihead.ops.Detections` for upright boxes, whose scores are the softmax of `logits`."""

    def decode(references: Tensor, box_deltas: Tensor, image: int) -> tuple[Tensor, Tensor]:
        boxes = decode_boxes(references, box_deltas, coder_weights, coder_means, max_log_scale, clamp_both_signs)
        return clip_boxes(boxes, image_sizes[image], min_size)

    class_scores = logits.float().softmax(2)
    return select_detections(
        proposals,
        proposal_count,
        class_scores,
        deltas,
        score_threshold,
        iou_threshold,
        max_detections,
        background_last,
        across_classes,
        decode,
        box_iou,
    )


def select_detections(
    proposals: Tensor,
    proposal_count: Tensor,
    class_scores: Tensor,
    deltas: Tensor,
    score_threshold: Tensor,
    iou_threshold: Tensor,
    max_detections: int,
    background_last: bool,
    across_classes: bool,
    decode: ProposalDecoder,
    iou_function: IouFunction,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Decodes, filters and suppresses each image's candidates. Upright and rotated boxes share these steps."""
    batch_size, num_proposals, num_classes = class_scores.shape
    box_width = proposals.size(2)
    out_boxes = torch.zeros(batch_size, max_detections, box_width)
    out_scores = torch.zeros(batch_size, max_detections)
    out_labels = torch.zeros(batch_size, max_detections, dtype=torch.int32)
    out_source = torch.zeros(batch_size, max_detections, dtype=torch.int32)
    out_count = torch.zeros(batch_size, dtype=torch.int32)

    # Each candidate's proposal, class, and columns of `deltas`.
    foreground_classes = torch.arange(num_classes - 1) if background_last else torch.arange(1, num_classes)
    source, labels = torch.cartesian_prod(torch.arange(num_proposals), foreground_classes).unbind(1)
    delta_columns = torch.arange(box_width)
    has_deltas_per_class = deltas.size(2) > box_width
    if has_deltas_per_class:
        delta_columns = delta_columns + box_width * labels[:, None]
    groups = torch.zeros_like(labels) if across_classes else labels

    for image in range(batch_size):
        scores = class_scores[image, source, labels]
        boxes, is_valid = decode(proposals[image, source], deltas[image, source[:, None], delta_columns], image)
        is_valid &= source < proposal_count[image]
        is_valid &= scores > score_threshold.float()
        keep = greedy_nms(boxes, scores, groups, is_valid, float(iou_threshold), max_detections, iou_function)
        count = len(keep)
        out_boxes[image, :count] = boxes[keep]
        out_scores[image, :count] = scores[keep]
        out_labels[image, :count] = labels[keep]
        out_source[image, :count] = source[keep]
        out_count[image] = count
    return out_boxes, out_scores, out_labels, out_source, out_count
