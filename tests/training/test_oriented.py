"""From oriented labels to a trained file, and what the commands make of that."""

import json
from unittest import mock

import numpy as np
import onnx
import pytest
import shapely
import torch
from PIL import Image, ImageDraw
from pycocotools import mask
from support.commands import assert_builds, run
from support.compare import assert_same_detections
from support.datasets import put
from support.mosaics import stretched_copy
from support.null_cuda import assert_stays_on_the_gpu

import roihead
from roihead import rotated
from roihead.data.labels import read_labels
from roihead.evaluation.metrics import Scores, match
from roihead.export import Predictor, export_onnx, load_model
from roihead.inference.tiles import Grid, detect_in_tiles
from roihead.structures.annotations import Example, Object
from roihead.training.batches import flipped, turned_by
from roihead.training.crops import Crops

FACTORY, NAME = "support.runs:upright_detector", "tall ship/1"
BAR = [40, 30, 44, 12, 30]


def painted(boxes, size=(64, 128)):
    image = Image.new("RGB", size[::-1])
    for corners in rotated.to_corners(boxes):
        ImageDraw.Draw(image).polygon((corners - 0.5).ravel().tolist(), "white")
    return np.array(image)


def bars(seed):
    low, high = [[24, 24, 30, 10, -90], [88, 24, 30, 10, -90]], [[40, 40, 40, 14, 90], [104, 40, 40, 14, 90]]
    return np.random.default_rng(seed).uniform(low, high)


def dota_lines(boxes, name=NAME):
    return "".join(
        f"{' '.join(f'{n:.3f}' for n in corners.ravel())} {name} 0\n" for corners in rotated.to_corners(boxes)
    )


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("oriented")
    for seed in range(16):
        split = root / "data" / ("val" if seed < 4 else "train")
        put(split / "images" / f"{seed}.png", painted(bars(seed)))
        put(split / "labelTxt" / f"{seed}.txt", f"imagesource:x\r\ngsd:null\r\n{dota_lines(bars(seed))}")
    status, output, errors = run(
        "train", root / "data", "--oriented", "--model", FACTORY, "--steps", 250, "--lr", 0.004, "-o", root
    )
    assert (status, errors, "for oriented boxes" in output) == (0, "", True)
    return root / "model.onnx", root / "data"


def test_a_run_learns_the_angles_and_its_file_agrees_and_says_so(trained):
    model, data = trained
    assert roihead.evaluate(model, data)["ap50"]["bbox"] > 0.7
    assert json.loads(onnx.load(model).metadata_props[0].value)["format"] == 2
    status, output, _ = run(
        "verify", model, data / "val", "--model", FACTORY, "--weights", model.with_name("checkpoint.pth")
    )
    assert (status, "worst angle" in output) == (0, True)


def test_it_builds_an_engine_and_stays_on_the_gpu(trained):
    assert_builds(trained[0], "python", op="oriented_roi_align")
    assert_stays_on_the_gpu(trained[0])


@pytest.mark.full_size
def test_its_aotinductor_package_finds_the_same(trained, tmp_path):
    weights, images = trained[0].with_name("checkpoint.pth"), [painted(bars(seed)) for seed in range(3)]
    assert run("export", FACTORY, "--weights", weights, "--aoti", "-o", tmp_path / "m.pt2")[0] == 0
    assert_same_detections(Predictor(tmp_path / "m.pt2")(images), Predictor(trained[0])(images))


def test_detect_writes_corners_as_geojson_and_for_dota(trained, tmp_path):
    put(tmp_path / "a b.png", np.vstack([painted(bars(seed)) for seed in range(4)]))
    flags = "--save", "geojson", "dota", "csv", "labels", "--tile", 64, "--overlap", 0.7, "--draw-thresh", 0.1
    assert run("detect", trained[0], tmp_path / "a b.png", *flags, "-o", tmp_path / "out")[0] == 0
    best = json.loads((tmp_path / "out" / "results.json").read_text())[0]
    truth = np.vstack([bars(seed) + np.array([0, 64 * seed, 0, 0, 0]) for seed in range(4)])
    assert rotated.overlaps([best["bbox"]], truth).max() > 0.5
    outline = shapely.Polygon(rotated.to_corners(best["bbox"]))
    feature = json.loads((tmp_path / "out" / "geojson" / "a b.geojson").read_text())["features"][0]
    assert shapely.geometry.shape(feature["geometry"]).hausdorff_distance(outline) < 1e-6
    name, score, *corners = (tmp_path / "out" / "dota" / "Task1_tall%20ship%2F1.txt").read_text().split("\n")[0].split()
    assert (name, float(score)) == ("a%20b", pytest.approx(best["score"], abs=1e-5))
    assert shapely.Polygon(np.reshape(corners, (4, 2)).astype(float)).hausdorff_distance(outline) < 0.02
    assert (np.array(Image.open(tmp_path / "out" / "labels" / "a b.tif")) == 1).sum() == pytest.approx(
        outline.area, 0.1
    )


@pytest.mark.full_size
def test_a_file_that_takes_frames_in_half_precision(trained, tmp_path):
    model, path = load_model(FACTORY, trained[0].with_name("checkpoint.pth")), tmp_path / "m.onnx"
    export_onnx(model, path, input="frames", half=True)
    frame = np.array(Image.fromarray(painted(bars(0))).resize((301, 147)))
    [found], [expected] = Predictor(path)([frame]), Predictor(trained[0])([frame])
    assert rotated.overlaps(expected["boxes"][:2], found["boxes"]).max(1).min() > 0.97
    assert_builds(path, "python", op="oriented_detections")
    assert_stays_on_the_gpu(path)


def test_every_format_gives_the_same_rectangle(tmp_path):
    corners, image = rotated.to_corners(BAR), painted([BAR])
    runs = mask.encode(np.asfortranarray(image[:, :, 0] > 0))
    coco = {"images": [{"id": 1, "file_name": "a.png"}], "categories": [{"id": 1, "name": "bar"}]}
    annotations = {
        "detectron2": {"bbox": BAR},
        "CVAT": {"bbox": [18, 24, 44, 12], "attributes": {"occluded": False, "rotation": 330}},
        "polygon": {"segmentation": [corners.ravel().tolist()]},
        "mask": {"segmentation": runs | {"counts": runs["counts"].decode()}},
    }
    layouts = {
        name: {"a.json": coco | {"annotations": [own | {"image_id": 1, "category_id": 1}]}}
        for name, own in annotations.items()
    }
    layouts["DOTA"] = {"a.txt": "\ufeff" + dota_lines([BAR], "bar").replace(" ", "\t") + "\n"}
    layouts["YOLO"] = {"a.txt": " ".join(map(str, [0, *(corners / [128, 64]).ravel()])), "classes.txt": "bar"}
    shape = {"label": "bar", "shape_type": "rotation", "points": corners.tolist()}
    layouts["X-AnyLabeling"] = {"a.json": {"shapes": [shape], "imagePath": "a.png"}}
    layouts["CVAT's VOC"] = {
        "a.xml": "<annotation><object><name>bar</name>"
        "<bndbox><xmin>18</xmin><ymin>24</ymin><xmax>62</xmax><ymax>36</ymax></bndbox>"
        "<attributes><attribute><name>rotation</name><value>330.0</value></attribute></attributes></object></annotation>"
    }
    for name, files in layouts.items():
        for file, content in (files | {"a.png": image}).items():
            put(tmp_path / name / file, content)
        [item] = read_labels(tmp_path / name).objects()
        assert (item.name, item.oriented().rectangle) == (
            "bar",
            pytest.approx(BAR, abs=2.5 if name == "mask" else 0.01),
        )
    put(tmp_path / "DOTA" / "a.txt", dota_lines([BAR], "bar") + "1 2 3 4 5 6 bar 0")
    with pytest.raises(ValueError, match=r"line 2 of .*a\.txt cannot be read"):
        read_labels(tmp_path / "DOTA")


def test_other_copies_of_the_labels_are_left_alone(tmp_path):
    """DOTA comes with upright ones, and Ultralytics keeps those that it converted."""
    turned = " ".join(map(str, [0, *(rotated.to_corners(BAR) / [128, 64]).ravel()]))
    for split in ("train", "val"):
        for file, content in {
            f"dota/{split}/images/a.png": painted([BAR]),
            f"dota/{split}/labelTxt-v1.5/DOTA-v1.5_{split}/a.txt": dota_lines([BAR]),
            f"dota/{split}/labelTxt-v1.5/DOTA-v1.5_{split}_hbb/a.txt": dota_lines([[40, 30, 44, 32, 0]]),
            f"yolo/images/{split}/a.png": painted([BAR]),
            f"yolo/labels/{split}/a.txt": turned,
            f"yolo/labels/{split}_original/a.txt": dota_lines([BAR]),
            "yolo/data.yaml": "train: images/train\nval: images/val\nnames: [bar]",
        }.items():
            put(tmp_path / file, content)
    for name in ("dota", "yolo"):
        labels = read_labels(tmp_path / name)
        np.testing.assert_allclose([item.oriented().rectangle for item in labels.objects()], [BAR] * 2, atol=0.01)
        assert not labels.left_out


def test_flips_turns_and_crops_keep_the_box_on_the_object():
    image = torch.tensor(painted([BAR])).permute(2, 0, 1) / 255
    target = {"boxes": torch.tensor([BAR]).float(), "labels": torch.ones(1).long(), "ignore_boxes": torch.zeros(0, 4)}
    moved = [flipped(image, target, 0, []), flipped(image, target, 1, []), turned_by(image, target, 20.0)]
    crop = Crops(64, True)(Example("", (64, 128), [Object("a", ()).with_rectangle(BAR)]), 0, 40)
    for pixels, own in [*moved, (image[:, :, 40:104], {"boxes": [crop.objects[0].rectangle]})]:
        around = rotated.from_corners((pixels[0] > 0.5).nonzero().flip(1) + 0.5)
        assert rotated.overlaps([around], own["boxes"]) > 0.8


def test_an_object_that_two_tiles_cut_is_joined():
    whole, grid = np.array([64, 32, 90, 10, 20]), Grid((64, 128), 64, 8)
    seen = [rotated.cut(whole - [left, 0, 0, 0, 0], 64, 64) for left in grid.lefts]
    found = iter({"boxes": np.float32([box]), "scores": np.ones(1), "labels": np.ones(1)} for box in seen)
    merged = detect_in_tiles(painted([whole]), grid, lambda _: [next(found)], {"boxes": "oriented"}, 1)
    np.testing.assert_allclose(merged["boxes"], [whole], atol=0.01)


@pytest.mark.parametrize("angle", [45, -30, 70])
def test_long_objects_side_by_side_stay_apart_in_tiles(angle):
    """The upright boxes around two neighbours are nearly the same."""
    sin, cos = np.sin(np.radians(angle)), np.cos(np.radians(angle))
    steps = (np.indices((41, 9)).reshape(2, -1).T - [20, 4]) * [28, 170]
    ships = np.array([[*centre, 160, 24, angle] for centre in steps @ [[sin, cos], [cos, -sin]] + 400])
    ships = ships[(np.abs(rotated.enclosing_boxes(ships) - 400) < 400).all(1)]
    grid, found = Grid((800, 800), 256, 0.2), []
    for top, left in map(grid.corner, range(len(grid))):
        parts = (shapely.Polygon(x) & shapely.box(0, 0, 256, 256) for x in rotated.to_corners(ships) - [left, top])
        boxes = np.float32([rotated.from_corners(np.array(x.exterior.coords)) for x in parts if x.area > 400])
        found.append({"boxes": boxes.reshape(-1, 5), "scores": np.ones(len(boxes)), "labels": np.ones(len(boxes))})
    merged = detect_in_tiles(np.indices(grid.size).T, grid, lambda _: [found.pop(0)], {"boxes": "oriented"}, 1)
    assert len(merged["boxes"]) == len(ships)
    assert rotated.overlaps(ships, merged["boxes"]).max(1).min() > 0.9


def test_ap_goes_by_rotated_iou_in_any_form():
    def ap(box):
        rows = [{"category_name": "a", "score": 1, "bbox": box}]
        return Scores(
            [match([Object("a", ()).with_rectangle([9, 9, 10, 10, 45])], rows, (20, 20), ["bbox"], True)]
        ).ap()

    # A square and the same one turned by 45 degrees have an IoU of 0.707, which passes five of the ten thresholds.
    assert [ap(box)["bbox"] for box in ([9, 9, 10, 10, -1035], [9, 9, 10, 10, 0], [4, 4, 10, 10])] == [1, 0.5, 0.5]


@pytest.mark.parametrize(
    ("angles", "flags", "turns"),
    [([0, 90, 30], [], 0), ([0, 90, 30], ["--rotation", 10], 10), ([0, 20, 30], [], 180), ([0, 0, 90], [], 180)],
)
def test_images_are_not_turned_by_default_if_most_rectangles_are_upright(angles, flags, turns, tmp_path):
    boxes = [[24 + 40 * place, 32, 30, 10, angle] for place, angle in enumerate(angles)]
    for split in ("train", "val"):
        put(tmp_path / "data" / split / "images" / "a.png", painted(boxes))
        put(tmp_path / "data" / split / "labelTxt" / "a.txt", dota_lines(boxes))
    with mock.patch("roihead.training.job.Trainer", side_effect=ValueError("planned")):
        _, output, errors = run("train", tmp_path / "data", "--oriented", "--model", FACTORY, *flags, "-o", tmp_path)
    said = f"turns of up to {turns} degrees" if turns else "67% of the rectangles are exactly upright"
    assert ("planned" in errors, said in output, "turns of" in output) == (True, True, bool(turns))


@pytest.mark.full_size
@pytest.mark.parametrize("shape", ["round", "stretched"])
def test_on_the_nuclei_it_beats_upright_boxes_and_keeps_its_ap(shape, shared, tmp_path, request):
    data, half = shared / "data" / "nuclei", tmp_path / "half.onnx"
    if shape == "stretched":
        data = stretched_copy(data, tmp_path / "data")
    in_torch = roihead.train(data, tmp_path / "a", model="timm:resnet18.a1_in1k", oriented=True)["bbox"]
    roihead.train(data, tmp_path / "b", model="timm:resnet18.a1_in1k")
    assert run("export", tmp_path / "a" / "checkpoint.pth", "--half", "-o", half)[0] == 0
    files = tmp_path / "a" / "model.onnx", half, tmp_path / "b" / "model.onnx"
    own, in_half, upright = (roihead.evaluate(path, data, oriented=True)["ap"]["bbox"] for path in files)
    print(f"rotated AP: {in_torch:.4f} in torch, {own:.4f} and {in_half:.4f} exported, {upright:.4f} upright")
    assert (own, in_half) == (pytest.approx(in_torch, abs=0.002), pytest.approx(in_torch, abs=0.005))
    if shape == "round":
        request.applymarker(pytest.mark.xfail(reason="the angle of a round nucleus of 15 pixels is mostly noise"))
    assert own > upright + 0.03
