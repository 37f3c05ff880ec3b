"""Builds the C++ examples against the libraries inside the wheels, and runs them."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from support.commands import assert_succeeded
from support.models import tiny_detector
from support.onnx_models import session
from torch._inductor import aoti_load_package

import roihead
from roihead.export import Predictor, export_onnx

ROOT = Path(__file__).parents[2]
PIXELS = np.random.default_rng(0).integers(256, size=(70, 101, 3), dtype=np.uint8)
PIXELS[0, 0] = list(b"\n #")  # which a careless reader takes for more of the header
PICTURE = b"P6\n# a comment\n101 70\n255\n" + PIXELS.tobytes()


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True)


def library(runtime):
    try:
        return roihead.library_path(runtime)
    except FileNotFoundError as error:
        pytest.skip(str(error))


def onnxruntime_options(folder):
    """The headers are those that roihead's own build found. The wheel's library lacks the name that it asks for."""
    caches = "".join(cache.read_text() for cache in ROOT.glob("build/*/CMakeCache.txt"))
    options = [f"-DONNXRUNTIME_ROOT={os.environ.get('ONNXRUNTIME_ROOT', '')}"]
    options += [f"-D{line}" for line in re.findall(r"^ONNXRUNTIME_INCLUDE_DIR:PATH=/.*", caches, re.MULTILINE)[:1]]
    for path in Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*"):
        (folder / "libonnxruntime.so.1").symlink_to(path)
        options.append(f"-DONNXRUNTIME_LIBRARY={folder}/libonnxruntime.so.1")
    return options


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """A function that builds an example, and returns its path."""
    cmake = shutil.which("cmake", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))
    if not cmake:
        pytest.skip("needs CMake")
    folder = tmp_path_factory.mktemp("cpp")
    options = [f"-DTORCH_ROOT={Path(torch.__file__).parent}", *onnxruntime_options(tmp_path_factory.mktemp("lib"))]
    options.append(f"-DTENSORRT_ROOT={os.environ.get('TENSORRT_ROOT', '')}")
    if rtx := importlib.util.find_spec("tensorrt_rtx_libs"):
        options.append(f"-DTENSORRT_LIBRARY={Path(rtx.origin).parent}/libtensorrt_rtx.so.1")
    configured = run(cmake, "-S", ROOT / "examples/cpp", "-B", folder, "-DCMAKE_CXX_FLAGS=-Wall -Wextra", *options)
    assert_succeeded(configured)

    def build_example(name):
        if left_out := re.search(f"Leaving out {name}.*", configured.stdout):
            pytest.skip(left_out[0])
        assert_succeeded(run(cmake, "--build", folder, "--target", name))
        return folder / name

    return build_example


@pytest.fixture
def picture(tmp_path):
    (tmp_path / "picture.ppm").write_bytes(PICTURE)
    return tmp_path / "picture.ppm"


def assert_prints(result, labels, scores, boxes):
    assert_succeeded(result)
    assert len(labels) > 3
    printed = np.loadtxt(result.stdout.splitlines())
    np.testing.assert_array_equal(printed[:, 0], labels)
    np.testing.assert_allclose(printed[:, 1], scores, atol=1e-4)
    np.testing.assert_allclose(printed[:, 2:], boxes, atol=0.01)


def assert_fails(result, message):
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr


def test_onnxruntime_prints_the_boxes_of_python(build, picture, tmp_path):
    ops = library("onnxruntime")
    program = build("detect_onnxruntime")
    model = tmp_path / "model.onnx"
    export_onnx(tiny_detector(), model, input="frames")
    count, *outputs = session(str(model), library=True).run(
        ["count", "labels", "scores", "boxes"], {"frames": PIXELS[None]}
    )
    assert_prints(run(program, ops, model, picture), *(output[0, : count[0]] for output in outputs))

    assert_fails(run(program, ops, tmp_path / "absent.onnx", picture), "absent.onnx")
    for content, message in [(PICTURE[:-1], "cut short"), (PICTURE.replace(b"P6", b"P5", 1), "not a binary PPM")]:
        picture.write_bytes(content)
        assert_fails(run(program, ops, model, picture), message)


@pytest.mark.full_size
def test_libtorch_prints_the_boxes_of_python(build, picture, tmp_path):
    ops = library("torch")
    program = build("detect_libtorch")
    model = tmp_path / "model.pt"
    scripted = torch.jit.script(roihead.convert(tiny_detector()))
    scripted.save(model)
    with torch.no_grad():
        _, [detections] = scripted([torch.from_numpy(PIXELS).permute(2, 0, 1) / 255])
    assert_prints(run(program, ops, model, picture), detections["labels"], detections["scores"], detections["boxes"])
    assert_fails(run(program, tmp_path / "absent.so", model, picture), "absent.so")


@pytest.mark.full_size
def test_aoti_prints_the_boxes_of_python(build, picture, aoti_package):
    images = torch.nn.functional.pad(torch.from_numpy(PIXELS).permute(2, 0, 1) / 255, (0, 27, 0, 58))[None]
    sizes = torch.tensor([PIXELS.shape[:2]], dtype=torch.int32)
    package = aoti_load_package(str(aoti_package))
    outputs = dict(zip(Predictor(aoti_package).outputs, package(images.contiguous(), sizes), strict=True))
    [count] = outputs["count"]
    expected = [outputs[name][0, :count] for name in ("labels", "scores", "boxes")]
    assert_prints(run(build("detect_aoti"), library("torch"), aoti_package, picture), *expected)


def test_tensorrt_builds_and_says_that_it_needs_a_gpu(build, picture, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert_fails(run(build("detect_tensorrt"), "plugins.so", "model.engine", picture), "needs an NVIDIA GPU")
