"""Boxes, layouts and non-finite values that the cases are made of."""

import math

import torch

NAN = math.nan
INF = math.inf
DEGREES_PER_RADIAN = 57  # roughly


def random_boxes(count, height, width, smallest=2.0, margin=0.0):
    """Returns boxes of log-uniform sizes, with centres up to `margin` of the image outside it."""
    size = smallest * (max(height, width) / smallest) ** torch.rand(count, 1) * (0.5 + torch.rand(count, 2))
    centre = (torch.rand(count, 2) * (1 + 2 * margin) - margin) * torch.tensor([width, height])
    return torch.cat([centre - size / 2, centre + size / 2], dim=1)


def in_layout(tensor, layout):
    """Returns the same values in another layout."""
    if layout == "channels_last":
        return tensor.contiguous(memory_format=torch.channels_last)
    if layout == "strided":  # every other element of a transposed buffer
        transposed = tensor.new_zeros(*reversed(tensor.shape), 2)[..., 1]
        return transposed.permute(*reversed(range(tensor.dim()))).copy_(tensor)
    if layout == "offset":  # channels-last, but not aligned for vector loads
        return in_layout(torch.cat([tensor[:, :1], tensor], dim=1), "channels_last")[:, 1:]
    return tensor


def with_non_finite(tensor):
    """Puts NaN and both infinities into about 1% of the elements."""
    picks = torch.randint(300, tensor.shape)
    return tensor.masked_fill(picks == 0, NAN).masked_fill(picks == 1, INF).masked_fill(picks == 2, -INF)


def randomly_rotated(boxes, unit=1.0):
    """Converts upright boxes to rotated ones, at random angles of up to 4 * `unit`."""
    angles = (torch.rand(len(boxes), 1) * 8 - 4) * unit
    return torch.cat([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2], angles], dim=1)


ODD_BOXES = [
    [NAN, 0, 9, 9], [0, 0, INF, 9], [-INF, 0, 9, INF], [40, 30, 10, 5], [7, 7, 7, 7], [-90, -90, -40, -40],
    [-300, -200, 400, 300], [0, 0, 131, 90], [130, 89, 140, 99], [3, 3, 3.001, 80], [-2, -2, 0, 0], [5, 60, 120, 20],
]  # fmt: skip


def make_boxes(boxes, size):
    """Returns this many random boxes if `boxes` is a number, and else the listed ones."""
    return random_boxes(boxes, *size, margin=0.2) if isinstance(boxes, int) else torch.tensor(boxes)
