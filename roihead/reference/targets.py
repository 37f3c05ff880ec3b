"""Matching, through each image's whole matrix of overlaps, and sampling and encoding."""

import torch
from torch import Tensor

from .boxes import box_iou
from .rotated import oriented_iou


def match_boxes(
    boxes: Tensor, gt_boxes: Tensor, gt_count: Tensor, foreground_iou: float, background_iou: float, keep_best: bool
) -> Tensor:
    overlap = box_iou if boxes.size(2) == 4 else oriented_iou
    result = torch.full(boxes.shape[:2], -2, dtype=torch.int32)
    for image in range(len(boxes)):
        finite = boxes[image].isfinite().all(1)
        iou = overlap(gt_boxes[image, : max(int(gt_count[image]), 0)].float(), boxes[image, finite].float())
        iou = iou.nan_to_num(-1)
        # The padding stands for no object and no box.
        best, match = torch.nn.functional.pad(iou, (0, 0, 0, 1), value=-1).max(0)
        highest = torch.nn.functional.pad(iou, (0, 1)).amax(1, keepdim=True)
        foreground = (best >= foreground_iou) | (keep_best & (iou == highest).any(0))
        result[image, finite] = torch.where(foreground, match, torch.where(best < background_iou, -1, -2)).int()
    return result


match_oriented = match_boxes


def match_regions(boxes: Tensor, regions: Tensor, region_count: Tensor, share: float) -> Tensor:
    own, others = boxes.float()[:, :, None], regions.float()[:, None]
    sides = torch.minimum(own[..., 2:], others[..., 2:]) - torch.maximum(own[..., :2], others[..., :2])
    shares = sides.clamp(min=0).prod(-1) / (own[..., 2:] - own[..., :2]).prod(-1)
    real = torch.arange(regions.size(1)) < region_count[:, None, None]
    best, match = torch.nn.functional.pad(torch.where(real, shares.nan_to_num(-1), -1), (0, 1), value=-1).max(2)
    return torch.where(boxes.isfinite().all(2), torch.where(best > share, match, -1), -2).int()


def sample_boxes(match: Tensor, priority: Tensor, samples: int, most_foreground: int) -> tuple[Tensor, Tensor]:
    rows = torch.zeros(len(match), min(samples, match.size(1)), dtype=torch.int32)
    matched = torch.full_like(rows, -2)
    for image, own in enumerate(match):
        order = (
            priority[image].float().nan_to_num(-torch.inf, torch.inf, -torch.inf).argsort(descending=True, stable=True)
        )
        drawn = torch.cat([order[own[order] >= 0][:most_foreground], order[own[order] == -1]])[:samples]
        rows[image, : len(drawn)], matched[image, : len(drawn)] = drawn, own[drawn]
    return rows, matched


def encode_boxes(references: Tensor, boxes: Tensor, coder_weights: list[float], coder_means: list[float]) -> Tensor:
    references, boxes = references.float(), boxes.float()
    reference_size, size = references[:, 2:] - references[:, :2], boxes[:, 2:] - boxes[:, :2]
    shift = (boxes[:, :2] + 0.5 * size) - (references[:, :2] + 0.5 * reference_size)
    offsets = torch.cat([shift / reference_size, torch.log(size / reference_size)], dim=1)
    deltas = (offsets - offsets.new_tensor(coder_means)) * offsets.new_tensor(coder_weights)
    return torch.where(deltas.isfinite().all(1, keepdim=True), deltas, 0)
