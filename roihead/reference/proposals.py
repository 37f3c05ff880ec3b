"""Proposals: each level's best anchors are decoded and go through NMS, and the best survivors of all are kept.

`roihead.ops.select_proposals` documents the arguments.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .boxes import IouFunction, box_iou, clip_boxes, decode_boxes, greedy_nms

# Takes N anchors, each anchor's index within its cell, their deltas and the image's index. Returns N boxes, and whether
# each box is valid.
AnchorDecoder = Callable[[Tensor, Tensor, Tensor, int], tuple[Tensor, Tensor]]


def proposals(
    images: Tensor,
    image_sizes: Tensor,
    maps: list[Tensor],
    cell_anchors: list[float],
    strides: list[int],
    top_per_level: int,
    max_proposals: int,
    score_threshold: float,
    iou_threshold: float,
    coder_weights: list[float],
    coder_means: list[float],
    max_log_scale: float,
    clamp_both_signs: bool,
    min_size: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns upright proposals [B, R, 4], their probabilities [B, R] and their counts [B]."""

    def decode(anchors: Tensor, index_in_cell: Tensor, deltas: Tensor, image: int) -> tuple[Tensor, Tensor]:
        boxes = decode_boxes(anchors, deltas, coder_weights, coder_means, max_log_scale, clamp_both_signs)
        return clip_boxes(boxes, image_sizes[image], min_size)

    return select_proposals(
        images,
        maps,
        cell_anchors,
        strides,
        top_per_level,
        max_proposals,
        score_threshold,
        iou_threshold,
        decode,
        iou_function=box_iou,
        deltas_per_anchor=4,
        box_width=4,
    )


def select_proposals(
    images: Tensor,
    maps: list[Tensor],
    cell_anchors: list[float],
    strides: list[int],
    top_per_level: int,
    max_proposals: int,
    score_threshold: float,
    iou_threshold: float,
    decode: AnchorDecoder,
    iou_function: IouFunction,
    deltas_per_anchor: int,
    box_width: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Decodes, filters and suppresses each image's best anchors. Upright and rotated boxes share these steps.

    `maps` holds every level's objectness, and then every level's deltas.
    """
    batch_size = len(images)
    num_levels = len(maps) // 2
    objectness_maps = maps[:num_levels]
    delta_maps = maps[num_levels:]
    anchors_per_cell = [objectness.size(1) for objectness in objectness_maps]
    cell_anchors_by_level = torch.tensor(cell_anchors).view(-1, 4).split(anchors_per_cell)
    out_boxes = torch.zeros(batch_size, max_proposals, box_width)
    out_scores = torch.zeros(batch_size, max_proposals)
    out_count = torch.zeros(batch_size, dtype=torch.int32)

    for image in range(batch_size):
        candidates = []
        for level in range(num_levels):
            stride = strides[level] if strides else 0
            anchors = _grid_anchors(cell_anchors_by_level[level], objectness_maps[level], images, stride)
            logits = objectness_maps[level][image].float().permute(1, 2, 0).flatten()
            deltas = delta_maps[level][image].permute(1, 2, 0).reshape(len(logits), deltas_per_anchor)
            order = logits.argsort(descending=True, stable=True)
            best = order[~logits[order].isnan()][:top_per_level]
            boxes, is_valid = decode(anchors[best], best % anchors_per_cell[level], deltas[best], image)
            candidates.append((boxes, logits[best], torch.full_like(best, level), is_valid))

        all_boxes, all_logits, all_levels, all_valid = zip(*candidates, strict=True)
        boxes = torch.cat(all_boxes)
        logits = torch.cat(all_logits)
        is_valid = torch.cat(all_valid) & (logits.sigmoid() >= score_threshold)
        keep = greedy_nms(boxes, logits, torch.cat(all_levels), is_valid, iou_threshold, max_proposals, iou_function)
        count = len(keep)
        out_boxes[image, :count] = boxes[keep]
        out_scores[image, :count] = logits[keep].sigmoid()
        out_count[image] = count
    return out_boxes, out_scores, out_count


def _grid_anchors(cell_anchors: Tensor, level_map: Tensor, images: Tensor, stride: int) -> Tensor:
    """Returns a level's anchors [H * W * A, 4], by shifting `cell_anchors` [A, 4] to each pixel of the map.

    With a `stride` of 0, the stride is the size of `images` divided by the size of the map.
    """
    _, _, height, width = level_map.shape
    stride_y = stride or images.size(2) // max(height, 1)
    stride_x = stride or images.size(3) // max(width, 1)
    y, x = torch.cartesian_prod(torch.arange(height) * stride_y, torch.arange(width) * stride_x).unbind(1)
    shifts = torch.stack([x, y, x, y], dim=1)
    return (shifts[:, None] + cell_anchors).flatten(0, 1)
