"""objects.parquet, as pyarrow reads it back."""

import json
import os
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from PIL import Image
from support.commands import run
from support.output_files import PIXELS

from roihead.data.writers import WRITERS, ImageResult, WriterSettings
from roihead.structures import Detections
from roihead.structures.dataset import Category

SETTINGS = WriterSettings({1: Category(7, "cat")})


def written(folder, images):
    results = (ImageResult(Path(name), name, name, detections) for name, detections in images)
    WRITERS["parquet"](SETTINGS).write(folder, results)
    return pyarrow.parquet.ParquetFile(folder / "objects.parquet")


def cats(count):
    boxes = np.ones((count, 4), np.float32)
    return Detections({"boxes": boxes, "labels": np.ones(count, int), "scores": np.ones(count, np.float32)})


def test_the_rows_are_those_of_results_json(tiny_onnx, tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    flags = "--save", "parquet", "--draw-thresh", 0, "--no-pictures", "-o", tmp_path / "out"
    assert run("detect", tiny_onnx, tmp_path / "a.png", *flags)[0] == 0
    results = json.loads((tmp_path / "out/results.json").read_text())
    rows = pyarrow.parquet.read_table(tmp_path / "out/objects.parquet").to_pylist()
    assert len(rows) == len(results) > 0
    for row, result in zip(rows, results, strict=True):
        x, y, width, height = result["bbox"]
        assert [row[f"box_{side}"] for side in ("x1", "y1", "x2", "y2")] == pytest.approx([x, y, x + width, y + height])
        assert (row["file"], row["score"]) == (result["file_name"], result["score"])
        assert (row["class"], row["class_id"]) == (result["category_name"], result["category_id"])


def test_every_kind_of_column_is_kept(tmp_path):
    mask = {"size": [2, 2], "counts": "04"}
    columns = {
        "boxes": np.array([[1, 2, 3, 4, 0.5]] * 2, np.float32),
        "labels": np.array([1, 1]),
        "scores": np.array([0.75, 0.25], np.float32),
        "masks": [mask, mask],
        "keypoints": np.arange(12, dtype=np.float32).reshape(2, 2, 3),
        "file": np.array([8, 9]),  # a custom output with a name that is taken
    }
    detections = Detections(columns, {"boxes": "oriented", "masks": "masks", "keypoints": "points"}, mask_form="rle")
    full = detections.with_columns({"limit_reached": np.ones(2, bool)})
    images = [("empty", detections[:0]), (os.fsdecode(b"caf\xe9"), full), ("b", detections)]
    first, second = written(tmp_path, images).read().to_pylist()
    assert first == {
        **{"file": "caf\\udce9", "number": 1, "class": "cat", "class_id": 7, "score": 0.75},
        **{"box_cx": 1, "box_cy": 2, "box_width": 3, "box_height": 4, "box_angle": 0.5},
        **{"masks": mask, "keypoints": [[0, 1, 2], [3, 4, 5]], "branch_file": 8, "limit_reached": True},
    }
    assert second == first | {"file": "b", "limit_reached": False}
    empty = written(tmp_path, images[:1]).read()
    assert (empty.num_rows, empty.column_names) == (0, list(first))


def test_row_groups_reach_the_disk_while_results_still_come(tmp_path):
    sizes = []

    def images():
        for index in range(30):
            yield str(index), cats(10_000)
        sizes.append((tmp_path / "objects.parquet").stat().st_size)

    metadata = written(tmp_path, images()).metadata
    assert (metadata.num_rows, metadata.num_row_groups) == (300_000, 5)
    assert sizes[0] > (tmp_path / "objects.parquet").stat().st_size / 2
