"""The same labels in every format and layout, and what is said of faulty ones."""

import cProfile
import json
import pstats
import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image
from pycocotools.mask import decode
from support.datasets import HEIGHT, LAYOUTS, NAMES, SPLITS, WIDTH, coco_of, painted, put, written

from roihead.data.images import open_image, read_size
from roihead.data.labels import read_dataset
from roihead.data.labels.folder import stem_of
from roihead.structures.annotation import labelled_iou_types
from roihead.structures.dataset import annotations_of
from roihead.training.planning import describe_dataset


def read_annotations(root):
    return list(annotations_of(read_dataset(root).samples()))


def lost(root):
    """Returns the lines on files that a split lacks, without those on files that are merely unused."""
    return read_dataset(root).describe_skipped(SPLITS)


def edit(path, change):
    stored = json.loads(path.read_text())
    change(stored)
    put(path, stored)


@pytest.mark.parametrize(("layout", "kind"), [(name, kind) for name, (_, kinds) in LAYOUTS.items() for kind in kinds])
def test_every_layout_gives_the_same_objects(layout, kind, tmp_path):
    dataset = read_dataset(written(tmp_path / "test data", layout, kind))
    spare = [file.path for file in dataset.skipped]
    assert all("SegmentationClass" in path or path.endswith(("/train.txt", "/val.txt")) for path in spare)
    assert dataset.class_names() == (["object"] if "label images" in layout else NAMES)
    iou_types = {"boxes": ["bbox"], "masks": ["bbox", "segm"], "keypoints": ["bbox", "keypoints"]}
    assert labelled_iou_types(annotations_of(dataset.samples())) == iou_types[kind]
    assert dataset.splits.keys() == SPLITS.keys()
    for split, samples in dataset.splits.items():
        assert [stem_of(sample.path) for sample in samples] == list(SPLITS[split])
        for sample, shapes in zip(samples, SPLITS[split].values(), strict=True):
            assert sample.size == (HEIGHT, WIDTH)
            assert not any(word in sample.path for word in ("Segmentation", "masks."))
            for annotation, shape in zip(sample.annotations, shapes, strict=True):
                assert list(annotation.box) == shape.box
                assert annotation.class_name in (NAMES[shape.label], "object")
                if kind == "masks":
                    assert (decode(annotation.to_rle(sample.size)) == painted([shape], [1])).all()
                if kind == "keypoints":
                    assert list(annotation.keypoints) == shape.keypoints
                    assert dataset.keypoint_flip_indices() == [1, 0]


def test_a_file_may_stand_for_its_folder(tmp_path):
    dataset = read_dataset(written(tmp_path / "a", "COCO's own") / "annotations" / "instances_val2017.json")
    assert {split: len(samples) for split, samples in dataset.splits.items()} == {"val": 4}
    assert len(read_dataset(written(tmp_path / "b", "Roboflow's YOLO") / "data.yaml").splits["train"]) == 8


def test_the_summary_counts_objects_and_names_what_is_not_used(tmp_path):
    def spoil(stored):
        first, second, third, fourth = stored["annotations"][:4]
        first["iscrowd"], second["bbox"], third["segmentation"], fourth["bbox"] = 1, [5, 5, 0, 9], [], [900, 5, 9, 9]

    edit(written(tmp_path, "Roboflow's COCO") / "train" / "_annotations.coco.json", spoil)
    dataset = read_dataset(tmp_path)
    text = "\n".join(describe_dataset(dataset, dataset.splits))
    assert "train: 8 images, 2 of them background" in text
    assert "val: 4 images, 1 of them background\n    ell 3, square 3" in text
    assert "No classes, since they have no objects: shapes" in text
    assert "No masks on 1 objects, which train all but the masks: square 1" in text
    for reason, name in (
        ("crowds", "a0"),
        ("boxes of no size", "a0"),
        ("boxes out", "a1"),
    ):
        assert any(f"1 {reason}" in line and line.endswith(f"{name}.png") for line in text.splitlines())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_missing_or_damaged_image_is_named(layout, tmp_path):
    written(tmp_path, layout, LAYOUTS[layout][1][0])
    for path in tmp_path.rglob("a1.png"):
        path.unlink()
    for path in tmp_path.rglob("a2.png"):
        path.write_text("not an image")
    missing, damaged = sorted(lost(tmp_path), key=lambda line: "cannot" in line)
    assert "is missing" in missing
    assert "a1" in missing
    assert "a2.png" in damaged


def test_a_namesake_in_another_split_does_not_stand_in_for_a_missing_image(tmp_path):
    written(tmp_path, "Roboflow's COCO")
    shutil.move(tmp_path / "valid" / "b0.png", tmp_path / "train")
    assert lost(tmp_path) == ["Left out 1, since the image is missing: b0.png"]


@pytest.mark.parametrize("layout", ["plain COCO", "VOC", "LabelMe", "label images"])
def test_a_size_or_a_rotation_that_contradicts_the_labels_is_named(layout, tmp_path):
    written(tmp_path, layout, LAYOUTS[layout][1][0])
    exif = Image.Exif()
    exif[274] = 6
    for name, size, extra in (("a0", (99, 64), b""), ("a1", (WIDTH, HEIGHT), exif), ("a2", (HEIGHT, WIDTH), exif)):
        for path in tmp_path.rglob(f"{name}.png"):
            Image.new("RGB", size).save(path, exif=extra)
    resized, turned = lost(tmp_path)
    assert "another size" in resized
    assert resized.endswith("a0.png (is 99x64, labelled as 128x64)")
    assert "1, since EXIF rotates" in turned
    assert "a1.png" in turned
    assert "remove" not in turned


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_the_size_is_that_of_the_pixels_as_they_are_read(suffix, tmp_path):
    exif = Image.Exif()
    exif[274] = 8
    path = tmp_path / f"a.{suffix}"
    Image.new("RGB", (9, 5)).save(path, exif=exif)
    assert read_size(str(path))[0] == open_image(path).read().shape[:2] == (9, 5)


def test_a_made_split_is_the_same_in_every_format(tmp_path):
    held = []
    for layout, validation in (("plain COCO", "val.json"), ("LabelMe", "val")):
        root = written(tmp_path / layout, layout)
        if (root / validation).is_dir():
            shutil.rmtree(root / validation)
        else:
            (root / validation).unlink()
        training, validation, is_held_out = read_dataset(root).training_split()
        assert is_held_out
        assert len(training) == 7
        assert len(validation) == 1
        assert validation[0].annotations
        held.append(stem_of(validation[0].path))
    assert held[0] == held[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2 0.5 0.5 0.1 0.1", "class is 2, but the names run from 0 to 1"),
        ("0 60 30 20 20", "shares of the image"),
        ("0 0.5 0.5 0.1 0.1 0.97", "6 numbers"),
        ("0 0,5 0,5 0,1 0,1", "'0,5'"),
        ("0 0.5 nan 0.1 0.1", "not all finite"),
        ("0 0.5 0.5 0.1 0.1 0.4 0.4 2 0.6 0.4 2", "need kpt_shape"),
    ],
)
def test_a_bad_yolo_line_is_named(line, message, tmp_path):
    put(written(tmp_path, "YOLO") / "labels" / "train" / "a0.txt", f"\ufeff0 0.5 0.5 0.1 0.1\r\n\r\n{line}")
    with pytest.raises(ValueError, match=rf"line 3 of .*a0.txt cannot be read: .*{message}"):
        read_dataset(tmp_path)


def test_labelme_joins_a_group_and_says_what_it_cannot_use(tmp_path):
    def shape(kind, points, group=None):
        return {"label": "cell", "shape_type": kind, "points": points, "group_id": group}

    halves = [shape("polygon", [[x, 0], [x + 4, 0], [x + 4, 5], [x, 5]], 7) for x in (0, 10)]
    put(
        tmp_path / "a.json",
        {"shapes": [*halves, shape("circle", [[40, 30], [40, 40]]), shape("line", [[0, 0], [5, 5]])]},
    )
    put(tmp_path / "a.png", [])
    put(tmp_path / "b.png", [])
    joined, circle = read_annotations(tmp_path)
    assert joined.box == (0, 0, 14, 5)
    assert decode(joined.to_rle((HEIGHT, WIDTH))).sum() == 40
    assert circle.box == pytest.approx((30, 20, 50, 40))
    dataset = read_dataset(tmp_path)
    [unused_shape], [unlabelled_image] = dataset.describe_notes(), dataset.describe_skipped()
    assert "'line'" in unused_shape
    assert unlabelled_image.endswith("b.png")


def test_a_label_image_may_give_each_object_a_colour(tmp_path):
    shapes = SPLITS["train"]["a0"]
    put(tmp_path / "images" / "a.png", shapes)
    put(tmp_path / "masks" / "a.png", np.dstack([painted(shapes, x) for x in ([9, 0], [0, 9], [0, 0])]).astype("uint8"))
    assert sorted(list(item.box) for item in read_annotations(tmp_path)) == [shape.box for shape in shapes]


def test_a_folder_without_labels_says_what_was_looked_for(tmp_path):
    put(tmp_path / "a.png", [])
    with pytest.raises(ValueError, match="has 1 images, but no YOLO, COCO, DOTA, Pascal VOC"):
        read_dataset(tmp_path)


def write_many_images(folder, layout, count):
    """Each image has six objects."""
    shapes = SPLITS["train"]["a0"] * 3
    names = [str(number) for number in range(count)]
    put(folder / "0.png", shapes)
    picture = (folder / "0.png").read_bytes()
    put(folder / "classes.txt", "a")
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    voc_objects = f"<object><name>a</name>{box}</object>" * 6
    for name in names:
        (folder / f"{name}.png").write_bytes(picture)
        if layout == "YOLO":
            (folder / f"{name}.txt").write_text("".join(f"0 0.5{row} 0.5 0.1 0.1\n" for row in range(6)))
        elif layout == "VOC":
            (folder / f"{name}.xml").write_text(f"<annotation>{voc_objects}</annotation>")
    if layout == "COCO":
        put(folder / "train.json", coco_of(dict.fromkeys(names, shapes), "masks"))


@pytest.mark.full_size
@pytest.mark.parametrize("layout", ["COCO", "YOLO", "VOC"])
def test_ten_times_the_images_take_ten_times_the_work(layout, tmp_path):
    """The work is counted in function calls, which unlike seconds are the same on any machine."""
    calls = []
    for count in (2_000, 20_000):
        write_many_images(tmp_path / str(count), layout, count)
        with cProfile.Profile() as profile:
            assert len(read_annotations(tmp_path / str(count))) == 6 * count
        calls.append(pstats.Stats(profile).total_calls)
    assert calls[1] < 10.5 * calls[0]


BOX = "0 0.5 0.5 0.25 0.25"


def laid_out(root, files):
    for name, content in files.items():
        put(root / name, content)
    return root


@pytest.mark.parametrize(
    ("image", "text", "names"),
    [
        ("images/a.png", "annotations/a.txt", "annotations/classes.txt"),
        ("JPEGImages/a.png", "labels/a.txt", "obj.names"),
        ("Images/day/a.png", "Labels/Day/A.txt", "_darknet.labels"),
    ],
)
def test_yolo_labels_are_found_wherever_their_tool_puts_them(image, text, names, tmp_path):
    output = {"run/checkpoint.pth": "", "run/metrics.png": [], "out/precision_recall.png": [], "out/worst/01.jpg": []}
    dataset = read_dataset(laid_out(tmp_path, {image: [], text: BOX, names: "cat\n"} | output))
    [sample] = dataset.splits[""]
    [annotation] = sample.annotations
    assert annotation.class_name == "cat"
    assert annotation.box == (48, 24, 80, 40)
    [skipped] = dataset.describe_skipped()
    assert "Left out 3, since the file is a result of roihead" in skipped


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"x/classes.txt": "cat\ndog", "y/classes.txt": "dog\ncat"}, "in another order"),
        (
            {"classes.txt": "cat", "b.png": [], "b.xml": "<annotation><object></object></annotation>"},
            r"(?s)b\.xml.*--format",
        ),
        ({"val.json": '{"info": {}, "ima'}, "val.json is not COCO JSON"),
    ],
)
def test_files_that_contradict_each_other_or_are_cut_short_are_refused(files, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read_dataset(laid_out(tmp_path, {"a.png": [], "a.txt": BOX} | files))


def test_cvats_painted_masks_are_no_crowds_and_its_turned_boxes_turn(tmp_path):
    stored = coco_of({"a": SPLITS["train"]["a0"]}, "boxes")
    first, second = stored["annotations"]
    first |= {"iscrowd": 1, "segmentation": {"size": [64, 128], "counts": [9, 9, 8174]}, "attributes": {"occluded": 0}}
    second |= {"bbox": [10, 20, 60, 10], "attributes": {"occluded": False, "rotation": 90}}
    first, second = read_annotations(laid_out(tmp_path, {"a.png": [], "all.json": stored}))
    assert not first.is_crowd
    assert second.box == pytest.approx((35, -5, 45, 55))


def test_a_mask_does_not_stand_in_for_its_missing_image(tmp_path):
    (written(tmp_path, "VOC", "boxes") / "JPEGImages" / "a0.png").unlink()
    assert "the image is missing: a0.png" in read_dataset(tmp_path).describe_skipped()[0]


def test_the_test_split_is_never_trained_on(tmp_path):
    written(tmp_path)
    (tmp_path / "train.json").rename(tmp_path / "train_val.json")
    (tmp_path / "val.json").rename(tmp_path / "test.json")
    training, validation, _ = read_dataset(tmp_path).training_split()
    assert {stem_of(sample.path) for sample in training + validation} == set(SPLITS["train"])


def test_label_images_of_any_integers_and_of_several_classes(tmp_path):
    values = painted(SPLITS["train"]["a0"], [1, 2]).astype(np.int64)
    put(tmp_path / "0_img.png", [])
    tifffile.imwrite(tmp_path / "0_masks.tif", values[:, :])
    assert len(read_annotations(tmp_path)) == 2
    values[60:, :9] = 1
    values[60:, 20:29] = 2
    tifffile.imwrite(tmp_path / "0_masks.tif", values)
    with pytest.raises(ValueError, match="one value to several regions"):
        read_dataset(tmp_path)
