"""Decodes a whole image file into [H, W, bands], upright and at its full bit depth."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from ..._files import PathLike
from ..._numbers import ceil_div
from ...structures.bands import AS_STORED, WHITE, Bands
from . import gdal, tiff
from .depth import read_depth, stated_tiff_bits
from .embedded import extract_image, is_embedded
from .pixels import apply_orientation, swaps_axes, take_bands, to_standard_range, to_uint8

_HEADER_BYTES = 26  # enough for a PNG's bit depth, which is byte 24
_TIFF_COLOUR_SPACES = ("MINISBLACK", "MINISWHITE", "PALETTE", "RGB", "SEPARATED")  # Pillow converts the others
_BANDS_PER_PIXEL = 4  # Pillow's limit is for pixels of up to four bands, so each further four count as another pixel


def decode_image(path: Path, bands: Bands, rgb_bands: list[int] | None = None) -> NDArray[Any]:
    """Returns [H, W, bands]: the stored values if `bands` has a range, and otherwise uint8 or uint16 values.

    With the `rgb_bands` that a TIFF or JPEG 2000 file declares, only those are returned.
    """
    if tiff.is_tiff(path):
        return _decode_tiff(path, bands, rgb_bands)
    with open(path, "rb") as file:
        header = file.read(_HEADER_BYTES)
    if header.startswith(gdal.JPEG2000_SIGNATURES):
        return _decode_jpeg2000(path, bands, rgb_bands)
    is_heif = header[4:8] == b"ftyp" and b"avi" not in header  # AVIF has the same container, and Pillow reads it
    if is_heif:
        return _decode_heif(path)
    is_16_bit_png = header[:4] == b"\x89PNG" and header[24:25] == b"\x10"
    return _decode_with_pillow(path, bands, is_16_bit_png)


def read_size(path: PathLike) -> tuple[tuple[int, int], bool]:
    """Returns the upright height and width from a file's header, and whether its orientation has swapped them."""
    (height, width), orientation = read_stored_size(path)
    if swaps_axes(orientation):
        return (width, height), True
    return (height, width), False


def read_stored_size(path: PathLike) -> tuple[tuple[int, int], Any]:
    """Returns the height and width before the orientation is applied, and the EXIF orientation."""
    if is_embedded(path):
        with extract_image(path) as extracted:
            return read_stored_size(extracted)
    if tiff.is_tiff(path):
        return tiff.read_stored_size(path)
    try:
        with Image.open(path) as image:
            exif = Image.Exif()
            exif.load(image.info.get("exif", b""))  # `getexif` would decode a whole PNG
            return (image.height, image.width), exif.get(ExifTags.Base.Orientation)
    except UnidentifiedImageError:  # such as HEIC, or JPEG 2000 with many bands
        if gdal.driver_of(path) == gdal.JPEG2000:
            with gdal.open_raster(path) as raster:
                return raster.shape, None
        height, width, _ = decode_image(Path(path), Bands()).shape
        return (height, width), None


def _decode_with_pillow(path: Path, bands: Bands, is_16_bit_png: bool = False) -> NDArray[Any]:
    with Image.open(path) as stored:
        # In MPO and PSD files, further frames are previews or layers. A TIFF's pages have been counted already.
        if stored.format not in ("MPO", "TIFF", "PSD"):
            _require_one_page(getattr(stored, "n_frames", 1))
        # Pillow would keep only 8 bits of each colour.
        if is_16_bit_png:
            from imagecodecs import png_decode

            values = np.atleast_3d(png_decode(path.read_bytes()))
            values = apply_orientation(values, stored.getexif().get(ExifTags.Base.Orientation))
            return to_standard_range(values, bands, read_depth(path).bits)
        deep_colours = _decode_deep_colours(path, stored)
        if deep_colours is not None:
            return to_standard_range(deep_colours, bands, read_depth(path).bits)
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith(("I", "F")):  # integers or floats, which `convert` would clip to white
        return to_standard_range(np.asarray(image)[:, :, None], bands)
    return np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))


def _decode_deep_colours(path: Path, image: Image.Image) -> NDArray[Any] | None:
    """Returns the values of a colour PPM file of over 8 bits, of which Pillow would keep only 8."""
    if image.format != "PPM" or image.mode != "RGB" or read_depth(path).dtype == "uint8":
        return None
    [(_, _, offset, _)] = image.tile  # type: ignore[attr-defined]
    values = np.fromfile(path, ">u2", count=image.height * image.width * 3, offset=offset)
    return values.reshape(image.height, image.width, 3)


def _decode_jpeg2000(path: Path, bands: Bands, rgb_bands: list[int] | None) -> NDArray[Any]:
    """Decodes through GDAL, which keeps every band and bit. Ordinary pictures go to Pillow, for their colour spaces."""
    with gdal.open_raster(path) as raster:
        if raster.dtypes[0] == "uint8" and raster.count in (1, 3, 4):
            return take_bands(_decode_with_pillow(path, bands), rgb_bands)
        check_pixel_limit(raster.width * raster.height * ceil_div(raster.count, _BANDS_PER_PIXEL))
        values = np.moveaxis(raster.read(rgb_bands), 0, 2)
    return to_standard_range(values, bands, read_depth(path).bits)


def _decode_heif(path: Path) -> NDArray[Any]:
    try:
        import pillow_heif
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("HEIC needs pillow-heif. Install roihead's extra `heic`") from error
    stored = pillow_heif.open_heif(path, convert_hdr_to_8bit=False)
    _require_one_page(len(stored))
    width, height = stored.size
    check_pixel_limit(width * height)
    return np.atleast_3d(np.array(stored))


def _decode_tiff(path: Path, bands: Bands, rgb_bands: list[int] | None) -> NDArray[Any]:
    """Decodes a TIFF by one of four routes.

    1. A file with one page for each band: the pages are stacked.
    2. A page of fewer than 8 bits, or in an unusual colour space: Pillow decodes it.
    3. A page with a palette: the colours are looked up.
    4. Any other page: the values are read as stored. CMYK and inverted grey are then converted to ordinary colours.

    In the last route, premultiplied alpha is undone too, unless `bands` asks for chosen bands or a range of a grey or
    RGB page.
    """
    with tiff.open_tiff(path) as file:
        page = tiff.main_page(file)
        band_axis = tiff.band_axis_of_pages(file, bands_are_chosen=bool(bands.indices))
        if band_axis is not None:
            series = tiff.main_series(file)
            count = series.shape[band_axis]
            if bands.is_default and count != 3:
                raise ValueError(f"it has {count} bands. Choose the ones to use with --bands")
            advice = _advice_for_large_tiff(page, bands) if band_axis == 0 else ""
            check_pixel_limit(series.size // count * ceil_div(count, _BANDS_PER_PIXEL), advice)
            values = np.moveaxis(series.asarray(), band_axis, 2)
            return to_standard_range(values, bands, stated_tiff_bits(file, page))

        _require_one_page(tiff.count_pages(file))
        pixel_count = page.imagewidth * page.imagelength * ceil_div(page.samplesperpixel, _BANDS_PER_PIXEL)
        check_pixel_limit(pixel_count, _advice_for_large_tiff(page, bands))
        colour_space = tiff.colour_space(page)
        bits = stated_tiff_bits(file, page)
        if np.max(page.bitspersample) < 8 or colour_space not in _TIFF_COLOUR_SPACES:
            return _decode_with_pillow(path, bands)
        values = apply_orientation(take_bands(tiff.read_page(page), rgb_bands), tiff.orientation(page))
        if colour_space == "PALETTE":
            return np.asarray(tiff.palette(page)[values[:, :, 0]])

    if tiff.has_masks_after_alpha(page) and not bands.indices:
        values = values[:, :, :4]
    if not bands.is_default and colour_space not in ("SEPARATED", "MINISWHITE"):
        return to_standard_range(values, bands, bits)
    values = to_standard_range(values, Bands(), bits)  # the conversions below need white at the dtype's maximum
    if tiff.has_premultiplied_alpha(page) and rgb_bands is None:
        values = _divide_by_alpha(values)
    if colour_space == "SEPARATED":  # TIFF's name for CMYK
        return _cmyk_to_rgba(values)
    return ~values if colour_space == "MINISWHITE" else values


def _divide_by_alpha(values: NDArray[Any]) -> NDArray[Any]:
    white = WHITE[values.dtype.name]
    alpha = np.maximum(values[:, :, -1:], 1)
    straight: NDArray[Any] = np.rint(values * (np.float32(white) / alpha)).clip(0, white)
    return straight.astype(values.dtype)


def _cmyk_to_rgba(values: NDArray[Any]) -> NDArray[Any]:
    height, width, _ = values.shape
    inks = to_uint8(values[:, :, :4]).tobytes()
    return np.asarray(Image.frombytes("CMYK", (width, height), inks).convert("RGBA"))


def _advice_for_large_tiff(page: Any, bands: Bands) -> str:
    """Returns the sentence to append to the error about a TIFF that is too large to read whole."""
    if bands is AS_STORED:  # a label image is always read whole
        return ""
    if page.dtype is not None and page.dtype.name not in WHITE:
        return ". Give --tile and --range"
    return ". Give --tile"


def _require_one_page(pages: int) -> None:
    if pages > 1:
        raise ValueError(f"it has {pages} pages or frames. Save each as a file of its own")


def check_pixel_limit(pixels: int, advice: str = "") -> None:
    """Applies Pillow's limit on an image's size to the formats that Pillow does not read.

    Pillow only warns at `MAX_IMAGE_PIXELS`, and refuses an image at twice that number.
    """
    if Image.MAX_IMAGE_PIXELS and pixels > 2 * Image.MAX_IMAGE_PIXELS:
        raise ValueError(f"its {pixels:,} pixels pass the limit of {2 * Image.MAX_IMAGE_PIXELS:,}{advice}")
