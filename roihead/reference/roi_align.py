"""RoIAlign over a pyramid: each bin is the mean of a grid of bilinear samples.

`roihead.ops.pyramid_roi_align` documents the arguments.
"""

import math

import torch
from torch import Tensor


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
    """Pools each box [K, 4] from the level that its area selects, and returns [K, C, height, width]."""
    dtype = torch.promote_types(features[0].dtype, torch.float32)
    maps = [feature_map.to(dtype) for feature_map in features]
    pooled = differentiable_zeros((len(boxes), maps[0].size(1), output_height, output_width), maps)
    for index, box in enumerate(boxes.detach().to(dtype)):
        area = (box[2] - box[0]) * (box[3] - box[1])
        level = len([min_area for min_area in level_areas if area >= min_area])
        if not box.isfinite().all() or level == len(maps) or maps[level].numel() == 0:
            continue
        x1, y1, x2, y2 = box * scales[level]
        y = sample_positions(y1, y2, output_height, sampling_ratio, aligned)
        x = sample_positions(x1, x2, output_width, sampling_ratio, aligned)
        image = maps[level][image_index[index]]
        samples = interpolate(image, y[:, :, None, None], x[None, None])  # [C, height, samples, width, samples]
        samples_per_bin = max(y.size(1) * x.size(1), 1)
        pooled[index] = samples.sum((2, 4)) / samples_per_bin
    return pooled.to(features[0].dtype)


def quantised_roi_align(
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
    """Pools from int8 or uint8 maps [B, H, W, C], and returns [K, height, width, C] of the same dtype."""
    dtype = features[0].dtype
    zero_point = 0 if dtype.is_signed else 128  # the integer that stands for 0.0: the middle of the dtype's range
    maps = [feature_map.permute(0, 3, 1, 2).float() - zero_point for feature_map in features]
    pooled = pyramid_roi_align(
        boxes, image_index, maps, output_height, output_width, scales, level_areas, sampling_ratio, aligned
    )
    return (pooled.round() + zero_point).to(dtype).permute(0, 2, 3, 1)


def sample_positions(low: Tensor, high: Tensor, bins: int, sampling_ratio: int, aligned: bool) -> Tensor:
    """Returns the positions [bins, samples] along one axis, for a box from `low` to `high` in pixels of the map."""
    offset = 0.5 if aligned else 0.0
    start = low - offset
    extent = high - offset - start
    if not aligned:
        extent = extent.clamp(min=1)
    bin_size = extent / bins
    num_samples = samples_per_axis(bin_size, sampling_ratio)
    bin_index = torch.arange(bins).to(low)[:, None]
    sample_index = torch.arange(num_samples).to(low)
    return start + bin_index * bin_size + (sample_index + 0.5) * bin_size / max(num_samples, 1)


def samples_per_axis(bin_size: Tensor, sampling_ratio: int) -> int:
    """Returns how many samples a bin has along one axis. A `sampling_ratio` of 0 takes about one per pixel."""
    if sampling_ratio > 0:
        return sampling_ratio
    return max(math.ceil(bin_size.detach()), 0)


def interpolate(image: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """Returns bilinear samples of `image` [C, H, W] at the positions `y` and `x`, which broadcast together.

    As in RoIAlign, a sample beyond [-1, size] on either axis is zero. Any other position is clamped to the image.
    """
    _, height, width = image.shape
    is_inside = (y >= -1) & (y <= height) & (x >= -1) & (x <= width)
    y = y.clamp(0, height - 1)
    x = x.clamp(0, width - 1)
    top = y.long()
    left = x.long()
    # A sample in the last row or column has no further neighbour, so it uses that row or column twice.
    bottom = (top + 1).clamp(max=height - 1)
    right = (left + 1).clamp(max=width - 1)
    bottom_weight = y - top
    right_weight = x - left
    upper = image[:, top, left] * (1 - right_weight) + image[:, top, right] * right_weight
    lower = image[:, bottom, left] * (1 - right_weight) + image[:, bottom, right] * right_weight
    return torch.where(is_inside, upper * (1 - bottom_weight) + lower * bottom_weight, 0)


def differentiable_zeros(shape: tuple[int, ...], inputs: list[Tensor]) -> Tensor:
    """Returns zeros that autograd links to `inputs`, so that an input which no box reaches gets a gradient of zero."""
    zeros = inputs[0].new_zeros(shape)
    for tensor in inputs:
        zeros = zeros + tensor[:0].sum()  # the sum of no elements is 0, even if the tensor holds a NaN
    return zeros
