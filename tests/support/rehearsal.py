"""Stand-ins for a GPU's streams, graphs, events and engines, so that the code that needs one also runs on a CPU.

They check that calls fit the real interfaces, and prove nothing about a GPU.
"""

import contextlib
import ctypes
import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_SYNCING = ("_local_scalar_dense", "nonzero", "lift_fresh")  # the last is a tensor made from host data


class Graph(TorchDispatchMode):
    """Records ops, and replays them into the tensors that they first gave. A capture refuses a sync."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in _SYNCING:
            raise RuntimeError(f"{op} would make a GPU wait")
        self.calls.append((op, args, kwargs or {}, result := op(*args, **kwargs or {})))
        return result

    def replay(self):
        for op, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and not op.is_view:
                    old.copy_(new)


class Event:
    def __init__(self, enable_timing):
        self.timed = enable_timing

    def record(self):
        self.time = time.perf_counter()

    def synchronize(self):
        assert self.time

    def elapsed_time(self, end):
        assert self.timed
        return (end.time - self.time) * 1000


@contextlib.contextmanager
def torch_cuda():
    stream = mock.create_autospec(torch.cuda.Stream, instance=True)
    with contextlib.ExitStack() as stack:
        for name, behaviour in {
            "Stream": lambda: stream,
            "current_stream": lambda: stream,
            "stream": lambda stream: contextlib.nullcontext(),
            "CUDAGraph": Graph,
            "graph": lambda graph: graph,
            "Event": Event,
            "synchronize": lambda: None,
            "_sleep": lambda cycles: None,
            "set_sync_debug_mode": lambda mode: None,
            "get_device_name": lambda device: "a CPU posing as a GPU",
        }.items():
            stack.enter_context(mock.patch.object(torch.cuda, name, behaviour))
        yield


class HostMemory:
    """cuda.bindings.runtime on the host's memory. A copy happens only when its stream is waited for."""

    def __init__(self):
        from cuda.bindings import runtime

        self.ok, self.buffers, self.pending = runtime.cudaError_t.cudaSuccess, {}, []

    def patch(self):
        def malloc(size):
            buffer = ctypes.create_string_buffer(size)
            self.buffers[ctypes.addressof(buffer)] = buffer
            return self.ok, ctypes.addressof(buffer)

        return mock.patch.multiple(
            "cuda.bindings.runtime",
            cudaGetDevice=lambda: (self.ok, 0),
            cudaSetDevice=lambda index: (self.ok,),
            cudaStreamCreate=lambda: (self.ok, 7),
            cudaStreamDestroy=lambda stream: (self.ok,),
            cudaMalloc=malloc,
            cudaFree=lambda address: (self.ok, self.buffers.pop(address)),
            cudaMemcpyAsync=lambda to, source, size, kind, stream: self.later(lambda: self.copy(to, source, size)),
            cudaStreamSynchronize=lambda stream: self.drain(),
        )

    def copy(self, to, source, size):
        assert all(size <= len(self.buffers[address]) for address in self.buffers.keys() & {to, source})
        ctypes.memmove(to, source, size)

    def later(self, work):
        self.pending.append(work)
        return (self.ok,)

    def drain(self):
        while self.pending:
            self.pending.pop(0)()
        return (self.ok,)


@contextlib.contextmanager
def engine_of(trt, session, profile):
    """Makes every engine that `trt` loads an ONNX Runtime session, with this (min, opt, max) first input."""
    memory, shapes, addresses = HostMemory(), {}, {}
    values = {value.name: value for value in session.get_inputs() + session.get_outputs()}
    types = {
        "tensor(float)": trt.DataType.FLOAT,
        "tensor(int32)": trt.DataType.INT32,
        "tensor(uint8)": trt.DataType.UINT8,
    }
    inputs = [value.name for value in session.get_inputs()]

    def shape_of(name):
        return shapes.get(name) or (shapes[inputs[0]][0], *values[name].shape[1:])

    def array(name):
        dtype = trt.nptype(types[values[name].type])
        return np.frombuffer(memory.buffers[addresses[name]], dtype, np.prod(shape_of(name))).reshape(shape_of(name))

    def set_shape(name, shape):
        shapes[name] = shape
        return name != inputs[0] or all(
            low <= size <= high for low, size, high in zip(profile[0], shape, profile[2], strict=True)
        )

    def execute():
        for value, result in zip(
            session.get_outputs(), session.run(None, {name: array(name) for name in shapes}), strict=True
        ):
            array(value.name)[...] = result

    def stand_in(real, **members):
        assert set(members) <= set(dir(real))
        return SimpleNamespace(**members)

    context = stand_in(
        trt.IExecutionContext,
        set_input_shape=set_shape,
        set_tensor_address=lambda name, address: addresses.update({name: address}) is None,
        get_tensor_shape=lambda name: trt.Dims(shape_of(name)),
        execute_async_v3=lambda stream: bool(memory.later(execute)),
    )
    engine = stand_in(
        trt.ICudaEngine,
        create_execution_context=lambda: context,
        get_tensor_profile_shape=lambda name, index: [trt.Dims(shape) for shape in profile],
        num_io_tensors=len(values),
        get_tensor_name=list(values).__getitem__,
        get_tensor_mode=lambda name: getattr(trt.TensorIOMode, "INPUT" if name in inputs else "OUTPUT"),
        get_tensor_dtype=lambda name: types[values[name].type],
    )
    runtime = stand_in(trt.Runtime, deserialize_cuda_engine=lambda plan: engine)
    with memory.patch(), mock.patch.object(trt, "Runtime", return_value=runtime):
        yield
