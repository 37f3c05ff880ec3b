"""ResNet, and what shares its plan: ResNeXt, RegNet, Res2Net and ResNeSt."""

import collections
import dataclasses
import math
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock
from torchvision.ops import SqueezeExcitation

from ...head.layers import Style, fix_statistics, freeze
from ..backbone import from_timm

DEPTHS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}
DEPTHS[200] = 3, 24, 36, 3

Extras = Mapping[str, Callable[[int], nn.Module]]  # layers by name, each made for a width


class Bottleneck(nn.Module):
    """torchvision's, with any widths and convolutions, and with room for more layers."""

    def __init__(self, in_width: int, stride: int, shortcut: nn.Module | None, stage: "Stage") -> None:
        super().__init__()
        conv, norm, inner = stage.style.conv, stage.norm, stage.inner
        first, second = (stride, 1) if stage.stride_first else (1, stride)
        self.conv1, self.bn1 = conv(in_width, inner, 1, first, bias=False), norm(inner)
        middle = stage.middle or conv
        self.conv2 = middle(inner, inner, 3, second, stage.dilation, stage.dilation, stage.groups, bias=False)
        self.bn2 = norm(inner)
        self.inside = nn.Sequential(OrderedDict((name, make(inner)) for name, make in stage.inside.items()))
        if squeezed := round(in_width * stage.squeeze):
            self.inside.add_module("se", SqueezeExcitation(inner, squeezed))
        self.conv3, self.bn3 = conv(inner, stage.width, 1, bias=False), norm(stage.width)
        self.after = nn.Sequential(OrderedDict((name, make(stage.width)) for name, make in stage.after.items()))
        self.downsample = shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.summed(x).relu_()

    def summed(self, x: Tensor) -> Tensor:
        inner = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())).relu_()
        summed: Tensor = self.after(self.bn3(self.conv3(self.inside(inner)))) + self.downsample(x)
        return summed


def basic_block(in_width: int, stride: int, shortcut: nn.Module | None, stage: "Stage") -> Any:
    return BasicBlock(in_width, stage.width, stride, shortcut, norm_layer=stage.norm)


def res2net_block(in_width: int, stride: int, shortcut: nn.Module | None, stage: "Stage", scales: int) -> Any:
    """`stage.inner` is the width of one scale."""
    planes, make = stage.width // 4, from_timm("models.res2net", "Res2Net").Bottle2neck
    options = {"scale": scales, "dilation": stage.dilation, "norm_layer": stage.norm}
    block = make(in_width, planes, stride, shortcut, base_width=64 * (stage.inner + 0.5) / planes, **options)
    block.pool = block.pool if stride > 1 else None  # MMDetection's smooths only where it strides
    return block


def resnest_block(in_width: int, stride: int, shortcut: nn.Module | None, stage: "Stage", radix: int) -> Any:
    planes, make = stage.width // 4, from_timm("models.resnest", "ResNeSt").ResNestBottleneck
    base = 64 * (stage.inner // stage.groups + 0.5) / planes  # from which timm rounds down to ours
    options = {"avd": True, "dilation": stage.dilation, "norm_layer": stage.norm}
    return make(in_width, planes, stride, shortcut, radix, stage.groups, base, **options)


@dataclass(frozen=True)
class Stage:
    blocks: int
    width: int
    inner: int  # the width of a bottleneck's 3 by 3 convolution
    style: Style
    stride: int = 2
    dilation: int = 1
    groups: int = 1
    stride_first: bool = False  # Caffe's style: a bottleneck strides in its 1 by 1 convolution
    pools_shortcut: bool = False
    squeeze: float = 0  # the share of a block's input width that its squeeze and excitation has
    block: Callable[..., nn.Module] = Bottleneck
    middle: Callable[..., nn.Module] | None = None  # in place of the 3 by 3 convolution
    inside: Extras = field(default_factory=dict)  # after that one
    after: Extras = field(default_factory=dict)  # before the sum

    def norm(self, width: int, **_: Any) -> nn.Module:
        assert self.style.norm is not None
        return self.style.norm(width)

    def __call__(self, in_width: int) -> nn.Sequential:
        shortcut = None
        if self.stride > 1 or in_width != self.width:
            pool = [nn.AvgPool2d(self.stride, ceil_mode=True, count_include_pad=False)] * self.pools_shortcut
            conv = self.style.conv(in_width, self.width, 1, 1 if pool else self.stride, bias=False)
            shortcut = nn.Sequential(*pool, conv, self.norm(self.width))
        later = (self.block(self.width, 1, None, self) for _ in range(self.blocks - 1))
        return nn.Sequential(self.block(in_width, self.stride, shortcut, self), *later)


def regnet_stages(like: Stage, depth: int, first: int, slope: float, step: float, group: int) -> list[Stage]:
    """From the parameters w_0, w_a and w_m of Radosavovic et al. (2020), and the width of a group."""
    powers = collections.Counter(round(math.log(1 + block * slope / first, step)) for block in range(depth))
    stages = []
    for power, blocks in powers.items():  # torchvision's rounding would give other widths
        width = 8 * round(first * step**power / 8)
        groups = round(width / min(group, width))
        width = groups * min(group, width)
        stages.append(dataclasses.replace(like, blocks=blocks, width=width, inner=width, groups=groups))
    return stages


class ResNet(nn.ModuleDict):
    """It has torchvision's state-dict keys.

    Args:
        stem: "plain", "deep" with three convolutions, or RegNet's "small" one.
        outputs: the stages whose maps it gives, from 0. With -1 the images come first.
        frozen: this many parts do not train, counting the stem and then the stages.
        fixed: whether BatchNorm keeps its statistics in training.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        outputs: Sequence[int],
        stem_width: int,
        stem: str = "plain",
        frozen: int = 0,
        fixed: bool = False,
        in_channels: int = 3,
        stem_style: Style | None = None,
    ) -> None:
        style, size, half = stem_style or stages[0].style, 3 if stem == "small" else 7, stem_width // 2
        if stem == "deep":
            blocks = style.block(in_channels, half, 3, 2), style.block(half, half), style.block(half, stem_width)
            parts: dict[str, nn.Module] = {"stem": nn.Sequential(*(layer for block in blocks for layer in block))}
        else:
            parts = dict(zip(("conv1", "bn1", "relu"), style.block(in_channels, stem_width, size, 2), strict=True))
        if stem != "small":
            parts["maxpool"] = nn.MaxPool2d(3, 2, 1)
        widths = [stem_width, *(stage.width for stage in stages)]
        layers = {f"layer{index + 1}": stage(widths[index]) for index, stage in enumerate(stages)}
        super().__init__(parts | layers)
        freeze(*[nn.ModuleDict(parts), *layers.values()][: max(frozen, 0)])
        if fixed:
            fix_statistics(self)
        self.outputs = [f"layer{index + 1}" for index in outputs]
        self.channels = [widths[index + 1] if index >= 0 else in_channels for index in outputs]

    def forward(self, images: Tensor) -> list[Tensor]:
        x, maps = images, [images][: int("layer0" in self.outputs)]
        for name, part in self.items():
            x = part(x)
            if name in self.outputs:
                maps.append(x)
        return maps
