"""Boxes, layouts and spoilt values that the cases are made of."""

import math

import torch

NAN, INF = math.nan, math.inf


def random_boxes(count, height, width, smallest=2.0, margin=0.0):
    """Log-uniform sizes, with centres up to `margin` of the image outside it."""
    size = smallest * (max(height, width) / smallest) ** torch.rand(count, 1) * (0.5 + torch.rand(count, 2))
    centre = (torch.rand(count, 2) * (1 + 2 * margin) - margin) * torch.tensor([width, height])
    return torch.cat([centre - size / 2, centre + size / 2], dim=1)


def laid_out(tensor, layout):
    """The same values in another layout."""
    if layout == "channels_last":
        return tensor.contiguous(memory_format=torch.channels_last)
    if layout == "strided":  # every other element of a transposed buffer
        return tensor.new_zeros(*tensor.shape[::-1], 2)[..., 1].permute(*reversed(range(tensor.dim()))).copy_(tensor)
    if layout == "offset":  # channels-last, but not aligned for vector loads
        return laid_out(torch.cat([tensor[:, :1], tensor], dim=1), "channels_last")[:, 1:]
    return tensor


def spoil(tensor):
    """Puts NaN and both infinities into about a hundredth of the elements."""
    picks = torch.randint(300, tensor.shape)
    return tensor.masked_fill(picks == 0, NAN).masked_fill(picks == 1, INF).masked_fill(picks == 2, -INF)


def turned(boxes, unit=1.0):
    """Upright boxes as rotated ones, at random angles."""
    angles = (torch.rand(len(boxes), 1) * 8 - 4) * unit
    return torch.cat([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2], angles], dim=1)


ODD_BOXES = [
    [NAN, 0, 9, 9], [0, 0, INF, 9], [-INF, 0, 9, INF], [40, 30, 10, 5], [7, 7, 7, 7], [-90, -90, -40, -40],
    [-300, -200, 400, 300], [0, 0, 131, 90], [130, 89, 140, 99], [3, 3, 3.001, 80], [-2, -2, 0, 0], [5, 60, 120, 20],
]  # fmt: skip


def some_boxes(boxes, size):
    return random_boxes(boxes, *size, margin=0.2) if isinstance(boxes, int) else torch.tensor(boxes)
