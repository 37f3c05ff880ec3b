"""Measures which bands a data set's images have, and the range of their values. No torch."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._numbers import ceil_div, evenly_spaced
from ..data.images import ImageSource, gdal, open_image, tiff
from ..data.images.decoding import read_stored_size
from ..data.images.depth import Depth, read_depth
from ..data.images.pixels import apply_orientation, dark_range, take_bands
from ..data.images.source import Window
from ..data.images.windowed_tiff import WindowedTiff
from ..structures.bands import AS_STORED, Bands
from ..structures.dataset import Sample
from ..structures.metadata import Size

MEASURED_IMAGES = 48
_MEASURED_OF_RARE_DEPTH = 8
_MEASURED_OBJECTS = 16  # the number of objects that are measured in each image
_THUMBNAIL_SIDE = 256
_LARGE_IMAGE_PATCHES = 4
_LARGE_IMAGE_PATCH_SIDE = 512
_MAX_CENTRE_RADIUS = 16  # in pixels, of the window that is read at the centre of an object
_MIN_STD = 1e-7  # a band with less is constant, and is not divided by its standard deviation
_MAX_LEVELS_WITHOUT_MARKS = 8  # in a band with so few distinct values, the lowest and the highest are real data
_MIN_SHARE_OF_RANGE = 1 / 8  # images of one depth that span less of the common range are on another scale
_OUTLIER_SHARE = 1e-4  # the range may cut off this share of a band's values at each end

_Masked = np.ma.MaskedArray[Any, Any]


class BandStatistics(NamedTuple):
    """The measured bands, range, mean and standard deviation, named as the fields of `ModelSpec`."""

    bands: list[int] | None
    value_range: list[float] | None
    mean: list[float]
    std: list[float]


class _Excerpt(NamedTuple):
    """Some of one image's stored values, each a masked array [H, W, bands] that hides where there is no data."""

    path: str
    depth: Depth
    thumbnail: _Masked
    object_centres: list[_Masked]
    ends_with_transparency: bool

    @property
    def band_count(self) -> int:
        return int(self.thumbnail.shape[2])

    def as_read_with(self, bands: Bands) -> "_Excerpt":
        """Returns only the file's declared red, green and blue, if those are what `open_image` gives such a model."""
        numbers = gdal.read_rgb_bands(self.path) if bands.takes_colours else None
        centres = [np.ma.asarray(take_bands(centre, numbers)) for centre in self.object_centres]
        return self._replace(thumbnail=np.ma.asarray(take_bands(self.thumbnail, numbers)), object_centres=centres)


def measure_bands(
    samples: Sequence[Sample],
    indices: Sequence[int] | None = None,
    value_range: Sequence[float] | None = None,
    others: Sequence[Sample] = (),
) -> BandStatistics | None:
    """Measures the bands' statistics on some of the images. Returns None for plain 8-bit grey or RGB images.

    Args:
        samples: the training images.
        indices: the user's choice of bands, from 1. By default they are chosen here.
        value_range: the user's values of black and white. By default they are measured, for images of more than 8 bits.
        others: the validation images, which are measured only if they have a depth that the measured ones lack.
    """
    attempts = [_read_excerpt(sample) for sample in evenly_spaced(samples, MEASURED_IMAGES)]
    excerpts = [excerpt for excerpt in attempts if excerpt is not None]
    if not excerpts:
        raise ValueError("none of the training images can be read")
    if indices is None:
        indices = _choose_bands(excerpts)
    for excerpt in excerpts:
        if indices and excerpt.band_count < max(indices):
            raise ValueError(f"{excerpt.path} has no band {max(indices)}. Choose the bands that all have with --bands")
    channels = len(indices) if indices and len(indices) > 1 else 3  # a single band is repeated, as grey is
    excerpts = [excerpt.as_read_with(Bands(channels, indices)) for excerpt in excerpts]

    deep_excerpts = [excerpt for excerpt in excerpts if excerpt.thumbnail.dtype != np.uint8]
    if value_range is None:
        rare_excerpts = _excerpts_of_other_depths([*samples, *others], excerpts)
        rare_excerpts = [excerpt for excerpt in rare_excerpts if excerpt.band_count >= max(indices or [1])]
        if deep_excerpts or not all(_has_known_white(excerpt) for excerpt in rare_excerpts):
            deep_excerpts += [excerpt.as_read_with(Bands(channels, indices)) for excerpt in rare_excerpts]
    if value_range is None and deep_excerpts:
        value_range = _common_range(deep_excerpts, Bands(channels, indices))
    bands = Bands(channels, indices, value_range)
    if bands.is_default:
        return None

    pixels = _concatenate([_normalise(excerpt.thumbnail, bands) for excerpt in excerpts])
    if not pixels.count():
        raise ValueError(f"the training images, such as {excerpts[0].path}, mark all their pixels as no data")
    std = pixels.std(0, np.float64).filled(0)
    if value_range is not None and (std <= _MIN_STD).all():
        first = next(excerpt for excerpt in excerpts if excerpt.thumbnail.count())
        raise ValueError(
            f"the range {value_range[0]:g} to {value_range[1]:g} leaves the images blank: {first.path} has values of "
            f"{first.thumbnail.min():g} to {first.thumbnail.max():g}. Give another --range, or none to have "
            "it measured"
        )
    return BandStatistics(
        bands=None if indices is None else list(indices),
        value_range=None if value_range is None else [float(value) for value in value_range],
        mean=pixels.mean(0, np.float64).filled(0).tolist(),
        std=np.where(std > _MIN_STD, std, 1).tolist(),
    )


def _concatenate(parts: Sequence[_Masked]) -> _Masked:
    hidden = np.concatenate([np.ma.getmaskarray(part) for part in parts])
    return np.ma.MaskedArray(np.concatenate([part.data for part in parts]), hidden)


def _normalise(values: _Masked, bands: Bands) -> _Masked:
    """Returns [pixels, channels] in 0..1, with the same values hidden."""
    pixels = bands.normalise(values.filled(0)).reshape(-1, bands.channels)
    return np.ma.MaskedArray(pixels, bands.select(np.ma.getmaskarray(values)).reshape(pixels.shape))


def _excerpts_of_other_depths(samples: Sequence[Sample], measured: Sequence[_Excerpt]) -> list[_Excerpt]:
    """Reads every image's header, and returns a few excerpts for each depth over 8 bits that has not been measured."""
    known_depths = {Depth("uint8")} | {excerpt.depth for excerpt in measured}
    samples_by_depth = defaultdict(list)
    for sample in samples:
        with contextlib.suppress(Exception):  # a damaged file can raise nearly anything, and is reported later
            samples_by_depth[read_depth(sample.path)].append(sample)
    attempts = [
        _read_excerpt(sample)
        for depth, group in samples_by_depth.items()
        if depth not in known_depths
        for sample in evenly_spaced(group, _MEASURED_OF_RARE_DEPTH)
    ]
    return [excerpt for excerpt in attempts if excerpt is not None and excerpt.thumbnail.dtype != np.uint8]


def _has_known_white(excerpt: _Excerpt) -> bool:
    """Returns whether a model with no range reads the image rightly, since it states its depth or fills 16 bits."""
    return excerpt.depth.dtype == "uint16" and bool(excerpt.depth.bits or not dark_range(excerpt.thumbnail.filled(0)))


def _common_range(excerpts: Sequence[_Excerpt], bands: Bands) -> tuple[float, float]:
    """Returns the values of black and white. Raises if they would leave the images of one depth nearly blank."""
    excerpts_by_depth = defaultdict(list)
    for excerpt in excerpts:
        excerpts_by_depth[excerpt.depth].append(excerpt)
    ranges = {}
    for group in excerpts_by_depth.values():
        thumbnails = [bands.select(excerpt.thumbnail) for excerpt in group]
        objects = [bands.select(centre) for excerpt in group for centre in excerpt.object_centres]
        if limits := _measure_range(thumbnails, objects):
            ranges[group[0].path] = limits
    if not ranges:
        raise ValueError("the images seem to be blank. Give the values of black and white with --range")
    black = min(low for low, _ in ranges.values())
    white = max(high for _, high in ranges.values())
    if any(high - low < _MIN_SHARE_OF_RANGE * (white - black) for low, high in ranges.values()):
        scales = ", and ".join(f"{low:g} to {high:g} in those like {path}" for path, (low, high) in ranges.items())
        raise ValueError(
            f"a model has one range, but the images have several depths, with values of {scales}. Convert them to one "
            "scale or, if they share one, give its black and white with --range"
        )
    return black, white


def _choose_bands(excerpts: Sequence[_Excerpt]) -> list[int] | None:
    """Takes every band but a last one that is only transparency. Returns None for plain grey or RGB."""
    count = max(excerpt.band_count for excerpt in excerpts)
    with_all_bands = [excerpt for excerpt in excerpts if excerpt.band_count == count]
    if all(excerpt.ends_with_transparency for excerpt in with_all_bands):
        count -= 1
    if count in (1, 3) and not any(tiff.has_several_pages(excerpt.path) for excerpt in with_all_bands):
        return None
    return list(range(1, count + 1))


def _read_excerpt(sample: Sample) -> _Excerpt | None:
    """Reads a thumbnail and the centres of some objects.

    Returns None for a damaged image, which is reported later, when a batch needs it.
    """
    annotations = evenly_spaced(sample.annotations, _MEASURED_OBJECTS)
    windows = [_centre_window(annotation.box, sample.size) for annotation in annotations if annotation.is_object]
    try:
        depth = read_depth(sample.path)
        image = open_image(sample.path, AS_STORED, windowed=True)
        if isinstance(image, WindowedTiff):
            parts = [_read_window(image, window) for window in _windows_at_objects(image, sample)]
            values = _concatenate(parts)
            centres = [_read_window(image, window) for window in windows]
        else:
            values = _read_whole(image)
            centres = [values[window].copy() for window in windows]
        step = ceil_div(max(values.shape[:2]), _THUMBNAIL_SIDE)
        thumbnail = values[::step, ::step].copy()
        is_transparency = _ends_with_transparency(sample.path, thumbnail.data)
    except Exception:  # a damaged file can raise nearly anything
        return None
    if is_transparency and thumbnail.data[:, :, -1].any():  # an alpha that is 0 throughout was never set
        for part in (thumbnail, *centres):
            part[part.data[:, :, -1] == 0] = np.ma.masked
    if is_transparency and not tiff.is_tiff(sample.path):
        return _Excerpt(sample.path, depth, thumbnail[:, :, :-1], [centre[:, :, :-1] for centre in centres], False)
    return _Excerpt(sample.path, depth, thumbnail, centres, is_transparency)


def _read_whole(image: ImageSource) -> _Masked:
    assert image.path
    no_data = gdal.read_no_data(image.path)
    if no_data is not None:
        no_data = apply_orientation(no_data, read_stored_size(image.path)[1])
    return _hide(image.values(), no_data)


def _read_window(image: ImageSource, window: Window) -> _Masked:
    assert image.path
    values = image.values(window)
    return _hide(values, gdal.read_no_data(image.path, window) if values.size else None)


def _hide(values: NDArray[Any], no_data: NDArray[np.bool_] | None) -> _Masked:
    """Masks the values that are not finite, or that GDAL says are no data."""
    hidden = ~np.isfinite(values)
    if no_data is not None:
        # GDAL has fewer bands where a palette has been looked up, or where each band is a page.
        hidden |= no_data if no_data.shape == values.shape else no_data.all(2, keepdims=True)
    return np.ma.MaskedArray(values, hidden)


def _ends_with_transparency(path: str, values: NDArray[Any]) -> bool:
    """Returns whether an image's last band is transparency.

    GDAL declares any fourth band of bytes to be alpha, even near infrared. So in a TIFF the band must also have at most
    two distinct values.
    """
    if tiff.is_tiff(path):
        return tiff.ends_with_alpha(path) and len(np.unique(values[:, :, -1])) <= 2
    if gdal.driver_of(path) == gdal.JPEG2000:
        with gdal.open_raster(path) as raster:
            return bool(raster.colorinterp[-1].name == "alpha")
    return values.shape[2] in (2, 4)


def _windows_at_objects(image: ImageSource, sample: Sample) -> list[Window]:
    """Returns a few squares that start at objects, to stand for an image that is too large to read."""
    side = _LARGE_IMAGE_PATCH_SIDE
    height, width = image.size
    annotations = evenly_spaced(sample.annotations, _LARGE_IMAGE_PATCHES)
    corners = [(annotation.box[1], annotation.box[0]) for annotation in annotations] or [(0, 0)]
    last_corner = np.maximum(np.subtract(image.size, side), 0)
    corners = np.clip(corners, 0, last_corner).astype(int).tolist()
    return [np.s_[top : min(top + side, height), left : min(left + side, width)] for top, left in corners]


def _centre_window(box: Sequence[float], image_size: Size) -> Window:
    """Returns the window over the middle half of a box's height and width, up to `_MAX_CENTRE_RADIUS` each way."""
    x1, y1, x2, y2 = box
    centre = np.array([y1 + y2, x1 + x2]) / 2
    radius = np.minimum(np.array([y2 - y1, x2 - x1]) / 4, _MAX_CENTRE_RADIUS)
    top, left = np.clip(centre - radius, 0, image_size).astype(int)
    bottom, right = np.clip(centre + radius + 1, 0, image_size).astype(int)
    return np.s_[top:bottom, left:right]


def _measure_range(images: Sequence[NDArray[Any]], objects: Sequence[NDArray[Any]]) -> tuple[float, float] | None:
    """Returns the values of black and white, or None for blank images.

    The range holds nearly all values of each band of each image. It also holds the middle half of each object's values,
    since small, bright objects would otherwise be cut off as outliers.
    """
    limits: list[float] = []
    for values in _values_by_band(objects):
        if len(values):
            limits += np.quantile(values, [0.25, 0.75], method="nearest").tolist()
    for values in _values_by_band(images):
        levels = np.unique(values)
        # The lowest and the highest value may be special marks, such as the value for "no data".
        if len(levels) > _MAX_LEVELS_WITHOUT_MARKS:
            values = values[(values > levels[0]) & (values < levels[-1])]
        if len(levels) > 1:
            limits += np.quantile(values, [_OUTLIER_SHARE, 1 - _OUTLIER_SHARE]).tolist()
    if not limits or min(limits) >= max(limits):
        return None
    return float(min(limits)), float(max(limits))


def _values_by_band(images: Sequence[NDArray[Any]]) -> Iterator[NDArray[Any]]:
    for image in images:
        for band in image.reshape(-1, image.shape[2]).T:
            yield np.ma.compressed(band)
