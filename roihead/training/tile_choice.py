"""Chooses tiles for images so large that resizing them whole would lose their objects. No torch."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._numbers import round_up
from ..inference.tiles import MIN_TILE_SIDE
from ..structures.dataset import Sample
from ..structures.metadata import Resize
from .planning import MAX_IMAGE_SIDE, SIZE_MULTIPLE, SMALL_OBJECT_PIXELS

# An object is lost if a large image is shrunk by this much or more, and leaves it with a side under `_MIN_OBJECT_SIDE`.
_MAX_SCALE = 0.75
_MIN_OBJECT_SIDE = 12
# Tiles are chosen if this share of all objects is lost, or most objects of a class that has a few.
_MIN_LOST_SHARE = 0.25
_MIN_LOST_OF_CLASS = 5
_PREFERRED_INPUT_SIDE = 512
_TILE_PER_LARGE_OBJECT = 2
_MAX_TILE_GROWTH = 2  # a tile may grow this much to hold the large objects
_MAX_PADDED_TILE = 2048  # a tile up to this side is cheap, however much of it is padding


class TileChoice(NamedTuple):
    side: int
    reason: str


def choose_tile(samples: Sequence[Sample], resize: Resize, has_fixed_input: bool) -> TileChoice | None:
    """Returns the tile that keeps the objects learnable, or None if whole images do.

    Args:
        resize: how the model would resize whole images.
        has_fixed_input: whether it would resize tiles by that rule too. Otherwise its size is planned for the tiles.
    """
    lost_sides = []
    resized_sides = []
    long_sides = []
    counts: Counter[str] = Counter()
    lost_counts: Counter[str] = Counter()
    for sample in samples:
        height, width = sample.size
        scale = math.sqrt(math.prod(resize.size_for(height, width)) / (height * width))
        is_shrunk = height * width > MAX_IMAGE_SIDE**2 and scale <= _MAX_SCALE
        for annotation in sample.annotations:
            if annotation.reason_not_trained(sample.size):
                continue
            x1, y1, x2, y2 = annotation.box
            side = math.sqrt((x2 - x1) * (y2 - y1))
            long_sides.append(max(x2 - x1, y2 - y1))
            counts[annotation.class_name] += 1
            if is_shrunk and side * scale < _MIN_OBJECT_SIDE:
                lost_sides.append(side)
                resized_sides.append(side * scale)
                lost_counts[annotation.class_name] += 1
    loses_a_class = any(lost >= _MIN_LOST_OF_CLASS and 2 * lost > counts[name] for name, lost in lost_counts.items())
    if not lost_sides or (len(lost_sides) < _MIN_LOST_SHARE * len(long_sides) and not loses_a_class):
        return None

    # A tile is shrunk only so far that the small objects keep `SMALL_OBJECT_PIXELS`.
    small = float(np.quantile(lost_sides, 0.05))
    input_side = min(resize.size_for(MAX_IMAGE_SIDE, MAX_IMAGE_SIDE)) if has_fixed_input else _PREFERRED_INPUT_SIDE
    min_side = input_side * max(small / SMALL_OBJECT_PIXELS, 1)
    max_side = min_side * _MAX_TILE_GROWTH
    if has_fixed_input:  # where a larger tile shrinks the objects
        max_side = min(max_side, input_side * max(small / _MIN_OBJECT_SIDE, 1))
    wanted = np.clip(_TILE_PER_LARGE_OBJECT * np.quantile(long_sides, 0.99), min_side, max_side)
    tile = max(round_up(math.floor(wanted), SIZE_MULTIPLE), MIN_TILE_SIDE)
    reason = (
        f"Whole images would shrink {len(lost_sides):,} of {len(long_sides):,} objects from about "
        f"{np.median(lost_sides):.0f} to {np.median(resized_sides):.0f} pixels, so the model takes tiles of {tile}. "
        "--tile 0 turns them off"
    )
    return TileChoice(tile, reason)


def check_tile(tile: int, samples: Sequence[Sample]) -> None:
    """Refuses a tile that would be mostly padding in every image, and large enough to exhaust the memory."""
    largest = max(samples, key=lambda sample: max(sample.size))
    height, width = largest.size
    if tile > max(2 * height, 2 * width, _MAX_PADDED_TILE):
        raise ValueError(
            f"a tile of {tile:,} pixels is far larger than the largest image, {largest.path}, which is "
            f"{width}x{height}. Give a smaller --tile, or --tile 0 for whole images"
        )
