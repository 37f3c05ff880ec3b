"""Proposals: each level's best anchors are decoded and go through NMS, and the best survivors of all are kept."""

from collections.abc import Callable

import torch
from torch import Tensor

from .boxes import box_iou, decode, nms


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
    def decoder(anchors: Tensor, _: Tensor, deltas: Tensor, image: int) -> tuple[Tensor, Tensor]:
        return decode(
            anchors, deltas, image_sizes[image], coder_weights, coder_means, max_log_scale, clamp_both_signs, min_size
        )

    limits = top_per_level, max_proposals, score_threshold, iou_threshold
    return select(images, maps, cell_anchors, strides, *limits, decoder, box_iou, (4, 4))


def select(
    images: Tensor,
    maps: list[Tensor],
    cell_anchors: list[float],
    strides: list[int],
    top_per_level: int,
    max_proposals: int,
    score_threshold: float,
    iou_threshold: float,
    decoder: Callable[[Tensor, Tensor, Tensor, int], tuple[Tensor, Tensor]],
    iou: Callable[[Tensor, Tensor], Tensor],
    widths: tuple[int, int],
) -> tuple[Tensor, Tensor, Tensor]:
    """`decoder` gets anchors, their places in their cells, deltas and the image. `widths` are of deltas and boxes."""
    objectness, deltas = maps[: len(maps) // 2], maps[len(maps) // 2 :]
    cells = torch.tensor(cell_anchors).view(-1, 4).split([level.size(1) for level in objectness])
    out_boxes, out_scores = torch.zeros(len(images), max_proposals, widths[1]), torch.zeros(len(images), max_proposals)
    count = torch.zeros(len(images), dtype=torch.int32)

    for image in range(len(images)):
        found = []
        for level, cell in enumerate(cells):
            _, _, height, width = objectness[level].shape
            stride_y = strides[level] if strides and strides[level] else images.size(2) // max(height, 1)
            stride_x = strides[level] if strides and strides[level] else images.size(3) // max(width, 1)
            y, x = torch.cartesian_prod(torch.arange(height) * stride_y, torch.arange(width) * stride_x).unbind(1)
            anchors = (torch.stack([x, y, x, y], dim=1)[:, None] + cell).flatten(0, 1)
            logits = objectness[level][image].float().permute(1, 2, 0).flatten()
            order = logits.argsort(descending=True, stable=True)
            top = order[~logits[order].isnan()][:top_per_level]
            offsets = deltas[level][image].permute(1, 2, 0).reshape(len(logits), widths[0])
            boxes, usable = decoder(anchors[top], top % len(cell), offsets[top], image)
            found.append((boxes, logits[top], torch.full_like(top, level), usable))
        boxes, logits, levels, usable = (torch.cat(parts) for parts in zip(*found, strict=True))
        kept = nms(
            boxes, logits, levels, usable & (logits.sigmoid() >= score_threshold), iou_threshold, max_proposals, iou
        )
        count[image] = len(kept)
        out_boxes[image, : len(kept)] = boxes[kept]
        out_scores[image, : len(kept)] = logits[kept].sigmoid()
    return out_boxes, out_scores, count
