"""The structure that Swin and ConvNeXt share, and ConvNeXt (Liu et al., 2022), from timm's blocks."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...head.layers import ChannelNorm, freeze
from ..backbone import from_timm

_CONVNEXT_EPS = 1e-6


class Staged(nn.Module):
    """A backbone whose stages each shrink the map and then run blocks on it.

    Args:
        shrinks: for each stage, the layers that downsample its input.
        stages: for each stage, its blocks.
        norms: for each stage, a norm for the map that is returned. The next stage gets the map without this norm.
        widths: for each stage, its number of channels.
        outputs: the indices of the stages whose maps are returned.
    """

    def __init__(
        self,
        shrinks: Sequence[nn.Module],
        stages: Sequence[nn.Module],
        norms: Sequence[nn.Module],
        widths: Sequence[int],
        outputs: Sequence[int],
    ) -> None:
        super().__init__()
        self.shrinks = nn.ModuleList(shrinks)
        self.stages = nn.ModuleList(stages)
        # A stage that is not an output needs no norm. Identity keeps the list aligned with the stages.
        self.norms = nn.ModuleList(norm if index in outputs else nn.Identity() for index, norm in enumerate(norms))
        self.outputs = list(outputs)
        self.channels = [widths[index] for index in outputs]

    def forward(self, images: Tensor) -> list[Tensor]:
        x = images
        maps: list[Tensor] = []
        for shrink, stage, norm in zip(self.shrinks, self.stages, self.norms):  # noqa: B905, for TorchScript
            x = stage(shrink(x))
            maps.append(norm(x))
        return [maps[index] for index in self.outputs]


def drop_path_rates(last_rate: float, depths: Sequence[int]) -> list[list[float]]:
    """Returns how often training skips each block of each stage. The rate rises linearly from 0."""
    rates = torch.linspace(0, last_rate, sum(depths), device="cpu")
    return [stage_rates.tolist() for stage_rates in rates.split(list(depths))]


def convnext(
    depths: Sequence[int], widths: Sequence[int], outputs: Sequence[int], scale: float, drop_path: float, frozen: int
) -> Staged:
    """Builds a ConvNeXt.

    Args:
        depths, widths: the number of blocks, and of channels, in each stage.
        outputs: the indices of the stages whose maps are returned.
        scale: the initial value of each block's layer scale, or 0 for no layer scale.
        drop_path: the probability that training skips the last block. See `drop_path_rates`.
        frozen: how many of the first stages do not train.
    """
    make_block = from_timm("models.convnext", "ConvNeXt").ConvNeXtBlock
    shrinks = [nn.Sequential(nn.Conv2d(3, widths[0], 4, stride=4), ChannelNorm(widths[0], _CONVNEXT_EPS))]
    for in_width, width in itertools.pairwise(widths):
        shrinks.append(nn.Sequential(ChannelNorm(in_width, _CONVNEXT_EPS), nn.Conv2d(in_width, width, 2, stride=2)))
    stages = []
    for width, rates in zip(widths, drop_path_rates(drop_path, depths), strict=True):
        blocks = [make_block(width, ls_init_value=scale or None, drop_path=rate) for rate in rates]
        stages.append(nn.Sequential(*blocks))
    freeze(*shrinks[:frozen], *stages[:frozen])
    norms = [ChannelNorm(width, _CONVNEXT_EPS) for width in widths]
    return Staged(shrinks, stages, norms, widths, outputs)
