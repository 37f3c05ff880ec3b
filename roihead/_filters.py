"""Bilinear resizing that gives the very bytes that Pillow and OpenCV give.

Note: resizing in bytes
detectron2 resizes 8-bit images with Pillow, and MMDetection with OpenCV. Both work in fixed point, width first, and
their rounding moves a detection by more than all else in which we differ from them. Pillow widens its triangle as an
image shrinks, has weights of 22 bits, and rounds to bytes after each axis. OpenCV always mixes two pixels, has weights
of 11 bits, and drops low bits at three places.
"""

import math

import torch
from torch import Tensor


def resize_bytes(image: Tensor, size: tuple[int, int], filter: str) -> Tensor:
    """Resizes [C, H, W] floats in 0..1 by the filter "pillow" or "opencv". No gradient."""
    if image.size(1) == size[0] and image.size(2) == size[1]:
        return image
    return torch.cat([_resize_plane(plane, size, filter) for plane in image.split(1)])  # in turn, to save memory


def _resize_plane(image: Tensor, size: tuple[int, int], filter: str) -> Tensor:
    pixels = image.detach().float().clamp(0, 1).mul_(255).round_().int()
    if filter == "pillow":
        pixels = _pillow_rows(_pillow_rows(pixels.transpose(1, 2), size[1]).transpose(1, 2), size[0])
    else:
        left, right = _opencv_rows(pixels.transpose(1, 2), size[1], True)
        top, bottom = _opencv_rows(((left + right) >> 4).transpose(1, 2), size[0], False)
        pixels = ((top >> 16) + (bottom >> 16) + 2) >> 2
    return (pixels / 255).to(image.dtype)


def _centres(length: int, step: float) -> Tensor:
    return (torch.arange(length, dtype=torch.float64, device="cpu") + 0.5) * step


def _weighted(pixels: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    rows = rows.long().clamp(0, pixels.size(1) - 1).to(pixels.device)
    return pixels.index_select(1, rows) * weights.int().to(pixels.device)[:, None]


def _pillow_rows(pixels: Tensor, length: int) -> Tensor:
    pixels, source = pixels.contiguous(), pixels.size(1)
    centres, reach = _centres(length, source / length)[:, None], max(source / length, 1.0)
    taps = 2 * math.ceil(reach) + 1
    rows = (centres - reach + 0.5).floor().clamp(min=0) + torch.arange(taps, device="cpu")
    weights = (1 - ((rows - centres + 0.5) * (1 / reach)).abs()).clamp(min=0) * (rows < source)
    weights = (weights / weights.sum(1, keepdim=True) * (1 << 22) + 0.5).floor()
    total = pixels.new_full([pixels.size(0), length, pixels.size(2)], 1 << 21)
    for tap in range(taps):
        total += _weighted(pixels, rows[:, tap], weights[:, tap])
    return (total >> 22).clamp(max=255)


def _opencv_rows(pixels: Tensor, length: int, clamp: bool) -> tuple[Tensor, Tensor]:
    """The two terms of each new row. Past an edge both are of its last row, and `clamp` gives one all the weight."""
    pixels, source = pixels.contiguous(), pixels.size(1)
    position = (_centres(length, 1 / (length / source)) - 0.5).float()
    position = position.clamp(0, source - 1) if clamp else position
    row = position.floor()
    share = position - row
    return _weighted(pixels, row, ((1 - share) * 2048).round()), _weighted(pixels, row + 1, (share * 2048).round())
