"""The part of `Predictor.stream` that opens videos, pairs frames with their detections, and tracks."""

import collections
import contextlib
import io
import logging
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from .._addresses import Address, parse_source
from .._files import PathLike, require_file
from ..data.video import Frame, Video
from ..data.video_streams import LiveVideo, open_address
from ..structures.detections import Detections
from ..structures.metadata import Metadata
from .input_checks import describe_full
from .options import PredictorOptions
from .tracking import Tracker
from .user_warnings import warn_user
from .video_inputs import check_stream, check_video

# Yields the detections of each image in order. It may read ahead of its results.
DetectAll = Callable[[Iterable[Any]], Iterator[Detections]]
Pairs = Generator[tuple[Any, Detections], None, None]

_ASSUMED_RATE = 30  # frames a second, of images that come with no time


def stream_results(
    source: Iterable[Any] | PathLike | int,
    detect: DetectAll,
    metadata: Metadata,
    options: PredictorOptions,
    confident: Callable[[Detections], Detections] | None,
    with_frames: bool,
) -> Iterator[Any]:
    """Returns what `Predictor.stream` yields. With `confident`, objects are tracked: see `Tracker`."""
    if isinstance(source, bytes | bytearray | memoryview | io.IOBase | Image.Image):
        raise TypeError("stream takes a video by its path or address, and images in a list or another iterable")
    if confident and options.on_device:
        raise ValueError("tracking needs the results on the host. Leave out on_device=True")
    tracker = Tracker(confident) if confident else None
    if isinstance(source, str | os.PathLike | int):
        video = parse_source(source)
        is_range_given = options.value_range is not None
        if isinstance(video, Address):
            pairs = _detect_at_address(video, detect, metadata, is_range_given)
        else:
            pairs = _detect_in_file(require_file(video), detect, metadata, is_range_given)
        pairs = _warn_of_full_frames(pairs, f"a frame of {video}", metadata)
    elif with_frames and not isinstance(source, Sequence | np.ndarray):
        pairs = detect_in_frames(map(_own_copy, source), detect)
    elif tracker or with_frames:
        pairs = detect_in_frames(source, detect)
    else:
        return detect(source)
    return _results(pairs, tracker, with_frames)


def detect_in_frames(frames: Iterable[Any], detect: DetectAll) -> Pairs:
    """Yields each frame, which is a `Frame` or any image, with its detections."""
    if isinstance(frames, LiveVideo):
        # Each frame is taken only when the model is free. In a batch or read ahead, it would grow old.
        for frame in frames:
            [detections] = detect([frame.image])
            yield frame, detections
        return

    waiting: collections.deque[Any] = collections.deque()

    def images() -> Iterator[Any]:
        for frame in frames:
            waiting.append(frame)
            yield frame.image if isinstance(frame, Frame) else frame

    for detections in detect(images()):
        yield waiting.popleft(), detections


def _own_copy(image: Any) -> Any:
    """Frames are read ahead of their results, and an iterator may fill one array or PIL image again and again."""
    return image.copy() if isinstance(image, np.ndarray | Image.Image) else image


def _detect_in_file(path: Path, detect: DetectAll, metadata: Metadata, is_range_given: bool) -> Pairs:
    check_video(str(path), metadata, is_range_given)
    try:
        video = Video(path, metadata.pixel_format)
    except ValueError as error:
        raise ValueError(f"cannot read {path} as a video: {error}") from None
    yield from detect_in_frames(video, detect)
    if video.damage:
        raise ValueError(f"cannot read the rest of {path}: {video.damage}")


def _detect_at_address(address: Address, detect: DetectAll, metadata: Metadata, is_range_given: bool) -> Pairs:
    with contextlib.closing(open_address(address, metadata.pixel_format, _log_warning)) as video:
        check_stream(video, address, metadata, is_range_given)
        yield from detect_in_frames(video, detect)
    if video.damage:
        raise ValueError(f"cannot read the rest of {address}: {video.damage}")


def _warn_of_full_frames(pairs: Pairs, name: str, metadata: Metadata) -> Pairs:
    with contextlib.closing(pairs):
        for frame, detections in pairs:
            if detections.fills_limit():
                warn_user(describe_full(name, metadata))  # Python shows equal warnings once
            yield frame, detections


def _log_warning(message: str) -> None:
    logging.getLogger("roihead").warning("%s", message)


def _results(pairs: Pairs, tracker: Tracker | None, with_frames: bool) -> Iterator[Any]:
    with contextlib.closing(pairs):
        for index, (frame, detections) in enumerate(pairs):
            if tracker:
                time = frame.time if isinstance(frame, Frame) else index / _ASSUMED_RATE
                detections = tracker.update(detections, time)
            yield (frame, detections) if with_frames else detections
