"""Stand-ins for a GPU's streams, graphs and events in torch, so that the code that needs one also runs on a CPU.

They check that calls fit the real interfaces, and prove nothing about a GPU.
"""

import contextlib
import time
from unittest import mock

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
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        self.calls.append((op, args, kwargs, result))
        return result

    @torch.no_grad()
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
    """Replaces the parts of `torch.cuda` that need a GPU."""
    stream = mock.create_autospec(torch.cuda.Stream, instance=True)
    stand_ins = {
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
    }
    with mock.patch.multiple(torch.cuda, **stand_ins):
        yield
