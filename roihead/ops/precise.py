"""Precise RoI pooling (Jiang et al., 2018).

Kernels: csrc/kernels/sampling/.
Reference implementation: reference/sampling.py.
"""

import torch
from torch import Tensor

from .single_map import BroadcastingList2, MapPooler, pair, split_boxes

# torch.fx cannot trace through this function's branches, so it records each call as one node.
torch.fx.wrap("prroi_pool")


def prroi_pool(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    output_size: BroadcastingList2[int],
    spatial_scale: float = 1.0,
    channels_last: bool = False,
) -> Tensor:
    """Takes the exact mean of the interpolated map over each bin. Computed in csrc/kernels/sampling/.

    Its arguments and result are those of `roi_pool`, and gradients reach the boxes too. As in mmcv, pixel i lies at i,
    the map has zeros all around it, and a box with no area pools to zeros.
    """
    rois, image_index = split_boxes(boxes)
    size = pair(output_size)
    pooled: Tensor = torch.ops.roihead.prroi_pool(
        rois, image_index, input, size[0], size[1], spatial_scale, channels_last
    )
    return pooled


class PrRoIPool(MapPooler):
    """Calls `prroi_pool` with fixed settings."""

    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        return prroi_pool(input, rois, self.output_size, self.spatial_scale, self.channels_last)
