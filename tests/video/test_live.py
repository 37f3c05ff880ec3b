"""Live streams from a server on loopback."""

import contextlib
import itertools
import json
import shutil
import signal
import threading
import time
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import av
import pytest
from PIL import Image
from support.commands import run
from support.videos import HEIGHT, WIDTH, crossing_corners, crossing_frame, send_jpeg, serve, start_response

from roihead.data import video_streams
from roihead.data.video import Video, write_video
from roihead.inference import video_detector

PAUSE = 0.002  # between frames, so that the sender leaves the receiver some of the CPU


def motion_jpeg(handler):
    """Starts a response, and returns a function that sends a frame."""
    start_response(handler)
    return lambda pixels: send_jpeg(handler, pixels)


def h264(container_format, rate=25, **options):
    def start(handler):
        start_response(handler, "application/octet-stream")
        container = av.open(handler.wfile, "w", container_format, {"flush_packets": "1", **options})
        stream = container.add_stream("libx264", rate, {"tune": "zerolatency", "g": "5"}, width=WIDTH, height=HEIGHT)
        return lambda pixels: container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))

    return start


class Camera:
    """Sends the crossing squares for ever, or hangs up after `per_connection` frames."""

    def __init__(self, start=motion_jpeg, per_connection=None):
        self.start = start
        self.per_connection = per_connection
        self.sent = 0
        self.connections = 0
        self.hung_up = threading.Event()
        self.changed = threading.Condition()

    def __call__(self, handler):
        self.connections += 1
        send = self.start(handler)
        with contextlib.suppress(OSError, av.FFmpegError):
            for _ in itertools.islice(itertools.count(), self.per_connection):
                send(crossing_frame(self.sent))
                with self.changed:
                    self.sent += 1
                    self.changed.notify_all()
                time.sleep(PAUSE)
        self.hung_up.set()

    def wait_for_more(self, frames):
        with self.changed:
            target = self.sent + frames
            assert self.changed.wait_for(lambda: self.sent >= target, 30)


def lines_of(host):
    path = Path(f"detections/videos/{host.replace(':', '-')}-live.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()], path.with_suffix(".mp4")


@pytest.mark.parametrize(
    "start", [motion_jpeg, h264("mpegts"), h264("mp4", movflags="frag_keyframe+empty_moov")], ids=["jpeg", "ts", "mp4"]
)
def test_the_delay_stays_bounded_on_a_stream_20_times_faster_than_its_reader(start, predictor):
    camera = Camera(start)
    delays = []
    with serve(camera) as host:
        for frame, detections in itertools.islice(predictor.stream(f"http://{host}/live", with_frames=True), 16):
            delays.append(camera.sent - frame.number)
            assert detections.boxes[0, 0] == pytest.approx(crossing_corners(frame.number)[0][0], abs=2)
            camera.wait_for_more(20)
        assert camera.hung_up.wait(30)  # leaving the loop has closed the connection
    assert camera.connections == 1
    assert max(delays[8:]) < 60  # with no frame dropped, these would grow from 150 to 280


def test_a_lost_stream_is_reconnected_and_its_numbers_and_times_go_on(predictor, caplog):
    camera = Camera(h264("mpegts"), per_connection=60)
    refusals = [503]

    def respond(handler):
        if camera.connections == 1 and refusals:
            handler.send_error(refusals.pop())
        else:
            camera(handler)

    frames = []
    with serve(respond) as host:
        for frame, _ in predictor.stream(f"http://user:hunter2@{host}/live", with_frames=True):
            frames.append(frame)
            if frame.number >= 70:
                break
    assert not refusals
    assert all(a.number < b.number and a.time < b.time for a, b in itertools.pairwise(frames))
    lost, back, *_ = caplog.messages
    assert lost.startswith(f"lost http://{host}/live: ")
    assert back == f"http://{host}/live is back"


def test_a_silent_stream_counts_as_lost(predictor, monkeypatch):
    monkeypatch.setattr(video_streams, "_TIMEOUT", 1.0)
    camera = Camera(per_connection=60)
    finished = threading.Event()

    def respond(handler):
        camera(handler)
        finished.wait(30)

    with serve(respond) as host:
        next(frame for frame, _ in predictor.stream(f"http://{host}/live", with_frames=True) if frame.number > 60)
        finished.set()
    assert camera.connections == 2


def test_a_stream_that_arrives_ever_later_is_joined_anew(predictor, monkeypatch, caplog):
    monkeypatch.setattr(video_streams, "_MAX_BACKLOG", 0.1)
    camera = Camera(h264("mp4", 1000, movflags="frag_keyframe+empty_moov"))  # 1 ms of video takes 2 ms or more
    with serve(camera) as host:
        next(row for row in predictor.stream(f"http://{host}/live") if camera.connections > 1)
    assert "its frames are more than 0.1 s late" in caplog.text


def test_the_annotated_video_plays_while_it_grows_and_outlasts_a_night_without_frames():
    picture = Image.fromarray(crossing_frame(0))
    times = [0, 1, *range(12 * 3600, 12 * 3600 + 5)]
    with write_video(Path("a.mp4"), Fraction(25), is_live=True) as writer:
        for seconds in times:
            writer.add(seconds, picture)
        assert len(list(Video(Path("a.mp4")))) >= 4
    assert [frame.time for frame in Video(Path("a.mp4"))] == [0, 1, *range(3601, 3606)]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_in_the_middle_of_a_frame_leaves_whole_files(number, finder, monkeypatch):
    draw = video_detector.draw
    calls = itertools.count(1)

    def interrupted_draw(*arguments, **options):
        if next(calls) == 7:  # the frame's line has been written, and its picture has not
            signal.raise_signal(number)
        return draw(*arguments, **options)

    monkeypatch.setattr(video_detector, "draw", interrupted_draw)
    handler = signal.getsignal(number)
    with serve(Camera()) as host:
        status, output, _ = run("detect", finder, f"http://{host}/live")
    assert (status, "21 detections in 7 frames" in output) == (0, True)
    lines, annotated = lines_of(host)
    video = Video(annotated)
    assert [frame.time for frame in video] == pytest.approx([line["time"] for line in lines], abs=1e-3)
    assert (len(lines), video.damage) == (7, None)
    assert signal.getsignal(number) == handler


def test_a_disk_that_fills_ends_a_stream_with_whole_files(finder, monkeypatch):
    free = iter([2**30, 2**30, 2**20])
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=next(free)))
    with serve(Camera()) as host:
        status, _, errors = run("detect", finder, f"http://{host}/live")
    assert (status, "less than 100 MiB free" in errors) == (1, True)
    lines, annotated = lines_of(host)
    assert len(lines) == len(list(Video(annotated))) == 3


def test_two_live_sources_stop_before_the_work(finder):
    with serve(Camera()) as host:
        status, _, errors = run("detect", finder, f"http://{host}/a", f"http://{host}/b")
    assert (status, "would never run" in errors) == (1, True)
    assert not Path("detections").exists()
