"""From a user's images to the exported graph's inputs, without torch."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..format.limits import check_input_size
from ..format.metadata import Metadata

Floats = NDArray[np.float32]


def as_planes(image: Any, channels: int, index: int) -> NDArray[Any]:
    """A [C, H, W] view of a CHW float or HWC uint8 image."""
    array = np.asarray(image)
    if array.ndim == 3 and array.size > 0:
        if array.dtype == np.uint8 and array.shape[2] == channels:
            return array.transpose(2, 0, 1)
        if array.dtype.kind == "f" and array.shape[0] == channels:
            if array[:, ::16, ::16].max() > 2:
                warnings.warn("a float image has values above 2, but must be in 0..1. Divide it by 255", stacklevel=2)
            return array
    raise ValueError(
        f"image {index} is {array.dtype} {list(array.shape)}. "
        f"It must be float [{channels}, H, W] in 0..1, or uint8 [H, W, {channels}]"
    )


def resize(planes: NDArray[Any], size: tuple[int, int]) -> Floats:
    """Bilinear with half-pixel centres and no antialiasing, as `torch.nn.functional.interpolate`. Gives 0..1."""
    result = planes
    for axis, length in enumerate(size, start=1):
        source = result.shape[axis]
        position = np.maximum(np.float32(source / length) * (np.arange(length, dtype=np.float32) + 0.5) - 0.5, 0)
        low = np.minimum(position.astype(np.intp), source - 1)
        weight = (position - low).astype(np.float32).reshape(-1, *[1] * (2 - axis))
        first = result.take(low, axis).astype(np.float32, copy=False)
        result = first + (result.take(np.minimum(low + 1, source - 1), axis) - first) * weight
    return (result / 255 if planes.dtype == np.uint8 else result).astype(np.float32, copy=False)


def resize_bytes(planes: NDArray[Any], size: tuple[int, int], filter: str) -> Floats:
    """The twin of roihead.detector.filters, whose note explains it. Gives 0..1."""
    if planes.shape[1:] != size:
        pixels = _as_bytes(planes)
        planes = _resize_as_pillow(pixels, size) if filter == "pillow" else _resize_as_opencv(pixels, size)
    return planes.astype(np.float32) / np.float32(255 if planes.dtype == np.uint8 else 1)


def _as_bytes(planes: NDArray[Any]) -> NDArray[np.uint8]:
    return planes if planes.dtype == np.uint8 else np.rint(planes.clip(0, 1) * 255).astype(np.uint8)


def _resize_as_pillow(planes: NDArray[np.uint8], size: tuple[int, int]) -> NDArray[np.uint8]:
    from PIL import Image

    # An axis at a time, since from version 13 Pillow takes some shapes height first.
    wide = (Image.fromarray(plane).resize((size[1], len(plane)), Image.Resampling.BILINEAR) for plane in planes)
    return np.array([image.resize((size[1], size[0]), Image.Resampling.BILINEAR) for image in wide])


def _resize_as_opencv(planes: NDArray[np.uint8], size: tuple[int, int]) -> NDArray[np.uint8]:
    def terms(values: NDArray[Any], axis: int) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        source, length = values.shape[axis], size[axis - 1]
        position = ((np.arange(length) + 0.5) * (1 / (length / source)) - 0.5).astype(np.float32)
        position = position.clip(0, source - 1) if axis == 2 else position
        low = np.floor(position).astype(np.intp)
        share = (position - np.floor(position)).reshape(-1, *[1] * (2 - axis))
        return [
            (values.take(low + step, axis, mode="clip"), np.rint(weight * 2048).astype(np.int32))
            for step, weight in enumerate((1 - share, share))
        ]

    (left, left_weight), (right, right_weight) = terms(planes, 2)
    (top, top_weight), (bottom, bottom_weight) = terms((left * left_weight + right * right_weight) >> 4, 1)
    return np.asarray(((top * top_weight >> 16) + (bottom * bottom_weight >> 16) + 2) >> 2, np.uint8)


def _zeros(shape: tuple[int, ...], dtype: type) -> NDArray[Any]:
    check_input_size(shape, "Pass fewer images at once, or export the model for smaller ones")
    return np.zeros(shape, dtype)


def make_batch(images: Sequence[NDArray[Any]], metadata: Metadata, least: Sequence[int]) -> dict[str, NDArray[Any]]:
    """The inputs `images` and `image_sizes`, padded to at least the batch size, height and width in `least`."""
    rule = metadata.resize
    assert rule is not None
    sizes = [rule.size_for(*planes.shape[1:]) for planes in images]
    height, width = metadata.padded([max(sides) for sides in zip(*sizes, least[1:], strict=True)])
    batch = _zeros((max(len(images), least[0]), metadata.channels, height, width), np.float32)
    image_sizes = np.zeros((len(batch), 2), np.int32)
    for index, (planes, size) in enumerate(zip(images, sizes, strict=True)):
        resized = resize(planes, size) if rule.filter == "bilinear" else resize_bytes(planes, size, rule.filter)
        batch[index, :, : size[0], : size[1]] = resized
        image_sizes[index] = size
    return {"images": batch, "image_sizes": image_sizes}


def stack_frames(images: Sequence[NDArray[Any]], least: int) -> dict[str, NDArray[Any]]:
    """The input `frames` for images of one size, with black ones added to make `least`."""
    channels, height, width = images[0].shape
    frames = _zeros((max(len(images), least), height, width, channels), np.uint8)
    for index, planes in enumerate(images):
        frames[index] = _as_bytes(planes).transpose(1, 2, 0)
    return {"frames": frames}
