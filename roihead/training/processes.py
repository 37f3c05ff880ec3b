"""The processes of a run: one, or those that `torchrun` has started."""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import distributed
from tqdm import tqdm

from .._files import printable


class Processes:
    """This process's rank among the processes of a run, its device, and the ways to talk to the other processes."""

    def __init__(self, device: str | None) -> None:
        self.rank = int(os.environ.get("RANK", 0))
        self.world_size = int(os.environ.get("WORLD_SIZE", 1))
        self.local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # the processes on this machine
        self._owns_group = False
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if self.on_gpu and not torch.cuda.is_available():
            raise ValueError(f"the device is {device}, but torch sees no GPU")
        if self.on_gpu and self.device.index is None:
            self.device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def select_device(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a context in which this process's GPU, if any, is the current one."""
        return torch.cuda.device(self.device) if self.on_gpu else contextlib.nullcontext()

    @contextlib.contextmanager
    def process_group(self) -> Iterator[None]:
        """Selects the GPU, and joins the other processes. It ends torch's process group if this object started it."""
        with self.select_device():
            self._join()
            try:
                yield
            finally:
                if self._owns_group:
                    # The group's threads end only once no model refers to the group. They abort the process if Python
                    # exits first.
                    gc.collect()
                    distributed.destroy_process_group()
                    self._owns_group = False

    def _join(self) -> None:
        """Starts torch's process group, if there are several processes and none is running."""
        if self.world_size > 1 and not distributed.is_initialized():
            distributed.init_process_group("nccl" if self.device.type == "cuda" else "gloo")
            self._owns_group = True

    def all_gather(self, value: Any) -> list[Any]:
        """Returns every process's `value`, by rank. All processes must call it."""
        values = [value] * self.world_size
        if self.world_size > 1:
            self._join()
            distributed.all_gather_object(values, value)
        return values

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        """Returns the mean of `values` over the processes. All processes must call it."""
        total = values.detach().clone()
        if self.world_size > 1:
            distributed.all_reduce(total)
        return total / self.world_size

    def print(self, *lines: str) -> None:
        """Prints in the main process only, above any progress bar."""
        if self.is_main:
            for line in lines:
                tqdm.write(printable(line, line_break="\\n"))
            sys.stdout.flush()  # a redirected log would otherwise get its lines only at the end
