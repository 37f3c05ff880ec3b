"""Converts pixels between dtypes, and decides which value is white where no range is given."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...structures.bands import WHITE, Bands

Pixels = NDArray[Any]  # [H, W, C] of uint8 or uint16, or of float32 in 0..1

_DARK_LIMIT = 1 << 14  # 16-bit data that stays below this has probably 14 bits or fewer
_MAX_HOT_PIXEL_SHARE = 0.001  # a sensor's stuck pixels may be bright even in a dark image
_QUICK_LOOK_STEP = 16
_MAX_QUICK_LOOK_BRIGHT_SHARE = 0.01  # looser than the share of hot pixels, since a sample is noisy
MAX_FLOAT_OVERSHOOT = 2  # floats that are meant for 0..1 may reach this after filtering
_CLIPPING_TOLERANCE = 0.01  # a value counts as clipped if it passes black or white by this share of white
_MAX_CLIPPED_SHARE = 0.05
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


class UnknownRangeError(ValueError):
    """Raised for an image whose black and white cannot be told."""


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


def to_stored_pixels(stored_size: tuple[int, int], orientation: Any) -> NDArray[Any]:
    """Returns the 3x3 matrix that takes x, y and 1 in an upright image to the same point in its stored pixels."""
    swap, row_step, column_step = _ORIENTATIONS.get(orientation, _ORIENTATIONS[1])
    height, width = stored_size[::-1] if swap else stored_size
    x = [column_step, 0, width if column_step < 0 else 0]
    y = [0, row_step, height if row_step < 0 else 0]
    return np.array([y, x, [0, 0, 1]] if swap else [x, y, [0, 0, 1]])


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


def range_advice(black: object, white: object) -> str:
    """Returns the flag and the argument that give this range, for a message."""
    return f"--range {black},{white} (in Python, value_range=)"


def to_standard_range(values: NDArray[Any], bands: Bands, bits: int | None = None) -> NDArray[Any]:
    """Returns uint8 or uint16 values in which white is the dtype's maximum.

    White is 1 for floats. For integers it is the largest value of `bits` bits, up to 65535. Raises if the values do not
    lie between 0 and that white.

    Args:
        values: [H, W, bands], as the file stores them.
        bands: only the bands that the model uses are checked. If `bands` has a range, the values are returned
            unchanged, because that range is applied later.
        bits: the depth that the file states, if that is less than its dtype's.
    """
    if bands.value_range:
        return values
    used = used_bands(values, bands)
    # Some files that state a depth have their values scaled up to fill the dtype already.
    if values.dtype.name in WHITE and (bits is None or used.max() >= 2**bits):
        return values.astype(values.dtype.name, copy=False)  # this converts to this machine's byte order

    white = 1 if values.dtype.kind == "f" else 2 ** (bits or min(8 * values.itemsize, 16)) - 1
    finite = used[np.isfinite(used)]
    if finite.size and not _lies_within(finite, white):
        raise UnknownRangeError(
            f"its values reach from {finite.min():g} to {finite.max():g}, and not from 0 to {white}. "
            f"Give its {range_advice('BLACK', 'WHITE')}"
        )
    pixels: Pixels = np.rint(np.nan_to_num(values / np.float32(white)).clip(0, 1) * 65535).astype(np.uint16)
    return pixels


def _lies_within(values: NDArray[Any], white: int) -> bool:
    """Tells whether clipping to 0..white loses only a filter's overshoot, and a lowest value that marks "no data"."""
    if values.max() > (MAX_FLOAT_OVERSHOOT if white == 1 else white):
        return False
    margin = _CLIPPING_TOLERANCE * white
    is_clipped = (values > white + margin) | ((values < -margin) & (values > values.min()))
    return bool(is_clipped.mean() <= _MAX_CLIPPED_SHARE)


def take_bands(values: NDArray[Any], numbers: list[int] | None) -> NDArray[Any]:
    """Returns the bands with these numbers, counted from 1, or else all."""
    return values if numbers is None else values[:, :, np.subtract(numbers, 1)]


def used_bands(values: NDArray[Any], bands: Bands) -> NDArray[Any]:
    """Returns the bands that the model gets: the chosen ones, or else grey or RGB without any alpha."""
    if bands.indices:
        return bands.select(values)
    return values[:, :, :1] if values.shape[2] < 3 else values[:, :, :3]
