"""Runs an ONNX file in ONNX Runtime, with our op library."""

import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from roihead import library_path
from roihead._table import DOMAIN, build_info

from ..format.metadata import ONNX_KEY, Metadata, OtherFormat, read_onnx

PROVIDERS = {"cuda": "CUDAExecutionProvider", "cpu": "CPUExecutionProvider"}


class OnnxRunner:
    how_to_resize = "Export the model again with another --size, or with none"

    def __init__(self, path: Path, provider: str | None) -> None:
        try:
            import onnxruntime
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError("ONNX files need ONNX Runtime. Install roihead's extra `cpu` or `gpu`") from error

        has_cuda = PROVIDERS["cuda"] in onnxruntime.get_available_providers()
        if provider == "cuda" and not has_cuda:
            raise RuntimeError(
                "this ONNX Runtime has no CUDA provider. Install roihead's extra `gpu` in place of `cpu`"
            )
        wants_cuda = has_cuda and provider != "cpu"
        if wants_cuda and hasattr(onnxruntime, "preload_dlls"):  # CUDA and cuDNN from their wheels, since 1.21
            onnxruntime.preload_dlls()
        self._session = _open(onnxruntime, path, list(PROVIDERS.values()) if wants_cuda else [PROVIDERS["cpu"]])
        self._session.disable_fallback()  # or a failed call would move the session to the CPU
        self.provider = "cuda" if self._session.get_providers()[0] == PROVIDERS["cuda"] else "cpu"
        if wants_cuda and self.provider != "cuda":
            cause = "ONNX Runtime's CUDA provider did not start: it needs an NVIDIA GPU, CUDA and cuDNN"
            if provider == "cuda":
                raise RuntimeError(f"{cause}. To do without, ask for the provider cpu")
            warnings.warn(f"{cause}. The model runs on the CPU", stacklevel=3)
        if self.provider == "cuda" and not build_info()["cuda_architectures"]:
            warnings.warn("roihead's ops run on the CPU. Put nvcc on the PATH and install roihead again", stacklevel=3)

        self.metadata = Metadata.from_json(self._session.get_modelmeta().custom_metadata_map.get(ONNX_KEY), path)
        self.inputs = [value.name for value in self._session.get_inputs()]
        self.outputs = [value.name for value in self._session.get_outputs()]
        shape = self._session.get_inputs()[0].shape
        self.least = tuple(size if isinstance(size, int) else 1 for size in shape)
        self.most = tuple(size if isinstance(size, int) else sys.maxsize for size in shape)

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        try:
            return dict(zip(self.outputs, self._session.run(self.outputs, inputs), strict=True))
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base
            raise RuntimeError(f"ONNX Runtime failed: {error}") from error


def _refuse_if_newer(path: Path) -> None:
    """A later release's file may fail to load for its ops, before its metadata is seen."""
    try:
        read_onnx(path)
    except OtherFormat:
        raise
    except (ModuleNotFoundError, ValueError):
        pass


def _open(onnxruntime: Any, path: Path, providers: list[str]) -> Any:
    options, no_library = onnxruntime.SessionOptions(), None
    options.log_severity_level = 3  # it would warn of each fp16 constant that it cannot fold on a CPU
    try:
        options.register_custom_ops_library(library_path("onnxruntime"))
    except FileNotFoundError as error:
        no_library = error
    source = path if str(path).isprintable() else path.read_bytes()  # ONNX Runtime takes only names in UTF-8
    try:
        session = onnxruntime.InferenceSession(source, options, providers=providers)
    except Exception as error:
        _refuse_if_newer(path)
        if no_library and f"{DOMAIN}:" in str(error):
            raise ValueError(f"{path} has no fallback bodies, so it needs the op library. {no_library}") from error
        if "protobuf" in str(error).lower():
            raise ValueError(f"{path} is not an ONNX file, or it is cut short. Copy or export it again") from error
        raise ValueError(f"ONNX Runtime cannot load {path}: {error}") from error
    if no_library:
        warnings.warn(f"Running the file's slower fallback bodies: {no_library}", stacklevel=4)
    return session
