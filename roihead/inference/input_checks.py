"""Compares a job's images with those that the model was trained on, and stops where results would be wrong."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .._numbers import evenly_spaced
from ..data.images import ArrayImage, ImageSource, open_image, read_size
from ..data.images.depth import read_depth
from ..data.images.encoded import Encoded, open_encoded
from ..data.images.forms import channels_last, to_array
from ..data.images.pixels import UnknownRangeError
from ..data.range_check import MAX_SURVEYED_IMAGES, RangeCheck
from ..data.sample_reader import SampleReader
from ..structures.arrays import gpu_of
from ..structures.dataset import UNKNOWN_SIZE, Sample
from ..structures.metadata import Metadata, Size
from .runners.protocol import Runner

SHRINK_FACTOR = 4  # objects that are shrunk this many times more than in training are mostly lost
_MAX_HEADERS_READ = 400


class ImageTooLargeError(ValueError):
    """Raised for an image that may be a large scene, to cut into tiles, or a sharp picture, to shrink."""


def check_image_size(metadata: Metadata, size: Size, name: str) -> None:
    """Raises if an image is far larger than any that the model was trained on, and nobody has chosen a tile or none."""
    if not _limits_size(metadata):
        return
    assert metadata.trained_on is not None
    max_side = metadata.trained_on.max_side
    if max(size) >= SHRINK_FACTOR * max_side:
        raise ImageTooLargeError(
            f"{name} is {size[0]}x{size[1]}, but the model was trained on sides of up to {max_side}. If its objects "
            f"have the same size in pixels, give --tile {max_side}. To shrink it whole, give --tile 0. "
            "In Python, that is tile="
        )


def _limits_size(metadata: Metadata) -> bool:
    """Tells whether the model shrinks large images unasked, and records the sizes to compare them with."""
    resize = metadata.resize
    shrinks = resize is not None and bool(resize.min_size or resize.fixed_size or resize.canvas)
    return shrinks and metadata.tile is None and metadata.trained_on is not None


def check_input_shape(runner: Runner, shape: tuple[int, ...], takes_frames: bool) -> None:
    """Raises if the file does not take the height and width of this shape of its first input."""
    axes = slice(1, 3) if takes_frames else slice(2, 4)  # frames are NHWC, and images are NCHW
    height, width = shape[axes]
    min_height, min_width = runner.min_shape[axes]
    max_height, max_width = runner.max_shape[axes]
    if min_height <= height <= max_height and min_width <= width <= max_width:
        return
    subject = "the frame" if takes_frames else "the resized image"
    allowed = f"{min_height}x{min_width}"
    if (max_height, max_width) != (min_height, min_width):
        allowed += f" to {max_height}x{max_width}"
    raise ValueError(f"{subject} is {height}x{width}, but the model takes {allowed}. {runner.how_to_resize}")


def describe_shrinking(metadata: Metadata, size: Size) -> str | None:
    """Returns the message for an image that is shrunk a lot, by a model that does not say what it was trained on."""
    assert metadata.resize is not None
    if metadata.trained_on or metadata.tile is not None:
        return None
    height, width = size
    new_height, new_width = metadata.resize.size_for(height, width)
    if max(height, width) < SHRINK_FACTOR * max(new_height, new_width):
        return None
    return (
        f"an image of {height}x{width} is shrunk to {new_height}x{new_width}. For small objects, use tiles, "
        "with --tile or tile="
    )


def describe_full(name: str, metadata: Metadata) -> str:
    """Returns the message for an image whose confident detections fill the model's limit."""
    subject = f"a tile of {name}" if metadata.tile else name
    remedy = "smaller tiles" if metadata.tile else "tiles, with --tile or tile="
    return (
        f"{subject} fills the limit of {metadata.max_detections:,} detections, so objects may be missing. "
        f"Export with more --detections, or use {remedy}"
    )


class CallRangeCheck:
    """Checks the range of the images of one call of a `Predictor`.

    A dark image passes if the others of its list fill the range, or in a stream if an earlier frame did.

    Args:
        peers: the call's images if it has a list, as the user gave them.
    """

    def __init__(self, metadata: Metadata, peers: Sequence[Any]) -> None:
        self._metadata = metadata
        self._peers = peers
        self._check = RangeCheck(metadata)
        self._is_surveyed = len(peers) < 2

    def __call__(self, image: ImageSource, name: str) -> None:
        if not self._is_surveyed and not self._check.passes(image):
            self._is_surveyed = True
            self._check.survey(self._open_peers())
        try:
            self._check.check(image, learn=not self._peers)
        except UnknownRangeError as error:
            raise UnknownRangeError(f"cannot use {name}: {error}") from None

    def _open_peers(self) -> Iterator[tuple[str, ImageSource | UnknownRangeError]]:
        for index in evenly_spaced(range(len(self._peers)), MAX_SURVEYED_IMAGES):
            peer = self._peers[index]
            if isinstance(peer, str | os.PathLike):
                yield from _open_all([os.fspath(peer)], self._metadata)
            elif isinstance(peer, Encoded):
                name = f"image {index}"
                # A damaged image is reported when its turn comes.
                with contextlib.suppress(ValueError), open_encoded(peer, self._metadata.pixel_format, name) as image:
                    yield name, image
            elif not isinstance(peer, ImageSource) and gpu_of(peer) is None:
                values = channels_last(to_array(peer, keeps_alpha=True), self._metadata.channels)
                yield f"image {index}", ArrayImage(values)


def checked_reader(
    samples: Sequence[Sample], metadata: Metadata, is_range_given: bool, report: Callable[[str], None]
) -> SampleReader:
    """Checks a job's images before the work, and returns their reader. See `Predictor.reader_for`."""
    if _limits_size(metadata):
        for sample in samples:
            check_image_size(metadata, size_of(sample), sample.path)
    return range_checked_reader(samples, metadata, is_range_given, report)


def range_checked_reader(
    samples: Sequence[Sample], metadata: Metadata, is_range_given: bool, report: Callable[[str], None]
) -> SampleReader:
    """Returns a reader as `checked_reader` does, for a job that takes images of any size."""
    reader = SampleReader(metadata.pixel_format, windowed=bool(metadata.tile), report=report)
    if not is_range_given:
        looked_at = evenly_spaced(samples, _MAX_HEADERS_READ)
        deep = [sample.path for sample in looked_at if _is_deep(sample.path)]
        surveyed = evenly_spaced(deep, MAX_SURVEYED_IMAGES)
        reader.range_check = RangeCheck(metadata)
        if deep:
            reader.range_check.survey(_open_all(surveyed, metadata), share=len(deep) / len(looked_at))
    return reader


def size_of(sample: Sample) -> Size:
    """Returns a sample's size, from its header if need be. That of a damaged file stays unknown."""
    if sample.size == UNKNOWN_SIZE:
        with contextlib.suppress(Exception):  # a damaged file is reported when its turn comes
            return read_size(sample.path)[0]
    return sample.size


def _is_deep(path: str) -> bool:
    try:
        return read_depth(path).dtype != "uint8"
    except Exception:  # a damaged file is reported when its turn comes
        return False


def _open_all(paths: Sequence[str], metadata: Metadata) -> Iterator[tuple[str, ImageSource | UnknownRangeError]]:
    for path in paths:
        try:
            yield path, open_image(path, metadata.pixel_format, windowed=True)
        except UnknownRangeError as error:
            yield path, error
        except Exception:  # a damaged file is reported when its turn comes
            continue
