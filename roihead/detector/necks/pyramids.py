"""Feature pyramids. `levels` is how many maps one gives, and `width` their channels."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...head.layers import PLAIN, Style


class FPN(nn.Module):
    """Lin et al. (2017), on the maps from `first`. With `climbs` it is a PAFPN (Liu et al., 2018)."""

    def __init__(
        self, channels: Sequence[int], width: int, levels: int, style: Style, first: int = 0, climbs: bool = False
    ) -> None:
        super().__init__()
        self.first, self.channels, taken = first, [width] * levels, channels[first:]
        self.inner_blocks = nn.ModuleList(style.block(own, width, 1, relu=False) for own in taken)
        self.layer_blocks = nn.ModuleList(style.block(width, width, relu=False) for _ in taken)
        steps = range((len(taken) - 1) * climbs)
        self.downsample_convs = nn.ModuleList(style.block(width, width, 3, 2, relu=False) for _ in steps)
        self.pafpn_convs = nn.ModuleList(style.block(width, width, relu=False) for _ in steps)

    def forward(self, given: list[Tensor]) -> list[Tensor]:
        maps = [block(given[self.first + level]) for level, block in enumerate(self.inner_blocks)]
        for level in range(len(maps) - 1, 0, -1):
            maps[level - 1] = maps[level - 1] + functional.interpolate(maps[level], maps[level - 1].shape[2:])
        maps = [block(maps[level]) for level, block in enumerate(self.layer_blocks)]
        for level, block in enumerate(self.downsample_convs):
            maps[level + 1] = maps[level + 1] + block(maps[level])
        for level, block in enumerate(self.pafpn_convs):
            maps[level + 1] = block(maps[level + 1])
        return _subsampled(maps, len(self.channels))


def _subsampled(maps: list[Tensor], levels: int) -> list[Tensor]:
    for _ in range(levels - len(maps)):
        maps.append(functional.max_pool2d(maps[-1], 1, 2))
    return maps


class HRFPN(nn.Module):
    """HRNet's: it joins all maps at the finest one's size, and averages that down to each level."""

    def __init__(self, channels: Sequence[int], width: int, levels: int) -> None:
        super().__init__()
        self.channels = [width] * levels
        self.reduction_conv = PLAIN.block(sum(channels), width, 1, relu=False)
        self.layer_blocks = nn.ModuleList(PLAIN.block(width, width, relu=False) for _ in range(levels))

    def forward(self, given: list[Tensor]) -> list[Tensor]:
        wide = [functional.interpolate(own, given[0].shape[2:], mode="bilinear") for own in given[1:]]
        x = self.reduction_conv(torch.cat(given[:1] + wide, dim=1))
        maps: list[Tensor] = []
        for level, block in enumerate(self.layer_blocks):
            x = functional.avg_pool2d(x, 2) if level > 0 else x
            maps.append(block(x))
        return maps


class SimplePyramid(nn.Module):
    """ViTDet's, from one map. `scales` are of 4, 2, 1 and 0.5."""

    def __init__(self, channels: Sequence[int], width: int, levels: int, style: Style, scales: Sequence[float]) -> None:
        super().__init__()
        assert style.norm is not None
        self.channels, self.simfp, [wide] = [width] * levels, nn.ModuleList(), channels
        for scale in scales:
            layers: list[nn.Module] = [nn.MaxPool2d(2)] * (scale < 1)
            if scale > 1:
                layers += [nn.ConvTranspose2d(wide, wide // 2, 2, 2)]
            if scale > 2:
                layers += [style.norm(wide // 2), nn.GELU(), nn.ConvTranspose2d(wide // 2, wide // 4, 2, 2)]
            narrow = style.block(int(wide / max(scale, 1)), width, 1, relu=False)
            self.simfp.append(nn.Sequential(*layers, narrow, style.block(width, width, relu=False)))

    def forward(self, given: list[Tensor]) -> list[Tensor]:
        return _subsampled([layers(given[0]) for layers in self.simfp], len(self.channels))
