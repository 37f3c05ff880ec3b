"""The TensorRT plugins in Python, for installs without TensorRT's headers.

They have the names, the fields and the formats of plugins/tensorrt/adapter.cpp, and launch the same compiled kernels
through the op table's C API. The classes are made inside functions, since their bases depend on which TensorRT it is.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._numbers import ceil_div
from ..._table import DOMAIN, Attribute, Kernel, Op, Tensor, deployable_ops

_TRT_TYPE_OF_DTYPE = {
    "float32": "FLOAT",
    "float16": "HALF",
    "bfloat16": "BF16",
    "int32": "INT32",
    "bool": "BOOL",
    "int8": "INT8",
}
_DTYPE_OF_TRT_TYPE = {trt_type: dtype for dtype, trt_type in _TRT_TYPE_OF_DTYPE.items()}
_CHANNELS_LAST_FORMATS = {"float32": "HWC", "float16": "HWC8", "bfloat16": "HWC8"}
# TensorRT's name for each operation of the op table's shape expressions.
_OPERATIONS = {
    "add": "SUM",
    "multiply": "PROD",
    "divide": "FLOOR_DIV",
    "divide_up": "CEIL_DIV",
    "min": "MIN",
    "max": "MAX",
}


def register_creators(trt: Any, registry: Any) -> list[Any]:
    """Registers a plugin creator for each deployable op. It returns them, and the caller must keep them alive."""
    creators = [make_creator(trt, op) for op in deployable_ops()]
    for creator in creators:
        if not registry.register_creator(creator, DOMAIN):
            raise RuntimeError(f"TensorRT refused the plugin {creator.name}. Is roihead's C++ library loaded too?")
    return creators


def make_creator(trt: Any, op: Op) -> Any:
    """Returns the IPluginCreatorV3One of an op."""
    return _creator_class(trt)(op)


def _dtype_name(trt_type: Any) -> str:
    return _DTYPE_OF_TRT_TYPE.get(trt_type.name, "other")


def _kernel_tensor(desc: Any, dims: Any, address: int = 0) -> Tensor:
    """Describes a tensor to a kernel, from TensorRT's PluginTensorDesc and its sizes."""
    shape = list(dims)
    stored_shape = [max(size, 1) for size in shape]
    if desc.format.name == "HWC8":
        stored_shape[1] = ceil_div(stored_shape[1], 8) * 8  # the channels are padded to a multiple of 8
    # The axes from the outermost in memory to the innermost. Every format but LINEAR stores the channels last.
    axis_order = range(len(shape)) if desc.format.name == "LINEAR" else (0, 2, 3, 1)
    strides = [0] * len(shape)
    stride = 1
    for axis in reversed(axis_order):
        strides[axis] = stride
        stride *= stored_shape[axis]
    return Tensor.of(address, _dtype_name(desc.type), shape, strides)


def _kernel_tensors(descs: Sequence[Any], addresses: Sequence[int]) -> list[Tensor]:
    return [_kernel_tensor(desc, desc.dims, address) for desc, address in zip(descs, addresses, strict=True)]


def _field_array(attribute: Attribute, value: Any) -> NDArray[Any]:
    """Returns an attribute's number or list as an array of its field's type."""
    return np.array(value, np.float32 if attribute.is_float else np.int64, ndmin=1)


def _make_field(trt: Any, attribute: Attribute, array: NDArray[Any]) -> Any:
    """Returns a PluginField that points into `array`."""
    return trt.PluginField(attribute.name, array, getattr(trt.PluginFieldType, array.dtype.name.upper()))


def _supports_format(op: Op, position: int, tensors: Sequence[Any], input_count: int) -> bool:
    """Returns whether the kernel takes the type and the format of `tensors[position]`.

    `tensors` holds the inputs and then the outputs. TensorRT has already fixed the tensors before `position`.
    """
    desc = tensors[position].desc
    dtype = _dtype_name(desc.type)
    layout: str = desc.format.name
    is_input = position < input_count
    port = op.input(position) if is_input else op.outputs[position - input_count]
    features_index = op.features_index()
    if features_index is None or port.role != "features":
        return layout == "LINEAR" and dtype == port.deployed_dtype(dtype)

    # The first feature map chooses the type of all features, and the format of those that are inputs.
    if position > features_index:
        first_map = tensors[features_index].desc
        expected_layout = first_map.format.name if is_input else "LINEAR"
        return bool(desc.type == first_map.type and layout == expected_layout)
    if op.quantised:
        return layout == "LINEAR" and dtype == "int8"
    if dtype not in _CHANNELS_LAST_FORMATS:
        return False
    return layout == "LINEAR" or (len(desc.dims) == 4 and layout == _CHANNELS_LAST_FORMATS[dtype])


@functools.cache
def _plugin_class(trt: Any) -> Any:
    bases = (trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime)

    class Plugin(*bases):  # type: ignore[misc]
        def __init__(self, op: Op, attribute_arrays: list[NDArray[Any]]) -> None:
            for base in bases:
                base.__init__(self)
            self.op = op
            self.attribute_arrays = attribute_arrays
            self.kernel = Kernel(op, [array.tolist() for array in attribute_arrays], on_cuda=True)
            self.plugin_name = op.name
            self.plugin_version = str(op.version)
            self.plugin_namespace = DOMAIN
            self.num_outputs = len(op.outputs)
            fields = []
            for attribute, array in zip(op.attributes, attribute_arrays, strict=True):
                if array.size:
                    fields.append(_make_field(trt, attribute, array))
            self.fields = trt.PluginFieldCollection(fields)

        def get_capability_interface(self, capability: Any) -> Any:
            return self

        def clone(self) -> Any:
            return Plugin(self.op, self.attribute_arrays)

        def attach_to_context(self, context: Any) -> Any:
            return self.clone()

        def get_fields_to_serialize(self) -> Any:
            return self.fields

        def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
            features_index = self.op.features_index()
            features_dtype = "float32" if features_index is None else _dtype_name(input_types[features_index])
            dtypes = [port.deployed_dtype(features_dtype) for port in self.op.outputs]
            return [getattr(trt.DataType, _TRT_TYPE_OF_DTYPE[dtype]) for dtype in dtypes]

        def get_output_shapes(self, inputs: Sequence[Any], shape_inputs: Any, builder: Any) -> list[Any]:
            scalars = [array[0] if array.size else None for array in self.attribute_arrays]
            operations = {
                name: functools.partial(builder.operation, getattr(trt.DimensionOperation, trt_name))
                for name, trt_name in _OPERATIONS.items()
            }
            shapes = []
            for port in self.op.outputs:
                shape = trt.DimsExprs(len(port.shape))
                for axis, dimension in enumerate(port.shape):
                    size = dimension.size(inputs, scalars, builder.constant, operations)
                    if dimension.bound:
                        size = operations["max"](size, builder.constant(1))
                    shape[axis] = size
                shapes.append(shape)
            return shapes

        def supports_format_combination(self, position: int, tensors: Sequence[Any], input_count: int) -> bool:
            return _supports_format(self.op, position, tensors, input_count)

        def configure_plugin(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
            self.get_workspace_size(inputs, outputs)  # this call checks the inputs, and its result is not needed

        def get_workspace_size(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
            return self.kernel.workspace_bytes([_kernel_tensor(tensor.desc, tensor.max) for tensor in inputs])

        def on_shape_change(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
            """Does nothing, since `enqueue` reads the shapes."""

        def set_tactic(self, tactic: int) -> None:
            """Does nothing, since there is only one tactic."""

        def enqueue(
            self,
            input_descs: Sequence[Any],
            output_descs: Sequence[Any],
            inputs: Sequence[int],
            outputs: Sequence[int],
            workspace: int,
            stream: int,
        ) -> None:
            input_tensors = _kernel_tensors(input_descs, inputs)
            output_tensors = _kernel_tensors(output_descs, outputs)
            self.kernel.run(input_tensors, output_tensors, workspace, stream)

    return Plugin


@functools.cache
def _creator_class(trt: Any) -> Any:
    class Creator(trt.IPluginCreatorV3One):  # type: ignore[misc]
        def __init__(self, op: Op) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            self.op = op
            self.name = op.name
            self.plugin_version = str(op.version)
            self.plugin_namespace = DOMAIN
            empty_fields = [_make_field(trt, attribute, _field_array(attribute, [])) for attribute in op.attributes]
            self.field_names = trt.PluginFieldCollection(empty_fields)

        def create_plugin(self, name: str, fields: Sequence[Any], phase: Any) -> Any:
            stored = {field.name: field.data for field in fields if field.size > 0}
            attribute_arrays = []
            for attribute in self.op.attributes:
                allowed_dtypes = ["float32"] if attribute.is_float else ["int32", "int64"]
                if attribute.name in stored and stored[attribute.name].dtype.name not in allowed_dtypes:
                    raise ValueError(f"the field {attribute.name} must be {' or '.join(allowed_dtypes)}")
                attribute_arrays.append(_field_array(attribute, attribute.value_in(stored)))
            return _plugin_class(trt)(self.op, attribute_arrays)

    return Creator
