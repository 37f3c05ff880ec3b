"""The wheel of `make wheel`, in fresh environments with no compiler on the PATH."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from PIL import Image
from support.commands import assert_succeeded
from support.versions import oldest

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.full_size


@pytest.fixture(scope="module")
def wheel():
    wheels = list(ROOT.glob("dist/*manylinux_2_28*.whl"))
    if not wheels:
        pytest.skip("needs `make wheel`")
    names = {Path(name).name for name in zipfile.ZipFile(wheels[0]).namelist()}
    assert names >= {f"libroihead_{host}.so" for host in ("torch", "onnxruntime", "tensorrt")}
    return wheels[0]


def environment(folder, *requirements):
    """Returns a function that runs a program of it, with nothing else on the PATH."""
    subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
    subprocess.run([folder / "env/bin/pip", "install", "--quiet", "--no-compile", *requirements], check=True)
    Image.effect_noise((80, 60), 60).save(folder / "noise.png")

    def run(program, *arguments):
        settings = {"cwd": folder, "env": {"PATH": str(folder / "env/bin"), "HOME": str(folder)}}
        result = subprocess.run([program, *arguments], capture_output=True, text=True, **settings)
        assert_succeeded(result)
        return result.stdout

    return run


@pytest.mark.parametrize("torch", [oldest()["torch"], "torch"])
def test_it_exports_detects_and_builds_an_engine(wheel, torch, tmp_path):
    run = environment(tmp_path, f"{wheel}[cpu,rtx]", torch, "torchvision")
    assert "mmengine" not in run("pip", "list")
    flags = "--weights", "none", "--min-size", "96", "--max-size", "128", "--score-thresh", "0"
    for source in ("fasterrcnn_mobilenet_v3_large_320_fpn", ROOT / "tests/converters/configs/mmdetection_mask.py"):
        run("roihead", "export", source, *flags, "-o", "m.onnx")
        run("roihead", "detect", "m.onnx", "noise.png")
        assert json.loads((tmp_path / "detections/results.json").read_text())
        run("roihead", "engine", "m.onnx", "--arch", "89", "--plugins", "cpp", "-o", "m.engine")
        assert b"pyramid_roi_align" in (tmp_path / "m.engine").read_bytes()
    # An error crosses from the wheel's own C++ runtime into torch's.
    script = "import torch, roihead.ops as ops\ntry: ops.nms(torch.ones(2, 3), torch.ones(2), 0.5)\n"
    script += "except RuntimeError as error: print(error)"
    assert "boxes must have" in run("python", "-c", script)
    print("\n", run("python", "-c", "import torch; print('torch', torch.__version__)"))


def test_it_detects_with_no_torch(wheel, tmp_path):
    """With the packages that docs/install.md lists for that."""
    lines = (ROOT / "docs/install.md").read_text().splitlines()
    [packages] = (line.split()[2:] for line in lines if line.startswith("pip install contourpy"))
    run = environment(tmp_path, *packages, "onnxruntime")
    run("pip", "install", "--no-index", "--no-deps", wheel)
    assert "torch" not in run("pip", "list")
    run("roihead", "detect", ROOT / "tests/release/format_1/detector.onnx", "noise.png")
    assert json.loads((tmp_path / "detections/results.json").read_text())
