"""The necks of Hybrid Task Cascade (HTC) and SCNet, which each append one map to the pyramid's maps.

The pooler `WithContext` in head/branches/hybrid.py reads the appended maps. Each neck takes `channels`, the number of
channels of each input map, and `layers`, a function that makes the neck's convolutions from a number of channels.
"""

from collections.abc import Callable, Sequence

from torch import Tensor, nn
from torch.nn import functional

from ...head.layers import Style


class Semantic(nn.Module):
    """Appends HTC's semantic map, which fuses all maps after resizing them to the size of `maps[level]`."""

    def __init__(self, channels: Sequence[int], level: int, layers: Callable[[int], nn.Module], style: Style) -> None:
        super().__init__()
        width = channels[0]
        self.level = level
        self.channels = [*channels, width]
        self.lateral_convs = nn.ModuleList(style.block(width, width, kernel_size=1) for _ in channels)
        self.convs = layers(width)
        self.conv_embedding = style.block(width, width, kernel_size=1)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        size = maps[self.level].shape[2:]
        fused = maps[0].new_zeros(1)  # broadcasts to the size of the first term
        for level, lateral_conv in enumerate(self.lateral_convs):
            feature_map = maps[level]
            if level != self.level:
                feature_map = functional.interpolate(feature_map, size, mode="bilinear", align_corners=True)
            fused = fused + lateral_conv(feature_map)
        return maps + [self.conv_embedding(self.convs(fused))]  # noqa: RUF005, since TorchScript has no `*`


class GlobalContextNeck(nn.Module):
    """Appends SCNet's map of global context, made from the map at `level`."""

    def __init__(self, channels: Sequence[int], level: int, layers: Callable[[int], nn.Module]) -> None:
        super().__init__()
        width = channels[0]
        self.level = level
        self.channels = [*channels, width]
        self.convs = layers(width)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        return maps + [self.convs(maps[self.level])]  # noqa: RUF005
