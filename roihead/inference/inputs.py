"""From a user's images to the exported graph's inputs."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..data.pixels import as_image, dark_range
from ..structures.arrays import Array, DeviceArray, dense_strides
from ..structures.bands import WHITE, Bands
from ..structures.limits import check_input_size
from ..structures.metadata import Metadata, Size

_DARK = "an array has 16 bits, where white is 65535, but stays below 16384. For 12 bits, give value_range=(0, 4095)"
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_USUAL_BANDS = 16  # at most


def as_frame(image: Any, bands: Bands, index: int) -> Array:
    """An [H, W, C] view of a CHW float image, or of an HWC one of 8 or 16 bits. A grey one serves each channel."""
    array: Array = image if isinstance(image, DeviceArray) else _on_host(image)
    channels, is_float = bands.channels, str(array.dtype) in _FLOATS
    _check_axes(array, bands, index)
    if not (bands.is_plain or is_float) and len(array.shape) in (2, 3):
        if isinstance(array, DeviceArray):
            raise ValueError(f"image {index} is on the GPU, where a model with bands or a range takes floats in 0..1")
        if not bands.value_range and dark_range(bands.select(np.atleast_3d(array)[::4, ::4])):
            warnings.warn(_DARK, stacklevel=2)
        array, is_float = as_image(bands.apply(np.atleast_3d(array))), True
    elif bands.chosen and isinstance(array, np.ndarray) and array.ndim == 3 and len(array) > channels:
        array = as_image(bands.select(array.transpose(1, 2, 0)))
    if len(array.shape) in (2, 3) and all(array.shape) and (is_float or str(array.dtype) in WHITE):
        frame = array.transpose(1, 2, 0) if is_float and len(array.shape) == 3 else array
        # With two axes and that width, it is one row of a colour image.
        if frame.shape[2:] in ((1,), (channels,)) or (len(frame.shape) == 2 and frame.shape[1] != channels):
            if isinstance(frame, np.ndarray):
                if dark_range(frame):
                    warnings.warn(_DARK, stacklevel=2)
                if is_float and frame[::16, ::16].max() > 2:
                    warnings.warn(
                        "a float image has values above 2, but must be in 0..1. Divide it by 255", stacklevel=2
                    )
            return frame if frame.shape[2:] == (channels,) else _repeated(frame, channels)
    raise _unlike_an_image(array, channels, index)


def _check_axes(array: Array, bands: Bands, index: int) -> None:
    """Chosen bands would make a thin image of many bands out of an array whose axes are in the other order."""
    if len(array.shape) == 3:
        count, _, side = array.shape[:: 1 if str(array.dtype) in _FLOATS else -1]
        if side <= _USUAL_BANDS < count and count != bands.channels:
            raise _unlike_an_image(array, "C" if bands.chosen else bands.channels, index)


def _unlike_an_image(array: Array, channels: int | str, index: int) -> ValueError:
    return ValueError(
        f"image {index} is {array.dtype} {list(array.shape)}. "
        f"It must be float [{channels}, H, W] in 0..1, or uint16 or uint8 [H, W, {channels}], or grey"
    )


class Windows:
    """An array as [H, W, C], of which only the windows that are asked for get their bands and range."""

    def __init__(self, image: Any, bands: Bands, index: int) -> None:
        _check_axes(array := _on_host(image), bands, index)
        self._bands = None if bands.is_plain or array.dtype.kind == "f" else bands
        self._array: Any = np.atleast_3d(array) if self._bands else as_frame(array, bands, index)
        self.shape = self._array.shape

    def __getitem__(self, window: tuple[slice, slice]) -> Any:
        return self._bands.apply(self._array[window]) if self._bands else self._array[window]


def _repeated(grey: Array, channels: int) -> Array:
    shape, strides = (*grey.shape[:2], channels), (*grey.strides[:2], 0)
    if isinstance(grey, DeviceArray):
        return replace(grey, shape=shape, strides=strides)
    return np.lib.stride_tricks.as_strided(grey, shape, strides, writeable=False)


def _on_host(image: Any) -> NDArray[Any]:
    """In a form that kernels read."""
    if getattr(image, "mode", None) == "P":  # Pillow's, whose array would be of indices into its palette
        image = image.convert("RGB")
    array = (
        np.from_dlpack(image) if hasattr(image, "__dlpack__") and not hasattr(image, "__array__") else np.asarray(image)
    )
    return np.require(array, np.float32 if array.dtype == np.longdouble else array.dtype.newbyteorder("="), "A")


def as_bytes(frame: Array, bgr: bool, index: int) -> Array:
    """What a file that takes frames wants: dense RGB bytes."""
    if isinstance(frame, DeviceArray):
        if bgr or frame.dtype != "uint8" or frame.strides != dense_strides(frame.shape):
            raise ValueError(
                f"image {index} is on the GPU, where a file of --input frames takes only contiguous uint8 RGB. "
                "A file without that option takes any"
            )
        return frame
    if frame.dtype != np.uint8:
        frame = np.rint((frame / WHITE.get(frame.dtype.name, 1)).clip(0, 1) * 255).astype(np.uint8)
    # A plane at a time, which NumPy does several times as fast as a reversed copy.
    return (
        np.stack([frame[:, :, c] for c in reversed(range(frame.shape[2]))], 2) if bgr else np.ascontiguousarray(frame)
    )


@dataclass(frozen=True)
class Batch:
    """Frames on their way into a model's first input. That may have more rows, if its batch size is fixed."""

    frames: Sequence[Array]
    shape: tuple[int, ...]  # of that input
    sizes: Sequence[Size]  # of each frame there, before padding
    resizes: Sequence[tuple[float, ...]]  # each one's attributes of resize_frames. Empty for a file that takes frames
    given: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # further inputs

    @classmethod
    def plan(
        cls, frames: Sequence[Array], metadata: Metadata, least: Sequence[int], takes_frames: bool, bgr: bool
    ) -> "Batch":
        """`least` is the smallest shape that the input may have."""
        rule, rows = metadata.resize, max(len(frames), least[0])
        assert rule is not None
        sizes = [(frame.shape[0], frame.shape[1]) for frame in frames]
        if takes_frames:
            shape, resizes = (rows, *frames[0].shape), []
        else:
            sizes = [rule.size_for(*size) for size in sizes]
            padded = metadata.padded([max(sides) for sides in zip(*sizes, least[2:], strict=True)])
            shape = rows, metadata.channels, *padded
            whites = (WHITE.get(str(frame.dtype), 1) for frame in frames)
            resizes = [
                rule.op_attributes(size, 1, padded, bgr, white) for size, white in zip(sizes, whites, strict=True)
            ]
        check_input_size(shape, "Pass fewer images at once, or export the model for smaller ones")
        return cls(frames, shape, sizes, resizes)

    def inputs(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The dtype and shape of each."""
        if not self.resizes:
            return {"frames": ("uint8", self.shape)}
        given = {name: (array.dtype.name, array.shape) for name, array in self.given.items()}
        return {"images": ("float32", self.shape), "image_sizes": ("int32", (self.shape[0], 2))} | given

    def with_proposals(self, proposals: Sequence[Any], most: int) -> "Batch":
        """Each frame's are [R, 4] in its own pixels."""
        boxes, count = np.zeros((self.shape[0], most, 4), np.float32), np.zeros(self.shape[0], np.int32)
        for row, own in enumerate(np.asarray(own, np.float32) for own in proposals):
            if own.size and (own.shape[1:] != (4,) or len(own) > most):
                raise ValueError(
                    f"proposals must be [R, 4] with R at most {most:,}, but are {list(own.shape)}. "
                    "Give the best, or export with more --proposals"
                )
            ratios, count[row] = np.divide(self.sizes[row], self.frames[row].shape[:2])[::-1], own.size // 4
            boxes[row, : count[row]] = own.reshape(-1, 4) * np.tile(ratios, 2)
        return replace(self, given={"proposals": boxes, "proposal_count": count})
