"""The plain layers that other libraries' backbones, necks and heads are made of."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

Norm = Callable[[int], nn.Module]


class FixedBatchNorm(nn.BatchNorm2d):
    """Uses its stored statistics in training too. Unlike a BatchNorm left in eval mode, it stays so once scripted."""

    is_fixed = True  # so that a head with such layers trains on padding

    def forward(self, input: Tensor) -> Tensor:
        return functional.batch_norm(input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)


def fix_statistics(module: nn.Module) -> None:
    for layer in module.modules():
        if type(layer) is nn.BatchNorm2d:
            layer.__class__ = FixedBatchNorm


def freeze(*modules: nn.Module) -> None:
    for module in modules:
        fix_statistics(module.requires_grad_(False))


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over the channels of [B, C, H, W]."""

    def forward(self, input: Tensor) -> Tensor:
        x = functional.layer_norm(input.permute(0, 2, 3, 1), self.normalized_shape, self.weight, self.bias, self.eps)
        return x.permute(0, 3, 1, 2)


class ConvBlock(nn.Sequential):
    """A convolution with any norm and ReLU. Each library has its own names for those."""


@dataclass(frozen=True)
class Style:
    """The kind of a part's convolutions and norms. `conv` is called as `nn.Conv2d` is."""

    norm: Norm | None = None
    conv: Callable[..., nn.Module] = nn.Conv2d

    def block(self, in_width: int, width: int, size: int = 3, stride: int = 1, relu: bool = True) -> ConvBlock:
        conv = self.conv(in_width, width, size, stride, (size - 1) // 2, bias=self.norm is None)
        return ConvBlock(conv, *([self.norm(width)] if self.norm else []), *[nn.ReLU(inplace=True)] * relu)

    def blocks(self, in_width: int, widths: Sequence[int], size: int = 3) -> nn.Sequential:
        inputs = [in_width, *widths]
        return nn.Sequential(*(self.block(inputs[index], width, size) for index, width in enumerate(widths)))

    def residual_blocks(self, width: int, convolutions: int) -> nn.Sequential:
        return nn.Sequential(*(_Residual(width, self) for _ in range(convolutions // 2)))


PLAIN = Style()


class _Residual(nn.Module):
    """Two convolutions beside a shortcut, with no ReLU after their sum."""

    def __init__(self, width: int, style: Style) -> None:
        super().__init__()
        self.first, self.second = style.block(width, width), style.block(width, width, relu=False)

    def forward(self, x: Tensor) -> Tensor:
        summed: Tensor = x + self.second(self.first(x))
        return summed


class ConvFcLayers(nn.Module):
    """A box head: convolutions, and then linear layers with ReLUs. With no `size`, it averages in between."""

    def __init__(
        self,
        channels: int,
        size: Sequence[int] | None,
        widths: Sequence[int] = (),
        fc_widths: Sequence[int] = (),
        style: Style = PLAIN,
    ) -> None:
        super().__init__()
        self.convs = style.blocks(channels, widths)
        self.pool: Any = nn.Identity() if size else nn.AdaptiveAvgPool2d(1)
        features = [[channels, *widths][-1] * math.prod(size or ()), *fc_widths]
        self.fcs = nn.ModuleList(nn.Linear(features[i], width) for i, width in enumerate(fc_widths))
        self.out_features = features[-1]

    def forward(self, pooled: Tensor) -> Tensor:
        x: Tensor = self.pool(self.convs(pooled)).flatten(1)
        for layer in self.fcs:
            x = functional.relu(layer(x))
        return x
