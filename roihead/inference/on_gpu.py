"""Predictor's steps around a runner on a GPU. Once warm, a batch allocates nothing and waits for the GPU once."""

import ctypes
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._table import Tensor
from ..structures.arrays import Array, DeviceArray, get_kernel, host_view, kernel_view
from ..structures.detections import Detections
from ..structures.mask_forms import PASTED, canvas, paste_op
from .batch import Batch
from .cuda import Gpu, Handle, when_collected
from .graphs import Launcher
from .layout import lay_out
from .plans import RATIOS, Plan, Plans
from .result_memory import ResultMemory
from .runners.protocol import GpuRunner, Spec
from .staging import Staging, StagingPool

_MAX_SPAN_RATIO = 1.5  # a view that spans more than this many times its own bytes is made contiguous before its upload

_Column = tuple[int, str]  # an image's index in its batch, and the name of a column of its detections


class OnGpu:
    """Uploads frames, resizes them and runs the model, on one GPU.

    Threads may upload their frames at the same time. A lock makes them take turns at the other steps.
    """

    def __init__(self, runner: GpuRunner, gpu: Gpu) -> None:
        self._runner = runner
        self._gpu = gpu
        self._lock = threading.Lock()
        self._buffers: dict[str, Handle] = {}
        self._staging = StagingPool(gpu)
        self._in_use: list[object] = []  # kept alive until the work on the stream has finished
        self._result_memory: ResultMemory | None = None  # only results that stay on the GPU need it
        with gpu.current():
            self._uploaded = gpu.event()
        self._plans = Plans(runner, gpu, may_add_contexts=runner.graphs == "caller")
        self._launcher = Launcher(runner, gpu)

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
            staging = self._staging.take(span)
            ctypes.memmove(int(staging.pinned), frame.ctypes.data - first_offset, span)
            staging.upload(int(staging.device), span, self._gpu.upload_stream)
        address = int(staging.device) + first_offset
        strides = tuple(stride // frame.itemsize for stride in frame.strides)
        return DeviceArray(address, frame.dtype.name, frame.shape, strides, self._gpu.index, staging)

    def run(self, batch: Batch, after_captures: Callable[[], None]) -> dict[str, NDArray[Any]]:
        """Runs the model on a batch, and returns its outputs in the host's memory.

        Args:
            after_captures: is called as soon as the rest of the run is sure to capture no CUDA graph.
        """
        frames = [self.retain(frame) for frame in batch.frames]
        extra_inputs = {name: self.retain(array) for name, array in batch.extra_inputs.items()}
        with self._lock, self._gpu.current():
            if self._result_memory:
                self._result_memory.free_dropped()
            self._in_use += [array.owner for array in (*frames, *extra_inputs.values())]
            try:
                try:
                    return self._run_plan(batch, frames, extra_inputs, after_captures)
                except RuntimeError:
                    had_dedicated_contexts = self._plans.dedicated_count > 0
                    self._plans.clear()
                    if not had_dedicated_contexts:
                        raise
                # Those contexts may have held the memory that this batch needs, so it gets a second try without them.
                return self._run_plan(batch, frames, extra_inputs, after_captures)
            finally:
                self._release_in_use()

    def _run_plan(
        self,
        batch: Batch,
        frames: Sequence[DeviceArray],
        extra_inputs: Mapping[str, DeviceArray],
        after_captures: Callable[[], None],
    ) -> dict[str, NDArray[Any]]:
        gpu = self._gpu
        try:
            # The model's stream must wait for the uploads, which are on another stream.
            gpu.call("cuEventRecord", self._uploaded, gpu.upload_stream)
            gpu.wait_on(gpu.stream, self._uploaded)
            plan = self._plans.plan_for(batch)
            may_capture = self._launcher.may_capture(plan)
            if not may_capture:
                after_captures()
            download = self._buffer("download", plan.output_bytes, pinned=True)
            self._write_images(plan.tensors, frames, batch)
            for name, array in extra_inputs.items():
                gpu.copy(plan.tensors[name].address, array.address, array.nbytes, gpu.stream)
            self._launcher.launch(plan)
            if may_capture:
                after_captures()
            gpu.copy(int(download), int(plan.block), plan.output_bytes, gpu.stream)
        finally:
            gpu.call("cuStreamSynchronize", gpu.stream)
        return self._read_outputs(plan, download)

    def move_to_gpu(self, results: Sequence[Detections], sizes: Sequence[Sequence[int]], mask_form: str) -> None:
        """Replaces the arrays in `results` by arrays on the GPU, without waiting for them.

        Args:
            results: each image's detections. If `mask_form` is one of `PASTED`, their masks are still unpasted, and
                are pasted here.
            sizes: each image's height and width.
        """
        uploads: dict[_Column, NDArray[Any]] = {}
        pasted_specs: dict[_Column, Spec] = {}
        for image, detections in enumerate(results):
            for name, column in detections.items():
                if isinstance(column, np.ndarray) and column.dtype.kind != "U":  # text stays on the host
                    uploads[image, name] = column
            if mask_form in PASTED:
                for name in detections.mask_columns:
                    uploads[image, name] = detections[name][:, 0]
                    pasted_specs[image, name] = (PASTED[mask_form], (len(detections), *sizes[image]))

        # One block of the GPU's memory holds the uploads, and after them the pasted masks.
        upload_specs = {key: (column.dtype.name, column.shape) for key, column in uploads.items()}
        upload_offsets, upload_bytes = lay_out(upload_specs)
        pasted_offsets, total_bytes = lay_out(pasted_specs, start=upload_bytes)
        metadata = self._runner.metadata
        with self._lock, self._gpu.current():
            staging = self._staging.take(upload_bytes)
            self._in_use.append(staging)
            for key, column in uploads.items():
                host_view(int(staging.pinned) + upload_offsets[key], *upload_specs[key], staging)[...] = column
            if self._result_memory is None:
                self._result_memory = ResultMemory(self._gpu)
                when_collected(self, self._result_memory.close)
            block = self._result_memory.allocate(total_bytes)
            arrays = {key: block.array(upload_offsets[key], spec) for key, spec in upload_specs.items()}
            try:
                staging.upload(block.address, upload_bytes, self._gpu.stream)
                for (image, name), (dtype, (count, height, width)) in pasted_specs.items():
                    op, attributes = paste_op(mask_form, metadata.paste == "aligned", metadata.mask_threshold)
                    inputs = [kernel_view(arrays[image, name]), kernel_view(arrays[image, "boxes"])]
                    offset = pasted_offsets[image, name]
                    pasted = block.array(offset, (dtype, (count, height, width)))
                    self._run_kernel(op, attributes, [*inputs, canvas(sizes[image])], [kernel_view(pasted)])
                    arrays[image, name] = block.array(offset, (dtype, (count, 1, height, width)))
            finally:
                block.mark_written()

        for (image, name), array in arrays.items():
            results[image][name] = array
        for detections in results:
            detections.mask_form = mask_form

    def _read_outputs(self, plan: Plan, download: Handle) -> dict[str, NDArray[Any]]:
        """Copies each output out of the downloaded start of the plan's block."""
        outputs = {}
        for name in self._runner.outputs:
            tensor = plan.tensors[name]
            offset = tensor.address - int(plan.block)
            outputs[name] = host_view(int(download) + offset, tensor.dtype, tensor.shape, download).copy()
        return outputs

    def _buffer(self, name: str, size: int, pinned: bool = False) -> Handle:
        """Returns the buffer of this name, after replacing it if it is smaller than `size`."""
        if name not in self._buffers or self._buffers[name].size < size:
            self._in_use.append(self._buffers.pop(name, None))  # work on the stream may still use the old one
            self._buffers[name] = self._gpu.pinned(size) if pinned else self._gpu.memory(size)
        return self._buffers[name]

    def _release_in_use(self) -> None:
        """Lets go of the memory that the stream's finished work used, and reuses its staging buffers."""
        for owner in self._in_use:
            if isinstance(owner, Staging):
                self._staging.give_back(owner)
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
                kernel_view(tensors[RATIOS]),
            ]
            self._run_kernel("resize_frames", batch.resizes[index], [kernel_view(frame, batched=True)], outputs)
