"""Decodes a whole image file into [H, W, bands], upright and with all its depth."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from ..._files import PathLike
from ..._numbers import ceil_div
from ...structures.bands import AS_STORED, WHITE, Bands
from . import tiff
from .pixels import apply_orientation, swaps_axes, to_standard_range, to_uint8

_HEADER_BYTES = 26  # enough for a PNG's bit depth, which is byte 24
_TIFF_COLOUR_SPACES = ("MINISBLACK", "MINISWHITE", "PALETTE", "RGB", "SEPARATED")  # Pillow converts the others
_BANDS_PER_PIXEL = 4  # Pillow's limit counts pixels of RGBA


def decode_image(path: Path, bands: Bands) -> NDArray[Any]:
    """Returns the file's own values if `bands` has a range, and otherwise values of 8 or 16 bits."""
    if tiff.is_tiff(path):
        return _decode_tiff(path, bands)
    with open(path, "rb") as file:
        header = file.read(_HEADER_BYTES)
    is_heif = header[4:8] == b"ftyp" and b"avi" not in header  # AVIF has the same container, and Pillow reads it
    if is_heif:
        return _decode_heif(path)
    is_16_bit_png = header[:4] == b"\x89PNG" and header[24:25] == b"\x10"
    return _decode_with_pillow(path, bands, is_16_bit_png)


def read_size(path: PathLike) -> tuple[tuple[int, int], bool]:
    """Returns the upright height and width from a file's header, and whether its orientation has swapped them."""
    if tiff.is_tiff(path):
        (height, width), orientation = tiff.read_stored_size(path)
    else:
        try:
            with Image.open(path) as image:
                exif = Image.Exif()
                exif.load(image.info.get("exif", b""))  # `getexif` would decode a whole PNG
                orientation = exif.get(ExifTags.Base.Orientation)
                width, height = image.size
        except UnidentifiedImageError:  # such as HEIC
            height, width, _ = decode_image(Path(path), Bands()).shape
            orientation = None
    if swaps_axes(orientation):
        return (width, height), True
    return (height, width), False


def _decode_with_pillow(path: Path, bands: Bands, is_16_bit_png: bool = False) -> NDArray[Any]:
    with Image.open(path) as stored:
        if stored.format not in ("MPO", "TIFF", "PSD"):  # whose other frames are previews or layers
            _require_one_page(getattr(stored, "n_frames", 1))
        if is_16_bit_png:  # of whose colours Pillow keeps only 8 bits
            from imagecodecs import png_decode

            values = np.atleast_3d(png_decode(path.read_bytes()))
            values = apply_orientation(values, stored.getexif().get(ExifTags.Base.Orientation))
            return to_standard_range(values, path, bands)
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith(("I", "F")):  # integers or floats, which `convert` would clip to white
        return to_standard_range(np.asarray(image)[:, :, None], path, bands)
    values = np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
    if stored.format in ("PPM", "JPEG2000"):  # of whose 16 bits Pillow keeps the highest 8
        maximum = values[:, :, :3].max()
        if 0 < maximum <= 16:
            warnings.warn(
                f"{path} is nearly black, with values of 0 to {maximum} of 255. Is it 12-bit data?", stacklevel=2
            )
    return values


def _decode_heif(path: Path) -> NDArray[Any]:
    try:
        import pillow_heif
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("HEIC needs pillow-heif. Install roihead's extra `heic`") from error
    stored = pillow_heif.open_heif(path, convert_hdr_to_8bit=False)
    _require_one_page(len(stored))
    width, height = stored.size
    _check_pixel_limit(width * height)
    return np.atleast_3d(np.array(stored))


def _decode_tiff(path: Path, bands: Bands) -> NDArray[Any]:
    with tiff.open_tiff(path) as file:
        page = tiff.main_page(file)
        band_axis = tiff.band_axis_of_pages(file, bands_are_chosen=bool(bands.indices))
        if band_axis is not None:
            series = file.series[0]
            count = series.shape[band_axis]
            if bands.is_default and count != 3:
                raise ValueError(f"it has {count} bands. Choose the ones to use with --bands")
            advice = _advice_for_large_tiff(page, bands) if band_axis == 0 else ""
            _check_pixel_limit(series.size // count * ceil_div(count, _BANDS_PER_PIXEL), advice)
            return to_standard_range(np.moveaxis(series.asarray(), band_axis, 2), path, bands)

        _require_one_page(tiff.count_pages(file))
        pixel_count = page.imagewidth * page.imagelength * ceil_div(page.samplesperpixel, _BANDS_PER_PIXEL)
        _check_pixel_limit(pixel_count, _advice_for_large_tiff(page, bands))
        colour_space = tiff.colour_space(page)
        bits = int(np.max(page.bitspersample))
        if bits < 8 or colour_space not in _TIFF_COLOUR_SPACES:
            return _decode_with_pillow(path, bands)
        planes = page.asarray(squeeze=False)[:, 0]  # [planes, H, W, samples], where planes or samples is 1
        values = np.moveaxis(planes, 0, 2).reshape(page.imagelength, page.imagewidth, -1)
        values = apply_orientation(values, tiff.orientation(page))
        if colour_space == "PALETTE":
            palette = (np.asarray(page.colormap).T >> 8).astype(np.uint8)
            return np.asarray(palette[values[:, :, 0]])

    if tiff.has_masks_after_alpha(page) and not bands.indices:
        values = values[:, :, :4]
    if not bands.is_default and colour_space not in ("SEPARATED", "MINISWHITE"):
        return to_standard_range(values, path, bands, bits)
    values = to_standard_range(values, path, Bands(), bits)
    if tiff.has_premultiplied_alpha(page):
        values = _divide_by_alpha(values)
    if colour_space == "SEPARATED":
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
    if bands is AS_STORED:  # a label image is always read whole
        return ""
    if page.dtype is not None and page.dtype.name not in WHITE:
        return ". Give --tile and --range"
    return ". Give --tile"


def _require_one_page(pages: int) -> None:
    if pages > 1:
        raise ValueError(f"it has {pages} pages or frames. Save each as a file of its own")


def _check_pixel_limit(pixels: int, advice: str = "") -> None:
    """Applies Pillow's limit to the formats that Pillow does not read."""
    if Image.MAX_IMAGE_PIXELS and pixels > 2 * Image.MAX_IMAGE_PIXELS:
        raise ValueError(f"its {pixels:,} pixels pass the limit of {2 * Image.MAX_IMAGE_PIXELS:,}{advice}")
