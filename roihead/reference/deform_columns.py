"""The columns of a deformable convolution: bilinear samples at each tap, on a map with zeros all around it."""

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
    real = torch.promote_types(features.dtype, torch.float32)
    (images, channels, height, width), (rows, columns) = features.shape, offsets.shape[2:]
    taps = kernel_height * kernel_width
    groups = offsets.size(1) // (taps * (2 + modulated))
    pairs, masks = offsets.to(real).tensor_split([2 * groups * taps], dim=1)
    down, across = pairs.unflatten(1, (groups, taps, 2)).unbind(3)

    # [B, groups, taps, h, w]
    tap = torch.arange(taps)[:, None, None]
    y = torch.arange(rows)[:, None] * stride_y - padding_y + tap // kernel_width * dilation_y + down
    x = torch.arange(columns) * stride_x - padding_x + tap % kernel_width * dilation_x + across
    inside = (y >= -1) & (y < height) & (x >= -1) & (x < width)
    y, x = torch.where(inside, y, -1), torch.where(inside, x, -1)
    mask = torch.where(inside, masks.unflatten(1, (groups, taps)) if modulated else 1.0, 0)

    maps = functional.pad(features.to(real), (1, 1, 1, 1)).unflatten(1, (groups, channels // groups))
    image, group = torch.arange(images).view(-1, 1, 1, 1, 1), torch.arange(groups).view(-1, 1, 1, 1)
    top, left = y.floor().long(), x.floor().long()
    corners = [
        maps[image, group, :, row + 1, column + 1] * (row_weight * column_weight * mask)[..., None]
        for row, row_weight in ((top, 1 - (y - top)), (top + 1, y - top))
        for column, column_weight in ((left, 1 - (x - left)), (left + 1, x - left))
    ]
    return torch.stack(corners).sum(0).movedim(-1, 2).flatten(1, 3).to(features.dtype)
