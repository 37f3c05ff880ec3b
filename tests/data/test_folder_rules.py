"""Which files of a folder are read, into which split, and what is said of the others."""

import json
import os
import random

import numpy as np
import pytest
from PIL import Image
from support.datasets import LAYOUTS, put, written

from roihead.data.labels import LabelOptions, read_dataset
from roihead.data.labels.folder import stem_of
from roihead.structures.dataset import UNUSED

IMAGE = np.zeros((40, 80), np.uint8)
BOX = (20, 10, 60, 30)
ROW = "0 0.5 0.5 0.5 0.5"
CONFIG = "train: images/train\nval: images/val\nnames: [cat]"
OUR_RESULTS = json.dumps([{"image_id": 1, "score": 0.9, "category_name": "cat"}])


def voc(name="cat", box=BOX, more=""):
    sides = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*box)
    return f"<annotation><object><name>{name}</name>{more}<bndbox>{sides}</bndbox></object></annotation>"


def coco(*names, image=None, **annotation):
    row = {"category_id": 1, "bbox": [20, 10, 40, 20]} | annotation
    return {
        "images": [{"id": id, "file_name": f"{name}.png"} | (image or {}) for id, name in enumerate(names)],
        "annotations": [row | {"image_id": id} for id in range(len(names))],
        "categories": [{"id": 1, "name": "cat"}],
    }


def images(*names):
    return {f"{name}.png": IMAGE for name in names}


def with_voc(*names):
    return images(*names) | {f"{name}.xml": voc() for name in names}


def with_yolo(*names):
    return images(*names) | {f"{name.replace('images/', 'labels/')}.txt": ROW for name in names}


def read(root, files, **options):
    for name, content in files.items():
        put(root / name, content)
    return read_dataset(root, LabelOptions(**options))


def splits_of(dataset):
    return {name: "".join(stem_of(sample.path) for sample in samples) for name, samples in dataset.splits.items()}


def skipped_of(dataset):
    return sorted(os.path.relpath(file.path, dataset.root) for file in dataset.skipped)


# The files, the splits that they give, and the files that are listed. Every image has one cat.
FOLDERS = {
    "a manifest wins": (
        with_yolo("images/train/a", "images/val/b", "spare/c") | {"data.yaml": CONFIG, "val.json": coco("a")},
        {"train": "a", "val": "b"},
        ["spare/c.png", "spare/c.txt", "val.json"],
    ),
    "a manifest speaks for its own folder": (
        with_yolo("x/images/train/a", "x/images/val/b") | with_voc("y/train/c", "y/val/d") | {"x/data.yaml": CONFIG},
        {"train": "ac", "val": "bd"},
        [],
    ),
    "a data set of its own below a manifest": (
        with_yolo("train/images/a")
        | with_voc("extra/c", "extra/d", "copy/a", "train/more/e")
        | images("valid/b")
        | {"data.yaml": "train: train/images\nnames: [cat]", "valid/all.json": coco("b")}
        | {"extra/train.txt": "c", "extra/test.txt": "d"},
        {"train": "ac", "val": "b", "test": "d"},
        ["copy/a.png", "copy/a.xml", "train/more/e.png", "train/more/e.xml"],
    ),
    "Darknet's own layout": (
        with_yolo("data/obj/a", "data/obj/b")
        | {"cfg/obj.data": "classes=1\ntrain=data/train.txt\nvalid=data/test.txt\nnames=data/obj.names"}
        | {"data/train.txt": "data/obj/a.png", "data/test.txt": "data/obj/b.png", "data/obj.names": "cat"},
        {"train": "a", "val": "b"},
        [],
    ),
    "lists with a prefix": (
        with_voc("a", "b") | {"2007_train.txt": "/old/a.png", "2007_val.txt": "/old/b.png", "hard_test.txt": "a"},
        {"train": "a", "val": "b"},
        ["hard_test.txt"],
    ),
    "lists in a folder with no images": (
        with_voc("a", "b") | {"meta/train.txt": "a", "meta/val.txt": "b"},
        {"train": "a", "val": "b"},
        [],
    ),
    "lists beside the images win": (
        with_voc("a", "b") | {"train.txt": "a", "val.txt": "b", "old/val.txt": "a"},
        {"train": "a", "val": "b"},
        ["old/val.txt"],
    ),
    "other names of splits": (
        with_voc("train/a", "dev_set/b", "holdout/c", "test-dev/d"),
        {"train": "a", "val": "b", "test": "cd"},
        [],
    ),
    "folders named for a split and a role": (
        images("train_images/a", "val_images/a")
        | {"train_labels/a.txt": ROW, "labels_val/a.txt": ROW, "x.names": "cat"},
        {"train": "a", "val": "a"},
        [],
    ),
    "YOLO labels in a folder of any name": (
        images("photos/train/a", "photos/val/b") | {"txt/a.txt": ROW, "txt/b.txt": ROW, "classes.txt": "cat"},
        {"train": "a", "val": "b"},
        [],
    ),
    "masks under other names": (
        with_yolo("images/a")
        | images("annotations/a", "gt/a", "images/mask_a", "mask/a")
        | {"data.yaml": "train: .\nnames: [cat]"},
        {"train": "a"},
        ["annotations/a.png", "gt/a.png", "images/mask_a.png", "mask/a.png"],
    ),
    "a class of photographs called mask": (
        images("mask/a", "bare/a") | {"x.csv": "mask/a.png,20,10,60,30,cat\nbare/a.png,20,10,60,30,cat"},
        {"": "aa"},
        [],
    ),
    "a damaged file that a manifest overrules": (
        with_yolo("images/a") | images("more/b") | {"data.yaml": "train: images\nnames: [cat]", "val.json": "{"},
        {"train": "a"},
        ["more/b.png", "val.json"],
    ),
    "names in a file of any suffix": (
        with_yolo("images/a") | {"data.yaml": "train: images\nnames: cfg/labelmap", "cfg/labelmap": "cat"},
        {"train": "a"},
        [],
    ),
    "splits that only the labels' folders name": (
        images("images/a", "images/b") | {"labels/train/a.txt": ROW, "labels/val/b.txt": ROW, "classes.txt": "cat"},
        {"train": "a", "val": "b"},
        [],
    ),
    "lists with other suffixes": (
        with_voc("a", "b") | {"train.lst": "a", "val.csv": "filename\nb.png", "test.csv": "a.png,0.9"},
        {"train": "a", "val": "b"},
        ["test.csv"],
    ),
    "Ultralytics' predictions": (
        with_yolo("val/b", "runs/detect/predict/b") | {"classes.txt": "cat"},
        {"val": "b"},
        ["runs/detect/predict/b.png", "runs/detect/predict/b.txt"],
    ),
    "tables with the boxes' sides": (
        images("a", "b")
        | {"x.csv": "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width\ncat,20,10,40,20,a.png,80"}
        | {"y.csv": "image,left,top,width,height,class\nb.png,20,10,40,20,cat"},
        {"": "ab"},
        [],
    ),
    "each manifest has its own classes": (
        with_yolo("x/images/train/a")
        | images("y/images/val/b")
        | {"x/data.yaml": "train: images\nnames: [cat]", "y/data.yaml": "val: images\nnames: [dog, cat]"}
        | {"y/labels/val/b.txt": f"1{ROW[1:]}"},
        {"train": "a", "val": "b"},
        [],
    ),
    "a copy of a manifest": (
        with_yolo("images/train/a", "images/val/b") | {"data.yaml": CONFIG, "old/data.yaml": f"path: ..\n{CONFIG}"},
        {"train": "a", "val": "b"},
        ["old/data.yaml"],
    ),
    "a manifest's images with other labels": (
        with_yolo("images/train/a") | with_voc("images/val/b") | {"data.yaml": CONFIG},
        {"train": "a", "val": "b"},
        [],
    ),
    "a manifest in a held-out folder": (
        with_yolo("train/images/a", "val/images/b")
        | dict.fromkeys(["train/data.yaml", "val/data.yaml"], "train: images\nnames: [cat]"),
        {"train": "a", "val": "b"},
        [],
    ),
    "validation inside training": (
        with_yolo("images/a", "images/val/b") | {"data.yaml": "train: images\nval: images/val\nnames: [cat]"},
        {"train": "a", "val": "b"},
        [],
    ),
    "one list for both": (
        with_yolo("images/a", "images/b") | {"data.yaml": "train: images\nval: images\nnames: [cat]"},
        {"train": "ab"},
        [],
    ),
    "images in a manifest": (
        with_yolo("images/a", "images/b")
        | {"data.yaml": "train:\n- images/a.png\nval: [images/b.png, images/c.png]\nnames: n.txt", "n.txt": "cat"},
        {"train": "a", "val": "b"},
        ["images/c.png"],
    ),
    "Darknet": (
        with_yolo("obj/a", "obj/b")
        | {"pets.data": "classes= 1\ntrain = d/one.txt\nvalid = d/two.txt\nnames = d/p.names\neval=coco"}
        | {"one.txt": "d/obj/a.png\nd/obj/b.png", "two.txt": "C:\\d\\obj\\b.png", "p.names": "cat"},
        {"train": "a", "val": "b"},
        [],
    ),
    "lists for any format": (
        images("a", "b", "c") | {"all.json": coco("a", "b", "c"), "trainval.txt": "a\nb", "val.txt": "./b.png 1"},
        {"train": "a", "val": "b"},
        ["c.png"],
    ),
    "a list speaks for its own folder": (
        with_voc("x/a", "x/b", "y/b", "y/c") | {"x/val.txt": "b\nc"},
        {"": "abc", "val": "b"},
        ["x/c"],
    ),
    "the outermost folder": (
        with_voc("train/test_tubes/a", "ValSet/train_cars/b", "testing/c", "contest/d"),
        {"train": "a", "val": "b", "test": "c", "": "d"},
        [],
    ),
    "a folder around the splits": (
        with_voc("training_data/train/a", "training_data/eval/b"),
        {"train": "a", "val": "b"},
        [],
    ),
    "one file for several folders": (
        images("train/a", "valid/b") | {"all.json": coco("train/a", "valid/b")},
        {"train": "a", "val": "b"},
        [],
    ),
    "a wider COCO file": (
        images("a", "b", "c") | {"trainval.json": coco("a", "b", "c"), "val.json": coco("b"), "test.json": coco("c")},
        {"train": "a", "val": "b", "test": "c"},
        [],
    ),
    "COCO files that were split anew": (
        images("train/a", "train/b", "val/c") | {"train.json": coco("a", "c"), "val.json": coco("b")},
        {"train": "ac", "val": "b"},
        [],
    ),
    "a namesake with labels of its own": (
        images("train/a", "val/b") | {"train.json": coco("a"), "val.json": coco("a", "b", bbox=[20, 10, 40, 20.0])},
        {"train": "a", "val": "b"},
        [],
    ),
    "three formats": (
        with_yolo("train/a") | with_voc("val/b") | images("more/c") | {"classes.txt": "cat", "more/c.json": coco("c")},
        {"train": "a", "val": "b", "": "c"},
        [],
    ),
    "a converted copy": (
        with_voc("a") | {"a.txt": "0 0.505 0.5 0.5 0.5", "classes.txt": "cat", "all.json": coco("a")},
        {"": "a"},
        ["a.xml", "all.json"],
    ),
    "a copy with no names": (with_voc("a") | {"labels/a.txt": f"7{ROW[1:]}"}, {"": "a"}, ["labels/a.txt"]),
    "pictures of labels": (
        with_yolo("images/a") | images("masks/a", "images/a_mask", "Visualization/a") | {"pets.names": "cat"},
        {"": "a"},
        ["Visualization/a.png", "images/a_mask.png", "masks/a.png"],
    ),
    "a data set of face masks": (with_yolo("masks/images/a") | {"classes.txt": "cat"}, {"": "a"}, []),
    "another program's results": (
        with_voc("train/a", "val/pictures/b") | {"val/results.json": "[]", "val/checkpoint.pth": ""},
        {"train": "a", "val": "b"},
        ["val/results.json"],
    ),
    "our results with no record": (
        with_yolo("a")
        | {"data.yaml": "train: .\nnames: [cat]", "out/results.json": OUR_RESULTS}
        | {"out/pictures/a.jpg": IMAGE, "out/labels/a.tif": IMAGE},
        {"train": "a"},
        ["out/labels/a.tif", "out/pictures/a.jpg", "out/results.json"],
    ),
}


@pytest.mark.parametrize("name", FOLDERS)
def test_a_folder_gives_its_splits_and_lists_its_other_files(name, tmp_path):
    files, splits, skipped = FOLDERS[name]
    dataset = read(tmp_path, files)
    assert (splits_of(dataset), skipped_of(dataset)) == (splits, skipped)
    for sample in dataset.samples():
        [annotation] = sample.annotations
        assert (annotation.class_name, annotation.box) == ("cat", pytest.approx(BOX, abs=1))


@pytest.mark.parametrize("masks", ["masks", "mask", "gt", "annotations", "val_masks"])
def test_a_mask_is_for_the_image_at_its_place_whatever_its_suffix(masks, tmp_path):
    mask = IMAGE.copy()
    mask[10:30, 20:60] = 1
    photograph = "val_images/a.jpg" if masks == "val_masks" else "images/a.jpg"
    dataset = read(tmp_path, {photograph: IMAGE, f"{masks}/a.png": mask} | images("preview/a"))
    [sample] = dataset.samples()
    assert (sample.path, [tuple(item.box) for item in sample.annotations]) == (str(tmp_path / photograph), [BOX])
    assert skipped_of(dataset) == ["preview/a.png"]


@pytest.mark.parametrize("other", [voc("dog"), voc(box=(20, 10, 65, 30)), "<annotation><filename/></annotation>"])
def test_two_readings_that_conflict_ask_for_the_format(other, tmp_path):
    with pytest.raises(ValueError, match=r"all\.json and .*a\.xml .* --format"):
        read(tmp_path, with_voc("b") | images("a") | {"all.json": coco("a"), "a.xml": other})
    dataset = read(tmp_path, {}, format="coco")
    assert (splits_of(dataset), skipped_of(dataset)) == ({"": "a"}, ["a.xml", "b.png", "b.xml"])


def test_two_files_of_one_format_that_conflict_are_named(tmp_path):
    with pytest.raises(ValueError, match=r"new\.json and .*old\.json .* give the one to use"):
        read(tmp_path, images("a") | {"new.json": coco("a"), "old.json": coco("a", bbox=[1, 1, 5, 5])})
    assert splits_of(read_dataset(tmp_path / "new.json")) == {"": "a"}


def test_a_namesake_with_other_objects_is_missing(tmp_path):
    files = {"train.json": coco("a"), "val.json": coco("a", "b", bbox=[1, 1, 5, 5])}
    dataset = read(tmp_path, images("train/a", "val/b") | files)
    assert splits_of(dataset) == {"train": "a", "val": "b"}
    assert dataset.count_skipped(["val"]) == 1


def test_an_image_with_labels_that_are_not_read_is_no_background(tmp_path):
    line = {"shapes": [{"label": "a", "shape_type": "line", "points": [[1, 1], [5, 5]]}]}
    files = with_yolo("a") | with_voc("b") | images("c", "d") | {"classes.txt": "cat", "c.json": line}
    assert splits_of(read(tmp_path, files)) == {"": "abd"}
    assert splits_of(read(tmp_path, {}, format="yolo")) == {"": "ad"}


@pytest.mark.parametrize(
    "files",
    [
        {"all.json": coco("a", ignore=True)},
        {"all.json": coco("a", difficult="1")},
        {"all.json": coco("a", attributes={"difficult": True, "occluded": False})},
        {"all.json": coco("a", segmentation=[[20, 10, 60, 10, 60, 30]]), "a.xml": voc(more="<difficult>1</difficult>")},
    ],
)
def test_a_difficult_object_is_ignored_also_if_a_copy_has_lost_the_mark(files, tmp_path):
    dataset = read(tmp_path, images("a") | with_voc("b") | files)
    assert [[item.is_crowd for item in sample.annotations] for sample in dataset.samples()] == [[True], [False]]


@pytest.mark.parametrize(
    ("name", "box", "is_read"),
    [("result.json", [1, 1, 9, 9], True), ("x.json", [1, 50, 9, 9], True), ("x.json", [1, 1, 9, 9], False)],
)
def test_a_size_from_before_exif_rotation_needs_a_sign_that_the_boxes_are_from_after(name, box, is_read, tmp_path):
    exif = Image.Exif()
    exif[274] = 8
    Image.fromarray(IMAGE).save(tmp_path / "a.png", exif=exif)
    put(tmp_path / name, coco("a", image={"height": 40, "width": 80}, bbox=box))
    dataset = read_dataset(tmp_path, needs_objects=False)
    assert [sample.size for sample in dataset.samples()] == ([(80, 40)] if is_read else [])
    assert skipped_of(dataset) == ([] if is_read else ["a.png"])


def test_a_file_in_a_folder_of_its_own_finds_images_by_their_addresses(tmp_path):
    stored = coco("a")
    stored["images"] = [{"id": 0, "coco_url": "http://example.invalid/val2017/a%20b.png"}]
    read(tmp_path, images("val2017/a b", "train2017/a b") | {"lvis/v1.json": stored})
    [sample] = read_dataset(tmp_path / "lvis" / "v1.json").samples()
    assert sample.path.endswith("val2017/a b.png")


def test_small_angles_in_a_coco_file_ask_for_their_unit(tmp_path):
    with pytest.raises(ValueError, match=r"--angles degrees\|radians"):
        read(tmp_path, images("a") | {"a.json": coco("a", bbox=[40, 20, 30, 10, 0.5])})
    for unit, degrees in (("degrees", 0.5), ("radians", 28.648)):
        [annotation] = read(tmp_path, {}, angles=unit).samples()[0].annotations
        assert annotation.oriented_box[4] == pytest.approx(degrees, abs=1e-3)


def read_rows(root, rows, config="names: [cat]", **options):
    dataset = read(root, images("a") | {"a.txt": rows, "data.yaml": f"train: .\n{config}"}, **options)
    return dataset.samples()[0].annotations, dataset.describe_notes()


def test_a_repeated_row_counts_once_and_a_track_is_no_coordinate(tmp_path):
    (box, triangle), [note] = read_rows(tmp_path, f"{ROW} 3\n0 .5 .5 .50 .5 3\n0 0 0 .5 0 .5 .5 12")
    assert (box.box, triangle.segmentation) == (BOX, [[0, 0, 40, 0, 40, 20]])
    assert "repeated" in note


def test_classes_with_no_names_get_their_numbers_or_those_of_the_flag(tmp_path):
    assert read_rows(tmp_path, f"1{ROW[1:]}", "nc: 2")[0][0].class_name == "1"
    assert read_rows(tmp_path, f"1{ROW[1:]}", "nc: 2", classes=["cat", "dog"])[0][0].class_name == "dog"
    (tmp_path / "data.yaml").unlink()
    with pytest.raises(ValueError, match="--classes"):
        read_dataset(tmp_path)


def test_a_keypoint_with_a_negative_coordinate_is_unlabelled(tmp_path):
    [annotation], _ = read_rows(tmp_path, f"{ROW} .5 -.1 0 .5 0 0 9", "names: [cat]\nkpt_shape: [3, 2]")
    assert annotation.keypoints[2::3] == [0, 2, 0]


@pytest.mark.parametrize("points", [2, 3, 5, 17])
def test_poses_without_their_shape_are_told_from_polygons(points, tmp_path):
    generator = np.random.default_rng(points)
    poses, polygons = [], []
    for _ in range(30):
        centre, size = generator.uniform(0.3, 0.7, 2), generator.uniform(0.1, 0.4, 2)
        poses.append([*centre, *size, *(centre + size * generator.uniform(-0.5, 0.5, (points, 2))).ravel()])
        angles = np.linspace(0, 2 * np.pi, points + 2, endpoint=False) + generator.uniform(0, 1, points + 2) / points
        polygons.append((centre + size / 2 * np.column_stack([np.cos(angles), np.sin(angles)])).ravel())

    def text(rows):
        return "\n".join(" ".join(["0", *(f"{value:.4f}" for value in row)]) for row in rows)

    assert len(read_rows(tmp_path, text(polygons))[0]) == 30
    with pytest.raises(ValueError, match="kpt_shape"):
        read_rows(tmp_path, text(poses))


STRAYS = {
    ".json": ["[]", "{}", '{"images": 3}', '[{"images": [], "categories": []}]', "no JSON", OUR_RESULTS],
    ".xml": ["<notes/>", "<a><b></a>", ""],
    ".txt": ["some words", "", "1 2 3", "epoch 1: loss 0.5"],
    ".csv": ["epoch,loss\n1,0.5", ""],
    ".yaml": ["train:\n  epochs: 3\nnames: [x]", "nc: 80\nbackbone: []", "val: true\nname: x", "a: ["],
    ".geojson": ["{}"],
    ".png": [IMAGE, "no image"],
    ".jpg": [IMAGE],
}
STRAY_NAMES = ("results", "notes", "report", "metrics", "export (1)", "config", "precision_recall")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_stray_files_change_no_object_and_are_listed(layout, tmp_path):
    def objects(dataset):
        return {
            (split, sample.path): sample.annotations
            for split, samples in dataset.splits.items()
            for sample in samples
            if sample.annotations
        }

    generator = random.Random(layout)
    clean = objects(read_dataset(written(tmp_path, layout, LAYOUTS[layout][1][0])))
    folders = [tmp_path, tmp_path / "misc", tmp_path / "runs" / "val", *sorted(tmp_path.rglob("*/"))]
    for turn in range(5):
        strays = set()
        for name in STRAY_NAMES:
            suffix = generator.choice(list(STRAYS))
            path = generator.choice(folders) / f"{name}{suffix}"
            put(path, generator.choice(STRAYS[suffix]))
            if generator.random() < 0.2:
                path.write_bytes(generator.randbytes(200))
            strays.add(path)
        dataset = read_dataset(tmp_path)
        assert objects(dataset) == clean, (turn, strays)
        listed = {file.path for file in dataset.skipped}
        # In YOLO, an image among labelled ones is background.
        background = {sample.path for sample in dataset.samples()} if "YOLO" in layout else set()
        assert set(map(str, strays)) <= listed | background
        assert all(file.split == UNUSED for file in dataset.skipped if not file.path.endswith((".png", ".jpg")))
        for path in strays:
            path.unlink()
