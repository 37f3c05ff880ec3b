"""Runs an ONNX file in ONNX Runtime, with our op library."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from roihead import library_path

from .metadata import ONNX_KEY, Metadata


class OnnxRunner:
    max_batch = None
    least_input = (1, 1, 1)  # batch size, height and width

    def __init__(self, path: Path) -> None:
        try:
            import onnxruntime
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError("ONNX files need ONNX Runtime. Install roihead's extra `cpu` or `gpu`") from error

        options = onnxruntime.SessionOptions()
        try:
            options.register_custom_ops_library(library_path("onnxruntime"))
        except FileNotFoundError as error:
            warnings.warn(f"Running the file's slower fallback bodies: {error}", stacklevel=3)
        available = onnxruntime.get_available_providers()
        providers = [name for name in ("CUDAExecutionProvider", "CPUExecutionProvider") if name in available]
        if len(providers) > 1 and hasattr(onnxruntime, "preload_dlls"):  # CUDA and cuDNN from their wheels, since 1.21
            onnxruntime.preload_dlls()
        try:
            self._session = onnxruntime.InferenceSession(path, options, providers=providers)
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base
            raise ValueError(f"ONNX Runtime cannot load {path}: {error}") from error
        if self._session.get_providers()[0] != providers[0]:
            warnings.warn("ONNX Runtime's CUDA provider did not start, so the model runs on the CPU", stacklevel=3)
        self.metadata = Metadata.from_json(self._session.get_modelmeta().custom_metadata_map.get(ONNX_KEY), path)

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        names = [output.name for output in self._session.get_outputs()]
        return dict(zip(names, self._session.run(names, inputs), strict=True))
