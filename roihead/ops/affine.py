"""Crops through affine matrices, as in spatial transformers, and functions that build such matrices.

A matrix `theta` [K, 2, 3] takes a point (x, y) of the crop to a point of the image, both running from -1 to 1, as in
`torch.nn.functional.affine_grid`.

The functions that build matrices write into no tensor in place, so gradients flow through them and they export to ONNX.

Kernels: csrc/kernels/sampling/.
Reference implementation: reference/sampling.py.
"""

import torch
from torch import Tensor

from .single_map import BroadcastingList2, MapPooler, pair, split_boxes

# torch.fx cannot trace through this function's branches, so it records each call as one node.
torch.fx.wrap("roi_crop")


def affine_crop(
    input: Tensor,
    theta: Tensor,
    image_index: Tensor,
    output_size: BroadcastingList2[int],
    align_corners: bool = False,
    channels_last: bool = False,
) -> Tensor:
    """Does `affine_grid` and bilinear `grid_sample` in one step, with no grid and no copy of an image.

    Computed in csrc/kernels/sampling/. Gradients reach `input` and `theta`.

    Args:
        input: [B, C, H, W]. Outside it are zeros.
        theta: [K, 2, 3].
        image_index: [K] integers. For many crops of one image, pass that image once and zeros here.
        output_size: one side, or height and width.
        align_corners: whether -1 and 1 are the centres of the corner pixels, rather than their outer edges.
        channels_last: whether the result has torch's channels-last memory format.

    Returns:
        [K, C, height, width].
    """
    size = pair(output_size)
    crops: Tensor = torch.ops.roihead.affine_crop(
        theta, image_index, input, size[0], size[1], align_corners, channels_last
    )
    return crops


def roi_crop(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    output_size: BroadcastingList2[int],
    spatial_scale: float = 1.0,
    align_corners: bool = False,
    channels_last: bool = False,
) -> Tensor:
    """Crops each box with `affine_crop`, and returns [K, C, height, width]. Computed in csrc/kernels/sampling/.

    Gradients reach `input` and `boxes`. The arguments that are not listed are the same as in `affine_crop`.

    Args:
        boxes: [K, 5] with the image's index first, or a list of each image's [R, 4], as in torchvision.
        spatial_scale: the pixels of `input` per pixel of the boxes' coordinates.
    """
    rois, image_index = split_boxes(boxes)
    theta = boxes_to_affine(_at_least_float32(rois) * spatial_scale, (input.size(2), input.size(3)), align_corners)
    return affine_crop(input, theta, image_index, output_size, align_corners, channels_last)


class RoICrop(MapPooler):
    """Calls `roi_crop` with fixed settings."""

    def __init__(
        self,
        output_size: BroadcastingList2[int],
        spatial_scale: float,
        align_corners: bool = False,
        channels_last: bool = False,
    ) -> None:
        super().__init__(output_size, spatial_scale, channels_last)
        self.align_corners = align_corners

    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        return roi_crop(input, rois, self.output_size, self.spatial_scale, self.align_corners, self.channels_last)


def boxes_to_affine(boxes: Tensor, image_size: tuple[int, int], align_corners: bool = False) -> Tensor:
    """Returns the matrices [K, 2, 3] that crop boxes [K, 4] from an image of this height and width.

    The whole image is the box (0, 0, width, height), or with `align_corners` (0, 0, width - 1, height - 1).
    """
    x1, y1, x2, y2 = _at_least_float32(boxes).unbind(1)
    zero = torch.zeros_like(x1)
    margin = 1 if align_corners else 0
    # Adding `zero` turns each size into a tensor, which `clamp` then keeps from being 0. Python's max() would fix the
    # example image's size in an exported graph.
    height = (zero + (image_size[0] - margin)).clamp(min=1)
    width = (zero + (image_size[1] - margin)).clamp(min=1)
    # In the coordinates from -1 to 1, a matrix scales by the box's share of the image and shifts to the box's centre.
    first_row = [(x2 - x1) / width, zero, (x1 + x2) / width - 1]
    second_row = [zero, (y2 - y1) / height, (y1 + y2) / height - 1]
    return _stack_matrices(first_row, second_row)


def invert_affine(theta: Tensor) -> Tensor:
    """Returns the inverses of [K, 2, 3] matrices.

    The inverse of a singular matrix is not finite, and `affine_crop` gives zeros for a matrix that is not finite.
    """
    a, b, tx, c, d, ty = _at_least_float32(theta).flatten(1).unbind(1)
    # The inverse of p -> M p + t is p -> inverse(M) p - inverse(M) t, where M is [[a, b], [c, d]].
    determinant = a * d - b * c
    return _stack_matrices([d, -b, b * ty - d * tx], [-c, a, c * tx - a * ty]) / determinant[:, None, None]


def similarity_matrix(parameters: Tensor) -> Tensor:
    """Returns [[s cos, -s sin, tx], [s sin, s cos, ty]] for each row [K, 4] of (angle in radians, scale s, tx, ty)."""
    angle, scale, tx, ty = _at_least_float32(parameters).unbind(1)
    cos = scale * angle.cos()
    sin = scale * angle.sin()
    return _stack_matrices([cos, -sin, tx], [sin, cos, ty])


def _stack_matrices(first_row: list[Tensor], second_row: list[Tensor]) -> Tensor:
    return torch.stack([torch.stack(first_row, dim=1), torch.stack(second_row, dim=1)], dim=1)


def _at_least_float32(coordinates: Tensor) -> Tensor:
    """Converts float16 and bfloat16 to float32, and leaves float64 as it is.

    Adding a float32 zero does so by type promotion. An `if` on the dtype could not be exported to ONNX.
    """
    return coordinates + torch.zeros([1], dtype=torch.float32, device=coordinates.device)
