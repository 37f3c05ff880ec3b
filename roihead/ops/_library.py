"""Loads the torch adapter, and derives each op's fake, autograd and autocast rules from its row of the op table."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._native import library_path
from .._table import DOMAIN, OPERATIONS, Dimension, Op, op_table
from ._gradients import register_gradients

torch.ops.load_library(library_path("torch"))
LIBRARY = torch.library.Library(DOMAIN, "IMPL")
_SYMBOLIC = {**OPERATIONS, "min": torch.sym_min, "max": torch.sym_max}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _fake_rule(op: Op) -> Callable[..., Any]:
    def rule(*arguments: Any) -> Any:
        tensors, attributes = op.split(arguments)
        first = tensors[0]
        features = op.features_index()
        features_dtype = "float32" if features is None else dtype_name(tensors[features].dtype)
        channels_last = op.offers_channels_last and arguments[-1]
        memory_format = torch.channels_last if channels_last else torch.contiguous_format
        true_size = functools.cache(lambda: torch.library.get_ctx().new_dynamic_size(min=1))

        def size(dimension: Dimension) -> Any:
            product = dimension.size([tensor.shape for tensor in tensors], attributes, operations=_SYMBOLIC)
            if not dimension.bound:
                return product
            return true_size() if first.device.type == "cpu" else torch.sym_max(product, 1)

        def output(index: int, shape: Any) -> Tensor:
            dtype = getattr(torch, op.outputs[index].deployed_dtype(features_dtype))
            return torch.empty(shape, dtype=dtype, device=first.device, memory_format=memory_format)

        if op.outputs[0].is_list:
            return [output(0, tensor.shape) for tensor in tensors[len(op.inputs) - 1 :]]
        outputs = tuple(output(index, [size(d) for d in port.shape]) for index, port in enumerate(op.outputs))
        return outputs if len(outputs) > 1 else outputs[0]

    return rule


def _autocast_rule(op: Op, key: str) -> Callable[..., Any]:
    """Under autocast a pyramid's levels may come in different dtypes, so they are promoted to one.

    Nothing else is cast: the kernels read half types directly, and keep coordinates and sums in fp32.
    """
    last = len(op.inputs) - 1
    overload = getattr(torch.ops.roihead, op.name).default

    def rule(*arguments: Any) -> Any:
        levels = arguments[last]
        if levels:
            dtype = functools.reduce(torch.promote_types, [level.dtype for level in levels])
            levels = [level.to(dtype) for level in levels]
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))):
            return overload(*arguments[:last], levels, *arguments[last + 1 :])

    return rule


def _register(op: Op) -> None:
    torch.library.register_fake(f"{DOMAIN}::{op.name}", _fake_rule(op), lib=LIBRARY)
    register_gradients(op, LIBRARY)
    if op.inputs[-1].is_list and op.inputs[-1].role == "features":
        for key in ("AutocastCPU", "AutocastCUDA"):
            LIBRARY.impl(op.name, _autocast_rule(op, key), key)


for _op in op_table().values():
    _register(_op)
