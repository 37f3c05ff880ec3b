"""The maps that HTC and SCNet add after the pyramid's, for their poolers. `layers` makes convolutions for a width."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn
from torch.nn import functional

from ...head.layers import Style


class Semantic(nn.Module):
    """Fuses the maps at the size of the one at `level`."""

    def __init__(self, channels: Sequence[int], level: int, layers: Callable[[int], nn.Module], style: Style) -> None:
        super().__init__()
        self.level, self.channels, width = level, [*channels, channels[0]], channels[0]
        self.lateral_convs = nn.ModuleList(style.block(width, width, 1) for _ in channels)
        self.convs, self.conv_embedding = layers(width), style.block(width, width, 1)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        size, x = maps[self.level].shape[2:], maps[0].new_zeros(1)
        for level, block in enumerate(self.lateral_convs):
            if level == self.level:
                x = x + block(maps[level])
            else:
                x = x + block(functional.interpolate(maps[level], size, mode="bilinear", align_corners=True))
        return maps + [self.conv_embedding(self.convs(x))]  # noqa: RUF005, since TorchScript has no `*`


class WholeImage(nn.Module):
    """From the map at `level`."""

    def __init__(self, channels: Sequence[int], level: int, layers: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.level, self.channels, self.convs = level, [*channels, channels[0]], layers(channels[0])

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        return maps + [self.convs(maps[self.level])]  # noqa: RUF005
