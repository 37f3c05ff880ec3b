"""`roihead info`: what is installed and built, and how to get what is not."""

import argparse
import contextlib
import platform
from importlib import metadata

from .. import __version__
from .._native import HOW_TO_GET, find_library
from .._table import build_info, deployable_ops
from .output import say

SUMMARY = "show versions, and which libraries were built"
_LABEL_WIDTH = 21
# For each package: the distributions that provide it, and how to get one.
_PACKAGES = {
    "torch": (["torch"], "pip install torch"),
    "torchvision": (["torchvision"], "pip install torchvision"),
    "onnx": (["onnx"], "pip install onnx"),
    "onnxruntime": (["onnxruntime-gpu", "onnxruntime"], "the extra `cpu` or `gpu`"),
    "huggingface_hub": (["huggingface_hub"], "pip install huggingface_hub, for hf:// addresses"),
    "tensorrt": (["tensorrt", "tensorrt-cu13", "tensorrt-cu12"], "the extra `gpu`"),
    "tensorrt-rtx": (["tensorrt-rtx", "tensorrt-rtx-cu13", "tensorrt-rtx-cu12"], "the extra `rtx`"),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Adds nothing, since this command has no flags."""


def run(arguments: argparse.Namespace) -> int:
    """Prints the report, without importing any of the packages that it lists."""
    report = {"roihead": __version__, "python": f"{platform.python_version()} on {platform.machine()}"}
    for package, (distributions, how_to_get) in _PACKAGES.items():
        report[package] = _installed_version(distributions) or f"not installed: {how_to_get}"

    report["ops"] = ", ".join(op.name for op in deployable_ops())
    report["CPU kernels"] = build_info()["cpu_isa"] or "none: ROIHEAD_CPU_ISA names a build that this CPU cannot run"
    cuda_architectures = build_info()["cuda_architectures"].replace("-real", "")
    report["CUDA kernels"] = cuda_architectures or "not built. Put nvcc on the PATH and install roihead again."
    for runtime, how_to_get in HOW_TO_GET.items():
        library = find_library(f"roihead_{runtime}")
        report[f"{runtime} library"] = str(library) if library else f"not built. {how_to_get}"

    for label, value in report.items():
        say(f"{label:<{_LABEL_WIDTH}}{value}")
    return 0


def _installed_version(distributions: list[str]) -> str | None:
    """Returns the version of the first of these distributions that is installed."""
    for name in distributions:
        with contextlib.suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    return None
