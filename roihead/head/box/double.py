"""Double-Head R-CNN (Wu et al., 2020): convolutions on an enlarged box regress, and linear layers classify."""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ...ops import PyramidRoIAlign
from ..layers import ConvFcLayers, Style


class DoublePooler(nn.Module):
    """Pools each box enlarged by `factor` and at its original size, and concatenates the channels in that order."""

    def __init__(self, pool: PyramidRoIAlign, factor: float) -> None:
        super().__init__()
        self.pool = pool
        self.factor = factor
        # An enlarged box must come from the same pyramid level as the original.
        self.enlarged_pool = copy.deepcopy(pool)
        self.enlarged_pool.level_areas = [factor**2 * area for area in pool.level_areas]

    def forward(self, features: list[Tensor], boxes: Tensor, image_index: Tensor) -> Tensor:
        margin = (boxes[:, 2:] - boxes[:, :2]) * ((self.factor - 1) / 2)
        enlarged = self.enlarged_pool(features, boxes + torch.cat([-margin, margin], dim=1), image_index)
        return torch.cat([enlarged, self.pool(features, boxes, image_index)], dim=1)


class DoubleLayers(nn.Module):
    """Turns `DoublePooler`'s output into `width` features for the box, followed by the features for the class.

    Args:
        blocks: makes the residual blocks that follow the first block, from their number of channels.
        channels, size: the channels, and the height and width, of each half of the pooled features.
        width: the number of channels in the convolutional branch, which regresses the box.
        fc_widths: the outputs of each linear layer in the branch that classifies.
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
        style = Style(nn.BatchNorm2d)
        self.channels = channels
        self.conv1 = style.block(channels, channels)
        self.conv2 = style.block(channels, width, kernel_size=1, relu=False)
        self.conv_identity = style.block(channels, width, kernel_size=1, relu=False)
        self.conv_branch = blocks(width)
        self.fc_branch = ConvFcLayers(channels, size, fc_widths=fc_widths)
        self.out_features = width + self.fc_branch.out_features

    def forward(self, pooled: Tensor) -> Tensor:
        enlarged = pooled[:, : self.channels]
        original = pooled[:, self.channels :]
        x = torch.relu(self.conv2(self.conv1(enlarged)) + self.conv_identity(enlarged))
        box_features = self.conv_branch(x).mean([2, 3])
        return torch.cat([box_features, self.fc_branch(original)], dim=1)
