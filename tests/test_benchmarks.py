"""The benchmarks' logic, on small sizes. Times are not judged here."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from support import rehearsal

from benchmarks import __main__ as command
from benchmarks import accuracy
from benchmarks.workloads import Setup

DOCS = Path(__file__).parents[1] / "docs"
SMALL = {
    "device": torch.device("cpu"),
    "size": (128, 192),
    "frame": (180, 320),
    "blocks": (1, 1, 1, 1),
    "mosaics": ((2, 2),),
    "channels": 8,
    "boxes": 80,
}
SLOW_GROUPS = ["full-size", "predictor"]
TRAINED_GROUPS = ["whole", "train", "real", "tiles"]  # which need the real images


def rows_of(path):
    return {line.split(" | ")[0] for line in path.read_text().splitlines() if line.startswith("| ")}


def test_the_workloads_agree_with_their_peers_and_get_into_the_docs(tmp_path):
    shutil.copy(DOCS / "performance.md", tmp_path)
    groups = [name for name in command.GROUPS if name not in SLOW_GROUPS + TRAINED_GROUPS]
    command.run(Setup(**SMALL), groups, 1, tmp_path / "table.md", tmp_path)
    assert {"| pool, NCHW", "| box head in ONNX Runtime", "| pool, NCHW, 4 boxes"} <= rows_of(tmp_path / "table.md")
    page = (tmp_path / "performance.md").read_text()
    before = (DOCS / "performance.md").read_text()
    assert (tmp_path / "table.md").read_text() in page
    assert (page[:100], page[-100:]) == (before[:100], before[-100:])
    assert Image.open(tmp_path / "speed.png").width > 500


def test_the_trained_detectors_are_left_out_where_they_are_absent(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ROIHEAD_SHARED", str(tmp_path))
    command.run(Setup(**SMALL), TRAINED_GROUPS, 1, tmp_path / "table.md")
    assert not rows_of(tmp_path / "table.md")
    assert "set ROIHEAD_SHARED" in capsys.readouterr().err


@pytest.mark.full_size
def test_the_slow_workloads_agree_with_their_peers(tmp_path):
    command.run(Setup(**SMALL), SLOW_GROUPS, 1, tmp_path / "table.md")
    assert {"| full-size in ONNX Runtime, INT8", '| `masks="rle"`', "| Other nodes"} <= rows_of(tmp_path / "table.md")


@pytest.mark.full_size
def test_a_mosaic_is_scored(shared, tmp_path):
    command.run(Setup(**SMALL), ["tiles"], 1, tmp_path / "table.md")
    size, _, box_ap, mask_ap, *_ = (tmp_path / "table.md").read_text().splitlines()[-1].split(" | ")
    assert size == "| 512\N{MULTIPLICATION SIGN}512"
    assert min(float(box_ap), float(mask_ap)) > 0.3


@pytest.mark.full_size
def test_as_on_a_gpu(tmp_path):
    with rehearsal.torch_cuda():
        command.run(Setup(**SMALL, gpu=True), command.GROUPS, 1, tmp_path / "table.md")
    assert {f"| {name}, fp16, as a CUDA graph" for name in ("box head", "head step")} <= rows_of(tmp_path / "table.md")


@pytest.mark.parametrize(("value", "status", "verdict"), [(0.6, 0, "met"), (0.4, 1, "MISSED"), (0.8, 1, "MISSED")])
def test_accuracy_is_measured_once_and_held_to_its_bounds(value, status, verdict, tmp_path, monkeypatch, capsys):
    (tmp_path / "data" / "nuclei").mkdir(parents=True)
    monkeypatch.setenv("ROIHEAD_SHARED", str(tmp_path))
    results = [[accuracy.Figure("AP", value, 0.5, 0.7)]]  # a second measurement would find none left
    monkeypatch.setitem(accuracy.MEASUREMENTS, "bccd", lambda workspace: results.pop())
    for _ in range(2):
        assert accuracy.main(["bccd", "-o", str(tmp_path / "out")]) == status
        assert f"AP: {value:.4f} (must be above 0.5 and below 0.7: {verdict})" in capsys.readouterr().out


def write_few_nuclei(shared, folder):
    """Makes a shared folder with four images in each split."""
    source = shared / "data" / "nuclei"
    data = folder / "data" / "nuclei"
    data.mkdir(parents=True)
    (data / "images").symlink_to(source / "images")
    (folder / "models").symlink_to(shared / "models")
    for name in ("train.json", "val.json"):
        coco = json.loads((source / name).read_text())
        coco["images"] = coco["images"][:4]
        image_ids = {image["id"] for image in coco["images"]}
        coco["annotations"] = [item for item in coco["annotations"] if item["image_id"] in image_ids]
        (data / name).write_text(json.dumps(coco))


@pytest.mark.full_size
def test_a_rehearsal_of_the_accuracy_benchmark(shared, tmp_path, monkeypatch, capsys):
    """It takes one measurement of each kind. Three steps are too few to meet the bounds."""
    write_few_nuclei(shared, tmp_path)
    monkeypatch.setenv("ROIHEAD_SHARED", str(tmp_path))
    names = ["nuclei", "example-padded", "fifth-band", "oriented"]
    assert accuracy.main([*names, "--steps", "3", "-o", str(tmp_path / "out")]) == 1
    assert {path.stem for path in (tmp_path / "out" / "3-steps").glob("*.json")} == set(names)
    output = capsys.readouterr().out
    assert "(must be above 0.558: MISSED)" in output
    assert "Resuming after step 3" in output  # the upright run is the default recipe's
