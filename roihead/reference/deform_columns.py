"""The columns of a deformable convolution: bilinear samples at each tap, on a map with zeros all around it.

A tap is one position of the convolution's kernel. The columns hold every tap's sample for every output pixel, as
`torch.nn.functional.unfold` does for a plain convolution.

`roihead.ops.deform_conv` documents the arguments.
"""

import torch
from torch import Tensor
from torch.nn import functional


def deform_columns(
    offsets: Tensor,
    features: Tensor,
    kernel_height: int,
    kernel_width: int,
    stride_y: int,
    stride_x: int,
    padding_y: int,
    padding_x: int,
    dilation_y: int,
    dilation_x: int,
    modulated: bool,
) -> Tensor:
    """Returns the samples [B, C * taps, h, w] that the kernel's taps read for each pixel of the output.

    `offsets` has a (y, x) pair of channels for each offset group and tap. If `modulated`, one mask channel for each
    offset group and tap comes after all the pairs.
    """
    dtype = torch.promote_types(features.dtype, torch.float32)
    _, channels, height, width = features.shape
    _, offset_channels, output_height, output_width = offsets.shape
    taps = kernel_height * kernel_width
    channels_per_tap = 3 if modulated else 2
    groups = offset_channels // (taps * channels_per_tap)
    yx_offsets, masks = offsets.to(dtype).tensor_split([2 * groups * taps], dim=1)
    offset_y, offset_x = yx_offsets.unflatten(1, (groups, taps, 2)).unbind(3)

    # Where a plain convolution would read.
    tap = torch.arange(taps)[:, None, None]
    base_y = torch.arange(output_height)[:, None] * stride_y - padding_y + (tap // kernel_width) * dilation_y
    base_x = torch.arange(output_width) * stride_x - padding_x + (tap % kernel_width) * dilation_x

    # These are all [B, groups, taps, h, w]. A sample off the map is moved onto the zeros, and gets no weight.
    y = base_y + offset_y
    x = base_x + offset_x
    is_inside = (y >= -1) & (y < height) & (x >= -1) & (x < width)
    y = torch.where(is_inside, y, -1)
    x = torch.where(is_inside, x, -1)
    modulation = masks.unflatten(1, (groups, taps)) if modulated else 1.0
    weight = torch.where(is_inside, modulation, 0)

    grouped_maps = features.to(dtype).unflatten(1, (groups, channels // groups))
    samples = _weighted_samples(grouped_maps, y, x, weight)
    return samples.movedim(-1, 2).flatten(1, 3).to(features.dtype)


def _weighted_samples(maps: Tensor, y: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Interpolates `maps` [B, groups, C / groups, H, W], and returns [B, groups, taps, h, w, C / groups]."""
    # A border of one zero on every side serves the samples at the edge. It moves each index up by 1.
    padded = functional.pad(maps, (1, 1, 1, 1))
    image = torch.arange(maps.size(0)).view(-1, 1, 1, 1, 1)
    group = torch.arange(maps.size(1)).view(1, -1, 1, 1, 1)
    top = y.floor().long()
    left = x.floor().long()
    corners = []
    for row, row_weight in ((top, 1 - (y - top)), (top + 1, y - top)):
        for column, column_weight in ((left, 1 - (x - left)), (left + 1, x - left)):
            pixels = padded[image, group, :, row + 1, column + 1]
            corners.append(pixels * (row_weight * column_weight * weight)[..., None])
    return torch.stack(corners).sum(0)
