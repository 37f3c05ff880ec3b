"""RoIAlign over a pyramid: each bin is the mean of a grid of bilinear samples."""

import math
from typing import Any

import torch
from torch import Tensor


def sample_positions(low: Tensor, high: Tensor, bins: int, sampling_ratio: int, aligned: bool) -> Tensor:
    """[bins, samples] positions along one axis, for a box from `low` to `high` in pixels of the map."""
    offset = 0.5 if aligned else 0.0
    start = low - offset
    extent = high - offset - start
    bin_size = (extent if aligned else extent.clamp(min=1)) / bins
    samples = sampling_ratio or max(math.ceil(bin_size), 0)
    bin_index, sample_index = torch.arange(bins).to(low)[:, None], torch.arange(samples).to(low)
    return start + bin_index * bin_size + (sample_index + 0.5) * bin_size / max(samples, 1)


def interpolate(image: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """Bilinear samples of `image` [C, H, W]. Those beyond [-1, size] are zero, and the rest clamp to the edge."""
    _, height, width = image.shape
    inside = (y >= -1) & (y <= height) & (x >= -1) & (x <= width)
    y, x = y.clamp(0, height - 1), x.clamp(0, width - 1)
    top, left = y.long(), x.long()
    bottom, right = (top + 1).clamp(max=height - 1), (left + 1).clamp(max=width - 1)
    down, across = y - top, x - left
    upper = image[:, top, left] * (1 - across) + image[:, top, right] * across
    lower = image[:, bottom, left] * (1 - across) + image[:, bottom, right] * across
    return torch.where(inside, upper * (1 - down) + lower * down, 0)


def pyramid_roi_align(
    boxes: Tensor,
    image_index: Tensor,
    features: list[Tensor],
    output_height: int,
    output_width: int,
    scales: list[float],
    level_areas: list[float],
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    real = torch.promote_types(features[0].dtype, torch.float32)
    maps = [level.to(real) for level in features]
    # Starting from an empty sum over the maps gives each a gradient, of zero if no box reaches it.
    pooled = maps[0].new_zeros(len(boxes), maps[0].size(1), output_height, output_width)
    pooled = pooled + sum(level[:0].sum() for level in maps)
    for row, box in enumerate(boxes.detach().to(real)):
        area = (box[2] - box[0]) * (box[3] - box[1])
        level = sum(bool(area >= threshold) for threshold in level_areas)
        if not box.isfinite().all() or level == len(maps) or maps[level].numel() == 0:
            continue
        x1, y1, x2, y2 = box * scales[level]
        y = sample_positions(y1, y2, output_height, sampling_ratio, aligned)
        x = sample_positions(x1, x2, output_width, sampling_ratio, aligned)
        samples = interpolate(maps[level][image_index[row]], y[:, :, None, None], x[None, None])
        pooled[row] = samples.sum((2, 4)) / max(y.size(1) * x.size(1), 1)
    return pooled.to(features[0].dtype)


def quantised_roi_align(boxes: Tensor, image_index: Tensor, features: list[Tensor], **attributes: Any) -> Tensor:
    zero = 0 if features[0].dtype.is_signed else 128
    pooled = pyramid_roi_align(
        boxes, image_index, [x.permute(0, 3, 1, 2).float() - zero for x in features], **attributes
    )
    return (pooled.round() + zero).to(features[0].dtype).permute(0, 2, 3, 1)
