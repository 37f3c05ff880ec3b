"""Reads cameras and RTSP and HTTP addresses through PyAV.

PyAV's errors and FFmpeg's log repeat the address with its password. So every call that may use the network goes
through `_call_ffmpeg`, which lets neither out.
"""

import contextlib
import errno
import os
import ssl
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, TypeVar

from .._addresses import Address, check_address
from ..structures.bands import Bands
from .video import Frame, Video, VideoSource, import_av

Result = TypeVar("Result")

_TIMEOUT = 10.0  # seconds without data, after which a connection counts as lost
_FIRST_RETRY = 0.25  # seconds. The wait doubles with each failure
_MAX_RETRY = 4.0
_MAX_BACKLOG = 5.0  # seconds of video that may wait to be decoded
_MAX_TIME_STEP = 10.0  # a longer step between two timestamps is a jump of the sender's clock
_POLL = 0.1  # seconds between looks at whether to stop
_LIVE_DECODER_THREADS = 2  # each further thread holds one more frame back
# No list has "file", so that no playlist or redirection can open a local file.
_HTTP_PROTOCOLS = "http,https,httpproxy,tcp,tls,crypto"
_RTSP_PROTOCOLS = "rtsp,rtsps,rtp,tcp,udp,tls"
# The ends of the names of formats that have no timestamps, so that FFmpeg makes them up.
_UNTIMED_FORMATS = ("jpeg", "_pipe", "h264", "hevc", "m4v", "mpegvideo")


def open_address(address: Address, bands: Bands | None, report: Callable[[str], None]) -> "ServedVideo | LiveVideo":
    """Connects to a camera or a URL, or raises ConnectionError. Close the result.

    `report` gets a message whenever a live source is lost or is back.
    """
    check_address(address)
    try:
        container = _connect(address)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(_call_ffmpeg, container.close)
            is_live = address.scheme == "camera" or not _has_an_end(container)
            video = LiveVideo(address, container, bands, report) if is_live else ServedVideo(address, container, bands)
            on_failure.pop_all()
    except (ConnectionError, ValueError) as error:
        message = f"cannot open {address}: {error}"
        if address.scheme in ("https", "rtsps") and str(error) == os.strerror(errno.EIO):  # all that FFmpeg says of TLS
            message += ". If it signs its own certificate, name that in the environment variable SSL_CERT_FILE"
        raise ConnectionError(message) from None
    return video


class ServedVideo(VideoSource):
    """A video at an address that has an end. It loses no frame, and can be iterated once."""

    def __init__(self, address: Address, container: Any, bands: Bands | None) -> None:
        super().__init__(container, bands)
        self._address = address
        self._container = container

    def __iter__(self) -> Generator[Frame, None, None]:
        has_frames = False
        try:
            frames = self._decode(self._container, _packets_to_the_end(self._container))
            for number, (seconds, frame) in enumerate(_guarded(frames)):
                has_frames = True
                yield self._to_frame(number, seconds, frame)
        except (ConnectionError, ValueError) as error:
            self.damage = str(error)
        # An MP4 usually has its index at the end, and a simple server cannot go back from there to the frames.
        if self.damage and not has_frames and _is_mp4(self._container):
            self.close()
            yield from self._frames_of_download()

    def close(self) -> None:
        _call_ffmpeg(self._container.close)

    def _frames_of_download(self) -> Iterator[Frame]:
        with tempfile.NamedTemporaryFile(prefix="roihead-") as file:
            try:
                with _connect(self._address, "data") as download:  # this format's packets are the plain bytes
                    for packet in _guarded(_packets_to_the_end(download)):
                        file.write(packet)
                file.flush()
                video = Video(Path(file.name), self._bands)
            except (ConnectionError, ValueError) as error:
                self.damage = str(error)
                return
            for frame in video:
                self.pixel_aspect = video.pixel_aspect
                yield frame
            self.damage = video.damage


class LiveVideo(VideoSource):
    """A video with no end. Each step of the iteration gives the newest frame, and drops those before it.

    A thread receives and decodes, and connects again whenever the source is lost. It can be iterated once.
    """

    def __init__(self, address: Address, container: Any, bands: Bands | None, report: Callable[[str], None]) -> None:
        super().__init__(container, bands)
        self.frame_count = None
        self._address = address
        self._container = container
        self._report = report
        self._clock = _LiveClock()
        self._is_stopped = False  # not an Event, whose lock a signal handler must not take
        self._changed = threading.Condition()
        self._newest: tuple[int, float, Any] | None = None
        self._error: Exception | None = None
        self._receiver = threading.Thread(target=self._receive, name="roihead-video", daemon=True)

    def __iter__(self) -> Generator[Frame, None, None]:
        self._receiver.start()
        start_time = None
        while not self._is_stopped:
            with self._changed:
                self._changed.wait_for(lambda: self._newest or self._error, _POLL)
                newest = self._newest
                self._newest = None
            if newest:
                number, seconds, frame = newest
                start_time = seconds if start_time is None else start_time
                yield self._to_frame(number, seconds - start_time, frame)
            elif self._error:
                raise self._error

    def stop(self) -> None:
        """Ends the iteration. A signal handler or another thread may call this."""
        self._is_stopped = True

    def close(self) -> None:
        self.stop()
        if self._receiver.ident is None:
            _call_ffmpeg(self._container.close)
        else:
            self._receiver.join(1)  # a thread that waits for a silent source closes it after the timeout

    def _receive(self) -> None:
        try:
            for number, (seconds, frame) in enumerate(self._frames_of_all_connections()):
                with self._changed:
                    self._newest = number, seconds, frame
                    self._changed.notify()
        except Exception as error:  # which the iteration raises
            self._error = error

    def _frames_of_all_connections(self) -> Iterator[tuple[float, Any]]:
        is_lost = False
        retry = _FIRST_RETRY
        while True:
            cause = "the stream ended"
            try:
                if is_lost:
                    self._container = _connect(self._address)
                for timed_frame in self._frames_of_connection():
                    if is_lost:
                        self._report(f"{self._address} is back")
                        is_lost = False
                        retry = _FIRST_RETRY
                    yield timed_frame
            except ConnectionError as error:
                cause = str(error)
            finally:
                _call_ffmpeg(self._container.close)
            if not is_lost and not self._is_stopped:
                self._report(f"lost {self._address}: {cause}. Connecting again until it is back")
            is_lost = True
            self._sleep(retry)
            retry = min(2 * retry, _MAX_RETRY)
            if self._is_stopped:
                return

    def _frames_of_connection(self) -> Iterator[tuple[float, Any]]:
        container = self._container
        if not container.streams.video or container.streams.video[0].codec_context is None:
            raise ConnectionError("it has no video that FFmpeg decodes")
        stream = container.streams.video[0]
        stream.thread_type = "AUTO"
        stream.thread_count = _LIVE_DECODER_THREADS
        is_timed = not container.format.name.endswith(_UNTIMED_FORMATS)
        self._clock.restart()
        for packet in _guarded(container.demux(stream)):
            if self._is_stopped:
                return
            for frame in _decode_or_skip(packet):
                seconds = self._clock.advance(frame.time if is_timed else None)
                if (
                    container.format.name == "hls"
                ):  # whose frames come seconds at a time, and would nearly all be dropped
                    self._sleep(self._clock.time_until_due())
                yield seconds, frame
            if self._clock.backlog > _MAX_BACKLOG:  # a new connection starts at the present
                raise ConnectionError(f"its frames are more than {_MAX_BACKLOG:g} s late")

    def _sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while not self._is_stopped and (remaining := end - time.monotonic()) > 0:
            time.sleep(min(remaining, _POLL))


class _LiveClock:
    """Gives live frames times that count from 0 and never go back, across connections and jumps of the sender's clock.

    Attributes:
        backlog: how many seconds later the last frame arrived than the most punctual one of this connection.
    """

    def __init__(self) -> None:
        self._seconds = 0.0
        self._last_arrival: float | None = None
        self.restart()

    def restart(self) -> None:
        """Starts a new connection."""
        self.backlog = 0.0
        self._last_timestamp: float | None = None
        self._due: float | None = None

    def advance(self, timestamp: float | None) -> float:
        """Returns the time of the frame that has just arrived. It follows the sender's timestamps where it can."""
        now = time.monotonic()
        waited = 0.0 if self._last_arrival is None else now - self._last_arrival
        step = waited
        if timestamp is not None and self._last_timestamp is not None:
            stated_step = timestamp - self._last_timestamp
            if 0 < stated_step < _MAX_TIME_STEP:
                step = stated_step
        self._seconds += step
        self.backlog = max(self.backlog + waited - step, 0.0)
        self._due = now if self._due is None else self._due + step
        self._last_arrival = now
        self._last_timestamp = timestamp
        return self._seconds

    def time_until_due(self) -> float:
        """Returns how long the last frame must wait, if this connection is to play at its own speed."""
        return (self._due or 0.0) - time.monotonic()


def _connect(address: Address, input_format: str | None = None) -> Any:
    """Returns a PyAV container. By default FFmpeg finds the format of what an HTTP address gives."""
    options = {"tls_verify": "1"}  # FFmpeg would accept any certificate
    if certificates := ssl.get_default_verify_paths().cafile:
        options["ca_file"] = certificates
    if address.scheme == "camera":
        input_format = "v4l2"
    elif address.scheme.startswith("rtsp"):
        input_format = "rtsp"
        options |= {"protocol_whitelist": _RTSP_PROTOCOLS, "rtsp_flags": "prefer_tcp"}  # UDP loses parts of frames
    else:
        # A server may hang up on a slow reader. `reconnect` then asks for the rest of the file.
        options |= {"protocol_whitelist": _HTTP_PROTOCOLS, "reconnect": "1", "reconnect_delay_max": "2"}
    open_container = import_av().open
    return _call_ffmpeg(
        lambda: open_container(address.location, "r", input_format, options, metadata_errors="ignore", timeout=_TIMEOUT)
    )


def _has_an_end(container: Any) -> bool:
    """Tells a served file from a live stream, by whether it states its size in bytes or its duration."""
    name = container.format.name
    if name == "mpjpeg":  # some cameras state a huge size for it
        return False
    if name not in ("hls", "rtsp") and _is_sized(container):  # a playlist's size says nothing of its video
        return True
    if _is_mp4(container):  # a live one states the duration of its first fragment, but no number of frames
        return any(stream.frames for stream in container.streams.video)
    return bool(container.duration)


def _is_sized(container: Any) -> bool:
    return bool(container.size and container.size > 0)


def _is_mp4(container: Any) -> bool:
    return "mp4" in container.format.name.split(",")


def _packets_to_the_end(container: Any) -> Iterator[Any]:
    """Yields a served file's packets. With no stated size it ends when the server hangs up, an error to FFmpeg."""
    is_sized = _is_sized(container)
    try:
        yield from container.demux()
    except OSError as error:
        if is_sized or error.errno != errno.EIO:
            raise
        for stream in container.streams.video:  # an empty packet makes a decoder give the frames that it holds
            packet = import_av().Packet()
            packet.stream = stream
            packet.time_base = stream.time_base
            yield packet


def _decode_or_skip(packet: Any) -> list[Any]:
    """Returns a packet's frames, or none if it is damaged. A live stream recovers at its next key frame."""
    try:
        return list(_call_ffmpeg(packet.decode))
    except ConnectionError:
        return []


def _guarded(items: Iterator[Result]) -> Iterator[Result]:
    """Takes each item through `_call_ffmpeg`."""
    while (item := _call_ffmpeg(lambda: next(items, None))) is not None:
        yield item


def _call_ffmpeg(call: Callable[[], Result]) -> Result:
    """Makes a call without FFmpeg's log. Its failure becomes a ConnectionError that holds only the cause."""
    av = import_av()
    try:
        with av.logging.Capture():
            return call()
    except av.error.ExitError:
        cause = f"no answer for {_TIMEOUT:g} s"
    except av.FFmpegError as error:
        cause = error.strerror
    raise ConnectionError(cause)  # outside the handler, so that PyAV's error is not its context
