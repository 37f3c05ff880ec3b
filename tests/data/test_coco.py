"""Annotation files as tools and people write them give the clean file's result."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
from pycocotools import mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from support.datasets import detections_of

from roihead.data.categories import match_categories
from roihead.data.class_names import parse_class_names
from roihead.data.labels.coco_file import CocoFile
from roihead.data.labels.image_list import listed_dataset
from roihead.data.writers.coco import coco_results
from roihead.evaluation.evaluator import Evaluator
from roihead.structures.dataset import Category
from roihead.structures.detections import Detections


def outline(x, y, width, height):
    return [[x, y, x + width, y, x + width, y + height, x, y + height]]


def encoded(box):
    return mask.merge(mask.frPyObjects(outline(*box), 99, 99))


RANDOM = np.random.default_rng(0)
BOXES = RANDOM.integers(10, 45, (44, 4))
DETECTED = BOXES + RANDOM.integers(-3, 4, BOXES.shape)
SCORES = RANDOM.random(len(BOXES))
CLEAN = {
    "info": {},
    "images": [{"id": i, "file_name": f"{i}.jpg", "height": 99, "width": 99} for i in range(1, 13)],
    "categories": [{"id": i, "name": f"class {i}"} for i in range(1, 12)],
    "annotations": [
        {"id": i + 1, "image_id": i % 12 + 1, "category_id": i % 11 + 1, "iscrowd": int(i == 9), "bbox": box}
        | {"area": box[2] * box[3], "segmentation": outline(*box)}
        for i, box in enumerate(BOXES.tolist())
    ],
}


def each(section, **changes):
    def change(stored):
        for row in stored[section]:
            for key, function in changes.items():
                if function:
                    row[key] = function(row[key])
                else:
                    del row[key]

    return change


def as_runs(stored):
    for row in stored["annotations"]:
        row["segmentation"] = {"size": [99, 99], "counts": encoded(row.pop("bbox"))["counts"].decode()}


CHANGES = {
    "clean": [],
    "category ids as text": [each("categories", id=str), each("annotations", category_id=str)],
    "references as text": [each("annotations", category_id=str, image_id=str)],
    "image ids as names": [each("images", id="a{}".format), each("annotations", image_id="a{}".format)],
    "mixed image ids": [each("images", id=lambda i: i if i % 2 else str(i))],
    "iscrowd as text": [each("annotations", iscrowd=str)],
    "iscrowd as words": [each("annotations", iscrowd=lambda flag: str(bool(flag)))],
    "ids from 0": [each("annotations", id=lambda i: i - 1)],
    "ids as text": [each("annotations", id="object-{}".format)],
    "ids that restart": [each("annotations", id=lambda i: (i - 1) // 12)],
    "ids that are all 0": [each("annotations", id=lambda _: 0)],
    "null ids": [each("annotations", id=lambda _: None)],
    "areas of -1": [each("annotations", area=lambda _: -1)],
    "iscrowd as pandas writes it": [each("annotations", iscrowd=lambda flag: flag or float("nan"))],
    "outlines as points": [each("annotations", segmentation=lambda shape: np.reshape(shape, (1, -1, 2)).tolist())],
    "a category twice": [lambda stored: stored["categories"].append(stored["categories"][0])],
    "no ids": [each("annotations", id=None)],
    "null areas": [each("annotations", area=lambda _: None)],
    "numbers as text": [each("annotations", area=str, bbox=lambda box: [*map(str, box)]), each("images", height=str)],
    "no boxes": [each("annotations", bbox=None)],
    "empty boxes": [each("annotations", bbox=lambda _: [])],
    "runs and no boxes": [as_runs],
    "another case": [each("images", file_name=str.upper)],
}


def written(folder, *changes):
    stored = copy.deepcopy(CLEAN)
    for change in changes:
        change(stored)
    (folder / "val.json").write_text(json.dumps(stored))
    return folder / "val.json"


def results():
    return [
        {"image_id": i % 12 + 1, "category_id": i % 11 + 1, "score": SCORES[i]}
        | {"bbox": box, "segmentation": encoded(box)}
        for i, box in enumerate(DETECTED.tolist())
    ]


@pytest.fixture(scope="module")
def by_pycocotools(tmp_path_factory):
    truth = COCO(written(tmp_path_factory.mktemp("clean")))
    aps = {}
    for iou_type in ("bbox", "segm"):
        evaluation = COCOeval(truth, truth.loadRes(results()), iou_type)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
        aps[iou_type] = evaluation.stats[0]
    assert 0.2 < aps["bbox"] < 0.8
    return aps


@pytest.mark.parametrize("name", CHANGES)
def test_the_clean_files_names_and_aps(name, by_pycocotools, tmp_path):
    paths = [Path(f"{number}.jpg") for number in range(1, 13)]
    dataset = listed_dataset(paths, written(tmp_path, *CHANGES[name]), with_annotations=True)
    categories = match_categories(dataset.declared_categories(), dataset.source, num_classes=12, background=0)
    class_names = {label: category.name for label, category in categories.items()}
    assert class_names == {label: f"class {label}" for label in range(1, 12)}

    evaluator = Evaluator(class_names, ["bbox", "segm"])
    for number, sample in enumerate(dataset.samples(), start=1):
        image_results = [result for result in results() if result["image_id"] == number]
        evaluator.add(sample._replace(size=(99, 99)), detections_of(image_results))
    assert evaluator.metrics().ap() == pytest.approx(by_pycocotools)


def test_what_cannot_be_mended_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"annotation 1 of .* no bbox, and no segmentation"):
        CocoFile(written(tmp_path, each("annotations", bbox=None, segmentation=None)))
    with pytest.raises(ValueError, match=r"annotation 1 of .* its bbox is .*nan"):
        CocoFile(written(tmp_path, each("annotations", bbox=lambda _: [float("nan")] * 4)))
    with pytest.raises(ValueError, match=r"annotation 1 of .*'perhaps'"):
        CocoFile(written(tmp_path, each("annotations", iscrowd=lambda _: "perhaps")))


def test_case_tells_apart_names_that_are_otherwise_the_same(tmp_path):
    path = written(tmp_path, lambda stored: stored["images"][1].update(file_name="1.JPG"))
    with pytest.warns(match="10 of the images"):
        dataset = listed_dataset([Path("1.JPG"), Path("1.jpg")], path, with_annotations=False)
    assert {sample.path: sample.id for sample in dataset.samples()} == {"1.JPG": 2, "1.jpg": 1}


@pytest.mark.parametrize(("is_detectron2", "expected"), [(True, [4, 7, 0.25]), (False, [4.5, 7.5, 1])])
def test_detectron2s_keypoints_lose_half_a_pixel_and_keep_their_scores(is_detectron2, expected):
    columns = {
        "boxes": np.ones((1, 4)),
        "labels": np.array([0]),
        "scores": np.ones(1),
        "keypoints": np.array([[[4.5, 7.5, 1]]]),
        "keypoints_scores": np.array([[0.25]]),
    }
    [result] = coco_results(Detections(columns), 1, {0: Category(1, "person")}, is_detectron2)
    assert result["keypoints"] == expected


@pytest.mark.parametrize(
    "text",
    [
        '"cat, black"\r\n"5"" nail"\r\nGröße\r\n',
        '\ufeff"cat, black","5"" nail", "Größe"',
        '"cat, black";"5"" nail";Größe;;\n',
        'sep=;\r\n"cat, black"\n"5"" nail"\nGröße',
        '"cat, black",\n"5"" nail",\nGröße,\n,\n',
    ],
)
def test_class_names_in_a_quoted_csv(text, tmp_path):
    (tmp_path / "names.csv").write_text(text, encoding="utf-8")
    assert parse_class_names(str(tmp_path / "names.csv"), 4, 0) == ["background", "cat, black", '5" nail', "Größe"]
