"""Mask targets as RoIAlign of a float copy, and pasting with torch's resampling functions.

`roihead.ops.mask_targets` and `roihead.ops.paste_masks` document the arguments.
"""

import torch
from torch import Tensor
from torch.nn import functional

from .roi_align import pyramid_roi_align


def mask_targets(
    boxes: Tensor, mask_index: Tensor, masks: Tensor, output_height: int, output_width: int, aligned: bool
) -> Tensor:
    """Returns each box's crop [K, height, width] of its mask, in which any value but 0 counts as 1."""
    images = (masks != 0).float().unsqueeze(1)
    crops = pyramid_roi_align(
        boxes,
        mask_index,
        [images],
        output_height,
        output_width,
        scales=[1.0],
        level_areas=[],
        sampling_ratio=0,
        aligned=aligned,
    )
    return crops.squeeze(1)


def paste_masks(masks: Tensor, boxes: Tensor, canvas: Tensor, aligned: bool) -> Tensor:
    """Stretches each mask over its box, on zeros [K, H, W]. `canvas` [0, H, W] gives only the size."""
    _, height, width = canvas.shape
    pasted = torch.zeros(len(masks), height, width)
    for mask, box, image in zip(masks.float(), boxes.float(), pasted, strict=True):
        if not box.isfinite().all() or image.numel() == 0:
            continue
        if aligned:
            _paste_by_sampling(mask, box, image)
        else:
            _paste_by_resizing(mask, box, image)
    return pasted


def paste_binary_masks(masks: Tensor, boxes: Tensor, canvas: Tensor, aligned: bool, threshold: float) -> Tensor:
    """Returns where the pasted masks reach `threshold`."""
    return paste_masks(masks, boxes, canvas, aligned) >= threshold


def paste_mask_windows(
    masks: Tensor, boxes: Tensor, canvas: Tensor, corners: Tensor, aligned: bool, threshold: float
) -> Tensor:
    """Returns a window of each binary mask, of the size of `canvas`.

    `corners` [K, 2] holds each window's top and left in the image. This implementation needs them to be 0 or more.
    """
    _, height, width = canvas.shape
    windows = torch.zeros(len(masks), height, width, dtype=torch.bool)
    for index, (top, left) in enumerate(corners.tolist()):
        whole_canvas = torch.zeros(0, top + height, left + width)
        pasted = paste_binary_masks(masks[index, None], boxes[index, None], whole_canvas, aligned, threshold)
        windows[index] = pasted[0, top:, left:]
    return windows


def _paste_by_sampling(mask: Tensor, box: Tensor, image: Tensor) -> None:
    """Fills `image` by reading the mask at the centre of each of its pixels."""
    box_size = box[2:] - box[:2]
    if (box_size <= 0).any():
        return
    height, width = image.shape
    y, x = torch.meshgrid(torch.arange(height) + 0.5, torch.arange(width) + 0.5, indexing="ij")
    grid = (torch.stack([x, y], dim=2) - box[:2]) / box_size * 2 - 1  # from -1 to 1 across the box
    image[:] = functional.grid_sample(mask[None, None], grid[None], align_corners=False)[0, 0]


def _paste_by_resizing(mask: Tensor, box: Tensor, image: Tensor) -> None:
    """Fills `image` by torchvision's method.

    The mask gets a border of one cell of zeros, and the box grows by the same factor. The box is then truncated to
    whole pixels, and the mask is resized to fill it.
    """
    mask_height, mask_width = mask.shape
    growth = torch.tensor([(mask_width + 2) / mask_width, (mask_height + 2) / mask_height])
    centre = (box[2:] + box[:2]) * 0.5
    half_size = (box[2:] - box[:2]) * 0.5 * growth
    x1, y1, x2, y2 = torch.cat([centre - half_size, centre + half_size]).long().tolist()

    # The part of the box that is in the image.
    left = max(x1, 0)
    top = max(y1, 0)
    right = min(x2 + 1, image.size(1))
    bottom = min(y2 + 1, image.size(0))
    if right <= left or bottom <= top:
        return
    # The mask gets a border of one zero on every side. The box was grown above to match.
    bordered = functional.pad(mask, (1, 1, 1, 1))
    resized = functional.interpolate(bordered[None, None], (y2 - y1 + 1, x2 - x1 + 1), mode="bilinear")[0, 0]
    image[top:bottom, left:right] = resized[top - y1 : bottom - y1, left - x1 : right - x1]
