"""Convolutions that replace a ResNet's. Each takes the positional arguments of `nn.Conv2d`."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...ops import deform_conv2d

_TAPS = 9  # the positions in a 3 by 3 kernel. Each has an offset in y and in x


class Deformable(nn.Conv2d):
    """Predicts where to sample (Dai et al., 2017) and, if `modulated`, each sample's weight (Zhu et al., 2019).

    The kernel must be 3 by 3. The input channels are split into `offset_groups` groups, each with separate offsets.
    """

    if TYPE_CHECKING:  # pairs
        stride: Any
        dilation: Any

    def __init__(self, *conv_arguments: Any, bias: bool, offset_groups: int, modulated: bool) -> None:
        super().__init__(*conv_arguments, bias=bias)  # type: ignore[misc]
        self.modulated = modulated
        self.offset_channels = 2 * _TAPS * offset_groups
        mask_channels = _TAPS * offset_groups if modulated else 0
        self.conv_offset = _zero_initialised_conv(
            self.in_channels, self.offset_channels + mask_channels, self.stride, self.dilation
        )

    def forward(self, input: Tensor) -> Tensor:
        offset = self.conv_offset(input)
        mask: Tensor | None = None
        if self.modulated:
            # The sigmoid comes before the slice on purpose. ONNX Runtime would merge two slices of one tensor into a
            # Split node, which copies from the host at every run, and so cannot be captured in a CUDA graph.
            mask = offset.sigmoid()[:, self.offset_channels :]
            offset = offset[:, : self.offset_channels]
        padding = self.dilation  # this padding keeps the map's size under a 3 by 3 kernel
        return deform_conv2d(input, offset, self.weight, self.bias, self.stride, padding, self.dilation, mask)


def _zero_initialised_conv(in_width: int, width: int, stride: Any, dilation: Any = 1) -> nn.Conv2d:
    """Returns a 3 by 3 convolution that predicts offsets, and at first moves nothing."""
    layer = nn.Conv2d(in_width, width, 3, stride, padding=dilation, dilation=dilation)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class Standardised(nn.Conv2d):
    """Gives each filter a mean of 0 and a standard deviation of 1 (Qiao et al., 2019).

    If `adaptive`, the mean is the buffer `weight_beta` instead, and the standard deviation is `weight_gamma`.
    """

    def __init__(self, *conv_arguments: Any, bias: bool, adaptive: bool = False) -> None:
        super().__init__(*conv_arguments, bias=bias)  # type: ignore[misc]
        self.register_buffer("weight_gamma", torch.ones(self.out_channels, 1, 1, 1) if adaptive else None)
        self.register_buffer("weight_beta", torch.zeros(self.out_channels, 1, 1, 1) if adaptive else None)
        self.is_folded = False

    if TYPE_CHECKING:  # tensors or None
        weight_gamma: Any
        weight_beta: Any

    def standardised_weight(self) -> Tensor:
        """Returns the weight that the convolution applies."""
        if self.is_folded:
            return self.weight
        variance, mean = torch.var_mean(self.weight, [1, 2, 3], keepdim=True)
        eps = 1e-5
        # The two original layers add `eps` in different places, and their checkpoints depend on that.
        if self.weight_gamma is None:
            return (self.weight - mean) / (variance.sqrt() + eps)
        else:
            return torch.addcmul(self.weight_beta, (self.weight - mean) / (variance + eps).sqrt(), self.weight_gamma)

    def forward(self, input: Tensor) -> Tensor:
        result: Tensor = self._conv_forward(input, self.standardised_weight(), self.bias)
        return result

    def fold(self) -> None:
        """Replaces the weight with its standardised value. Use it only on a copy of the model that will not train."""
        self.weight.data = self.standardised_weight().detach()
        self.is_folded = True


class Switchable(Standardised):
    """DetectoRS's switchable atrous convolution (Qiao et al., 2021).

    The kernel runs twice: at the given dilation, and at three times that dilation with `weight_diff` added. A learned
    switch blends the two results at each pixel. If `deformable`, both runs also sample at predicted offsets.
    """

    if TYPE_CHECKING:  # pairs
        stride: Any
        dilation: Any

    def __init__(self, *conv_arguments: Any, bias: bool, deformable: bool) -> None:
        super().__init__(*conv_arguments, bias=bias, adaptive=True)
        width = self.in_channels
        self.pre_context = nn.Conv2d(width, width, 1)
        self.post_context = nn.Conv2d(width, width, 1)
        self.switch = nn.Conv2d(width, 1, 1, self.stride)
        self.weight_diff = nn.Parameter(torch.zeros_like(self.weight))
        # The two layers are both set or both None. Their type is `Any` because mypy cannot know that.
        self.offset_s: Any = _zero_initialised_conv(width, 2 * _TAPS, self.stride) if deformable else None
        self.offset_l: Any = _zero_initialised_conv(width, 2 * _TAPS, self.stride) if deformable else None

    def forward(self, input: Tensor) -> Tensor:
        x = input + self.pre_context(input.mean([2, 3], keepdim=True))
        # This is a 5x5 mean. Two mirrored pixels on every side keep the map's size.
        smoothed = functional.avg_pool2d(functional.pad(x, [2, 2, 2, 2], mode="reflect"), kernel_size=5, stride=1)
        small_weight = self.standardised_weight()
        large_weight = small_weight + self.weight_diff
        # The calls below pass each dilation twice. The first is the padding, which keeps the size under a 3 by 3
        # kernel.
        small_dilation = self.dilation
        large_dilation = (3 * self.dilation[0], 3 * self.dilation[1])
        no_bias: Tensor | None = None
        if self.offset_s is not None:
            small_offset = self.offset_s(smoothed)
            large_offset = self.offset_l(smoothed)
            small = deform_conv2d(x, small_offset, small_weight, no_bias, self.stride, small_dilation, small_dilation)
            large = deform_conv2d(x, large_offset, large_weight, no_bias, self.stride, large_dilation, large_dilation)
        else:
            small = functional.conv2d(
                x, small_weight, no_bias, self.stride, small_dilation, small_dilation, self.groups
            )
            large = functional.conv2d(
                x, large_weight, no_bias, self.stride, large_dilation, large_dilation, self.groups
            )
        mixed = large + self.switch(smoothed) * (small - large)
        result: Tensor = mixed + self.post_context(mixed.mean([2, 3], keepdim=True))
        return result
