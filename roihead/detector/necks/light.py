"""The neck of the designed models."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

from ...head.layers import Style

_COARSE_DEPTH = 2


class LightFPN(nn.Module):
    """A narrow FPN with the call of torchvision's. It adds one coarser map, for the RPN.

    In an ordinary FPN every layer is linear, and the output convolutions feed no other level. Here each level has a
    residual block of convolutions with BatchNorm and ReLU, whose result goes on to the next finer level. So the finest
    map is deep even on a shallow backbone, and the RPN needs no hidden layer. An export folds the BatchNorms away.

    Args:
        channels: those of each input map, finest first.
        width: the channels of each output map.
        fine_depth: the convolutions of the finest level's block.
    """

    def __init__(self, channels: Sequence[int], width: int, fine_depth: int) -> None:
        super().__init__()
        depths = [fine_depth] + [_COARSE_DEPTH] * (len(channels) - 1)
        self.top_down = nn.ModuleList()
        for in_width, depth in zip(reversed(channels), reversed(depths), strict=True):
            self.top_down.append(_Level(in_width, width, depth))

    def forward(self, maps: dict[str, Tensor]) -> dict[str, Tensor]:
        inputs = list(maps.values())
        outputs: list[Tensor] = []  # coarsest first
        for index, level in enumerate(self.top_down):
            coarser = outputs[-1] if index > 0 else None
            outputs.append(level(inputs[len(inputs) - 1 - index], coarser))
        pyramid: dict[str, Tensor] = {}
        for index, name in enumerate(maps.keys()):
            pyramid[name] = outputs[len(outputs) - 1 - index]
        pyramid["pool"] = functional.max_pool2d(outputs[0], kernel_size=1, stride=2)
        return pyramid


class _Level(nn.Module):
    def __init__(self, in_width: int, width: int, depth: int) -> None:
        super().__init__()
        style = Style(norm=nn.BatchNorm2d)
        self.lateral = style.block(in_width, width, kernel_size=1, relu=False)
        self.block = style.blocks(width, [width] * depth)

    def forward(self, features: Tensor, coarser: Tensor | None) -> Tensor:
        x: Tensor = self.lateral(features)
        if coarser is not None:
            # Batches are padded to the coarsest stride, so each map is exactly twice the size of the next.
            x = x + functional.interpolate(coarser, scale_factor=2.0)
        output: Tensor = x + self.block(x)
        return output
