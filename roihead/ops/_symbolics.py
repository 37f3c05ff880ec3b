"""Teaches both of torch's ONNX exporters to write each deployable op as one node in the domain `roihead`.

A deployable op is an op that also exists in ONNX Runtime and TensorRT. The translations are registered when the ops are
imported, rather than by roihead.export, so that a user's own `torch.onnx.export` call works.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from .._lazy import when_imported
from .._table import DOMAIN, Op, deployable_ops
from . import _library  # noqa: F401


def _plain_signature():  # type: ignore[no-untyped-def]
    """Gives onnxscript harmless source code to parse.

    onnxscript parses the source of each translation, and warns if the function takes `*arguments`. With
    `functools.wraps`, onnxscript finds the source of this empty function instead.
    """


def _translation(op: Op) -> Callable[..., Any]:
    """Makes the function that adds the op's node in the default (`dynamo=True`) exporter.

    The exporter takes the types of the node's outputs from the op's fake rule in _library.py.
    """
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
        # All inputs share one variadic parameter. If ordinary parameters came before a variadic parameter, the exporter
        # would pass their inputs twice.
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

# The default exporter looks ops up in onnxscript's registry. The registry takes seconds to import, so the translations
# are registered only after the exporter has imported it.
when_imported("onnxscript.function_libs.torch_lib.ops", _register_translations)
