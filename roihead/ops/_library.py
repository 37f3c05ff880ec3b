"""Loads the torch adapter, and derives each op's fake, autograd and autocast rules from its row of the op table.

The torch adapter is the compiled library that defines `torch.ops.roihead.*`. A fake rule tells torch's compilers the
shapes and dtypes of an op's outputs, without running the op.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._native import library_path
from .._table import DOMAIN, OPERATIONS, Dimension, Op, Port, op_table
from ._gradients import register_gradients

torch.ops.load_library(library_path("torch"))
LIBRARY = torch.library.Library(DOMAIN, "IMPL")
_SYMBOLIC_OPERATIONS = {**OPERATIONS, "min": torch.sym_min, "max": torch.sym_max}


def dtype_name(dtype: torch.dtype) -> str:
    """Returns the op table's name for a dtype, such as "float32"."""
    return str(dtype).removeprefix("torch.")


def _fake_rule(op: Op) -> Callable[..., Any]:
    """Makes the function that gives empty outputs of the right shapes and dtypes, for torch's compilers."""
    features_index = op.features_index()

    def rule(*arguments: Any) -> Any:
        tensors, attributes = op.split(arguments)
        device = tensors[0].device
        input_shapes = [tensor.shape for tensor in tensors]
        features_dtype = "float32" if features_index is None else dtype_name(tensors[features_index].dtype)
        channels_last = op.offers_channels_last and arguments[-1]
        memory_format = torch.channels_last if channels_last else torch.contiguous_format

        # A bounded dimension is one whose size depends on the data, so that the table gives only an upper bound. All
        # bounded dimensions of one call have the same size, so the cache makes them share one symbol.
        @functools.cache
        def data_dependent_size() -> Any:
            return torch.library.get_ctx().new_dynamic_size(min=1)

        def size_of(dimension: Dimension) -> Any:
            size = dimension.size(input_shapes, attributes, operations=_SYMBOLIC_OPERATIONS)
            if not dimension.bound:
                return size
            if device.type == "cpu":
                return data_dependent_size()
            return torch.sym_max(size, 1)  # a GPU uses the bound, to avoid a sync

        def empty_output(port: Port, shape: Any) -> Tensor:
            dtype = getattr(torch, port.deployed_dtype(features_dtype))
            return torch.empty(shape, dtype=dtype, device=device, memory_format=memory_format)

        if op.outputs[0].is_list:  # an output list has the shapes of the last input, which is also a list
            return [empty_output(op.outputs[0], shape) for shape in input_shapes[len(op.inputs) - 1 :]]
        outputs = tuple(empty_output(port, [size_of(dimension) for dimension in port.shape]) for port in op.outputs)
        return outputs if len(outputs) > 1 else outputs[0]

    return rule


def _autocast_rule(op: Op, dispatch_key: str) -> Callable[..., Any]:
    """Makes the function that promotes a pyramid's levels to one dtype, since under autocast they may differ.

    Nothing else is cast: the kernels read half types directly, and keep coordinates and sums in fp32.
    """
    levels_position = len(op.inputs) - 1
    overload = getattr(torch.ops.roihead, op.name).default

    def rule(*arguments: Any) -> Any:
        levels = arguments[levels_position]
        if levels:
            dtype = functools.reduce(torch.promote_types, [level.dtype for level in levels])
            levels = [level.to(dtype) for level in levels]
        # Autocast is switched off for the inner call, which would otherwise arrive at this rule again.
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, dispatch_key))):
            return overload(*arguments[:levels_position], levels, *arguments[levels_position + 1 :])

    return rule


def _register(op: Op) -> None:
    torch.library.register_fake(f"{DOMAIN}::{op.name}", _fake_rule(op), lib=LIBRARY)
    register_gradients(op, LIBRARY)
    if op.inputs[-1].is_list and op.inputs[-1].role == "features":
        for dispatch_key in ("AutocastCPU", "AutocastCUDA"):
            LIBRARY.impl(op.name, _autocast_rule(op, dispatch_key), dispatch_key)


for _op in op_table().values():
    _register(_op)
