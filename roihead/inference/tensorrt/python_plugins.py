"""The TensorRT plugins in Python, for installs without TensorRT's headers.

They have the names, the fields and the formats of plugins/tensorrt/adapter.cpp, and launch the same compiled kernels
through the op table's C API. The classes are made inside functions, since their bases depend on which TensorRT it is.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._table import DOMAIN, Attribute, Kernel, Op, Tensor, deployable_ops

_TYPES = {"float32": "FLOAT", "float16": "HALF", "bfloat16": "BF16", "int32": "INT32", "bool": "BOOL", "int8": "INT8"}
_DTYPES = {name: dtype for dtype, name in _TYPES.items()}
_CHANNELS_LAST = {"float32": "HWC", "float16": "HWC8", "bfloat16": "HWC8"}
_OPERATIONS = {
    "add": "SUM",
    "multiply": "PROD",
    "divide": "FLOOR_DIV",
    "divide_up": "CEIL_DIV",
    "min": "MIN",
    "max": "MAX",
}


def register_creators(trt: Any, registry: Any) -> list[Any]:
    """The caller must keep the creators alive."""
    creators = [_creator_class(trt)(op) for op in deployable_ops()]
    for creator in creators:
        if not registry.register_creator(creator, DOMAIN):
            raise RuntimeError(f"TensorRT refused the plugin {creator.name}. Is roihead's C++ library loaded too?")
    return creators


def _dtype(trt_type: Any) -> str:
    return _DTYPES.get(trt_type.name, "other")


def _view(desc: Any, dims: Any, data: int = 0) -> Tensor:
    shape = list(dims)
    linear = desc.format.name == "LINEAR"
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if linear else (0, 2, 3, 1)):
        multiple = 8 if axis == 1 and desc.format.name == "HWC8" else 1
        strides[axis] = step
        step *= -(-max(shape[axis], 1) // multiple) * multiple
    return Tensor.of(data, _dtype(desc.type), shape, strides)


def _field(trt: Any, attribute: Attribute, values: Any) -> Any:
    """`values` is an array of the field's type. The field points into it."""
    return trt.PluginField(attribute.name, values, getattr(trt.PluginFieldType, values.dtype.name.upper()))


def _array(attribute: Attribute, values: Any) -> Any:
    return np.array(values, np.float32 if attribute.is_float else np.int64, ndmin=1)


@functools.cache
def _plugin_class(trt: Any) -> Any:
    bases = (trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime)

    class Plugin(*bases):  # type: ignore[misc]
        def __init__(self, op: Op, values: list[Any]) -> None:
            for base in bases:
                base.__init__(self)
            self.op, self.values = op, values
            self.kernel = Kernel(op, [array.tolist() for array in values], on_cuda=True)
            self.plugin_name, self.plugin_version, self.plugin_namespace = op.name, str(op.version), DOMAIN
            self.num_outputs = len(op.outputs)
            fields = [_field(trt, a, array) for a, array in zip(op.attributes, values, strict=True) if array.size]
            self.fields = trt.PluginFieldCollection(fields)

        def get_capability_interface(self, capability: Any) -> Any:
            return self

        def clone(self) -> Any:
            return Plugin(self.op, self.values)

        def attach_to_context(self, context: Any) -> Any:
            return self.clone()

        def get_fields_to_serialize(self) -> Any:
            return self.fields

        def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
            leader = self.op.features_index()
            features = "float32" if leader is None else _dtype(input_types[leader])
            return [getattr(trt.DataType, _TYPES[port.deployed_dtype(features)]) for port in self.op.outputs]

        def get_output_shapes(self, inputs: Sequence[Any], shape_inputs: Any, builder: Any) -> list[Any]:
            scalars = [array[0] if array.size else None for array in self.values]
            operations = {
                kind: functools.partial(builder.operation, getattr(trt.DimensionOperation, name))
                for kind, name in _OPERATIONS.items()
            }
            outputs = [trt.DimsExprs(len(port.shape)) for port in self.op.outputs]
            for port, output in zip(self.op.outputs, outputs, strict=True):
                for axis, dimension in enumerate(port.shape):
                    size = dimension.size(inputs, scalars, builder.constant, operations)
                    if dimension.bound:
                        size = operations["max"](size, builder.constant(1))
                    output[axis] = size
            return outputs

        def supports_format_combination(self, position: int, tensors: Sequence[Any], input_count: int) -> bool:
            desc, is_input = tensors[position].desc, position < input_count
            port = self.op.input(position) if is_input else self.op.outputs[position - input_count]
            dtype, layout, leader = _dtype(desc.type), desc.format.name, self.op.features_index()
            if leader is None or port.role != "features":
                return bool(layout == "LINEAR" and dtype == port.deployed_dtype(dtype))
            if position > leader:
                first = tensors[leader].desc
                return bool(desc.type == first.type and layout == (first.format.name if is_input else "LINEAR"))
            if self.op.quantised:
                return bool(layout == "LINEAR" and dtype == "int8")
            return dtype in _CHANNELS_LAST and (
                layout == "LINEAR" or (len(desc.dims) == 4 and layout == _CHANNELS_LAST[dtype])
            )

        def configure_plugin(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
            self.get_workspace_size(inputs, outputs)  # which checks the inputs

        def get_workspace_size(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
            return self.kernel.workspace_bytes([_view(tensor.desc, tensor.max) for tensor in inputs])

        def on_shape_change(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
            """Nothing to do: `enqueue` reads the shapes."""

        def set_tactic(self, tactic: int) -> None:
            """There is one."""

        def enqueue(
            self,
            input_descs: Sequence[Any],
            output_descs: Sequence[Any],
            inputs: Sequence[int],
            outputs: Sequence[int],
            workspace: int,
            stream: int,
        ) -> None:
            self.kernel.run(
                [_view(desc, desc.dims, data) for desc, data in zip(input_descs, inputs, strict=True)],
                [_view(desc, desc.dims, data) for desc, data in zip(output_descs, outputs, strict=True)],
                workspace,
                stream,
            )

    return Plugin


@functools.cache
def _creator_class(trt: Any) -> Any:
    class Creator(trt.IPluginCreatorV3One):  # type: ignore[misc]
        def __init__(self, op: Op) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            self.op = op
            self.name, self.plugin_version, self.plugin_namespace = op.name, str(op.version), DOMAIN
            self.field_names = trt.PluginFieldCollection([_field(trt, a, _array(a, [])) for a in op.attributes])

        def create_plugin(self, name: str, fields: Sequence[Any], phase: Any) -> Any:
            given = {field.name: field.data for field in fields if field.size > 0}
            for attribute in self.op.attributes:
                allowed = ["float32"] if attribute.is_float else ["int32", "int64"]
                if attribute.name in given and given[attribute.name].dtype.name not in allowed:
                    raise ValueError(f"the field {attribute.name} must be {' or '.join(allowed)}")
            return _plugin_class(trt)(self.op, [_array(a, a.value_in(given)) for a in self.op.attributes])

    return Creator
