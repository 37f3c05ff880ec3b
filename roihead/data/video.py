"""Reads and writes video files through PyAV."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .._addresses import Address, parse_source
from .._files import PathLike
from .._numbers import round_up
from ..structures.bands import Bands
from .images import ArrayImage, ImageSource, Pixels

VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg"),
    *(".ts", ".mts", ".m2ts", ".wmv", ".flv", ".3gp", ".ogv", ".mxf"),
}
_NO_PROTOCOLS = {"protocol_whitelist": "none"}
_HDR_TRANSFERS = (16, 18)  # PQ and HLG, by their codes in H.273
# FFmpeg's scaler converts colours from version 8 on. This intent shows HDR's reference white as white, and clips what
# is brighter. The perceptual one makes room for highlights, and leaves everything else far darker than in SDR.
_TO_SDR = "out_transfer=iec61966-2-1:out_primaries=bt709:intent=relative_colorimetric"
_DEFAULT_RATE = Fraction(25)
_OUTPUT_TIME_BASE = Fraction(1, 60_000)  # frames at 24, 25, 30, 50, 60 and 29.97 a second all fall on whole ticks
_MAX_GAP = 3600 * 60_000  # ticks. An MP4 cannot show one frame for 10 hours, as a camera that is off may need
# A sound file may state a slightly greater length than it has. A file counts as cut short only past these margins.
_MAX_MISSING_FRAMES = 2
_MAX_MISSING_SECONDS = 0.25
# An MP4 in fragments of a second needs no index at its end, so it plays while it grows, and after a kill.
_FRAGMENTED = {
    "movflags": "empty_moov+default_base_moof+skip_trailer",
    "frag_duration": "1000000",
    "flush_packets": "1",
}


def import_av() -> Any:
    try:
        import av
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("video needs PyAV. Run pip install av") from error
    return av


def is_video_file(path: Path) -> bool:
    """Tells a video by its suffix."""
    return path.suffix.lower() in VIDEO_SUFFIXES and not path.is_dir()


def refuse_video(path: PathLike, name: str) -> None:
    """Raises if what should be an image's path is a video's, or an address, whose password no message may repeat."""
    source = parse_source(path)
    if isinstance(source, Address):
        if source.scheme != "camera":
            raise ValueError(f"{name} is an address. Give an image's path or bytes, or give a video to stream")
    elif is_video_file(source):
        raise ValueError(f"{source} is a video. Get its frames and detections from predictor.stream({str(source)!r})")


class Frame(NamedTuple):
    """One frame of a video."""

    number: int  # from 0. A live source's dropped frames are counted too
    time: float  # in seconds
    image: ImageSource

    @property
    def pixels(self) -> Pixels:
        """The frame as the model gets it: [H, W, 3] RGB, in uint8 for a video of 8 bits."""
        return np.ascontiguousarray(self.image.read())  # OpenCV cannot draw on the view that a rotated frame is


class VideoSource(ABC):
    """Iterating gives a video's frames, upright and at their full bit depth, or in SDR if it is HDR.

    At a damaged place, iteration ends without raising, so check `damage` afterwards.

    Attributes:
        damage: why the frames ended early, or None.
        frame_count: the number of frames that the file states, or None.
        rate: in frames per second.
        bits: the depth of each of its frames' colours.
        stored_size: the frames' height and width, before any rotation.
        pixel_aspect: how many times as wide as high a pixel of the latest upright frame is shown.
    """

    def __init__(self, container: Any, bands: Bands | None) -> None:
        if not container.streams.video:
            raise ValueError("it has no video, or it is cut short before its index")
        stream = container.streams.video[0]
        if stream.codec_context is None:
            raise ValueError("FFmpeg has no decoder for its video")
        self.damage: str | None = None
        self._bands = bands or Bands()
        self._sdr_filters: dict[tuple[int, int, str], Any] = {}
        self._is_hdr = stream.codec_context.color_trc in _HDR_TRANSFERS
        self.bits = stream.format.components[0].bits if stream.format and not self._is_hdr else 8
        self._stored_pixel_aspect = stream.sample_aspect_ratio or Fraction(1)
        self.pixel_aspect = self._stored_pixel_aspect
        self.stored_size = stream.height, stream.width
        self.frame_count = stream.frames or None
        self.rate = stream.average_rate or stream.guessed_rate or _DEFAULT_RATE

    @abstractmethod
    def __iter__(self) -> Generator[Frame, None, None]: ...

    def _to_frame(self, number: int, time: float, frame: Any) -> Frame:
        """Converts a PyAV frame."""
        values, is_transposed = _turn_upright(frame, self._values_of(frame))
        self.pixel_aspect = 1 / self._stored_pixel_aspect if is_transposed else self._stored_pixel_aspect
        return Frame(number, time, ArrayImage(values, self._bands))

    def _decode(self, container: Any, packets: Iterator[Any]) -> Iterator[tuple[float, Any]]:
        """Yields each time and PyAV frame. Raises ValueError at damage, or if the file ends before it says it does."""
        stream = container.streams.video[0]
        start_time = float((stream.start_time or 0) * stream.time_base)
        frame_duration = 1 / float(self.rate)
        is_avi = container.format.name == "avi"
        time = -frame_duration
        end_time = 0.0
        packet_count = 0
        frame = None
        for packet in packets:
            if packet.pts is not None:
                end_time = max(end_time, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.stream is not stream:
                continue
            # Only AVI uses this count. Its decoding timestamps number the frames from 0, including dropped frames.
            packet_count = max(packet_count, (packet.dts or 0) + 1)
            # An empty packet with a time repeats the last frame, as Theora stores a still scene. The decoder would take
            # it for the end of the stream.
            if packet.size == 0 and packet.pts is not None:
                if frame is not None:
                    time = float(packet.pts * packet.time_base) - start_time
                    yield time, frame
                continue
            # In place of a damaged packet, None makes the decoder give the frames that it still holds.
            for frame in stream.decode(None if packet.is_corrupt else packet):
                if frame.time is None or (is_avi and stream.has_b_frames):  # AVI stores times of decoding, not showing
                    time += frame_duration
                else:
                    time = frame.time - start_time
                yield time, frame
            if packet.is_corrupt:
                raise ValueError("it is cut short or damaged")
        if is_avi and packet_count < stream.frames - _MAX_MISSING_FRAMES:
            raise ValueError(f"it ends after {packet_count} of {stream.frames} frames")
        if container.duration:
            duration = container.duration / 1e6  # the container gives microseconds
            if end_time < duration - max(_MAX_MISSING_SECONDS, _MAX_MISSING_FRAMES * frame_duration):
                raise ValueError(f"it ends at {end_time:.1f} s of {duration:.1f}")

    def _values_of(self, frame: Any) -> NDArray[Any]:
        """Converts a PyAV frame to [H, W, bands] values: uint8, or uint16 if the video has more than 8 bits."""
        if self._is_hdr:
            frame = self._to_sdr(frame)
        bits = frame.format.components[0].bits
        if bits <= 8:
            return np.asarray(frame.to_ndarray(format="rgb24"))
        is_grey = len(frame.format.components) < 3
        values: NDArray[Any] = np.atleast_3d(frame.to_ndarray(format="gray16le" if is_grey else "rgb48le"))
        # FFmpeg has scaled the values up to 16 bits. A range refers to the stored values, so undo that scaling.
        if self._bands.value_range:
            return np.asarray(values >> max(16 - bits, 0))
        return Bands().select(values)

    def _to_sdr(self, frame: Any) -> Any:
        """Maps a PyAV frame to 8-bit sRGB. The filter is kept, since it takes seconds to work out its table."""
        key = frame.width, frame.height, frame.format.name
        if key not in self._sdr_filters:
            graph = import_av().filter.Graph()
            source = graph.add_buffer(
                width=frame.width, height=frame.height, format=frame.format, time_base=frame.time_base
            )
            nodes = graph.add("scale", _TO_SDR), graph.add("format", "rgb24"), graph.add("buffersink")
            graph.link_nodes(source, *nodes).configure()
            self._sdr_filters = {key: graph}
        self._sdr_filters[key].push(frame)
        return self._sdr_filters[key].pull()


class Video(VideoSource):
    """A video file."""

    def __init__(self, path: Path, bands: Bands | None = None) -> None:
        self.path = path
        with self._open() as container:
            super().__init__(container, bands)

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        """Gives FFmpeg a file object and no protocols, so that no name or playlist can open anything else."""
        av = import_av()
        if self.path.is_file() and self.path.stat().st_size == 0:
            raise ValueError("it is empty")
        try:
            with (
                open(self.path, "rb") as file,
                av.open(file, options=_NO_PROTOCOLS, metadata_errors="ignore") as container,
            ):
                yield container
        except av.FFmpegError as error:
            raise ValueError(error.strerror) from error

    def __iter__(self) -> Generator[Frame, None, None]:
        try:
            with self._open() as container:
                for number, (time, frame) in enumerate(self._decode(container, container.demux())):
                    yield self._to_frame(number, time, frame)
        except ValueError as error:
            self.damage = str(error)


def _turn_upright(frame: Any, values: NDArray[Any]) -> tuple[NDArray[Any], bool]:
    """Applies the frame's display matrix, which may turn and mirror it. Also returns whether x and y changed places."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return values, False
    matrix = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3).tolist()
    # A stored pixel (x, y) is shown at (x, y) @ matrix[:2, :2]. If the off-diagonal entries dominate, x and y change
    # places. A negative entry then mirrors the axis that it maps to.
    is_transposed = abs(matrix[0][1]) > abs(matrix[0][0])
    if is_transposed:
        values = values.swapaxes(0, 1)
        x_direction, y_direction = matrix[1][0], matrix[0][1]
    else:
        x_direction, y_direction = matrix[0][0], matrix[1][1]
    if x_direction < 0:
        values = values[:, ::-1]
    if y_direction < 0:
        values = values[::-1]
    return values, is_transposed


class VideoWriter:
    """Encodes pictures in H.264, each resized to the size of the first picture. Get one from `write_video`."""

    def __init__(
        self, container: Any, rate: Fraction, threads: int | None, pixel_aspect: Fraction, is_live: bool
    ) -> None:
        # Without cpu-independent, x264 can give other bytes for the same pictures from one run to the next.
        options = {"preset": "veryfast", "x264-params": "cpu-independent=1"}
        if is_live:
            options["tune"] = "zerolatency"  # the encoder then holds no frames back
        self._container = container
        self._stream = container.add_stream("libx264", rate, options)
        self._stream.thread_count = threads or 0  # 0 lets FFmpeg choose
        self._stream.codec_context.sample_aspect_ratio = pixel_aspect
        self._last_timestamp = -1  # negative until the first picture is added
        self._skipped_ticks = 0

    def add(self, time: float, picture: Image.Image) -> None:
        """Appends a picture that is shown at `time`, in seconds."""
        stream = self._stream
        if self._last_timestamp < 0:
            stream.width = round_up(picture.width, 2)  # yuv420p needs even sides
            stream.height = round_up(picture.height, 2)
            stream.codec_context.time_base = _OUTPUT_TIME_BASE
        ticks = round(time / _OUTPUT_TIME_BASE)
        self._skipped_ticks = max(self._skipped_ticks, ticks - self._last_timestamp - _MAX_GAP)
        # The encoder needs timestamps that strictly increase, even where the source repeats a time.
        self._last_timestamp = max(ticks - self._skipped_ticks, self._last_timestamp + 1)
        frame = import_av().VideoFrame.from_image(picture).reformat(stream.width, stream.height, "yuv420p")
        frame.pts = self._last_timestamp
        frame.time_base = _OUTPUT_TIME_BASE
        self._container.mux(stream.encode(frame))

    def flush(self) -> None:
        if self._last_timestamp >= 0:
            self._container.mux(self._stream.encode())


@contextlib.contextmanager
def write_video(
    path: Path, rate: Fraction, threads: int | None = None, pixel_aspect: Fraction = Fraction(1), is_live: bool = False
) -> Iterator[VideoWriter]:
    """Opens an MP4 file for writing at `rate` frames a second, and finishes the file when the block ends.

    With `is_live` the file can be played while it grows, and keeps its frames however the block ends.
    """
    options = _FRAGMENTED if is_live else {}
    buffering = 0 if is_live else -1
    with open(path, "wb", buffering) as file, import_av().open(file, "w", "mp4", options) as container:
        writer = VideoWriter(container, rate, threads, pixel_aspect, is_live)
        yield writer
        writer.flush()
