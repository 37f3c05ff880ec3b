"""Steps on upright boxes that several ops share: overlap, decoding, clipping and greedy NMS."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

# Takes N boxes and M boxes, and returns the IoU [N, M] of each pair.
IouFunction = Callable[[Tensor, Tensor], Tensor]


def box_area(boxes: Tensor) -> Tensor:
    """Returns the areas [N] of boxes [N, 4]."""
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def intersection_area(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Returns the area [N, M] that each pair of boxes [N, 4] and [M, 4] shares."""
    top_left = torch.maximum(boxes1[:, None, :2], boxes2[:, :2])
    bottom_right = torch.minimum(boxes1[:, None, 2:], boxes2[:, 2:])
    return (bottom_right - top_left).clamp(min=0).prod(2)


def box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Returns the IoU [N, M] of each pair of boxes [N, 4] and [M, 4]."""
    intersection = intersection_area(boxes1, boxes2)
    union = box_area(boxes1)[:, None] + box_area(boxes2) - intersection
    return intersection / union


def decode_boxes(
    references: Tensor,
    deltas: Tensor,
    coder_weights: list[float],
    coder_means: list[float],
    max_log_scale: float,
    clamp_both_signs: bool,
) -> Tensor:
    """Moves and scales the anchors or proposals `references` [N, 4] by `deltas` [N, 4].

    The offsets (dx, dy, dw, dh) are `deltas / coder_weights + coder_means`. The centre moves by dx times the width and
    dy times the height. The width and the height are multiplied by exp(dw) and exp(dh).

    Args:
        coder_weights: what the deltas are divided by, like the weights of torchvision's `BoxCoder`.
        coder_means: what is then added, like MMDetection's `target_means`.
        max_log_scale: the upper bound on dw and dh.
        clamp_both_signs: whether -`max_log_scale` is also a lower bound on dw and dh, as in MMDetection.
    """
    references = references.float()
    reference_size = references[:, 2:] - references[:, :2]
    reference_centre = references[:, :2] + 0.5 * reference_size

    offsets = deltas.float() / references.new_tensor(coder_weights) + references.new_tensor(coder_means)
    min_log_scale = -max_log_scale if clamp_both_signs else -math.inf
    log_scale = offsets[:, 2:].clamp(min_log_scale, max_log_scale)

    centre = offsets[:, :2] * reference_size + reference_centre
    half_size = 0.5 * log_scale.exp() * reference_size
    return torch.cat([centre - half_size, centre + half_size], dim=1)


def clip_boxes(boxes: Tensor, image_size: Tensor, min_size: float) -> tuple[Tensor, Tensor]:
    """Clips boxes [N, 4] to an image, whose height and width are `image_size`.

    Returns:
        The clipped boxes, and [N] bool: whether each box was finite, and has sides of at least `min_size` once clipped.
    """
    height, width = image_size
    clipped = torch.minimum(boxes.clamp(min=0), torch.stack([width, height, width, height]))
    is_large_enough = (clipped[:, 2:] - clipped[:, :2] >= min_size).all(1)
    return clipped, boxes.isfinite().all(1) & is_large_enough


def greedy_nms(
    boxes: Tensor,
    scores: Tensor,
    groups: Tensor,
    is_valid: Tensor,
    iou_threshold: float,
    max_boxes: int,
    iou_function: IouFunction = box_iou,
) -> Tensor:
    """Returns the indices of up to `max_boxes` valid boxes that survive NMS within their group, best first.

    Ties go to the lower index.
    """
    candidates = scores.argsort(descending=True, stable=True)
    candidates = candidates[is_valid[candidates]]
    keep: list[int] = []
    while len(candidates) > 0 and len(keep) < max_boxes:
        best = int(candidates[0])
        keep.append(best)
        others = candidates[1:]
        iou = iou_function(boxes[best, None], boxes[others])[0]
        is_suppressed = (iou > iou_threshold) & (groups[others] == groups[best])
        candidates = others[~is_suppressed]
    return torch.tensor(keep, dtype=torch.int64)
