"""Keeps the depthwise convolutions in float32 that a CPU trains slowly in bfloat16.

In bfloat16, oneDNN's backward pass takes up to 40 times as long for a depthwise convolution with a stride, and 3 times
for one larger than 3 by 3. Those few layers would take half of a MobileNet's step.
"""

import torch
from torch import Tensor, nn


class Float32Conv2d(nn.Conv2d):
    """A convolution that computes in float32 under a CPU's autocast too."""

    padding: tuple[int, ...]  # never a word such as "same"

    def forward(self, input: Tensor) -> Tensor:
        # Autocast has a rule for `conv2d`, and none for this op behind it.
        output = torch.convolution(
            input.float(), self.weight, self.bias, self.stride, self.padding, self.dilation, False, [0, 0], self.groups
        )
        return output.to(input.dtype)


def keep_depthwise_in_float32(model: nn.Module) -> None:
    """Changes the class of each such convolution, in place. The state dict stays as it is."""
    for layer in model.modules():
        if type(layer) is nn.Conv2d and _is_slow_in_bfloat16(layer):
            layer.__class__ = Float32Conv2d


def _is_slow_in_bfloat16(layer: nn.Conv2d) -> bool:
    is_depthwise = 1 < layer.groups == layer.in_channels
    has_plain_padding = layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    return is_depthwise and has_plain_padding and (max(layer.stride) > 1 or max(layer.kernel_size) > 3)
