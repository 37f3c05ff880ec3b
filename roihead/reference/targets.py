"""Training targets: matching through each image's whole matrix of overlaps, sampling and encoding.

The functions in ops/targets.py document the arguments.
"""

import torch
from torch import Tensor
from torch.nn import functional

from .boxes import box_area, box_iou, intersection_area
from .rotated import oriented_iou

# The matches that are not an object's index.
BACKGROUND = -1
IGNORED = -2

NO_OVERLAP = -1  # stands for an overlap that is undefined, and loses to every real one

# Amounts for `functional.pad`, which takes (left, right, top, bottom) for a matrix.
_APPEND_COLUMN = (0, 1, 0, 0)
_APPEND_ROW = (0, 0, 0, 1)


def match_boxes(
    boxes: Tensor, gt_boxes: Tensor, gt_count: Tensor, foreground_iou: float, background_iou: float, keep_best: bool
) -> Tensor:
    """Returns each box's match [B, N]: the object that it overlaps most, `BACKGROUND` or `IGNORED`.

    `keep_best` is torchvision's `allow_low_quality_matches`: the boxes that overlap an object best are foreground,
    however low their IoU is.
    """
    batch_size, num_boxes, box_width = boxes.shape
    iou_function = box_iou if box_width == 4 else oriented_iou
    matches = torch.full((batch_size, num_boxes), IGNORED, dtype=torch.int32)
    for image in range(batch_size):
        is_finite = boxes[image].isfinite().all(1)
        num_objects = max(int(gt_count[image]), 0)
        iou = iou_function(gt_boxes[image, :num_objects].float(), boxes[image, is_finite].float())  # [objects, boxes]
        iou = iou.nan_to_num(NO_OVERLAP)

        # An extra row gives each box a maximum, even in an image with no objects.
        best_iou, best_object = functional.pad(iou, _APPEND_ROW, value=NO_OVERLAP).max(0)
        is_foreground = best_iou >= foreground_iou
        if keep_best:
            # An extra column gives each object a maximum, even if there are no boxes. The column holds 0 rather than
            # NO_OVERLAP, so that an undefined IoU never equals an object's best IoU.
            best_iou_per_object = functional.pad(iou, _APPEND_COLUMN, value=0).amax(1, keepdim=True)
            is_foreground |= (iou == best_iou_per_object).any(0)
        match_if_not_foreground = torch.where(best_iou < background_iou, BACKGROUND, IGNORED)
        matches[image, is_finite] = torch.where(is_foreground, best_object, match_if_not_foreground).int()
    return matches


# Rotated boxes have an op of their own, and every op needs a reference implementation of the same name. `match_boxes`
# serves both ops, since it recognises rotated boxes by their 5 columns.
match_oriented = match_boxes


def match_regions(boxes: Tensor, regions: Tensor, region_count: Tensor, share: float) -> Tensor:
    """Returns each box's match [B, N]: the region that covers most of it, if that is more than `share` of its area."""
    matches = torch.full(boxes.shape[:2], IGNORED, dtype=torch.int32)
    for image in range(len(boxes)):
        is_finite = boxes[image].isfinite().all(1)
        finite_boxes = boxes[image, is_finite].float()
        num_regions = max(int(region_count[image]), 0)
        intersection = intersection_area(finite_boxes, regions[image, :num_regions].float())  # [boxes, regions]
        covered = (intersection / box_area(finite_boxes)[:, None]).nan_to_num(NO_OVERLAP)

        # The added column gives a maximum even where there is no region.
        best_share, best_region = functional.pad(covered, _APPEND_COLUMN, value=NO_OVERLAP).max(1)
        matches[image, is_finite] = torch.where(best_share > share, best_region, BACKGROUND).int()
    return matches


def sample_boxes(match: Tensor, priority: Tensor, samples: int, most_foreground: int) -> tuple[Tensor, Tensor]:
    """Returns the sampled boxes' indices and matches [B, S]: foreground by priority, then background, then padding.

    Each image has S = min(`samples`, N) slots. `most_foreground` is the maximum number of slots that foreground boxes
    may fill.
    """
    batch_size, num_boxes = match.shape
    out_indices = torch.zeros(batch_size, min(samples, num_boxes), dtype=torch.int32)
    out_matches = torch.full_like(out_indices, IGNORED)
    priority = priority.float().masked_fill(priority.isnan(), -torch.inf)
    for image in range(batch_size):
        order = priority[image].argsort(descending=True, stable=True)
        foreground = order[match[image, order] >= 0]
        background = order[match[image, order] == BACKGROUND]
        sampled = torch.cat([foreground[:most_foreground], background])[:samples]
        out_indices[image, : len(sampled)] = sampled
        out_matches[image, : len(sampled)] = match[image, sampled]
    return out_indices, out_matches


def encode_boxes(references: Tensor, boxes: Tensor, coder_weights: list[float], coder_means: list[float]) -> Tensor:
    """Returns the deltas [K, 4] that lead from `references` to `boxes`, or zeros where those are not finite."""
    reference_centre, reference_size = _centre_and_size(references.float())
    centre, size = _centre_and_size(boxes.float())
    offsets = torch.cat([(centre - reference_centre) / reference_size, torch.log(size / reference_size)], dim=1)
    deltas = (offsets - offsets.new_tensor(coder_means)) * offsets.new_tensor(coder_weights)
    return torch.where(deltas.isfinite().all(1, keepdim=True), deltas, 0)


def _centre_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    size = boxes[:, 2:] - boxes[:, :2]
    return boxes[:, :2] + 0.5 * size, size
