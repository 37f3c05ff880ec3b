"""Teaches both ONNX exporters to write each deployable op as one node in the domain `roihead`.

They are registered with the ops, rather than by roihead.export, so that a user's own `torch.onnx.export` call works.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.onnx
from torch.onnx import symbolic_helper

from .._lazy import when_imported
from .._table import DOMAIN, Op, deployable_ops
from . import _library

# TensorProto's codes for the dtypes that inputs of these roles are cast to. TensorRT gives a plugin no integer pixels.
_CASTS = {"real": 1, "pixels": 1, "index": 6}


def _plain_signature():  # type: ignore[no-untyped-def]
    """What onnxscript sees of a translation. It parses the source, and warns of `*arguments` at every export."""


def _translation(op: Op) -> Callable[..., Any]:
    """For the default exporter, which takes the outputs' types and shapes from the fake rule."""
    import onnxscript
    from onnx.defs import OpSchema

    kinds = {attribute.name: attribute.kind.replace("bool", "int") for attribute in op.attributes}
    kinds |= {"plugin_namespace": "string", "plugin_version": "string"}
    any_type = [f"tensor({name})" for name in ("float16", "bfloat16", "float", "double", "int32", "bool")]
    variadic = OpSchema.FormalParameterOption.Variadic
    schema = OpSchema(
        op.name,
        DOMAIN,
        op.version,
        # One variadic parameter for all inputs, since the exporter repeats those that precede one.
        inputs=[OpSchema.FormalParameter("inputs", "T", param_option=variadic, is_homogeneous=False)],
        outputs=[OpSchema.FormalParameter(port.name, "T") for port in op.outputs],
        type_constraints=[("T", any_type, "")],
        attributes=[
            OpSchema.Attribute(name, getattr(OpSchema.AttrType, kind.upper()), required=False)
            for name, kind in kinds.items()
        ],
    )
    add_node = onnxscript.values.Op(onnxscript.values.Opset(DOMAIN, op.version), op.name, schema)

    @functools.wraps(_plain_signature)
    def translate(*arguments: Any) -> Any:
        tensors, values = op.split(arguments)
        for index, tensor in enumerate(tensors):
            if (to := _CASTS.get(op.input(index).role, tensor.dtype)) != tensor.dtype:
                tensors[index] = onnxscript.opset18.Cast(tensor, to=to)
        return add_node(*tensors, **op.node_attributes(values))

    return translate


def _register_translations() -> None:
    from onnxscript.function_libs.torch_lib.registration import torch_op

    for op in deployable_ops():
        torch_op(f"{DOMAIN}::{op.name}", trace_only=True)(_translation(op))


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
            graph.op("Cast", tensor, to_i=_CASTS[role]) if (role := op.input(index).role) in _CASTS else tensor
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


torch.onnx.register_custom_op_symbolic("prim::isinstance", _is_tensor, 1)
for _op in deployable_ops():
    torch.onnx.register_custom_op_symbolic(f"{DOMAIN}::{_op.name}", _symbolic(_op), 1)

# The default exporter looks ops up in onnxscript's registry. That takes seconds to import, so it is left to do so.
when_imported("onnxscript.function_libs.torch_lib.ops", _register_translations)
