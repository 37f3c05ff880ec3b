"""Finds the shapes that a user's modules give, by a dry run that leaves them as they were."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

_MAX_MAPS = 16


def dry_run(module: nn.Module, *inputs: Any) -> Any:
    """Runs a copy of `module` on the CPU in fp32, in eval mode."""
    with torch.no_grad():
        return copy.deepcopy(module).to("cpu", torch.float32).eval()(*inputs)


def probe(pool: nn.Module, layers: Sequence[nn.Module], channels: int, box_width: int = 4) -> Any:
    """What `layers` make of one pooled box."""
    maps = [torch.zeros(1, channels, 1, 1, dtype=torch.float32, device="cpu")] * _MAX_MAPS
    x = dry_run(pool, maps, maps[0].new_zeros(1, box_width), maps[0].new_zeros(1, dtype=torch.int32))
    for layer in layers:
        x = dry_run(layer, x)
    return x
