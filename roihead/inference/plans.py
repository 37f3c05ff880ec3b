"""Decides, for each shape of input, where the model's tensors lie and which execution context runs it.

A context is a session of ONNX Runtime or an execution context of TensorRT. It is set up for one shape at a time. A
change of shape makes its CUDA graph invalid, and makes ONNX Runtime 1.23 build every cuDNN plan again. So all shapes
start on one shared context, and a shape that keeps returning gets a dedicated one.
"""

from collections.abc import Callable
from dataclasses import dataclass

from ..structures.arrays import DeviceArray, dense_strides
from .batch import Batch
from .cuda import Gpu, Handle
from .layout import lay_out
from .runners.protocol import GpuRunner, Spec

RATIOS = "resize.ratios"  # an output of the resize kernel that nothing reads

_MAX_DEDICATED_CONTEXTS = 8
# A new context costs as much as many changes of shape, so a shape must first return to the shared one this often.
_RETURNS_FOR_A_CONTEXT = 8
# A shape is forgotten, and gives up its context, only after this many batches without it. If the least recently used
# shape made room at once, a cycle of many shapes would lose each context just before its next use.
_MAX_IDLE_BATCHES = 1000


@dataclass
class Plan:
    """The model, bound to its tensors in the GPU's memory for one shape of input.

    Attributes:
        block: the memory that holds the tensors. The outputs come first, so that one copy downloads them all.
        tensors: the inputs and outputs, by name.
        output_bytes: how many bytes the outputs take at the start of the block.
        launch: puts the model's work on the stream.
        has_run: whether `launch` has been called, and so has done the setting up that a capture forbids.
        replay: launches the model's CUDA graph, once one has been captured.
    """

    block: Handle
    tensors: dict[str, DeviceArray]
    output_bytes: int
    launch: Callable[[], None]
    has_run: bool = False
    replay: Callable[[], None] | None = None


@dataclass
class _Shape:
    """What is known of one shape of input. It has a plan while it has a context, whether shared or dedicated."""

    output_specs: dict[str, Spec]
    plan: Plan | None = None
    returns: int = 0
    last_batch: int = 0


class Plans:
    """The plans of the shapes in use. Call its methods only while none of the model's work is pending.

    Args:
        may_add_contexts: whether shapes may get dedicated contexts.
    """

    def __init__(self, runner: GpuRunner, gpu: Gpu, may_add_contexts: bool) -> None:
        self._runner = runner
        self._gpu = gpu
        self._max_dedicated = _MAX_DEDICATED_CONTEXTS if may_add_contexts else 0
        self._shapes: dict[tuple[int, ...], _Shape] = {}  # from the least recently used
        self._on_shared_context: _Shape | None = None
        self._block: Handle | None = None
        self._batch_count = 0

    def plan_for(self, batch: Batch) -> Plan:
        """Returns the plan for a batch's shape. It is valid until the next call."""
        self._batch_count += 1
        shape = self._shapes.pop(batch.shape, None)
        self._forget_idle_shapes()
        if shape is None:
            self._vacate_shared_context()  # the runner may work out the outputs' shapes there
            shape = _Shape(self._runner.output_specs(batch.inputs()))
        elif shape.plan is None:
            shape.returns += 1
        shape.last_batch = self._batch_count
        self._shapes[batch.shape] = shape
        if shape.plan is None:
            shape.plan = self._make_plan(shape, batch)
        return shape.plan

    @property
    def dedicated_count(self) -> int:
        """How many shapes have a dedicated context."""
        return sum(shape.plan is not None and shape is not self._on_shared_context for shape in self._shapes.values())

    def clear(self) -> None:
        """Forgets every shape, which releases the graphs and the dedicated contexts."""
        self._on_shared_context = None
        self._shapes.clear()

    def _make_plan(self, shape: _Shape, batch: Batch) -> Plan:
        specs = shape.output_specs | batch.inputs() | {RATIOS: ("float32", (1, 2))}
        offsets, total_bytes = lay_out(specs)
        _, output_bytes = lay_out(shape.output_specs)
        # Plans run one at a time, so they share a block. When it is outgrown, the earlier plans keep the old one.
        if self._block is None or self._block.size < total_bytes:
            self._block = self._gpu.memory(total_bytes)
        block = self._block
        tensors = {}
        for name, (dtype, sizes) in specs.items():
            address = int(block) + offsets[name]
            tensors[name] = DeviceArray(address, dtype, sizes, dense_strides(sizes), self._gpu.index, block)

        launch = None
        if shape.returns >= _RETURNS_FOR_A_CONTEXT:
            shape.returns = 0  # if there is no room now, the shape asks again after as many returns
            if self.dedicated_count < self._max_dedicated:
                launch = self._runner.bind_new_context(tensors)
        if launch is None:
            self._vacate_shared_context()
            launch = self._runner.bind(tensors)
            self._on_shared_context = shape
        return Plan(block, tensors, output_bytes, launch)

    def _vacate_shared_context(self) -> None:
        if self._on_shared_context:
            self._on_shared_context.plan = None
            self._on_shared_context = None

    def _forget_idle_shapes(self) -> None:
        while self._shapes:
            key, oldest = next(iter(self._shapes.items()))
            if self._batch_count - oldest.last_batch <= _MAX_IDLE_BATCHES:
                return
            del self._shapes[key]
