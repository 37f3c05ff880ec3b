"""Writes a label image: a TIFF in which each object's pixels hold that object's number, counted from 1."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import shapely
import tifffile
from numpy.typing import NDArray

from ..._numbers import round_up
from ...structures.detections import Detections
from ...structures.masks import CroppedMask, decode_rle
from ..images import ImageSource
from ..images.geo import read_geo_transform_or_warn
from .protocol import ImageWriter

_TILE_SIDE = 512
# A classic TIFF has 32-bit offsets, so a file of more than 4 GiB must be a BigTIFF. The margin of 32 MiB is for the
# tags, and for the little that zlib adds to data that it cannot compress.
_MAX_CLASSIC_TIFF_BYTES = 2**32 - 2**25


class LabelImageWriter(ImageWriter):
    """Writes a label image tile by tile, so that the image is never whole in memory.

    Where objects overlap, the earlier row gets the pixel. Detections come sorted best first, so the higher score wins.
    """

    suffix = ".tif"

    def write(self, path: Path, image: ImageSource, detections: Detections) -> None:
        height, width = image.size
        dtype = np.uint16 if len(detections) <= np.iinfo(np.uint16).max else np.uint32
        # The compressed size is not known before writing, so the choice of BigTIFF assumes no compression.
        uncompressed_bytes = round_up(height, _TILE_SIDE) * round_up(width, _TILE_SIDE) * np.dtype(dtype).itemsize
        transform = read_geo_transform_or_warn(image.path, "the label image has no place")
        tifffile.imwrite(
            path,
            _tiles(detections, image.size, dtype),
            shape=image.size,
            dtype=dtype,
            tile=(_TILE_SIDE, _TILE_SIDE),
            compression="zlib",
            bigtiff=uncompressed_bytes > _MAX_CLASSIC_TIFF_BYTES,
            extratags=transform.tiff_tags() if transform else (),
        )


def _tiles(detections: Detections, size: tuple[int, int], dtype: Any) -> Iterator[NDArray[Any]]:
    """Yields the label image's tiles in reading order.

    A first pass notes which detections touch each tile. Their masks are decoded again for each tile, because holding
    all the masks could take too much memory.
    """
    rows_by_tile = defaultdict(list)
    for row in range(len(detections)):
        mask = _mask_of(detections, row)
        for top in _tile_starts(mask.top, mask.pixels.shape[0]):
            for left in _tile_starts(mask.left, mask.pixels.shape[1]):
                rows_by_tile[top, left].append(row)
    for top in _tile_starts(0, size[0]):
        for left in _tile_starts(0, size[1]):
            tile = np.zeros((_TILE_SIDE, _TILE_SIDE), dtype)
            # Paint the best detection last, so that it covers the others.
            for row in reversed(rows_by_tile.get((top, left), ())):
                tile_view, mask_view = _mask_of(detections, row).overlapping_views(tile, top, left)
                tile_view[mask_view] = row + 1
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
    # A pixel belongs to a rotated box if the pixel's centre lies inside the box.
    y, x = np.ogrid[top:bottom, left:right]
    return CroppedMask(shapely.contains_xy(shapely.Polygon(corners), x + 0.5, y + 0.5), top, left)
