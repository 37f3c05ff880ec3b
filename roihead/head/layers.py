"""The plain layers that other libraries' backbones, necks and heads are made of."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn import functional

Norm = Callable[[int], nn.Module]  # makes a normalisation layer for this many channels


class FixedBatchNorm(nn.BatchNorm2d):
    """A BatchNorm that uses its stored statistics in training too.

    A script's `train()` would switch an ordinary BatchNorm back to batch statistics, but has no effect on this class.
    """

    def forward(self, input: Tensor) -> Tensor:
        return functional.batch_norm(input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)


def fix_statistics(module: nn.Module) -> None:
    """Turns each `BatchNorm2d` within `module` into a `FixedBatchNorm`, in place."""
    for layer in module.modules():
        if type(layer) is nn.BatchNorm2d:
            layer.__class__ = FixedBatchNorm


def freeze(*modules: nn.Module) -> None:
    """Keeps training from changing the parameters and the BatchNorm statistics of these modules."""
    for module in modules:
        module.requires_grad_(False)
        fix_statistics(module)


def kaiming_init(module: nn.Module) -> None:
    """Initialises each convolution with a bias as torchvision does in its mask and keypoint heads."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d) and layer.bias is not None:
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
            nn.init.zeros_(layer.bias)


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over the channels of [B, C, H, W]."""

    def forward(self, input: Tensor) -> Tensor:
        x = functional.layer_norm(input.permute(0, 2, 3, 1), self.normalized_shape, self.weight, self.bias, self.eps)
        return x.permute(0, 3, 1, 2)


class ConvBlock(nn.Sequential):
    """A convolution, followed by an optional norm and an optional ReLU. The converters find these by their class."""


@dataclass(frozen=True)
class Style:
    """A choice of convolution type and norm type, with methods that build blocks from the two.

    Attributes:
        norm: makes the norm layer that follows each convolution. With None, the convolution has a bias instead.
        conv: makes a convolution from the arguments of `nn.Conv2d`.
    """

    norm: Norm | None = None
    conv: Callable[..., nn.Module] = nn.Conv2d

    def block(self, in_width: int, width: int, kernel_size: int = 3, stride: int = 1, relu: bool = True) -> ConvBlock:
        """Makes one block from `in_width` to `width` channels, padded so that a stride of 1 keeps the size."""
        padding = (kernel_size - 1) // 2
        layers = [self.conv(in_width, width, kernel_size, stride, padding, bias=self.norm is None)]
        if self.norm is not None:
            layers.append(self.norm(width))
        if relu:
            layers.append(nn.ReLU(inplace=True))
        return ConvBlock(*layers)

    def blocks(self, in_width: int, widths: Sequence[int], kernel_size: int = 3) -> nn.Sequential:
        """Makes a chain with one block for each of `widths`."""
        blocks = nn.Sequential()
        for block_in_width, width in itertools.pairwise([in_width, *widths]):
            blocks.append(self.block(block_in_width, width, kernel_size))
        return blocks

    def residual_blocks(self, width: int, convolutions: int) -> nn.Sequential:
        """Makes a chain of residual blocks with this many `convolutions` in all. Each block has two."""
        return nn.Sequential(*(_Residual(width, self) for _ in range(convolutions // 2)))


# `DEFAULT_STYLE.block(...)` makes an ordinary `nn.Conv2d` with a bias and a ReLU, and no norm layer.
DEFAULT_STYLE = Style()


class _Residual(nn.Module):
    """Two convolutions beside a shortcut, with no ReLU after their sum."""

    def __init__(self, width: int, style: Style) -> None:
        super().__init__()
        self.first = style.block(width, width)
        self.second = style.block(width, width, relu=False)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = x + self.second(self.first(x))
        return output


class ConvFcLayers(nn.Module):
    """A box head of convolutions, and then linear layers with ReLUs.

    Args:
        size: the height and width of the pooled features. With None, the convolutions' output is averaged over its
            height and width before the linear layers.
        widths, fc_widths: the outputs of each convolution, and of each linear layer.
        channels: the number of channels of the pooled features.
        style: the type of convolution and norm. By default ordinary convolutions with no norm.
    """

    def __init__(
        self,
        channels: int,
        size: Sequence[int] | None,
        widths: Sequence[int] = (),
        fc_widths: Sequence[int] = (),
        style: Style = DEFAULT_STYLE,
    ) -> None:
        super().__init__()
        self.convs = style.blocks(channels, widths)
        # With a `size`, the whole map is flattened. Without a `size`, each channel is first averaged.
        self.pool = nn.Identity() if size else nn.AdaptiveAvgPool2d(1)
        features = widths[-1] if widths else channels
        if size:
            features *= math.prod(size)
        self.fcs = nn.ModuleList()
        for width in fc_widths:
            self.fcs.append(nn.Linear(features, width))
            features = width
        self.out_features = features

    def forward(self, pooled: Tensor) -> Tensor:
        x: Tensor = self.pool(self.convs(pooled)).flatten(1)
        for layer in self.fcs:
            x = functional.relu(layer(x))
        return x
