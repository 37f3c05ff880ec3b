"""An engine for the null CUDA runtime: ONNX Runtime's CPU provider, as work on a stream, behind TensorRT's interface.

It checks that calls fit that interface and come in a safe order, and proves nothing about TensorRT on a GPU.
"""

import contextlib
import ctypes
import dataclasses
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import onnx
import onnxruntime

import roihead
from roihead.structures.arrays import host_view
from roihead.structures.metadata import read_onnx, sidecar_path

# The min, opt and max shapes of each kind of first input.
_PROFILES = {
    "images": [(1, 3, 32, 32), (1, 3, 96, 160), (4, 3, 160, 160)],
    "frames": [(1, 32, 32, 3), (1, 96, 160, 3), (4, 160, 160, 3)],
}
_DTYPES = {"tensor(float)": "FLOAT", "tensor(int32)": "INT32", "tensor(uint8)": "UINT8"}
COMPILED_KERNELS = []  # what TensorRT-RTX has had to compile in this process


def _stand_in(real, **members):
    """Returns an object with these members, each of which the `real` class must have too."""
    assert set(members) <= set(dir(real))
    return SimpleNamespace(**members)


class _RuntimeCache:
    """The names of the kernels that TensorRT-RTX has compiled."""

    def __init__(self):
        self.kernels = []

    def compile(self, kernel):
        if kernel not in self.kernels:
            self.kernels.append(kernel)
            COMPILED_KERNELS.append(kernel)

    def serialize(self):
        return memoryview("\n".join(["cache", *self.kernels]).encode())

    def deserialize(self, blob):
        header, *kernels = bytes(blob).decode().split("\n")
        if header == "cache":
            self.kernels = kernels
        return header == "cache"


def _runtime_config(trt):
    assert {"serialize", "deserialize"} <= set(dir(trt.IRuntimeCache))
    caches = [_RuntimeCache()]
    return _stand_in(
        trt.IRuntimeConfig,
        cuda_graph_strategy=trt.CudaGraphStrategy.DISABLED,
        create_runtime_cache=_RuntimeCache,
        set_runtime_cache=lambda cache: caches.append(cache) or True,
        get_runtime_cache=lambda: caches[-1],
    )


def _launch_as_a_graph(launch, stream):
    """Captures and replays a launch, as TensorRT-RTX may at any call. Returns whether that worked."""
    cuda = ctypes.CDLL("libcuda.so.1")
    graph = ctypes.c_void_p()
    executable = ctypes.c_void_p()
    cuda.cudaStreamBeginCapture(stream, 0)
    launch()
    if cuda.cudaStreamEndCapture(stream, ctypes.byref(graph)):
        return False
    cuda.cudaGraphInstantiate(ctypes.byref(executable), graph, 0)
    status = cuda.cudaGraphLaunch(executable, stream)
    cuda.cudaGraphExecDestroy(executable)
    cuda.cudaGraphDestroy(graph)
    return not status


class _Engine:
    def __init__(self, trt, onnx_path, profile):
        options = onnxruntime.SessionOptions()
        options.register_custom_ops_library(roihead.library_path("onnxruntime"))
        self.session = onnxruntime.InferenceSession(onnx_path, options, providers=["CPUExecutionProvider"])
        self.trt = trt
        self.layer_names = [node.name for node in onnx.load(onnx_path).graph.node]
        self.callbacks = []  # keeps them alive
        self.inputs = [value.name for value in self.session.get_inputs()]
        self.profile = profile or _PROFILES[self.inputs[0]]
        self.values = {value.name: value for value in self.session.get_inputs() + self.session.get_outputs()}

    def dtype(self, name):
        return getattr(self.trt.DataType, _DTYPES[self.values[name].type])

    def interface(self):
        trt = self.trt
        return _stand_in(
            trt.ICudaEngine,
            create_runtime_config=lambda: _runtime_config(trt),
            create_execution_context=self.context,
            device_memory_size_v2=1000,
            get_tensor_profile_shape=lambda name, index: [trt.Dims(shape) for shape in self.profile],
            num_io_tensors=len(self.values),
            get_tensor_name=list(self.values).__getitem__,
            get_tensor_mode=lambda name: getattr(trt.TensorIOMode, "INPUT" if name in self.inputs else "OUTPUT"),
            get_tensor_dtype=self.dtype,
        )

    def context(self, strategy_or_config):
        """Returns an execution context. As in TensorRT, changing it spoils a graph that was captured from it.

        Its profiler is told that each node of the file is a layer that took a millisecond.
        """
        shapes = {}
        addresses = {}
        is_rtx = not isinstance(strategy_or_config, self.trt.ExecutionContextAllocationStrategy)
        if is_rtx:
            strategy_or_config.get_runtime_cache().compile("any shape")

        def shape_of(name):
            return shapes.get(name) or (shapes[self.inputs[0]][0], *self.values[name].shape[1:])

        def array(name):
            return host_view(addresses[name], np.dtype(self.trt.nptype(self.dtype(name))).name, shape_of(name), None)

        def set_shape(name, shape):
            shapes[name] = shape
            min_shape, _, max_shape = self.profile
            return name != self.inputs[0] or bool(np.all(np.clip(shape, min_shape, max_shape) == shape))

        def set_address(name, address):
            addresses[name] = address
            return address % 256 == 0

        @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
        def execute(_):
            if "NULL_CUDA_IDLE" in os.environ:
                return
            results = self.session.run(None, {name: array(name) for name in self.inputs})
            for value, result in zip(self.session.get_outputs(), results, strict=True):
                array(value.name)[...] = result

        self.callbacks.append(execute)

        def enqueue(stream):
            def launch():
                return not ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc(ctypes.c_void_p(stream), execute, None)

            if interface.profiler:
                assert isinstance(interface.profiler, self.trt.IProfiler)
                for name in self.layer_names:
                    interface.profiler.report_layer_time(name, 1.0)
            if not is_rtx:
                return launch()
            strategy_or_config.get_runtime_cache().compile(str(shapes))
            if strategy_or_config.cuda_graph_strategy == self.trt.CudaGraphStrategy.DISABLED:
                return launch()
            return _launch_as_a_graph(launch, ctypes.c_void_p(stream))

        interface = _stand_in(
            self.trt.IExecutionContext,
            profiler=None,
            set_device_memory=lambda address, size: None,
            set_input_shape=set_shape,
            set_tensor_address=set_address,
            get_tensor_shape=lambda name: self.trt.Dims(shape_of(name)),
            execute_async_v3=enqueue,
        )
        return interface


@contextlib.contextmanager
def stand_in_engine(onnx_path, folder, runtime="tensorrt", profile=None):
    """Yields the path of an engine that runs this file, with this (min, opt, max) first input."""
    import tensorrt_rtx

    path = Path(folder, "stand-in.engine")
    engine = _Engine(tensorrt_rtx, onnx_path, profile)
    path.touch()
    metadata = dataclasses.replace(read_onnx(onnx_path)[1], builder={"name": runtime, "version": "1"})
    sidecar_path(path).write_text(metadata.to_json())
    loader = _stand_in(tensorrt_rtx.Runtime, deserialize_cuda_engine=lambda plan: engine.interface())
    trt = mock.NonCallableMagicMock(
        **{name: getattr(tensorrt_rtx, name) for name in dir(tensorrt_rtx) if name[0] != "_"}
    )
    trt.__name__ = runtime
    trt.Runtime = lambda logger: loader
    with mock.patch("roihead.inference.runners.engine.load_tensorrt", return_value=trt):
        yield path
