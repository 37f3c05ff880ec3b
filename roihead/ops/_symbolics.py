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
    """What onnxscript sees of a translation. It parses the source, and warns of `*arguments` at every export."""


def _translation(op: Op) -> Callable[..., Any]:
    """For the default exporter, which takes the outputs' types and shapes from the fake rule."""
    import onnxscript
    from onnx.defs import OpSchema

    kinds = {attribute.name: attribute.kind.replace("bool", "int") for attribute in op.attributes}
    kinds |= {"plugin_namespace": "string", "plugin_version": "string"}
    any_type = [
        f"tensor({name})" for name in ("float16", "bfloat16", "float", "double", "int32", "bool", "int8", "uint8")
    ]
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
            if (to := op.input(index).onnx_cast or tensor.dtype) != tensor.dtype:
                tensors[index] = onnxscript.opset18.Cast(tensor, to=to)
        return add_node(*tensors, **op.node_attributes(values))

    return translate


def _register_translations() -> None:
    from onnxscript.function_libs.torch_lib.registration import torch_op

    for op in deployable_ops():
        torch_op(f"{DOMAIN}::{op.name}", trace_only=True)(_translation(op))


with contextlib.suppress(ImportError):  # torch is retiring its old exporter
    from . import _old_exporter  # noqa: F401

# The default exporter looks ops up in onnxscript's registry. That takes seconds to import, so it is left to do so.
when_imported("onnxscript.function_libs.torch_lib.ops", _register_translations)
