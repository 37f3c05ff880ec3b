"""Runs an AOTInductor package. Unlike the other runners, it needs torch."""

import contextlib
import importlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch._inductor import aoti_load_package

from ...structures.metadata import ONNX_KEY, Metadata
from ..cuda import Gpu
from .protocol import NoProfilerError, Profile


class AotiRunner:
    """A `HostRunner` for a `.pt2` package."""

    how_to_resize = ""
    gpu: Gpu | None = None

    def __init__(self, path: Path, provider: str | None, device: int | None, threads: int | None) -> None:
        importlib.import_module("roihead.ops")  # the import registers the ops with torch
        try:
            self._model = aoti_load_package(str(path), device_index=-1 if device is None else device)
        except RuntimeError as error:
            raise ValueError(
                f"torch cannot load {path}. Export it again, with this torch and on this machine: {error}"
            ) from error
        package_info = self._model.get_metadata()
        # The export stores roihead's metadata in the package as JSON in hexadecimal digits.
        metadata_json = bytes.fromhex(package_info[ONNX_KEY]).decode() if ONNX_KEY in package_info else None
        self.metadata = Metadata.from_json(metadata_json, path)
        assert self.metadata.signature is not None
        self.inputs = list(self.metadata.signature["inputs"])
        self.outputs = list(self.metadata.signature["outputs"])
        self.provider = package_info["AOTI_DEVICE_KEY"]
        if provider not in (None, self.provider):
            raise ValueError(f"{path} was compiled for {self.provider}, and runs only there")
        self._device = self.provider if device is None else f"{self.provider}:{device}"
        self._lock = threading.Lock()
        self._threads = threads
        # A package takes any batch and image size.
        self.min_shape: tuple[int, ...] = (1, 1, 1, 1)
        self.max_shape: tuple[int, ...] = (sys.maxsize,) * 4

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        with self._lock, _torch_threads(self._threads):
            tensors = [torch.from_numpy(inputs[name]).to(self._device) for name in self.inputs]
            results = self._model(*tensors)
        return {name: result.cpu().numpy() for name, result in zip(self.outputs, results, strict=True)}

    def profile(self, work: Callable[[], object]) -> Profile:
        raise NoProfilerError("An AOTInductor package does not report the times of its layers. Its ONNX file does.")


@contextlib.contextmanager
def _torch_threads(count: int | None) -> Iterator[None]:
    """Sets torch's number of threads for the block only, since the rest of the program shares that setting."""
    previous = torch.get_num_threads()
    torch.set_num_threads(count or previous)
    try:
        yield
    finally:
        torch.set_num_threads(previous)
