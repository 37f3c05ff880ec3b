"""Teaches both ONNX exporters to write each deployable op as one node in the domain `roihead`.

They are registered with the ops, rather than by roihead.export, so that a user's own `torch.onnx.export` call works.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from .._lazy import when_imported
from .._table import DOMAIN, Op, deployable_ops
from . import _library  # noqa: F401


def _plain_signature():  # type: ignore[no-untyped-def]
    """Stands in for a translation when onnxscript parses its source, which would warn of `*arguments`."""


def _translation(op: Op) -> Callable[..., Any]:
    """Makes the function that adds the op's node in the default exporter, which takes its types from the fake rule."""
    import onnxscript
    from onnx.defs import OpSchema

    attribute_kinds = {attribute.name: attribute.kind.replace("bool", "int") for attribute in op.attributes}
    attribute_kinds |= {"plugin_namespace": "string", "plugin_version": "string"}
    dtypes = ("float16", "bfloat16", "float", "double", "int32", "bool", "int8", "uint8")
    tensor_types = [f"tensor({dtype})" for dtype in dtypes]
    variadic = OpSchema.FormalParameterOption.Variadic
    schema = OpSchema(
        op.name,
        DOMAIN,
        op.version,
        # One variadic parameter for all inputs, since the exporter repeats those that precede one.
        inputs=[OpSchema.FormalParameter("inputs", "T", param_option=variadic, is_homogeneous=False)],
        outputs=[OpSchema.FormalParameter(port.name, "T") for port in op.outputs],
        type_constraints=[("T", tensor_types, "")],
        attributes=[
            OpSchema.Attribute(name, getattr(OpSchema.AttrType, kind.upper()), required=False)
            for name, kind in attribute_kinds.items()
        ],
    )
    add_node = onnxscript.values.Op(onnxscript.values.Opset(DOMAIN, op.version), op.name, schema)

    @functools.wraps(_plain_signature)
    def translate(*arguments: Any) -> Any:
        tensors, values = op.split(arguments)
        for index, tensor in enumerate(tensors):
            onnx_dtype = op.input(index).onnx_cast
            if onnx_dtype is not None and onnx_dtype != tensor.dtype:
                tensors[index] = onnxscript.opset18.Cast(tensor, to=onnx_dtype)
        return add_node(*tensors, **op.node_attributes(values))

    return translate


def _register_translations() -> None:
    from onnxscript.function_libs.torch_lib.registration import torch_op

    for op in deployable_ops():
        torch_op(f"{DOMAIN}::{op.name}", trace_only=True)(_translation(op))


with contextlib.suppress(ImportError):  # torch is retiring its old exporter
    from . import _old_exporter  # noqa: F401

# The default exporter looks ops up in onnxscript's registry. That takes seconds to import, so wait until it does.
when_imported("onnxscript.function_libs.torch_lib.ops", _register_translations)
