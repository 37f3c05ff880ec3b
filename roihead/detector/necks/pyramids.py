"""Feature pyramids. Each takes the `channels` of its input maps, and returns `levels` maps of `width` channels."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...head.layers import DEFAULT_STYLE, Style


class FPN(nn.Module):
    """The feature pyramid network of Lin et al. (2017).

    Args:
        first: the index of the finest input map to use. Finer maps are ignored.
        has_bottom_up: whether a bottom-up path follows the top-down path, as in PAFPN (Liu et al., 2018).
        style: the type of convolution and norm.
    """

    def __init__(
        self,
        channels: Sequence[int],
        width: int,
        levels: int,
        style: Style,
        first: int = 0,
        has_bottom_up: bool = False,
    ) -> None:
        super().__init__()
        self.first = first
        self.channels = [width] * levels
        in_widths = channels[first:]
        self.inner_blocks = nn.ModuleList(
            style.block(in_width, width, kernel_size=1, relu=False) for in_width in in_widths
        )
        self.layer_blocks = nn.ModuleList(style.block(width, width, relu=False) for _ in in_widths)
        bottom_up_steps = len(in_widths) - 1 if has_bottom_up else 0
        self.downsample_convs = nn.ModuleList(
            style.block(width, width, kernel_size=3, stride=2, relu=False) for _ in range(bottom_up_steps)
        )
        self.pafpn_convs = nn.ModuleList(style.block(width, width, relu=False) for _ in range(bottom_up_steps))

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        maps = [block(inputs[self.first + level]) for level, block in enumerate(self.inner_blocks)]
        # The top-down path: from the coarsest map on, enlarge each map and add it to the next finer map.
        for level in range(len(maps) - 1, 0, -1):
            maps[level - 1] = maps[level - 1] + functional.interpolate(maps[level], maps[level - 1].shape[2:])
        maps = [block(maps[level]) for level, block in enumerate(self.layer_blocks)]

        # The bottom-up path, whose lists are empty in a plain FPN.
        for level, block in enumerate(self.downsample_convs):
            maps[level + 1] = maps[level + 1] + block(maps[level])
        for level, block in enumerate(self.pafpn_convs):
            maps[level + 1] = block(maps[level + 1])
        return _add_coarser_levels(maps, len(self.channels))


def _add_coarser_levels(maps: list[Tensor], levels: int) -> list[Tensor]:
    """Appends coarser maps until there are `levels` maps. Each takes every other pixel of the map before it."""
    for _ in range(levels - len(maps)):
        maps.append(functional.max_pool2d(maps[-1], kernel_size=1, stride=2))
    return maps


class HRFPN(nn.Module):
    """HRNet's pyramid: joins all maps at the size of the finest map, and average-pools the result for each level."""

    def __init__(self, channels: Sequence[int], width: int, levels: int) -> None:
        super().__init__()
        self.channels = [width] * levels
        self.reduction_conv = DEFAULT_STYLE.block(sum(channels), width, kernel_size=1, relu=False)
        self.layer_blocks = nn.ModuleList(DEFAULT_STYLE.block(width, width, relu=False) for _ in range(levels))

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        upsampled = [inputs[0]]
        for feature_map in inputs[1:]:
            upsampled.append(functional.interpolate(feature_map, inputs[0].shape[2:], mode="bilinear"))
        x = self.reduction_conv(torch.cat(upsampled, dim=1))
        maps: list[Tensor] = []
        for level, block in enumerate(self.layer_blocks):
            if level > 0:
                x = functional.avg_pool2d(x, 2)
            maps.append(block(x))
        return maps


class SimplePyramid(nn.Module):
    """ViTDet's pyramid, which resizes its one input map by each of `scales`.

    A scale is 4, 2, 1 or 0.5. `style` must have a norm.
    """

    def __init__(self, channels: Sequence[int], width: int, levels: int, style: Style, scales: Sequence[float]) -> None:
        super().__init__()
        assert style.norm is not None
        [in_width] = channels
        self.channels = [width] * levels
        self.simfp = nn.ModuleList()
        for scale in scales:
            layers = nn.Sequential()
            if scale < 1:
                layers.append(nn.MaxPool2d(2))
            # Each doubling of the size halves the channels.
            if scale > 1:
                layers.append(nn.ConvTranspose2d(in_width, in_width // 2, 2, stride=2))
            if scale > 2:
                layers.append(style.norm(in_width // 2))
                layers.append(nn.GELU())
                layers.append(nn.ConvTranspose2d(in_width // 2, in_width // 4, 2, stride=2))
            resized_width = int(in_width / max(scale, 1))
            layers.append(style.block(resized_width, width, kernel_size=1, relu=False))
            layers.append(style.block(width, width, relu=False))
            self.simfp.append(layers)

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        return _add_coarser_levels([layers(inputs[0]) for layers in self.simfp], len(self.channels))
