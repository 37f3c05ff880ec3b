"""Fits a run to the machine: the batch to a GPU's memory, the loader's workers to the cores, and oneDNN's cache."""

import dataclasses
import math
import os
import shutil
from pathlib import Path

import torch

from ..detector import Detector
from ..head.copying import copy_module
from .batches import Batches
from .input_buffers import InputBuffers
from .padded_batches import PaddedBatches
from .planning import DEFAULT_BATCH
from .processes import Processes
from .trainer import compute_losses

# The graphs keep a step's memory, and an eager step of a new shape needs as much again.
_STEP_MEMORY_SHARE = 0.4
_EAGER_MEMORY_SHARE = 0.8
_WEIGHT_COPIES = 3  # the moving average, and AdamW's two moments

_CORES_PER_CPU_WORKER = 4  # on a CPU, the model needs most of the cores
_MAX_WORKERS = 8  # each gradually makes its own copy of the labels
_BATCHES_PER_WORKER = 3  # in shared memory: the two that the DataLoader asks for ahead, and one that is being read
_CGROUP = Path("/sys/fs/cgroup")
_SHARED_MEMORY = Path("/dev/shm")
_ONEDNN_KERNELS = 8192


def enlarge_kernel_cache() -> None:
    """Lets oneDNN keep its CPU kernels for every shape of batch. It reads this at the process's first convolution.

    A step needs about 200 kernels for each shape, so with the usual 1,024 it would compile many again in every step.
    """
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", str(_ONEDNN_KERNELS))


def fit_batch(model: Detector, batches: Batches, amp: str, processes: Processes, max_batch: int) -> int:
    """Returns the largest power of two up to `max_batch` that fits every process's GPU. All processes must call it.

    The batch is 1 only if a step of `DEFAULT_BATCH` images would not fit even without graphs.
    """
    with processes.select_device():
        image_bytes = _measure_step(model, batches, amp, processes.device)
        torch.cuda.empty_cache()
        free_bytes, _ = torch.cuda.mem_get_info(processes.device)
        weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
        images = (free_bytes - _WEIGHT_COPIES * weight_bytes) / image_bytes
        batch = DEFAULT_BATCH if _EAGER_MEMORY_SHARE * images >= DEFAULT_BATCH else 1
        while 2 * batch <= min(_STEP_MEMORY_SHARE * images, max_batch):
            batch *= 2
        return int(min(processes.all_gather(batch)))


def _measure_step(model: Detector, batches: Batches, amp: str, device: torch.device) -> float:
    """Returns the GPU memory in bytes that a step takes on one image of the largest size. The model does not change."""
    batches = dataclasses.replace(batches)  # a copy, so that no open file reaches the workers
    batch = PaddedBatches(batches, model).pad(batches.examples(0)[:1], batches.max_size())
    try:
        model = copy_module(model)
        torch.cuda.reset_peak_memory_stats(device)
        bytes_before = torch.cuda.memory_allocated(device)
        images, targets = InputBuffers(device).load(batch)
        losses = compute_losses(model, [images], [targets], amp)
        torch.stack(list(losses.values())).sum().backward()
    except torch.OutOfMemoryError:
        return math.inf
    return float(torch.cuda.max_memory_allocated(device) - bytes_before)


def default_workers(processes: Processes, batches: Batches) -> int:
    """Returns how many processes should load images for this one."""
    cores = _usable_cores() // processes.local_world_size
    if processes.on_gpu:
        workers = min(max(cores - 1, 0), _MAX_WORKERS)  # one core is left to this process
    else:
        workers = min(cores // _CORES_PER_CPU_WORKER, _MAX_WORKERS)
    if not _SHARED_MEMORY.is_dir():
        return workers
    height, width = batches.max_size()
    batch_bytes = batches.batch_size * len(batches.transform.image_mean) * height * width * torch.float32.itemsize
    # Half of the room is left for the padding and the masks.
    room = shutil.disk_usage(_SHARED_MEMORY).free // (2 * processes.local_world_size)
    max_workers = room // (_BATCHES_PER_WORKER * batch_bytes)
    if max_workers < workers:
        processes.print(
            f"{_SHARED_MEMORY} has room for the batches of only {max_workers} of {workers} workers, so loading may be "
            "slow. In Docker, raise --shm-size"
        )
    return min(workers, max_workers)


def _usable_cores() -> int:
    """Returns how many cores this process may run on, within any quota of its container."""
    cores = len(os.sched_getaffinity(0))
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # in cgroup v2, and in v1
        try:
            quota, period = map(int, " ".join((_CGROUP / name).read_text() for name in names).split())
        except (OSError, ValueError):  # no such file, or a quota of "max"
            continue
        if quota > 0:
            return min(cores, math.ceil(quota / period))
    return cores
