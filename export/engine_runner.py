"""Runs an engine in TensorRT, with device memory from NVIDIA's cuda-bindings."""

import threading
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .metadata import Metadata, sidecar_path
from .tensorrt_host import load_tensorrt, logger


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
        weakref.finalize(self, _release, runtime, self.stream, self._buffers)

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


def _release(runtime: Any, stream: Any, buffers: dict[str, tuple[int, int]]) -> None:
    for address, _ in buffers.values():
        runtime.cudaFree(address)
    runtime.cudaStreamDestroy(stream)


class EngineRunner:
    def __init__(self, path: Path) -> None:
        sidecar = sidecar_path(path)
        if not sidecar.is_file():
            raise FileNotFoundError(f"{sidecar} is missing. `roihead engine` writes it, and it travels with the engine")
        self.metadata = Metadata.from_json(sidecar.read_text(encoding="utf-8-sig"), sidecar)
        if self.metadata.builder is None or self.metadata.kind != "detector":
            raise ValueError(f"{sidecar} does not describe the engine of a whole detector")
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
        least, _, most = (tuple(shape) for shape in self._engine.get_tensor_profile_shape("images", 0))
        self.max_batch: int = most[0]
        self.least_input = (least[0], least[2], least[3])
        self._max_size = most[2:]
        self._lock = threading.Lock()  # a context serves one call at a time

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        height, width = inputs["images"].shape[2:]
        if height > self._max_size[0] or width > self._max_size[1]:
            raise ValueError(
                f"the resized batch is {height}x{width}, but the engine takes at most "
                f"{self._max_size[0]}x{self._max_size[1]}. Build it with a larger --max-size"
            )
        engine, context, device = self._engine, self._context, self._device
        assert context is not None
        with self._lock:
            device.select()
            for name, array in inputs.items():
                address = device.buffer(name, array.nbytes)
                if not (context.set_input_shape(name, array.shape) and context.set_tensor_address(name, address)):
                    raise logger(self._trt).failure(f"the engine does not take {name} of shape {array.shape}")
                device.copy(address, array.ctypes.data, array.nbytes)
            names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
            outputs = {
                name: np.empty(tuple(context.get_tensor_shape(name)), self._trt.nptype(engine.get_tensor_dtype(name)))
                for name in names
                if name not in inputs
            }
            for name, array in outputs.items():
                context.set_tensor_address(name, device.buffer(name, array.nbytes))
            if not context.execute_async_v3(int(device.stream)):
                raise logger(self._trt).failure("the engine failed")
            for name, array in outputs.items():
                device.copy(array.ctypes.data, device.buffer(name, array.nbytes), array.nbytes)
            device.wait()
        return outputs
