"""The poolers of the early PyTorch ports of Faster R-CNN, so that their checkpoints work.

These poolers sample a grid of (height + 1) by (width + 1) points. The grid runs from the box's top left corner to one
pixel of the map past its bottom right corner. Each output is the mean or the maximum of 2 by 2 neighbouring points.
Here one kernel does both the sampling and the pooling.

Kernels: csrc/kernels/sampling/.
Reference implementation: reference/sampling.py.
"""

import torch
from torch import Tensor

from .single_map import MapPooler, split_boxes

# torch.fx cannot trace through this function's branches, so it records each call as one node.
torch.fx.wrap("split_boxes")


class RoIAlignAvg(MapPooler):
    """Pools boxes [K, 5] from a map [B, C, H, W] to [K, C, height, width]. Computed in csrc/kernels/sampling/."""

    def __init__(self, height: int, width: int, spatial_scale: float, channels_last: bool = False) -> None:
        super().__init__([int(height), int(width)], spatial_scale, channels_last)
        self.takes_max = False

    def forward(self, features: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        boxes, image_index = split_boxes(rois)
        size = self.output_size
        pooled: Tensor = torch.ops.roihead.legacy_roi_align(
            boxes, image_index, features, size[0], size[1], self.spatial_scale, self.takes_max, self.channels_last
        )
        return pooled


class RoIAlignMax(RoIAlignAvg):
    """Pools as `RoIAlignAvg` does, with the maximum in place of the mean. Computed in csrc/kernels/sampling/."""

    def __init__(self, height: int, width: int, spatial_scale: float, channels_last: bool = False) -> None:
        super().__init__(height, width, spatial_scale, channels_last)
        self.takes_max = True
