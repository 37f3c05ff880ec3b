"""Runs an AOTInductor package. Unlike the other runners, it needs torch."""

import importlib
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch._inductor import aoti_load_package

from ...structures.metadata import ONNX_KEY, Metadata
from ..cuda import Gpu


class AotiRunner:
    how_to_resize = ""
    gpu: Gpu | None = None

    def __init__(self, path: Path, provider: str | None, device: int | None) -> None:
        importlib.import_module("roihead.ops")  # which registers them
        try:
            self._model = aoti_load_package(str(path), device_index=-1 if device is None else device)
        except RuntimeError as error:
            raise ValueError(
                f"torch cannot load {path}. Export it again, with this torch and on this machine: {error}"
            ) from error
        stored = self._model.get_metadata()
        self.metadata = Metadata.from_json(
            bytes.fromhex(stored[ONNX_KEY]).decode() if ONNX_KEY in stored else None, path
        )
        assert self.metadata.signature is not None
        self.inputs, self.outputs = list(self.metadata.signature["inputs"]), list(self.metadata.signature["outputs"])
        self.provider = stored["AOTI_DEVICE_KEY"]
        if provider not in (None, self.provider):
            raise ValueError(f"{path} was compiled for {self.provider}, and runs only there")
        self._device, self._lock = self.provider if device is None else f"{self.provider}:{device}", threading.Lock()
        self.min_shape: tuple[int, ...] = (1,) * 4
        self.max_shape: tuple[int, ...] = (sys.maxsize,) * 4

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        with self._lock:
            results = self._model(*(torch.from_numpy(inputs[name]).to(self._device) for name in self.inputs))
        return {name: value.cpu().numpy() for name, value in zip(self.outputs, results, strict=True)}
