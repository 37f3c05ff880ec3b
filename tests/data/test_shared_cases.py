"""What is read from each folder of the shared cases, against its known result."""

import json
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from support.commands import run

from roihead.data.images import open_image
from roihead.data.video import Video
from roihead.structures.bands import Bands

RED = [200, 30, 30]
CAT = ("cat", [10, 10, 30, 30])
BLOB = ("object", [10, 10, 30, 30])
BAR = ("object", [40, 5, 60, 15])

# The stems of each split's images. Any other folder has only the image `a`.
SPLITS = {
    "results-json-hides-folder": {"train": "a", "val": "b"},
    "coco-file-hides-yolo": {"train": "ab", "val": "cd"},
    "darknet-lists-ignored": {"train": "ab", "val": "c"},
    "split-names-merged": {"train": "a", "val": "b", "test": "c"},
    "coco-trainval-leak": {"train": "a", "val": "b"},
    "coco-resplit": {"train": "ab", "val": "c"},
    "labels-binary-mask": {None: "abc"},
    "labelme-quadrilateral": {None: "ab"},
}
# The objects of the last image. In any other folder, each image has one `CAT`.
OBJECTS = {
    "labels-palette-tiff": [BLOB, BAR],
    "labels-void-255": [BLOB],
    "labels-white-background": [BLOB, BAR],
    "labels-binary-mask": [BLOB, BAR],
    "labels-one-file-per-object": [BLOB, BAR],
    "labels-roboflow-semantic": [CAT, ("dog", BAR[1])],
    "coco-labelstudio-exif": [("cat", [18, 10, 38, 30])],
    "dota-upright-box": [("plane", [10, 14, 54, 34])],
    "dota-in-annotations": [("ship", CAT[1])],
    "voc-gbk": [("猫", CAT[1])],
    "voc-robndbox": [("ship", [9, 12, 31, 28])],  # 20 by 8 around 20, 20, turned by half a radian
    "yolo-nc-only": [("0", CAT[1])],
}
SKIPPED = {
    "results-json-hides-folder": ["valid/results.json"],
    "coco-file-hides-yolo": ["annotations/instances_val.json"],
    "coco-trainval-leak": ["annotations/trainval.json"],
    "yolo-masks-as-images": ["masks/a.png"],
    "voc-visualisation-folder": ["AnnotationsVisualization/a.png"],
    "voc-with-yolo-copy": ["labels/a.txt"],
}
REFUSALS = {"labels-z-stack": "5 planes", "yolo-pose-no-kpt-shape": "kpt_shape"}
UNLABELLED = ("video", "jp2", "geotiff", "ome")


@pytest.fixture
def inspect(shared):
    def inspect(name):
        status, output, errors = run("inspect", shared / "cases" / name, "--json")
        assert status == 0, errors
        return json.loads(output)

    return inspect


def objects_of(image):
    return sorted((item["class"], [round(x) for x in item["box"]]) for item in image["objects"] if not item["ignored"])


def test_each_folder_gives_its_splits_objects_and_skipped_files(shared, inspect):
    names = {path.name for path in (shared / "cases").glob("*/") if not path.name.startswith(UNLABELLED)}
    assert names >= {*SPLITS, *OBJECTS, *SKIPPED}
    for name in sorted(names - REFUSALS.keys()):
        report = inspect(f"{name}/coco_annotations/val.json" if name == "coco-file-in-subfolder" else name)
        images = sorted(report["images"], key=lambda image: Path(image["file"]).stem)
        splits = {}
        for image in images:
            splits[image["split"]] = splits.get(image["split"], "") + Path(image["file"]).stem
        assert splits == SPLITS.get(name, {images[0]["split"]: "a"}), name
        for image in images[-1:] if name in OBJECTS else images:
            assert objects_of(image) == OBJECTS.get(name, [CAT]), name
        assert report["classes"] == sorted({class_name for class_name, _ in OBJECTS.get(name, [CAT])}), name
        assert [item["file"] for item in report["skipped"]] == SKIPPED.get(name, []), name


def test_masks_marks_keypoints_and_angles(inspect):
    def column(name, key):
        return [item[key] for item in inspect(name)["images"][-1]["objects"]]

    for name in ("voc-segmentation-object", "labels-void-255", "labelme-mask-rounding"):
        assert column(name, "mask_area") == [400], name
    assert column("labelme-quadrilateral", "mask_area")[0] > 0
    assert column("coco-ignore-flag", "ignored") == [False, True]
    assert [point[2] for point in column("yolo-pose-negative", "keypoints")[0]] == [2, 0]
    assert column("voc-robndbox", "oriented_box") == [pytest.approx([20, 20, 20, 8, -28.648], abs=1e-3)]
    assert "labels/a.txt" in [note["file"] for note in inspect("yolo-duplicate-rows")["notes"]]
    assert [(image["width"], image["height"]) for image in inspect("coco-labelstudio-exif")["images"]] == [(48, 64)]


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_names_its_cause(name, shared):
    status, _, errors = run("inspect", shared / "cases" / name, "--json")
    assert status == 1
    assert REFUSALS[name] in errors


def test_the_images_have_their_colours_and_places(shared):
    cases = shared / "cases"
    paths = [path for kind in ("geotiff", "jp2", "ome") for path in cases.glob(f"{kind}-*/*") if path.suffix != ".tfw"]
    assert len(paths) == 6
    for path in paths:
        if path.parent.name == "jp2-16-bit-colour":
            image = open_image(path, Bands(value_range=(0, 10_000)))
            centre = image.values()[16, 16] / 10_000 * 255
        else:
            image = open_image(path)
            centre = image.read()[16, 16]
        assert centre.tolist() == pytest.approx(RED, abs=3), path
        if not path.parent.name.startswith("ome"):
            assert image.geo_transform().to_map(np.array([[2.0, 4.0]])).tolist() == [[500_001, 4_099_998]], path


@pytest.mark.full_size
def test_the_videos_have_their_colours_frames_and_pixel_shape(shared):
    videos = {path.name: Video(path) for path in (shared / "cases").glob("video-*/*")}
    frames = {name: [frame.pixels for frame in video] for name, video in videos.items()}
    for name, (pixels, *_) in frames.items():
        # The HLG file has its gamma on each colour, where BT.2100 and FFmpeg have it on the luminance.
        tolerance = 25 if name == "hlg.mp4" else 12
        assert pixels[len(pixels) // 2, pixels.shape[1] // 2].tolist() == pytest.approx(RED, abs=tolerance), name
    assert (len(frames["a.ogv"]), videos["a.ogv"].damage) == (5, None)
    assert videos["a.mp4"].pixel_aspect == Fraction(4, 3)
