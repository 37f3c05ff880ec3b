"""torchvision's four pooling ops, with their signatures and results.

Each takes a map `input` [B, C, H, W], and `boxes` as [K, 5] with the image's index first or as a list of each image's
[R, 4]. `spatial_scale` is the map's pixels per image pixel. The result is [K, C, height, width], contiguous unless
`channels_last`, and gradients reach `input`.

Kernels: csrc/kernels/roi_align/ and csrc/kernels/sampling/.
Reference implementations: reference/roi_align.py and reference/sampling.py.
"""

import torch
from torch import Tensor

from .pyramid import pyramid_roi_align
from .single_map import BroadcastingList2, MapPooler, pair, split_boxes

# torch.fx cannot trace through the branches of these functions, so it records each call as one node.
torch.fx.wrap("roi_align")
torch.fx.wrap("roi_pool")
torch.fx.wrap("ps_roi_align")
torch.fx.wrap("ps_roi_pool")


def roi_align(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    output_size: BroadcastingList2[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    mode: str = "avg",
    channels_last: bool = False,
) -> Tensor:
    """Takes the mean of a grid of bilinear samples in each bin. Computed in csrc/kernels/roi_align/.

    With `mode="max"` it is their maximum, taken after interpolating, and is computed in csrc/kernels/sampling/.
    `sampling_ratio` is the samples per bin and axis, and 0 or less takes about one per pixel.
    """
    rois, image_index = split_boxes(boxes)
    size = pair(output_size)
    if mode == "avg":
        no_level_areas = torch.jit.annotate(list[float], [])
        return pyramid_roi_align(
            [input], rois, image_index, size, [spatial_scale], no_level_areas, sampling_ratio, aligned, channels_last
        )
    if mode != "max":
        raise ValueError(f"mode must be 'avg' or 'max', not '{mode}'")
    pooled: Tensor = torch.ops.roihead.roi_align_max(
        rois, image_index, input, size[0], size[1], spatial_scale, max(sampling_ratio, 0), aligned, channels_last
    )
    return pooled


def roi_pool(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    output_size: BroadcastingList2[int],
    spatial_scale: float = 1.0,
    channels_last: bool = False,
) -> Tensor:
    """Takes the maximum of each bin's pixels, with the box rounded to pixels. Computed in csrc/kernels/sampling/."""
    rois, image_index = split_boxes(boxes)
    size = pair(output_size)
    pooled: Tensor = torch.ops.roihead.roi_pool(
        rois, image_index, input, size[0], size[1], spatial_scale, channels_last
    )
    return pooled


def ps_roi_align(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    output_size: BroadcastingList2[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    channels_last: bool = False,
) -> Tensor:
    """Does an aligned `roi_align` in which each bin reads different channels, as in R-FCN.

    Computed in csrc/kernels/sampling/. The result has C / (height * width) channels.
    """
    rois, image_index = split_boxes(boxes)
    size = pair(output_size)
    pooled: Tensor = torch.ops.roihead.ps_roi_align(
        rois, image_index, input, size[0], size[1], spatial_scale, max(sampling_ratio, 0), channels_last
    )
    return pooled


def ps_roi_pool(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    output_size: BroadcastingList2[int],
    spatial_scale: float = 1.0,
    channels_last: bool = False,
) -> Tensor:
    """Takes the mean of each bin's pixels, with each bin reading different channels.

    Computed in csrc/kernels/sampling/. The result has C / (height * width) channels.
    """
    rois, image_index = split_boxes(boxes)
    size = pair(output_size)
    pooled: Tensor = torch.ops.roihead.ps_roi_pool(
        rois, image_index, input, size[0], size[1], spatial_scale, channels_last
    )
    return pooled


class RoIAlign(MapPooler):
    """Calls `roi_align` with fixed settings."""

    def __init__(
        self,
        output_size: BroadcastingList2[int],
        spatial_scale: float,
        sampling_ratio: int,
        aligned: bool = False,
        mode: str = "avg",
        channels_last: bool = False,
    ) -> None:
        super().__init__(output_size, spatial_scale, channels_last)
        self.sampling_ratio = sampling_ratio
        self.aligned = aligned
        self.mode = mode

    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        return roi_align(
            input,
            rois,
            self.output_size,
            self.spatial_scale,
            self.sampling_ratio,
            self.aligned,
            self.mode,
            self.channels_last,
        )


class RoIPool(MapPooler):
    """Calls `roi_pool` with fixed settings."""

    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        return roi_pool(input, rois, self.output_size, self.spatial_scale, self.channels_last)


class PSRoIAlign(MapPooler):
    """Calls `ps_roi_align` with fixed settings."""

    def __init__(
        self,
        output_size: BroadcastingList2[int],
        spatial_scale: float,
        sampling_ratio: int,
        channels_last: bool = False,
    ) -> None:
        super().__init__(output_size, spatial_scale, channels_last)
        self.sampling_ratio = sampling_ratio

    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        return ps_roi_align(input, rois, self.output_size, self.spatial_scale, self.sampling_ratio, self.channels_last)


class PSRoIPool(MapPooler):
    """Calls `ps_roi_pool` with fixed settings."""

    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        return ps_roi_pool(input, rois, self.output_size, self.spatial_scale, self.channels_last)
