"""An engine for the null CUDA runtime: ONNX Runtime's CPU provider, as work on a stream, behind TensorRT's interface.

It checks that calls fit that interface and come in a safe order, and proves nothing about TensorRT on a GPU.
"""

import contextlib
import ctypes
import dataclasses
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import onnxruntime

import roihead
from roihead.structures.arrays import host_view
from roihead.structures.metadata import read_onnx, sidecar_path

PROFILE = [(1, 3, 32, 32), (1, 3, 96, 160), (4, 3, 160, 160)]
_DTYPES = {"tensor(float)": "FLOAT", "tensor(int32)": "INT32", "tensor(uint8)": "UINT8"}


def _stand_in(real, **members):
    """Returns an object with these members, each of which the `real` class must have too."""
    assert set(members) <= set(dir(real))
    return SimpleNamespace(**members)


class _Engine:
    def __init__(self, trt, onnx_path, profile):
        options = onnxruntime.SessionOptions()
        options.register_custom_ops_library(roihead.library_path("onnxruntime"))
        self.session = onnxruntime.InferenceSession(onnx_path, options, providers=["CPUExecutionProvider"])
        self.trt = trt
        self.profile = profile
        self.callbacks = []  # keeps them alive
        self.inputs = [value.name for value in self.session.get_inputs()]
        self.values = {value.name: value for value in self.session.get_inputs() + self.session.get_outputs()}

    def dtype(self, name):
        return getattr(self.trt.DataType, _DTYPES[self.values[name].type])

    def interface(self):
        trt = self.trt
        return _stand_in(
            trt.ICudaEngine,
            create_runtime_config=lambda: _stand_in(trt.IRuntimeConfig, cuda_graph_strategy=None),
            create_execution_context=lambda strategy_or_config: self.context(),
            device_memory_size_v2=1000,
            get_tensor_profile_shape=lambda name, index: [trt.Dims(shape) for shape in self.profile],
            num_io_tensors=len(self.values),
            get_tensor_name=list(self.values).__getitem__,
            get_tensor_mode=lambda name: getattr(trt.TensorIOMode, "INPUT" if name in self.inputs else "OUTPUT"),
            get_tensor_dtype=self.dtype,
        )

    def context(self):
        """Returns an execution context. As in TensorRT, changing it spoils a graph that was captured from it."""
        shapes = {}
        addresses = {}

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
            results = self.session.run(None, {name: array(name) for name in self.inputs})
            for value, result in zip(self.session.get_outputs(), results, strict=True):
                array(value.name)[...] = result

        self.callbacks.append(execute)
        enqueue = ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc
        return _stand_in(
            self.trt.IExecutionContext,
            set_device_memory=lambda address, size: None,
            set_input_shape=set_shape,
            set_tensor_address=set_address,
            get_tensor_shape=lambda name: self.trt.Dims(shape_of(name)),
            execute_async_v3=lambda stream: not enqueue(ctypes.c_void_p(stream), execute, None),
        )


@contextlib.contextmanager
def stand_in_engine(onnx_path, folder, runtime="tensorrt", profile=PROFILE):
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
