"""The head's side of Hybrid Task Cascade (Chen et al., 2019) and of SCNet (Vu et al., 2021)."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..layers import Style


class WithContext(nn.Module):
    """Pools with `pool`, and adds the box's part of a semantic map and the global context of the box's image.

    The necks in detector/necks/context.py append both of these maps to the pyramid's feature maps.

    Args:
        pool: the pooler of the pyramid.
        semantic: the pooler of the semantic map, or None if there is no such map.
        shrink: the side of `semantic`'s output, divided by the side of `pool`'s output.
        context_level: the index of the feature map whose mean is the global context. 0 means no global context.
    """

    # TorchScript treats a listed attribute as a constant. See "Note: conditions in TorchScript" in box/stage.py.
    __constants__ = ("context_level",)

    def __init__(self, pool: nn.Module, semantic: nn.Module | None, shrink: int, context_level: int = 0) -> None:
        super().__init__()
        self.pool = pool
        self.context_level = context_level
        self.semantic = semantic
        self.shrink = nn.AvgPool2d(shrink) if shrink > 1 else nn.Identity()

    def forward(self, features: list[Tensor], boxes: Tensor, image_index: Tensor) -> Tensor:
        pooled: Tensor = self.pool(features, boxes, image_index)
        if self.semantic is not None:
            pooled = pooled + self.shrink(self.semantic(features, boxes, image_index))
        if self.context_level > 0:
            context = features[self.context_level].mean([2, 3], keepdim=True)
            pooled = pooled + context.index_select(0, image_index)
        return pooled


class WithRelay(nn.Module):
    """SCNet's feature relay: pools for the masks, and adds a map made from the last box head's output for that box.

    Args:
        shape: the channels, height and width of the relayed map.
        scale: the factor that enlarges the relayed map to the size of the pooled mask features.
        pool: the mask pooler.
        box_pool, box_head: the pooler and the box head of the last box stage.
    """

    def __init__(self, pool: nn.Module, box_pool: nn.Module, box_head: Any, shape: Sequence[int], scale: int) -> None:
        super().__init__()
        self.pool = pool
        self.box_pool = box_pool
        self.box_head = box_head
        self.relay = nn.Linear(box_head.out_features, math.prod(shape))
        self.shape = list(shape)
        self.scale = float(scale)

    def forward(self, features: list[Tensor], boxes: Tensor, image_index: Tensor) -> Tensor:
        box_features = self.box_head(self.box_pool(features, boxes, image_index))
        relayed = self.relay(box_features).unflatten(1, self.shape)
        relayed = functional.interpolate(relayed, scale_factor=self.scale, mode="bilinear", align_corners=True)
        pooled: Tensor = self.pool(features, boxes, image_index) + relayed
        return pooled


class _MaskStage(nn.Module):
    """Holds one mask head of a `MaskChain`. `conv_res` is applied to the previous mask head's features."""

    def __init__(self, convs: nn.Module, conv_res: nn.Module | None, predictor: nn.Module | None) -> None:
        super().__init__()
        self.convs = convs
        self.conv_res = conv_res
        self.predictor = predictor


class MaskChain(nn.Module):
    """Runs a chain of mask heads, where each head gets the pooled features plus the previous head's features.

    The result is the logits of the mean of the heads' mask probabilities.

    Args:
        channels: the number of channels of the pooled features.
        stages: a function for each head, which makes its layers and its predictor from `channels`. A head whose
            predictor is None only passes its features on.
        style: the type of convolution and norm that links one head to the next.
    """

    def __init__(
        self, channels: int, stages: Sequence[Callable[[int], tuple[nn.Module, nn.Module | None]]], style: Style
    ) -> None:
        super().__init__()
        # The type is `Any` because mypy cannot see the attributes of the modules in a ModuleList.
        self.stages: Any = nn.ModuleList()
        for index, make_stage in enumerate(stages):
            layers, predictor = make_stage(channels)
            conv_res = style.block(channels, channels, kernel_size=1) if index > 0 else None
            self.stages.append(_MaskStage(layers, conv_res, predictor))

    def forward(self, pooled: Tensor) -> Tensor:
        x = pooled
        logits: list[Tensor] = []
        for stage in self.stages:
            stage_input = pooled
            if stage.conv_res is not None:
                stage_input = pooled + stage.conv_res(x)
            x = stage.convs(stage_input)
            if stage.predictor is not None:
                logits.append(stage.predictor(x))
        if len(logits) == 1:
            return logits[0]
        eps = 1e-6  # keeps the logit finite
        mean = torch.stack(logits).float().sigmoid().mean(0).clamp(eps, 1 - eps)
        return (mean / (1 - mean)).log()
