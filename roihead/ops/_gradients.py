"""The autograd rule of each op, from what its row of the op table says of its backward."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._table import DOMAIN, Op, op_table


def register_gradients(op: Op, library: torch.library.Library) -> None:
    register = functools.partial(torch.library.register_autograd, f"{DOMAIN}::{op.name}", lib=library)
    served = [(other, backward) for other in op_table().values() for backward in other.backward]
    forward, backward = next(((other, own) for other, own in served if own.op == op.name), (None, None))
    if op.constant_outputs:
        library.impl(op.name, torch.library.fallthrough_kernel, "Autograd")
    elif op.backward:
        register(functools.partial(_first_order, op), setup_context=_saver(op))
    elif forward is None or backward is None:
        register(_refusal(f"roihead's {op.name} has no gradient. To use its result as a constant, detach its inputs"))
    elif len(forward.backward) == 1 and backward.linear:
        register(functools.partial(_second_order, forward), setup_context=_saver(forward, 1))
    else:
        register(_refusal(f"{forward.name} has no second derivative"))


def _refusal(message: str) -> Callable[..., None]:
    def refuse(*_: Any) -> None:
        raise NotImplementedError(message)

    return refuse


def _saver(op: Op, further_inputs: int = 0) -> Callable[..., None]:
    """Keeps the op's inputs, of which the last are the maps. Where their shapes will do, they need not stay alive."""
    last = len(op.inputs) - 1

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        maps, *ctx.attributes, _ = inputs[last + further_inputs :]
        maps = maps if op.inputs[last].is_list else [maps]
        ctx.shapes = [level.shape for level in maps]
        ctx.channels_last = maps[0].stride(1) == 1 and not maps[0].is_contiguous()
        moving = {port.name for port, tensor in zip(op.inputs[:last], inputs, strict=False) if tensor.requires_grad}
        are_read = any(not own.linear and own.input in (*moving, op.inputs[last].name) for own in op.backward)
        ctx.save_for_backward(*inputs[:last], *(maps if are_read else ()))

    return save


def _first_order(op: Op, ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    last, saved = len(op.inputs) - 1, ctx.saved_tensors
    maps = list(saved[last:]) or [grad.new_empty(()).expand(shape) for shape in ctx.shapes]
    arguments = *saved[:last], grad, maps if op.inputs[last].is_list else maps[0], *ctx.attributes
    grads: list[Any] = [None] * len(op.inputs)
    for backward in op.backward:
        index = [port.name for port in op.inputs].index(backward.input)
        if ctx.needs_input_grad[index]:
            layout = [ctx.channels_last] * op_table()[backward.op].offers_channels_last
            grads[index] = getattr(torch.ops.roihead, backward.op)(*arguments, *layout)
    return *grads, *_no_gradients(ctx.attributes)


def _second_order(op: Op, ctx: Any, grads: Any) -> tuple[Any, ...]:
    """The backward of a linear op's backward is that op."""
    pooled = getattr(torch.ops.roihead, op.name)(*ctx.saved_tensors, grads, *ctx.attributes, False)
    maps = [None] * len(grads) if op.inputs[-1].is_list else None
    return *[None] * len(ctx.saved_tensors), pooled, maps, *_no_gradients(ctx.attributes)


def _no_gradients(attributes: Sequence[Any]) -> list[Any]:
    """For the attributes and `channels_last`. torch takes an empty list for one of tensors."""
    return [*([] if value == [] else None for value in attributes), None]
