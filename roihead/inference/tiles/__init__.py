"""Detects in overlapping tiles of a large image, and reports each object once and whole."""

from .detect import TileLog, detect_in_tiles
from .grid import DEFAULT_OVERLAP, MIN_TILE_SIDE, Grid, overlap_in_pixels

__all__ = ["DEFAULT_OVERLAP", "MIN_TILE_SIDE", "Grid", "TileLog", "detect_in_tiles", "overlap_in_pixels"]
