"""The steps that detections and proposals share."""

import math
from collections.abc import Callable

import torch
from torch import Tensor


def box_iou(a: Tensor, b: Tensor) -> Tensor:
    """[N, M] for boxes [N, 4] and [M, 4]."""
    a = a[:, None]
    intersection = (torch.minimum(a[..., 2:], b[:, 2:]) - torch.maximum(a[..., :2], b[:, :2])).clamp(min=0).prod(-1)
    return intersection / ((a[..., 2:] - a[..., :2]).prod(-1) + (b[:, 2:] - b[:, :2]).prod(-1) - intersection)


def decode(
    references: Tensor,
    deltas: Tensor,
    image_size: Tensor,
    coder_weights: list[float],
    coder_means: list[float],
    max_log_scale: float,
    clamp_both_signs: bool,
    min_size: float,
) -> tuple[Tensor, Tensor]:
    """The [N, 4] boxes, clipped to the image, and [N] which of them are finite and large enough."""
    references = references.float()
    offsets = deltas.float() / references.new_tensor(coder_weights) + references.new_tensor(coder_means)
    size = references[:, 2:] - references[:, :2]
    centre = offsets[:, :2] * size + (references[:, :2] + 0.5 * size)
    half = 0.5 * offsets[:, 2:].clamp(-max_log_scale if clamp_both_signs else -math.inf, max_log_scale).exp() * size
    return clip(torch.cat([centre - half, centre + half], dim=1), image_size, min_size)


def clip(boxes: Tensor, image_size: Tensor, min_size: float) -> tuple[Tensor, Tensor]:
    clipped = torch.minimum(boxes.clamp(min=0), image_size.flip(0).repeat(2))
    return clipped, boxes.isfinite().all(1) & (clipped[:, 2:] - clipped[:, :2] >= min_size).all(1)


def nms(
    boxes: Tensor,
    scores: Tensor,
    groups: Tensor,
    usable: Tensor,
    threshold: float,
    limit: int,
    iou: Callable[[Tensor, Tensor], Tensor] = box_iou,
) -> Tensor:
    """The indices of up to `limit` survivors among the usable boxes, best first, with ties to the lower index."""
    order = scores.argsort(descending=True, stable=True)
    order = order[usable[order]]
    kept: list[int] = []
    while len(order) > 0 and len(kept) < limit:
        best, order = int(order[0]), order[1:]
        kept.append(best)
        order = order[~((iou(boxes[best, None], boxes[order])[0] > threshold) & (groups[order] == groups[best]))]
    return torch.tensor(kept, dtype=torch.int64)
