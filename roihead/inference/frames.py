"""Turns the arrays that users pass into frames: [H, W, C] views with the model's channels.

The dtype decides the layout: floats are CHW as in torchvision, and integers HWC as in OpenCV.
"""

import dataclasses
import io
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..data.images import ArrayImage, ImageSource
from ..data.images.forms import channels_last, is_image_file, to_array
from ..data.images.pixels import MAX_FLOAT_OVERSHOOT, UnknownRangeError
from ..structures.arrays import Array, DeviceArray, dense_strides, dtype_name
from ..structures.bands import MAX_PLAUSIBLE_BANDS, WHITE, Bands

_FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64")
_MIN_FLOAT_UNDERSHOOT = -0.5  # resampling can push a float image a little below 0. One that is lower is normalised
_FLOAT_SAMPLE_STEP = 8


class ArrayRules(NamedTuple):
    """How a call reads the values of arrays.

    Attributes:
        bands: the model's channel count, and the bands and the range of values that it takes from an image.
        is_range_for_floats: whether that range is known to suit floats: the user gave it, or the model learned on such.
        check_range: raises if the raw values of an image, which has this name in messages, do not fit the range.
    """

    bands: Bands
    is_range_for_floats: bool
    check_range: Callable[[ImageSource, str], None]


def is_single_image(value: Any) -> bool:
    """Returns True for one image, and False for a list of images or an array [B, ...] of images."""
    if is_image_file(value) or isinstance(value, Image.Image | io.IOBase):
        return True
    if hasattr(value, "shape"):
        return len(value.shape) in (2, 3)
    return hasattr(value, "__dlpack__")


def frame_of_array(image: Any, rules: ArrayRules, index: int) -> Array:
    """Returns the frame of a CHW float image, an HWC image of 8 or 16 bits, or a grey image.

    `index` is the image's number, for messages.
    """
    bands = rules.bands
    array: Array = image if isinstance(image, DeviceArray) else _to_numpy(image, bands)
    values = _raw_values(array, rules, index)
    return _frame_of_pixels(array, bands, index) if values is None else bands.normalise(values)


def image_of_array(image: Any, rules: ArrayRules, index: int) -> ImageSource:
    """Wraps a large array, so that only the windows that are read get their bands and range."""
    array = _to_numpy(image, rules.bands)
    values = _raw_values(array, rules, index)
    if values is None:
        return ArrayImage(np.asarray(_frame_of_pixels(array, rules.bands, index)))
    return ArrayImage(values, rules.bands)


def _raw_values(array: Array, rules: ArrayRules, index: int) -> NDArray[Any] | None:
    """Checks an array. Returns its values [H, W, bands] if the model's bands or range must be applied, or else None."""
    bands = rules.bands
    _check_axes(array, bands, index)
    if isinstance(array, DeviceArray):  # its values cannot be seen without waiting for the GPU
        if not bands.is_default and not _is_float(array):
            raise ValueError(f"image {index} is on the GPU, where a model with bands or a range takes floats in 0..1")
        return None
    if _is_float(array) and not _are_raw_floats(array, rules, index):
        return None
    values = channels_last(array, bands.channels)
    if array.dtype != np.uint8:  # 8 bits fit every model
        rules.check_range(ArrayImage(values), f"image {index}")
    return None if bands.is_default else values


def _are_raw_floats(array: NDArray[Any], rules: ArrayRules, index: int) -> bool:
    """Returns False for floats in 0..1, and True for others to which the range applies. Raises for any others."""
    sample = array[..., ::_FLOAT_SAMPLE_STEP, ::_FLOAT_SAMPLE_STEP]
    minimum, maximum = float(np.fmin.reduce(sample, None)), float(np.fmax.reduce(sample, None))  # these skip NaN
    if not (minimum < _MIN_FLOAT_UNDERSHOOT or maximum > MAX_FLOAT_OVERSHOOT):
        return False
    value_range = rules.bands.value_range
    # Floats of up to 255 may come from an 8-bit image, whatever the model's range is.
    if value_range and (rules.is_range_for_floats or min(maximum, value_range[1]) > WHITE["uint8"]):
        return True
    raise UnknownRangeError(
        f"image {index} has floats of {minimum:g} to {maximum:g}, and not of 0 to 1. Scale it to 0..1, or give the "
        "Predictor its black and white, such as value_range=(0, 255)"
    )


def _frame_of_pixels(array: Array, bands: Bands, index: int) -> Array:
    """Returns the frame of an array whose values need no scaling."""
    is_float = _is_float(array)
    if not is_float and dtype_name(array.dtype) not in WHITE:
        raise _not_an_image(array, bands.channels, index)
    frame = array.transpose(1, 2, 0) if is_float and len(array.shape) == 3 else array
    if bands.indices and isinstance(frame, np.ndarray) and frame.ndim == 3 and frame.shape[2] > bands.channels:
        frame = bands.select(frame)
    if len(frame.shape) == 3:
        has_valid_channels = frame.shape[2] in (1, bands.channels)
    else:  # [W, channels] would be one row of a colour image, and not a grey one
        has_valid_channels = frame.shape[1] != bands.channels
    if not has_valid_channels:
        raise _not_an_image(array, bands.channels, index)
    return frame if frame.shape[2:] == (bands.channels,) else _repeat_grey(frame, bands.channels)


def to_rgb_bytes(frame: Array, is_bgr: bool, index: int) -> Array:
    """Returns a frame as contiguous uint8 RGB, which is the input of a file exported with `--input frames`."""
    if isinstance(frame, DeviceArray):
        if is_bgr or frame.dtype != "uint8" or frame.strides != dense_strides(frame.shape):
            raise ValueError(
                f"image {index} is on the GPU, where a file of --input frames takes only contiguous uint8 RGB. "
                "A file without that option takes any layout and dtype"
            )
        return frame
    if frame.dtype != np.uint8:
        floats = frame / WHITE.get(frame.dtype.name, 1)
        frame = np.rint(floats.clip(0, 1) * 255).astype(np.uint8)
    if is_bgr:  # a plane at a time, which NumPy does several times as fast as a reversed copy
        return np.stack([frame[:, :, channel] for channel in reversed(range(frame.shape[2]))], 2)
    return np.ascontiguousarray(frame)


def _is_float(array: Array) -> bool:
    return dtype_name(array.dtype) in _FLOAT_DTYPES


def _check_axes(array: Array, bands: Bands, index: int) -> None:
    """Refuses a shape that is not an image's, or whose axes seem to be in the wrong order.

    Without this check, a uint8 array [4, 512, 512] would pass as an image of 4x512 pixels with 512 bands, of which the
    model's bands would be chosen. `opposite_side` is the axis at the other end of the shape from the bands.
    """
    if len(array.shape) not in (2, 3) or 0 in array.shape:
        raise _not_an_image(array, bands.channels, index)
    if len(array.shape) == 2:
        return
    if _is_float(array):
        band_count, _, opposite_side = array.shape
    else:
        opposite_side, _, band_count = array.shape
    if opposite_side <= MAX_PLAUSIBLE_BANDS < band_count and band_count != bands.channels:
        raise _not_an_image(array, "C" if bands.indices else bands.channels, index)


def _not_an_image(array: Array, channels: int | str, index: int) -> ValueError:
    return ValueError(
        f"image {index} is {array.dtype} {list(array.shape)}. "
        f"It must be float [{channels}, H, W] in 0..1, or uint16 or uint8 [H, W, {channels}], or grey"
    )


def _repeat_grey(grey: Array, channels: int) -> Array:
    """Returns a view [H, W, channels] of a grey image. A stride of 0 repeats each value without a copy."""
    shape = (*grey.shape[:2], channels)
    strides = (*grey.strides[:2], 0)
    if isinstance(grey, DeviceArray):
        return dataclasses.replace(grey, shape=shape, strides=strides)
    return np.lib.stride_tricks.as_strided(grey, shape, strides, writeable=False)


def _to_numpy(image: Any, bands: Bands) -> NDArray[Any]:
    """Returns an array that the kernels can read: aligned, and in this machine's byte order."""
    array = to_array(image, keeps_alpha=not bands.takes_colours)
    dtype = np.float32 if array.dtype == np.longdouble else array.dtype.newbyteorder("=")
    return np.require(array, dtype, ["ALIGNED"])
