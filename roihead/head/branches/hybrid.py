"""The head's side of Hybrid Task Cascade (Chen et al., 2019) and of SCNet (Vu et al., 2021)."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..layers import Style


class WithContext(nn.Module):
    """Adds to what `pool` gives the box's part of a semantic map, and the mean of its image's map at `whole`."""

    __constants__ = ("whole",)

    def __init__(self, pool: nn.Module, semantic: nn.Module | None, shrink: int, whole: int = 0) -> None:
        super().__init__()
        self.pool, self.whole = pool, whole
        self.semantic: Any = semantic
        self.shrink = nn.AvgPool2d(shrink) if shrink > 1 else nn.Identity()

    def forward(self, features: list[Tensor], boxes: Tensor, image_index: Tensor) -> Tensor:
        x: Tensor = self.pool(features, boxes, image_index)
        if self.semantic is not None:
            x = x + self.shrink(self.semantic(features, boxes, image_index))
        if self.whole > 0:
            x = x + features[self.whole].mean([2, 3], keepdim=True).index_select(0, image_index)
        return x


class WithRelay(nn.Module):
    """Adds to what the masks' `pool` gives a map that is made from the last box head's output for the same box."""

    def __init__(self, pool: nn.Module, box_pool: nn.Module, box_head: Any, shape: Sequence[int], scale: int) -> None:
        super().__init__()
        self.pool, self.box_pool, self.box_head = pool, box_pool, box_head
        self.relay = nn.Linear(box_head.out_features, shape[0] * shape[1] * shape[2])
        self.shape, self.scale = list(shape), float(scale)

    def forward(self, features: list[Tensor], boxes: Tensor, image_index: Tensor) -> Tensor:
        relayed = self.relay(self.box_head(self.box_pool(features, boxes, image_index))).unflatten(1, self.shape)
        relayed = functional.interpolate(relayed, scale_factor=self.scale, mode="bilinear", align_corners=True)
        pooled: Tensor = self.pool(features, boxes, image_index) + relayed
        return pooled


class _Link(nn.Module):
    def __init__(self, convs: nn.Module, conv_res: nn.Module | None, predictor: nn.Module | None) -> None:
        super().__init__()
        self.convs = convs
        self.conv_res: Any = conv_res
        self.predictor: Any = predictor


class MaskChain(nn.Module):
    """Mask heads of which each also gets the features of the one before. It gives the logits of their mean mask.

    Args:
        stages: each makes a head's layers and its predictor, from the channels. One with no predictor does not vote.
    """

    def __init__(
        self, channels: int, stages: Sequence[Callable[[int], tuple[nn.Module, nn.Module | None]]], style: Style
    ) -> None:
        super().__init__()
        self.stages: Any = nn.ModuleList()
        for index, stage in enumerate(stages):
            layers, predictor = stage(channels)
            self.stages.append(_Link(layers, style.block(channels, channels, 1) if index else None, predictor))

    def forward(self, pooled: Tensor) -> Tensor:
        x = pooled
        votes: list[Tensor] = []
        for stage in self.stages:
            x = stage.convs(pooled + stage.conv_res(x) if stage.conv_res is not None else pooled)
            if stage.predictor is not None:
                votes.append(stage.predictor(x))
        if len(votes) == 1:
            return votes[0]
        mean = torch.stack(votes).float().sigmoid().mean(0).clamp(1e-6, 1 - 1e-6)
        return (mean / (1 - mean)).log()
