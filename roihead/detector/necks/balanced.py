"""Libra R-CNN's neck (Pang et al., 2019), which adds to each level a refined mean of them all."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...head.layers import PLAIN, Style


class _NonLocal(nn.Module):
    def __init__(self, width: int, style: Style) -> None:
        super().__init__()
        self.g, self.theta, self.phi = (PLAIN.block(width, width, 1, relu=False) for _ in range(3))
        self.conv_out = style.block(width, width, 1, relu=False)

    def forward(self, x: Tensor) -> Tensor:
        weights = (self.theta(x).flatten(2).transpose(1, 2) @ self.phi(x).flatten(2)).softmax(2)
        result: Tensor = x + self.conv_out((self.g(x).flatten(2) @ weights.transpose(1, 2)).reshape_as(x))
        return result


class Balanced(nn.Module):
    """The mean has the size of the map at `level`. `refine` is "non_local", "conv" or None."""

    def __init__(self, channels: Sequence[int], level: int, refine: str | None, style: Style) -> None:
        super().__init__()
        self.channels, self.level, width = list(channels), level, channels[0]
        plain = style.block(width, width) if refine == "conv" else nn.Identity()
        self.refine = _NonLocal(width, style) if refine == "non_local" else plain

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        alike = [_resized(own, maps[self.level], self.level - level) for level, own in enumerate(maps)]
        mean = self.refine(torch.stack(alike).mean(0))
        return [own + _resized(mean, own, level - self.level) for level, own in enumerate(maps)]


def _resized(x: Tensor, like: Tensor, octaves: int) -> Tensor:
    """To a map that is `octaves` coarser."""
    if octaves <= 0:
        return functional.interpolate(x, like.shape[2:]) if octaves < 0 else x
    return _maxima(_maxima(x, 2, like.size(2), 1 << octaves), 3, like.size(3), 1 << octaves)


def _maxima(x: Tensor, axis: int, size: int, ratio: int) -> Tensor:
    """Adaptive max pooling, which ONNX lacks. The axis is at most `ratio` times `size`."""
    cells = torch.arange(size + 1, device=x.device)
    edges = cells * torch.arange(x.size(axis) + 1, device=x.device)[-1:]  # a size itself would be copied to a GPU
    first = torch.div(edges[:-1], cells[-1:], rounding_mode="trunc")
    last = torch.div(edges[1:] - 1, cells[-1:], rounding_mode="trunc")
    result = x.index_select(axis, first)
    for step in range(1, ratio + 1):
        result = torch.maximum(result, x.index_select(axis, torch.minimum(first + step, last)))
    return result
