"""A TIFF in which each object's pixels hold its number, from 1."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import shapely
import tifffile
from numpy.typing import NDArray

from ...structures.detections import Detections
from ...structures.masks import CroppedMask, decode_rle
from ..images import ImageSource
from .protocol import ImageWriter

_TILE_SIDE = 512
_MAX_CLASSIC_TIFF_PIXELS = 1 << 32


class LabelImageWriter(ImageWriter):
    """Writes tile by tile, so that the image is never whole in memory. The higher score wins a pixel."""

    suffix = ".tif"

    def write(self, path: Path, image: ImageSource, detections: Detections) -> None:
        height, width = image.size
        dtype = np.uint16 if len(detections) <= np.iinfo(np.uint16).max else np.uint32
        transform = image.geo_transform()
        tifffile.imwrite(
            path,
            _tiles(detections, image.size, dtype),
            shape=image.size,
            dtype=dtype,
            tile=(_TILE_SIDE, _TILE_SIDE),
            compression="zlib",
            bigtiff=height * width > _MAX_CLASSIC_TIFF_PIXELS,
            extratags=transform.tags if transform else (),
        )


def _tiles(detections: Detections, size: tuple[int, int], dtype: Any) -> Iterator[NDArray[Any]]:
    rows_by_tile = defaultdict(list)
    for row in range(len(detections)):
        mask = _mask_of(detections, row)
        for top in _tile_starts(mask.top, mask.pixels.shape[0]):
            for left in _tile_starts(mask.left, mask.pixels.shape[1]):
                rows_by_tile[top, left].append(row)
    for top in _tile_starts(0, size[0]):
        for left in _tile_starts(0, size[1]):
            tile = np.zeros((_TILE_SIDE, _TILE_SIDE), dtype)
            for row in reversed(rows_by_tile.get((top, left), ())):
                region, inside = _mask_of(detections, row).overlap(tile, top, left)
                region[inside] = row + 1
            yield tile


def _tile_starts(start: int, length: int) -> range:
    """Returns the first pixel of each tile that a span of pixels touches."""
    return range(start - start % _TILE_SIDE, start + length, _TILE_SIDE)


def _mask_of(detections: Detections, row: int) -> CroppedMask:
    """Returns a detection's mask or, if it has none, the pixels of its box."""
    if "masks" in detections:
        return decode_rle(detections.masks[row])
    if not detections.is_oriented:
        left, top, right, bottom = map(round, detections.boxes[row].tolist())
        return CroppedMask(np.broadcast_to(True, (bottom - top, right - left)), top, left)
    corners = detections.box_kind.corners(detections.boxes[row])
    left, top = np.floor(corners.min(0)).astype(int)
    right, bottom = np.ceil(corners.max(0)).astype(int)
    y, x = np.ogrid[top:bottom, left:right]
    return CroppedMask(shapely.contains_xy(shapely.Polygon(corners), x + 0.5, y + 0.5), top, left)
