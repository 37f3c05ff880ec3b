"""Runs an engine in TensorRT, with device memory from NVIDIA's cuda-bindings."""

import threading
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..format.metadata import read_sidecar
from ..trt.host import load_tensorrt, logger


class _Device:
    """A stream and named buffers on the GPU that was current when it was made."""

    def __init__(self) -> None:
        try:
            from cuda.bindings import runtime
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError("engines need cuda-bindings. Install roihead's extra `gpu` or `rtx`") from error
        self._runtime = runtime
        status, self._index = runtime.cudaGetDevice()
        if status:
            raise RuntimeError(
                f"an engine runs only on an NVIDIA GPU, and none is usable ({status.name}). Use the ONNX file"
            )
        self.stream = self._call("cudaStreamCreate")
        self._buffers: dict[str, tuple[int, int]] = {}  # address and size
        weakref.finalize(self, _release, runtime, self._index, self.stream, self._buffers)

    def _call(self, function: str, *arguments: Any) -> Any:
        status, *results = getattr(self._runtime, function)(*arguments)
        if status:
            raise RuntimeError(f"{function} failed: {status.name}")
        return results[0] if results else None

    def select(self) -> None:
        self._call("cudaSetDevice", self._index)

    def buffer(self, name: str, size: int) -> int:
        """The address of at least `size` bytes. TensorRT wants one for an empty tensor too."""
        if name in self._buffers and self._buffers[name][1] < size:
            self._call("cudaFree", self._buffers.pop(name)[0])
        if name not in self._buffers:
            self._buffers[name] = int(self._call("cudaMalloc", max(size, 1))), size
        return self._buffers[name][0]

    def copy(self, to: int, source: int, size: int) -> None:
        self._call("cudaMemcpyAsync", to, source, size, self._runtime.cudaMemcpyKind.cudaMemcpyDefault, self.stream)

    def wait(self) -> None:
        self._call("cudaStreamSynchronize", self.stream)


def _release(runtime: Any, index: int, stream: Any, buffers: dict[str, tuple[int, int]]) -> None:
    _, current = runtime.cudaGetDevice()
    runtime.cudaSetDevice(index)
    for address, _ in buffers.values():
        runtime.cudaFree(address)
    runtime.cudaStreamDestroy(stream)
    runtime.cudaSetDevice(current)


class EngineRunner:
    provider = "tensorrt"
    how_to_resize = "Build the engine again with another --min-size or --max-size"

    def __init__(self, path: Path) -> None:
        self.metadata = read_sidecar(path)
        if self.metadata.builder is None or self.metadata.kind != "detector":
            raise ValueError(f"{path} is not the engine of a whole detector")
        self._trt = trt = load_tensorrt(self.metadata.builder["name"])
        self._device = _Device()
        self._runtime = trt.Runtime(logger(trt))
        self._engine = self._runtime.deserialize_cuda_engine(path.read_bytes())
        self._context = None if self._engine is None else self._engine.create_execution_context()
        if self._context is None:
            raise logger(trt).failure(
                f"{trt.__name__} {trt.__version__} cannot load {path}, which {self.metadata.builder['version']} built. "
                "An engine suits one version and kind of GPU: build it again with `roihead engine`"
            )
        names = [self._engine.get_tensor_name(index) for index in range(self._engine.num_io_tensors)]
        self.inputs = [name for name in names if self._engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self.outputs = [name for name in names if name not in self.inputs]
        pictures = "frames" if "frames" in self.inputs else "images"
        self.least, _, self.most = (tuple(shape) for shape in self._engine.get_tensor_profile_shape(pictures, 0))
        self._lock = threading.Lock()  # a context serves one call at a time

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        context, device = self._context, self._device
        assert context is not None
        arrays = {name: np.ascontiguousarray(inputs[name], self._dtype(name)) for name in self.inputs}
        with self._lock:
            device.select()
            try:
                for name, array in arrays.items():
                    self._require(context.set_input_shape(name, array.shape), f"{name} cannot be {array.shape}")
                    device.copy(self._bind(name, array), array.ctypes.data, array.nbytes)
                shapes = {name: tuple(context.get_tensor_shape(name)) for name in self.outputs}
                self._require(all(-1 not in shape for shape in shapes.values()), "an output's size depends on data")
                outputs = {name: np.empty(shape, self._dtype(name)) for name, shape in shapes.items()}
                addresses = {name: self._bind(name, array) for name, array in outputs.items()}
                self._require(context.execute_async_v3(int(device.stream)), "it did not run")
                for name, array in outputs.items():
                    device.copy(array.ctypes.data, addresses[name], array.nbytes)
            finally:  # copies in flight use the arrays
                device.wait()
        return outputs

    def _dtype(self, name: str) -> Any:
        return self._trt.nptype(self._engine.get_tensor_dtype(name))

    def _bind(self, name: str, array: NDArray[Any]) -> int:
        assert self._context is not None
        address = self._device.buffer(name, array.nbytes)
        self._require(self._context.set_tensor_address(name, address), f"it refused the memory for {name}")
        return address

    def _require(self, succeeded: bool, cause: str) -> None:
        if not succeeded:
            raise logger(self._trt).failure(f"the engine failed: {cause}")
