"""`detect --save coco yolo voc labelme`: the data sets' folders, their links, and the user's corrections."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.commands import run
from support.output_files import files_in, with_metadata
from support.stored import RELEASE

from roihead.data.labels import read_dataset

DETECTOR = RELEASE / "format_1" / "detector.onnx"
FORMS = ("coco", "yolo", "voc", "labelme")

pytestmark = pytest.mark.filterwarnings("ignore:.*limit")


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["hard links", "symbolic links"])
def _each_kind_of_link(request, monkeypatch):
    def link_across_disks(*paths):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    if request.param == "symbolic links":
        monkeypatch.setattr(os, "link", link_across_disks)


def write_images(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(list(os.fsencode(name))).integers(256, size=(30, 40, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(name, "JPEG" if name.endswith(".jpg") else "PNG")


def detect(*flags, inputs=("photos",), forms=FORMS, output="out", status=0):
    arguments = "--no-pictures", "--draw-thresh", 0, "--save", *forms, "-o", output
    actual_status, _, errors = run("detect", DETECTOR, *inputs, *arguments, *flags)
    assert actual_status == status, errors
    return errors


def correct(path):
    """Leaves one object of a new class in a LabelMe file."""
    contents = json.loads(Path(path).read_text())
    contents["shapes"] = [{"label": "corrected", "points": [[1, 2], [9, 8]], "shape_type": "rectangle"}]
    Path(path).write_text(json.dumps(contents))


def test_every_image_is_linked_under_a_name_of_its_own_and_keeps_its_detections():
    names = ["train/a.png", "val/a.png", "a.jpg", "a.png", "A.png", "classes.png", "results.png", "metrics.png"]
    names += ["train.png", "#1 <&>.png", " line\nbreak\\ .png", "caf\udce9.png", "x" * 250 + ".png", "plain.png"]
    write_images(*(f"photos/{name}" for name in names), "photos/no suffix")
    detect(inputs=["photos", "photos/no suffix"])
    counts = {}
    for row in json.loads(Path("out/results.json").read_text()):
        inode = os.stat(row["file_name"]).st_ino
        counts[inode] = counts.get(inode, 0) + (min(row["bbox"][2:]) > 0)
    assert len(counts) == len(names) + 1
    for form in FORMS:
        dataset = read_dataset(f"out/{form}")
        assert {os.stat(sample.path).st_ino: len(sample.annotations) for sample in dataset.samples()} == counts
        assert "plain.png" in [os.path.basename(sample.path) for sample in dataset.samples()]
        assert len(dataset.splits) == 1


@pytest.mark.usefixtures("_each_kind_of_link")
@pytest.mark.parametrize("flags", [[], ["--overwrite"], ["--resume"]])
def test_a_second_run_leaves_the_users_images_as_they_are(flags):
    write_images("photos/a.png", "photos/b.png")
    photos = files_in(Path("photos"))
    detect()
    first = files_in(Path("out"))
    detect(*flags)
    assert files_in(Path("photos")) == photos
    assert Path("out/yolo/images/a.png").samefile("photos/a.png")
    expected = first if flags else first | {f"earlier-1/{name}": contents for name, contents in first.items()}
    assert files_in(Path("out")) == expected


@pytest.mark.parametrize(("change", "flags"), [("edit", []), ("edit", ["--overwrite"]), ("add", ["--overwrite"])])
def test_a_corrected_data_set_is_moved_aside_whole(change, flags):
    write_images("photos/a.png", "photos/b.png")
    detect()
    if change == "edit":
        correct("out/labelme/a.json")
    else:
        Path("out/labelme/notes.md").write_text("b is right")
    corrected = files_in(Path("out/labelme"))
    assert "earlier-1" in detect(*flags)
    assert files_in(Path("out/earlier-1/labelme")) == corrected
    assert Path("out/earlier-1/coco").exists() == (not flags)
    assert len(read_dataset("out/earlier-1/labelme").samples()) == 2
    assert "corrected" not in read_dataset("out/labelme").class_names()


def test_a_link_that_is_the_last_copy_of_an_image_is_not_deleted():
    write_images("photos/a.png", "photos/b.png")
    image = Path("photos/a.png").read_bytes()
    detect()
    Path("photos/a.png").unlink()
    detect("--overwrite")
    assert Path("out/earlier-1/labelme/a.png").read_bytes() == image


@pytest.mark.usefixtures("_each_kind_of_link")
def test_resume_adds_images_around_the_corrections_where_it_can():
    write_images("photos/a.png")
    detect()
    correct("out/labelme/a.json")
    coco_file = Path("out/coco/annotations/instances_default.json")
    coco_file.write_text(corrected_coco := coco_file.read_text() + "\n")
    write_images("photos/b.png")
    detect("--resume")
    a, b = read_dataset("out/labelme").samples()
    assert [annotation.class_name for annotation in a.annotations] == ["corrected"]
    assert b.annotations
    # One file cannot have both the correction and the new image.
    assert [path.name for path in Path("out/earlier-1").glob("[!.]*")] == ["coco"]
    assert Path("out/earlier-1/coco/annotations/instances_default.json").read_text() == corrected_coco
    assert len(read_dataset("out/coco").samples()) == 2


@pytest.mark.usefixtures("_each_kind_of_link")
def test_resume_follows_an_image_that_was_replaced():
    write_images("photos/a.png", "other.png")
    detect()
    os.replace("other.png", "photos/a.png")
    image = Path("photos/a.png").read_bytes()
    detect("--resume")
    assert Path("out/labelme/a.png").read_bytes() == Path("photos/a.png").read_bytes() == image


@pytest.mark.parametrize("flags", [[], ["--overwrite"], ["--resume"]])
def test_a_folder_of_the_users_is_never_filled(flags):
    write_images("photos/a.png", "out/yolo/images/other.png")
    before = files_in(Path("out"), hidden=True)
    assert "out/yolo is in the way" in detect(*flags, status=1)
    assert files_in(Path("out"), hidden=True) == before


@pytest.mark.usefixtures("_each_kind_of_link")
@pytest.mark.parametrize("path", ["out/coco/images", "out/coco/images/a.png"])
def test_a_data_set_is_input_only_for_another_output_folder(path):
    write_images("photos/a.png")
    detect()
    assert "is among the results" in detect("--overwrite", inputs=[path], status=1)
    detect(inputs=[path], output="second")
    assert Path("second/labelme/a.png").samefile("photos/a.png")


@pytest.mark.usefixtures("_each_kind_of_link")
def test_prelabels_never_join_the_data_around_them():
    write_images("data/a.png", "data/new/b.png")
    Path("data/a.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    Path("data/classes.txt").write_text("cat\n")
    for _ in range(2):  # the second run leaves the first one's data sets in earlier-1
        detect(inputs=["data"], output="data/out")
        assert len(read_dataset("data/out/labelme").samples()) == 2
        correct("data/out/labelme/a.json")
        shutil.copy("data/out/labelme/a.json", "data/out/labelme/added.json")
        dataset = read_dataset("data")
        assert [sample.path for sample in dataset.samples()] == [os.path.abspath("data/a.png")]
        assert dataset.class_names() == ["cat"]


def test_a_file_system_without_links_gets_copies(monkeypatch):
    def refuse(*paths):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(os, "symlink", refuse)
    write_images("photos/a.png")
    detect()
    assert Path("out/voc/JPEGImages/a.png").read_bytes() == Path("photos/a.png").read_bytes()


def test_a_model_scores_its_own_prelabels_as_right():
    write_images("photos/a.png", "photos/b.png")
    detect(forms=["coco"])
    status, _, errors = run("eval", DETECTOR, "out/coco", "-o", "scores")
    assert status == 0, errors
    assert json.loads(Path("scores/report.json").read_text())["ap"]["bbox"] > 0.95


@pytest.mark.filterwarnings("default")
def test_what_a_format_cannot_hold_is_named_before_any_image_runs():
    Path("photos").mkdir()
    Path("photos/damaged.png").write_bytes(b"no image")
    model = with_metadata(DETECTOR, "m.onnx", attributes=[{"name": "ripe", "type": "boolean", "values": [False, True]}])
    status, _, errors = run("detect", model, "photos", "--save", "yolo")
    assert status == 1
    assert "no image could be run" in errors
    assert "YOLO's labels have no attributes" in errors
