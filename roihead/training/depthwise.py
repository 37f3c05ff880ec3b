"""Works around the depthwise convolutions that a CPU trains slowly in bfloat16.

In bfloat16, oneDNN's backward pass takes up to 40 times as long for a depthwise convolution with a stride. For a kernel
wider than 3, it has no fast gradient of the weights at all. Those few layers would take half of a MobileNet's step.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional


class Float32Conv2d(nn.Conv2d):
    """A convolution that computes in float32 under a CPU's autocast too."""

    padding: tuple[int, ...]  # never a word such as "same"

    def forward(self, input: Tensor) -> Tensor:
        # Autocast has a rule for `conv2d`, and none for this op behind it.
        output = torch.convolution(
            input.float(), self.weight, self.bias, self.stride, self.padding, self.dilation, False, [0, 0], self.groups
        )
        return output.to(input.dtype)


class SplitConv2d(nn.Conv2d):
    """A padded 5 by 5 convolution, as the sum of those with its kernel's first three columns and its last two."""

    def forward(self, input: Tensor) -> Tensor:
        left = functional.pad(input, (2, 0))
        right = functional.pad(input, (-1, 2))
        output = functional.conv2d(left, self.weight[:, :, :, :3], self.bias, padding=(2, 0), groups=self.groups)
        return output + functional.conv2d(right, self.weight[:, :, :, 3:], padding=(2, 0), groups=self.groups)


def speed_up_depthwise(model: nn.Module) -> None:
    """Changes the class of each such convolution, in place. The state dict stays as it is."""
    for layer in model.modules():
        if type(layer) is nn.Conv2d and _is_slow_in_bfloat16(layer):
            layer.__class__ = SplitConv2d if _can_be_split(layer) else Float32Conv2d


def _is_slow_in_bfloat16(layer: nn.Conv2d) -> bool:
    is_depthwise = 1 < layer.groups == layer.in_channels
    has_plain_padding = layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    return is_depthwise and has_plain_padding and (max(layer.stride) > 1 or max(layer.kernel_size) > 3)


def _can_be_split(layer: nn.Conv2d) -> bool:
    return layer.kernel_size == (5, 5) and layer.padding == (2, 2) and layer.stride == layer.dilation == (1, 1)
