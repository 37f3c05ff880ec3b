"""--format, --angles and --classes through the commands, and training on pre-labels that were corrected."""

import json
from pathlib import Path

import numpy as np
import pytest
from support.commands import run
from support.datasets import put
from support.stored import RELEASE

TINY = "--model", "support.runs:upright_detector", "--steps", 1, "--workers", 0
STEMS = "abcde"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_images(folder):
    for seed, stem in enumerate(STEMS):
        put(Path(folder, f"{stem}.png"), np.random.default_rng(seed).integers(256, size=(48, 64, 3), dtype=np.uint8))


def write_two_readings():
    """Labels each image twice: in COCO with an angle of no clear unit, and in a table with no class."""
    write_images("data")
    images = [{"id": id, "file_name": f"{stem}.png"} for id, stem in enumerate(STEMS)]
    rows = [{"image_id": image["id"], "category_id": 1, "bbox": [30, 20, 20, 10, 1.5]} for image in images]
    put(Path("data/all.json"), {"images": images, "annotations": rows, "categories": [{"id": 1, "name": "ship"}]})
    put(Path("data/all.csv"), "\n".join(["image,xmin,ymin,xmax,ymax", *(f"{stem}.png,4,6,24,36" for stem in STEMS)]))


def succeed(*arguments):
    status, output, errors = run(*arguments)
    assert status == 0, errors
    return output


def test_inspect_asks_for_each_flag_and_follows_it():
    def first_object(*flags):
        return json.loads(succeed("inspect", "data", "--json", *flags))["images"][0]["objects"][0]

    write_two_readings()
    assert "--format" in run("inspect", "data", "--json", "--angles", "degrees", "--classes", "cat")[2]
    assert "--angles degrees|radians" in run("inspect", "data", "--json", "--format", "coco")[2]
    assert first_object("--format", "coco", "--angles", "radians")["oriented_box"][4] == pytest.approx(85.94, abs=0.01)
    assert first_object("--format", "csv", "--classes", "cat") == {
        "class": "cat",
        "box": [4, 6, 24, 36],
        "ignored": False,
    }


@pytest.mark.full_size
@pytest.mark.parametrize(
    ("flags", "name"),
    [(("--format", "csv", "--classes", "cat"), "cat"), (("--format", "coco", "--angles", "radians"), "ship")],
)
def test_a_run_keeps_the_flags_for_resume_and_eval_takes_them(flags, name):
    write_two_readings()
    assert f"{name} 4" in succeed("train", "data", *TINY, *flags, "-o", "run")
    assert f"{name} 4" in succeed("train", "data", "--resume", "-o", "run")
    status, _, errors = run("train", "data", "--resume", "--format", "voc", "-o", "run")
    assert (status, "the run began with format" in errors) == (1, True)
    assert run("eval", "run/model.onnx", "data")[0] == 1
    succeed("eval", "run/model.onnx", "data", *flags)


def correct_coco(folder):
    [path] = folder.rglob("*/*.json")
    coco = json.loads(path.read_text())
    coco["categories"] = [{"id": 1, "name": "fox"}]
    coco["annotations"] = [
        {"image_id": item["id"], "category_id": 1, "bbox": [16, 12, 32, 24]} for item in coco["images"]
    ]
    path.write_text(json.dumps(coco))


def correct_yolo(folder):
    (folder / "data.yaml").write_text((folder / "data.yaml").read_text().partition("names")[0] + "names: [fox]")
    for path in folder.glob("labels/**/*.txt"):
        path.write_text("0 0.5 0.5 0.5 0.5")


def correct_voc(folder):
    box = "<bndbox><xmin>16</xmin><ymin>12</ymin><xmax>48</xmax><ymax>36</ymax></bndbox>"
    for path in folder.rglob("*.xml"):
        path.write_text(f"<annotation><object><name>fox</name>{box}</object></annotation>")


def correct_labelme(folder):
    shape = {"label": "fox", "points": [[16, 12], [48, 36]], "shape_type": "rectangle"}
    for path in folder.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"shapes": [shape]}))


@pytest.mark.full_size
@pytest.mark.filterwarnings("ignore:.*limit")
@pytest.mark.parametrize("correct", [correct_coco, correct_yolo, correct_voc, correct_labelme])
def test_train_reads_corrected_prelabels(correct):
    form = correct.__name__.removeprefix("correct_")
    write_images("photos")
    succeed("detect", RELEASE / "format_1" / "detector.onnx", "photos", "--draw-thresh", 0, "--save", form, "-o", "out")
    correct(Path("out", form))
    images = json.loads(succeed("inspect", f"out/{form}", "--json"))["images"]
    objects = [[(item["class"], item["box"]) for item in image["objects"]] for image in images]
    assert objects == [[("fox", [16, 12, 48, 36])]] * len(STEMS)
    assert "fox 4" in succeed("train", f"out/{form}", *TINY, "-o", "run")
    assert Path("run/model.onnx").is_file()
