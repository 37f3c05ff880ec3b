"""The Swin transformer (Liu et al., 2021)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import Permute

from ...head.layers import freeze
from .staged import Staged, drop_rates
from .windows import WindowBlock, distances


class _Positions(nn.Module):
    index: Tensor

    def __init__(self, side: int, heads: int) -> None:
        super().__init__()
        self.relative_position_bias_table = nn.Parameter(torch.zeros((2 * side - 1) ** 2, heads))
        index = distances(side)[:, None, :, None] * (2 * side - 1) + distances(side)[None, :, None, :]
        self.register_buffer("index", index.reshape(side**2, side**2), persistent=False)

    def forward(self, query: Tensor) -> Tensor:
        return self.relative_position_bias_table[self.index].permute(2, 0, 1)


class _Patches(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.projection, self.norm = nn.Conv2d(3, width, 4, 4), nn.LayerNorm(width)

    def forward(self, images: Tensor) -> Tensor:
        # Three zeros complete the last patch, and make no further one.
        patches: Tensor = self.norm(self.projection(functional.pad(images, [0, 3, 0, 3])).permute(0, 2, 3, 1))
        return patches


class _Merge(nn.Module):
    """Makes one pixel of four. Their features are in the order of the channels, or else of the columns."""

    def __init__(self, width: int, by_channel: bool) -> None:
        super().__init__()
        self.order = [0, 1, 3, 5, 2, 4] if by_channel else [0, 1, 3, 4, 2, 5]
        self.norm, self.reduction = nn.LayerNorm(4 * width), nn.Linear(4 * width, 2 * width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        images, height, width, channels = x.shape
        down, across = (height + 1) // 2, (width + 1) // 2
        x = functional.pad(x, [0, 0, 0, 2 * across - width, 0, 2 * down - height])
        x = x.reshape(images, down, 2, across, 2, channels).permute(self.order)
        merged: Tensor = self.reduction(self.norm(x.flatten(3)))
        return merged


def swin(
    width: int,
    depths: Sequence[int],
    heads: Sequence[int],
    side: int,
    outputs: Sequence[int],
    *,
    merges_by_channel: bool,
    drop_path: float,
    frozen: int,
    **options: Any,
) -> Staged:
    """`frozen` parts do not train, counting the patches and then the stages. `options` are `WindowBlock`'s."""
    widths, stages = [width << index for index in range(len(depths))], []
    for own, count, rates in zip(widths, heads, drop_rates(drop_path, depths), strict=True):
        blocks = (
            WindowBlock(own, count, side, index % 2 * (side // 2), _Positions(side, count), drop_path=rate, **options)
            for index, rate in enumerate(rates)
        )
        stages.append(nn.Sequential(*blocks))
    shrinks = [_Patches(width), *(_Merge(own, merges_by_channel) for own in widths[:-1])]
    freeze(*shrinks[:frozen], *stages[: max(frozen - 1, 0)])
    norms = [nn.Sequential(nn.LayerNorm(own), Permute([0, 3, 1, 2])) for own in widths]
    return Staged(shrinks, stages, norms, widths, outputs)
