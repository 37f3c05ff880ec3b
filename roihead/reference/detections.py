"""Detections: every proposal and class is a candidate for NMS."""

from collections.abc import Callable

import torch
from torch import Tensor

from .boxes import box_iou, decode, nms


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
    def decoder(references: Tensor, own: Tensor, image: int) -> tuple[Tensor, Tensor]:
        return decode(
            references, own, image_sizes[image], coder_weights, coder_means, max_log_scale, clamp_both_signs, min_size
        )

    limits = score_threshold, iou_threshold, max_detections, background_last, across_classes
    return select(proposals, proposal_count, logits.float().softmax(2), deltas, *limits, decoder, box_iou)


def select(
    proposals: Tensor,
    proposal_count: Tensor,
    class_scores: Tensor,
    deltas: Tensor,
    score_threshold: Tensor,
    iou_threshold: Tensor,
    max_detections: int,
    background_last: bool,
    across_classes: bool,
    decoder: Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]],
    iou: Callable[[Tensor, Tensor], Tensor],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    (images, rows, classes), width = class_scores.shape, proposals.size(2)
    out_boxes, out_scores = torch.zeros(images, max_detections, width), torch.zeros(images, max_detections)
    out_labels = torch.zeros(images, max_detections, dtype=torch.int32)
    out_source, count = torch.zeros_like(out_labels), torch.zeros(images, dtype=torch.int32)
    foreground = torch.arange(classes - 1) + (0 if background_last else 1)

    for image in range(images):
        source, labels = torch.cartesian_prod(torch.arange(rows), foreground).unbind(1)
        scores = class_scores[image, source, labels]
        columns = torch.arange(width) + width * labels[:, None] * (deltas.size(2) > width)
        boxes, usable = decoder(proposals[image, source], deltas[image, source[:, None], columns], image)
        usable &= (source < proposal_count[image]) & (scores > score_threshold.float())
        groups = torch.zeros_like(labels) if across_classes else labels
        kept = nms(boxes, scores, groups, usable, float(iou_threshold), max_detections, iou)
        count[image] = len(kept)
        for out, values in ((out_boxes, boxes), (out_scores, scores), (out_labels, labels), (out_source, source)):
            out[image, : len(kept)] = values[kept]
    return out_boxes, out_scores, out_labels, out_source, count
