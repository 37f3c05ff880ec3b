"""Deformable convolution and deformable RoI pooling (Dai et al., 2017), with the masks of Zhu et al. (2019).

Kernels: csrc/kernels/deform_columns/ and csrc/kernels/sampling/.
Reference implementations: reference/deform_columns.py and reference/sampling.py.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from .pooling import roi_align
from .single_map import BroadcastingList2, pair, split_boxes

# torch.fx cannot trace through the branches of these functions, so it records each call as one node.
torch.fx.wrap("deform_conv2d")
torch.fx.wrap("_convolve")
torch.fx.wrap("deform_roi_pool")


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: tuple[int, int] = (1, 1),
    padding: tuple[int, int] = (0, 0),
    dilation: tuple[int, int] = (1, 1),
    mask: Tensor | None = None,
    channels_last: bool = False,
) -> Tensor:
    """Convolves with taps that each move by an offset, as torchvision does. Gradients reach every tensor.

    csrc/kernels/deform_columns/ gathers the samples, and the runtime's own 1x1 convolution weighs them.

    A tap is one position of the convolution's kernel, so a 3x3 kernel has 9 taps. h and w are the output's height and
    width.

    Args:
        input: [B, C, H, W]. Outside it are zeros.
        offset: [B, offset groups * taps * 2, h, w], as (y, x) in pixels. A tap whose offset is not finite reads zero.
        weight: [out channels, C / groups, kernel height, kernel width]. Its taps are numbered row by row.
        bias: [out channels].
        stride, padding, dilation: as in `conv2d`.
        mask: [B, offset groups * taps, h, w], which multiplies the samples.
        channels_last: whether the result has torch's channels-last memory format.

    Returns:
        [B, out channels, h, w], contiguous unless `channels_last`.
    """
    # In a trace, sizes are tensors. int() makes them constants, which the op's attributes must be.
    kernel_size = [int(weight.size(2)), int(weight.size(3))]
    groups = int(input.size(1)) // int(weight.size(1))
    geometry = kernel_size + list(pair(stride)) + list(pair(padding)) + list(pair(dilation))
    return _convolve(input, offset, mask, weight, bias, geometry, groups, channels_last)


def _convolve(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    geometry: list[int],
    groups: int,
    channels_last: bool,
) -> Tensor:
    """Runs the convolution. `geometry` is the kernel's size, the stride, the padding and the dilation, each y and x."""
    if mask is not None:
        if not torch.jit.is_tracing() and not torch.jit.is_scripting() and offset.size(1) != 2 * mask.size(1):
            raise ValueError(f"mask must have half of offset's {offset.size(1)} channels, but has {mask.size(1)}")
        offset = torch.cat([offset, mask], dim=1)  # the op takes the mask as further channels of the offsets
    if not torch.jit.is_scripting() and _autograd_would_save_columns(weight):
        output: Tensor = _checkpointed_gather_and_weigh(input, offset, weight, bias, geometry, mask is not None, groups)
    else:
        output = _gather_and_weigh(input, offset, weight, bias, geometry, mask is not None, groups)
    return output if channels_last else output.contiguous()


def _gather_and_weigh(
    input: Tensor, offsets: Tensor, weight: Tensor, bias: Tensor | None, geometry: list[int], masked: bool, groups: int
) -> Tensor:
    """Gathers the columns [B, C * taps, h, w], which are the samples that the taps read, and applies the weights."""
    height, width, stride_y, stride_x, padding_y, padding_x, dilation_y, dilation_x = geometry
    channels_last = True  # the convolution would otherwise copy the columns into another memory format
    columns = torch.ops.roihead.deform_columns(
        offsets,
        input,
        height,
        width,
        stride_y,
        stride_x,
        padding_y,
        padding_x,
        dilation_y,
        dilation_x,
        masked,
        channels_last,
    )
    return functional.conv2d(columns, weight.reshape(weight.size(0), -1, 1, 1), bias, groups=groups)


def _autograd_would_save_columns(weight: Tensor) -> bool:
    """Tells whether eager autograd would keep the columns for the backward pass. A compiler decides for itself."""
    is_eager = not torch.jit.is_tracing() and not torch.compiler.is_compiling()
    return is_eager and torch.is_grad_enabled() and weight.requires_grad


def _checkpointed_gather_and_weigh(*arguments: object) -> Tensor:
    """Calls `_gather_and_weigh` so that the backward pass gathers the columns again, rather than storing them.

    This saves memory: the columns of a 3x3 kernel are nine times as large as the input.
    """
    output: Tensor = checkpoint(_gather_and_weigh, *arguments, use_reentrant=False, preserve_rng_state=False)
    return output


class DeformConv2d(nn.Module):
    """Calls `deform_conv2d` with the parameters of an `nn.Conv2d`, which it initialises in the same way."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: BroadcastingList2[int],
        stride: BroadcastingList2[int] = 1,
        padding: BroadcastingList2[int] = 0,
        dilation: BroadcastingList2[int] = 1,
        groups: int = 1,
        bias: bool = True,
        channels_last: bool = False,
    ) -> None:
        super().__init__()
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.groups = groups
        self.kernel_size = pair(kernel_size)
        self.stride = pair(stride)
        self.padding = pair(padding)
        self.dilation = pair(dilation)
        self.channels_last = channels_last
        conv = nn.Conv2d(in_channels, out_channels, self.kernel_size, groups=groups, bias=bias)
        self.weight = conv.weight
        self.bias = conv.bias

    def reset_parameters(self) -> None:
        nn.Conv2d.reset_parameters(self)  # type: ignore[arg-type]

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        geometry = list(self.kernel_size + self.stride + self.padding + self.dilation)
        return _convolve(input, offset, mask, self.weight, self.bias, geometry, self.groups, self.channels_last)

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, stride={self.stride}, "
            f"padding={self.padding}, dilation={self.dilation}, groups={self.groups}"
        )


def deform_roi_pool(
    input: Tensor,
    rois: Tensor | list[Tensor],
    offset: Tensor | None,
    output_size: BroadcastingList2[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    gamma: float = 0.1,
    channels_last: bool = False,
) -> Tensor:
    """Does an aligned `roi_align` in which each bin moves by an offset, as mmcv does.

    Computed in csrc/kernels/sampling/. Gradients reach `input` and `offset`.

    Args:
        input: [B, C, H, W].
        rois: [K, 5] with the image's index first, or a list of each image's [R, 4]. A box that is not finite pools to
            zeros and reads nothing, but still needs its index.
        offset: [K, 2, height, width], as (x, y). Without it nothing moves.
        output_size, spatial_scale, sampling_ratio, channels_last: as in `roi_align`.
        gamma: the share of the box's width and height by which an offset of 1 moves a bin.

    Returns:
        [K, C, height, width].
    """
    size = pair(output_size)
    if offset is None:
        return roi_align(input, rois, size, spatial_scale, sampling_ratio, aligned=True, channels_last=channels_last)
    boxes, image_index = split_boxes(rois)
    pooled: Tensor = torch.ops.roihead.deform_roi_pool(
        boxes, image_index, offset, input, size[0], size[1], spatial_scale, max(sampling_ratio, 0), gamma, channels_last
    )
    return pooled
