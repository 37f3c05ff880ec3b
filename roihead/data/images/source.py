"""The one interface to an image, whether it is in memory or on disk."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._numbers import round_up
from ...structures.bands import Bands
from .geo import GeoTransform, read_geo_transform
from .pixels import Pixels

Window = tuple[slice, slice]  # rows and columns, as in np.s_[top:bottom, left:right]
WHOLE_IMAGE: Window = (slice(None), slice(None))
_OVERVIEW_BLOCK = 1024  # about how many pixels are read at once, each way
_MAX_PADDING_PIXELS = 8192**2


class ImageError(ValueError):
    """Raised when a part of an open image cannot be read. Other images may still be run."""

    def __init__(self, path: Path | None, cause: str) -> None:
        super().__init__(path, cause)
        self.path = path
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.path or 'an image'}: {self.cause}"


class ImageSource(ABC):
    """An upright image whose windows are [H, W, C] arrays.

    Attributes:
        size: its height and width.
        path: its file, if it has one.
    """

    size: tuple[int, int]
    path: Path | None

    @abstractmethod
    def values(self, window: Window = WHOLE_IMAGE) -> NDArray[Any]:
        """Returns all the bands, before a model's bands and range are applied."""

    @abstractmethod
    def read(self, window: Window = WHOLE_IMAGE) -> Pixels:
        """Returns the pixels that the model takes. The array may be shared, so do not change it."""

    def geo_transform(self) -> GeoTransform | None:
        """Returns where the image lies on the map. Raises `PlaceError` if it has a place that cannot be read."""
        return read_geo_transform(self.path) if self.path else None

    def overview(self, step: int) -> Pixels:
        """Returns every `step`-th pixel each way, without holding the whole image."""
        height, width = self.size
        block = round_up(_OVERVIEW_BLOCK, step)
        strips = []
        for top in range(0, height, block):
            windows = [np.s_[top : top + block, left : left + block] for left in range(0, width, block)]
            # Copy each thinned window, since a view would keep the whole window in memory.
            strips.append(np.hstack([self.read(window)[::step, ::step].copy() for window in windows]))
        return np.vstack(strips)


class ArrayImage(ImageSource):
    """An image in memory.

    Args:
        values: [H, W, any number of bands].
        bands: how the values become a model's pixels, or None if the values are such pixels already.
        path: the file that the values came from, if any.
    """

    def __init__(self, values: NDArray[Any], bands: Bands | None = None, path: Path | None = None) -> None:
        self._values = values
        self._bands = bands
        self.size = values.shape[0], values.shape[1]
        self.path = path
        self.read(np.s_[:1, :1])  # reading one pixel reports a missing band now, rather than later

    def values(self, window: Window = WHOLE_IMAGE) -> NDArray[Any]:
        return self._values[window]

    def read(self, window: Window = WHOLE_IMAGE) -> Pixels:
        values = self._values[window]
        return self._bands.to_pixels(values) if self._bands else values


def read_square(image: ImageSource, top: int, left: int, side: int) -> Pixels:
    """Reads a square window, padded with black where the image ends, so that the window always has one size."""
    image_height, image_width = image.size
    if side**2 - min(image_height, side) * min(image_width, side) > _MAX_PADDING_PIXELS:
        raise ImageError(
            image.path,
            f"a tile of {side:,} is far larger than its {image_height}x{image_width} pixels, and passes the limit "
            f"of {_MAX_PADDING_PIXELS:,} pixels of padding. Give a smaller --tile, or --tile 0 for none",
        )
    pixels = image.read(np.s_[top : top + side, left : left + side])
    height, width, _ = pixels.shape
    if (height, width) == (side, side):
        return pixels
    return np.pad(pixels, [(0, side - height), (0, side - width), (0, 0)])
