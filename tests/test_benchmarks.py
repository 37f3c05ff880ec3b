"""The benchmarks' logic, on small sizes. Times are not judged here."""

import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from support import rehearsal

from benchmarks import __main__ as command
from benchmarks.workloads import Setup

DOCS = Path(__file__).parents[1] / "docs"
SMALL = {
    "device": torch.device("cpu"),
    "size": (128, 192),
    "frame": (180, 320),
    "blocks": (1, 1, 1, 1),
    "channels": 8,
    "boxes": 80,
}


def rows_of(path):
    return {line.split(" | ")[0] for line in path.read_text().splitlines() if line.startswith("| ")}


@pytest.mark.parametrize("left_out", [{"full-size", "predictor"}, pytest.param(set(), marks=pytest.mark.full_size)])
def test_every_workload_agrees_with_its_peer_and_gets_into_the_docs(left_out, tmp_path, monkeypatch):
    monkeypatch.setenv("ROIHEAD_SHARED", str(tmp_path))  # whose detectors the next test runs
    shutil.copy(DOCS / "performance.md", tmp_path)
    command.run(Setup(**SMALL), sorted({*command.GROUPS} - left_out), 1, tmp_path / "table.md", tmp_path)
    assert {"| pool, NCHW", "| box head in ONNX Runtime", "| pool, NCHW, 4 boxes"} <= rows_of(tmp_path / "table.md")
    page, before = ((folder / "performance.md").read_text() for folder in (tmp_path, DOCS))
    assert (tmp_path / "table.md").read_text() in page
    assert (page[:100], page[-100:]) == (before[:100], before[-100:])
    assert Image.open(tmp_path / "speed.png").width > 500


@pytest.mark.full_size
def test_as_on_a_gpu(tmp_path):
    with rehearsal.torch_cuda():
        command.run(Setup(**SMALL, gpu=True), command.GROUPS, 1, tmp_path / "table.md")
    assert {f"| {name}, fp16, as a CUDA graph" for name in ("box head", "head step")} <= rows_of(tmp_path / "table.md")
