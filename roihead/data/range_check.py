"""Notices images whose values do not lie between a model's black and white, and decides whether the work may go on."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._numbers import ceil_div
from ..structures.bands import WHITE, Bands
from ..structures.metadata import Metadata
from .images import ArrayImage, ImageSource
from .images.depth import read_depth
from .images.gdal import read_no_data_value
from .images.pixels import UnknownRangeError, dark_range, range_advice, used_bands

MAX_SURVEYED_IMAGES = 24
_MAX_ODD_SHARE = 0.25  # up to this share of a set of images may be dark by chance, and so may any single one
_MIN_DARK_IMAGES = 4  # fewer dark images of the model's own type may well be empty wells or night scenes
_DARK_SHARE = 1 / 15  # of a model's range. Data with four bits fewer stays below this
_BLACK_FLOAT = 1 / 64  # floats that are meant for 0..1 pass this
_SATURATED_RANGES = 2  # most values lie this many ranges above black in data with more bits
_MAX_SAMPLED_SIDE = 256


class _Doubt(NamedTuple):
    """Why an image's values seem to be on another scale than the model's."""

    reason: str
    is_plausible: bool = False  # whether the images that the model was trained on may look like this too


class RangeCheck:
    """Compares the images of one job with a model's range.

    One dark image cannot be told from an image of fewer bits. It passes if the other images of its type fill the range.

    Args:
        metadata: the model's, with any bands that the user chose.
    """

    def __init__(self, metadata: Metadata) -> None:
        self._bands = metadata.pixel_format
        self._trained_dtypes = metadata.trained_on.dtypes if metadata.trained_on else None
        self._was_trained_on_dark = bool(metadata.trained_on and metadata.trained_on.is_dark)
        self._proven_dtypes: set[str] = set()  # the types of which the job has images that fill the range

    def survey(self, images: Iterable[tuple[str, ImageSource | UnknownRangeError]], share: float = 1) -> None:
        """Looks at a sample of a job's images before the work, and raises if many of them do not fit the range.

        Args:
            images: each image's name for messages, with the image or with the error of opening it.
            share: the share of the job's images that the sample stands for. The others have 8 bits.
        """
        counts: Counter[str] = Counter()
        doubts: dict[str, list[tuple[str, _Doubt]]] = {}
        for name, image in images:
            doubt: _Doubt | None
            if isinstance(image, UnknownRangeError):
                dtype, doubt = "unknown", _Doubt(str(image))
            else:
                try:
                    dtype, doubt = _dtype_of(image), self._doubt(image)
                except Exception:  # a file that is damaged inside is reported when its turn comes
                    continue
            counts[dtype] += 1
            if doubt:
                doubts.setdefault(dtype, []).append((name, doubt))
        total = counts.total() / share
        for dtype, count in counts.items():
            odd = doubts.get(dtype, [])
            if _are_few(len(odd), count):
                self._proven_dtypes.add(dtype)
                continue
            name, doubt = odd[0]
            if doubt.is_plausible and (len(odd) < count or count < _MIN_DARK_IMAGES):
                continue
            if not _are_few(len(odd), total):
                others = f", like {len(odd) - 1} more of {count} checked" if len(odd) > 1 else ""
                raise UnknownRangeError(f"cannot use {name}{others}: {doubt.reason}")

    def passes(self, image: ImageSource) -> bool:
        """Tells whether `check` would accept an image."""
        doubt = None if _dtype_of(image) in self._proven_dtypes else self._doubt(image)
        return doubt is None or doubt.is_plausible

    def check(self, image: ImageSource, learn: bool = False) -> None:
        """Raises if an image does not fit the range, unless other images have shown that the range is right.

        With `learn`, an image that fits shows this for later ones, as suits the frames of one camera.
        """
        dtype = _dtype_of(image)
        if dtype in self._proven_dtypes:
            return
        doubt = self._doubt(image)
        if doubt and not doubt.is_plausible:
            raise UnknownRangeError(doubt.reason)
        if learn and not doubt:
            self._proven_dtypes.add(dtype)

    def _doubt(self, image: ImageSource) -> _Doubt | None:
        if _dtype_of(image) == "uint8":
            return None
        values = _values_of(image)
        if self._bands.value_range:
            return self._doubt_by_range(values)
        return _doubt_by_dtype(image, used_bands(values, self._bands))

    def _doubt_by_range(self, values: NDArray[Any]) -> _Doubt | None:
        """Judges stored values by the range that the model records."""
        assert self._bands.value_range
        black, white = self._bands.value_range
        step = ceil_div(max(values.shape[:2]), _MAX_SAMPLED_SIDE)
        sample = used_bands(values[::step, ::step], self._bands)
        sample = sample[np.isfinite(sample)]
        if sample.size == 0 or sample.min() == sample.max():
            return None
        minimum, maximum = float(sample.min()), float(sample.max())
        # The lowest and the highest value may mark where there is no data.
        inner = sample[(sample > minimum) & (sample < maximum)]
        typical = float(np.median(inner if inner.size else sample))
        is_saturated = typical > black + _SATURATED_RANGES * (white - black)
        dark_limit = _dark_limit(self._bands)
        # The sample may have missed small, bright objects, so all values confirm that an image is dark.
        is_dark = maximum < dark_limit and np.nanmax(used_bands(values, self._bands)) < dark_limit
        # Floats in 0..1 may lie anywhere within a wide range, such as the -1000 to 3000 of CT scans.
        is_unit_floats = values.dtype.kind == "f" and minimum >= 0 and maximum <= 1 and white - black >= WHITE["uint8"]
        if not (is_saturated or is_dark or is_unit_floats):
            return None
        reason = (
            f"it has {values.dtype.name} values of {minimum:g} to {maximum:g}, but the model's black and white are "
            f"{black:g} and {white:g}. Give the image's own with {range_advice('BLACK', 'WHITE')}"
        )
        is_own_type = values.dtype.name in self._trained_dtypes if self._trained_dtypes else values.dtype.kind != "f"
        is_plausible = is_own_type and not is_saturated and not is_unit_floats
        return None if is_plausible and self._was_trained_on_dark else _Doubt(reason, is_plausible)


def is_dark(image: ImageSource, bands: Bands) -> bool:
    """Tells whether an image stays at the dark end of the range of `bands`, which must have one."""
    return bool(np.nanmax(used_bands(_values_of(image), bands)) < _dark_limit(bands))


def _dark_limit(bands: Bands) -> float:
    assert bands.value_range
    black, white = bands.value_range
    return black + _DARK_SHARE * (white - black)


def _values_of(image: ImageSource) -> NDArray[Any]:
    """Returns the values to judge. Those that the file marks as no data are replaced by the lowest of the others."""
    values = image.values() if isinstance(image, ArrayImage) else _sample_patches(image)
    no_data_value = read_no_data_value(image.path) if image.path else None
    if no_data_value is None:
        return values
    others = values[(values != no_data_value) & np.isfinite(values)]
    return np.where(values == no_data_value, others.min() if others.size else 0, values)


def _doubt_by_dtype(image: ImageSource, values: NDArray[Any]) -> _Doubt | None:
    """Judges the values for a model with no range, to which white is the largest value of the dtype."""
    limits = dark_range(values)
    if limits is None:
        return None
    minimum, maximum = limits
    depth = read_depth(image.path) if image.path else None
    if depth and depth.bits:
        return None
    if depth and depth.dtype.startswith("float"):  # the decoder has scaled 0..1 to 16 bits
        brightest = maximum / WHITE["uint16"]
        if brightest >= _BLACK_FLOAT:
            return None
        return _Doubt(f"its floats reach only {brightest:.2g} of 1. Give its {range_advice('BLACK', 'WHITE')}")
    bits = maximum.bit_length()
    return _Doubt(
        f"it has values of only {minimum} to {maximum} in 16 bits, and states no depth. For {bits}-bit data give "
        f"{range_advice(0, 2**bits - 1)}, and for a dark image --range 0,65535"
    )


def _sample_patches(image: ImageSource, side: int = 256, count: int = 5) -> NDArray[Any]:
    """Stacks `count` by `count` squares from all over an image that is too large to read."""
    height, width = image.size
    tops = np.linspace(0, max(height - side, 0), count).astype(int)
    lefts = np.linspace(0, max(width - side, 0), count).astype(int)
    return np.vstack([image.values(np.s_[top : top + side, left : left + side]) for top in tops for left in lefts])


def _dtype_of(image: ImageSource) -> str:
    return image.values(np.s_[:1, :1]).dtype.name


def _are_few(count: int, total: float) -> bool:
    """Tells whether `count` odd images among `total` may be odd by chance."""
    return count < total and count <= max(1, _MAX_ODD_SHARE * total)
