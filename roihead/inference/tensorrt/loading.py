"""Imports TensorRT or TensorRT-RTX, and gives it roihead's plugins."""

import ctypes
import functools
import importlib
import importlib.util
import threading
from collections.abc import Sequence
from typing import Any

from ... import library_path
from ..._native import find_library
from ..._table import build_info

RUNTIMES = ("tensorrt", "tensorrt_rtx")
_OLDEST = {"tensorrt": (10, 3), "tensorrt_rtx": (1, 7)}  # before that, TensorRT-RTX parses no plugin
_EXTRAS = {"tensorrt": "gpu", "tensorrt_rtx": "rtx"}

_lock = threading.Lock()
_loaded: dict[str, tuple[str, object]] = {}  # by runtime: the kind of plugins, and what keeps them alive


def load_tensorrt(runtime: str | None = None, plugins: str | None = None) -> Any:
    """Returns TensorRT's module, ready to parse roihead's ONNX files and to load their engines.

    Args:
        runtime: "tensorrt" or "tensorrt_rtx". By default the first that is installed.
        plugins: "cpp" or "python". By default the C++ ones if they were built. Both have the same names and
            fields, and launch the same kernels. A process can hold only one kind.
    """
    if runtime not in (None, *RUNTIMES) or plugins not in (None, "cpp", "python"):
        raise ValueError(f"runtime must be one of {RUNTIMES}, and plugins 'cpp' or 'python'")
    trt = _import(RUNTIMES if runtime is None else [runtime])
    if tuple(map(int, trt.__version__.split(".")[:2])) < (least := _OLDEST[trt.__name__]):
        raise RuntimeError(
            f"roihead needs {trt.__name__} {least[0]}.{least[1]} or later, and this is {trt.__version__}"
        )
    if not build_info()["cuda_architectures"]:
        raise RuntimeError("TensorRT needs roihead's CUDA kernels. Put nvcc on the PATH and install roihead again")
    with _lock:
        if trt.__name__ not in _loaded:
            kind = plugins or ("cpp" if find_library("roihead_tensorrt") else "python")
            _loaded[trt.__name__] = kind, _register(trt, kind)
        kind, _ = _loaded[trt.__name__]
    if plugins not in (None, kind):
        raise RuntimeError(f"this process already holds the {kind} plugins, so it cannot load the {plugins} ones")
    return trt


def _import(runtimes: Sequence[str]) -> Any:
    for name in runtimes:
        if importlib.util.find_spec(name):
            return importlib.import_module(name)
    extras = " or ".join(f"`{_EXTRAS[name]}`" for name in runtimes)
    raise ModuleNotFoundError(f"this needs {' or '.join(runtimes)}. Install roihead's extra {extras}")


def _register(trt: Any, kind: str) -> object:
    if trt.__name__ == "tensorrt_rtx":  # cmake/TensorRT.cmake says why its parser needs this
        ctypes.CDLL(str(find_library("roihead_rtx_alias")))
    registry = trt.get_plugin_registry()
    if kind == "python":
        from .python_plugins import register_creators

        return register_creators(trt, registry)
    handle = registry.load_library(library_path("tensorrt"))
    if not handle:
        raise RuntimeError(f"{trt.__name__} {trt.__version__} cannot load {library_path('tensorrt')}")
    return handle


@functools.cache
def logger(trt: Any) -> Any:
    """The process's logger, since TensorRT keeps the first that it gets. It collects errors in `errors`."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if severity in (trt.ILogger.Severity.INTERNAL_ERROR, trt.ILogger.Severity.ERROR):
                self.errors.append(message)

        def failure(self, what: str) -> RuntimeError:
            """An exception with the errors logged since the last one."""
            errors, self.errors = list(dict.fromkeys(self.errors)), []
            ours = [error for error in errors if "roihead::" in error]  # which say more than what TensorRT adds to them
            return RuntimeError("\n  ".join([what, *(ours or errors)[:5]]))

    return Logger()
