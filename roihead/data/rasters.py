"""Large images, read a window at a time."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tifffile import TiffFile

from ..structures.bands import WHITE, Bands
from .pixels import Pixels, count_pages, is_jpeg_colour, is_tiff, main_page, read_pixels, stack_of_bands, warn_if_dark

_WHOLE = 1 << 22  # pixels of an image that is simply read whole
_CACHE = 1 << 28  # bytes of decoded tiles or strips


class Raster:
    """A TIFF at its full size. `raster[top:bottom, left:right]` gives those pixels, as of `read_pixels`.

    Args:
        pages: one, or one for each band.
    """

    def __init__(self, file: TiffFile, pages: Sequence[Any], bands: Bands) -> None:
        self._file, self._pages, self._bands, page = file, pages, bands, pages[0]
        self.shape = page.imagelength, page.imagewidth, bands.channels
        self._part = (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, page.imagewidth)
        self._planes = page.samplesperpixel if page.planarconfig == 2 else 1
        size = math.prod(self._part) * page.samplesperpixel // self._planes * page.dtype.itemsize
        held = max(_CACHE // size, self._planes * len(pages))
        self._decoded = functools.lru_cache(held)(functools.partial(_decode, file, pages))
        self.fits = page.is_memmappable or size * len(pages) <= 4 * _CACHE

    def __del__(self) -> None:
        self._file.close()

    def __getitem__(self, window: tuple[slice, slice]) -> Pixels:
        samples = self.samples(window)
        if self._pages[0].photometric == 2 and any(self._pages[0].extrasamples) and not self._bands.chosen:
            samples = samples[:, :, :3]  # RGB, and after its alpha come masks
        return self._bands.select(samples) if self._bands.is_plain else self._bands.apply(samples)

    def samples(self, window: tuple[slice, slice]) -> NDArray[Any]:
        """With the file's own values and bands."""
        parts = [self._of_page(number, window) for number in range(len(self._pages))]
        return np.dstack(parts) if len(parts) > 1 else parts[0]

    def _of_page(self, number: int, window: tuple[slice, slice]) -> NDArray[Any]:
        page, (height, width) = self._pages[number], self._part
        (top, bottom, _), (left, right, _) = (
            side.indices(size) for side, size in zip(window, self.shape, strict=False)
        )
        result = np.empty((bottom - top, right - left, self._planes, page.samplesperpixel // self._planes), page.dtype)
        if page.is_memmappable:  # mapped anew each time, so that what has been read does not stay in memory
            if page.dataoffsets[0] + page.nbytes > self._file.filehandle.size:
                raise ValueError("the file is cut short")
            stored = np.dtype(page.dtype).newbyteorder(self._file.byteorder)
            whole = np.memmap(self._file.filehandle.path, stored, "r", page.dataoffsets[0], page.shaped)
            result[...] = np.moveaxis(whole[:, 0, top:bottom, left:right], 0, 2)
            return result.reshape(*result.shape[:2], -1)
        rows, columns = -(-page.imagelength // height), -(-page.imagewidth // width)
        for y in range(top - top % height, bottom, height):
            for x in range(left - left % width, right, width):
                into = result[max(y - top, 0) : y + height - top, max(x - left, 0) : x + width - left]
                for plane in range(self._planes):
                    part = self._decoded(number, (plane * rows + y // height) * columns + x // width)
                    into[:, :, plane] = (
                        page.nodata
                        if part is None
                        else part[0, max(top - y, 0) : bottom - y, max(left - x, 0) : right - x]
                    )
        return result.reshape(*result.shape[:2], -1)


def _decode(file: TiffFile, pages: Sequence[Any], number: int, index: int) -> NDArray[Any] | None:
    """None for a part that a sparse file leaves out."""
    page = pages[number]
    if not page.databytecounts[index]:
        return None
    file.filehandle.seek(page.dataoffsets[index])
    data = file.filehandle.read(page.databytecounts[index])
    if len(data) < page.databytecounts[index]:
        raise ValueError("the file is cut short")
    part: NDArray[Any] = page.decode(data, index, jpegtables=page.jpegtables, jpegheader=page.jpegheader)[0]
    return part


def open_image(path: Path, bands: Bands) -> Raster | Pixels:
    """A large TIFF whose windows mean the same as its whole stays on disk. Any other image is read."""
    if is_tiff(path):
        page = main_page(file := TiffFile(path))
        is_direct = getattr(page.photometric, "name", None) in ("MINISBLACK", "RGB") or is_jpeg_colour(page)
        is_direct &= page.tags.valueof(274, 1) == 1 and page.extrasamples != (1,)
        is_large = is_direct and page.imagelength * page.imagewidth > _WHOLE and page.bitspersample in range(8, 65)
        own = bands
        if not bands.value_range and 8 < np.max(page.bitspersample) < 16:
            own = dataclasses.replace(bands, value_range=(0, 2**page.bitspersample - 1))
        pages = _pages_of(file, bands) if is_large and (own.value_range or page.dtype.name in WHITE) else []
        if pages and (raster := Raster(file, pages, own)).fits:
            if not own.value_range and page.dtype == np.uint16:
                tops, lefts = (np.linspace(0, max(side - 64, 0), 5).astype(int) for side in raster.shape[:2])
                spread = np.vstack([raster.samples(np.s_[y : y + 64, x : x + 64]) for y in tops for x in lefts])
                warn_if_dark(own.select(spread[:, :, : None if own.chosen else 3]), path)
            return raster
        file.close()
    return read_pixels(path, bands)


def _pages_of(file: TiffFile, bands: Bands) -> list[Any]:
    """Those that make up its one image, or none if that must be read whole."""
    if count_pages(file) == 1:
        return [main_page(file)]
    if stack_of_bands(file, bool(bands.chosen)) != "first":
        return []
    pages = [page.aspage() for page in file.series[0].pages if page is not None and page.parent is file]
    return pages if len(pages) == file.series[0].shape[0] and (bands.chosen or len(pages) == 3) else []


def overview(image: Raster | Pixels, step: int) -> Pixels:
    """Every so many pixels."""
    block = step * -(-1024 // step)
    tops, lefts = (range(0, side, block) for side in image.shape[:2])
    return np.vstack(
        [np.hstack([image[y : y + block, x : x + block][::step, ::step].copy() for x in lefts]) for y in tops]
    )
