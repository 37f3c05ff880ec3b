"""Feature pyramid grids (Chen et al., 2020): a row of pyramids, each built upwards from the one before."""

from collections.abc import Collection, Sequence

from torch import Tensor, nn
from torch.nn import functional

from ...head.layers import DEFAULT_STYLE, ConvBlock, Style


def _relu_conv(style: Style, in_width: int, width: int, kernel_size: int, stride: int = 1) -> ConvBlock:
    """Returns a ReLU, a convolution and the style's norm, in that order."""
    return ConvBlock(nn.ReLU(), *style.block(in_width, width, kernel_size, stride, relu=False))


class _Node(nn.Module):
    """Computes one level of one pyramid, as the sum of up to four paths.

    The paths have the paper's names:
        across_lateral: from the same level of the previous pyramid.
        across_skip: from the same level of the first pyramid.
        same_up: from the next finer level of this pyramid, if there is one.
        across_down: from the next coarser level of the previous pyramid, if there is one.
    """

    def __init__(self, width: int, style: Style, has_finer: bool, has_coarser: bool) -> None:
        super().__init__()
        self.across_lateral = _relu_conv(style, width, width, kernel_size=1)
        self.across_skip = _relu_conv(style, width, width, kernel_size=1)
        self.same_up = _relu_conv(style, width, width, kernel_size=3, stride=2) if has_finer else None
        across_down = nn.Sequential(nn.Upsample(scale_factor=2), _relu_conv(style, width, width, kernel_size=3))
        self.across_down = across_down if has_coarser else None

    def forward(self, first_pyramid: list[Tensor], previous_pyramid: list[Tensor], finer_maps: list[Tensor]) -> Tensor:
        """Returns this node's map. `finer_maps` are this pyramid's maps so far, so their number is the node's level."""
        level = len(finer_maps)
        x: Tensor = self.across_lateral(previous_pyramid[level]) + self.across_skip(first_pyramid[level])
        if self.same_up is not None:
            x = x + self.same_up(finer_maps[-1])
        if self.across_down is not None:
            x = x + self.across_down(previous_pyramid[level + 1])
        return x


class _SkippedNode(nn.Module):
    """Passes on the previous pyramid's map."""

    def forward(self, first_pyramid: list[Tensor], previous_pyramid: list[Tensor], finer_maps: list[Tensor]) -> Tensor:
        return previous_pyramid[len(finer_maps)]


class PyramidGrid(nn.Module):
    """Refines a pyramid several times over.

    Args:
        width: the number of channels of the output maps.
        inner: the number of channels of the pyramids between the input and the output.
        pyramids: how many pyramids follow the first pyramid.
        skipped: for each output level, the indices of the pyramids that pass that level on unchanged.
        channels: the number of channels of each input map.
        style: the type of convolution and norm within the pyramids.
    """

    def __init__(
        self,
        channels: Sequence[int],
        width: int,
        inner: int,
        pyramids: int,
        skipped: Sequence[Collection[int]],
        style: Style,
    ) -> None:
        super().__init__()
        levels = len(skipped)
        self.channels = [width] * levels
        self.lateral_convs = nn.ModuleList(nn.Conv2d(in_width, inner, 1) for in_width in channels)
        self.fpn_transitions = nn.ModuleList()
        for pyramid in range(pyramids):
            nodes = nn.ModuleList()
            for level in range(levels):
                if pyramid in skipped[level]:
                    nodes.append(_SkippedNode())
                else:
                    nodes.append(_Node(inner, style, has_finer=level > 0, has_coarser=level + 1 < levels))
            self.fpn_transitions.append(nodes)
        self.output_transition = nn.ModuleList(
            _relu_conv(DEFAULT_STYLE, inner, width, kernel_size=3) for _ in range(levels)
        )

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        first_pyramid = [conv(inputs[level]) for level, conv in enumerate(self.lateral_convs)]
        # Add any missing coarser levels, each from every other pixel of the level before.
        for _ in range(len(self.channels) - len(first_pyramid)):
            first_pyramid.append(functional.max_pool2d(first_pyramid[-1], kernel_size=1, stride=2))
        pyramid = first_pyramid
        for nodes in self.fpn_transitions:
            next_pyramid: list[Tensor] = []
            for node in nodes:  # type: ignore[attr-defined]
                next_pyramid.append(node(first_pyramid, pyramid, next_pyramid))
            pyramid = next_pyramid
        return [conv(pyramid[level]) for level, conv in enumerate(self.output_transition)]
