"""Turns raw frames, as a camera or a video decoder gives them, into a network's padded input.

Kernels: csrc/kernels/resize_frames/.
Reference implementation: reference/frames.py.
"""

import torch
from torch import Tensor

from .._resize import option_code
from . import _library  # noqa: F401


def resize_frames(
    frames: Tensor,
    min_size: int = 800,
    max_size: int = 1333,
    size: tuple[int, int] | None = None,
    size_multiple: int = 32,
    rounding: str = "down",
    filter: str = "bilinear",
    bgr: bool = False,
    white: float = 255.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Resizes, scales to 0..1 and pads in one pass. Computed in csrc/kernels/resize_frames/. No gradient.

    Args:
        frames: [B, H, W, C] of uint8, uint16 or floats, with any strides.
        min_size, max_size: the shorter side becomes `min_size`, unless the longer would pass `max_size`.
        size: a height and width to stretch to instead.
        size_multiple: the padded height and width are multiples of this.
        rounding: how the new size is rounded: "down" as in torchvision, "nearest" as in MMDetection, or "detectron2".
        filter: "bilinear" works in floats, as torchvision does. "pillow" and "opencv" give the exact bytes of that
            library's bilinear resize, and first round other pixels to 8 bits, unless the size is already right.
        bgr: whether to reverse the channels.
        white: the pixel value that becomes 1, such as 65535 for 16 bits.

    Returns:
        images: [B, C, height, width] float32, padded with zeros.
        image_sizes: [B, 2] int32, the resized height and width before padding.
        ratios: [B, 2] float32, the frame's height and width divided by `image_sizes`.
    """
    # The op stretches to a height and a width when its min_size is 0.
    height = 0
    width = 0
    if size is not None:
        min_size = 0
        height, width = size
    min_padded_side = 0
    images, image_sizes, ratios = torch.ops.roihead.resize_frames(
        frames,
        min_size,
        max_size,
        option_code(rounding, "rounding"),
        height,
        width,
        size_multiple,
        min_padded_side,
        min_padded_side,
        option_code(filter, "filter"),
        bgr,
        white,
    )
    return images, image_sizes, ratios
