import importlib.machinery
import importlib.util
import json
import sys
from pathlib import Path

import onnx
import pytest
import torch
from PIL import Image
from support.commands import assert_builds, each_kind_of_plugin, python, require_builder, roihead, run

from roihead.export import load_tensorrt
from roihead.export.trt.profile import ProfileOptions, axis_ranges
from roihead.structures.metadata import Metadata, Resize
from roihead.upgrades import adapt_frames_for_tensorrt


@each_kind_of_plugin
def test_builds_with_no_gpu(tiny_onnx, plugins):
    path = assert_builds(tiny_onnx, plugins)
    stored = json.loads(path.with_name(f"{path.name}.json").read_text())
    assert stored["builder"]["name"] == "tensorrt_rtx"
    assert stored["resize"]["max_size"] == 150
    assert stored["class_names"][1] == "cat"


@pytest.mark.parametrize(
    ("options", "heights", "widths"),
    [
        (ProfileOptions(), (32, 800, 1344), (32, 1344, 1344)),
        (ProfileOptions(max_size=(600, 2000)), (32, 608, 608), (32, 1344, 2016)),
        (ProfileOptions(min_size=(900, 64), opt_size=(900, 1500)), (928, 928, 1344), (64, 1504, 1504)),
    ],
)
def test_the_profile_follows_the_resize_rule_and_the_flags(options, heights, widths):
    ranges = axis_ranges(Metadata("detector", 3, 32, resize=Resize(800, 1333, None)), options)
    assert ranges == {"height": heights, "width": widths, "batch": (1, 1, 4), "proposals": (1, 1000, 1000)}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--arch", "90"], "not for 90"),
        (["--arch", "8.9", "--min-size", "128", "--max-size", "64x64"], "min <= opt <= max for the height"),
        (["--arch", "sm_89", "--opt-batch", "3", "--max-batch", "2"], "opt_batch <= max_batch"),
    ],
)
def test_a_failure_is_short_and_keeps_the_old_engine(tiny_onnx, tmp_path, flags, message):
    require_builder()
    (tmp_path / "m.engine").write_text("old")
    result = roihead("engine", tiny_onnx, "-o", tmp_path / "m.engine", *flags)
    assert result.returncode == 1
    assert len(result.stderr.splitlines()) == 1
    assert message in result.stderr
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_no_gpu_is_explained(tiny_onnx, tmp_path):
    if torch.cuda.is_available():
        pytest.skip("needs a machine with no GPU")
    Image.new("RGB", (300, 100)).save(tmp_path / "wide.png")
    result = roihead("detect", assert_builds(tiny_onnx, "python"), tmp_path / "wide.png", "-o", tmp_path / "out")
    assert result.returncode == 1
    assert len(result.stderr.splitlines()) == 1
    assert "only on an NVIDIA GPU" in result.stderr


def test_only_a_cast_reads_the_frames_of_a_file_of_the_first_release():
    model = onnx.load(Path(__file__).parents[1] / "release/format_1/frames.onnx")
    adapt_frames_for_tensorrt(model.graph)
    onnx.checker.check_model(model)
    assert {node.op_type for node in model.graph.node if "frames" in node.input} == {"Cast"}


def test_a_tensorrt_that_is_too_old_is_refused_by_name(monkeypatch):
    old_tensorrt = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("tensorrt", loader=None))
    old_tensorrt.__version__ = "10.2.0"
    monkeypatch.setitem(sys.modules, "tensorrt", old_tensorrt)
    with pytest.raises(RuntimeError, match=r"10\.3 or later, and this is 10\.2"):
        load_tensorrt()


def test_the_timing_cache_is_read_again_and_another_file_is_left_alone(tiny_onnx, tmp_path):
    require_builder()
    command = ["engine", tiny_onnx, "--arch", 89, "-o", tmp_path / "m.engine"]
    cache = tmp_path / "m.engine.timing"
    for _ in range(2):
        result = roihead(*command)
        assert result.returncode == 0
        assert result.stderr == ""
        assert cache.stat().st_size > 0
    cache.write_text("my notes")
    result = roihead(*command)
    assert result.returncode == 0
    assert cache.read_text() == "my notes"
    assert "is no timing cache" in result.stderr
    assert "needs a file of its own" in run(*command, "--timing-cache", tiny_onnx)[2]


def test_a_build_shows_its_progress_on_a_terminal_and_stops_at_a_signal(tiny_onnx, tmp_path):
    require_builder()
    script = """
import signal
from roihead import cli
from roihead.export.trt import progress
sys.stderr.isatty = lambda: True
signal.signal(signal.SIGINT, signal.default_int_handler)
progress.tqdm.update = lambda *_: signal.raise_signal(signal.SIGINT)
sys.exit(cli.main())"""
    result = python(script, "engine", tiny_onnx, "--arch", 89, "-o", tmp_path / "m.engine")
    assert result.returncode == 130
    assert list(tmp_path.iterdir()) == []
    assert "step/s" in result.stderr
    assert "Traceback" not in result.stderr
