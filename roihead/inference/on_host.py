"""Predictor's steps around a session that takes NumPy arrays."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..structures.arrays import Array, run_on_host, view
from .inputs import Batch
from .runners.protocol import HostRunner

_MAX_THREADS = 4  # for the resize. More would take longer to start than they save


class OnHost:
    def __init__(self, runner: HostRunner, thresholds: Mapping[str, NDArray[Any]], threads: int | None) -> None:
        self._runner, self._thresholds = runner, thresholds
        self._threads = min(threads or len(os.sched_getaffinity(0)), _MAX_THREADS)

    def borrow(self, array: Any, gpu: int, index: int) -> Array:
        raise ValueError(f"image {index} is on GPU {gpu}, but this Predictor takes images in the host's memory")

    def keep(self, frame: Array) -> Array:
        return np.array(frame)

    def run(self, batch: Batch) -> dict[str, NDArray[Any]]:
        return self._runner.run({**make_inputs(batch, self._threads), **self._thresholds})


def make_inputs(batch: Batch, threads: int = 1) -> dict[str, NDArray[Any]]:
    inputs = {name: np.empty(shape, dtype) for name, (dtype, shape) in batch.inputs().items()}
    for array in inputs.values():
        array[len(batch.frames) :] = 0
    for row, frame in enumerate(batch.frames):
        if batch.resizes:
            outputs = inputs["images"][row], inputs["image_sizes"][row], np.empty(2, np.float32)
            views = [view(array, batched=True) for array in (frame, *outputs)]
            run_on_host("resize_frames", batch.resizes[row], views[:1], views[1:], threads)
        else:
            inputs["frames"][row] = frame
    return inputs | dict(batch.given)
