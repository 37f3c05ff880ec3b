"""Teaches torch's TorchScript-based ONNX exporter (`dynamo=False`) to write each deployable op as one node.

Importing this module raises ImportError in a torch that no longer has that exporter.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.onnx import register_custom_op_symbolic, symbolic_helper

from .._table import DOMAIN, MAX_RANK, Op, Port, deployable_ops
from . import _library

_MIN_OPSET = 1  # a symbolic function serves every opset from this one on


def _constant(op: Op, name: str, value: Any) -> Any:
    """Returns the Python number or list that the graph holds for the attribute `name`."""
    if symbolic_helper._is_packed_list(value):
        return [_constant(op, name, item) for item in symbolic_helper._unpack_list(value)]
    if value.node().kind() != "onnx::Constant":
        raise ValueError(f"roihead::{op.name} can only be exported when {name} is a constant, but it is computed")
    return symbolic_helper._node_get(value.node(), "value").tolist()


def _symbolic(op: Op) -> Callable[..., Any]:
    """Makes the function that adds the op's node to a graph."""

    def symbolic(graph: Any, *graph_values: Any) -> Any:
        arguments = list(graph_values)
        if op.inputs[-1].is_list:
            list_position = len(op.inputs) - 1
            arguments[list_position] = symbolic_helper._unpack_list(arguments[list_position])
        tensors, attribute_nodes = op.split(arguments)
        attribute_values = [
            _constant(op, attribute.name, node) for attribute, node in zip(op.attributes, attribute_nodes, strict=True)
        ]

        inputs = []
        for index, tensor in enumerate(tensors):
            onnx_dtype = op.input(index).onnx_cast
            inputs.append(tensor if onnx_dtype is None else graph.op("Cast", tensor, to_i=onnx_dtype))
        attributes = _attributes_with_type_suffixes(op, attribute_values)
        result = graph.op(f"{DOMAIN}::{op.name}", *inputs, outputs=len(op.outputs), **attributes)

        # A scripted graph is untyped, and fails at the next node unless the outputs get types.
        outputs = result if len(op.outputs) > 1 else [result]
        for port, output in zip(op.outputs, outputs, strict=True):
            output.setType(_output_type(op, port, tensors, attribute_values))
        return result

    return symbolic


def _attributes_with_type_suffixes(op: Op, values: Sequence[Any]) -> dict[str, Any]:
    """Returns the node's attributes as `graph.op` takes them: each name ends in _f, _i or, for a string, _s."""
    suffixes = {attribute.name: "f" if attribute.is_float else "i" for attribute in op.attributes}
    return {f"{name}_{suffixes.get(name, 's')}": value for name, value in op.node_attributes(values).items()}


def _output_type(op: Op, port: Port, tensors: Sequence[Any], attribute_values: Sequence[Any]) -> Any:
    """Returns an output's dtype and shape, with None for each size that is not simply an input's or a constant."""
    features_index = op.features_index()
    features_dtype = torch.float32
    if features_index is not None:
        features_dtype = tensors[features_index].type().dtype() or torch.float32
    dtype = getattr(torch, port.deployed_dtype(_library.dtype_name(features_dtype)))

    input_shapes = [tensor.type().varyingSizes() or [None] * MAX_RANK for tensor in tensors]
    sizes = []
    for dimension in port.shape:
        is_simple = not dimension.bound and len(dimension.steps) == 1
        sizes.append(dimension.size(input_shapes, attribute_values) if is_simple else None)
    return torch._C.TensorType.get().with_dtype(dtype).with_sizes(sizes)


def _is_tensor(graph: Any, value: Any, types: Sequence[Any]) -> Any:
    """Exports a scripted `isinstance(boxes, Tensor)` as a constant.

    The exporter knows the type of `boxes`, but has no rule of its own for `isinstance`.
    """
    kind = value.type().kind()
    if [str(tested_type) for tested_type in types] != ["Tensor"] or kind not in ("TensorType", "ListType"):
        raise NotImplementedError(f"ONNX has no counterpart of {graph.original_node}")
    return graph.op("Constant", value_t=torch.tensor(kind == "TensorType"))


register_custom_op_symbolic("prim::isinstance", _is_tensor, _MIN_OPSET)
for _op in deployable_ops():
    register_custom_op_symbolic(f"{DOMAIN}::{_op.name}", _symbolic(_op), _MIN_OPSET)
