"""Which of an image's bands a model takes, and which values are black and white."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

WHITE = {"uint8": 255, "uint16": 65535}  # the value of white for each integer dtype
MAX_PLAUSIBLE_BANDS = 16  # a longer axis is more likely a side of an image than its bands
_MAX_FLOAT_WHITE = 2  # a range that ends at or below this is meant for floats
_LUMA_WEIGHTS = np.array([19595, 38470, 7471], np.uint32)  # Pillow's for red, green and blue
_LUMA_SCALE = 65536  # their sum


@dataclass(frozen=True)
class Bands:
    """How the values that an image stores become a model's pixels.

    Attributes:
        channels: the number of channels that the model takes.
        indices: the band for each channel, counted from 1, or one band for all. By default grey or RGB.
        value_range: the values of black and white. By default the whole range of the image's dtype.
    """

    channels: int = 3
    indices: Sequence[int] | None = None
    value_range: Sequence[float] | None = None

    def __post_init__(self) -> None:
        if self.indices is not None and (len(self.indices) not in (1, self.channels) or min(self.indices) < 1):
            raise ValueError(f"the model takes {self.channels} bands, which count from 1, but got {list(self.indices)}")
        if self.value_range is not None:
            black, white = self.value_range
            if not 0 < white - black < math.inf:
                raise ValueError(f"a range needs a finite black below its white, but is {black:g} to {white:g}")

    @property
    def is_default(self) -> bool:
        return self.indices is None and self.value_range is None

    @property
    def takes_colours(self) -> bool:
        """Whether the model takes red, green and blue, or their grey, and not bands by their numbers."""
        return self.indices is None and self.channels in (1, 3)

    def to_pixels(self, values: NDArray[Any]) -> NDArray[Any]:
        """Returns [H, W, channels]: in the values' dtype if `is_default`, and otherwise as floats in 0..1."""
        return self.select(values) if self.is_default else self.normalise(values)

    def select(self, values: NDArray[Any]) -> NDArray[Any]:
        """Takes the model's channels from [H, W, any number of bands]."""
        count = values.shape[2]
        if self.indices is not None:
            if max(self.indices) > count:
                raise ValueError(f"the model takes band {max(self.indices)}, but the image has {count}")
            # `np.resize` repeats a single index for every channel.
            return values[:, :, np.resize(self.indices, self.channels) - 1]
        if count > max(4, self.channels):  # more than RGBA
            raise ValueError(f"it has {count} bands. Choose {self.channels} with --bands")
        if count < 3:  # grey, perhaps with alpha
            return np.repeat(values[:, :, :1], self.channels, 2)
        if count < self.channels:
            raise ValueError(f"the model takes {self.channels} bands, but the image has {count}")
        if self.channels > 1:
            return np.require(values[:, :, : self.channels], requirements="C")
        return _to_grey(values[:, :, :3])

    def normalise(self, values: NDArray[Any]) -> NDArray[np.float32]:
        """Selects the channels, and scales them to 0..1."""
        black, white = self._range_for(values.dtype)
        scaled: NDArray[np.float32] = np.subtract(self.select(values), black, dtype=np.float32)
        scaled /= np.float32(white - black)
        return np.nan_to_num(scaled.clip(0, 1, out=scaled), copy=False)

    def _range_for(self, dtype: np.dtype[Any]) -> tuple[float, float]:
        """Returns the values of black and white for an image of this dtype.

        A model that was trained on floats or on more than 8 bits may still be given an ordinary 8-bit image. The
        model's range would make that image all white or nearly black, so the image keeps the range 0..255.
        """
        if self.value_range is None:
            return 0, WHITE.get(dtype.name, 1 if dtype.kind == "f" else 65535)
        black, white = self.value_range
        is_for_floats_or_more_bits = white <= _MAX_FLOAT_WHITE or white > 255
        if dtype == np.uint8 and is_for_floats_or_more_bits:
            return 0, 255
        return black, white


def _to_grey(rgb: NDArray[Any]) -> NDArray[Any]:
    """Returns [H, W, 1], the weighted mean of red, green and blue. Integers are rounded to the nearest."""
    luma = rgb @ _LUMA_WEIGHTS
    is_integer = luma.dtype.kind in "iu"
    grey: NDArray[Any] = (luma + _LUMA_SCALE // 2) // _LUMA_SCALE if is_integer else luma / _LUMA_SCALE
    return grey.astype(rgb.dtype)[:, :, None]


# With a band and a range given, a reader neither drops bands nor rescales. So this asks for a file's values unchanged.
AS_STORED = Bands(channels=1, indices=[1], value_range=(0, 1))
