"""Double-Head R-CNN (Wu et al., 2020): convolutions on a larger box regress, and linear layers classify."""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ...ops import PyramidRoIAlign
from ..layers import ConvFcLayers, Style


class DoublePooler(nn.Module):
    """The channels of the box grown by `factor`, and then its own. Both come from the level of its own size."""

    def __init__(self, pool: PyramidRoIAlign, factor: float) -> None:
        super().__init__()
        self.pool, self.grown, self.factor = pool, copy.deepcopy(pool), factor
        self.grown.level_areas = [factor**2 * area for area in pool.level_areas]

    def forward(self, features: list[Tensor], boxes: Tensor, image_index: Tensor) -> Tensor:
        margin = (boxes[:, 2:] - boxes[:, :2]) * ((self.factor - 1) / 2)
        grown = self.grown(features, boxes + torch.cat([-margin, margin], dim=1), image_index)
        return torch.cat([grown, self.pool(features, boxes, image_index)], dim=1)


class DoubleLayers(nn.Module):
    """From `DoublePooler`'s channels to `width` features for the box, and then those for the class.

    Args:
        blocks: makes the residual blocks that follow the first, for a width.
    """

    def __init__(
        self,
        channels: int,
        size: Sequence[int],
        width: int,
        fc_widths: Sequence[int],
        blocks: Callable[[int], nn.Module],
    ) -> None:
        super().__init__()
        style, self.channels = Style(nn.BatchNorm2d), channels
        self.conv1, self.conv2 = style.block(channels, channels), style.block(channels, width, 1, relu=False)
        self.conv_identity = style.block(channels, width, 1, relu=False)
        self.conv_branch, self.fc_branch = blocks(width), ConvFcLayers(channels, size, (), fc_widths)
        self.out_features = width + self.fc_branch.out_features

    def forward(self, pooled: Tensor) -> Tensor:
        grown, own = pooled[:, : self.channels], pooled[:, self.channels :]
        x = self.conv_branch(torch.relu(self.conv2(self.conv1(grown)) + self.conv_identity(grown)))
        return torch.cat([x.mean([2, 3]), self.fc_branch(own)], dim=1)
