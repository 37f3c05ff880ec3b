"""Runs an engine in TensorRT or TensorRT-RTX."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...structures.arrays import DeviceArray
from ...structures.metadata import read_sidecar
from ..cuda import Gpu
from ..tensorrt.loading import load_tensorrt, logger
from .protocol import Spec

_MAX_GRAPHS = 8


class EngineRunner:
    provider = "tensorrt"
    how_to_resize = "Build the engine again with another --min-size or --max-size"
    graphs_may_use_host = True  # each has a context of its own, whose state never changes

    def __init__(self, path: Path, device: int | None, cuda_graphs: bool) -> None:
        self.metadata = read_sidecar(path)
        if self.metadata.builder is None or self.metadata.kind != "detector":
            raise ValueError(f"{path} is not the engine of a whole detector")
        self._trt = trt = load_tensorrt(self.metadata.builder["name"])
        try:
            gpu = Gpu(device)
        except RuntimeError as error:
            raise RuntimeError(f"an engine runs only on an NVIDIA GPU, but {error}. Use the ONNX file") from error
        # TensorRT-RTX captures its own graphs, once it has compiled a shape's kernels. Ours would keep the slow ones.
        self._is_rtx = trt.__name__ == "tensorrt_rtx"
        self._cuda_graphs = cuda_graphs
        self.max_graphs = _MAX_GRAPHS if cuda_graphs and not self._is_rtx else 0
        with gpu.current():
            self._runtime = trt.Runtime(logger(trt))
            self._engine = engine = self._runtime.deserialize_cuda_engine(path.read_bytes())
            if engine is None:
                raise logger(trt).failure(
                    f"{trt.__name__} {trt.__version__} cannot load {path}, which {self.metadata.builder['version']} "
                    "built. An engine suits one version and kind of GPU: build it again with `roihead engine`"
                )
            self._scratch = None if self._is_rtx else gpu.memory(engine.device_memory_size_v2)
            self._context = self._new_context()
        self.gpu: Gpu | None = gpu
        self._stream = gpu.stream
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self.inputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self.outputs = [name for name in names if name not in self.inputs]
        pictures = "frames" if "frames" in self.inputs else "images"
        self.min_shape, _, self.max_shape = (tuple(shape) for shape in engine.get_tensor_profile_shape(pictures, 0))

    def _new_context(self) -> Any:
        """TensorRT's contexts run one at a time here, so they share their scratch memory."""
        trt = self._trt
        if self._scratch:
            context = self._engine.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
            self._require(context is not None, "it has no context")
            context.set_device_memory(int(self._scratch), self._scratch.size)
            return context
        self._config = self._engine.create_runtime_config()
        if self._cuda_graphs and hasattr(trt, "CudaGraphStrategy"):  # since 1.2
            self._config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        context = self._engine.create_execution_context(self._config)
        self._require(context is not None, "it has no context")
        return context

    def output_specs(self, inputs: Mapping[str, Spec]) -> dict[str, Spec]:
        self._set_shapes(self._context, {name: shape for name, (_, shape) in inputs.items()})
        shapes = {name: tuple(self._context.get_tensor_shape(name)) for name in self.outputs}
        self._require(all(-1 not in shape for shape in shapes.values()), "an output's size depends on data")
        return {
            name: (np.dtype(self._trt.nptype(self._engine.get_tensor_dtype(name))).name, shape)
            for name, shape in shapes.items()
        }

    def _set_shapes(self, context: Any, shapes: Mapping[str, tuple[int, ...]]) -> None:
        for name, shape in shapes.items():
            self._require(context.set_input_shape(name, shape), f"{name} cannot be {shape}")

    def bind(self, tensors: Mapping[str, DeviceArray], for_graph: bool) -> Callable[[], None]:
        context = self._new_context() if for_graph else self._context
        self._set_shapes(context, {name: tensors[name].shape for name in self.inputs})
        for name in (*self.inputs, *self.outputs):
            self._require(context.set_tensor_address(name, tensors[name].address), f"it refused the memory for {name}")
        return lambda: self._require(context.execute_async_v3(int(self._stream)), "it did not run")

    def _require(self, succeeded: bool, cause: str) -> None:
        if not succeeded:
            raise logger(self._trt).failure(f"the engine failed: {cause}")
