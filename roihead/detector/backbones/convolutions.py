"""Convolutions that stand in for a ResNet's. Each is made as `nn.Conv2d` is."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...ops import deform_conv2d


class Deformable(nn.Conv2d):
    """Predicts where to sample (Dai et al., 2017) and, if `modulated`, each sample's weight (Zhu et al., 2019)."""

    if TYPE_CHECKING:  # pairs
        stride: Any
        dilation: Any

    def __init__(self, *sizes: Any, bias: bool, offset_groups: int, modulated: bool) -> None:
        super().__init__(*sizes, bias=bias)  # type: ignore[misc]
        self.offsets, self.modulated = 18 * offset_groups, modulated
        self.conv_offset = _at_rest(self.in_channels, (18 + 9 * modulated) * offset_groups, self.stride, self.dilation)

    def forward(self, input: Tensor) -> Tensor:
        offset = self.conv_offset(input)
        mask: Tensor | None = None
        if self.modulated:
            # ONNX Runtime would make two slices of one tensor a Split, whose uploads no CUDA graph holds.
            offset, mask = offset[:, : self.offsets], offset.sigmoid()[:, self.offsets :]
        return deform_conv2d(input, offset, self.weight, self.bias, self.stride, self.dilation, self.dilation, mask)


def _at_rest(in_width: int, width: int, stride: Any, dilation: Any = 1) -> nn.Conv2d:
    layer = nn.Conv2d(in_width, width, 3, stride, dilation, dilation)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class Standardised(nn.Conv2d):
    """Each filter has a mean of 0 and a spread of 1 (Qiao et al., 2019) or, if `adaptive`, stored ones."""

    def __init__(self, *sizes: Any, bias: bool, adaptive: bool = False) -> None:
        super().__init__(*sizes, bias=bias)  # type: ignore[misc]
        self.register_buffer("weight_gamma", torch.ones(self.out_channels, 1, 1, 1) if adaptive else None)
        self.register_buffer("weight_beta", torch.zeros(self.out_channels, 1, 1, 1) if adaptive else None)
        self.is_folded = False

    if TYPE_CHECKING:  # tensors or None
        weight_gamma: Any
        weight_beta: Any

    def filters(self) -> Tensor:
        if self.is_folded:
            return self.weight
        variance, mean = torch.var_mean(self.weight, [1, 2, 3], keepdim=True)
        if self.weight_gamma is None:
            return (self.weight - mean) / (variance.sqrt() + 1e-5)
        else:
            return torch.addcmul(self.weight_beta, (self.weight - mean) / (variance + 1e-5).sqrt(), self.weight_gamma)

    def forward(self, input: Tensor) -> Tensor:
        result: Tensor = self._conv_forward(input, self.filters(), self.bias)
        return result

    def fold(self) -> None:
        """Standardises once and for all, which suits a copy that will not train."""
        self.weight.data, self.is_folded = self.filters().detach(), True


class Switchable(Standardised):
    """DetectoRS's (Qiao et al., 2021): each pixel mixes the convolution with one of three times its dilation."""

    if TYPE_CHECKING:  # pairs
        stride: Any
        dilation: Any

    def __init__(self, *sizes: Any, bias: bool, deformable: bool) -> None:
        super().__init__(*sizes, bias=bias, adaptive=True)
        width = self.in_channels
        self.pre_context, self.post_context = nn.Conv2d(width, width, 1), nn.Conv2d(width, width, 1)
        self.switch, self.weight_diff = nn.Conv2d(width, 1, 1, sizes[3]), nn.Parameter(torch.zeros_like(self.weight))
        self.offset_s: Any = _at_rest(width, 18, self.stride) if deformable else None
        self.offset_l: Any = _at_rest(width, 18, self.stride) if deformable else None

    def forward(self, input: Tensor) -> Tensor:
        x = input + self.pre_context(input.mean([2, 3], keepdim=True))
        smooth = functional.avg_pool2d(functional.pad(x, [2, 2, 2, 2], mode="reflect"), 5, 1)
        weight, near, far = self.filters(), self.dilation, (3 * self.dilation[0], 3 * self.dilation[1])
        if self.offset_s is not None:
            small = deform_conv2d(x, self.offset_s(smooth), weight, None, self.stride, near, near)
            large = deform_conv2d(x, self.offset_l(smooth), weight + self.weight_diff, None, self.stride, far, far)
        else:
            small = functional.conv2d(x, weight, None, self.stride, near, near, self.groups)
            large = functional.conv2d(x, weight + self.weight_diff, None, self.stride, far, far, self.groups)
        mixed = large + self.switch(smooth) * (small - large)
        result: Tensor = mixed + self.post_context(mixed.mean([2, 3], keepdim=True))
        return result
