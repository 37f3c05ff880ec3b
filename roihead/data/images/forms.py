"""The forms in which a program hands over an image: a path, a file's bytes, a source, a PIL image or an array."""

import io
import os
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..._files import PathLike
from ...structures.bands import MAX_PLAUSIBLE_BANDS
from .encoded import Encoded
from .source import ImageSource

ImageFile = PathLike | Encoded | ImageSource


def is_image_file(image: Any) -> TypeGuard[ImageFile]:
    """Returns True for a path, a file's bytes or a source that a reader has opened, and False for pixels."""
    return isinstance(image, str | os.PathLike | Encoded | ImageSource)


def has_bgr_order(image: Any, bgr: bool) -> bool:
    """Tells whether an image has its channels in reverse. The option `bgr` holds only for arrays."""
    return bgr and not is_image_file(image) and not isinstance(image, Image.Image)


def to_array(image: Any, keeps_alpha: bool) -> NDArray[Any]:
    """Returns a PIL image's pixels, or a view of another library's array in the host's memory."""
    if isinstance(image, Image.Image):
        image = _to_grey_or_rgb(image, keeps_alpha)
    elif isinstance(image, io.IOBase):
        raise TypeError("an open file is not an image. Give its path, or its bytes from read()")
    has_only_dlpack = hasattr(image, "__dlpack__") and not hasattr(image, "__array__")
    return np.from_dlpack(image) if has_only_dlpack else np.asarray(image)


def is_channels_first(array: NDArray[Any], channels: int) -> bool:
    """Tells whether an array is CHW. Floats are, as in torchvision, unless their shape rules that out."""
    if array.dtype.kind != "f" or array.ndim != 3:
        return False
    first, _, last = array.shape
    return first == channels or not last <= MAX_PLAUSIBLE_BANDS < first


def channels_last(array: NDArray[Any], channels: int) -> NDArray[Any]:
    """Returns a view [H, W, bands] of an image for a model with this many channels."""
    return array.transpose(1, 2, 0) if is_channels_first(array, channels) else np.atleast_3d(array)


def _to_grey_or_rgb(image: Image.Image, keeps_alpha: bool) -> Image.Image:
    """Converts a PIL image whose array would hold something else, such as a palette's indices or CMYK."""
    if image.mode in ("L", "RGB") or image.mode.startswith(("I", "F")):  # `convert` would clip integers and floats
        return image
    if keeps_alpha and image.mode in ("LA", "RGBA"):  # a model with bands may take the last as one of them
        return image
    return image.convert("L" if image.mode in ("1", "LA") else "RGB")
