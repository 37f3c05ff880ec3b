"""The boxes and the further outputs in objects.csv."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from support.datasets import put

from roihead.data.labels import read_dataset
from roihead.data.writers import WRITERS, ImageResult, WriterSettings
from roihead.structures.detections import BUILTIN_KINDS, Detections
from roihead.structures.masks import CroppedMask, encode_rle


def write_table(folder, kinds=None, **columns):
    """Writes a table for an image with no detections and one with a cat, and returns its row."""
    put(folder / "a.png", np.zeros((60, 80, 3), np.uint8))
    columns = {"boxes": np.array([[10, 20, 30.5, 40]]), "labels": np.array([0]), "scores": np.array([0.9])} | columns
    detections = Detections(columns, BUILTIN_KINDS | (kinds or {}), ["cat"], "rle")
    results = [ImageResult(folder / "a.png", 1, "a", part) for part in (detections[:0], detections)]
    WRITERS["csv"](WriterSettings({})).write(folder, results)
    [row] = csv.DictReader((folder / "objects.csv").read_text().splitlines())
    return row


def test_each_number_of_an_output_has_a_column(tmp_path):
    outputs = {
        "keypoints": np.array([[[1, 2, 1], [3, 4, 1]]], np.float32),
        "depth": np.array([[0.1]], np.float32),
        "pose": np.array([[np.nan, -2]]),
        "area": np.array([7]),
        "=ripe": np.array([True]),
        "core": [encode_rle(CroppedMask(np.ones((2, 3), bool), 25, 15), (60, 80))],
        "embedding": np.arange(600)[None],
    }
    row = write_table(tmp_path, {"core": "masks"}, **outputs)
    expected = {"box_x1": "10.0", "box_x2": "30.5", "box_y2": "40.0", "keypoints_1_x": "3.0", "keypoints_1_y": "4.0"}
    expected |= {"depth": "0.1", "pose_0": "", "pose_1": "-2.0", "area": "410.0", "branch_area": "7"}
    expected |= {"'=ripe": "true", "core_area": "6"}
    assert {name: row[name] for name in expected} == expected
    assert json.loads(row["embedding"]) == list(range(600))


def test_an_oriented_box_has_its_five_numbers(tmp_path):
    row = write_table(tmp_path, {"boxes": "oriented"}, boxes=np.array([[40, 30, 20, 10, -15]]))
    assert [row[f"box_{name}"] for name in ("cx", "cy", "width", "height", "angle")] == ["40", "30", "20", "10", "-15"]


def test_the_table_becomes_labels_only_when_its_box_columns_are_renamed(tmp_path):
    write_table(tmp_path)
    with pytest.raises(ValueError, match="labels"):
        read_dataset(tmp_path)
    put(tmp_path / "objects.csv", (tmp_path / "objects.csv").read_text().replace("box_", "", 4))
    [sample] = read_dataset(tmp_path).samples()
    assert Path(sample.path).name == "a.png"
    assert [(item.class_name, item.box) for item in sample.annotations] == [("cat", (10, 20, 30.5, 40))]
