"""The Swin transformer (Liu et al., 2021)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import Permute

from ...head.layers import freeze
from .staged import Staged, drop_path_rates
from .windows import WindowBlock, relative_position_index


class _RelativePositionBias(nn.Module):
    """A learnt attention bias for each head, and for each offset between two pixels of a window."""

    index: Tensor

    def __init__(self, side: int, heads: int) -> None:
        super().__init__()
        offsets_per_axis = 2 * side - 1
        self.relative_position_bias_table = nn.Parameter(torch.zeros(offsets_per_axis**2, heads))
        axis_index = relative_position_index(side)
        # [query row, query column, key row, key column]
        index = axis_index[:, None, :, None] * offsets_per_axis + axis_index[None, :, None, :]
        self.register_buffer("index", index.reshape(side**2, side**2), persistent=False)

    def forward(self, query: Tensor) -> Tensor:
        return self.relative_position_bias_table[self.index].permute(2, 0, 1)


class _PatchEmbedding(nn.Module):
    """Turns images [B, 3, H, W] into a vector for each patch of 4 by 4 pixels, channels last."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.projection = nn.Conv2d(3, width, 4, stride=4)
        self.norm = nn.LayerNorm(width)

    def forward(self, images: Tensor) -> Tensor:
        # Three more rows and columns complete any partial patch at the edge, and are too few to make an extra patch.
        padded = functional.pad(images, [0, 3, 0, 3])
        patches: Tensor = self.norm(self.projection(padded).permute(0, 2, 3, 1))
        return patches


class _PatchMerging(nn.Module):
    """Merges each 2 by 2 pixels of [B, H, W, C] into one, with twice the channels.

    The four pixels' features are ordered by channel, row and column if `by_channel`, and else by column, row and
    channel.
    """

    def __init__(self, width: int, by_channel: bool) -> None:
        super().__init__()
        # `forward` permutes the axes [B, H / 2, row in the 2 by 2, W / 2, column in the 2 by 2, C] into this order.
        self.order = [0, 1, 3, 5, 2, 4] if by_channel else [0, 1, 3, 4, 2, 5]
        self.norm = nn.LayerNorm(4 * width)
        self.reduction = nn.Linear(4 * width, 2 * width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        batch_size, height, width, channels = x.shape
        new_height = (height + 1) // 2
        new_width = (width + 1) // 2
        # Make the height and width even. `pad` takes (before, after) pairs for the channels, columns and rows.
        x = functional.pad(x, [0, 0, 0, 2 * new_width - width, 0, 2 * new_height - height])
        x = x.reshape(batch_size, new_height, 2, new_width, 2, channels).permute(self.order)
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
    """Builds a Swin transformer.

    Args:
        width: the number of channels in the first stage. Each later stage has twice the channels of the stage before.
        depths, heads: the numbers of blocks and of attention heads in each stage.
        side: the side of a window, in pixels of the map.
        outputs: the indices of the stages whose maps are returned.
        frozen: how many of the first parts do not train. The patch embedding is the first part, and each stage is one
            more.
        options: further keyword arguments of `WindowBlock`.
        merges_by_channel: the order of the features when patches are merged, which differs between libraries. See
            `_PatchMerging`.
        drop_path: the probability that training skips the last block. See `drop_path_rates`.
    """
    widths = [width * 2**index for index in range(len(depths))]
    stages = []
    for stage_width, num_heads, rates in zip(widths, heads, drop_path_rates(drop_path, depths), strict=True):
        stage = nn.Sequential()
        for index, rate in enumerate(rates):
            shift = side // 2 if index % 2 == 1 else 0  # every second block shifts by half a window
            positions = _RelativePositionBias(side, num_heads)
            stage.append(WindowBlock(stage_width, num_heads, side, shift, positions, drop_path=rate, **options))
        stages.append(stage)

    shrinks: list[nn.Module] = [_PatchEmbedding(width)]
    shrinks.extend(_PatchMerging(stage_width, merges_by_channel) for stage_width in widths[:-1])
    freeze(*shrinks[:frozen], *stages[: max(frozen - 1, 0)])
    norms = [nn.Sequential(nn.LayerNorm(stage_width), Permute([0, 3, 1, 2])) for stage_width in widths]
    return Staged(shrinks, stages, norms, widths, outputs)
