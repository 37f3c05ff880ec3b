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

from .._numbers import ceil_div
from .._table import Tensor
from ..structures.arrays import Array, DeviceArray, dense_strides, get_kernel, host_view, kernel_view
from ..structures.mask_forms import PASTED, canvas, paste_op
from .batch import Batch
from .cuda import Gpu, Handle
from .runners.protocol import GpuRunner, Spec

_ALIGNMENT = 256  # in bytes, as TensorRT needs
_MAX_SPARE_STAGING = 32  # how many staging buffers are held for reuse
_MAX_SPAN_RATIO = 1.5  # a view that spans more than this many times its own bytes is made contiguous before its upload
_RATIOS = "resize.ratios"  # an output of the resize kernel that nothing reads

Key = TypeVar("Key")


class _Staging(NamedTuple):
    """A staging buffer: pinned memory on the host, and memory of equal size on the GPU to copy it to."""

    pinned: Handle
    device: Handle


@dataclass
class _Plan:
    """Where the model's tensors lie in the GPU's memory, for one shape of input.

    Attributes:
        block: the memory that holds the tensors. The outputs come first, so that one copy downloads them all.
        tensors: the inputs and outputs, by name.
        output_bytes: how many bytes the outputs take at the start of the block.
        replay: launches the model's CUDA graph, once a graph has been captured.
    """

    block: Handle
    tensors: dict[str, DeviceArray]
    output_bytes: int
    replay: Callable[[], None] | None = None


def _lay_out(specs: Mapping[Key, Spec], start: int = 0) -> tuple[dict[Key, int], int]:
    """Places tensors one after another from `start`. Returns the aligned offset of each in bytes, and their end."""
    offsets = {}
    end = start
    for key, (dtype, shape) in specs.items():
        offsets[key] = end
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        end += ceil_div(nbytes, _ALIGNMENT) * _ALIGNMENT
    return offsets, end


class OnGpu:
    """Uploads frames, resizes them, runs the model and pastes its masks, on one GPU.

    Threads may upload their frames at the same time. A lock makes them take turns at the other steps.
    """

    def __init__(self, runner: GpuRunner, gpu: Gpu, thresholds: Mapping[str, NDArray[Any]]) -> None:
        self._runner = runner
        self._gpu = gpu
        self._lock = threading.Lock()
        self._buffers: dict[str, Handle] = {}
        self._spare_staging: collections.deque[_Staging] = collections.deque(maxlen=_MAX_SPARE_STAGING)
        self._in_use: list[object] = []  # kept alive until the work on the stream has finished
        # The plan for each input shape, starting with the least recently used plan.
        self._plans: dict[tuple[int, ...], _Plan] = {}
        self._can_capture = runner.max_graphs > 0
        with gpu.current():
            self._uploaded = gpu.event()
        self._thresholds = {name: self.retain(value) for name, value in thresholds.items()}

    def borrow(self, array: Any, gpu: int, index: int) -> Array:
        """Wraps another library's array, which lies on the GPU `gpu`, without a copy. `index` is for messages."""
        if gpu != self._gpu.index:
            raise ValueError(f"image {index} is on GPU {gpu}, but this Predictor runs on GPU {self._gpu.index}")
        with self._gpu.current():
            return DeviceArray.from_dlpack(array, int(self._gpu.upload_stream))

    def retain(self, frame: Array) -> DeviceArray:
        """Starts to upload a host array through pinned memory. The caller may then overwrite the array."""
        if isinstance(frame, DeviceArray):
            return frame
        # Kernels read any strides, so the upload is the whole span of memory from the lowest element to the highest.
        extents = [(size - 1) * stride for size, stride in zip(frame.shape, frame.strides, strict=True)]
        span = sum(abs(extent) for extent in extents) + frame.itemsize
        if span > _MAX_SPAN_RATIO * frame.nbytes:
            return self.retain(np.ascontiguousarray(frame))
        # This is the offset of the array's first element within the span.
        first_offset = -sum(extent for extent in extents if extent < 0)
        with self._gpu.current():
            staging = self._take_staging(span)
            ctypes.memmove(int(staging.pinned), frame.ctypes.data - first_offset, span)
            self._gpu.copy(int(staging.device), int(staging.pinned), span, self._gpu.upload_stream)
        address = int(staging.device) + first_offset
        strides = tuple(stride // frame.itemsize for stride in frame.strides)
        return DeviceArray(address, frame.dtype.name, frame.shape, strides, self._gpu.index, staging)

    def run(self, batch: Batch) -> dict[str, NDArray[Any]]:
        """Runs the model on a batch, and returns its outputs in the host's memory."""
        gpu = self._gpu
        frames = [self.retain(frame) for frame in batch.frames]
        extra_inputs = {name: self.retain(array) for name, array in batch.extra_inputs.items()}
        with self._lock, gpu.current():
            # The plan is put back, as the most recently used, only if the run succeeds.
            cached_plan = self._plans.pop(batch.shape, None)
            # Each plan may hold a CUDA graph, so the least recently used plans make room for this one.
            while len(self._plans) >= max(self._runner.max_graphs, 1):
                oldest_shape = next(iter(self._plans))
                del self._plans[oldest_shape]
            plan = cached_plan or self._make_plan(batch)
            download = self._buffer("download", plan.output_bytes, pinned=True)
            self._in_use += [array.owner for array in (*frames, *extra_inputs.values())]
            try:
                # The model's stream must wait for the uploads, which are on another stream.
                gpu.call("cuEventRecord", self._uploaded, gpu.upload_stream)
                gpu.wait_on(gpu.stream, self._uploaded)
                self._write_images(plan.tensors, frames, batch)
                for name, array in extra_inputs.items():
                    gpu.copy(plan.tensors[name].address, array.address, array.nbytes, gpu.stream)
                self._launch(plan, has_run_before=cached_plan is not None)
                gpu.copy(int(download), int(plan.block), plan.output_bytes, gpu.stream)
            finally:
                self._synchronise()
            self._plans[batch.shape] = plan
            return self._read_outputs(plan, download)

    def deliver(
        self, results: list[dict[str, Any]], sizes: Sequence[Sequence[int]], form: str, aligned: bool, on_device: bool
    ) -> None:
        """Pastes each image's masks on the GPU, and leaves the results where the user wants them. It changes `results`.

        Args:
            results: each image's columns in the host's memory, with the masks still unpasted.
            sizes: each image's height and width.
            form: the requested form of the masks. Only the forms in `PASTED` are pasted here.
            aligned: whether the model's metadata asks for aligned pasting.
            on_device: moves every array to the GPU. Otherwise the pasted masks are downloaded to the host.
        """
        # The dtype and shape of the pasted masks by the image's index, and the arrays to upload by index and column.
        mask_specs: dict[int, Spec] = {}
        uploads: dict[tuple[int, str], NDArray[Any]] = {}
        for image, result in enumerate(results):
            pastes = form in PASTED and "masks" in result
            if pastes:
                mask_specs[image] = (PASTED[form], (len(result["masks"]), *sizes[image]))
            for name, value in result.items():
                if isinstance(value, np.ndarray) and (on_device or (pastes and name in ("boxes", "masks"))):
                    uploads[image, name] = value
        if not uploads:
            return

        # One block of the GPU's memory holds the uploads, and after them the pasted masks.
        upload_specs = {key: (value.dtype.name, value.shape) for key, value in uploads.items()}
        upload_offsets, upload_bytes = _lay_out(upload_specs)
        mask_offsets, total_bytes = _lay_out(mask_specs, start=upload_bytes)
        gpu = self._gpu
        with self._lock, gpu.current():
            staging = self._stage(uploads, upload_offsets, upload_bytes)
            done = gpu.event()
            block = gpu.pooled_memory(total_bytes, done)
            uploaded = {key: self._array(block, upload_offsets[key], spec, done) for key, spec in upload_specs.items()}
            try:
                gpu.copy(int(block), int(staging.pinned), upload_bytes, gpu.stream)
                for image, spec in mask_specs.items():
                    op, attributes = paste_op(form, aligned, self._runner.metadata.mask_threshold)
                    inputs = [
                        kernel_view(uploaded[image, "masks"]),
                        kernel_view(uploaded[image, "boxes"]),
                        canvas(sizes[image]),
                    ]
                    self._run_kernel(
                        op, attributes, inputs, [kernel_view(self._array(block, mask_offsets[image], spec))]
                    )
            finally:
                gpu.call("cuEventRecord", done, gpu.stream)
            if not on_device:
                # The masks go straight into the result, since pinning hundreds of megabytes would only add a copy.
                host_masks = np.empty(total_bytes - upload_bytes, np.uint8)
                gpu.copy(host_masks.ctypes.data, int(block) + upload_bytes, host_masks.nbytes, gpu.stream)
                self._synchronise()

        if on_device:
            for (image, name), array in uploaded.items():
                results[image][name] = array
        for image, (dtype, (count, height, width)) in mask_specs.items():
            shape = (count, 1, height, width)
            if on_device:
                results[image]["masks"] = self._array(block, mask_offsets[image], (dtype, shape), done)
            else:
                results[image]["masks"] = np.ndarray(shape, dtype, host_masks, mask_offsets[image] - upload_bytes)

    def _stage(self, arrays: Mapping[Key, NDArray[Any]], offsets: Mapping[Key, int], size: int) -> _Staging:
        """Copies host arrays to their offsets in `size` bytes of pinned memory."""
        staging = self._take_staging(size)
        self._in_use.append(staging)
        for key, array in arrays.items():
            host_view(int(staging.pinned) + offsets[key], array.dtype.name, array.shape, staging)[...] = array
        return staging

    def _read_outputs(self, plan: _Plan, download: Handle) -> dict[str, NDArray[Any]]:
        """Copies each output out of the downloaded start of the plan's block."""
        outputs = {}
        for name in self._runner.outputs:
            tensor = plan.tensors[name]
            offset = tensor.address - int(plan.block)
            outputs[name] = host_view(int(download) + offset, tensor.dtype, tensor.shape, download).copy()
        return outputs

    def _array(self, block: Handle, offset: int, spec: Spec, done: Handle | None = None) -> DeviceArray:
        """Returns a contiguous array within `block`. A library that takes it waits for the event `done`."""
        dtype, shape = spec
        await_on = functools.partial(self._gpu.wait_on, event=done) if done else None
        return DeviceArray(int(block) + offset, dtype, shape, dense_strides(shape), self._gpu.index, block, await_on)

    def _buffer(self, name: str, size: int, pinned: bool = False) -> Handle:
        """Returns the buffer of this name, after replacing it if it is smaller than `size`."""
        if name not in self._buffers or self._buffers[name].size < size:
            self._in_use.append(self._buffers.pop(name, None))  # work on the stream may still use the old one
            self._buffers[name] = self._gpu.pinned(size) if pinned else self._gpu.memory(size)
        return self._buffers[name]

    def _take_staging(self, size: int) -> _Staging:
        """Returns the latest spare staging buffer if it is large enough, and otherwise a new one."""
        with contextlib.suppress(IndexError):  # no buffer is spare. A test first would race with other threads
            staging = self._spare_staging.pop()
            if staging.pinned.size >= size:
                return staging
        return _Staging(self._gpu.pinned(size), self._gpu.memory(size))

    def _synchronise(self) -> None:
        """Waits for the work on the stream, releases the memory that it used, and reuses its staging buffers."""
        self._gpu.call("cuStreamSynchronize", self._gpu.stream)
        self._spare_staging.extend(owner for owner in self._in_use if isinstance(owner, _Staging))
        self._in_use.clear()

    def _run_kernel(self, op: str, attributes: tuple[float, ...], inputs: list[Tensor], outputs: list[Tensor]) -> None:
        kernel = get_kernel(op, attributes, on_cuda=True)
        workspace = self._buffer("workspace", kernel.workspace_bytes(inputs))
        kernel.run(inputs, outputs, int(workspace), int(self._gpu.stream))

    def _write_images(self, tensors: Mapping[str, DeviceArray], frames: Sequence[DeviceArray], batch: Batch) -> None:
        """Resizes the frames into the model's input, or copies them there if the model takes frames."""
        gpu = self._gpu
        if batch.takes_frames:
            for index, frame in enumerate(frames):
                gpu.copy(tensors["frames"].row(index).address, frame.address, frame.nbytes, gpu.stream)
            return
        image_sizes = tensors["image_sizes"]
        if len(frames) < batch.shape[0]:  # a fixed batch is not full. The model ignores an image of no size
            gpu.call("cuMemsetD8Async", image_sizes.address, 0, image_sizes.nbytes, gpu.stream)
        for index, frame in enumerate(frames):
            outputs = [
                kernel_view(tensors["images"].row(index)),
                kernel_view(image_sizes.row(index)),
                kernel_view(tensors[_RATIOS]),
            ]
            self._run_kernel("resize_frames", batch.resizes[index], [kernel_view(frame, batched=True)], outputs)

    def _make_plan(self, batch: Batch) -> _Plan:
        """Lays out the model's tensors for this batch's shape. It may drop the plans of other shapes."""
        input_specs = batch.inputs()
        threshold_specs = {name: (array.dtype, array.shape) for name, array in self._thresholds.items()}
        output_specs = self._runner.output_specs(input_specs | threshold_specs)
        specs = output_specs | input_specs | {_RATIOS: ("float32", (1, 2))}
        offsets, total_bytes = _lay_out(specs)
        _, output_bytes = _lay_out(output_specs)
        # All plans share one block. If it had to grow, the plans that point into the old one are dropped.
        block = self._buffer("tensors", total_bytes)
        self._plans = {shape: plan for shape, plan in self._plans.items() if plan.block is block}
        tensors = {name: self._array(block, offsets[name], spec) for name, spec in specs.items()}
        return _Plan(block, tensors | self._thresholds, output_bytes)

    def _launch(self, plan: _Plan, has_run_before: bool) -> None:
        """Launches the model. After a shape's second run it captures a CUDA graph, which later runs replay."""
        if plan.replay:
            plan.replay()
            return
        for_graph = has_run_before and self._can_capture
        launch = self._runner.bind(plan.tensors, for_graph)
        self._in_use.append(launch)
        launch()
        if not for_graph:
            return

        plan.replay = self._gpu.capture(launch, self._runner.cuda_graphs_may_use_host)
        if plan.replay:
            logging.getLogger("roihead").info("the model runs as a CUDA graph")
            return
        logging.getLogger("roihead").info("the model runs without a CUDA graph")
        self._can_capture = False
        # CUDA reports a failed capture's error again on the next launch, so one launch is spent on clearing it.
        with contextlib.suppress(RuntimeError):
            launch()
        launch()
