"""Predictor's steps around a runner that takes NumPy arrays. `OnGpu` has the same methods."""

import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..structures.arrays import Array, kernel_view, run_on_host
from .batch import Batch
from .runners.protocol import HostRunner

_MAX_RESIZE_THREADS = 4  # more threads would take longer to start than they save
# The resize starts its own threads, which may have to share their cores with a runtime's spinning ones. So it takes one
# for this many pixels that it reads or writes, which is about half a millisecond of work.
_PIXELS_PER_RESIZE_THREAD = 1_000_000


class OnHost:
    """Resizes frames on the CPU, and runs the model on arrays in the host's memory."""

    def __init__(self, runner: HostRunner, threads: int | None) -> None:
        self._runner = runner
        self._threads = min(threads or len(os.sched_getaffinity(0)), _MAX_RESIZE_THREADS)

    def borrow(self, array: Any, gpu: int, index: int) -> Array:
        """Refuses an image that lies on a GPU."""
        raise ValueError(f"image {index} is on GPU {gpu}, but this Predictor takes images in the host's memory")

    def retain(self, frame: Array) -> Array:
        """Copies a frame, so that the caller may overwrite it."""
        return np.array(frame)

    def run(self, batch: Batch, after_captures: Callable[[], None]) -> dict[str, NDArray[Any]]:
        """Runs the model on a batch. It captures no CUDA graph, so `after_captures` is called at once."""
        after_captures()
        return self._runner.run(make_inputs(batch, self._threads))


def make_inputs(batch: Batch, max_threads: int = 1) -> dict[str, NDArray[Any]]:
    """Resizes or copies the frames into the model's inputs, on up to `max_threads` threads."""
    inputs = {name: np.empty(shape, dtype) for name, (dtype, shape) in batch.inputs().items()}
    for array in inputs.values():
        array[len(batch.frames) :] = 0  # the unused part of a fixed batch
    for index, frame in enumerate(batch.frames):
        if batch.takes_frames:
            inputs["frames"][index] = frame
        else:
            pixels = math.prod(frame.shape[:2]) + math.prod(batch.shape[2:])
            threads = min(max(pixels // _PIXELS_PER_RESIZE_THREAD, 1), max_threads)
            unused_ratios = np.empty(2, np.float32)
            outputs = [inputs["images"][index], inputs["image_sizes"][index], unused_ratios]
            output_views = [kernel_view(array, batched=True) for array in outputs]
            run_on_host(
                "resize_frames", batch.resizes[index], [kernel_view(frame, batched=True)], output_views, threads
            )
    return {**inputs, **batch.extra_inputs}
