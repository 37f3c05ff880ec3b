"""Feature pyramid grids (Chen et al., 2020): a row of pyramids, each built upwards from the one before."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor, nn

from ...head.layers import ConvBlock, Style


def _link(style: Style, in_width: int, width: int, size: int, stride: int = 1) -> ConvBlock:
    return ConvBlock(nn.ReLU(), *style.block(in_width, width, size, stride, relu=False))


class _Node(nn.Module):
    def __init__(self, width: int, style: Style, has_finer: bool, has_coarser: bool) -> None:
        super().__init__()
        self.across_lateral, self.across_skip = _link(style, width, width, 1), _link(style, width, width, 1)
        self.same_up: Any = _link(style, width, width, 3, 2) if has_finer else None
        coarser = nn.Sequential(nn.Upsample(scale_factor=2), _link(style, width, width, 3))
        self.across_down: Any = coarser if has_coarser else None

    def forward(self, first: list[Tensor], before: list[Tensor], finer: list[Tensor]) -> Tensor:
        level = len(finer)
        x: Tensor = self.across_lateral(before[level]) + self.across_skip(first[level])
        if self.same_up is not None:
            x = x + self.same_up(finer[-1])
        if self.across_down is not None:
            x = x + self.across_down(before[level + 1])
        return x


class _Skipped(nn.Module):
    def forward(self, first: list[Tensor], before: list[Tensor], finer: list[Tensor]) -> Tensor:
        return before[len(finer)]


class PyramidGrid(nn.Module):
    """`skipped` has for each level the pyramids that leave it as it is."""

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
        self.lateral_convs = nn.ModuleList(nn.Conv2d(own, inner, 1) for own in channels)
        self.fpn_transitions = nn.ModuleList(
            nn.ModuleList(
                _Skipped() if pyramid in own else _Node(inner, style, level > 0, level + 1 < levels)
                for level, own in enumerate(skipped)
            )
            for pyramid in range(pyramids)
        )
        self.output_transition = nn.ModuleList(_link(Style(), inner, width, 3) for _ in skipped)

    def forward(self, given: list[Tensor]) -> list[Tensor]:
        first = [conv(given[level]) for level, conv in enumerate(self.lateral_convs)]
        for _ in range(len(self.channels) - len(first)):
            first.append(nn.functional.max_pool2d(first[-1], 1, 2))
        maps = first
        for pyramid in self.fpn_transitions:
            made: list[Tensor] = []
            for node in pyramid:  # type: ignore[attr-defined]
                made.append(node(first, maps, made))
            maps = made
        return [link(maps[level]) for level, link in enumerate(self.output_transition)]
