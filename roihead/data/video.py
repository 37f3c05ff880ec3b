"""Reads and writes video files through PyAV."""

import contextlib
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..structures.bands import Bands
from .pixels import Pixels

SUFFIXES = {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts", ".wmv", ".flv"}
SUFFIXES |= {".m2ts", ".3gp", ".ogv", ".mxf"}
_CLOSED = {"protocol_whitelist": "none"}
_TICK = Fraction(1, 60_000)


def _av() -> Any:
    try:
        import av
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("video needs PyAV. Run pip install 'roihead[video]'") from error
    return av


class Video:
    """Iterating gives each frame's time in seconds and its upright RGB pixels, up to any damage.

    Frames of over 8 bits keep their depth. If `bands` have a range, those frames come as of `read_pixels`.

    Attributes:
        damage: what ended the frames early, once they have ended.
        count: of frames, as the file states it, or None.
    """

    def __init__(self, path: Path, bands: Bands | None = None) -> None:
        self.path, self._bands = path, bands or Bands()
        self.damage: str | None = None
        with self._opened() as container:
            if not container.streams.video:
                raise ValueError("it has no video, or it is cut short before its index")
            stream = container.streams.video[0]
            self.count, self.rate = stream.frames or None, stream.average_rate or stream.guessed_rate or Fraction(25)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        """As a file object, and with no protocols, so that neither its name nor a playlist in it can open more."""
        av = _av()
        try:
            with open(self.path, "rb") as file, av.open(file, options=_CLOSED, metadata_errors="ignore") as container:
                yield container
        except av.FFmpegError as error:
            raise ValueError(error.strerror) from error

    def __iter__(self) -> Iterator[tuple[float, Pixels]]:
        try:
            with self._opened() as container:
                yield from self._frames(container)
        except ValueError as error:
            self.damage = str(error)

    def _frames(self, container: Any) -> Iterator[tuple[float, Pixels]]:
        stream, time, end = container.streams.video[0], -1 / float(self.rate), 0.0
        start = float((stream.start_time or 0) * stream.time_base)
        is_avi, packets = container.format.name == "avi", 0  # whose times are those of decoding, and not of showing
        for packet in container.demux():
            if packet.pts is not None:
                end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.stream is stream:
                packets = max(packets, (packet.dts or 0) + 1)
                # Without the damaged packet, the decoder still gives the frames that it holds back.
                for frame in stream.decode(None if packet.is_corrupt else packet):
                    time = (
                        time + 1 / float(self.rate)
                        if frame.time is None or (is_avi and stream.has_b_frames)
                        else frame.time - start
                    )
                    yield time, _upright(frame, _pixels(frame, self._bands))
                if packet.is_corrupt:
                    raise ValueError("it is cut short or damaged")
        if is_avi and packets < stream.frames - 2:
            raise ValueError(f"it ends after {packets} of {stream.frames} frames")
        if container.duration and end < container.duration / 1e6 - max(0.25, 2 / self.rate):
            raise ValueError(f"it ends at {end:.1f} s of {container.duration / 1e6:.1f}")


def _pixels(frame: Any, bands: Bands) -> Pixels:
    bits, is_grey = frame.format.components[0].bits, len(frame.format.components) < 3
    pixels: Pixels = frame.to_ndarray(format="rgb24" if bits <= 8 else "gray16le" if is_grey else "rgb48le")
    if bits <= 8:
        return pixels
    pixels = np.atleast_3d(pixels)  # which FFmpeg has spread over 16 bits
    return bands.apply(pixels >> max(16 - bits, 0)) if bands.value_range else Bands().select(pixels)


def _upright(frame: Any, pixels: Pixels) -> Pixels:
    """By the frame's display matrix, which may turn and mirror it."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


@contextlib.contextmanager
def writing(path: Path, rate: Fraction) -> Iterator[Callable[[float, Image.Image], None]]:
    """Yields a function that adds a picture at a time, in H.264. All get the size of the first."""
    av = _av()
    with open(path, "wb") as file, av.open(file, "w", "mp4") as container:
        stream, last = container.add_stream("libx264", rate, {"preset": "veryfast"}), -1

        def add(time: float, picture: Image.Image) -> None:
            nonlocal last
            if last < 0:
                stream.width, stream.height = (side + side % 2 for side in picture.size)
                stream.codec_context.time_base = _TICK
            frame = av.VideoFrame.from_image(picture).reformat(stream.width, stream.height, "yuv420p")
            frame.pts = last = max(round(time / _TICK), last + 1)
            frame.time_base = _TICK
            container.mux(stream.encode(frame))

        yield add
        container.mux(stream.encode() if last >= 0 else [])
