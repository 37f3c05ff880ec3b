"""From oriented labels to a trained file, and what the commands make of that."""

import json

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
from support.null_cuda import assert_stays_on_the_gpu

import roihead
from roihead import rotated
from roihead.data.images import ArrayImage
from roihead.data.labels import read_dataset
from roihead.evaluation.evaluator import Evaluator
from roihead.export import Predictor, export_onnx, load_model
from roihead.inference.tiles import Grid, detect_in_tiles
from roihead.structures import Detections
from roihead.structures.annotation import Annotation
from roihead.structures.dataset import Sample, annotations_of
from roihead.training.augmentation import flip, rotate
from roihead.training.config import TrainConfig
from roihead.training.crops import Cropper
from roihead.training.prepare import prepare_run

FACTORY = "support.runs:upright_detector"
RECIPE = "--steps", 250, "--lr", 0.004, "--amp", "float32"
NAME = "tall ship/1"
KINDS = {"boxes": "oriented", "ignore_boxes": "boxes"}
BAR = [40, 30, 44, 12, 30]


def painted(boxes, size=(64, 128)):
    image = Image.new("RGB", size[::-1])
    for corners in rotated.to_corners(boxes):
        ImageDraw.Draw(image).polygon((corners - 0.5).ravel().tolist(), "white")
    return np.array(image)


def bars(seed):
    low = [[24, 24, 30, 10, -90], [88, 24, 30, 10, -90]]
    high = [[40, 40, 40, 14, 90], [104, 40, 40, 14, 90]]
    return np.random.default_rng(seed).uniform(low, high)


def dota_lines(boxes, name=NAME):
    text = ""
    for corners in rotated.to_corners(boxes):
        numbers = " ".join(f"{number:.3f}" for number in corners.ravel())
        text += f"{numbers} {name} 0\n"
    return text


def oriented_detections(boxes):
    count = len(boxes)
    columns = {"boxes": np.float32(boxes).reshape(-1, 5), "scores": np.ones(count), "labels": np.ones(count, int)}
    return Detections(columns, KINDS)


def sample_with(box, size):
    return Sample("", size, [Annotation("a", ()).with_oriented_box(box)])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("oriented")
    for seed in range(16):
        split = root / "data" / ("val" if seed < 4 else "train")
        put(split / "images" / f"{seed}.png", painted(bars(seed)))
        put(split / "labelTxt" / f"{seed}.txt", f"imagesource:x\r\ngsd:null\r\n{dota_lines(bars(seed))}")
    status, output, errors = run("train", root / "data", "--oriented", "--model", FACTORY, *RECIPE, "-o", root)
    assert (status, errors) == (0, "")
    assert "for oriented boxes" in output
    return root / "model.onnx", root / "data"


def test_a_run_learns_the_angles_and_its_file_agrees_and_says_so(trained):
    model, data = trained
    assert roihead.evaluate(model, data)["ap50"]["bbox"] > 0.7
    assert json.loads(onnx.load(model).metadata_props[0].value)["format"] == 2
    status, output, _ = run(
        "verify", model, data / "val", "--model", FACTORY, "--weights", model.with_name("checkpoint.pth")
    )
    assert status == 0
    assert "worst angle" in output


def test_it_builds_an_engine_and_stays_on_the_gpu(trained):
    assert_builds(trained[0], "python", op="oriented_roi_align")
    assert_stays_on_the_gpu(trained[0])


@pytest.mark.full_size
def test_its_aotinductor_package_finds_the_same(trained, tmp_path):
    weights = trained[0].with_name("checkpoint.pth")
    images = [painted(bars(seed)) for seed in range(3)]
    assert run("export", FACTORY, "--weights", weights, "--aoti", "-o", tmp_path / "m.pt2")[0] == 0
    assert_same_detections(Predictor(tmp_path / "m.pt2")(images), Predictor(trained[0])(images))


def test_detect_writes_corners_as_geojson_and_for_dota(trained, tmp_path):
    put(tmp_path / "a b.png", np.vstack([painted(bars(seed)) for seed in range(4)]))
    flags = "--save", "geojson", "dota", "csv", "labels", "--tile", 64, "--overlap", 0.7, "--draw-thresh", 0.1
    assert run("detect", trained[0], tmp_path / "a b.png", *flags, "-o", tmp_path / "out")[0] == 0
    best = json.loads((tmp_path / "out" / "results.json").read_text())[0]
    truth = np.vstack([bars(seed) + np.array([0, 64 * seed, 0, 0, 0]) for seed in range(4)])
    assert rotated.box_iou([best["bbox"]], truth).max() > 0.5
    outline = shapely.Polygon(rotated.to_corners(best["bbox"]))
    feature = json.loads((tmp_path / "out" / "geojson" / "a b.geojson").read_text())["features"][0]
    assert shapely.geometry.shape(feature["geometry"]).hausdorff_distance(outline) < 1e-6
    name, score, *corners = (tmp_path / "out" / "dota" / "Task1_tall%20ship%2F1.txt").read_text().split("\n")[0].split()
    assert (name, float(score)) == ("a%20b", pytest.approx(best["score"], abs=1e-5))
    assert shapely.Polygon(np.reshape(corners, (4, 2)).astype(float)).hausdorff_distance(outline) < 0.02
    label_image = np.array(Image.open(tmp_path / "out" / "labels" / "a b.tif"))
    assert (label_image == 1).sum() == pytest.approx(outline.area, rel=0.1)


@pytest.mark.full_size
def test_a_file_that_takes_frames_in_half_precision(trained, tmp_path):
    model = load_model(FACTORY, trained[0].with_name("checkpoint.pth"))
    path = tmp_path / "m.onnx"
    export_onnx(model, path, input="frames", half=True)
    frame = np.array(Image.fromarray(painted(bars(0))).resize((301, 147)))
    [actual] = Predictor(path)([frame])
    [expected] = Predictor(trained[0])([frame])
    assert rotated.box_iou(expected["boxes"][:2], actual["boxes"]).max(1).min() > 0.97
    assert_builds(path, "python", op="oriented_detections")
    assert_stays_on_the_gpu(path)


def test_every_format_gives_the_same_rectangle(tmp_path):
    corners = rotated.to_corners(BAR)
    image = painted([BAR])
    rle = mask.encode(np.asfortranarray(image[:, :, 0] > 0))
    coco = {"images": [{"id": 1, "file_name": "a.png"}], "categories": [{"id": 1, "name": "bar"}]}
    annotations = {
        "detectron2": {"bbox": BAR},
        "CVAT": {"bbox": [18, 24, 44, 12], "attributes": {"occluded": False, "rotation": 330}},
        "polygon": {"segmentation": [corners.ravel().tolist()]},
        "mask": {"segmentation": rle | {"counts": rle["counts"].decode()}},
    }
    layouts = {
        name: {"a.json": coco | {"annotations": [fields | {"image_id": 1, "category_id": 1}]}}
        for name, fields in annotations.items()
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
        [annotation] = annotations_of(read_dataset(tmp_path / name).samples())
        assert annotation.class_name == "bar"
        assert annotation.to_oriented().oriented_box == pytest.approx(BAR, abs=2.5 if name == "mask" else 0.01)
    put(tmp_path / "DOTA" / "a.txt", dota_lines([BAR], "bar") + "1 2 3 4 5 6 bar 0")
    with pytest.raises(ValueError, match=r"line 2 of .*a\.txt cannot be read"):
        read_dataset(tmp_path / "DOTA")


def test_other_copies_of_the_labels_are_left_alone(tmp_path):
    """DOTA comes with upright ones, and Ultralytics keeps those that it converted."""
    yolo_line = " ".join(map(str, [0, *(rotated.to_corners(BAR) / [128, 64]).ravel()]))
    for split in ("train", "val"):
        for file, content in {
            f"dota/{split}/images/a.png": painted([BAR]),
            f"dota/{split}/labelTxt-v1.5/DOTA-v1.5_{split}/a.txt": dota_lines([BAR]),
            f"dota/{split}/labelTxt-v1.5/DOTA-v1.5_{split}_hbb/a.txt": dota_lines([[40, 30, 44, 32, 0]]),
            f"yolo/images/{split}/a.png": painted([BAR]),
            f"yolo/labels/{split}/a.txt": yolo_line,
            f"yolo/labels/{split}_original/a.txt": dota_lines([BAR]),
            "yolo/data.yaml": "train: images/train\nval: images/val\nnames: [bar]",
        }.items():
            put(tmp_path / file, content)
    for name in ("dota", "yolo"):
        dataset = read_dataset(tmp_path / name)
        boxes = [annotation.to_oriented().oriented_box for annotation in annotations_of(dataset.samples())]
        np.testing.assert_allclose(boxes, [BAR] * 2, atol=0.01)
        assert not dataset.count_skipped(dataset.splits)  # the copies are listed, but no split lacks them


def test_flips_rotations_and_crops_keep_the_box_on_the_object():
    image = torch.tensor(painted([BAR])).permute(2, 0, 1) / 255
    target = {"boxes": torch.tensor([BAR]).float(), "labels": torch.ones(1).long(), "ignore_boxes": torch.zeros(0, 4)}
    [cropped] = Cropper(64, oriented=True).crop(sample_with(BAR, (64, 128)), 0, 40).annotations
    for pixels, new_target in [
        flip(image, target, KINDS, axis=0),
        flip(image, target, KINDS, axis=1),
        rotate(image, target, 20.0),
        (image[:, :, 40:104], {"boxes": [cropped.oriented_box]}),
    ]:
        box_around_pixels = rotated.from_corners((pixels[0] > 0.5).nonzero().flip(1) + 0.5)
        assert rotated.box_iou([box_around_pixels], new_target["boxes"]) > 0.8


def merged_boxes(trained, grid, boxes_by_tile):
    """Returns the boxes of a whole image, for a model that finds these in its tiles."""
    image = ArrayImage(np.indices(grid.size).T.swapaxes(0, 1))  # no tile of it is blank
    results = iter(boxes_by_tile)
    metadata = Predictor(trained[0]).metadata
    return detect_in_tiles(image, grid, lambda _: [oriented_detections(next(results))], metadata, "rle").boxes


def test_an_object_that_two_tiles_cut_is_joined(trained):
    whole = np.array([64, 32, 90, 10, 20])
    grid = Grid((64, 128), 64, 8)
    boxes_by_tile = [[rotated.clip_to_image(whole - [left, 0, 0, 0, 0], 64, 64)] for left in grid.lefts]
    np.testing.assert_allclose(merged_boxes(trained, grid, boxes_by_tile), [whole], atol=0.01)


@pytest.mark.parametrize("angle", [45, -30, 70])
def test_long_objects_side_by_side_stay_apart_in_tiles(angle, trained):
    """The upright boxes around two neighbours are nearly the same."""
    sin = np.sin(np.radians(angle))
    cos = np.cos(np.radians(angle))
    offsets = (np.indices((41, 9)).reshape(2, -1).T - [20, 4]) * [28, 170]
    ships = np.array([[*centre, 160, 24, angle] for centre in offsets @ [[sin, cos], [cos, -sin]] + 400])
    ships = ships[(np.abs(rotated.enclosing_boxes(ships) - 400) < 400).all(1)]  # those wholly in the image
    grid = Grid((800, 800), 256, 0.2)
    boxes_by_tile = []
    for tile in range(len(grid)):
        top, left = grid.corner(tile)
        outlines = [shapely.Polygon(corners) for corners in rotated.to_corners(ships) - [left, top]]
        parts = [outline & shapely.box(0, 0, 256, 256) for outline in outlines]
        boxes = [rotated.from_corners(np.array(part.exterior.coords)) for part in parts if part.area > 400]
        boxes_by_tile.append(boxes)
    merged = merged_boxes(trained, grid, boxes_by_tile)
    assert len(merged) == len(ships)
    assert rotated.box_iou(ships, merged).max(1).min() > 0.9


# A square and the same one rotated by 45 degrees have an IoU of 0.707, which passes five of the ten thresholds.
@pytest.mark.parametrize(
    ("detections", "expected"),
    [
        (oriented_detections([[9, 9, 10, 10, -1035]]), 1),
        (oriented_detections([[9, 9, 10, 10, 0]]), 0.5),
        (Detections({"boxes": np.float32([[4, 4, 14, 14]]), "scores": np.ones(1), "labels": np.ones(1, int)}), 0.5),
    ],
)
def test_ap_goes_by_rotated_iou_in_any_form(detections, expected):
    evaluator = Evaluator({1: "a"}, oriented=True)
    evaluator.add(sample_with([9, 9, 10, 10, 45], (20, 20)), detections)
    assert evaluator.metrics().ap() == {"bbox": expected}


@pytest.mark.parametrize(
    ("angles", "rotation", "expected"),
    [([0, 90, 30], None, 0), ([0, 90, 30], 10, 10), ([0, 20, 30], None, 180), ([0, 0, 90], None, 180)],
)
def test_images_are_not_rotated_by_default_if_most_boxes_are_upright(angles, rotation, expected, tmp_path, capsys):
    boxes = [[24 + 40 * place, 32, 30, 10, angle] for place, angle in enumerate(angles)]
    for split in ("train", "val"):
        put(tmp_path / "data" / split / "images" / "a.png", painted(boxes))
        put(tmp_path / "data" / split / "labelTxt" / "a.txt", dota_lines(boxes))
    config = TrainConfig(model=FACTORY, oriented=True, rotation=rotation, include_trained=True)  # the images are alike
    prepared = prepare_run(tmp_path / "data", tmp_path, config)
    assert prepared.settings.rotation == prepared.batches.max_rotation == expected
    output = capsys.readouterr().out
    if expected:
        assert f"rotations of up to {expected} degrees" in output
    else:
        assert "67% of the rectangles are exactly upright" in output
        assert "rotations of" not in output
