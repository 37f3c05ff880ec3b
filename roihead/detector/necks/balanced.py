"""Libra R-CNN's neck (Pang et al., 2019), which adds a refined mean of all levels to each level."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...head.layers import DEFAULT_STYLE, Style


class _NonLocal(nn.Module):
    """Attention from every pixel to every pixel (Wang et al., 2018)."""

    def __init__(self, width: int, style: Style) -> None:
        super().__init__()
        self.g = DEFAULT_STYLE.block(width, width, kernel_size=1, relu=False)
        self.theta = DEFAULT_STYLE.block(width, width, kernel_size=1, relu=False)
        self.phi = DEFAULT_STYLE.block(width, width, kernel_size=1, relu=False)
        self.conv_out = style.block(width, width, kernel_size=1, relu=False)

    def forward(self, x: Tensor) -> Tensor:
        queries = self.theta(x).flatten(2)
        keys = self.phi(x).flatten(2)
        values = self.g(x).flatten(2)
        weights = (queries.transpose(1, 2) @ keys).softmax(2)
        result: Tensor = x + self.conv_out((values @ weights.transpose(1, 2)).reshape_as(x))
        return result


class Balanced(nn.Module):
    """Resizes all maps to one size, averages them, refines the mean, and adds the result to every map.

    Args:
        channels: the number of channels of each map. The numbers must be equal.
        level: the index of the map whose size the mean has.
        refine: "non_local" for attention, "conv" for a 3 by 3 convolution, or None to use the mean as it is.
        style: the type of convolution and norm in the refinement.
    """

    def __init__(self, channels: Sequence[int], level: int, refine: str | None, style: Style) -> None:
        super().__init__()
        self.channels = list(channels)
        self.level = level
        width = channels[0]
        if refine == "non_local":
            self.refine: nn.Module = _NonLocal(width, style)
        elif refine == "conv":
            self.refine = style.block(width, width)
        else:
            self.refine = nn.Identity()

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        resized = [_resize(maps[level], maps[self.level], self.level - level) for level in range(len(maps))]
        mean = self.refine(torch.stack(resized).mean(0))
        return [maps[level] + _resize(mean, maps[level], level - self.level) for level in range(len(maps))]


def _resize(x: Tensor, target: Tensor, levels_coarser: int) -> Tensor:
    """Resizes a map to the size of `target`: up by nearest neighbours, or down by max pooling.

    `levels_coarser` is the level of `target` minus the level of `x`. Each level halves the size.
    """
    if levels_coarser == 0:
        return x
    if levels_coarser < 0:
        return functional.interpolate(x, target.shape[2:])
    max_ratio = 1 << levels_coarser  # 2**levels_coarser, which would be a float in TorchScript
    x = _adaptive_max_pool(x, axis=2, size=target.size(2), max_ratio=max_ratio)
    return _adaptive_max_pool(x, axis=3, size=target.size(3), max_ratio=max_ratio)


def _adaptive_max_pool(x: Tensor, axis: int, size: int, max_ratio: int) -> Tensor:
    """Pools one axis to `size` bins, with ops that ONNX has. The axis is at most `max_ratio` times as long."""
    # Both sizes are made as tensors on the device, since an exported size would be copied to the GPU at every run.
    bin_edges = torch.arange(size + 1, device=x.device)
    output_size = bin_edges[-1:]
    input_size = torch.arange(x.size(axis) + 1, device=x.device)[-1:]

    # Bin i spans the pixels from floor(i * input_size / output_size) to just before the next bin's exact start.
    scaled_edges = bin_edges * input_size
    first_pixel = torch.div(scaled_edges[:-1], output_size, rounding_mode="trunc")
    last_pixel = torch.div(scaled_edges[1:] - 1, output_size, rounding_mode="trunc")
    # Step through all bins at once. A bin that has run out of pixels repeats its last, which keeps its maximum.
    result = x.index_select(axis, first_pixel)
    for step in range(1, max_ratio + 1):
        pixel = torch.minimum(first_pixel + step, last_pixel)
        result = torch.maximum(result, x.index_select(axis, pixel))
    return result
