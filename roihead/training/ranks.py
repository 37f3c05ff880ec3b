"""The processes of a run: one, or those that `torchrun` has started."""

import contextlib
import gc
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import distributed
from tqdm import tqdm

from .._files import printable


class Ranks:
    def __init__(self, device: str | None) -> None:
        self.own, self.count = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if self.device.type == "cuda" and not torch.cuda.is_available():
            raise ValueError(f"the device is {device}, but torch sees no GPU")
        if self.device.type == "cuda" and self.device.index is None:
            self.device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))

    @contextlib.contextmanager
    def joined(self) -> Iterator[None]:
        is_gpu, starts = self.device.type == "cuda", self.count > 1 and not distributed.is_initialized()
        with torch.cuda.device(self.device if is_gpu else -1):
            if starts:
                distributed.init_process_group("nccl" if is_gpu else "gloo")
            try:
                yield
            finally:
                if starts:
                    gc.collect()  # the group's threads end only once no model holds it, and abort if Python ends first
                    distributed.destroy_process_group()

    def gather(self, own: Any) -> list[Any]:
        every = [own] * self.count
        if self.count > 1:
            distributed.all_gather_object(every, own)
        return every

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        if self.count > 1:
            distributed.all_reduce(values)
        return values / self.count

    def say(self, *lines: str) -> None:
        for line in lines if self.own == 0 else ():
            tqdm.write(printable(line, line_break="\\n"))
