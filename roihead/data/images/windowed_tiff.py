"""Large TIFF files, read a window at a time. A segment is one of a file's tiles or strips."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._numbers import ceil_div
from ...structures.bands import WHITE, Bands
from . import tiff
from .depth import stated_tiff_bits
from .pixels import Pixels, take_bands
from .source import WHOLE_IMAGE, ImageError, ImageSource, Window

_MIN_PIXELS = 1 << 22  # an image with fewer pixels than 2048x2048 is simply read whole
_CACHE_BYTES = 1 << 28  # the cache holds up to 256 MiB of decoded segments
_MAX_SEGMENT_BYTES = 4 * _CACHE_BYTES  # a segment is decoded whole, so windows gain nothing from larger segments


class WindowedTiff(ImageSource):
    """A TIFF at its full size, which stays on disk.

    Args:
        path: the file's path.
        file: the open tifffile.TiffFile, which this object closes when it is collected.
        pages: the image's single page, or one page for each band.
        bands: how the values become a model's pixels.
        rgb_bands: the only bands to read, if the file declares its red, green and blue.
    """

    def __init__(self, path: Path, file: Any, pages: Sequence[Any], bands: Bands, rgb_bands: list[int] | None) -> None:
        page = pages[0]
        self.path = path
        self.size = page.imagelength, page.imagewidth
        self._file = file
        self._pages = pages
        self._rgb_bands = rgb_bands
        self.bands = bands
        # However large the segments are, the cache holds at least one segment of every band.
        cached_segments = max(_CACHE_BYTES // _segment_bytes(page), _plane_count(page) * len(pages))
        self._segment = functools.lru_cache(cached_segments)(functools.partial(_decode_segment, file, pages))

    def __del__(self) -> None:
        self._file.close()

    def read(self, window: Window = WHOLE_IMAGE) -> Pixels:
        values = self.values(window)
        if tiff.has_masks_after_alpha(self._pages[0]) and not self.bands.indices:
            values = values[:, :, :3]
        return self.bands.to_pixels(values)

    def values(self, window: Window = WHOLE_IMAGE) -> NDArray[Any]:
        rows = range(self.size[0])[window[0]]
        columns = range(self.size[1])[window[1]]
        try:
            parts = [self._read_page(index, rows, columns) for index in range(len(self._pages))]
        except Exception as error:  # a damaged segment can make its decoder raise nearly anything
            place = f"row {rows.start}, column {columns.start}"
            raise ImageError(self.path, f"its pixels from {place} cannot be read: {error}") from error
        return take_bands(np.dstack(parts) if len(parts) > 1 else parts[0], self._rgb_bands)

    def _read_page(self, page_index: int, rows: range, columns: range) -> NDArray[Any]:
        page = self._pages[page_index]
        planes = _plane_count(page)
        values = np.empty((len(rows), len(columns), planes, page.samplesperpixel // planes), page.dtype)
        if page.is_memmappable:
            # The mapped page is [planes, depth, H, W, samples], with a depth of 1.
            mapped = self._map_page(page)[:, 0, rows.start : rows.stop, columns.start : columns.stop]
            values[...] = np.moveaxis(mapped, 0, 2)
        else:
            self._copy_segments(page_index, rows, columns, values)
        return values.reshape(len(rows), len(columns), -1)

    def _map_page(self, page: Any) -> NDArray[Any]:
        """Maps the page anew for each window, so that what has been read does not stay in memory."""
        stored_dtype = np.dtype(page.dtype).newbyteorder(self._file.byteorder)
        return np.memmap(
            self._file.filehandle.path, stored_dtype, mode="r", offset=page.dataoffsets[0], shape=page.shaped
        )

    def _copy_segments(self, page_index: int, rows: range, columns: range, values: NDArray[Any]) -> None:
        """Fills `values`, which is [rows, columns, planes, samples], from the segments that the window touches."""
        page = self._pages[page_index]
        height, width = _segment_size(page)
        segments_down = ceil_div(page.imagelength, height)
        segments_across = ceil_div(page.imagewidth, width)
        for row in range(rows.start // height, ceil_div(rows.stop, height)):
            window_rows, segment_rows = _shared_span(rows, row * height, height)
            for column in range(columns.start // width, ceil_div(columns.stop, width)):
                window_columns, segment_columns = _shared_span(columns, column * width, width)
                for plane in range(_plane_count(page)):
                    # A TIFF numbers its segments plane by plane, and within a plane in reading order.
                    segment = self._segment(page_index, (plane * segments_down + row) * segments_across + column)
                    part = page.nodata if segment is None else segment[0, segment_rows, segment_columns]
                    values[window_rows, window_columns, plane] = part


def open_windowed(path: Path, bands: Bands, rgb_bands: list[int] | None = None) -> WindowedTiff | None:
    """Opens a large TIFF for reading by windows, or returns None if the file must be read whole.

    A file is read whole if it is small, if it needs rotating or a conversion of colours, if its white can only be found
    from all its values, or if its segments are too large.
    """
    file = tiff.open_tiff(path)
    page = tiff.main_page(file)
    pages = _pages_of_image(file, bands) if _can_read_windows(page) else []
    has_known_white = bool(pages) and (bool(bands.value_range) or page.dtype.name in WHITE)
    if not has_known_white or not (pages[0].is_memmappable or _segment_bytes(page) * len(pages) <= _MAX_SEGMENT_BYTES):
        file.close()
        return None
    image = WindowedTiff(path, file, pages, bands, rgb_bands)
    for band_page in pages[1:]:
        tiff.check_page(file, band_page)
    # White is the largest value of the stated depth, as when the file is read whole, unless the values pass it.
    bits = stated_tiff_bits(file, page)
    if bits and not bands.value_range and _sample_patches(image).max() < 2**bits:
        image.bands = dataclasses.replace(bands, value_range=(0, 2**bits - 1))
    return image


def _can_read_windows(page: Any) -> bool:
    return (
        tiff.colour_space(page) in ("MINISBLACK", "RGB")
        and tiff.orientation(page) == 1
        and not tiff.has_premultiplied_alpha(page)
        and page.imagelength * page.imagewidth > _MIN_PIXELS
        and page.bitspersample in range(8, 65)
    )


def _pages_of_image(file: Any, bands: Bands) -> list[Any]:
    """Returns the pages that make up the file's one image, or an empty list if the file must be read whole."""
    if tiff.count_pages(file) == 1:
        return [tiff.main_page(file)]
    if tiff.band_axis_of_pages(file, bands_are_chosen=bool(bands.indices)) != 0:
        return []
    series = tiff.main_series(file)
    pages = [page.aspage() for page in series.pages if page is not None and page.parent is file]
    is_complete = len(pages) == series.shape[0]
    return pages if is_complete and (bands.indices or len(pages) == 3) else []


def _sample_patches(image: ImageSource, side: int = 64, count: int = 5) -> NDArray[Any]:
    """Stacks `count` by `count` small squares from all over the image."""
    height, width = image.size
    tops = np.linspace(0, max(height - side, 0), count).astype(int)
    lefts = np.linspace(0, max(width - side, 0), count).astype(int)
    return np.vstack([image.values(np.s_[top : top + side, left : left + side]) for top in tops for left in lefts])


def _shared_span(window: range, segment_start: int, segment_length: int) -> tuple[slice, slice]:
    """Returns what a window and a segment share along one axis, as a slice of each."""
    start = max(window.start, segment_start)
    stop = min(window.stop, segment_start + segment_length)
    return slice(start - window.start, stop - window.start), slice(start - segment_start, stop - segment_start)


def _segment_size(page: Any) -> tuple[int, int]:
    return (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, page.imagewidth)


def _plane_count(page: Any) -> int:
    return int(page.samplesperpixel) if page.planarconfig == tiff.SEPARATE_PLANES else 1


def _segment_bytes(page: Any) -> int:
    height, width = _segment_size(page)
    return int(height * width * page.samplesperpixel // _plane_count(page) * page.dtype.itemsize)


def _decode_segment(file: Any, pages: Sequence[Any], page_index: int, index: int) -> NDArray[Any] | None:
    """Returns [1, H, W, samples], or None for a segment that a sparse file leaves out."""
    page = pages[page_index]
    length = page.databytecounts[index]
    if not length:
        return None
    file.filehandle.seek(page.dataoffsets[index])
    data = file.filehandle.read(length)
    if len(data) < length:
        raise ValueError("the file is cut short")
    segment: NDArray[Any] = page.decode(data, index, jpegtables=page.jpegtables, jpegheader=page.jpegheader)[0]
    return segment
