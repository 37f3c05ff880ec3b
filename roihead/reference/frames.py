"""Resizing frames one at a time, as a detector's own transform does."""

import math
from fractions import Fraction

import torch
from torch import Tensor
from torch.nn import functional

from .._filters import resize_bytes
from .._resize import resized_size


def resize_frames(
    frames: Tensor,
    min_size: int,
    max_size: int,
    rounding: int,
    height: int,
    width: int,
    size_multiple: int,
    least_height: int,
    least_width: int,
    filter: int,
    bgr: bool,
    white: float,
) -> tuple[Tensor, Tensor, Tensor]:
    batch, rows, columns, channels = frames.shape
    size, exact = (height, width), [height, width]
    if min_size:
        size = resized_size(rows, columns, min_size, max_size, None, ("down", "nearest", "detectron2")[rounding])
        # The padding follows the exact size, of which doubles can fall short.
        scale = min(Fraction(min_size, min(rows, columns)), Fraction(max_size, max(rows, columns)))
        exact = [int(side * scale + Fraction(min(rounding, 1), 2)) for side in (rows, columns)]
    sides = max(exact[0], least_height, 1), max(exact[1], least_width, 1)
    images = torch.zeros(batch, channels, *(math.ceil(side / size_multiple) * size_multiple for side in sides))
    for image, frame in zip(images, frames.float().permute(0, 3, 1, 2) / white, strict=True):
        if filter:
            resized = resize_bytes(frame, size, ("pillow", "opencv")[filter - 1])
        else:
            resized = functional.interpolate(frame[None], size, mode="bilinear")[0]
        image[:, : size[0], : size[1]] = resized.flip(0) if bgr else resized
    image_sizes = torch.tensor(size, dtype=torch.int32).repeat(batch, 1)
    return images, image_sizes, torch.tensor([rows, columns]) / image_sizes
