"""What the pages and tags of a TIFF file mean. `file` is a tifffile.TiffFile, and `page` is one of its pages."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._files import PathLike
from ...structures.bands import MAX_PLAUSIBLE_BANDS

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # TIFF and BigTIFF, in both byte orders
_SLIDE_PHOTO_NAMES = ("label", "macro", "overview", "thumbnail")  # how the names of a slide's other images start
_ORIENTATION_TAG = 274
SEPARATE_PLANES = 2  # the PlanarConfiguration that stores each band by itself
_PREMULTIPLIED_ALPHA = 1  # a value of the tag ExtraSamples, in which 0 stands for a band of any meaning
_MAX_PREVIEW_SCALE = 0.51  # a half, with room for an odd side that was rounded up
_ASPECT_RATIO_TOLERANCE = 0.05
_MAX_PIXELS = 2**38  # several times the largest slide scans


def is_tiff(path: PathLike) -> bool:
    with open(path, "rb") as file:
        return file.read(4) in SIGNATURES


def open_tiff(path: PathLike) -> Any:
    """Opens a TIFF, and raises if its main page fails `check_page`."""
    from tifffile import TiffFile

    file = TiffFile(path)
    try:
        if not file.pages:
            raise ValueError("the file is cut short, or has no image")
        check_page(file, main_page(file))
    except BaseException:
        file.close()
        raise
    return file


def check_page(file: Any, page: Any) -> None:
    """Raises unless the file holds the pixels that the page's header states. tifffile would make up the rest."""
    size = f"{page.imagelength}x{page.imagewidth}"
    if page.imagelength * page.imagewidth > _MAX_PIXELS:
        raise ValueError(f"its header states {size} pixels, which passes the limit of {_MAX_PIXELS:,}")
    if page.is_contiguous:  # uncompressed, so the size counts. Some programs state wrong lengths for such strips
        end = page.dataoffsets[0] + page.nbytes
    else:
        needed = math.prod(page.chunked)
        stored = min(len(page.dataoffsets), len(page.databytecounts))
        if stored < needed:
            raise ValueError(f"its header states {size} pixels, in {needed:,} tiles or strips, but it has {stored:,}")
        offsets = np.array(page.dataoffsets[:needed], np.uint64)
        lengths = np.array(page.databytecounts[:needed], np.uint64)
        end = (offsets + lengths).max(where=lengths > 0, initial=0)  # a sparse file has segments of no length
    if end > file.filehandle.size:
        raise ValueError(f"the file is cut short of the {size} pixels that its header states")


def main_page(file: Any) -> Any:
    """Returns the first page that is not a preview, a mask or a slide's label."""
    if file.is_ome and file.pages.is_multipage and _is_slide_photo(file.series[0]):
        page = main_series(file).keyframe
    else:
        pages = (frame.aspage() for frame in file.pages)
        page = next((page for page in pages if not (page.is_reduced or page.is_mask)), file.pages.first)
    if is_jpeg(page) and page.planarconfig == SEPARATE_PLANES and page.photometric.name == "RGB":
        # Each plane is a grey JPEG. Unless the page says so, tifffile tells the decoder that a plane is RGB.
        page.photometric = type(page.photometric).MINISBLACK
    return page


def main_series(file: Any) -> Any:
    """Returns the first series of pages that is not a photograph of a slide, such as its label."""
    return next((series for series in file.series if not _is_slide_photo(series)), file.series[0])


def _is_slide_photo(series: Any) -> bool:
    return bool(series.name.lower().startswith(_SLIDE_PHOTO_NAMES))


def count_pages(file: Any) -> int:
    """Counts the file's images, without previews, a pyramid's other levels, and a slide's label."""
    main = main_page(file)
    candidates = [main] if file.is_svs or file.is_ndpi else [frame.aspage() for frame in file.pages]
    pages = [page for page in candidates if not (page.is_reduced or page.is_mask or _looks_like_preview(page, main))]
    if file.is_ome and len(pages) > 1:
        photos = [series for series in file.series if _is_slide_photo(series) and series is not main_series(file)]
        photo_offsets = {series.keyframe.offset for series in photos}
        pages = [page for page in pages if page.offset not in photo_offsets]
    # ImageJ may store a whole stack behind a single page, and a volume has `imagedepth` slices in each page.
    imagej_pages = (file.imagej_metadata or {}).get("images", 1)
    return int(max(len(pages), imagej_pages) * main.imagedepth)


def _looks_like_preview(page: Any, main: Any) -> bool:
    """Tells whether a page has the main page's aspect ratio and at most half its width.

    Not every program marks its previews, so any such page counts as a preview.
    """
    x_scale = page.imagewidth / main.imagewidth
    y_scale = page.imagelength / main.imagelength
    return bool(x_scale < _MAX_PREVIEW_SCALE and abs(x_scale - y_scale) < _ASPECT_RATIO_TOLERANCE * x_scale)


def band_axis_of_pages(file: Any, bands_are_chosen: bool) -> int | None:
    """Returns the axis of the bands in the stacked pages, 0 or 2, or None if the pages are not one image's bands.

    A stack that is not marked as channels could be a time series. It counts as bands only if `bands_are_chosen`, which
    means that the user has named the bands to use.
    """
    if count_pages(file) == 1:
        return None
    series = main_series(file)
    shape, axes = series.shape, series.axes
    if len(shape) != 3 or axes[1:] != "YX":
        return None
    # tifffile calls an axis C for channels, I for a plain sequence of pages, and Q if it is unknown.
    # It saves a plain [H, W, C] array as H pages of W by C values, so a short last axis holds the bands.
    if axes[0] == "Q" and shape[2] <= MAX_PLAUSIBLE_BANDS < shape[0]:
        return 2
    if axes[0] == "C" or (bands_are_chosen and axes[0] in "QI"):
        return 0
    return None


def colour_space(page: Any) -> str | None:
    """Returns the name of the photometric interpretation that the decoded page has."""
    name: str | None = getattr(page.photometric, "name", None)
    # The JPEG decoder converts YCbCr to RGB.
    return "RGB" if name == "YCBCR" and is_jpeg(page) else name


def is_jpeg(page: Any) -> bool:
    return getattr(page.compression, "name", None) == "JPEG"


def read_page(page: Any) -> NDArray[Any]:
    """Returns a page's stored values as [H, W, bands]."""
    planes: NDArray[Any] = page.asarray(squeeze=False)[:, 0]  # [planes, H, W, samples], where planes or samples is 1
    return np.moveaxis(planes, 0, 2).reshape(page.imagelength, page.imagewidth, -1)


def palette(page: Any) -> NDArray[np.uint8]:
    """Returns the [N, 3] colours of a page's palette: the high 8 of the 16 bits that TIFF has for each."""
    return np.asarray(np.asarray(page.colormap).T >> 8, np.uint8)


def orientation(page: Any) -> Any:
    """Returns the page's EXIF orientation, where 1 means upright."""
    return page.tags.valueof(_ORIENTATION_TAG, default=1)


def has_premultiplied_alpha(page: Any) -> bool:
    return bool(page.extrasamples == (_PREMULTIPLIED_ALPHA,))


def has_masks_after_alpha(page: Any) -> bool:
    """Tells whether a page is RGB with alpha. Any further samples of such a page are masks, and not bands."""
    return colour_space(page) == "RGB" and any(page.extrasamples)


def read_stored_size(path: PathLike) -> tuple[tuple[int, int], Any]:
    """Returns the height and width before the orientation is applied, and the orientation."""
    with open_tiff(path) as file:
        page = main_page(file)
        if band_axis_of_pages(file, bands_are_chosen=True) == 2:
            return main_series(file).shape[:2], orientation(page)
        return (page.imagelength, page.imagewidth), orientation(page)


def ends_with_alpha(path: PathLike) -> bool:
    """Tells whether the file is a TIFF that declares its last band to be transparency."""
    if not is_tiff(path):
        return False
    with open_tiff(path) as file:
        return any(main_page(file).extrasamples[-1:])


def has_any_tag(path: PathLike, codes: Iterable[int]) -> bool:
    """Tells whether the file is a TIFF whose main page has any of these tags."""
    if not is_tiff(path):
        return False
    with open_tiff(path) as file:
        tags = main_page(file).tags
        return any(code in tags for code in codes)


def has_mask_page(path: PathLike) -> bool:
    """Tells whether the file is a TIFF with a page that says which pixels have data."""
    if not is_tiff(path):
        return False
    with open_tiff(path) as file:
        return any(frame.aspage().is_mask for frame in file.pages)


def has_several_pages(path: PathLike) -> bool:
    if not is_tiff(path):
        return False
    with open_tiff(path) as file:
        return count_pages(file) > 1
