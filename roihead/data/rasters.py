"""Large images, read a window at a time."""

import dataclasses
import functools
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tifffile import TiffFile

from .bands import WHITE, Bands
from .pixels import Pixels, count_pages, is_jpeg_colour, is_tiff, main_page, read_pixels, warn_if_dark

_WHOLE = 1 << 22  # pixels of an image that is simply read whole
_CACHE = 1 << 28  # bytes of decoded tiles or strips


class Raster:
    """A TIFF's full-size page. `raster[top:bottom, left:right]` gives those pixels, as of `read_pixels`."""

    def __init__(self, file: TiffFile, bands: Bands) -> None:
        self._file, self._page, self._bands = file, main_page(file), bands
        page = self._page
        self.shape = page.imagelength, page.imagewidth, bands.channels
        self._part = (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, page.imagewidth)
        self._planes = page.samplesperpixel if page.planarconfig == 2 else 1
        size = math.prod(self._part) * page.samplesperpixel // self._planes * page.dtype.itemsize
        self._decoded = functools.lru_cache(max(_CACHE // size, self._planes))(functools.partial(_decode, file, page))
        self.fits = page.is_memmappable or size <= 4 * _CACHE

    def __del__(self) -> None:
        self._file.close()

    def __getitem__(self, window: tuple[slice, slice]) -> Pixels:
        samples = self.samples(window)
        if self._page.photometric == 2 and any(self._page.extrasamples) and not self._bands.chosen:
            samples = samples[:, :, :3]  # RGB, and after its alpha come masks
        return self._bands.select(samples) if self._bands.is_plain else self._bands.apply(samples)

    def samples(self, window: tuple[slice, slice]) -> NDArray[Any]:
        """With the file's own values and bands."""
        page, (height, width) = self._page, self._part
        (top, bottom, _), (left, right, _) = (
            side.indices(size) for side, size in zip(window, self.shape, strict=False)
        )
        result = np.empty((bottom - top, right - left, self._planes, page.samplesperpixel // self._planes), page.dtype)
        if page.is_memmappable:  # mapped anew each time, so that what has been read does not stay in memory
            stored = np.dtype(page.dtype).newbyteorder(self._file.byteorder)
            whole = np.memmap(self._file.filehandle.path, stored, "r", page.dataoffsets[0], page.shaped)
            result[...] = np.moveaxis(whole[:, 0, top:bottom, left:right], 0, 2)
            return result.reshape(*result.shape[:2], -1)
        rows, columns = -(-page.imagelength // height), -(-page.imagewidth // width)
        for y in range(top - top % height, bottom, height):
            for x in range(left - left % width, right, width):
                into = result[max(y - top, 0) : y + height - top, max(x - left, 0) : x + width - left]
                for plane in range(self._planes):
                    part = self._decoded((plane * rows + y // height) * columns + x // width)
                    into[:, :, plane] = (
                        page.nodata
                        if part is None
                        else part[0, max(top - y, 0) : bottom - y, max(left - x, 0) : right - x]
                    )
        return result.reshape(*result.shape[:2], -1)


def _decode(file: TiffFile, page: Any, index: int) -> NDArray[Any] | None:
    """None for a part that a sparse file leaves out."""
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
        is_direct &= page.tags.valueof(274, 1) == 1 and page.extrasamples != (1,) and count_pages(file) == 1
        is_large = is_direct and page.imagelength * page.imagewidth > _WHOLE and page.bitspersample in range(8, 65)
        own = bands
        if not bands.value_range and 8 < np.max(page.bitspersample) < 16:
            own = dataclasses.replace(bands, value_range=(0, 2**page.bitspersample - 1))
        if is_large and (own.value_range or page.dtype.name in WHITE) and (raster := Raster(file, own)).fits:
            if not own.value_range:
                top, left = (side // 2 for side in raster.shape[:2])
                warn_if_dark(
                    own.select(
                        raster.samples(np.s_[top : top + 512, left : left + 512])[:, :, : None if own.chosen else 3]
                    ),
                    path,
                )
            return raster
        file.close()
    return read_pixels(path, bands)


def overview(image: Raster | Pixels, step: int) -> Pixels:
    """Every so many pixels."""
    block = step * -(-1024 // step)
    tops, lefts = (range(0, side, block) for side in image.shape[:2])
    return np.vstack(
        [np.hstack([image[y : y + block, x : x + block][::step, ::step].copy() for x in lefts]) for y in tops]
    )
