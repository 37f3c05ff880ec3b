"""Poolers with layers of their own, which pool each level apart."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..ops import PyramidRoIAlign, deform_roi_pool, pyramid_roi_align


class AllLevels(nn.Module):
    """GRoIE (Rossi et al., 2020): pools a box from every level of `pool`, with layers before and after their sum."""

    def __init__(
        self,
        channels: int,
        pool: PyramidRoIAlign,
        before: Callable[[int], nn.Module],
        after: Callable[[int], nn.Module],
    ) -> None:
        super().__init__()
        self.pool, self.pre_module, self.post_module = pool, before(channels), after(channels)

    def forward(self, features: list[Tensor], boxes: Tensor, image_index: Tensor) -> Tensor:
        parts: list[Tensor] = []
        no_areas: list[float] = []
        for index, level in enumerate(self.pool.levels):
            size, scale, ratio = self.pool.output_size, self.pool.scales[index], self.pool.sampling_ratio
            one = pyramid_roi_align(
                [features[level]], boxes, image_index, size, [scale], no_areas, ratio, self.pool.aligned
            )
            parts.append(self.pre_module(one))
        pooled: Tensor = self.post_module(torch.stack(parts).sum(0))
        return pooled


class _Offsets(nn.Module):
    """One level's layers. They start out moving nothing."""

    def __init__(self, features: int, hidden: int, bins: int, modulated: bool) -> None:
        super().__init__()

        def layers(*widths: int) -> list[Any]:
            linear = [nn.Linear(before, width) for before, width in itertools.pairwise(widths)]
            for parameter in linear[-1].parameters():
                nn.init.zeros_(parameter)
            return [part for layer in linear for part in (layer, nn.ReLU())][:-1]

        self.offset_fc = nn.Sequential(*layers(features, hidden, hidden, 2 * bins))
        self.mask_fc: Any = nn.Sequential(*layers(features, hidden, bins), nn.Sigmoid()) if modulated else None


class DeformablePooler(nn.Module):
    """Deformable RoI pooling (Dai et al., 2017) on the levels of `pool`: what that gives says how to move each bin."""

    def __init__(self, channels: int, pool: PyramidRoIAlign, hidden: int, gamma: float, modulated: bool) -> None:
        super().__init__()
        bins = pool.output_size[0] * pool.output_size[1]
        self.pool, self.gamma = pool, gamma
        self.roi_layers: Any = nn.ModuleList(_Offsets(channels * bins, hidden, bins, modulated) for _ in pool.scales)

    def forward(self, features: list[Tensor], boxes: Tensor, image_index: Tensor) -> Tensor:
        plain, (height, width) = self.pool(features, boxes, image_index), self.pool.output_size
        x, total, sides = plain.flatten(1), torch.zeros_like(plain), boxes[:, 2:] - boxes[:, :2]
        area, level = sides[:, :1] * sides[:, 1:], torch.zeros_like(sides[:, :1])
        for least in self.pool.level_areas:
            level = level + (area >= least).to(level.dtype)
        for index, layers in enumerate(self.roi_layers):
            own = torch.where(level == index, boxes, float("nan"))  # the others pool to zeros
            rois = torch.cat([image_index[:, None].to(own.dtype), own], dim=1)
            offset, scale = layers.offset_fc(x).unflatten(1, [2, height, width]), self.pool.scales[index]
            pooled = deform_roi_pool(
                features[index], rois, offset, [height, width], scale, self.pool.sampling_ratio, self.gamma
            )
            if layers.mask_fc is not None:
                pooled = pooled * layers.mask_fc(x).unflatten(1, [1, height, width])
            total = total + pooled
        return total
