"""Poolers that build on `PyramidRoIAlign`: with a margin, from every level, or with learned offsets."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..ops import PyramidRoIAlign, deform_roi_pool, pyramid_roi_align


class EnlargedPooler(nn.Module):
    """Pools each box, upright or rotated, enlarged about its centre by `factor`."""

    def __init__(self, pool: PyramidRoIAlign, factor: float) -> None:
        super().__init__()
        self.pool = pool
        self.factor = float(factor)

    def forward(self, features: list[Tensor], boxes: Tensor, image_index: Tensor) -> Tensor:
        if self.pool.oriented:
            enlarged = torch.cat([boxes[:, :2], boxes[:, 2:4] * self.factor, boxes[:, 4:]], dim=1)
        else:
            margin = (boxes[:, 2:] - boxes[:, :2]) * ((self.factor - 1) / 2)
            enlarged = boxes + torch.cat([-margin, margin], dim=1)
        pooled: Tensor = self.pool(features, enlarged, image_index)
        return pooled


class AllLevels(nn.Module):
    """GRoIE (Rossi et al., 2020): pools a box from every level of `pool`, and sums the results.

    Args:
        before, after: each makes a module from the number of channels. The first module runs on every level's pooled
            features, and the second on their sum.
        channels: the number of channels of each feature map.
        pool: supplies the levels, the output size and the other RoIAlign settings.
    """

    def __init__(
        self,
        channels: int,
        pool: PyramidRoIAlign,
        before: Callable[[int], nn.Module],
        after: Callable[[int], nn.Module],
    ) -> None:
        super().__init__()
        self.pool = pool
        self.pre_module = before(channels)
        self.post_module = after(channels)

    def forward(self, features: list[Tensor], boxes: Tensor, image_index: Tensor) -> Tensor:
        by_level: list[Tensor] = []
        no_level_areas: list[float] = []  # each call pools one level, so no box areas divide the levels
        for index, level in enumerate(self.pool.levels):
            pooled = pyramid_roi_align(
                [features[level]],
                boxes,
                image_index,
                self.pool.output_size,
                [self.pool.scales[index]],
                no_level_areas,
                self.pool.sampling_ratio,
                self.pool.aligned,
            )
            by_level.append(self.pre_module(pooled))
        output: Tensor = self.post_module(torch.stack(by_level).sum(0))
        return output


def _zero_initialised_mlp(widths: Sequence[int]) -> list[nn.Module]:
    """Makes linear layers with ReLUs between them. The last layer starts at zero."""
    layers: list[nn.Module] = []
    for in_width, width in itertools.pairwise(widths):
        if layers:
            layers.append(nn.ReLU())
        layers.append(nn.Linear(in_width, width))
    for parameter in layers[-1].parameters():
        nn.init.zeros_(parameter)
    return layers


class _OffsetLayers(nn.Module):
    """Holds the layers that predict each bin's offset and, if `modulated`, each bin's weight.

    The offsets start at zero. `DeformablePooler.forward` calls the layers.
    """

    def __init__(self, features: int, hidden: int, bins: int, modulated: bool) -> None:
        super().__init__()
        self.offset_fc = nn.Sequential(*_zero_initialised_mlp([features, hidden, hidden, 2 * bins]))
        self.mask_fc: nn.Module | None = None
        if modulated:
            self.mask_fc = nn.Sequential(*_zero_initialised_mlp([features, hidden, bins]), nn.Sigmoid())


class DeformablePooler(nn.Module):
    """Deformable RoI pooling (Dai et al., 2017): pools, predicts an offset for each bin, and pools again.

    Args:
        channels: the number of channels of each feature map.
        pool: does the first pooling, and supplies the settings for the second.
        hidden: the width of the hidden linear layers that predict the offsets.
        gamma: scales the offsets, which are fractions of a box's width and height.
        modulated: whether each bin is also multiplied by a predicted weight (Zhu et al., 2019).
    """

    def __init__(self, channels: int, pool: PyramidRoIAlign, hidden: int, gamma: float, modulated: bool) -> None:
        super().__init__()
        bins = pool.output_size[0] * pool.output_size[1]
        self.pool = pool
        self.gamma = gamma
        # The type is `Any` because mypy cannot see the attributes of the modules in a ModuleList.
        self.roi_layers: Any = nn.ModuleList(
            _OffsetLayers(channels * bins, hidden, bins, modulated) for _ in pool.scales
        )

    def forward(self, features: list[Tensor], boxes: Tensor, image_index: Tensor) -> Tensor:
        height, width = self.pool.output_size
        undeformed = self.pool(features, boxes, image_index)
        vectors = undeformed.flatten(1)
        output = torch.zeros_like(undeformed)

        # Assign levels as `pool` does: a box's level is the number of area thresholds that the box reaches.
        sides = boxes[:, 2:] - boxes[:, :2]
        area = sides[:, :1] * sides[:, 1:]
        level = torch.zeros_like(sides[:, :1])
        for min_area in self.pool.level_areas:
            level = level + (area >= min_area).to(level.dtype)

        for index, layers in enumerate(self.roi_layers):
            level_boxes = torch.where(level == index, boxes, float("nan"))  # boxes of other levels pool to zeros
            rois = torch.cat([image_index[:, None].to(level_boxes.dtype), level_boxes], dim=1)
            offset = layers.offset_fc(vectors).unflatten(1, [2, height, width])
            scale = self.pool.scales[index]
            pooled = deform_roi_pool(
                features[index], rois, offset, [height, width], scale, self.pool.sampling_ratio, self.gamma
            )
            if layers.mask_fc is not None:
                pooled = pooled * layers.mask_fc(vectors).unflatten(1, [1, height, width])
            output = output + pooled
        return output
