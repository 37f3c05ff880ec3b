"""The benchmarks' logic, on small sizes. Times are not judged here."""

import json
import math
import re
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from PIL import Image
from support import rehearsal

from benchmarks import __main__ as command
from benchmarks import accuracy, timing, workers
from benchmarks.gpu_report.goals import GOALS
from benchmarks.journal import RESTART
from benchmarks.recorder import Group
from benchmarks.workloads import SMALL, Workload

DOCS = Path(__file__).parents[1] / "docs"
SLOW_GROUPS = ["full-size", "predictor"]
TRAINED_GROUPS = ["whole", "train", "real", "tiles", "designed", "tuning"]  # which need the real images


def rows_of(path):
    return {line.split(" | ")[0] for line in path.read_text().splitlines() if line.startswith("| ")}


@pytest.mark.full_size
def test_the_workloads_agree_with_their_peers_and_get_into_the_docs(tmp_path):
    shutil.copy(DOCS / "performance.md", tmp_path)
    groups = [name for name in command.NAMES if name not in SLOW_GROUPS + TRAINED_GROUPS]
    assert command.run(SMALL, groups, tmp_path / "table.md", tmp_path) == 0
    assert {"| pool, NCHW", "| box head in ONNX Runtime", "| pool, NCHW, 4 boxes"} <= rows_of(tmp_path / "table.md")
    page = (tmp_path / "performance.md").read_text()
    before = (DOCS / "performance.md").read_text()
    _, measured = (tmp_path / "table.md").read_text().split("## The op library\n")
    assert measured.partition("\n## ")[0] in page
    assert "Left out" not in page
    assert (page[:100], page[-100:]) == (before[:100], before[-100:])


def test_the_trained_detectors_are_left_out_where_they_are_absent(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ROIHEAD_SHARED", str(tmp_path))
    assert command.run(SMALL, TRAINED_GROUPS, tmp_path / "table.md") == 0
    assert not rows_of(tmp_path / "table.md")
    assert "set ROIHEAD_SHARED" in capsys.readouterr().out


def test_each_row_is_written_at_once_and_a_failure_costs_no_other(tmp_path, monkeypatch):
    table = tmp_path / "table.md"
    rows_so_far = []

    def workloads(setup):
        yield Workload("first", lambda: 1, lambda: 1)
        rows_so_far.extend(rows_of(table))
        yield Workload("disagrees", lambda: 1, lambda: 2)
        yield Workload("lacks a package", lambda: __import__("absent_package"), lambda: 1)
        yield Workload("imports a wrong name", lambda: __import__("json.absent"), lambda: 1)
        yield Workload("second", lambda: 1, lambda: 1)
        raise RuntimeError("out of memory")

    groups = Group("a", "A", workloads), Group("b", "B", lambda setup: iter([["third", "1"]]), ("Work", "ms"))
    monkeypatch.setattr(command, "GROUPS", groups)
    shutil.copy(DOCS / "performance.md", tmp_path)
    assert command.run(SMALL, ["a", "b"], table, docs=tmp_path) == 1
    assert rows_so_far.count("| first") == 1
    assert rows_of(table) == {"| Workload", "| first", "| second", "| Work", "| third"}
    text = table.read_text()
    assert "- needs absent_package: lacks a package\n" in text
    assert re.findall("### (.*)", text) == ["disagrees", "imports a wrong name", "a (A)"]
    assert "RuntimeError: out of memory" in text
    assert (tmp_path / "performance.md").read_text() == (DOCS / "performance.md").read_text()


def test_the_docs_keep_each_table_that_was_not_measured_whole(tmp_path, monkeypatch, capsys):
    def group(name, table):
        return Group(name, table, lambda setup: iter([Workload(f"new {name}", list, list, tolerance=math.inf)]))

    groups = group("a", "Beside the peers"), group("b", "B"), group("c", "B"), group("d", "D"), group("e", "E")
    monkeypatch.setattr(command, "GROUPS", groups)
    old = {title: f"## {title}\n\nAnother machine.\n\n| old {title} | 1 |\n\n" for title in "BDE"}
    mark = "<!-- make bench writes what lies between these marks -->\n"
    path = tmp_path / "performance.md"
    path.write_text(mark.join(["## Before\n", "".join(old.values()), "## After\n"]))

    assert command.run(SMALL, ["a", "b", "d"], None, docs=tmp_path) == 0
    page = path.read_text()
    assert re.findall("## (.*)", page) == ["Before", "Beside the peers", "B", "D", "E", "After"]
    assert rows_of(path) == {"| Workload", "| new a", "| old B", "| new d", "| old E"}
    assert old["B"] in page
    assert old["E"] in page
    assert re.search(r"## D\n\n.+ threads, torch .+, medians of 1\.\n\n\| Workload", page)
    assert 'keep their table "B", which also needs: c' in capsys.readouterr().err
    assert Image.open(tmp_path / "speed.png").width > 500

    (tmp_path / "speed.png").write_text("an earlier chart")
    assert command.run(SMALL, ["b", "c"], None, docs=tmp_path) == 0
    assert rows_of(path) == {"| Workload", "| new a", "| new b", "| new c", "| new d", "| old E"}
    assert (tmp_path / "speed.png").read_text() == "an earlier chart"


def test_a_burst_gives_the_median_of_its_images_medians(monkeypatch):
    rounds = [[1, 5, 90], [10, 20, 30], [2, 700, 80], [10, 21, 30], [3, 6, 70], [10, 22, 30]]  # two sides in turn
    monkeypatch.setattr(timing, "_time_burst", mock.Mock(side_effect=rounds))
    assert timing.medians_in_bursts([[list] * 3, [list] * 3], repeats=3) == [6, 21]


def write_stand_in_peer(path):
    """Writes an ONNX model that takes what the peer does."""
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 8, opset_import: ["" : 18]>
        peer (float[1, 3, 320, 320] images) => (float[1, 3, 320, 320] output) { output = Relu(images) }"""
    onnx.save(onnx.parser.parse_model(text), path)
    return path


def test_missing_runs_and_a_missing_peer_are_left_out_by_name(tmp_path, monkeypatch):
    for name in ("nuclei", "bccd"):
        (tmp_path / "data" / name / "images").mkdir(parents=True)
    Image.new("L", (256, 256)).save(tmp_path / "data/nuclei/images/a.png")
    images = [{"file_name": "a.png", "width": 256, "height": 256}]
    (tmp_path / "data/nuclei/val.json").write_text(json.dumps({"images": images}))
    monkeypatch.setenv("ROIHEAD_SHARED", str(tmp_path))
    monkeypatch.setenv("ROIHEAD_ACCURACY", str(tmp_path / "runs"))
    monkeypatch.delenv("YOLO_ONNX", raising=False)
    table = tmp_path / "table.md"
    assert command.run(SMALL, ["designed", "tuning"], table) == 0
    assert not rows_of(table)
    assert "set YOLO_ONNX" in table.read_text()
    runs = re.findall("make bench-accuracy ONLY=(.+?):", table.read_text())
    assert runs == ["nano-nuclei", "small-nuclei", "medium-nuclei", "nuclei", "tuning"]


def test_a_broken_cuda_context_ends_the_process_and_the_next_goes_on(tmp_path, monkeypatch):
    calls = []

    def fault():
        calls.append("fault")
        monkeypatch.setattr("torch.cuda.is_initialized", lambda: True)
        monkeypatch.setattr("torch.cuda.synchronize", mock.Mock(side_effect=RuntimeError("an illegal memory access")))
        torch.cuda.synchronize()

    def workloads(setup):
        yield Workload("before", lambda: calls.append("before"), list, tolerance=math.inf)
        yield Workload("fault", fault, list)
        yield Workload("after", lambda: calls.append("after"), list, tolerance=math.inf)

    monkeypatch.setattr(command, "GROUPS", [Group("a", "A", workloads)])
    arguments = SMALL, ["a"], tmp_path / "table.md", None, tmp_path / "journal"
    assert command.run(*arguments) == RESTART
    assert set(calls) == {"before", "fault"}
    calls.clear()
    assert command.run(*arguments) == 1
    assert set(calls) == {"after"}
    assert rows_of(tmp_path / "table.md") == {"| Workload", "| before", "| after"}


@pytest.mark.full_size
def test_the_slow_workloads_agree_with_their_peers(tmp_path):
    assert command.run(SMALL, SLOW_GROUPS, tmp_path / "table.md") == 0
    assert {"| full-size in ONNX Runtime, INT8", '| `masks="rle"`', "| Backbone"} <= rows_of(tmp_path / "table.md")


@pytest.mark.full_size
def test_a_mosaic_is_scored(shared, tmp_path):
    assert command.run(SMALL, ["tiles"], tmp_path / "table.md") == 0
    size, _, box_ap, mask_ap, *_ = (tmp_path / "table.md").read_text().splitlines()[-1].split(" | ")
    assert size == "| 512\N{MULTIPLICATION SIGN}512"
    assert min(float(box_ap), float(mask_ap)) > 0.3


@pytest.mark.full_size
def test_as_on_a_gpu(tmp_path):
    with rehearsal.torch_cuda():
        assert command.run(replace(SMALL, gpu=True), command.NAMES, tmp_path / "table.md") == 0
    assert {f"| {goal.row_name}" for goal in GOALS if "engine" not in goal.row_name} <= rows_of(tmp_path / "table.md")
    for model in ("nano", "small", "medium"):
        assert {f"| {model} in torch, fp16", f"| {model} in ONNX Runtime, fp16"} <= rows_of(tmp_path / "table.md")


@pytest.mark.parametrize(("value", "status", "verdict"), [(0.6, 0, "met"), (0.4, 1, "MISSED"), (0.8, 1, "MISSED")])
def test_accuracy_is_measured_once_and_held_to_its_bounds(value, status, verdict, tmp_path, monkeypatch, capsys):
    (tmp_path / "data" / "nuclei").mkdir(parents=True)
    monkeypatch.setenv("ROIHEAD_SHARED", str(tmp_path))
    results = [[accuracy.Figure("AP", value, 0.5, 0.7)]]  # a second measurement would find none left
    monkeypatch.setitem(accuracy.MEASUREMENTS, "bccd", lambda workspace: results.pop())
    for _ in range(2):
        assert accuracy.main(["bccd", "-o", str(tmp_path / "out")]) == status
        assert f"AP: {value:.4f} (must be above 0.5 and below 0.7: {verdict})" in capsys.readouterr().out


def write_few_images(shared, folder, name):
    """Adds a COCO data set to a shared folder, with four images in each split."""
    source = shared / "data" / name
    data = folder / "data" / name
    data.mkdir(parents=True)
    (data / "images").symlink_to(source / "images")
    for split in ("train.json", "val.json"):
        coco = json.loads((source / split).read_text())
        coco["images"] = coco["images"][:4]
        image_ids = {image["id"] for image in coco["images"]}
        coco["annotations"] = [item for item in coco["annotations"] if item["image_id"] in image_ids]
        (data / split).write_text(json.dumps(coco))


@pytest.mark.full_size
def test_a_rehearsal_of_the_accuracy_benchmark(shared, tmp_path, monkeypatch, capsys):
    """It takes one measurement of each kind. Three steps are too few to meet the bounds."""
    for name in ("nuclei", "bccd", "tubes"):
        write_few_images(shared, tmp_path, name)
    (tmp_path / "models").symlink_to(shared / "models")
    monkeypatch.setenv("ROIHEAD_SHARED", str(tmp_path))
    names = ["nuclei", "example-padded", "fifth-band", "tubes", "partial-labels", "oriented-stretched"]
    names += ["small-nuclei", "small-tubes"]
    assert accuracy.main([*names, "--steps", "3", "-o", str(tmp_path / "out")]) == 1
    assert {path.stem for path in (tmp_path / "out" / "3-steps").glob("*.json")} == set(names)
    output = capsys.readouterr().out
    assert "(must be above 0.558: MISSED)" in output
    assert "(must be above 0.95: MISSED)" in output


@pytest.mark.full_size
def test_a_designed_model_is_timed_scored_once_and_plotted(shared, tmp_path, monkeypatch):
    write_few_images(shared, tmp_path, "nuclei")
    monkeypatch.setenv("ROIHEAD_SHARED", str(tmp_path))
    monkeypatch.setenv("ROIHEAD_ACCURACY", str(tmp_path / "3-steps"))
    monkeypatch.setenv("YOLO_ONNX", str(write_stand_in_peer(tmp_path / "peer.onnx")))
    assert accuracy.main(["nano-nuclei", "--steps", "3", "-o", str(tmp_path)]) == 1
    shutil.copy(DOCS / "performance.md", tmp_path)
    table = tmp_path / "table.md"
    assert command.run(SMALL, ["designed"], table, docs=tmp_path) == 0
    assert rows_of(table) == {"| Model", "| YOLO26n-seg", "| nano", "| nano, INT8"}
    assert rows_of(table) <= rows_of(tmp_path / "performance.md")
    assert Image.open(tmp_path / "models.png").width > 500

    monkeypatch.setattr("roihead.evaluate", mock.Mock(side_effect=AssertionError("scored again")))
    monkeypatch.setattr("roihead.export.load_model", mock.Mock(side_effect=AssertionError("exported again")))
    assert command.run(SMALL, ["designed"], table) == 0


@pytest.mark.full_size
def test_the_benchmark_of_workers_has_a_row_for_images_and_one_for_tiles(tiny_onnx, tmp_path, capsys):
    Image.effect_noise((64, 64), 50).save(tmp_path / "a.png")
    workers.main([str(tiny_onnx), str(tmp_path), "--images", "8", "--mosaic", "2"])
    _, _, images, tiles = capsys.readouterr().out.splitlines()
    assert images.startswith("| 8 images")
    assert tiles.startswith("| One image of 512")
