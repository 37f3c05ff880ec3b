"""Imports TensorRT or TensorRT-RTX, and gives it roihead's plugins."""

import ctypes
import functools
import importlib
import importlib.util
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from ... import library_path
from ..._native import find_library
from ..._table import build_info

RUNTIMES = ("tensorrt", "tensorrt_rtx")
_MIN_VERSIONS = {"tensorrt": (10, 3), "tensorrt_rtx": (1, 7)}  # an older TensorRT-RTX parses no plugin
_EXTRAS = {"tensorrt": "gpu", "tensorrt_rtx": "rtx"}
_MAX_REPORTED_ERRORS = 5


class _LoadedPlugins(NamedTuple):
    language: str  # "cpp" or "python"
    owner: object  # keeps the plugins alive


_lock = threading.Lock()
_plugins_by_runtime: dict[str, _LoadedPlugins] = {}


def load_tensorrt(runtime: str | None = None, plugins: str | None = None) -> Any:
    """Returns TensorRT's module, ready to parse roihead's ONNX files and to load their engines.

    Args:
        runtime: "tensorrt" or "tensorrt_rtx". By default the first that is installed.
        plugins: "cpp" or "python". By default the C++ ones if they were built. Both have the same names and
            fields, and launch the same kernels. A process can hold only one kind.
    """
    if runtime not in (None, *RUNTIMES) or plugins not in (None, "cpp", "python"):
        raise ValueError(f"runtime must be one of {RUNTIMES}, and plugins 'cpp' or 'python'")
    trt = _import_first_installed(RUNTIMES if runtime is None else [runtime])
    _check_version(trt)
    if not build_info()["cuda_architectures"]:
        raise RuntimeError("TensorRT needs roihead's CUDA kernels. Put nvcc on the PATH and install roihead again")
    with _lock:
        if trt.__name__ not in _plugins_by_runtime:
            default_language = "cpp" if find_library("roihead_tensorrt") else "python"
            _plugins_by_runtime[trt.__name__] = _register_plugins(trt, plugins or default_language)
        language = _plugins_by_runtime[trt.__name__].language
    if plugins not in (None, language):
        raise RuntimeError(f"this process already holds the {language} plugins, so it cannot load the {plugins} ones")
    return trt


def _import_first_installed(runtimes: Sequence[str]) -> Any:
    for name in runtimes:
        if importlib.util.find_spec(name):
            return importlib.import_module(name)
    extras = " or ".join(f"`{_EXTRAS[name]}`" for name in runtimes)
    raise ModuleNotFoundError(f"this needs {' or '.join(runtimes)}. Install roihead's extra {extras}")


def _check_version(trt: Any) -> None:
    major, minor = trt.__version__.split(".")[:2]
    min_major, min_minor = _MIN_VERSIONS[trt.__name__]
    if (int(major), int(minor)) < (min_major, min_minor):
        raise RuntimeError(
            f"roihead needs {trt.__name__} {min_major}.{min_minor} or later, and this is {trt.__version__}"
        )


def _register_plugins(trt: Any, language: str) -> _LoadedPlugins:
    if trt.__name__ == "tensorrt_rtx":  # cmake/TensorRT.cmake says why its parser needs this
        ctypes.CDLL(str(find_library("roihead_rtx_alias")))
    registry = trt.get_plugin_registry()
    if language == "python":
        from .python_plugins import register_creators

        return _LoadedPlugins(language, register_creators(trt, registry))
    handle = registry.load_library(library_path("tensorrt"))
    if not handle:
        raise RuntimeError(f"{trt.__name__} {trt.__version__} cannot load {library_path('tensorrt')}")
    return _LoadedPlugins(language, handle)


@functools.cache
def logger(trt: Any) -> Any:
    """Returns the process's only logger, since TensorRT keeps the first logger that it is given.

    The logger collects TensorRT's errors in its attribute `errors`, and its method `failure` reports them.
    """

    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if severity in (trt.ILogger.Severity.INTERNAL_ERROR, trt.ILogger.Severity.ERROR):
                self.errors.append(message)

        def failure(self, summary: str) -> RuntimeError:
            """Returns an exception with the errors that were logged since the last one, and forgets them."""
            errors = list(dict.fromkeys(self.errors))  # this removes repeats, and keeps the order
            self.errors = []
            # A plugin's message says more than those that TensorRT adds to it.
            plugin_errors = [error for error in errors if "roihead::" in error]
            details = (plugin_errors or errors)[:_MAX_REPORTED_ERRORS]
            return RuntimeError("\n  ".join([summary, *details]))

    return Logger()
