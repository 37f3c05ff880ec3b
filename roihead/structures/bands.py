"""Which of an image's bands a model takes, and which values are black and white."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

WHITE = {"uint8": 255, "uint16": 65535}
_LUMA = np.array([19595, 38470, 7471], np.uint32)  # Pillow's, over 65536


@dataclass(frozen=True)
class Bands:
    channels: int = 3  # the model's
    chosen: Sequence[int] | None = None  # for each channel a band, from 1. By default grey or RGB
    value_range: Sequence[float] | None = None  # by default all that the pixels' type holds

    def __post_init__(self) -> None:
        if self.chosen is not None and (len(self.chosen) not in (1, self.channels) or min(self.chosen) < 1):
            raise ValueError(f"the model takes {self.channels} bands, which count from 1, but got {list(self.chosen)}")
        if self.value_range is not None:
            black, white = self.value_range
            if not 0 < white - black < math.inf:
                raise ValueError(f"a range needs a finite black below its white, but is {black:g} to {white:g}")

    @property
    def is_plain(self) -> bool:
        return self.chosen is None and self.value_range is None

    def select(self, samples: NDArray[Any]) -> NDArray[Any]:
        """From [H, W, any] to [H, W, channels]."""
        if self.chosen is not None:
            if max(self.chosen) > samples.shape[2]:
                raise ValueError(f"the model takes band {max(self.chosen)}, but the image has {samples.shape[2]}")
            return samples[:, :, np.resize(self.chosen, self.channels) - 1]
        if samples.shape[2] > max(4, self.channels):
            raise ValueError(f"it has {samples.shape[2]} bands. Choose {self.channels} with --bands")
        if samples.shape[2] < 3:
            return np.repeat(samples[:, :, :1], self.channels, 2)
        if self.channels > 1:
            return np.ascontiguousarray(samples[:, :, : self.channels])
        luma = samples[:, :, :3] @ _LUMA
        grey: NDArray[Any] = luma + 0x8000 >> 16 if luma.dtype.kind in "iu" else luma / 65536
        return grey.astype(samples.dtype)[:, :, None]

    def apply(self, samples: NDArray[Any]) -> NDArray[np.float32]:
        """Selects, and scales to 0..1. An 8-bit image keeps its own range where ours is for deeper ones or floats."""
        black, white = self.value_range or (0, WHITE.get(samples.dtype.name, 1 if samples.dtype.kind == "f" else 65535))
        if samples.dtype == np.uint8 and not 2 < white <= 255:
            black, white = 0, 255
        scaled: NDArray[np.float32] = np.subtract(self.select(samples), black, dtype=np.float32) / np.float32(
            white - black
        )
        return np.nan_to_num(scaled.clip(0, 1, scaled), copy=False)


AS_STORED = Bands(1, [1], (0, 1))  # makes `read_samples` give every band with the file's own values
