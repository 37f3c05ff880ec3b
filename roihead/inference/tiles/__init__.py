"""Detects in overlapping tiles of a large image, and reports each object once and whole."""

from .detect import TileLog, detect_in_tiles, detect_tile_batch, tile_batches
from .grid import DEFAULT_OVERLAP, MIN_TILE_SIDE, Grid, overlap_in_pixels

__all__ = [
    "DEFAULT_OVERLAP",
    "MIN_TILE_SIDE",
    "Grid",
    "TileLog",
    "detect_in_tiles",
    "detect_tile_batch",
    "overlap_in_pixels",
    "tile_batches",
]
