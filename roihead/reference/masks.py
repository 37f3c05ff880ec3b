"""Mask targets as RoIAlign of a float copy, and pasting with torch's own resampling."""

import torch
from torch import Tensor
from torch.nn import functional

from .roi_align import pyramid_roi_align


def mask_targets(
    boxes: Tensor, mask_index: Tensor, masks: Tensor, output_height: int, output_width: int, aligned: bool
) -> Tensor:
    images = (masks != 0).float().unsqueeze(1)
    return pyramid_roi_align(boxes, mask_index, [images], output_height, output_width, [1.0], [], 0, aligned)[:, 0]


def paste_masks(masks: Tensor, boxes: Tensor, canvas: Tensor, aligned: bool) -> Tensor:
    pasted = torch.zeros(len(masks), *canvas.shape[1:])
    for mask, box, image in zip(masks.float(), boxes.float(), pasted, strict=True):
        if box.isfinite().all() and image.numel() > 0:
            (_sample if aligned else _resize)(mask, box, image)
    return pasted


def paste_binary_masks(masks: Tensor, boxes: Tensor, canvas: Tensor, aligned: bool, threshold: float) -> Tensor:
    return paste_masks(masks, boxes, canvas, aligned) >= threshold


def paste_mask_windows(
    masks: Tensor, boxes: Tensor, canvas: Tensor, corners: Tensor, aligned: bool, threshold: float
) -> Tensor:
    """For corners that are not negative."""
    windows = torch.zeros(len(masks), *canvas.shape[1:], dtype=torch.bool)
    for row, (top, left) in enumerate(corners.tolist()):
        image = torch.zeros(0, top + canvas.size(1), left + canvas.size(2))
        windows[row] = paste_binary_masks(masks[row, None], boxes[row, None], image, aligned, threshold)[0, top:, left:]
    return windows


def _sample(mask: Tensor, box: Tensor, image: Tensor) -> None:
    """Reads the mask at the centre of each of the image's pixels."""
    if (box[2:] > box[:2]).all():
        centres = torch.cartesian_prod(*(torch.arange(size) + 0.5 for size in image.shape)).flip(1)
        grid = ((centres - box[:2]) / (box[2:] - box[:2]) * 2 - 1).view(1, *image.shape, 2)
        image[:] = functional.grid_sample(mask[None, None], grid, align_corners=False)[0, 0]


def _resize(mask: Tensor, box: Tensor, image: Tensor) -> None:
    """Gives the mask a border of zeros, grows the box to match, and resizes the mask to that box's whole pixels."""
    growth = torch.tensor([(size + 2) / size for size in reversed(mask.shape)])
    centre, half = (box[2:] + box[:2]) * 0.5, (box[2:] - box[:2]) * 0.5 * growth
    x1, y1, x2, y2 = torch.cat([centre - half, centre + half]).long().tolist()
    left, top, right, bottom = max(x1, 0), max(y1, 0), min(x2 + 1, image.size(1)), min(y2 + 1, image.size(0))
    if right > left and bottom > top:
        bordered = functional.pad(mask, (1, 1, 1, 1))[None, None]
        resized = functional.interpolate(bordered, (y2 - y1 + 1, x2 - x1 + 1), mode="bilinear")[0, 0]
        image[top:bottom, left:right] = resized[top - y1 : bottom - y1, left - x1 : right - x1]
