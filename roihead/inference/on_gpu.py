"""Predictor's steps around a runner on a GPU. Once warm, a batch allocates nothing and waits for the GPU once."""

import collections
import contextlib
import ctypes
import functools
import logging
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._table import Tensor
from ..structures.arrays import Array, DeviceArray, dense_strides, host_view, kernel, view
from ..structures.mask_forms import PASTED, canvas, paste_op
from .cuda import Gpu, Handle
from .inputs import Batch
from .runners.protocol import GpuRunner, Spec

_ALIGNMENT = 256  # TensorRT's
_MAX_SPARE = 32  # staging buffers that are kept

Key = TypeVar("Key")


class _Staging(NamedTuple):
    pinned: Handle
    device: Handle


@dataclass
class _Plan:
    """Where the model's tensors lie for one shape of input. The outputs come first, so that one copy fetches them."""

    block: Handle
    tensors: dict[str, DeviceArray]
    output_bytes: int
    replay: Callable[[], None] | None = None


def _lay_out(specs: Mapping[Key, Spec]) -> tuple[dict[Key, int], int]:
    """Each tensor's offset in one block, and the block's size."""
    offsets, size = {}, 0
    for key, (dtype, shape) in specs.items():
        offsets[key] = size
        size += -(-math.prod(shape) * np.dtype(dtype).itemsize // _ALIGNMENT) * _ALIGNMENT
    return offsets, size


class OnGpu:
    """Threads bring frames side by side, and take turns at the rest."""

    def __init__(self, runner: GpuRunner, gpu: Gpu, thresholds: Mapping[str, NDArray[Any]]) -> None:
        self._runner, self._gpu = runner, gpu
        self._lock = threading.Lock()
        self._buffers: dict[str, Handle] = {}
        self._spare: collections.deque[_Staging] = collections.deque(maxlen=_MAX_SPARE)
        self._in_use: list[object] = []  # what the work on the stream reads
        self._plans: dict[tuple[int, ...], _Plan] = {}  # by input shape, from the least recently used
        self._captures = runner.max_graphs > 0
        with gpu.current():
            self._arrived = gpu.event()
        self._thresholds = {name: self.keep(value) for name, value in thresholds.items()}

    def borrow(self, array: Any, gpu: int, index: int) -> Array:
        if gpu != self._gpu.index:
            raise ValueError(f"image {index} is on GPU {gpu}, but this Predictor runs on GPU {self._gpu.index}")
        with self._gpu.current():
            return DeviceArray.of(array, int(self._gpu.intake))

    def keep(self, frame: Array) -> DeviceArray:
        """Starts a host's array on its way to the GPU, through pinned memory. The caller may then overwrite it."""
        if isinstance(frame, DeviceArray):
            return frame
        # The bytes go as they lie, since kernels read any strides. A crop is worth gathering first.
        reaches = [(size - 1) * step for size, step in zip(frame.shape, frame.strides, strict=True)]
        before, span = -sum(reach for reach in reaches if reach < 0), sum(map(abs, reaches)) + frame.itemsize
        if span > 1.5 * frame.nbytes:
            return self.keep(np.ascontiguousarray(frame))
        with self._gpu.current():
            staging = self._staging(span)
            ctypes.memmove(int(staging.pinned), frame.ctypes.data - before, span)
            self._gpu.copy(int(staging.device), int(staging.pinned), span, self._gpu.intake)
        strides = tuple(step // frame.itemsize for step in frame.strides)
        return DeviceArray(
            int(staging.device) + before, frame.dtype.name, frame.shape, strides, self._gpu.index, staging
        )

    def run(self, batch: Batch) -> dict[str, NDArray[Any]]:
        frames, gpu = [self.keep(frame) for frame in batch.frames], self._gpu
        given = {name: self.keep(array) for name, array in batch.given.items()}
        with self._lock, gpu.current():
            known = self._plans.pop(batch.shape, None)
            while len(self._plans) >= max(self._runner.max_graphs, 1):
                del self._plans[next(iter(self._plans))]
            plan = known or self._plan(batch)
            download = self._buffer("download", plan.output_bytes, pinned=True)
            self._in_use += [array.owner for array in (*frames, *given.values())]
            try:
                gpu.call("cuEventRecord", self._arrived, gpu.intake)
                gpu.wait_on(gpu.stream, self._arrived)
                self._fill(plan.tensors, frames, batch)
                for name, array in given.items():
                    gpu.copy(plan.tensors[name].address, array.address, array.nbytes, gpu.stream)
                self._launch(plan, is_known=known is not None)
                gpu.copy(int(download), int(plan.block), plan.output_bytes, gpu.stream)
            finally:
                self._wait()
            self._plans[batch.shape] = plan
            shift, outputs = int(download) - int(plan.block), (plan.tensors[name] for name in self._runner.outputs)
            copies = (host_view(t.address + shift, t.dtype, t.shape, download).copy() for t in outputs)
            return dict(zip(self._runner.outputs, copies, strict=True))

    def deliver(
        self, results: list[dict[str, Any]], sizes: Sequence[Sequence[int]], form: str, aligned: bool, on_device: bool
    ) -> None:
        """Pastes masks if `form` is one of PASTED and, if `on_device`, puts every array on the GPU. In place."""
        pasting = [row for row, found in enumerate(results) if "masks" in found and form in PASTED]
        arrays = {
            (row, name): value
            for row, found in enumerate(results)
            for name, value in found.items()
            if isinstance(value, np.ndarray) and (on_device or (pasting and name in ("boxes", "masks")))
        }
        if not arrays:
            return
        small = {key: (value.dtype.name, value.shape) for key, value in arrays.items()}
        large = {(row, ""): (PASTED[form], (len(results[row]["masks"]), *sizes[row])) for row in pasting}
        (offsets, size), small_bytes, gpu = _lay_out(small | large), _lay_out(small)[1], self._gpu
        with self._lock, gpu.current():
            staging, done = self._staging(small_bytes), gpu.event()
            self._in_use.append(staging)
            for key, value in arrays.items():
                host_view(int(staging.pinned) + offsets[key], *small[key], staging)[...] = value
            block = gpu.pooled(size, done)
            placed = {key: self._array(block, offsets[key], spec, done) for key, spec in (small | large).items()}
            try:
                gpu.copy(int(block), int(staging.pinned), small_bytes, gpu.stream)
                for row in pasting:
                    inputs = [view(placed[row, "masks"]), view(placed[row, "boxes"]), canvas(sizes[row])]
                    self._run_kernel(
                        *paste_op(form, aligned, self._runner.metadata.mask_threshold), inputs, [view(placed[row, ""])]
                    )
            finally:
                gpu.call("cuEventRecord", done, gpu.stream)
            if on_device:
                for row, name in arrays:
                    results[row][name] = placed[row, name]
            else:  # straight into the result, since pinning hundreds of megabytes would only add a copy
                pasted = np.empty(size - small_bytes, np.uint8)
                gpu.copy(pasted.ctypes.data, int(block) + small_bytes, pasted.nbytes, gpu.stream)
                self._wait()
        for (row, _), (dtype, (count, *sides)) in large.items():
            spec, offset = (dtype, (count, 1, *sides)), offsets[row, ""]
            if on_device:
                results[row]["masks"] = self._array(block, offset, spec, done)
            else:
                results[row]["masks"] = np.ndarray(spec[1], dtype, pasted, offset - small_bytes)

    def _array(self, block: Handle, offset: int, spec: Spec, done: Handle | None = None) -> DeviceArray:
        (dtype, shape), await_on = spec, functools.partial(self._gpu.wait_on, event=done) if done else None
        return DeviceArray(int(block) + offset, dtype, shape, dense_strides(shape), self._gpu.index, block, await_on)

    def _buffer(self, name: str, size: int, pinned: bool = False) -> Handle:
        if name not in self._buffers or self._buffers[name].size < size:
            self._in_use.append(self._buffers.pop(name, None))
            self._buffers[name] = (self._gpu.pinned if pinned else self._gpu.memory)(size)
        return self._buffers[name]

    def _staging(self, size: int) -> _Staging:
        try:
            staging = self._spare.pop()
            if staging.pinned.size >= size:
                return staging
        except IndexError:
            pass
        return _Staging(self._gpu.pinned(size), self._gpu.memory(size))

    def _wait(self) -> None:
        self._gpu.call("cuStreamSynchronize", self._gpu.stream)
        self._spare.extend(owner for owner in self._in_use if isinstance(owner, _Staging))
        self._in_use.clear()

    def _run_kernel(self, op: str, attributes: tuple[float, ...], inputs: list[Tensor], outputs: list[Tensor]) -> None:
        chosen = kernel(op, attributes, True)
        workspace = self._buffer("workspace", chosen.workspace_bytes(inputs))
        chosen.run(inputs, outputs, int(workspace), int(self._gpu.stream))

    def _fill(self, tensors: Mapping[str, DeviceArray], frames: Sequence[DeviceArray], batch: Batch) -> None:
        gpu = self._gpu
        if batch.resizes and len(frames) < batch.shape[0]:  # the graph ignores an image of no size
            gpu.call("cuMemsetD8Async", tensors["image_sizes"].address, 0, tensors["image_sizes"].nbytes, gpu.stream)
        for row, frame in enumerate(frames):
            if batch.resizes:
                outputs = tensors["images"].row(row), tensors["image_sizes"].row(row), tensors["resize.ratios"]
                self._run_kernel(
                    "resize_frames", batch.resizes[row], [view(frame, batched=True)], list(map(view, outputs))
                )
            else:
                gpu.copy(tensors["frames"].row(row).address, frame.address, frame.nbytes, gpu.stream)

    def _plan(self, batch: Batch) -> _Plan:
        inputs = batch.inputs()
        outputs = self._runner.output_specs(inputs | {name: (t.dtype, t.shape) for name, t in self._thresholds.items()})
        specs = outputs | inputs | {"resize.ratios": ("float32", (1, 2))}
        offsets, size = _lay_out(specs)
        block = self._buffer("tensors", size)
        self._plans = {shape: plan for shape, plan in self._plans.items() if plan.block is block}
        tensors = {name: self._array(block, offsets[name], spec) for name, spec in specs.items()}
        return _Plan(block, tensors | self._thresholds, _lay_out(outputs)[1])

    def _launch(self, plan: _Plan, is_known: bool) -> None:
        """A shape's first run is plain, its second is captured afterwards, and later ones replay that."""
        if plan.replay:
            return plan.replay()
        for_graph = is_known and self._captures
        launch = self._runner.bind(plan.tensors, for_graph)
        self._in_use.append(launch)
        launch()
        if for_graph:
            plan.replay = self._gpu.capture(launch, self._runner.graphs_may_use_host)
            self._captures = plan.replay is not None
            logging.getLogger("roihead").info("the model runs %s a CUDA graph", "as" if plan.replay else "without")
            if not plan.replay:
                with contextlib.suppress(RuntimeError):  # CUDA keeps a capture's error for the next run to trip on
                    launch()
                launch()
