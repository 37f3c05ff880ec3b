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
from support.commands import peak_memory, python, run
from support.datasets import detections_of
from support.onnx_models import watch_batches
from support.output_files import PIXELS, files_in, write_film

from roihead.data.drawing import draw
from roihead.data.images import ArrayImage, open_image
from roihead.data.images.geo import read_geo_transform
from roihead.data.video import Video
from roihead.data.writers import WRITERS, ImageResult, WriterSettings
from roihead.export import Predictor

pytestmark = pytest.mark.filterwarnings("ignore:.*fills the limit")
TRANSFORMS = [rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 4_100_000), rasterio.Affine(0.4, 0.3, 9_000, 0.3, -0.4, 70_000)]


def georeferenced(path, transform, meaning="Area"):
    with rasterio.open(path, "w", "GTiff", 160, 120, 3, "EPSG:32633", transform, "uint8") as file:
        file.update_tags(AREA_OR_POINT=meaning)
        file.write(PIXELS.transpose(2, 0, 1))
    return path


@pytest.mark.parametrize("meaning", ["Area", "Point"])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_every_form_lands_on_the_objects_when_gdal_reads_it(transform, meaning, tmp_path, monkeypatch):
    monkeypatch.setattr("roihead.data.writers.label_image._TILE_SIDE", 32)
    numbers = np.zeros((120, 160), np.uint8)
    numbers[10:50, 20:70] = 1
    numbers[20:30, 30:40] = 0  # a hole
    numbers[100:, 150:] = 2
    numbers[60:65, 3:9] = 2
    masks = [mask.encode(np.asfortranarray(numbers == number)) for number in (1, 2)]
    results = [{"category_id": 0, "score": 0.9, "bbox": mask.toBbox(rle), "segmentation": rle} for rle in masks]
    detections = detections_of(results, ["=cell"])
    path = georeferenced(tmp_path / "a.tif", transform, meaning)
    settings = WriterSettings(categories={})

    WRITERS["geojson"](settings).write(tmp_path / "a.geojson", open_image(path), detections)
    stored = json.loads((tmp_path / "a.geojson").read_text())
    geometries = [shapely.geometry.shape(feature["geometry"]) for feature in stored["features"]]
    assert rasterio.CRS.from_user_input(stored["crs"]["properties"]["name"]).to_epsg() == 32633
    assert shapely.is_valid(geometries).all()
    assert geometries[0].exterior.is_ccw
    painted = rasterize(zip(geometries, (1, 2), strict=True), (120, 160), transform=transform)
    np.testing.assert_array_equal(painted, numbers)

    WRITERS["labels"](settings).write(tmp_path / "labels.tif", open_image(path), detections)
    with rasterio.open(tmp_path / "labels.tif") as file:
        assert file.crs.to_epsg() == 32633
        assert file.transform.almost_equals(transform)
        np.testing.assert_array_equal(file.read(1), numbers)

    WRITERS["csv"](settings).write(tmp_path, [ImageResult(path, 1, "a", detections)])
    first, _ = csv.DictReader((tmp_path / "objects.csv").read_text().splitlines())
    assert first["class"] == "'=cell"
    assert first["area"] == "1900"
    assert float(first["map_area"]) == pytest.approx(475)
    centre = geometries[0].centroid
    assert (float(first["map_x"]), float(first["map_y"])) == pytest.approx((centre.x, centre.y), abs=0.01)


def test_a_coordinate_system_without_a_code_is_not_taken_for_its_datums(tmp_path):
    with rasterio.open(tmp_path / "a.tif", "w", "GTiff", 9, 9, 1, "ESRI:102100", TRANSFORMS[0], "uint8"):
        pass
    assert read_geo_transform(tmp_path / "a.tif").epsg in (None, 3857)


@pytest.mark.parametrize(("rotation", "mirror"), [(0, True), (90, True), (180, False), (270, False)])
def test_a_video_is_turned_and_mirrored_as_it_says(rotation, mirror, tmp_path):
    [frame] = Video(write_film(tmp_path / "a.mp4", 1, rotation, mirror))
    [plain] = Video(write_film(tmp_path / "b.mp4", 1))
    expected = np.rot90(plain.image.read(), rotation // 90)
    if mirror:
        expected = expected[:, ::-1]
    np.testing.assert_array_equal(frame.image.read(), expected)


def test_an_avis_times_rise(tmp_path):
    video = Video(write_film(tmp_path / "a.avi"))
    assert [frame.time for frame in video] == pytest.approx([index / 10 for index in range(9)])
    assert video.damage is None


def run_counting_images(*command, kill_after=None):
    """Runs a command without torch. Its last word of output is how many images went through ONNX Runtime."""
    script = f"""
import signal, onnxruntime
from roihead import cli
run = onnxruntime.InferenceSession.run
count = 0
def counted_run(self, outputs, inputs):
    global count
    if count == {kill_after}:
        signal.raise_signal(signal.SIGKILL)
    count += len(inputs["images"])
    return run(self, outputs, inputs)
onnxruntime.InferenceSession.run = counted_run
assert cli.main() == 0
print(count)
"""
    return python(script, *command, without=["torch"])


def test_detect_resumes_within_an_image_and_writes_every_form(tiny_onnx, tmp_path):
    image = georeferenced(tmp_path / "a.tif", TRANSFORMS[0])
    command = "detect", tiny_onnx, image, "--tile", 48, "--draw-thresh", 0, "--save", "csv", "labels", "geojson"
    assert run(*command, "-o", tmp_path / "whole")[0] == 0
    assert run_counting_images(*command, "-o", tmp_path / "out", kill_after=8).returncode == -signal.SIGKILL
    resumed = run_counting_images(*command, "-o", tmp_path / "out", "--resume")
    assert resumed.stdout.split()[-1] == "4"  # of 12 tiles
    files = files_in(tmp_path / "out")
    assert files == files_in(tmp_path / "whole")
    assert set(files) == {"results.json", "objects.csv", "pictures/a.jpg", "labels/a.tif", "geojson/a.geojson"}
    assert tifffile.imread(tmp_path / "out/labels/a.tif").any()


def test_a_huge_image_gets_an_overview():
    result = {"category_id": 0, "score": 1, "bbox": [12000, 30, 60, 30]}
    picture = draw(ArrayImage(np.zeros((90, 18000, 1), np.uint8)), detections_of([result] * 301))
    assert picture.size == (6000, 30)
    assert picture.crop((1000, 0, 5000, 30)).getbbox() == (3000, 10, 3020, 20)  # a corner has the count


def lines_of(folder):
    return [json.loads(line) for line in (folder / "videos" / "a.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("rotation", [0, 90])
def test_a_videos_frames_give_what_their_arrays_do(rotation, tiny_onnx, tmp_path):
    assert run("detect", tiny_onnx, write_film(tmp_path / "a.mp4", rotation=rotation), "-o", tmp_path)[0] == 0
    frames = [frame.image.read() for frame in Video(tmp_path / "a.mp4")]
    predictor = Predictor(tiny_onnx)
    upright = cv2.VideoCapture(str(tmp_path / "a.mp4")).read()[1][:, :, ::-1]
    assert np.abs(frames[0].astype(int) - upright).mean() < 3
    for index, (line, frame) in enumerate(zip(lines_of(tmp_path), frames, strict=True)):
        assert line["frame"] == index
        assert line["time"] == pytest.approx(index / 10)
        np.testing.assert_allclose(
            [row["score"] for row in line["detections"]], predictor([frame])[0]["scores"], atol=1e-5
        )
    annotated = list(Video(tmp_path / "videos" / "a.mp4"))
    assert [frame.time for frame in annotated] == pytest.approx([index / 10 for index in range(9)])
    height, width = annotated[0].image.size
    assert (height > width) == (rotation == 90)


@pytest.mark.parametrize(("stored", "white"), [("gray16le", 4080), ("gray12le", 4080), ("gray12le", None)])
def test_a_deep_video_keeps_its_depth_and_takes_a_range(stored, white, tiny_onnx, tmp_path):
    grey = PIXELS[:, :, 0].astype(np.uint16) * 16
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("ffv1", 10, width=160, height=120, pix_fmt=stored)
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(grey, stored)), *stream.encode()])
    flags = ("--range", f"0,{white}") if white else ()
    assert run("detect", tiny_onnx, tmp_path / "a.mkv", *flags, "-o", tmp_path)[0] == 0
    expected = Predictor(tiny_onnx, value_range=(0, white or 4095))(grey)
    [line] = lines_of(tmp_path)
    np.testing.assert_allclose([row["score"] for row in line["detections"]], expected["scores"], atol=1e-4)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_a_video_that_is_cut_short_keeps_its_first_frames(name, tiny_onnx, tmp_path):
    path = write_film(tmp_path / name, 30, **({"movflags": "faststart"} if name == "a.mp4" else {}))
    os.truncate(path, path.stat().st_size * 2 // 3)
    status, _, errors = run("detect", tiny_onnx, path, "-o", tmp_path)
    assert status == 1
    assert "before its damage" in errors
    assert 9 < len(lines_of(tmp_path)) == len(list(Video(tmp_path / "videos" / "a.mp4"))) < 30


def test_a_video_resumes_after_a_failure(tiny_onnx, tmp_path, monkeypatch):
    command = "detect", tiny_onnx, write_film(tmp_path / "a.mp4")
    assert run(*command, "-o", tmp_path / "whole")[0] == 0
    batch_sizes = []

    def fail_in_the_second_batch(batch_size):
        batch_sizes.append(batch_size)
        if len(batch_sizes) == 2:
            raise RuntimeError("a failure")

    watch_batches(monkeypatch, fail_in_the_second_batch)
    assert run(*command, "-o", tmp_path / "out")[0] == 1
    with open(tmp_path / "out/videos/a.jsonl", "a") as file:
        file.write('{"frame": 4, "ti')
    batch_count = len(batch_sizes)
    assert run(*command, "-o", tmp_path / "out", "--resume")[0] == 0
    assert sum(batch_sizes[batch_count:]) == 5  # of 9 frames
    assert lines_of(tmp_path / "out") == lines_of(tmp_path / "whole")
    assert len(list(Video(tmp_path / "out/videos/a.mp4"))) == 9


def test_a_video_resumes_after_a_kill(tiny_onnx, tmp_path):
    command = "detect", tiny_onnx, write_film(tmp_path / "a.mp4", 20)
    assert run(*command, "-o", tmp_path / "whole")[0] == 0
    assert run_counting_images(*command, "-o", tmp_path / "out", kill_after=12).returncode == -signal.SIGKILL
    resumed = run_counting_images(*command, "-o", tmp_path / "out", "--resume")
    # The kill may come before the last batch that ran has been recorded.
    assert 8 <= int(resumed.stdout.split()[-1]) <= 12
    assert lines_of(tmp_path / "out") == lines_of(tmp_path / "whole")
    assert len(list(Video(tmp_path / "out/videos/a.mp4"))) == 20
    assert not (tmp_path / "out/unfinished.sqlite").exists()


def test_a_video_names_its_extra(tiny_onnx, tmp_path):
    result = commands.roihead("detect", tiny_onnx, write_film(tmp_path / "a.mp4"), "-o", tmp_path, without=["av"])
    assert "pip install av" in result.stderr


@pytest.mark.full_size
def test_memory_stays_flat_over_ten_times_the_frames(tiny_onnx, tmp_path):
    _, short_peak = peak_memory("detect", tiny_onnx, write_film(tmp_path / "a.mp4", 150), "-o", tmp_path)
    _, long_peak = peak_memory("detect", tiny_onnx, write_film(tmp_path / "a.mp4", 1500), "-o", tmp_path)
    print(short_peak, long_peak)
    assert long_peak < 1.1 * short_peak
