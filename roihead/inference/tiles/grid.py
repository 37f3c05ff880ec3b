"""Where the tiles of an image lie."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._numbers import ceil_div

MIN_TILE_SIDE = 16
DEFAULT_OVERLAP = 0.2
_MAX_OVERLAP = 0.75


class Grid:
    """Square tiles, spread evenly over an image and numbered row by row.

    Args:
        size: the image's height and width.
        overlap: the minimum, in pixels or, below 1, as a share of `side`.

    Attributes:
        tops, lefts: where each row and each column of tiles starts.
        cuts: [tiles, 4], the box at whose sides each tile cuts the image. A side is infinite where the image ends.
        cores: the same for the part of each tile that reaches to the middle of each overlap. Cores do not overlap.
    """

    def __init__(self, size: Sequence[int], side: int, overlap: float) -> None:
        self.size = size[0], size[1]
        self.side = side
        overlap = overlap_in_pixels(overlap, side)
        self.tops = _tile_starts(size[0], side, overlap)
        self.lefts = _tile_starts(size[1], side, overlap)
        self.cuts = _boxes_of_grid(self.lefts[1:], self.tops[1:], self.lefts[:-1] + side, self.tops[:-1] + side)
        middle_xs = (self.lefts[1:] + self.lefts[:-1] + side) / 2
        middle_ys = (self.tops[1:] + self.tops[:-1] + side) / 2
        self.cores = _boxes_of_grid(middle_xs, middle_ys, middle_xs, middle_ys)

    def __len__(self) -> int:
        return len(self.tops) * len(self.lefts)

    def corner(self, tile: int) -> tuple[int, int]:
        """Returns a tile's top and left."""
        row, column = divmod(tile, len(self.lefts))
        return int(self.tops[row]), int(self.lefts[column])

    def margins(self, boxes: NDArray[Any], tiles: NDArray[Any]) -> NDArray[Any]:
        """Returns the distance from each box to the nearest side at which its tile cuts the image."""
        inwards = (boxes - self.cuts[tiles]) * [1, 1, -1, -1]
        return np.asarray(inwards.min(1))


def overlap_in_pixels(overlap: float, side: int) -> int:
    pixels = round(overlap * side if overlap < 1 else overlap)
    if not 0 <= pixels <= _MAX_OVERLAP * side:
        raise ValueError(f"the overlap must be from 0 to {_MAX_OVERLAP:.0%} of a tile, but is {overlap} for {side}")
    return pixels


def _tile_starts(length: int, side: int, overlap: int) -> NDArray[np.int64]:
    count = max(ceil_div(length - overlap, side - overlap), 1)
    return np.linspace(0, max(length - side, 0), count).round().astype(np.int64)


def _boxes_of_grid(x1: NDArray[Any], y1: NDArray[Any], x2: NDArray[Any], y2: NDArray[Any]) -> NDArray[Any]:
    """Returns a box for each tile from the sides of the columns and rows, which lack those at the image's border."""
    top_lefts = np.meshgrid([-np.inf, *x1], [-np.inf, *y1])
    bottom_rights = np.meshgrid([*x2, np.inf], [*y2, np.inf])
    return np.stack([*top_lefts, *bottom_rights], 2).reshape(-1, 4)
