"""Measures the bands and the range of values of a data set's images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..data.bands import AS_STORED, Bands
from ..data.objects import Example
from ..data.pixels import has_alpha, has_pages, is_tiff, read_samples
from ..data.rasters import Raster, open_image

_IMAGES, _SIDE = 48, 512


def measure_bands(
    examples: Sequence[Example], chosen: Sequence[int] | None, value_range: Sequence[float] | None
) -> dict[str, Any]:
    """The fields of a `Plan`, from a sample of the images. There are none for plain 8-bit images."""
    samples = {x.path: own for x in examples[:: -(-len(examples) // _IMAGES)] if (own := _sample(x)) is not None}
    if not samples:
        raise ValueError("none of the training images can be read")
    if chosen is None:
        count = max(own.shape[2] for own in samples.values())
        fullest = {Path(path): own for path, own in samples.items() if own.shape[2] == count}
        # GDAL calls any fourth band of bytes alpha, so only one of just two values is taken for that.
        count -= all(is_tiff(x) and has_alpha(x) and len(np.unique(own[:, :, -1])) <= 2 for x, own in fullest.items())
        is_plain = count in (1, 3) and not any(is_tiff(path) and has_pages(path) for path in fullest)
        chosen = None if is_plain else list(range(1, count + 1))
    channels = len(chosen) if chosen and len(chosen) > 1 else 3
    if lacking := [path for path, own in samples.items() if chosen and own.shape[2] < max(chosen)]:
        raise ValueError(f"{lacking[0]} has no band {max(chosen or ())}. Choose the bands that all have with --bands")
    if value_range is None and (deep := [own for own in samples.values() if own.dtype != np.uint8]):
        value_range = _range_of([Bands(channels, chosen).select(own) for own in deep])
    if (bands := Bands(channels, chosen, value_range)).is_plain:
        return {}
    values = np.concatenate([bands.apply(own).reshape(-1, channels) for own in samples.values()])
    mean, std = values.mean(0, np.float64), values.std(0, np.float64)
    limits = value_range and list(map(float, value_range))
    return {
        "bands": chosen and list(chosen),
        "value_range": limits,
        "mean": mean.tolist(),
        "std": np.where(std > 1e-7, std, 1).tolist(),
    }


def _sample(example: Example) -> NDArray[Any] | None:
    """Up to about 256 by 256 of its pixels. Those of a large image are from around its objects."""
    path = Path(example.path)
    try:
        if isinstance(image := open_image(path, AS_STORED) if is_tiff(path) else None, Raster):
            boxes = [item.box for item in example.objects[:: -(-len(example.objects) // 4) or 1]] or [(0, 0)]
            corners = np.clip([[box[1], box[0]] for box in boxes], 0, np.maximum(np.subtract(example.size, _SIDE), 0))
            whole = np.vstack([image.samples(np.s_[y : y + _SIDE, x : x + _SIDE]) for y, x in corners.astype(int)])
        else:
            whole = read_samples(path, AS_STORED)
            whole = whole if is_tiff(path) else whole[:, :, : 3 if whole.shape[2] > 2 else 1]
    except Exception:  # it is named when a batch needs it
        return None
    step = -(-max(whole.shape[:2]) // 256)
    return whole[::step, ::step].copy()


def _range_of(samples: Sequence[NDArray[Any]]) -> tuple[float, float]:
    """It holds nearly all of each band of each image. A lone extreme, such as the mark for no data, does not count."""
    lows, highs = list[float](), list[float]()
    for band in (band[np.isfinite(band)] for own in samples for band in own.reshape(-1, own.shape[2]).T):
        if len(levels := np.unique(band)) > 1:
            band = band[(band > levels[0]) & (band < levels[-1])] if len(levels) > 8 else band
            low, high = np.quantile(band, [1e-4, 1 - 1e-4])
            lows, highs = [*lows, float(low)], [*highs, float(high)]
    if not lows or min(lows) >= max(highs):
        raise ValueError("the images seem to be blank. Give the values of black and white with --range")
    return min(lows), max(highs)
