"""Writes each deployable op as one node under `dynamo=False`. Importing this fails where torch has no such exporter."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.onnx import register_custom_op_symbolic, symbolic_helper

from .._table import DOMAIN, Op, deployable_ops
from . import _library


def _constant(op: Op, name: str, value: Any) -> Any:
    if symbolic_helper._is_packed_list(value):
        return [_constant(op, name, item) for item in symbolic_helper._unpack_list(value)]
    if value.node().kind() != "onnx::Constant":
        raise ValueError(f"roihead::{op.name} can only be exported when {name} is a constant, but it is computed")
    return symbolic_helper._node_get(value.node(), "value").tolist()


def _symbolic(op: Op) -> Callable[..., Any]:
    """For `dynamo=False`. A scripted graph is untyped, and fails at the next node unless the outputs get types."""

    def symbolic(graph: Any, *given: Any) -> Any:
        arguments = list(given)
        if op.inputs[-1].is_list:
            arguments[len(op.inputs) - 1] = symbolic_helper._unpack_list(arguments[len(op.inputs) - 1])
        tensors, constants = op.split(arguments)
        values = [_constant(op, a.name, value) for a, value in zip(op.attributes, constants, strict=True)]
        shapes = [tensor.type().varyingSizes() or [None] * 4 for tensor in tensors]
        features = op.features_index()
        features_dtype = (features is not None and tensors[features].type().dtype()) or torch.float32

        inputs = [
            graph.op("Cast", tensor, to_i=to) if (to := op.input(index).onnx_cast) else tensor
            for index, tensor in enumerate(tensors)
        ]
        suffixes = {attribute.name: "f" if attribute.is_float else "i" for attribute in op.attributes}
        attributes = {f"{name}_{suffixes.get(name, 's')}": value for name, value in op.node_attributes(values).items()}
        result = graph.op(f"{DOMAIN}::{op.name}", *inputs, outputs=len(op.outputs), **attributes)
        for port, output in zip(op.outputs, result if len(op.outputs) > 1 else [result], strict=True):
            dtype = getattr(torch, port.deployed_dtype(_library.dtype_name(features_dtype)))
            sizes = [None if d.bound or len(d.steps) > 1 else d.size(shapes, values) for d in port.shape]
            output.setType(torch._C.TensorType.get().with_dtype(dtype).with_sizes(sizes))
        return result

    return symbolic


def _is_tensor(graph: Any, value: Any, types: Sequence[Any]) -> Any:
    """Settles a scripted `isinstance(boxes, Tensor)`, which `dynamo=False` leaves open though it knows the type."""
    kind = value.type().kind()
    if list(map(str, types)) != ["Tensor"] or kind not in ("TensorType", "ListType"):
        raise NotImplementedError(f"ONNX has no counterpart of {graph.original_node}")
    return graph.op("Constant", value_t=torch.tensor(kind == "TensorType"))


register_custom_op_symbolic("prim::isinstance", _is_tensor, 1)
for _op in deployable_ops():
    register_custom_op_symbolic(f"{DOMAIN}::{_op.name}", _symbolic(_op), 1)
