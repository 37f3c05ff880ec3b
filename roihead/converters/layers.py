"""The layers that detectron2's and MMDetection's configs describe, built from torchvision's parts."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.ops import Conv2dNormActivation

from ..detector import Detector
from ..head import BoxPredictor

Norm = Callable[[int], nn.Module]

DEPTHS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}


class FixedBatchNorm(nn.BatchNorm2d):
    """Uses its stored statistics in training too. Unlike a BatchNorm left in eval mode, it stays so once scripted."""

    is_fixed = True  # so that a head with such layers trains on padding

    def forward(self, input: Tensor) -> Tensor:
        return functional.batch_norm(input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)


@dataclass
class ResNet:
    depth: int
    stem_width: int
    out_width: int  # of the first stage. Each later one doubles it
    group_widths: Sequence[int]  # of a bottleneck's 3 by 3 convolution, for each stage
    groups: int
    stride_first: bool  # Caffe's style: a bottleneck strides in its 1 by 1 convolution
    norm: Norm
    frozen: int  # this many parts do not train, counting the stem and then the stages
    in_channels: int = 3

    def with_pyramid(self, first_stage: int, width: int, norm: Norm | None) -> BackboneWithFPN:
        """It gives a map for each stage from `first_stage`, which counts from 0, and one more by subsampling."""
        parts: OrderedDict[str, nn.Module] = OrderedDict(
            conv1=nn.Conv2d(self.in_channels, self.stem_width, 7, 2, 3, bias=False),
            bn1=self._norm(0)(self.stem_width),
            relu=nn.ReLU(inplace=True),
            maxpool=nn.MaxPool2d(3, 2, 1),
        )
        widths = [self.stem_width, *(self.out_width << stage for stage in range(4))]
        for stage, blocks in enumerate(DEPTHS[self.depth]):
            first = self._block(stage, widths[stage], 2 if stage else 1)
            parts[f"layer{stage + 1}"] = nn.Sequential(
                first, *(self._block(stage, widths[stage + 1], 1) for _ in range(blocks - 1))
            )
        for name, part in parts.items():
            if (int(name[-1]) if name.startswith("layer") else 0) < self.frozen:
                part.requires_grad_(False)
        names = {f"layer{stage + 1}": str(stage - first_stage) for stage in range(first_stage, 4)}
        return BackboneWithFPN(nn.Sequential(parts), names, widths[first_stage + 1 :], width, norm_layer=norm)

    def _norm(self, part: int) -> Norm:
        def norm(channels: int) -> nn.Module:
            layer = self.norm(channels)
            is_fixed = part < self.frozen and type(layer) is nn.BatchNorm2d
            return FixedBatchNorm(channels, layer.eps) if is_fixed else layer  # type: ignore[arg-type]

        return norm

    def _block(self, stage: int, in_width: int, stride: int) -> nn.Module:
        width, norm, shortcut = self.out_width << stage, self._norm(stage + 1), None
        if stride > 1 or in_width != width:
            shortcut = nn.Sequential(nn.Conv2d(in_width, width, 1, stride, bias=False), norm(width))
        if self.depth < 50:
            block: nn.Module = BasicBlock(in_width, width, stride, shortcut, norm_layer=norm)
            return block
        base_width = 64 * (self.group_widths[stage] + 0.5) / (width // 4)  # from which torchvision rounds down to ours
        bottleneck = Bottleneck(in_width, width // 4, stride, shortcut, self.groups, base_width, norm_layer=norm)
        if self.stride_first:
            bottleneck.conv1.stride, bottleneck.conv2.stride = (stride, stride), (1, 1)
        block = bottleneck
        return block


def conv_blocks(widths: Sequence[int], norm: Norm | None = None, size: int = 3) -> nn.Sequential:
    """From `widths[0]` channels through each of the others, by a convolution, any norm and a ReLU."""
    return nn.Sequential(
        *(Conv2dNormActivation(widths[i], width, size, norm_layer=norm) for i, width in enumerate(widths[1:]))
    )


class ProposalLayers(nn.Module):
    def __init__(self, widths: Sequence[int], anchors: int) -> None:
        super().__init__()
        self.convs = conv_blocks(widths)
        self.objectness = nn.Conv2d(widths[-1], anchors, 1)
        self.deltas = nn.Conv2d(widths[-1], 4 * anchors, 1)

    def forward(self, features: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        hidden = [self.convs(level) for level in features]
        return [self.objectness(level) for level in hidden], [self.deltas(level) for level in hidden]


class ConvFcLayers(nn.Module):
    """A box head: `conv_blocks`, and then linear layers with ReLUs."""

    def __init__(self, widths: Sequence[int], norm: Norm | None, size: Sequence[int], fc_widths: Sequence[int]) -> None:
        super().__init__()
        self.convs = conv_blocks(widths, norm)
        features = [widths[-1] * math.prod(size), *fc_widths]
        self.fcs = nn.ModuleList(nn.Linear(features[i], width) for i, width in enumerate(fc_widths))
        self.out_features = features[-1]

    def forward(self, pooled: Tensor) -> Tensor:
        x: Tensor = self.convs(pooled).flatten(1)
        for layer in self.fcs:
            x = functional.relu(layer(x))
        return x


def box_predictor(in_features: int, classes: int, class_agnostic: bool) -> BoxPredictor:
    """For `classes` and then the background, which has no deltas."""
    predictor = BoxPredictor(in_features, classes + 1, class_agnostic)
    predictor.bbox_pred = BoxPredictor(in_features, classes, class_agnostic).bbox_pred
    return predictor


@dataclass
class Built:
    """A detector with random weights, and what a checkpoint of its library calls them."""

    detector: Detector
    layer_names: dict[nn.Module, str]
    implied: dict[str, Tensor] = field(default_factory=dict)  # a checkpoint may repeat these values of the config

    def stored_keys(self) -> dict[str, str]:
        """The library's key for each of ours."""
        keys = {}
        for key in self.detector.state_dict():
            path, _, tensor = key.rpartition(".")
            keys[key] = f"{self.layer_names[self.detector.get_submodule(path)]}.{tensor}"
        return keys
