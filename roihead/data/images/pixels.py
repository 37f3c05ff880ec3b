"""Converts pixels between dtypes, and decides which value is white where no range is given."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...structures.bands import WHITE, Bands

Pixels = NDArray[Any]  # [H, W, C] of uint8 or uint16, or of float32 in 0..1

_DARK_LIMIT = 1 << 14  # 16-bit data that stays below this has probably 14 bits or fewer
_MAX_HOT_PIXEL_SHARE = 0.001  # a sensor's stuck pixels may be bright even in a dark image
_QUICK_LOOK_STEP = 16
_MAX_QUICK_LOOK_BRIGHT_SHARE = 0.01  # looser than the share of hot pixels, since a sample is noisy
_MAX_FLOAT_OVERSHOOT = 2  # floats that are meant for 0..1 may reach this after filtering
_CLIPPING_TOLERANCE = 0.01  # how far values may pass black or white without a warning, as a share of white
_NEARLY_BLACK_SHARE = 1 / 64  # a share of the value of white
# A lookup table. 65535 / 255 is 257, and adding 128 first rounds to the nearest value.
_UINT16_TO_UINT8 = ((np.arange(65536) + 128) // 257).astype(np.uint8)
# For each EXIF orientation: whether to swap the axes, and then the step along the rows and along the columns.
_ORIENTATIONS = {
    1: (False, 1, 1),
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


def to_floats(pixels: Pixels) -> NDArray[np.float32]:
    """Returns float32 pixels in 0..1."""
    floats: NDArray[np.float32] = np.divide(pixels, WHITE.get(pixels.dtype.name, 1), dtype=np.float32)
    return floats


def to_uint8(pixels: Pixels) -> NDArray[np.uint8]:
    """Returns uint8 pixels in 0..255."""
    if pixels.dtype.kind == "f":
        return np.asarray(np.rint(pixels * 255), np.uint8)
    return pixels if pixels.dtype == np.uint8 else _UINT16_TO_UINT8[pixels]


def swaps_axes(orientation: Any) -> bool:
    """Tells whether an EXIF orientation swaps the height and the width."""
    return orientation in (5, 6, 7, 8)


def apply_orientation(values: NDArray[Any], orientation: Any) -> NDArray[Any]:
    """Turns an image upright by its EXIF orientation."""
    swap, row_step, column_step = _ORIENTATIONS.get(orientation, _ORIENTATIONS[1])
    if swap:
        values = values.swapaxes(0, 1)
    return values[::row_step, ::column_step]


def dark_range(pixels: Pixels) -> tuple[int, int] | None:
    """Returns the minimum and maximum of 16-bit values that seem to have 14 bits or fewer, and otherwise None."""
    if pixels.dtype != np.uint16:
        return None
    # Most images are plainly bright, which a small sample shows without a pass over every pixel.
    sample = pixels[::_QUICK_LOOK_STEP, ::_QUICK_LOOK_STEP]
    if np.mean(sample >= _DARK_LIMIT) > _MAX_QUICK_LOOK_BRIGHT_SHARE:
        return None
    is_dark = pixels < _DARK_LIMIT
    hot_pixels = is_dark.size - np.count_nonzero(is_dark)
    maximum = int(pixels.max(where=is_dark, initial=0))
    if maximum == 0 or hot_pixels > _MAX_HOT_PIXEL_SHARE * is_dark.size:
        return None
    return int(pixels.min()), maximum


def warn_if_dark(pixels: Pixels, path: Path) -> None:
    """Warns if a 16-bit image seems to hold data of fewer bits, and suggests the range to give."""
    limits = dark_range(pixels)
    if limits:
        minimum, maximum = limits
        bits = maximum.bit_length()
        warnings.warn(
            f"{path} has 16 bits, where white is 65535, but only values of {minimum} to {maximum}, so it is dark. "
            f"If it is {bits}-bit data, give --range 0,{2**bits - 1}",
            stacklevel=2,
        )


def to_standard_range(values: NDArray[Any], path: Path, bands: Bands, bits: int = 16) -> NDArray[Any]:
    """Returns uint8 or uint16 values in which white is the dtype's maximum.

    White is expected at 1 for floats, and for integers at the largest value that `bits` bits can hold, up to 65535. If
    the values exceed the expected white, 255 or 65535 is taken for white, with a warning.

    Args:
        values: [H, W, bands], as the file stores them.
        path: the file, for warnings.
        bands: only the bands that the model uses decide where white is. If `bands` has a range, the values are returned
            unchanged, because that range is applied later.
        bits: the number of bits that the file states for each value.
    """
    if bands.value_range:
        return values
    used = _used_bands(values, bands)
    if values.dtype.name in WHITE and bits in (8, 16):
        warn_if_dark(used, path)
        return values.astype(values.dtype.name, copy=False)  # this converts to this machine's byte order

    finite = used[np.isfinite(used)]
    minimum = float(finite.min(initial=0))
    maximum = float(finite.max(initial=0))
    expected_white = 1 if values.dtype.kind == "f" else 2 ** min(bits, 16) - 1
    candidates = [white for white in (expected_white, 255, 65535) if maximum <= max(white, _MAX_FLOAT_OVERSHOOT)]
    if not candidates:
        raise ValueError(f"its values reach {maximum:g}, so white is unknown. Give its --range")
    white = candidates[0]
    is_clipped = minimum < -_CLIPPING_TOLERANCE * white or maximum > (1 + _CLIPPING_TOLERANCE) * white
    is_nearly_black = 0 < maximum < white * _NEARLY_BLACK_SHARE
    if white != expected_white or is_clipped or is_nearly_black:
        warnings.warn(
            f"{path} has values of {minimum:g} to {maximum:g}. Taking 0 for black and {white} for white", stacklevel=2
        )
    pixels: Pixels = np.rint(np.nan_to_num(values / np.float32(white)).clip(0, 1) * 65535).astype(np.uint16)
    if white == expected_white == 65535:
        warn_if_dark(_used_bands(pixels, bands), path)
    return pixels


def _used_bands(values: NDArray[Any], bands: Bands) -> NDArray[Any]:
    """Returns the bands that the model gets: the chosen ones, or else grey or RGB without any alpha."""
    if bands.indices:
        return bands.select(values)
    return values[:, :, :1] if values.shape[2] < 3 else values[:, :, :3]
