"""Small tensor helpers, written so that they script, export, and never copy from the host."""

import torch
from torch import Tensor


def at_least_fp32(values: Tensor) -> Tensor:
    """Converts to float32, but leaves float64 as it is."""
    return values if values.dtype == torch.float64 else values.float()


def clamp_index(index: Tensor, size: int) -> Tensor:
    """Returns `index.clamp(max=size - 1)`, with the limit made on the device of `index`.

    In an ONNX file made from a script, a plain `clamp` would copy the limit to the GPU at every run.
    """
    last_index = torch.arange(size, device=index.device)[-1:]
    return torch.minimum(index, last_index)


def constant_vector(values: list[float], like: Tensor) -> Tensor:
    """Fills a vector on the device of `like`. A copy from the host would sync, and break a CUDA graph."""
    return torch.cat([like.new_full([1], value) for value in values])
