"""`roihead detect` on georeferenced files and on videos."""

import csv
import json
import os
import signal

import av
import cv2
import numpy as np
import pytest
import rasterio
import shapely
import tifffile
from pycocotools import mask
from rasterio.features import rasterize
from support import commands
from support.commands import python, run

from roihead.data import forms
from roihead.data.drawing import draw
from roihead.data.video import Video
from roihead.export import Predictor

pytestmark = pytest.mark.filterwarnings("ignore:.*fills the limit")
PIXELS = np.random.default_rng(0).integers(256, size=(15, 20, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
PLACES = [rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 4_100_000), rasterio.Affine(0.4, 0.3, 9_000, 0.3, -0.4, 70_000)]


def georeferenced(path, transform, meaning="Area"):
    with rasterio.open(path, "w", "GTiff", 160, 120, 3, "EPSG:32633", transform, "uint8") as file:
        file.update_tags(AREA_OR_POINT=meaning)
        file.write(PIXELS.transpose(2, 0, 1))
    return path


@pytest.mark.parametrize("meaning", ["Area", "Point"])
@pytest.mark.parametrize("transform", PLACES)
def test_every_form_lands_on_the_objects_when_gdal_reads_it(transform, meaning, tmp_path, monkeypatch):
    monkeypatch.setattr(forms, "_TILE", 32)
    numbers = np.zeros((120, 160), np.uint8)
    numbers[10:50, 20:70], numbers[100:, 150:], numbers[60:65, 3:9] = 1, 2, 2
    numbers[20:30, 30:40] = 0
    shapes = [mask.encode(np.asfortranarray(numbers == number)) for number in (1, 2)]
    rows = [
        {"category_name": "=cell", "score": 0.9, "bbox": mask.toBbox(x).tolist(), "segmentation": x} for x in shapes
    ]
    place = forms.place_of(path := georeferenced(tmp_path / "a.tif", transform, meaning))

    forms.write_geojson(tmp_path / "a.geojson", rows, place)
    stored = json.loads((tmp_path / "a.geojson").read_text())
    geometries = [shapely.geometry.shape(feature["geometry"]) for feature in stored["features"]]
    assert rasterio.CRS.from_user_input(stored["crs"]["properties"]["name"]).to_epsg() == 32633
    assert (shapely.is_valid(geometries).all(), geometries[0].exterior.is_ccw) == (True, True)
    np.testing.assert_array_equal(
        rasterize(zip(geometries, (1, 2), strict=True), (120, 160), transform=transform), numbers
    )

    forms.write_labels(tmp_path / "labels.tif", rows, (120, 160), place)
    with rasterio.open(tmp_path / "labels.tif") as file:
        assert (file.crs.to_epsg(), file.transform.almost_equals(transform)) == (32633, True)
        np.testing.assert_array_equal(file.read(1), numbers)

    forms.write_table(tmp_path / "a.csv", forms.measure(path, rows, place))
    first, _ = csv.DictReader((tmp_path / "a.csv").read_text().splitlines())
    assert (first["class"], first["area"], float(first["map_area"])) == ("'=cell", "1900", pytest.approx(475))
    centre = geometries[0].centroid
    assert (float(first["map_x"]), float(first["map_y"])) == pytest.approx((centre.x, centre.y), abs=0.01)


def test_a_coordinate_system_without_a_code_is_not_taken_for_its_datums(tmp_path):
    with rasterio.open(tmp_path / "a.tif", "w", "GTiff", 9, 9, 1, "ESRI:102100", PLACES[0], "uint8"):
        pass
    assert forms.place_of(tmp_path / "a.tif").epsg in (None, 3857)


@pytest.mark.parametrize(("rotation", "mirror"), [(0, True), (90, True), (180, False), (270, False)])
def test_a_video_is_turned_and_mirrored_as_it_says(rotation, mirror, tmp_path):
    [(_, frame)] = Video(film(tmp_path / "a.mp4", 1, rotation, mirror))
    [(_, plain)] = Video(film(tmp_path / "b.mp4", 1))
    np.testing.assert_array_equal(frame, np.rot90(plain, rotation // 90)[:, :: -1 if mirror else 1])


def test_an_avis_times_rise(tmp_path):
    video = Video(film(tmp_path / "a.avi"))
    assert ([time for time, _ in video], video.damage) == (pytest.approx([i / 10 for i in range(9)]), None)


def test_detect_resumes_within_an_image_and_writes_every_form(tiny_onnx, tmp_path):
    flags = (
        georeferenced(tmp_path / "a.tif", PLACES[0]),
        "--tile",
        48,
        "--draw-thresh",
        0,
        "--save",
        "csv",
        "labels",
        "geojson",
    )
    assert run("detect", tiny_onnx, *flags, "-o", tmp_path / "whole")[0] == 0
    script = """
import signal
from roihead import cli
from roihead.export import Predictor
run, tiles = Predictor._run, []
def counted(self, frames, form):
    if len(tiles) == 8 and "--resume" not in sys.argv:
        signal.raise_signal(signal.SIGKILL)
    tiles.extend(frames)
    return run(self, frames, form)
Predictor._run = counted
print(cli.main(), len(tiles))
"""
    command = "detect", tiny_onnx, *flags, "-o", tmp_path / "out"
    assert python(script, *command, without=["torch"]).returncode == -signal.SIGKILL
    assert python(script, *command, "--resume", without=["torch"]).stdout.split()[-2:] == ["0", "4"]
    whole, out = (
        {str(x.relative_to(root)): x.read_bytes() for x in root.rglob("*.*")}
        for root in (tmp_path / "whole", tmp_path / "out")
    )
    assert whole == out
    assert set(out) == {"results.json", "objects.csv", "pictures/a.jpg", "labels/a.tif", "geojson/a.geojson"}
    assert tifffile.imread(tmp_path / "out/labels/a.tif").any()


def test_a_huge_image_gets_an_overview(tmp_path):
    row = {"category_id": 1, "category_name": "a", "score": 1, "bbox": [12000, 30, 600, 30]}
    picture = draw(np.zeros((90, 18000, 1), np.uint8), [row] * 301, {1: 1})
    assert (picture.size, picture.getbbox()) == ((6000, 30), (4000, 10, 4201, 21))


def film(path, frames=9, rotation=0, mirror=False, **options):
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream("libx264", 10, {"g": "3"}, width=160, height=120)
        if rotation or mirror:
            stream.set_display_rotation(rotation, hflip=mirror)
        for index in range(frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(PIXELS, 7 * index, 1), "rgb24")))
        container.mux(stream.encode())
    return path


def lines_of(folder):
    return [json.loads(line) for line in (folder / "videos" / "a.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("rotation", [0, 90])
def test_a_videos_frames_give_what_their_arrays_do(rotation, tiny_onnx, tmp_path):
    assert run("detect", tiny_onnx, film(tmp_path / "a.mp4", rotation=rotation), "-o", tmp_path)[0] == 0
    frames, predictor = [pixels for _, pixels in Video(tmp_path / "a.mp4")], Predictor(tiny_onnx)
    upright = cv2.VideoCapture(str(tmp_path / "a.mp4")).read()[1][:, :, ::-1]
    assert np.abs(frames[0].astype(int) - upright).mean() < 3
    for index, (line, frame) in enumerate(zip(lines_of(tmp_path), frames, strict=True)):
        assert (line["frame"], line["time"]) == (index, pytest.approx(index / 10))
        np.testing.assert_allclose(
            [row["score"] for row in line["detections"]], predictor([frame])[0]["scores"], atol=1e-5
        )
    times, drawn = zip(*Video(tmp_path / "videos" / "a.mp4"), strict=True)
    assert (times, drawn[0].shape[0] > drawn[0].shape[1]) == (pytest.approx([i / 10 for i in range(9)]), bool(rotation))


@pytest.mark.parametrize(("stored", "white"), [("gray16le", 4080), ("gray12le", 4080), ("gray12le", None)])
def test_a_deep_video_keeps_its_depth_and_takes_a_range(stored, white, tiny_onnx, tmp_path):
    grey = PIXELS[:, :, 0].astype(np.uint16) * 16
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("ffv1", 10, width=160, height=120, pix_fmt=stored)
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(grey, stored)), *stream.encode()])
    flags = ("--range", f"0,{white}") if white else ()
    assert run("detect", tiny_onnx, tmp_path / "a.mkv", *flags, "-o", tmp_path)[0] == 0
    [expected], [line] = Predictor(tiny_onnx, value_range=(0, white or 4095))([grey]), lines_of(tmp_path)
    np.testing.assert_allclose([row["score"] for row in line["detections"]], expected["scores"], atol=1e-4)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_a_video_that_is_cut_short_keeps_its_first_frames(name, tiny_onnx, tmp_path):
    path = film(tmp_path / name, 30, **({"movflags": "faststart"} if name == "a.mp4" else {}))
    os.truncate(path, path.stat().st_size * 2 // 3)
    status, _, errors = run("detect", tiny_onnx, path, "-o", tmp_path)
    assert (status, "before its damage" in errors) == (1, True)
    assert 9 < len(lines_of(tmp_path)) == len(list(Video(tmp_path / "videos" / "a.mp4"))) < 30


def test_a_video_resumes_and_names_its_extra(tiny_onnx, tmp_path, monkeypatch):
    path, detect, seen = film(tmp_path / "a.mp4"), Predictor._detect, []
    assert run("detect", tiny_onnx, path, "-o", tmp_path / "whole")[0] == 0
    monkeypatch.setattr(
        Predictor, "_detect", lambda self, x: detect(self, x) if seen.extend(x) or len(seen) != 8 else int("a failure")
    )
    assert run("detect", tiny_onnx, path, "-o", tmp_path / "out")[0] == 1
    with open(tmp_path / "out/videos/a.jsonl", "a") as file:
        file.write('{"frame": 4, "ti')
    assert run("detect", tiny_onnx, path, "-o", tmp_path / "out", "--resume")[0] == 0
    assert (len(seen), lines_of(tmp_path / "out")) == (8 + 1 + 5, lines_of(tmp_path / "whole"))
    assert len(list(Video(tmp_path / "out/videos/a.mp4"))) == 9
    assert (
        "pip install 'roihead[video]'"
        in commands.roihead("detect", tiny_onnx, path, "-o", tmp_path, without=["av"]).stderr
    )


@pytest.mark.full_size
def test_memory_stays_flat_over_ten_times_the_frames(tiny_onnx, tmp_path):
    script = "from roihead import cli; cli.main(); print(*(x for x in open('/proc/self/status') if 'VmHWM' in x))"
    peaks = [
        int(python(script, "detect", tiny_onnx, film(tmp_path / "a.mp4", n), "-o", tmp_path).stdout.split()[-2])
        for n in (150, 1500)
    ]
    print(peaks)
    assert peaks[1] < 1.1 * peaks[0]
