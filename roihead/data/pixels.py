"""Decodes an image file into the pixels that a model takes."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from ..structures.bands import AS_STORED, WHITE, Bands

Pixels = NDArray[Any]  # [H, W, C] of uint8 or uint16, or of float32 in 0..1

_DARK = 1 << 14  # 16-bit data that stays below this has probably 14 bits or fewer
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PHOTOS = ("label", "macro", "overview", "thumbnail")  # how the names of a slide's other images start
_KINDS = ("MINISBLACK", "MINISWHITE", "PALETTE", "RGB", "SEPARATED")
# TIFF's orientations from 1: whether to swap the axes, and then the step along each.
_TURNS = [(swap, *steps) for swap in (False, True) for steps in ((1, 1), (1, -1), (-1, -1), (-1, 1))]


def read_pixels(path: Path, bands: Bands | int = 3) -> Pixels:
    """Upright, without transparency, and with all the file's depth. A number stands for so many plain channels."""
    bands = bands if isinstance(bands, Bands) else Bands(bands)
    return bands.select(read_samples(path, None)) if bands.is_plain else bands.apply(read_samples(path, bands))


def read_samples(path: Path, bands: Bands | None) -> NDArray[Any]:
    """[H, W, any]. Where `bands` have a range the values are the file's own, and otherwise they have 8 or 16 bits."""
    with open(path, "rb") as file:
        start = file.read(26)
    if is_tiff(path):
        return _read_tiff(path, bands)
    if start[4:8] == b"ftyp" and b"avi" not in start:
        return _read_heif(path)
    return _read_by_pillow(path, bands, is_deep_png=start[:4] == b"\x89PNG" and start[24:25] == b"\x10")


def is_tiff(path: Path | str) -> bool:
    with open(path, "rb") as file:
        return file.read(4) in _TIFF


def as_image(pixels: Pixels) -> NDArray[Any]:
    """As `Predictor` takes them, which for floats is with the channels first."""
    return pixels.transpose(2, 0, 1) if pixels.dtype.kind == "f" else pixels


def to_floats(pixels: Pixels) -> NDArray[np.float32]:
    floats: NDArray[np.float32] = np.divide(pixels, WHITE.get(pixels.dtype.name, 1), dtype=np.float32)
    return floats


def read_size(path: str) -> tuple[tuple[int, int], bool]:
    """The height and width that `read_pixels` gives, from the header, and whether EXIF has swapped them."""
    if is_tiff(path):
        from tifffile import TiffFile

        with TiffFile(path) as file:
            page, stack = main_page(file), stack_of_bands(file, True)
            size = (page.imagelength, page.imagewidth) if stack != "last" else file.series[0].shape[:2]
            is_turned = page.tags.valueof(274) in (5, 6, 7, 8)
            return (size[is_turned], size[not is_turned]), is_turned
    try:
        with Image.open(path) as stored:
            exif = Image.Exif()
            exif.load(stored.info.get("exif", b""))  # `getexif` would decode a whole PNG
            is_turned = exif.get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return (stored.size if is_turned else (stored.height, stored.width)), is_turned
    except UnidentifiedImageError:  # such as HEIC
        height, width, _ = read_pixels(Path(path)).shape
        return (height, width), False


def to_bytes(pixels: Pixels) -> NDArray[np.uint8]:
    if pixels.dtype.kind == "f":
        return np.asarray(np.rint(pixels * 255), np.uint8)
    return pixels if pixels.dtype == np.uint8 else (np.arange(128, 65664) // 257).astype(np.uint8)[pixels]


def dark_range(pixels: Pixels) -> tuple[int, int] | None:
    """The least and the most of 16-bit values that seem to have 14 bits or fewer. A few hot pixels do not count."""
    if pixels.dtype != np.uint16 or np.mean(pixels[::16, ::16] >= _DARK) > 0.01:
        return None
    dark = pixels < _DARK
    most = int(pixels.max(where=dark, initial=0))
    return (int(pixels.min()), most) if most and dark.size - np.count_nonzero(dark) <= 1e-3 * dark.size else None


def warn_if_dark(pixels: Pixels, path: Path) -> None:
    if found := dark_range(pixels):
        bits = found[1].bit_length()
        warnings.warn(
            f"{path} has 16 bits, where white is 65535, but only values of {found[0]} to {found[1]}, so it is dark. "
            f"If it is {bits}-bit data, give --range 0,{2**bits - 1}",
            stacklevel=2,
        )


def _read_by_pillow(path: Path, bands: Bands | None, is_deep_png: bool = False) -> Pixels:
    with Image.open(path) as stored:
        if stored.format not in ("MPO", "TIFF", "PSD"):  # whose other frames are previews or layers
            _require_one(getattr(stored, "n_frames", 1))
        if is_deep_png:  # of whose colours Pillow keeps only 8 bits
            from imagecodecs import png_decode

            samples = np.atleast_3d(png_decode(path.read_bytes()))
            samples = _upright(samples, stored.getexif().get(ExifTags.Base.Orientation))
            return _in_range(samples, path, bands)
        image = ImageOps.exif_transpose(stored)
    if image.mode[0] in "IF":  # `convert` would clip these to white
        samples = np.asarray(image)[:, :, None]
        return _in_range(samples, path, bands)
    pixels = np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
    if stored.format in ("PPM", "JPEG2000") and 0 < (most := pixels[:, :, :3].max()) <= 16:  # of 16 bits Pillow keeps 8
        warnings.warn(f"{path} is nearly black, with values of 0 to {most} of 255. Is it 12-bit data?", stacklevel=2)
    return pixels


def _read_heif(path: Path) -> Pixels:
    try:
        import pillow_heif
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("HEIC needs pillow-heif. Install roihead's extra `heic`") from error
    stored = pillow_heif.open_heif(path, convert_hdr_to_8bit=False)
    _require_one(len(stored))
    _require_small(*stored.size)
    return np.atleast_3d(np.array(stored))


def main_page(file: Any) -> Any:
    return next(
        (x for x in (page.aspage() for page in file.pages) if not (x.is_reduced or x.is_mask)), file.pages.first
    )


def count_pages(file: Any) -> int:
    """Without previews, a pyramid's other levels, and a slide's label."""
    page = main_page(file)
    others = (other.aspage() for other in ([page] if file.is_svs or file.is_ndpi else file.pages))
    pages = [x for x in others if not (x.is_reduced or x.is_mask or _is_preview(x, page))]
    if file.is_ome and len(pages) > 1:
        photos = {x.keyframe.offset for x in file.series[1:] if x.name.lower().startswith(_PHOTOS)}
        pages = [x for x in pages if x.offset not in photos]
    return int(max(len(pages), (file.imagej_metadata or {}).get("images", 1)) * page.imagedepth)


def stack_of_bands(file: Any, are_wanted: bool) -> str | None:
    """Where pages make up one image of several bands, whether those are the "first" or the "last" axis."""
    if count_pages(file) == 1 or len(shape := file.series[0].shape) != 3 or (axes := file.series[0].axes)[1:] != "YX":
        return None
    if axes[0] == "Q" and shape[2] <= 16 < shape[0]:  # as tifffile stores an [H, W, C] array
        return "last"
    return "first" if axes[0] == "C" or (are_wanted and axes[0] in "QI") else None


def _read_tiff(path: Path, bands: Bands | None) -> Pixels:
    from tifffile import PHOTOMETRIC, TiffFile

    with TiffFile(path) as file:
        page = main_page(file)
        advice = ". Give --tile" + " and --range" * (page.dtype is not None and page.dtype.name not in WHITE)
        advice *= bands is not AS_STORED  # a label image is always read whole
        if stack := stack_of_bands(file, bool(bands and bands.chosen)):
            series, axis = file.series[0], 0 if stack == "first" else 2
            if not bands and series.shape[axis] != 3:
                raise ValueError(f"it has {series.shape[axis]} bands. Choose the ones to use with --bands")
            _require_small(series.size // series.shape[axis], -(-series.shape[axis] // 4), advice * (stack == "first"))
            return _in_range(np.moveaxis(series.asarray(), axis, 2), path, bands)
        _require_one(count_pages(file))
        _require_small(page.imagewidth, page.imagelength * -(-page.samplesperpixel // 4), advice)
        kind, bits = page.photometric, np.max(page.bitspersample)
        if bits < 8 or (getattr(kind, "name", None) not in _KINDS and not is_jpeg_colour(page)):
            return _read_by_pillow(path, bands)  # faxes and other colour spaces
        planes = page.asarray(squeeze=False)[:, 0]  # [planes, H, W, samples], of which one is 1
        samples = _upright(np.moveaxis(planes, 0, 2).reshape(*planes.shape[1:3], -1), page.tags.valueof(274))
        if kind == PHOTOMETRIC.PALETTE:
            return np.asarray((np.asarray(page.colormap).T >> 8).astype(np.uint8)[samples[:, :, 0]])
    if kind == PHOTOMETRIC.RGB and any(page.extrasamples) and not (bands and bands.chosen):
        samples = samples[:, :, :4]  # after an alpha channel come masks, and not bands
    if bands and kind not in (PHOTOMETRIC.SEPARATED, PHOTOMETRIC.MINISWHITE):
        return _in_range(samples, path, bands, int(bits))
    pixels = _in_range(samples, path, None, int(bits))
    if page.extrasamples == (1,):  # the colours have been multiplied by the alpha
        white = WHITE[pixels.dtype.name]
        pixels = (
            np.rint(pixels * (np.float32(white) / np.maximum(pixels[:, :, -1:], 1))).clip(0, white).astype(pixels.dtype)
        )
    if kind == PHOTOMETRIC.SEPARATED:
        inks = np.ascontiguousarray(to_bytes(pixels[:, :, :4]))
        return np.asarray(Image.frombytes("CMYK", inks.shape[1::-1], inks.tobytes()).convert("RGBA"))
    return ~pixels if kind == PHOTOMETRIC.MINISWHITE else pixels


def has_alpha(path: Path) -> bool:
    """Whether a TIFF says that its last band is transparency."""
    from tifffile import TiffFile

    with TiffFile(path) as file:
        return any(main_page(file).extrasamples[-1:])


def has_pages(path: Path) -> bool:
    from tifffile import TiffFile

    with TiffFile(path) as file:
        return count_pages(file) > 1


def is_jpeg_colour(page: Any) -> bool:
    """Such a page decodes to RGB."""
    return getattr(page.photometric, "name", None) == "YCBCR" and getattr(page.compression, "name", None) == "JPEG"


def _is_preview(page: Any, main: Any) -> bool:
    """Not every program marks one."""
    across, down = page.imagewidth / main.imagewidth, page.imagelength / main.imagelength
    return bool(across < 0.51 and abs(across - down) < 0.05 * across)


def _upright(samples: NDArray[Any], orientation: int | None) -> NDArray[Any]:
    swap, down, across = _TURNS[orientation - 1 if orientation and orientation <= 8 else 0]
    return (samples.swapaxes(0, 1) if swap else samples)[::down, ::across]


def _in_range(samples: NDArray[Any], path: Path, bands: Bands | None, bits: int = 16) -> Pixels:
    """Without a given range, floats are white at 1. Integers are so at the most that `bits` hold, up to 16 bits."""
    if bands and bands.value_range:
        return samples
    colours = bands.select(samples) if bands else samples[:, :, : 1 if samples.shape[2] < 3 else 3]
    if samples.dtype.name in WHITE and bits in (8, 16):
        warn_if_dark(colours, path)
        return samples.astype(samples.dtype.name, copy=False)
    finite = colours[np.isfinite(colours)]
    least, most = float(finite.min(initial=0)), float(finite.max(initial=0))
    usual = 1 if samples.dtype.kind == "f" else 2 ** min(bits, 16) - 1
    white = next((white for white in (usual, 255, 65535) if most <= max(white, 2)), None)
    if white is None:
        raise ValueError(f"its values reach {most:g}, so white is unknown. Give its --range")
    if white != usual or least < -0.01 * white or most > 1.01 * white or 0 < most < white / 64:
        warnings.warn(
            f"{path} has values of {least:g} to {most:g}. Taking 0 for black and {white} for white", stacklevel=2
        )
    pixels: Pixels = np.rint(np.nan_to_num(samples / np.float32(white)).clip(0, 1) * 65535).astype(np.uint16)
    if white == usual == 65535:
        warn_if_dark(bands.select(pixels) if bands else pixels[:, :, : colours.shape[2]], path)
    return pixels


def _require_one(pages: int) -> None:
    if pages > 1:
        raise ValueError(f"it has {pages} pages or frames. Save each as a file of its own")


def _require_small(width: int, height: int, advice: str = "") -> None:
    """Pillow's limit, for the formats that it does not read."""
    if Image.MAX_IMAGE_PIXELS and width * height > 2 * Image.MAX_IMAGE_PIXELS:
        raise ValueError(f"its {width * height:,} pixels pass the limit of {2 * Image.MAX_IMAGE_PIXELS:,}{advice}")
