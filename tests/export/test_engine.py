import json

import pytest
import torch
from PIL import Image
from roihead.export.format.metadata import Metadata, Resize
from roihead.export.trt import engine
from support.commands import assert_builds, each_kind_of_plugin, python, require_builder, roihead


@each_kind_of_plugin
def test_builds_with_no_gpu(tiny_onnx, plugins):
    path = assert_builds(tiny_onnx, plugins)
    stored = json.loads(path.with_name(f"{path.name}.json").read_text())
    assert (stored["builder"]["name"], stored["resize"]["max_size"], stored["class_names"][1]) == (
        "tensorrt_rtx",
        150,
        "cat",
    )


@pytest.mark.parametrize(
    ("asked", "heights", "widths"),
    [
        ((None, None, None), (32, 800, 1344), (32, 1344, 1344)),
        ((None, None, (600, 2000)), (32, 608, 608), (32, 1344, 2016)),
        (((900, 64), (900, 1500), None), (928, 928, 1344), (64, 1504, 1504)),
    ],
)
def test_the_profile_follows_the_resize_rule_and_the_flags(asked, heights, widths):
    metadata = Metadata("detector", 3, 32, resize=Resize(800, 1333, None))
    assert engine._size_ranges(metadata, *asked) == {"height": heights, "width": widths}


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
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert message in result.stderr
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_no_gpu_and_an_image_outside_the_profile_are_explained(tiny_onnx, tmp_path):
    if torch.cuda.is_available():
        pytest.skip("needs a machine with no GPU")
    Image.new("RGB", (300, 100)).save(tmp_path / "wide.png")
    command = "detect", assert_builds(tiny_onnx, "python"), tmp_path / "wide.png", "-o", tmp_path / "out"
    result = roihead(*command)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert "only on an NVIDIA GPU" in result.stderr

    script = f"""
import onnxruntime
from roihead.export import load_tensorrt
from roihead import cli
from support.rehearsal import engine_of
with engine_of(load_tensorrt("tensorrt_rtx"), onnxruntime.InferenceSession("{tiny_onnx}"), [(1, 3, 96, 96)] * 3):
    sys.exit(cli.main())
"""
    result = python(script, *command)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert "is 96x160, but the model takes 96x96. Build the engine again" in result.stderr
    assert not (tmp_path / "out" / "results.json").exists()
