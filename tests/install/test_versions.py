"""The oldest and the newest of what roihead declares. Each test prints its row of the table in docs/testing.md."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import assert_succeeded, python, require_builder
from support.versions import declared, folder_with, oldest, versions_in

TESTS = Path(__file__).parents[1]

pytestmark = pytest.mark.full_size


def pytest_with(folder, *arguments):
    command = [sys.executable, "-m", "pytest", "-q", "-n2", "--dist=loadfile", "--tb=short", *arguments]
    environment = os.environ | {"PYTHONPATH": str(folder), "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, cwd=TESTS, env=environment, capture_output=True, text=True)
    assert_succeeded(result)
    return result.stdout.splitlines()[-1]


@pytest.mark.parametrize("age", ["oldest", "newest"])
def test_exports_and_commands(age):
    """torch's own bound is tested with the wheel."""
    pins = oldest("cpu") | oldest("parquet")
    del pins["torch"]
    oldest_set = [*pins.values(), "contourpy", "imagecodecs"]  # pip picks releases of those two that suit that NumPy
    folder = folder_with(*oldest_set) if age == "oldest" else folder_with(*pins)
    outcome = pytest_with(folder, "export", "cli", "data", "release", "plugins/test_onnxruntime.py", "-k", "not gpu")
    print("\n", ", ".join(f"{name} {versions_in(folder)[name]}" for name in pins), "|", outcome)


LOGGING = """
sys.path.insert(0, sys.argv[1])
import ctypes, importlib, roihead
trt, path, messages = importlib.import_module(sys.argv[2]), roihead.library_path("tensorrt"), []

registry = trt.get_plugin_registry()
ctypes.CDLL(path)
assert registry.get_creator("nms", "1", "roihead"), "it did not register itself"
assert registry.load_library(path)

class Logger(trt.ILogger):
    def log(self, severity, message):
        messages.append((severity, message))

logger = Logger()
if sys.argv[2] == "tensorrt_rtx":
    builder = trt.Builder(logger)
else:  # It keeps a logger only while it has a runtime, which needs a GPU. So its getLogger is made to return this one.
    getter = ctypes.cast(ctypes.CDLL(f"libnvinfer_lean.so.{trt.__version__[:2]}").getLogger, ctypes.c_void_p).value
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(getter & -4096), 8192, 7)
    address = ctypes.string_at(id(logger) + object.__basicsize__, 8)  # where pybind11 keeps the C++ object's
    ctypes.memmove(getter, bytes.fromhex("48b8") + address + bytes.fromhex("c3"), 11)  # mov rax, address; ret
registry.get_creator("nms", "1", "roihead").create_plugin("", trt.PluginFieldCollection([]), trt.TensorRTPhase.BUILD)
assert [severity for severity, text in messages if "iou_threshold" in text] == [trt.ILogger.Severity.ERROR], messages
print(trt.__version__)
"""


@pytest.mark.parametrize("version", ["==10.15.*", "<11", "==11.0.*", "<12"])
def test_the_plugins_load_and_log_in_tensorrt(version):
    """PyPI has no lean runtime before 10.15."""
    require_builder("cpp")
    folder = folder_with(f"tensorrt-lean-cu12-libs{version}", f"tensorrt-lean-cu12-bindings{version}")
    result = python(
        "import sys; sys.path.insert(0, sys.argv[1]); import tensorrt_lean_libs\n" + LOGGING,
        folder,
        "tensorrt_lean_bindings",
    )
    assert_succeeded(result)
    print("\n TensorRT's lean runtime", result.stdout.split()[-1], "| registers both ways, and logs")


@pytest.mark.parametrize("version", ["==1.7.*"])
def test_the_plugins_load_log_and_build_in_tensorrt_rtx(version):
    require_builder("cpp")
    assert oldest("rtx")["tensorrt-rtx-cu13"] == "tensorrt-rtx-cu13==1.7"
    folder = folder_with(f"tensorrt-rtx-cu13{version}")
    result = python(LOGGING, folder, "tensorrt_rtx")
    assert_succeeded(result)
    outcome = pytest_with(
        folder, "plugins/test_loading.py", "release/test_formats.py", "-k", "library or engine or frames"
    )
    print("\n TensorRT-RTX", result.stdout.split()[-1], "| registers both ways, logs and builds |", outcome)


@pytest.mark.parametrize("version", ["1.4", "1.5", "1.6"])
def test_a_tensorrt_rtx_whose_parser_takes_no_plugins_is_refused_and_safe(version):
    require_builder("cpp")
    folder = folder_with(f"tensorrt-rtx-cu13=={version}.*")
    assert_succeeded(python(LOGGING, folder, "tensorrt_rtx"))
    script = "sys.path.insert(0, sys.argv[1]); from roihead.export import load_tensorrt; load_tensorrt('tensorrt_rtx')"
    assert f"1.7 or later, and this is {version}" in python(script, folder).stderr
    print("\n TensorRT-RTX", version, "| registers both ways and logs, and is refused by name")


@pytest.mark.parametrize("age", ["oldest", "newest"])
def test_the_extra_gpu_brings_cuda_and_cudnn(age):
    wanted = declared("gpu")["onnxruntime-gpu"]
    version = oldest("gpu")[wanted.name].removeprefix(wanted.name) if age == "oldest" else ""
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--dry-run", "--ignore-installed", "--report", "-"]
    report = subprocess.check_output([*command, f"{wanted.name}[{','.join(wanted.extras)}]{version}"])
    names = " ".join(item["metadata"]["name"].replace("_", "-") for item in json.loads(report)["install"])
    assert all(part in names for part in ("nvidia-cuda-runtime", "nvidia-cublas", "nvidia-cudnn")), names
