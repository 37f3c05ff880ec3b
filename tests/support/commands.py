"""Runs the `roihead` command, and Python in a process of its own."""

import contextlib
import importlib.util
import io
import subprocess
import sys

import pytest

from roihead import cli
from roihead._native import find_library
from roihead._table import build_info


def python(script, *arguments, without=()):
    """Runs `script` as if the modules in `without` were not installed."""
    hide = f"import sys; sys.modules.update(dict.fromkeys({list(without)})); sys.path += {sys.path}\n"
    return subprocess.run([sys.executable, "-c", hide + script, *map(str, arguments)], capture_output=True, text=True)


def roihead(*arguments, without=()):
    return python("from roihead.cli import main; sys.exit(main())", *arguments, without=without)


def peak_memory(*arguments):
    """Runs a command, which must succeed, in a process of its own. Returns its output and its peak memory in bytes."""
    script = """
from roihead import cli
assert cli.main() == 0
print(next(line for line in open("/proc/self/status") if "VmHWM" in line), file=sys.stderr)
"""
    result = python(script, *arguments)
    assert_succeeded(result)
    kibibytes = int(result.stderr.split()[-2])
    return result.stdout, kibibytes * 1024


def run(*arguments):
    """Runs the command in this process. Returns its status, output and errors."""
    output = io.StringIO()
    errors = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        status = cli.main([str(argument) for argument in arguments])
    return status, output.getvalue(), errors.getvalue()


def assert_succeeded(result):
    assert result.returncode == 0, result.stdout + result.stderr


def require_builder(plugins="python", runtime="tensorrt_rtx"):
    if not importlib.util.find_spec(runtime):
        pytest.skip(f"needs {runtime}")
    if not build_info()["cuda_architectures"]:
        pytest.skip("roihead was built without nvcc")
    if plugins == "cpp" and not find_library("roihead_tensorrt"):
        pytest.skip("roihead was built without TensorRT's headers: set TENSORRT_ROOT")


def assert_builds(onnx_path, plugins, op="pyramid_roi_align", warning=""):
    """Builds an engine with no GPU and no torch. Returns its path."""
    require_builder(plugins)
    engine = onnx_path.with_suffix(f".{plugins}.engine")
    result = roihead("engine", onnx_path, "--arch", 89, "--plugins", plugins, "-o", engine, without=["torch"])
    assert_succeeded(result)
    assert warning in result.stderr
    assert op.encode() in engine.read_bytes()
    return engine


each_kind_of_plugin = pytest.mark.parametrize("plugins", ["cpp", "python"])
