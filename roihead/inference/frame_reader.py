"""Turns an image of any form into a frame: an array [H, W, C] that is ready to be resized."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..data.images import ImageSource, open_image
from ..data.images.encoded import Encoded, open_encoded
from ..data.images.forms import ImageFile, has_bgr_order, is_image_file
from ..data.images.pixels import UnknownRangeError
from ..data.video import refuse_video
from ..structures.arrays import Array, gpu_of
from ..structures.metadata import Metadata
from .frames import ArrayRules, frame_of_array, image_of_array, to_rgb_bytes
from .input_checks import CallRangeCheck, check_image_size
from .options import PredictorOptions


class FrameReader:
    """Opens and checks the images of one call of a `Predictor`. In its methods, `index` numbers an image in messages.

    A frame's channels are in BGR order if the option `bgr` is set, because the resize kernel then reverses those of
    every frame in the batch. A file that resizes frames itself always gets uint8 RGB.

    Args:
        takes_frames: whether the file resizes frames itself.
        borrow: wraps an array that lies on a GPU, given that GPU and the image's index.
        peers: the call's images, if it has a list of them.
    """

    def __init__(
        self,
        metadata: Metadata,
        options: PredictorOptions,
        takes_frames: bool,
        borrow: Callable[[Any, int, int], Array],
        peers: Sequence[Any],
    ) -> None:
        self._metadata = metadata
        self._bgr = options.bgr
        self._takes_frames = takes_frames
        self._borrow = borrow
        bands = metadata.pixel_format
        if options.value_range is not None:
            self._rules = ArrayRules(bands, is_range_for_floats=True, check_range=lambda image, name: None)
        else:
            trained_dtypes = metadata.trained_on.dtypes if metadata.trained_on else []
            is_trained_on_floats = any(dtype.startswith("float") for dtype in trained_dtypes)
            self._rules = ArrayRules(bands, is_trained_on_floats, CallRangeCheck(metadata, peers))

    def read(self, image: Any, index: int) -> Array:
        """Returns the frame of a whole image."""
        if is_image_file(image):
            source = self._open_file(image, index)
            check_image_size(self._metadata, source.size, str(source.path or f"image {index}"))
            return self.frame_of_pixels(source.read(), index, is_bgr=False)
        gpu = gpu_of(image)
        if gpu is not None:
            image = self._borrow(image, gpu, index)
        frame = frame_of_array(image, self._rules, index)
        check_image_size(self._metadata, (frame.shape[0], frame.shape[1]), f"image {index}")
        return self.frame_of_pixels(frame, index, has_bgr_order(image, self._bgr))

    def open(self, image: Any, index: int) -> ImageSource:
        """Returns an image as a source, from which tiles can be read."""
        if is_image_file(image):
            return self._open_file(image, index)
        if gpu_of(image) is not None:
            raise ValueError(f"image {index} is on a GPU, but tiles are cut in the host's memory")
        return image_of_array(image, self._rules, index)

    def frame_of_pixels(self, pixels: Array, index: int, is_bgr: bool) -> Array:
        """Returns the frame of a source's pixels. `is_bgr` is their present channel order."""
        if self._takes_frames:
            return to_rgb_bytes(pixels, is_bgr, index)
        return pixels if is_bgr == self._bgr else np.asarray(pixels)[:, :, ::-1]

    def _open_file(self, image: ImageFile, index: int) -> ImageSource:
        if isinstance(image, ImageSource):  # its reader has checked it
            return image
        rules = self._rules
        if isinstance(image, Encoded):
            with open_encoded(image, rules.bands, f"image {index}") as source:
                rules.check_range(source, f"image {index}")
            return source
        refuse_video(image, f"image {index}")
        try:
            source = open_image(image, rules.bands, windowed=bool(self._metadata.tile))
        except UnknownRangeError as error:
            raise UnknownRangeError(f"cannot use {image}: {error}") from None
        rules.check_range(source, os.fspath(image))
        return source
