"""`roihead inspect`: its report, its JSON, its pictures, and that its plan is train's."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from support.commands import run
from support.output_files import files_in


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_split(split, objects_by_image, size=(48, 64), names=("cat", "dog"), suffix=".png"):
    """Writes data/SPLIT with dark images and a COCO file. An object is its class's index, its box and other keys."""
    folder = Path("data", split)
    folder.mkdir(parents=True, exist_ok=True)
    coco = {"images": [], "annotations": [], "categories": [{"id": i, "name": name} for i, name in enumerate(names)]}
    for image_id, (stem, objects) in enumerate(objects_by_image.items()):
        rng = np.random.default_rng(list(f"{split}{stem}".encode()))
        if suffix == ".tif":
            tifffile.imwrite(folder / f"{stem}.tif", rng.integers(100, 4000, size, np.uint16))
        else:
            pixels = np.zeros(size, np.uint8)
            pixels[0, :32] = rng.integers(30, size=32)
            Image.fromarray(pixels).save(folder / f"{stem}.png")
        coco["images"].append({"id": image_id, "file_name": stem + suffix})
        for category, box, others in objects:
            coco["annotations"].append({"image_id": image_id, "category_id": category, "bbox": box, **others})
    (folder / "annotations.json").write_text(json.dumps(coco))


CAT = 0, [10, 10, 20, 20], {}


def inspect(*flags):
    status, output, errors = run("inspect", "data", *flags)
    assert status == 0, errors
    return json.loads(output) if "--json" in flags else output


def test_json_has_every_image_object_and_skipped_file_and_nothing_is_written():
    write_split("train", {"a": [CAT, (1, [1, 2, 4, 9], {"iscrowd": 1})], "b": []})
    write_split("val", {"c": [(1, [0, 0, 10, 10], {"segmentation": [[0, 0, 10, 0, 10, 10, 0, 10]]})]})
    write_split("test", {"d": [CAT]})
    Path("data/notes.json").write_text("{}")
    before = files_in(Path(), hidden=True)
    report = inspect("--json")
    assert files_in(Path(), hidden=True) == before
    assert report["classes"] == ["cat", "dog"]
    images = {image["file"]: image for image in report["images"]}
    assert {file: (image["split"], image["used_for"]) for file, image in images.items()} == {
        "train/a.png": ("train", "train"),
        "train/b.png": ("train", "train"),
        "val/c.png": ("val", "val"),
        "test/d.png": ("test", None),
    }
    assert images["train/a.png"]["objects"] == [
        {"class": "cat", "box": [10, 10, 30, 30], "ignored": False},
        {"class": "dog", "box": [1, 2, 5, 11], "ignored": True},
    ]
    assert images["val/c.png"]["objects"][0]["mask_area"] == 100
    assert [item["file"] for item in report["skipped"]] == ["notes.json"]
    assert [report["object_sizes"][key] for key in ("min", "median", "max")] == [10, 20, 20]


def test_data_that_train_refuses_is_still_shown():
    write_split("", {"a": [CAT]})
    report = inspect("--json", "-o", "out")
    assert [(image["file"], image["split"]) for image in report["images"]] == [("a.png", None)]
    assert report["plan"] is None
    assert "has no objects" in report["refusal"]
    assert sorted(files_in(Path("out"))) == ["classes.png", "labels.png", "sizes.png"]


def test_data_with_no_objects_is_still_shown():
    write_split("", {"a": [(0, [1, 2, 4, 9], {"iscrowd": 1})]})
    assert "`roihead train` would stop: the training split" in inspect()
    assert sorted(files_in(Path("inspection"))) == ["labels.png"]


def test_duplicates_are_found_by_their_contents_and_only_across_splits():
    write_split("train", {"a": [CAT], "b": [CAT], "c": [CAT]})
    write_split("val", {"a": [CAT], "d": [CAT]})
    write_split("test", {"e": [CAT]})
    shutil.copy("data/train/a.png", "data/val/d.png")
    shutil.copy("data/val/a.png", "data/test/e.png")
    shutil.copy("data/train/b.png", "data/train/c.png")
    report = inspect("--json")
    assert sorted(map(sorted, report["duplicates"])) == [["test/e.png", "val/a.png"], ["train/a.png", "val/d.png"]]
    assert [image["file"] for image in report["images"] if image["used_for"] == "val"] == ["val/a.png"]
    assert "Duplicates across splits: 2" in inspect()


@pytest.fixture
def without_captions(monkeypatch):
    """A caption has its object's colour, and would count as a part of it."""
    monkeypatch.setattr("roihead.data.drawing.draw_captions", lambda *arguments: None)


def drawn_box(path="inspection/labels.png"):
    """Returns the width and height of what is filled with a colour in the sheet's first picture."""
    picture = np.asarray(Image.open(path)).astype(int)[:, :520]
    is_coloured = np.ptp(picture, axis=2) > 40
    return is_coloured.sum(1).max(), is_coloured.sum(0).max()


def test_the_sheet_shows_the_labels_on_their_image(without_captions):
    write_split("", {"a": [(0, [8, 16, 40, 24], {"segmentation": [[8, 16, 48, 16, 48, 40, 8, 40]]})]})
    inspect()
    np.testing.assert_allclose(drawn_box(), [8 * 40, 8 * 24], atol=12)  # 64 pixels become 512


def test_small_objects_in_a_large_image_are_shown_in_a_crop(without_captions):
    square = {"segmentation": [[4000, 100, 4040, 100, 4040, 140, 4000, 140]], "keypoints": [4020, 120, 2]}
    write_split("", {"a": [(0, [4000, 100, 40, 40], square)]}, size=(300, 5000), names=["."])
    inspect()
    np.testing.assert_allclose(drawn_box(), [20, 20], atol=6)  # the whole image would leave 4 pixels


def test_names_stay_text():
    write_split("", {"a": [CAT, (1, [1, 1, 5, 5], {})]}, names=("$\\frac$ \x1b[31m", "_two\nlines"))
    output = inspect()
    assert "\x1b" not in output
    assert "_two\\nlines 1" in output


def test_its_pictures_replace_nothing_and_never_join_the_data():
    write_split("", {"a": [CAT], "b": [CAT]})
    shutil.copy("data/a.png", "sizes.png")
    status, output, errors = run("inspect", "data", "-o", ".")
    assert (status, output) == (1, "")
    assert "sizes.png would be replaced" in errors
    inspect("-o", "data")
    assert [image["file"] for image in inspect("--json")["images"]] == ["a.png", "b.png"]


@pytest.mark.parametrize(
    ("size", "suffix", "options"),
    [
        ((48, 64), ".tif", {"oriented": True}),
        ((1500, 2000), ".png", {}),
        pytest.param((1500, 2000), ".png", {"size": 256}, marks=pytest.mark.full_size),
    ],
)
def test_the_plan_is_that_of_train(size, suffix, options):
    from roihead.training.config import TrainConfig
    from roihead.training.prepare import prepare_run

    write_split("", {stem: [(0, [5, 5, 12, 9], {}), (1, [20, 20, 8, 20], {})] for stem in "abcde"}, size, suffix=suffix)
    flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]
    report = inspect("--json", *flags)
    plan = report["plan"]
    assert plan["value_range"] or plan["tile"]
    prepared = prepare_run("data", "run", TrainConfig(weights="none", device="cpu", **options))
    for name in ("size", "tile", "bands", "value_range", "anchor", "aspect_ratios", "detections", "oriented", "masks"):
        assert plan[name] == json.loads(json.dumps(getattr(prepared.spec, name))), name
    for name in ("model", "steps", "batch", "flips", "rotation"):
        assert plan[name] == getattr(prepared.settings, name), name
    held_out = [image["file"] for image in report["images"] if image["used_for"] == "val"]
    assert held_out == [Path(sample.path).name for sample in prepared.validation_samples]


def test_the_model_for_a_gpu_follows_the_labels_of_all_splits_as_in_train():
    masked = 0, [10, 10, 20, 20], {"segmentation": [[10, 10, 30, 10, 30, 30]]}
    write_split("train", {"a": [CAT], "b": [CAT]})
    write_split("val", {"c": [masked] * 3})
    assert "mask" in inspect("--json")["plan"]["gpu_model"]
