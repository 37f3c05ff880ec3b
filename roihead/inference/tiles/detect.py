"""Runs a model on each tile of an image. Until the end, masks are kept unpasted and as bytes, to save memory."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from ...data.images import ImageSource, Pixels
from ...data.images.source import read_square
from ...structures.detections import Detections
from ...structures.metadata import Metadata
from .grid import Grid
from .merge import merge_tiles

_MASKS_PER_CHUNK = 256


class TileLog:
    """Holds the detections of the finished tiles. A subclass may store them, show the progress or share the work."""

    def __init__(self) -> None:
        self.finished: dict[int, Detections] = {}

    def add(self, tile: int, detections: Detections) -> None:
        self.finished[tile] = detections

    def remaining(self, count: int) -> Iterable[int]:
        """Returns the numbers of the unfinished tiles, in a grid of `count` tiles."""
        return [tile for tile in range(count) if tile not in self.finished]

    def map(self, paste: Callable[[Detections], Detections], chunks: Iterable[Detections]) -> Iterable[Detections]:
        """Pastes the masks of each chunk of the merged detections, in order. `paste` can be pickled."""
        return map(paste, chunks)


def detect_in_tiles(
    image: ImageSource,
    grid: Grid,
    detect: Callable[[list[Pixels]], list[Detections]],
    metadata: Metadata,
    mask_form: str,
    batch_size: int = 1,
    log: TileLog | None = None,
    select: Callable[[Detections], Detections] | None = None,
) -> Detections:
    """Returns one image's detections, merged from those of its tiles.

    Args:
        detect: returns the detections of a batch of tiles, with any masks unpasted.
        mask_form: the form of the returned masks, as in `Predictor`.
        batch_size: how many tiles `detect` gets at once.
        log: holds the tiles that are finished already, and receives the others. It is emptied before the merge, to free
            memory.
        select: returns the merged detections to keep, before their masks are pasted.
    """
    log = log or TileLog()
    for tiles in tile_batches(log.remaining(len(grid)), batch_size):
        for tile, detections in detect_tile_batch(image, grid, detect, tiles).items():
            log.add(tile, detections)

    if log.finished:
        counts = np.array([len(log.finished.get(tile, ())) for tile in range(len(grid))])
        candidates = Detections.concatenate([log.finished[tile] for tile in sorted(log.finished)])
        log.finished.clear()
        detections = merge_tiles(candidates, counts, grid)
        del candidates
    # Every tile is blank. The model runs once all the same, to give the empty result its columns and their shapes.
    else:
        [detections] = detect([read_square(image, 0, 0, grid.side)])
        detections = _place_in_image(detections[:0], grid, 0)

    if select:
        detections = select(detections)
    detections = _paste_masks(detections, grid.size, metadata, mask_form, log)
    if not detections.is_oriented:  # a tile may be padded past the image
        height, width = grid.size
        detections["boxes"] = np.minimum(detections.boxes, np.array([width, height, width, height], np.float32))
    return detections


def tile_batches(tiles: Iterable[int], batch_size: int) -> Iterator[list[int]]:
    """Groups tiles by their numbers alone, so that a tile has the same batch whichever process runs it."""
    for _, batch in itertools.groupby(tiles, key=lambda tile: tile // batch_size):
        yield list(batch)


def detect_tile_batch(
    image: ImageSource, grid: Grid, detect: Callable[[list[Pixels]], list[Detections]], tiles: Iterable[int]
) -> dict[int, Detections]:
    """Runs some tiles as one batch, and returns what a `TileLog` takes for each. Blank tiles are left out."""
    batch = dict(_read_tiles(image, grid, tiles))
    if not batch:
        return {}
    results = zip(batch, detect(list(batch.values())), strict=True)
    return {tile: _place_in_image(detections, grid, tile) for tile, detections in results}


def _read_tiles(image: ImageSource, grid: Grid, tiles: Iterable[int]) -> Iterator[tuple[int, Pixels]]:
    """Yields each tile's number and pixels, except for tiles of one colour."""
    height, width = grid.size
    for tile in tiles:
        top, left = grid.corner(tile)
        pixels = read_square(image, top, left, grid.side)
        if not _is_one_colour(pixels[:height, :width]):  # the slice leaves out any padding
            yield tile, pixels


def _is_one_colour(pixels: Pixels) -> bool:
    colour = pixels[0, 0]
    return bool((pixels[::16, ::16] == colour).all() and (pixels == colour).all())  # a sparse sample first, for speed


def _place_in_image(detections: Detections, grid: Grid, tile: int) -> Detections:
    """Moves a tile's detections into the image's pixels, and stores their masks as bytes.

    A detection that does not reach the tile's core is dropped, since it belongs to a neighbouring tile.
    """
    top, left = grid.corner(tile)
    detections = detections.shift(left, top)
    for name in detections.mask_columns:
        detections[name] = np.rint(detections[name].clip(0, 1) * 255).astype(np.uint8)
    boxes = detections.box_kind.to_upright(detections.boxes).astype(np.float32)
    height, width = grid.size
    core_start = grid.cores[tile, :2]
    core_end = np.minimum(grid.cores[tile, 2:], [width, height])
    reaches_core: NDArray[np.bool_] = ((boxes[:, 2:] > core_start) & (boxes[:, :2] < core_end)).all(1)
    return detections[reaches_core]


def _paste_masks(
    detections: Detections, size: tuple[int, int], metadata: Metadata, form: str, log: TileLog
) -> Detections:
    """Pastes the merged detections' masks in the requested form."""
    paste = functools.partial(_paste_chunk, size=size, metadata=metadata, form=form)
    if form not in ("rle", "polygons") or not detections.mask_columns or len(detections) <= _MASKS_PER_CHUNK:
        return paste(detections)
    # Floats take four times the memory of bytes, so these are converted a chunk at a time.
    chunks = (detections[start : start + _MASKS_PER_CHUNK] for start in range(0, len(detections), _MASKS_PER_CHUNK))
    return Detections.concatenate(list(log.map(paste, chunks)))


def _paste_chunk(rows: Detections, size: tuple[int, int], metadata: Metadata, form: str) -> Detections:
    """Turns unpasted masks of bytes back into probabilities, and pastes them."""
    floats = {name: rows[name] / np.float32(255) for name in rows.mask_columns}
    return metadata.paste_masks(rows.with_columns(floats), size, form)
