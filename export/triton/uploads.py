"""Checks an image that a client sent, from its header alone, before any pixel is decoded."""

import io
import math

from PIL import Image, UnidentifiedImageError

from roihead.data.images import tiff
from roihead.structures.metadata import Size

MAX_BYTES = 64 * 2**20
DEFAULT_MAX_PIXELS = 8192**2
_MAX_BYTES_PER_PIXEL = 8  # four bands of 16 bits, the most that any format but TIFF holds

# Pillow reads many more formats. Some state no true size in their header, and for EPS it starts another program.
_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "BMP")
# Other compressions, such as JPEG, state a size of their own within each tile, which the TIFF's header does not bound.
_TIFF_COMPRESSIONS = ("NONE", "LZW", "DEFLATE", "ADOBE_DEFLATE", "PACKBITS", "ZSTD")


def check_upload(data: bytes, max_pixels: int, tile: int | None) -> None:
    """Raises unless `data` is an image within the limits, which can be decoded without opening any other file.

    With a `tile`, a side that is shorter counts as that long, since the model runs on whole tiles.
    """
    if not data:
        raise ValueError("it is empty")
    if len(data) > MAX_BYTES:
        raise ValueError(f"its {len(data):,} bytes pass the limit of {MAX_BYTES:,}")
    height, width = _tiff_size(data, max_pixels) if data.startswith(tiff.SIGNATURES) else _pillow_size(data)
    if math.prod(max(side, tile or 0) for side in (height, width)) > max_pixels:
        in_tiles = f", in tiles of {tile}," if tile else ""
        raise ValueError(f"its {height}x{width} pixels{in_tiles} pass the limit of {max_pixels:,}")


def _pillow_size(data: bytes) -> Size:
    try:
        with Image.open(io.BytesIO(data), formats=_PILLOW_FORMATS) as image:
            return image.height, image.width
    except UnidentifiedImageError:
        raise ValueError("it is not a JPEG, PNG, WebP, BMP or TIFF image. Send the contents of such a file") from None


def _tiff_size(data: bytes, max_pixels: int) -> Size:
    from tifffile import TiffFile

    with TiffFile(io.BytesIO(data)) as file:
        if not file.pages:
            raise ValueError("it is cut short, or has no image")
        # tifffile opens the files that these kinds name, as soon as it is asked for their series.
        if file.is_ome or file.is_mmstack or file.is_ndtiff:
            raise ValueError("an OME or Micro-Manager TIFF may refer to other files. Send a plain TIFF")
        page = tiff.main_page(file)
        if getattr(page.compression, "name", None) not in _TIFF_COMPRESSIONS:
            raise ValueError("a TIFF must be uncompressed, or compressed with LZW, Deflate, PackBits or Zstandard")
        # A tile may be larger than its image, and the bands may be pages of their own.
        tiled_bytes = math.prod(page.chunks) * math.prod(page.chunked) * page.dtype.itemsize
        decoded_bytes = max(tiled_bytes, tiff.main_series(file).nbytes)
        max_bytes = max_pixels * _MAX_BYTES_PER_PIXEL
        if decoded_bytes > max_bytes:
            raise ValueError(f"its {decoded_bytes:,} decoded bytes pass the limit of {max_bytes:,}")
        return page.imagelength, page.imagewidth
