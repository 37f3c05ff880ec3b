"""Detections: every proposal and class is a candidate for NMS."""

import torch
from torch import Tensor

from .boxes import decode, nms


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
    images, rows, classes = logits.shape
    out_boxes, out_scores = torch.zeros(images, max_detections, 4), torch.zeros(images, max_detections)
    out_labels = torch.zeros(images, max_detections, dtype=torch.int32)
    out_source, count = torch.zeros_like(out_labels), torch.zeros(images, dtype=torch.int32)
    foreground = torch.arange(classes - 1) + (0 if background_last else 1)
    decoder = (coder_weights, coder_means, max_log_scale, clamp_both_signs, min_size)

    for image in range(images):
        source, labels = torch.cartesian_prod(torch.arange(rows), foreground).unbind(1)
        scores = logits[image].float().softmax(1)[source, labels]
        columns = torch.arange(4) + 4 * labels[:, None] * (deltas.size(2) > 4)
        boxes, usable = decode(
            proposals[image, source], deltas[image, source[:, None], columns], image_sizes[image], *decoder
        )
        usable &= (source < proposal_count[image]) & (scores > score_threshold.float())
        groups = torch.zeros_like(labels) if across_classes else labels
        kept = nms(boxes, scores, groups, usable, float(iou_threshold), max_detections)
        count[image] = len(kept)
        for out, values in ((out_boxes, boxes), (out_scores, scores), (out_labels, labels), (out_source, source)):
            out[image, : len(kept)] = values[kept]
    return out_boxes, out_scores, out_labels, out_source, count
