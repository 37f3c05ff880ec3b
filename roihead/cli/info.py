"""`roihead info`: what is installed and built, and how to get what is not."""

import argparse
import platform
from importlib import metadata

from .. import __version__
from .._native import HOW_TO_GET, find_library
from .._table import build_info, deployable_ops
from .output import say

SUMMARY = "show versions, and which libraries were built"
# Each package's distributions, and how to get one.
_PACKAGES = {
    "torch": (["torch"], "pip install torch"),
    "torchvision": (["torchvision"], "pip install torchvision"),
    "onnx": (["onnx"], "pip install onnx"),
    "onnxruntime": (["onnxruntime-gpu", "onnxruntime"], "the extra `cpu` or `gpu`"),
    "tensorrt": (["tensorrt", "tensorrt-cu13", "tensorrt-cu12"], "the extra `gpu`"),
    "tensorrt-rtx": (["tensorrt-rtx", "tensorrt-rtx-cu13", "tensorrt-rtx-cu12"], "the extra `rtx`"),
}


def _version(distributions: list[str], how: str) -> str:
    versions = (found.version for name in distributions for found in metadata.distributions(name=name))
    return next(versions, f"not installed: {how}")


def add_flags(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(arguments: argparse.Namespace) -> int:
    """Imports none of the packages that it lists."""
    build = build_info()
    rows = {
        "roihead": __version__,
        "python": f"{platform.python_version()} on {platform.machine()}",
        **{name: _version(*how) for name, how in _PACKAGES.items()},
        "ops": ", ".join(op.name for op in deployable_ops()),
        "CPU kernels": build["cpu_isa"] or "none: ROIHEAD_CPU_ISA names a build that this CPU cannot run",
        "CUDA kernels": build["cuda_architectures"].replace("-real", "")
        or "not built. Put nvcc on the PATH and install roihead again.",
        **{
            f"{runtime} library": find_library(f"roihead_{runtime}") or f"not built. {how}"
            for runtime, how in HOW_TO_GET.items()
        },
    }
    say(*(f"{name:<21}{value}" for name, value in rows.items()))
    return 0
