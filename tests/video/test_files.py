"""Videos with an end, on the disk and over HTTP."""

import io
import json
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageSequence
from support.commands import run
from support.output_files import with_metadata
from support.videos import SIDE, crossing_corners, crossing_frame, serve, start_response, write_crossing

from roihead.data.images import ArrayImage
from roihead.data.video import Frame, Video
from roihead.export import Predictor


def true_boxes(frames):
    return [[[x, y, x + SIDE, y + SIDE] for x, y in crossing_corners(number)] for number in range(frames)]


def file_server(data, states_length=True, cut=None):
    """Serves bytes as `python -m http.server` does, with no ranges."""

    def respond(handler):
        start_response(handler, "application/octet-stream", len(data) if states_length else None)
        handler.wfile.write(data[:cut])

    return serve(respond)


@pytest.mark.parametrize("kind", [str, Path])
def test_a_file_gives_every_frame_with_its_detections(kind, predictor):
    path = kind(write_crossing("clip.mp4", 9))
    assert [detections.boxes.tolist() for detections in predictor.stream(path)] == true_boxes(9)
    for number, (frame, detections) in enumerate(predictor.stream(path, with_frames=True, score_thresh=0.85)):
        assert (frame.number, frame.time) == (number, pytest.approx(number / 25))
        np.testing.assert_allclose(frame.pixels, crossing_frame(number), atol=3)
        assert detections.boxes.tolist() == true_boxes(9)[number][:1]


def test_a_list_gives_its_own_items(predictor):
    images = [crossing_frame(number) for number in range(6)]
    pairs = list(predictor.stream(images, with_frames=True))
    assert [id(image) for image, _ in pairs] == [id(image) for image in images]
    assert [detections.boxes.tolist() for _, detections in pairs] == true_boxes(6)


def test_a_source_that_reuses_its_image_gives_each_frame_with_its_own_detections(predictor):
    images = [crossing_frame(number) for number in range(10)]

    def from_one_buffer():
        buffer = np.empty_like(images[0])
        for image in images:
            buffer[:] = image
            yield buffer

    Image.fromarray(images[0]).save("moving.png", save_all=True, append_images=list(map(Image.fromarray, images[1:])))
    with Image.open("moving.png") as animation:
        for source in from_one_buffer(), ImageSequence.Iterator(animation):
            pairs = list(predictor.stream(source, with_frames=True))
            np.testing.assert_array_equal([np.asarray(image) for image, _ in pairs], images)
            assert [detections.boxes.tolist() for _, detections in pairs] == true_boxes(10)


def test_the_pixels_of_a_rotated_frame_are_an_array_that_opencv_draws_on():
    pixels = Frame(0, 0, ArrayImage(np.rot90(crossing_frame(0)))).pixels
    assert pixels.flags.c_contiguous
    np.testing.assert_array_equal(pixels, np.rot90(crossing_frame(0)))


def test_a_folder_of_videos_says_to_name_them(finder):
    Path("clips").mkdir()
    write_crossing("clips/a.mkv", 1)
    status, _, errors = run("detect", finder, "clips")
    assert status == 1
    assert "the folder clips has no images. Videos run only if you name them, as in clips/*.mkv" in errors


@pytest.mark.filterwarnings("default")
def test_flags_that_a_video_does_not_use_are_named(finder):
    status, _, errors = run("detect", finder, write_crossing("clip.mp4", 2), "--workers", 2)
    assert status == 0
    assert "workers are for images" in errors
    assert len(Path("detections/videos/clip.jsonl").read_text().splitlines()) == 2


@pytest.mark.filterwarnings("default")
def test_save_stops_a_job_of_only_videos_and_serves_the_images_of_any_other(finder):
    clip = write_crossing("clip.mp4", 2)
    status, _, errors = run("detect", finder, clip, "--save", "csv", "voc")
    assert status == 1
    assert "--save csv voc is for images, and there are only videos" in errors
    assert not Path("detections/videos").exists()

    Image.fromarray(crossing_frame(0)).save("a.png")
    status, _, errors = run("detect", finder, clip, "a.png", "--save", "voc")
    assert status == 0
    assert "--save is for images" in errors
    assert Path("detections/voc/Annotations/a.xml").exists()


def test_a_frame_that_fills_the_limit_is_warned_of(finder):
    predictor = Predictor(with_metadata(finder, "three.onnx", max_detections=3), provider="cpu")
    with pytest.warns(UserWarning, match=r"a frame of clip\.mp4"):
        list(predictor.stream(write_crossing("clip.mp4", 1)))


def test_what_is_no_video_is_named(predictor):
    for text in ("not a video", ""):
        Path("notes.mp4").write_text(text)
        with pytest.raises(ValueError, match=r"cannot read notes\.mp4 as a video"):
            list(predictor.stream("notes.mp4"))
    with pytest.raises(FileNotFoundError, match=r"no file absent\.mp4"):
        predictor.stream("absent.mp4")
    for source in b"bytes", io.BytesIO(b"bytes"), Image.new("RGB", (8, 8)):
        with pytest.raises(TypeError, match="path or address"):
            predictor.stream(source)
    with pytest.raises(ConnectionError, match="cannot open /dev/video987: No such file"):
        list(predictor.stream(987))


@pytest.mark.parametrize("is_served", [False, True])
def test_a_cut_raises_after_the_frames_before_it(is_served, predictor):
    data = Path(write_crossing("clip.mkv")).read_bytes()
    cut = 2 * len(data) // 3
    Path("clip.mkv").write_bytes(data[:cut])
    boxes = []
    with file_server(data[:cut]) as host, pytest.raises(ValueError, match=r"cannot read the rest of .*clip\.mkv"):
        boxes.extend(
            row.boxes.tolist() for row in predictor.stream(f"http://{host}/clip.mkv" if is_served else "clip.mkv")
        )
    assert 10 < len(boxes) < 40
    assert boxes == true_boxes(len(boxes))


@pytest.mark.parametrize(
    ("name", "states_length"), [("a.mp4", True), ("a.mp4", False), ("a.ts", True), ("a.mkv", False)]
)
def test_a_served_file_loses_no_frame(name, states_length, predictor):
    data = Path(write_crossing(name, padding=32)).read_bytes()
    assert len(data) > 400_000  # far more than FFmpeg's buffer, so an MP4's index at the end is out of reach
    with file_server(data, states_length) as host:
        served = list(predictor.stream(f"http://{host}/{name}", with_frames=True))
    assert len(served) == 40
    for (frame, _), stored in zip(served, Video(Path(name)), strict=True):
        np.testing.assert_array_equal(frame.pixels, stored.pixels)


def test_detect_names_served_files_apart_and_gives_what_the_file_does(finder):
    with file_server(Path(write_crossing("clip.mp4", 5)).read_bytes()) as host:
        status, output, _ = run("detect", finder, "clip.mp4", f"http://{host}/clip.mp4?a", f"http://{host}/clip.mp4?b")
    assert (status, "15 frames" in output) == (0, True)
    texts = [Path(f"detections/videos/{stem}.jsonl").read_text() for stem in ("clip", "clip-2", "clip-3")]
    assert texts[0] == texts[1] == texts[2]
    assert [json.loads(line)["frame"] for line in texts[0].splitlines()] == list(range(5))
    assert len(list(Video(Path("detections/videos/clip-3.mp4")))) == 5


def playlist(segment):
    return f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:0.2,\n{segment}\n#EXT-X-ENDLIST\n"


def test_a_local_file_opens_no_other_file_and_no_address(predictor):
    segment = Path(write_crossing("segment.ts", 5))
    requests = []

    def respond(handler):
        requests.append(handler.path)
        start_response(handler, "video/mp2t", segment.stat().st_size)
        handler.wfile.write(segment.read_bytes())

    with serve(respond) as host:
        Path("network.m3u8").write_text(playlist(f"http://{host}/segment.ts"))
        Path("local.m3u8").write_text(playlist(segment.absolute()))
        Path("joined.mp4").write_text("ffconcat version 1.0\nfile segment.ts\n")
        for name in ("local.m3u8", "joined.mp4"):
            with av.open(name) as container:  # by itself, FFmpeg follows them
                assert len(list(container.decode(video=0))) == 5
        for name in ("network.m3u8", "local.m3u8", "joined.mp4"):
            with pytest.raises(ValueError, match="cannot read"):
                next(predictor.stream(name))
    assert requests == []


def test_an_address_opens_no_local_file(predictor):
    segment = Path(write_crossing("segment.ts", 5)).absolute()

    def respond(handler):
        if handler.path == "/moved.ts":
            handler.send_response(302)
            handler.send_header("Location", segment.as_uri())
            handler.end_headers()
            return
        playlists = {"/served.m3u8": playlist("segment.ts"), "/local.m3u8": playlist(segment.as_uri())}
        data = playlists.get(handler.path, "").encode() or segment.read_bytes()
        start_response(handler, "application/octet-stream", len(data))
        handler.wfile.write(data)

    with serve(respond) as host:
        assert [row.boxes.tolist() for row in predictor.stream(f"http://{host}/served.m3u8")] == true_boxes(5)
        for name in ("local.m3u8", "moved.ts"):
            with pytest.raises(ConnectionError, match="cannot open"):
                next(predictor.stream(f"http://{host}/{name}"))
    with pytest.raises(ValueError, match="not an RTSP or HTTP address"):
        next(predictor.stream(segment.as_uri()))
