"""Random labels survive each format that `detect` writes, both in our readers and in supervision's."""

import json
import os
import warnings

import numpy as np
import pycocotools.mask
import pytest
from PIL import Image

from roihead import rotated
from roihead._files import link_file
from roihead.data.images import open_image
from roihead.data.labels import read_dataset
from roihead.data.writers import WRITERS, ImageResult, WriterSettings
from roihead.structures import Detections
from roihead.structures.dataset import Category
from roihead.structures.detections import BUILTIN_KINDS
from roihead.structures.mask_forms import run_lengths
from roihead.structures.metadata import Metadata

DATASETS = ["coco", "yolo", "voc", "labelme"]
KINDS = ["boxes", "masks", "keypoints", "oriented"]
NAMES = ["", "cat", "no", "007", "<b>&\"'", "a: b, #c", "\N{CJK UNIFIED IDEOGRAPH-732B} \N{GREEK SMALL LETTER ALPHA}"]
SETTINGS = WriterSettings({label: Category(label, name) for label, name in enumerate(NAMES) if label})
CELL = 24  # each object has a cell of its own, so that label images can hold it
LISTS_FOR_TOOLS = {"classes.txt", "dataset_meta.json", "default.txt"}
SEEDS = range(3)


def random_results(folder, kind, seed):
    """Writes images, of which the first has no object and the second is rotated by EXIF, and returns their results."""
    rng = np.random.default_rng(seed)
    folder.mkdir()
    results = []
    for index in range(4):
        size = CELL * int(rng.integers(2, 4)) + 1, CELL * int(rng.integers(4, 6)) + 3
        exif = Image.Exif()
        exif[0x0112] = 6 if index == 1 else 1
        pixels = rng.integers(256, size=(*(size[::-1] if index == 1 else size), 3), dtype=np.uint8)
        path = folder / f"image {index}.jpg"
        Image.fromarray(pixels).save(path, exif=exif)
        count = int(rng.integers(2, 8)) if index else 0
        results.append(ImageResult(path, index, path.stem, random_detections(rng, kind, count, size)))
    return results


def random_detections(rng, kind, count, size):
    cells = rng.permutation(8)[:count]
    corners = CELL * np.column_stack([cells % 4, cells // 4])
    boxes = np.hstack([corners + rng.uniform(0, 6, (count, 2)), corners + rng.uniform(14, CELL, (count, 2))])
    columns = {"boxes": boxes, "labels": rng.integers(1, len(NAMES), count), "scores": np.linspace(0.9, 0.6, count)}
    if kind == "oriented":
        sides = rng.uniform([10, 3], [18, 8], (count, 2))
        columns["boxes"] = np.hstack([corners + CELL / 2, sides, rng.uniform(-90, 90, (count, 1))])
    if kind == "keypoints":
        points = rng.uniform(boxes[:, None, :2], boxes[:, None, 2:], (count, 11, 2))
        columns["keypoints"] = np.dstack([points, np.ones((count, 11))])
    if kind in ("masks", "whole masks"):
        columns["masks"] = []
        for row, (left, top) in enumerate(corners):
            mask = np.zeros(size, bool)
            # Coarse noise has holes, islands in holes, several pieces, and pieces that touch at a corner.
            mask[top : top + CELL, left : left + CELL] = (rng.random((8, 8)) < 0.6).repeat(3, 0).repeat(3, 1)
            if kind == "whole masks":  # every other row and one column join the pieces
                mask[top : top + CELL : 2, left : left + CELL] = mask[top : top + CELL, left] = True
            ys, xs = mask.nonzero()
            boxes[row] = xs.min(), ys.min(), xs.max() + 1, ys.max() + 1
            columns["masks"].append(run_lengths(mask))
    kinds = BUILTIN_KINDS | {"boxes": "oriented"} if kind == "oriented" else BUILTIN_KINDS
    return Detections(columns, kinds, NAMES, "rle")


def write_dataset(form, folder, results, settings=SETTINGS):
    writer = WRITERS[form](settings)
    (folder / writer.images_folder).mkdir(parents=True)
    writer.write(folder, iter(results))
    for result in results:
        link_file(result.path, folder / writer.image_file(result.path, result.stem))
    return folder


def upright_boxes(detections):
    return rotated.enclosing_boxes(detections.boxes) if detections.is_oriented else detections.boxes


def pixels_of(rle):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "__array__", DeprecationWarning)  # pycocotools' own
        return pycocotools.mask.decode(rle).astype(bool)


def samples_of(dataset, results):
    by_stem = {sample.path.rpartition("/")[2].rpartition(".")[0]: sample for sample in dataset.samples()}
    assert sorted(by_stem) == [result.stem for result in results]
    return [by_stem[result.stem] for result in results]


def assert_same_objects(dataset, results, has_names=True, has_keypoints=True, tolerance=0.002):
    for sample, result in zip(samples_of(dataset, results), results, strict=True):
        detections = result.detections
        assert len(sample.annotations) == len(detections)
        for row, annotation in enumerate(sample.annotations):
            assert not annotation.is_crowd
            assert annotation.class_name == detections.names[row] or not has_names
            np.testing.assert_allclose(annotation.box, upright_boxes(detections)[row], atol=tolerance)
            if "masks" in detections:
                assert annotation.segmentation
                assert (pixels_of(annotation.to_rle(sample.size)) == pixels_of(detections.masks[row])).all()
            if detections.is_oriented:
                assert rotated.box_iou([annotation.to_oriented().oriented_box], detections.boxes[[row]]) > 0.995
            if "keypoints" in detections and has_keypoints:
                expected = detections.keypoints[row] * [1, 1, 2]
                np.testing.assert_allclose(annotation.keypoints, expected.ravel(), atol=tolerance)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", DATASETS)
def test_a_data_set_reads_back_with_the_same_objects(form, kind, tmp_path):
    for seed in SEEDS:
        results = random_results(tmp_path / f"images{seed}", kind, seed)
        dataset = read_dataset(write_dataset(form, tmp_path / f"{form}{seed}", results))
        assert_same_objects(dataset, results, has_keypoints=form != "voc")
        if kind == "boxes":
            assert not any(item.segmentation for sample in dataset.samples() for item in sample.annotations)
        assert {os.path.basename(skipped.path) for skipped in dataset.skipped} <= LISTS_FOR_TOOLS


@pytest.mark.parametrize("kind", ["boxes", "masks", "oriented"])
def test_geojson_reads_back_with_the_same_objects(kind, tmp_path):
    for seed in SEEDS:
        results = random_results(tmp_path / str(seed), kind, seed)
        for result in results:
            path = result.path.with_suffix(".geojson")
            WRITERS["geojson"](SETTINGS).write(path, open_image(result.path), result.detections)
        assert_same_objects(read_dataset(tmp_path / str(seed)), results)


def test_label_images_read_back_with_the_same_masks(tmp_path):
    for seed in SEEDS:
        (tmp_path / str(seed) / "labels").mkdir(parents=True)
        results = random_results(tmp_path / str(seed) / "images", "whole masks", seed)
        for result in results:
            path = tmp_path / str(seed) / "labels" / f"{result.stem}.tif"
            WRITERS["labels"](SETTINGS).write(path, open_image(result.path), result.detections)
        assert_same_objects(read_dataset(tmp_path / str(seed)), results, has_names=False)


def load_with_supervision(form, folder, kind):
    """Returns the class names and each image's detections, by the image's stem."""
    supervision = pytest.importorskip("supervision", reason="needs supervision, the independent reader")
    loader = supervision.DetectionDataset
    masks = kind == "masks"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*point")  # it has no use for LabelMe's keypoints
        if form == "coco":
            [file] = (folder / "annotations").iterdir()
            dataset = loader.from_coco(str(folder / "images"), str(file), masks, mask_rasterizer="pycocotools")
        elif form == "yolo":
            paths = [str(folder / name) for name in ("images", "labels", "data.yaml")]
            dataset = loader.from_yolo(*paths, is_obb=kind == "oriented")
        elif form == "voc":
            dataset = loader.from_pascal_voc(str(folder / "JPEGImages"), str(folder / "Annotations"))
        else:
            dataset = loader.from_labelme(str(folder), str(folder))
    by_stem = {path.rpartition("/")[2].rpartition(".")[0]: value for path, value in dataset.annotations.items()}
    return dataset.classes, by_stem


def grown(mask):
    """Adds the pixels that touch the mask."""
    padded = np.pad(mask, 1)
    return np.lib.stride_tricks.sliding_window_view(padded, (3, 3)).any((2, 3))


@pytest.mark.parametrize(
    ("form", "kind"),
    # supervision does not know the attribute in which CVAT keeps the angle of a VOC box.
    [(form, kind) for form in DATASETS for kind in KINDS if (form, kind) != ("voc", "oriented")],
)
def test_supervision_loads_the_same_boxes_and_masks(form, kind, tmp_path):
    results = random_results(tmp_path / "images", kind, seed=9)
    classes, loaded = load_with_supervision(form, write_dataset(form, tmp_path / form, results), kind)
    assert sorted(loaded) == [result.stem for result in results]
    origin = [1, 1, 0, 0] if form == "voc" else 0  # it counts VOC's pixels from 1, while CVAT and we count from 0
    for result in results:
        theirs = loaded[result.stem]
        assert [classes[index] for index in theirs.class_id] == result.detections.names
        np.testing.assert_allclose(theirs.xyxy + origin, upright_boxes(result.detections), atol=0.002)
        for row, rle in enumerate(result.detections.get("masks", ())):
            expected = pixels_of(rle)
            if form == "coco":
                assert (theirs.mask[row] == expected).all()
            else:  # it draws a polygon's outline too, which adds a pixel at the edges
                assert theirs.mask[row][expected].mean() > 0.97
                assert (theirs.mask[row] & ~grown(expected)).sum() < 0.03 * expected.sum()


@pytest.mark.parametrize("form", DATASETS)
def test_only_confident_detections_are_written_and_an_empty_mask_becomes_its_box(form, tmp_path):
    Image.new("RGB", (40, 30)).save(tmp_path / "a.png")
    empty = run_lengths(np.zeros((30, 40), bool))
    columns = {"boxes": np.array([[2.0, 3, 12, 9], [20, 20, 20, 25], [5, 5, 9, 9]]), "masks": [empty] * 3}
    columns |= {"labels": np.array([1, 1, 1]), "scores": np.array([0.5, 0.9, 0.49])}
    result = ImageResult(tmp_path / "a.png", 1, "a", Detections(columns, BUILTIN_KINDS, NAMES, "rle"))
    [sample] = read_dataset(write_dataset(form, tmp_path / form, [result])).samples()
    [annotation] = sample.annotations
    np.testing.assert_allclose(annotation.box, [2, 3, 12, 9], atol=1e-5)
    assert pixels_of(annotation.to_rle(sample.size)).sum() == 60


@pytest.mark.parametrize("form", DATASETS)
def test_names_that_repeat_are_one_class_and_a_line_break_adds_none(form, tmp_path):
    Image.new("RGB", (40, 30)).save(tmp_path / "a.png")
    names = ["N/A", "two\n\x01lines", "N/A", " "]
    settings = WriterSettings({label: Category(label, name) for label, name in enumerate(names)})
    columns = {"boxes": np.array([2.0, 3, 12, 9]) + np.arange(4)[:, None], "labels": np.arange(4), "scores": np.ones(4)}
    result = ImageResult(tmp_path / "a.png", 1, "a", Detections(columns, BUILTIN_KINDS, names))
    [sample] = read_dataset(write_dataset(form, tmp_path / form, [result], settings)).samples()
    second = "two\\n\\x01lines" if form == "voc" else names[1]
    assert [annotation.class_name for annotation in sample.annotations] == ["N/A", second, "N/A", "label 3"]
    if form == "yolo":
        assert (tmp_path / "yolo" / "classes.txt").read_text() == "N/A\ntwo\\n\\x01lines\nlabel 3\n"


def test_vocs_pictures_hold_the_masks_in_the_colours_of_their_classes(tmp_path):
    results = random_results(tmp_path / "images", "masks", seed=0)
    folder = write_dataset("voc", tmp_path / "voc", results)
    meta = json.loads((folder / "dataset_meta.json").read_text())  # one of the names has a colon
    colours = dict(zip(meta["label_map"].values(), meta["segmentation_colors"], strict=True))
    assert list(colours.values())[:4] == [[0, 0, 0], [128, 0, 0], [0, 128, 0], [128, 128, 0]]
    for result in results[1:]:
        objects = np.asarray(Image.open(folder / "SegmentationObject" / f"{result.stem}.png"))
        classes = np.asarray(Image.open(folder / "SegmentationClass" / f"{result.stem}.png"))
        for row, name in enumerate(result.detections.names):
            assert ((objects == row + 1) == pixels_of(result.detections.masks[row])).all()
            assert (classes[objects == row + 1] == colours[name]).all()


@pytest.mark.parametrize(
    ("form", "outputs", "keys", "message"),
    [
        ("voc", ["keypoints"], {}, "has no keypoints"),
        ("yolo", ["keypoints", "masks"], {}, "no masks"),
        ("yolo", ["keypoints"], {"oriented": True}, "upright boxes"),
        ("yolo", ["size"], {"attributes": ["size"]}, "no attributes"),
    ],
)
def test_what_a_format_cannot_hold_is_named(form, outputs, keys, message):
    metadata = Metadata("head", channels=3, size_multiple=1, **keys)
    [loss] = WRITERS[form](SETTINGS).describe_losses(outputs, metadata)
    assert message in loss
    assert not WRITERS["coco"](SETTINGS).describe_losses(outputs, metadata)
    assert not WRITERS[form](SETTINGS).describe_losses(["masks"], Metadata("head", channels=3, size_multiple=1))


def test_a_slight_angle_is_not_taken_for_radians(tmp_path):
    Image.new("RGB", (40, 30)).save(tmp_path / "a.png")
    columns = {"boxes": np.array([[20.0, 15, 16, 6, -2]]), "labels": np.array([1]), "scores": np.ones(1)}
    results = [ImageResult(tmp_path / "a.png", 1, "a", Detections(columns, {"boxes": "oriented"}, NAMES))]
    assert_same_objects(read_dataset(write_dataset("voc", tmp_path / "voc", results)), results)
