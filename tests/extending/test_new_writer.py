"""A new form of results needs only its class and a line in the table, as here."""

import json

import numpy as np
import pytest
from PIL import Image
from support.commands import run

from roihead.data.writers import WRITERS, ImageWriter, SummaryWriter


class NamesWriter(ImageWriter):
    suffix = ".txt"

    def write(self, path, image, detections):
        path.write_text(json.dumps({"size": image.size, "names": detections.names}))


class CountsWriter(SummaryWriter):
    def write(self, folder, results):
        (folder / "counts.json").write_text(json.dumps({result.stem: len(result.detections) for result in results}))


def test_detect_saves_the_new_forms(tiny_onnx, tmp_path, monkeypatch):
    monkeypatch.setitem(WRITERS, "names", NamesWriter)
    monkeypatch.setitem(WRITERS, "counts", CountsWriter)
    Image.fromarray(np.random.default_rng(0).integers(256, size=(60, 80, 3), dtype=np.uint8)).save(tmp_path / "a.png")
    output = tmp_path / "out"
    assert run("detect", tiny_onnx, tmp_path / "a.png", "--no-pictures", "-o", output)[0] == 0
    results = json.loads((output / "results.json").read_text())
    threshold = results[2]["score"]

    flags = "--save", "names", "counts", "--draw-thresh", threshold
    assert run("detect", tiny_onnx, tmp_path / "a.png", *flags, "-o", output)[0] == 0
    confident_names = [result["category_name"] for result in results if result["score"] >= threshold]
    assert 0 < len(confident_names) < len(results)
    assert json.loads((output / "names" / "a.txt").read_text()) == {"size": [60, 80], "names": confident_names}
    assert json.loads((output / "counts.json").read_text()) == {"a": len(results)}


def test_a_form_that_is_not_in_the_table_is_refused():
    with pytest.raises(SystemExit, match="2"):
        run("detect", "model.onnx", "a.png", "--save", "names")
