"""Measures the bands of a data set's images: their range of values, and which of them show the objects."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ..data.pixels import has_alpha, has_pages, is_tiff, read_samples
from ..data.rasters import Raster, open_image
from ..detector import Detector
from ..head.box.oriented import enclosing_boxes
from ..structures.annotations import Example, Size
from ..structures.bands import AS_STORED, Bands
from .batches import Batches

_IMAGES, _OBJECTS, _SIDE = 48, 16, 512
_RIDGE = 0.1  # so that bands that are nearly alike share their weight, and their small differences do not decide it


def measure_bands(
    examples: Sequence[Example], chosen: Sequence[int] | None, value_range: Sequence[float] | None
) -> dict[str, Any]:
    """The fields of a `ModelSpec`, from a sample of the images. There are none for plain 8-bit images."""
    read = {x.path: own for x in examples[:: -(-len(examples) // _IMAGES)] if (own := _sample(x)) is not None}
    samples = {path: own[0] for path, own in read.items()}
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
    if value_range is None and (deep := [own for own in read.values() if own[0].dtype != np.uint8]):
        select = Bands(channels, chosen).select
        value_range = _range_of([select(own[0]) for own in deep], [select(x) for own in deep for x in own[1:]])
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


def _sample(example: Example) -> list[NDArray[Any]] | None:
    """Up to about 256 by 256 of its pixels, and then the middles of some of its objects.

    The pixels of a large image are from around its objects.
    """
    path, some = Path(example.path), example.objects[:: -(-len(example.objects) // _OBJECTS) or 1]
    windows = [_middle(x.box, example.size) for x in some if x.has_size and not x.is_crowd]
    try:
        if isinstance(image := open_image(path, AS_STORED) if is_tiff(path) else None, Raster):
            boxes = [item.box for item in example.objects[:: -(-len(example.objects) // 4) or 1]] or [(0, 0)]
            corners = np.clip([[box[1], box[0]] for box in boxes], 0, np.maximum(np.subtract(example.size, _SIDE), 0))
            whole = np.vstack([image.samples(np.s_[y : y + _SIDE, x : x + _SIDE]) for y, x in corners.astype(int)])
            middles = list(map(image.samples, windows))
        else:
            whole = read_samples(path, AS_STORED)
            whole = whole if is_tiff(path) else whole[:, :, : 3 if whole.shape[2] > 2 else 1]
            middles = [whole[window].copy() for window in windows]
    except Exception:  # it is named when a batch needs it
        return None
    step = -(-max(whole.shape[:2]) // 256)
    return [whole[::step, ::step].copy(), *middles]


def _middle(box: Sequence[float], size: Size) -> tuple[slice, slice]:
    low, high = np.array([box[1], box[0]]), np.array([box[3], box[2]])
    centre, reach = (low + high) / 2, np.minimum((high - low) / 4, 16)
    (top, left), (bottom, right) = np.clip([centre - reach, centre + reach + 1], 0, size).astype(int)
    return np.s_[top:bottom, left:right]


def _bands_of(samples: Sequence[NDArray[Any]]) -> Iterator[NDArray[Any]]:
    return (band[np.isfinite(band)] for own in samples for band in own.reshape(-1, own.shape[2]).T)


def _range_of(samples: Sequence[NDArray[Any]], objects: Sequence[NDArray[Any]]) -> tuple[float, float]:
    """It holds nearly all of each band of each image, and most of each object, however rare those are.

    A lone extreme of an image, such as the mark for no data, does not count.
    """
    usual = [np.quantile(band, [0.25, 0.75], method="nearest").tolist() for band in _bands_of(objects) if len(band)]
    lows, highs = [float(low) for low, _ in usual], [float(high) for _, high in usual]
    for band in _bands_of(samples):
        if len(levels := np.unique(band)) > 1:
            band = band[(band > levels[0]) & (band < levels[-1])] if len(levels) > 8 else band
            low, high = np.quantile(band, [1e-4, 1 - 1e-4])
            lows, highs = [*lows, float(low)], [*highs, float(high)]
    if not lows or min(lows) >= max(highs):
        raise ValueError("the images seem to be blank. Give the values of black and white with --range")
    return min(lows), max(highs)


@torch.no_grad()
def weigh_bands(model: Detector, batches: Batches) -> None:
    """A first layer that takes the mean of the bands gets, in its place, the mix that shows the objects best.

    Training would find that mix too, but slowly where most bands are noise.
    """
    layer = next((x for x in model.backbone.modules() if isinstance(x, nn.Conv2d)), None)
    if layer is None or layer.in_channels == 1 or (layer.weight != layer.weight[:, :1]).any():
        return
    # Every process draws the same images. The loader's workers must not inherit an open file.
    first = dataclasses.replace(batches, rank=0, ranks=1, _opened={})
    drawn = (first[step] for step in range(-(-_IMAGES // batches.size)))
    examples = (
        (image, own["boxes"]) for images, targets, _ in drawn for image, own in zip(images, targets, strict=True)
    )
    if (mix := telling_mix(examples, torch.tensor(model.transform.image_std))).isfinite().all():
        layer.weight *= (len(mix) * mix).to(layer.weight)[:, None, None]


def telling_mix(examples: Iterable[tuple[Tensor, Tensor]], spreads: Tensor) -> Tensor:
    """The weights of the normalised bands whose sum best tells the pixels within an image's boxes from its others.

    They are found by least squares. The sum has a spread of 1, and is brighter where the bands mostly are.
    """
    products, contrasts = [], []
    for image, boxes in examples:
        inside = torch.zeros(image.shape[1:], dtype=torch.float64)
        for x1, y1, x2, y2 in (
            (enclosing_boxes(boxes) if boxes.size(1) == 5 else boxes).clamp(min=0).round().int().tolist()
        ):
            inside[y1:y2, x1:x2] = 1
        values = image.flatten(1).double() / spreads[:, None]
        values -= values.mean(1, keepdim=True)
        products.append(values @ values.T / values.size(1))
        contrasts.append(values @ inside.flatten() / values.size(1))
    covariance, contrast = torch.stack(products).mean(0), torch.stack(contrasts).mean(0)
    mix: Tensor = torch.linalg.solve(covariance + _RIDGE * torch.eye(len(spreads)), contrast)
    return mix * mix.sum().sign() / (mix @ covariance @ mix).sqrt()
