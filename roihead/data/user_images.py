"""The image that a user hands to `Detections.plot` or `Detections.crops`, in any form that `Predictor` takes."""

import math
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..structures.bands import Bands
from ..structures.detections import Detections
from .images import ArrayImage, ImageSource, open_image
from .images.encoded import Encoded, open_encoded
from .images.forms import channels_last, has_bgr_order, is_channels_first, to_array
from .images.pixels import MAX_FLOAT_OVERSHOOT
from .video import Frame, refuse_video


def open_to_draw(image: Any, detections: Detections, bgr: bool) -> ImageSource:
    """Returns the pixels that the model saw. `bgr` says whether an array has its channels in reverse."""
    bands = detections.conventions.pixel_format
    source = _open_file(image, bands)
    if source is None:
        values = channels_last(_to_array(image, keeps_alpha=not bands.takes_colours), bands.channels)
        if values.dtype.kind == "f" and not np.nanmax(values) > MAX_FLOAT_OVERSHOOT:  # these are scaled already
            pixels = bands.select(values) if bands.indices and values.shape[2] > bands.channels else values
        else:
            pixels = bands.to_pixels(values)
        source = ArrayImage(pixels[:, :, ::-1] if has_bgr_order(image, bgr) else pixels)
    _check_size(source.size, detections)
    return source


def crop_objects(image: Any, detections: Detections) -> list[NDArray[Any]]:
    """Returns a copy of each box's pixels. The crops of an array have its dtype and its order of axes."""
    array = None
    bands = detections.conventions.pixel_format
    source = _open_file(image, bands)
    if source is None:
        array = _to_array(image, keeps_alpha=True)
        source = ArrayImage(channels_last(array, bands.channels))
    _check_size(source.size, detections)
    crop = _crop_oriented if detections.is_oriented else _crop_upright
    crops = [crop(source, box) for box in np.asarray(detections.boxes, float)]
    if array is not None and array.ndim == 2:
        return [pixels[:, :, 0] for pixels in crops]
    if array is not None and is_channels_first(array, bands.channels):
        return [pixels.transpose(2, 0, 1) for pixels in crops]
    return crops


def _crop_upright(image: ImageSource, box: NDArray[Any]) -> NDArray[Any]:
    """Returns every pixel that the box touches within the image, and at least one."""
    height, width = image.size
    x1, y1, x2, y2 = box.tolist()
    return image.read((_covered(y1, y2, height), _covered(x1, x2, width))).copy()


def _covered(start: float, end: float, side: int) -> slice:
    first = min(max(math.floor(start), 0), side - 1)
    return slice(first, min(max(math.ceil(end), first + 1), side))


def _crop_oriented(image: ImageSource, box: NDArray[Any]) -> NDArray[Any]:
    """Returns the box turned upright, sampled bilinearly. Beyond the image, its edge is repeated."""
    centre_x, centre_y, width, height, angle = box.tolist()
    along, across = np.meshgrid(_centred_steps(width), _centred_steps(height))
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    # Subtracting 0.5 turns a position into an index, since a pixel's value lies at its centre.
    x = np.clip(centre_x + along * cos + across * sin - 0.5, 0, image.size[1] - 1)
    y = np.clip(centre_y - along * sin + across * cos - 0.5, 0, image.size[0] - 1)
    rows = _covered(y.min(), y.max() + 1, image.size[0])
    columns = _covered(x.min(), x.max() + 1, image.size[1])
    window = image.read((rows, columns))
    x -= columns.start
    y -= rows.start
    left, right = np.floor(x).astype(int), np.ceil(x).astype(int)
    top, bottom = np.floor(y).astype(int), np.ceil(y).astype(int)
    x_share = (x - left)[:, :, None]
    y_share = (y - top)[:, :, None]
    upper = window[top, left] * (1 - x_share) + window[top, right] * x_share
    lower = window[bottom, left] * (1 - x_share) + window[bottom, right] * x_share
    pixels: NDArray[Any] = upper * (1 - y_share) + lower * y_share
    return (pixels if window.dtype.kind == "f" else np.rint(pixels)).astype(window.dtype)


def _centred_steps(length: float) -> NDArray[Any]:
    """Returns the centres of the pixels along a side, measured from its middle."""
    count = max(round(length), 1)
    return np.arange(count) - (count - 1) / 2


def _open_file(image: Any, bands: Bands) -> ImageSource | None:
    """Opens a path, a file's bytes or a video's frame. Returns None for an image that is an array."""
    if isinstance(image, Frame):
        return image.image
    if isinstance(image, str | os.PathLike):
        refuse_video(image, "the image")
        return open_image(image, bands, windowed=True)
    if isinstance(image, Encoded):
        with open_encoded(image, bands, "the image") as source:
            return source
    return image if isinstance(image, ImageSource) else None


def _to_array(image: Any, keeps_alpha: bool) -> NDArray[Any]:
    array = to_array(image, keeps_alpha)
    if array.ndim not in (2, 3):
        raise ValueError(f"an image has 2 or 3 axes, but this one has the shape {list(array.shape)}")
    return array


def _check_size(size: tuple[int, int], detections: Detections) -> None:
    if detections.image_size is not None and tuple(detections.image_size) != size:
        height, width = detections.image_size
        raise ValueError(
            f"the image is {size[0]}x{size[1]}, but the detections are from one of {height}x{width}. Give that image, "
            "or scale the detections to this one"
        )
