"""Runs an engine in TensorRT or TensorRT-RTX."""

import time
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...structures.arrays import DeviceArray
from ...structures.metadata import read_sidecar
from ..cuda import Gpu
from ..parts import read_marks
from ..tensorrt.loading import load_tensorrt, logger
from ..tensorrt.runtime_cache import RuntimeCache
from .protocol import Graphs, LayerTime, NoProfilerError, Profile, Spec


class EngineRunner:
    """A `GpuRunner` for an engine from `roihead engine`."""

    provider = "tensorrt"
    how_to_resize = "Build the engine again with another --min-size or --max-size"
    # What a CUDA graph reads on the host belongs to its execution context, which stays unchanged while the graph lives.
    cuda_graphs_may_use_host = True

    def __init__(self, path: Path, device: int | None, cuda_graphs: bool) -> None:
        self.metadata = read_sidecar(path)
        builder = self.metadata.builder
        if builder is None or self.metadata.kind != "detector":
            raise ValueError(f"{path} is not the engine of a whole detector")
        trt = load_tensorrt(builder["name"])
        self._trt = trt
        try:
            gpu = Gpu(device)
        except RuntimeError as error:
            raise RuntimeError(f"an engine runs only on an NVIDIA GPU, but {error}. Use the ONNX file") from error

        # TensorRT-RTX captures CUDA graphs itself, once it has compiled a shape's kernels. A graph that was captured
        # here would keep the slow kernels that it starts with.
        is_rtx = trt.__name__ == "tensorrt_rtx"
        self.graphs: Graphs = "none"
        if cuda_graphs:
            self.graphs = "runtime" if is_rtx else "caller"
        with gpu.current():
            self._runtime = trt.Runtime(logger(trt))
            self._engine = self._runtime.deserialize_cuda_engine(path.read_bytes())
            if self._engine is None:
                raise logger(trt).failure(
                    f"{trt.__name__} {trt.__version__} cannot load {path}, which {builder['version']} built. "
                    "An engine suits one version and kind of GPU: build it again with `roihead engine`"
                )
            if is_rtx:
                # Python releases attributes in the order that they were set, and the cache must outlive the context.
                self._context, self._cache = self._new_rtx_context(path, gpu)
            else:
                # Execution contexts run one at a time here, so they share their scratch memory.
                self._scratch = gpu.memory(self._engine.device_memory_size_v2)
                self._context = self._new_context()
        self.gpu: Gpu | None = gpu
        self._stream = gpu.stream
        self._seconds_in_launches = 0.0  # for `profile`

        names = [self._engine.get_tensor_name(index) for index in range(self._engine.num_io_tensors)]
        self.inputs = [name for name in names if self._engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self.outputs = [name for name in names if name not in self.inputs]
        image_input = "frames" if "frames" in self.inputs else "images"
        # The engine has only one optimisation profile, whose index is 0.
        min_shape, _, max_shape = self._engine.get_tensor_profile_shape(image_input, 0)
        self.min_shape = tuple(min_shape)
        self.max_shape = tuple(max_shape)

    def output_specs(self, inputs: Mapping[str, Spec]) -> dict[str, Spec]:
        """Returns the dtype and shape of each output, for inputs of these shapes."""
        for name, (_, shape) in inputs.items():
            self._set_input_shape(self._context, name, shape)
        specs = {}
        for name in self.outputs:
            shape = tuple(self._context.get_tensor_shape(name))
            self._require(-1 not in shape, "an output's size depends on data")
            dtype = np.dtype(self._trt.nptype(self._engine.get_tensor_dtype(name)))
            specs[name] = (dtype.name, shape)
        return specs

    def bind(self, tensors: Mapping[str, DeviceArray]) -> Callable[[], None]:
        """Returns a function that launches the engine on these inputs and outputs."""
        return self._bind(self._context, tensors)

    def bind_new_context(self, tensors: Mapping[str, DeviceArray]) -> Callable[[], None]:
        """Does what `bind` does on a new execution context, which costs little since it shares the scratch memory."""
        return self._bind(self._new_context(), tensors)

    def profile(self, work: Callable[[], object]) -> Profile:
        """Times the layers with TensorRT's profiler, which stays on and makes every later launch wait for the GPU."""
        if self.graphs != "none":
            raise NoProfilerError("TensorRT does not time the layers of a CUDA graph.")
        work()
        layers = []

        class Profiler(self._trt.IProfiler):  # type: ignore[name-defined,misc]
            def report_layer_time(self, layer_name: str, milliseconds: float) -> None:
                layers.append(LayerTime(read_marks(layer_name), milliseconds / 1000))

        self._profiler = Profiler()  # it must live as long as the context uses it
        self._context.profiler = self._profiler
        self._seconds_in_launches = 0.0
        start = time.perf_counter()
        work()
        return Profile(list(layers), time.perf_counter() - start - self._seconds_in_launches)

    def _bind(self, context: Any, tensors: Mapping[str, DeviceArray]) -> Callable[[], None]:
        for name in self.inputs:
            self._set_input_shape(context, name, tensors[name].shape)
        for name in (*self.inputs, *self.outputs):
            self._require(context.set_tensor_address(name, tensors[name].address), f"it refused the memory for {name}")

        def launch() -> None:
            start = time.perf_counter()
            self._require(context.execute_async_v3(int(self._stream)), "it did not run")
            self._seconds_in_launches += time.perf_counter() - start

        return launch

    def _new_context(self) -> Any:
        """Creates an execution context of TensorRT, on the shared scratch memory."""
        context = self._engine.create_execution_context(self._trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        self._require(context is not None, "it has no context")
        context.set_device_memory(int(self._scratch), self._scratch.size)
        return context

    def _new_rtx_context(self, path: Path, gpu: Gpu) -> tuple[Any, RuntimeCache]:
        """Creates the execution context of TensorRT-RTX, which compiles the kernels that its cache lacks."""
        config = self._engine.create_runtime_config()  # the cache keeps it alive
        if self.graphs == "runtime":
            config.cuda_graph_strategy = self._trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        cache = RuntimeCache(config, path, gpu)
        logger(self._trt).errors.clear()  # a rejected cache is not the cause of any later failure
        context = self._engine.create_execution_context(config)
        self._require(context is not None, "it has no context")
        # The kernels for any shape exist now, and a server may never exit normally. Those for single shapes come later,
        # and are saved when the runner is collected or the process exits.
        cache.save()
        weakref.finalize(self, cache.save)
        return context, cache

    def _set_input_shape(self, context: Any, name: str, shape: tuple[int, ...]) -> None:
        self._require(context.set_input_shape(name, shape), f"{name} cannot be {shape}")

    def _require(self, succeeded: bool, cause: str) -> None:
        if not succeeded:
            raise logger(self._trt).failure(f"the engine failed: {cause}")
