"""The clock."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .workloads import Workload

_PAUSE_SECONDS = 0.05
_MAX_PAUSES = 40
_MAX_IDLE_LOAD = 0.1  # in cores
_WARM_UP_SECONDS = 0.15


def _milliseconds(call: Callable[[], Any], on_gpu: bool) -> float:
    """Times one call, with allocating and freeing its result, and with the time that the host takes to launch."""
    if not on_gpu:
        start = time.perf_counter()
        call()
        return (time.perf_counter() - start) * 1000
    before = torch.cuda.Event(enable_timing=True)
    after = torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    before.record()
    call()
    after.record()
    after.synchronize()
    return float(before.elapsed_time(after))


def medians(calls: Sequence[Callable[[], Any]], on_gpu: bool, repeats: int) -> list[float]:
    """Returns each call's median time. They take turns, so that a slow spell of the machine falls on all alike."""
    rounds = [[_milliseconds(call, on_gpu) for call in calls] for _ in range(repeats)]
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def medians_in_bursts(sides: Sequence[Sequence[Callable[[], Any]]], repeats: int) -> list[float]:
    """Times sides that each have a call for every image. Returns for each the median of its images' median times.

    This is for short calls on a CPU, in runtimes whose threads spin between calls. A side runs all its images at once,
    as it would in use, and the sides take turns.
    """
    rounds = [[_time_burst(calls) for calls in sides] for _ in range(repeats)]
    by_image = [zip(*bursts, strict=True) for bursts in zip(*rounds, strict=True)]
    return [statistics.median(map(statistics.median, images)) for images in by_image]


def _time_burst(calls: Sequence[Callable[[], Any]]) -> list[float]:
    _wait_for_idle_threads()
    warm_at = time.perf_counter() + _WARM_UP_SECONDS
    while time.perf_counter() < warm_at:
        calls[-1]()
    return [_milliseconds(call, on_gpu=False) for call in calls]


def _wait_for_idle_threads() -> None:
    """Sleeps until the last runtime's threads have stopped spinning, since they would take cores from the next."""
    for _ in range(_MAX_PAUSES):
        start = time.process_time()
        time.sleep(_PAUSE_SECONDS)
        if time.process_time() - start < _MAX_IDLE_LOAD * _PAUSE_SECONDS:
            return
    raise RuntimeError("this process has threads that stay busy, so its timings would be wrong")


def compare(workload: Workload, on_gpu: bool, repeats: int) -> tuple[float, float]:
    """Checks that the two sides agree, and returns the milliseconds of a call of ours and of the peer's."""
    for _ in range(2):  # TorchScript specialises a graph on its first calls
        workload.ours()
    if workload.tolerance < math.inf:
        torch.testing.assert_close(workload.ours(), workload.peer(), rtol=0, atol=workload.tolerance)
    ours, peer = medians([workload.ours, workload.peer], on_gpu, repeats)
    return ours / workload.calls, peer / workload.calls
