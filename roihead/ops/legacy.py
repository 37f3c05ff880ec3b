"""The poolers of the early PyTorch ports of Faster R-CNN, so that their checkpoints work.

They sample (height + 1) by (width + 1) points, from a box's scaled first corner to one feature pixel past its second,
and take the mean or the maximum of each 2 by 2 of them. Here that is one step.

Kernels: csrc/kernels/sampling/. Twin: reference/sampling.py.
"""

import torch
from torch import Tensor

from ._regions import MapPooler, split_boxes

torch.fx.wrap("split_boxes")  # whose branches it could not follow


class RoIAlignAvg(MapPooler):
    """From a map [B, C, H, W] and boxes [K, 5] to [K, C, height, width]. Computed in csrc/kernels/sampling/."""

    def __init__(self, height: int, width: int, spatial_scale: float, channels_last: bool = False) -> None:
        super().__init__([int(height), int(width)], spatial_scale, channels_last)
        self.takes_max = False

    def forward(self, features: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        boxes, index = split_boxes(rois)
        height, width = self.output_size[0], self.output_size[1]
        pooled: Tensor = torch.ops.roihead.legacy_roi_align(
            boxes, index, features, height, width, self.spatial_scale, self.takes_max, self.channels_last
        )
        return pooled


class RoIAlignMax(RoIAlignAvg):
    """`RoIAlignAvg` with the maximum in place of the mean. Computed in csrc/kernels/sampling/."""

    def __init__(self, height: int, width: int, spatial_scale: float, channels_last: bool = False) -> None:
        super().__init__(height, width, spatial_scale, channels_last)
        self.takes_max = True
