"""Reads from a file's header which type its values have, and how many of their bits it says are in use."""

import re
import struct
from typing import Any, BinaryIO, NamedTuple

from PIL import Image, UnidentifiedImageError

from ..._files import PathLike
from . import gdal, tiff
from .embedded import extract_image, is_embedded

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_DEPTH_OFFSET = 24
_MAX_SAMPLE_VALUE_TAG = 281
_OME_BITS = re.compile(r'<(?:\w+:)?Pixels\b[^>]*\bSignificantBits="(\d{1,2})"')
_DEEP_BITS = range(9, 16)  # the depths that are stored in 16 bits without filling them


class Depth(NamedTuple):
    """A file's type of values, and their depth if it states one of 9 to 15 bits."""

    dtype: str
    bits: int | None = None


def read_depth(path: PathLike) -> Depth:
    """Returns the depth of an image file without decoding it."""
    if is_embedded(path):
        with extract_image(path) as extracted:
            return read_depth(extracted)
    if tiff.is_tiff(path):
        with tiff.open_tiff(path) as file:
            page = tiff.main_page(file)
            return Depth(page.dtype.name if page.dtype else "uint8", stated_tiff_bits(file, page))
    with open(path, "rb") as file:
        header = file.read(_PNG_DEPTH_OFFSET + 1)
        if header.startswith(_PNG_SIGNATURE):
            return Depth("uint16", _stated_png_bits(file)) if header[-1] == 16 else Depth("uint8")
    if header.startswith(gdal.JPEG2000_SIGNATURES):
        with gdal.open_raster(path) as raster:
            bits = int(raster.tags(1, ns="IMAGE_STRUCTURE").get("NBITS", 0))
            return Depth(raster.dtypes[0], bits if raster.dtypes[0] == "uint16" and bits in _DEEP_BITS else None)
    try:
        with Image.open(path) as image:
            if image.mode == "F":
                return Depth("float32")
            bits = _stated_bits(image)
            if bits > 8 or image.mode.startswith("I"):
                return Depth("uint16", bits if bits in _DEEP_BITS else None)
    except UnidentifiedImageError:  # such as HEIC, whose decoder scales any depth to its dtype
        pass
    return Depth("uint8")


def _stated_bits(image: Any) -> int:
    """Returns the depth in the header of a binary PPM or PGM file, and 8 for any other."""
    if image.format == "PPM" and image.tile[0][0] == "ppm":
        white: int = image.tile[0][3][-1]
        return white.bit_length()
    return 8


def stated_tiff_bits(file: Any, page: Any) -> int | None:
    """Returns the depth of a 16-bit page that says it has fewer bits, or None.

    That is said by the tag BitsPerSample, by OME's SignificantBits, or by a MaxSampleValue such as 4095. Any other
    MaxSampleValue is just the brightest pixel.
    """
    if page.dtype != "uint16":
        return None
    if page.bitspersample in _DEEP_BITS:
        return int(page.bitspersample)
    match = _OME_BITS.search(file.ome_metadata or "")
    if match and int(match[1]) in _DEEP_BITS:
        return int(match[1])
    stated = page.tags.valueof(_MAX_SAMPLE_VALUE_TAG, default=0)
    white = max(stated) if isinstance(stated, tuple) else stated
    return next((bits for bits in _DEEP_BITS if white == 2**bits - 1), None)


def _stated_png_bits(file: BinaryIO) -> int | None:
    """Returns the depth in a PNG file's chunk sBIT, or None."""
    file.seek(len(_PNG_SIGNATURE))
    while len(header := file.read(8)) == 8:
        length, name = struct.unpack(">I4s", header)
        if name == b"IDAT":
            break
        if name == b"sBIT":
            bits = int.from_bytes(file.read(1), "big")
            return bits if bits in _DEEP_BITS else None
        file.seek(length + 4, 1)  # past the chunk's data and checksum
    return None
