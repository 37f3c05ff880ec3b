"""Reads a label image by its stored values, and turns those into annotations."""

import itertools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pycocotools.mask
from numpy.typing import NDArray
from PIL import Image

from ...structures.annotation import Annotation
from ...structures.bands import WHITE
from ..images import gdal, tiff
from ..images.decoding import check_pixel_limit
from ..images.pixels import apply_orientation

_VOC_VOID = 255
_VOC_COLOURS = {1: [128, 0, 0], _VOC_VOID: [224, 224, 192]}  # these tell VOC's palette from any other
_VOC_VOID_COLOUR = 0xE0E0C0
_VOC_UNUSED_BITS = 0x1F1F3F  # no colour of VOC's palette has any of these
_LOSSY_ADVICE = "JPEG does not keep its values. Save it as PNG or TIFF"


class LabelImage(NamedTuple):
    """A label image's stored values.

    Attributes:
        values: [H, W], a palette's indices, grey values, or colours as 0xRRGGBB. They are 0 where `void` is true.
        void: [H, W], true where the file marks a pixel as void or as no data.
        is_colour: whether the values are colours.
        white: the largest value that the file's type holds.
    """

    values: NDArray[Any]
    void: NDArray[np.bool_]
    is_colour: bool
    white: int


def read_label_image(path: str) -> LabelImage:
    """Reads a label image, never through its palette. Raises ValueError with the file's name if that cannot be done."""
    try:
        bands, palette, void = _read_tiff(path) if tiff.is_tiff(path) else _read_with_pillow(path)
        if bands.dtype.kind == "f":
            void = void | ~np.isfinite(bands).all(2)
            if (bands[~void] % 1).any():
                raise ValueError("its values are not whole numbers")
    except Exception as error:  # a damaged file can raise nearly anything
        raise ValueError(f"cannot read the label image {path}: {error}") from error
    if bands.shape[2] in (2, 4) and bands[:, :, -1].any():  # an alpha that is 0 throughout was never set
        bands = np.where(bands[:, :, -1:] == 0, np.zeros_like(bands), bands)
    is_colour = bands.shape[2] >= 3 and bool((bands[:, :, 1:3] != bands[:, :, :1]).any())
    white = 1 if bands.dtype == bool else WHITE.get(bands.dtype.name, 255)
    if is_colour:
        values = _pack_colours(bands[:, :, :3])
        white = int(_pack_colours(np.full(3, white, bands.dtype)))
    else:
        values = bands[:, :, 0].astype(np.uint8) if bands.dtype == bool else bands[:, :, 0]
    if len(palette) > _VOC_VOID and all(palette[index].tolist() == rgb for index, rgb in _VOC_COLOURS.items()):
        void = void | (values == _VOC_VOID)
    if is_colour and not (values & _VOC_UNUSED_BITS).any():
        void = void | (values == _VOC_VOID_COLOUR)
    if values.dtype.kind in "if":
        void = void | (values < 0)
    if void.any():
        values = np.where(void, 0, values)
    return LabelImage(values, void, is_colour, white)


def _read_tiff(path: str) -> tuple[NDArray[Any], NDArray[Any], NDArray[np.bool_]]:
    """Returns the [H, W, bands] values, the [N, 3] colours of any palette, and where there is no data."""
    with tiff.open_tiff(path) as file:
        page = tiff.main_page(file)
        has_colours = tiff.colour_space(page) == "RGB" and page.samplesperpixel <= 4
        has_alpha = any(page.extrasamples[-1:])
        _require_one_plane(tiff.count_pages(file) * (1 if has_colours else page.samplesperpixel - has_alpha))
        if tiff.is_jpeg(page):
            raise ValueError(_LOSSY_ADVICE)
        check_pixel_limit(page.imagelength * page.imagewidth)
        orientation = tiff.orientation(page)
        bands = apply_orientation(tiff.read_page(page), orientation)
        palette = tiff.palette(page) if tiff.colour_space(page) == "PALETTE" else np.empty((0, 3))
    return bands, palette, apply_orientation(_no_data(path, (page.imagelength, page.imagewidth)), orientation)


def _read_with_pillow(path: str) -> tuple[NDArray[Any], NDArray[Any], NDArray[np.bool_]]:
    """Returns what `_read_tiff` does."""
    with Image.open(path) as image:
        if image.format in ("JPEG", "MPO"):
            raise ValueError(_LOSSY_ADVICE)
        _require_one_plane(getattr(image, "n_frames", 1))
        if image.format == "PNG" and image.mode in ("RGB", "RGBA"):  # Pillow would keep only 8 bits of 16
            from imagecodecs import png_decode

            bands = png_decode(Path(path).read_bytes())
        else:
            bands = np.atleast_3d(np.asarray(image))
        palette = np.array(image.getpalette() or []).reshape(-1, 3)
        transparent = image.info.get("transparency")
    void = _no_data(path, bands.shape[:2]) if gdal.metadata_file(path) else np.zeros(bands.shape[:2], bool)
    if isinstance(transparent, int):  # a single transparent value is how PNG and GIF mark no data
        void |= bands[:, :, 0] == transparent
    return bands, palette, void


def _no_data(path: str, size: tuple[int, ...]) -> NDArray[np.bool_]:
    no_data = gdal.read_no_data(path)
    return np.zeros(size, bool) if no_data is None else np.asarray(no_data.all(2))


def _require_one_plane(planes: int) -> None:
    if planes > 1:
        raise ValueError(f"it has {planes} planes. Save each plane, and its image, as a file of its own")


def _pack_colours(rgb: NDArray[Any]) -> NDArray[Any]:
    """Returns one number for each colour: 0xRRGGBB for colours of 8 bits, and likewise for those of 16."""
    bits = 8 if rgb.itemsize == 1 else 16
    colours: NDArray[Any] = rgb.astype(np.int64) @ [1 << 2 * bits, 1 << bits, 1]
    return colours


def annotations_by_value(values: NDArray[Any], class_name: str) -> dict[int, Annotation]:
    """Returns an annotation with a mask and a box for each value above 0, in their order. It takes one pass."""
    pixels = values.ravel("F")  # COCO counts down the columns
    edges = np.flatnonzero(np.concatenate([[True], pixels[1:] != pixels[:-1], [True]]))
    run_values = pixels[edges[:-1]]
    # Drop the background's runs, and group the other runs by value, each group still in the order of the pixels.
    runs = np.flatnonzero(run_values > 0)
    if len(runs) == 0:
        return {}
    runs = runs[run_values[runs].argsort(kind="stable")]
    run_values, starts, ends = run_values[runs], edges[runs], edges[runs + 1]
    first_runs = [0, *(np.flatnonzero(run_values[1:] != run_values[:-1]) + 1).tolist()]
    # COCO's counts are the gap before each run and then its length, and at last any rest of the image.
    counts = np.empty((len(runs), 2), np.int64)
    counts[1:, 0] = starts[1:] - ends[:-1]
    counts[first_runs, 0] = starts[first_runs]
    counts[:, 1] = ends - starts
    annotations = {}
    for first, stop in itertools.pairwise([*first_runs, len(runs)]):
        object_counts = counts[first:stop].ravel().tolist()
        if rest := pixels.size - int(ends[stop - 1]):
            object_counts.append(rest)
        rle = pycocotools.mask.frPyObjects({"size": values.shape, "counts": object_counts}, *values.shape)
        annotations[int(run_values[first])] = Annotation(class_name, box=()).with_rle(rle)
    return annotations


def number_regions(mask: NDArray[np.bool_]) -> NDArray[Any]:
    """Numbers the connected regions of a mask, from 1. Pixels that touch at a corner are connected."""
    from rasterio.features import rasterize, shapes

    outlines = [outline for outline, _ in shapes(mask.astype(np.uint8), mask, connectivity=8)]
    if len(outlines) < 2:
        return mask.astype(np.uint8)
    numbered = [(outline, number) for number, outline in enumerate(outlines, start=1)]
    return np.asarray(rasterize(numbered, mask.shape, dtype="int32"))
