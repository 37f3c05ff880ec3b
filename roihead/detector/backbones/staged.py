"""The plan that Swin and ConvNeXt share, and ConvNeXt (Liu et al., 2022), from timm's blocks."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...head.layers import ChannelNorm, freeze
from ..backbone import from_timm


class Staged(nn.Module):
    """Each stage has a layer that shrinks the map, its blocks and, if it gives its map, a norm of its own."""

    def __init__(
        self,
        shrinks: Sequence[nn.Module],
        stages: Sequence[nn.Module],
        norms: Sequence[nn.Module],
        widths: Sequence[int],
        outputs: Sequence[int],
    ) -> None:
        super().__init__()
        self.shrinks, self.stages = nn.ModuleList(shrinks), nn.ModuleList(stages)
        self.norms = nn.ModuleList(norm if index in outputs else nn.Identity() for index, norm in enumerate(norms))
        self.outputs, self.channels = list(outputs), [widths[index] for index in outputs]

    def forward(self, images: Tensor) -> list[Tensor]:
        x = images
        maps: list[Tensor] = []
        for shrink, stage, norm in zip(self.shrinks, self.stages, self.norms):  # noqa: B905, for TorchScript
            x = stage(shrink(x))
            maps.append(norm(x))
        return [maps[index] for index in self.outputs]


def drop_rates(last: float, depths: Sequence[int]) -> list[list[float]]:
    """How often training skips each block of each stage."""
    return [part.tolist() for part in torch.linspace(0, last, sum(depths), device="cpu").split(list(depths))]


def convnext(
    depths: Sequence[int], widths: Sequence[int], outputs: Sequence[int], scale: float, drop_path: float, frozen: int
) -> Staged:
    block = from_timm("models.convnext", "ConvNeXt").ConvNeXtBlock
    shrinks = [nn.Sequential(nn.Conv2d(3, widths[0], 4, 4), ChannelNorm(widths[0], 1e-6))]
    for before, width in itertools.pairwise(widths):
        shrinks.append(nn.Sequential(ChannelNorm(before, 1e-6), nn.Conv2d(before, width, 2, 2)))
    stages = [
        nn.Sequential(*(block(width, ls_init_value=scale or None, drop_path=rate) for rate in rates))
        for width, rates in zip(widths, drop_rates(drop_path, depths), strict=True)
    ]
    freeze(*shrinks[:frozen], *stages[:frozen])
    return Staged(shrinks, stages, [ChannelNorm(width, 1e-6) for width in widths], widths, outputs)
