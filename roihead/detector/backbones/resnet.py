"""ResNet, and the networks with the same structure: ResNeXt, RegNet, Res2Net and ResNeSt."""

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

# The number of blocks in each stage, by a ResNet's depth.
DEPTHS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
}

_EXPANSION = 4  # timm's bottleneck blocks output this many times their `planes` channels
_REGNET_WIDTH_MULTIPLE = 8  # the RegNet paper rounds each stage's width to a multiple of this

# Layers to add to a block, by name. Each function makes its layer from a number of channels.
ExtraLayers = Mapping[str, Callable[[int], nn.Module]]


class Bottleneck(nn.Module):
    """torchvision's bottleneck block, with any widths and convolutions, and with room for extra layers."""

    def __init__(self, in_width: int, stride: int, shortcut: nn.Module | None, stage: "Stage") -> None:
        super().__init__()
        make_conv = stage.style.conv
        make_middle_conv = stage.middle or make_conv
        first_stride = stride if stage.stride_first else 1
        middle_stride = 1 if stage.stride_first else stride
        padding = stage.dilation

        self.conv1 = make_conv(in_width, stage.inner, 1, first_stride, bias=False)
        self.bn1 = stage.norm(stage.inner)
        self.conv2 = make_middle_conv(
            stage.inner, stage.inner, 3, middle_stride, padding, stage.dilation, stage.groups, bias=False
        )
        self.bn2 = stage.norm(stage.inner)
        self.inside = _build_extra_layers(stage.inside, stage.inner)
        squeeze_width = round(in_width * stage.squeeze)
        if squeeze_width > 0:
            self.inside.add_module("se", SqueezeExcitation(stage.inner, squeeze_width))
        self.conv3 = make_conv(stage.inner, stage.width, 1, bias=False)
        self.bn3 = stage.norm(stage.width)
        self.after = _build_extra_layers(stage.after, stage.width)
        self.downsample = nn.Identity() if shortcut is None else shortcut

    def forward(self, x: Tensor) -> Tensor:
        return self.residual_sum(x).relu_()

    def residual_sum(self, x: Tensor) -> Tensor:
        """Returns the block's output before its last ReLU."""
        residual = self.bn1(self.conv1(x)).relu_()
        residual = self.bn2(self.conv2(residual)).relu_()
        residual = self.bn3(self.conv3(self.inside(residual)))
        result: Tensor = self.after(residual) + self.downsample(x)
        return result


def _build_extra_layers(layers: ExtraLayers, width: int) -> nn.Sequential:
    return nn.Sequential(OrderedDict((name, make_layer(width)) for name, make_layer in layers.items()))


def basic_block(in_width: int, stride: int, shortcut: nn.Module | None, stage: "Stage") -> Any:
    """Returns the block of two 3 by 3 convolutions that ResNet-18 and ResNet-34 have."""
    return BasicBlock(in_width, stage.width, stride, shortcut, norm_layer=stage.norm)


def res2net_block(in_width: int, stride: int, shortcut: nn.Module | None, stage: "Stage", scales: int) -> Any:
    """Returns timm's Res2Net block. `stage.inner` is the width of one scale."""
    planes = stage.width // _EXPANSION
    block = from_timm("models.res2net", "Res2Net").Bottle2neck(
        in_width,
        planes,
        stride,
        shortcut,
        base_width=_timm_base_width(stage.inner, planes),
        scale=scales,
        dilation=stage.dilation,
        norm_layer=stage.norm,
    )
    if stride == 1:
        block.pool = None  # MMDetection's block pools only where it strides
    return block


def resnest_block(in_width: int, stride: int, shortcut: nn.Module | None, stage: "Stage", radix: int) -> Any:
    """Returns timm's ResNeSt block. `radix` is the number of splits that its attention chooses between."""
    planes = stage.width // _EXPANSION
    return from_timm("models.resnest", "ResNeSt").ResNestBottleneck(
        in_width,
        planes,
        stride,
        shortcut,
        radix=radix,
        cardinality=stage.groups,
        base_width=_timm_base_width(stage.inner // stage.groups, planes),
        avd=True,  # strides by average pooling
        dilation=stage.dilation,
        norm_layer=stage.norm,
    )


def _timm_base_width(width: int, planes: int) -> float:
    """Inverts timm's `width = floor(planes * base_width / 64)`. The half keeps that floor from falling one short."""
    return 64 * (width + 0.5) / planes


@dataclass(frozen=True)
class Stage:
    """Describes one stage of a ResNet. Calling it with the width of its input builds its blocks."""

    blocks: int  # how many blocks the stage has
    width: int  # the number of output channels
    inner: int  # the width of a bottleneck's 3 by 3 convolution
    style: Style
    stride: int = 2
    dilation: int = 1
    groups: int = 1
    stride_first: bool = False  # Caffe's style: a bottleneck strides in its first 1 by 1 convolution
    pools_shortcut: bool = False  # whether the shortcut strides by average pooling
    squeeze: float = 0  # the width of a block's squeeze-and-excitation layer, as a share of the block's input width
    block: Callable[..., nn.Module] = Bottleneck  # called with (in_width, stride, shortcut, stage)
    middle: Callable[..., nn.Module] | None = None  # replaces the 3 by 3 convolution
    inside: ExtraLayers = field(default_factory=dict)  # layers that follow the 3 by 3 convolution
    after: ExtraLayers = field(default_factory=dict)  # layers just before the shortcut is added

    def norm(self, width: int, **_: Any) -> nn.Module:
        """Makes a norm layer, and ignores the further options that timm's blocks pass."""
        assert self.style.norm is not None
        return self.style.norm(width)

    def __call__(self, in_width: int) -> nn.Sequential:
        blocks = [self.block(in_width, self.stride, self._build_shortcut(in_width), self)]
        for _ in range(self.blocks - 1):
            blocks.append(self.block(self.width, stride=1, shortcut=None, stage=self))
        return nn.Sequential(*blocks)

    def _build_shortcut(self, in_width: int) -> nn.Sequential | None:
        """Returns the first block's shortcut layers, or None if the block's input can be added unchanged."""
        if self.stride == 1 and in_width == self.width:
            return None
        shortcut = nn.Sequential()
        conv_stride = self.stride
        if self.pools_shortcut:
            shortcut.append(nn.AvgPool2d(self.stride, ceil_mode=True, count_include_pad=False))
            conv_stride = 1
        shortcut.append(self.style.conv(in_width, self.width, 1, conv_stride, bias=False))
        shortcut.append(self.norm(self.width))
        return shortcut


def regnet_stages(like: Stage, depth: int, first: int, slope: float, step: float, group: int) -> list[Stage]:
    """Returns a RegNet's stages (Radosavovic et al., 2020). torchvision's rounding would give other widths.

    Args:
        like: a stage whose settings are copied, except for the widths, the groups and the number of blocks.
        depth: the number of blocks in all stages.
        first, slope, step: the paper's w_0, w_a and w_m: the first block's width, the growth in width with each block,
            and the factor between the widths of two stages.
        group: the width of a group.
    """
    # Block i's ideal width is `first + i * slope`. That width is rounded to `first * step**power` for a whole power,
    # and the blocks that share a power form a stage.
    powers = [round(math.log(1 + block * slope / first, step)) for block in range(depth)]
    stages = []
    for power, num_blocks in collections.Counter(powers).items():
        width = _REGNET_WIDTH_MULTIPLE * round(first * step**power / _REGNET_WIDTH_MULTIPLE)
        group_width = min(group, width)
        groups = round(width / group_width)
        width = groups * group_width
        stages.append(dataclasses.replace(like, blocks=num_blocks, width=width, inner=width, groups=groups))
    return stages


class ResNet(nn.ModuleDict):
    """A stem and then stages, with torchvision's state-dict keys.

    Args:
        stem: "plain" for a 7 by 7 convolution, "deep" for three 3 by 3 convolutions, or "small" for RegNet's single 3
            by 3 convolution with no max pooling.
        outputs: the indices of the stages whose maps are returned, counted from 0. An index of -1 puts the images
            themselves first, for DetectoRS's neck.
        frozen: how many of the first parts do not train. The stem is the first part, and each stage is one more.
        freeze_statistics: whether BatchNorm keeps its statistics in training.
        stages: the description of each stage.
        stem_width, in_channels: the numbers of channels of the stem's output and of the images.
        stem_style: the stem's type of convolution and norm. By default the first stage's style.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        outputs: Sequence[int],
        stem_width: int,
        stem: str = "plain",
        frozen: int = 0,
        freeze_statistics: bool = False,
        in_channels: int = 3,
        stem_style: Style | None = None,
    ) -> None:
        stem_layers = _build_stem(stem, stem_style or stages[0].style, in_channels, stem_width)
        stage_layers: dict[str, nn.Module] = {}
        width = stem_width
        for index, stage in enumerate(stages):
            stage_layers[f"layer{index + 1}"] = stage(width)
            width = stage.width
        super().__init__(stem_layers | stage_layers)

        if frozen > 0:
            freeze(*stem_layers.values())
            freeze(*list(stage_layers.values())[: frozen - 1])
        if freeze_statistics:
            fix_statistics(self)
        self.returns_images = -1 in outputs
        self.output_names = [f"layer{index + 1}" for index in outputs]
        self.channels = [stages[index].width if index >= 0 else in_channels for index in outputs]

    def forward(self, images: Tensor) -> list[Tensor]:
        maps: list[Tensor] = []
        if self.returns_images:
            maps.append(images)
        x = images
        for name, layer in self.items():
            x = layer(x)
            if name in self.output_names:
                maps.append(x)
        return maps


def _build_stem(kind: str, style: Style, in_channels: int, width: int) -> dict[str, nn.Module]:
    layers: dict[str, nn.Module]
    if kind == "deep":
        first = style.block(in_channels, width // 2, kernel_size=3, stride=2)
        second = style.block(width // 2, width // 2)
        third = style.block(width // 2, width)
        layers = {"stem": nn.Sequential(*first, *second, *third)}
    else:
        kernel_size = 3 if kind == "small" else 7
        conv, norm, relu = style.block(in_channels, width, kernel_size, stride=2)
        layers = {"conv1": conv, "bn1": norm, "relu": relu}
    if kind != "small":
        layers["maxpool"] = nn.MaxPool2d(3, stride=2, padding=1)
    return layers
