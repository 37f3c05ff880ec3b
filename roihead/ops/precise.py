"""Precise RoI pooling (Jiang et al., 2018).

Kernels: csrc/kernels/sampling/. Twin: reference/sampling.py.
"""

import torch
from torch import Tensor

from ._regions import BroadcastingList2, MapPooler, pair, split_boxes

torch.fx.wrap("prroi_pool")  # whose branches it could not follow


def prroi_pool(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    output_size: BroadcastingList2[int],
    spatial_scale: float = 1.0,
    channels_last: bool = False,
) -> Tensor:
    """The exact mean of the interpolated map over each bin. Computed in csrc/kernels/sampling/.

    It takes and gives what `roi_pool` does, and gradients reach the boxes too. As in mmcv, pixel i lies at i, the map
    has zeros all around it, and a box with no area pools to zeros.
    """
    rois, index = split_boxes(boxes)
    size = pair(output_size)
    pooled: Tensor = torch.ops.roihead.prroi_pool(rois, index, input, size[0], size[1], spatial_scale, channels_last)
    return pooled


class PrRoIPool(MapPooler):
    """See `prroi_pool`."""

    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        return prroi_pool(input, rois, self.output_size, self.spatial_scale, self.channels_last)
