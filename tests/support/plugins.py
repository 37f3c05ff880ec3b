"""TensorRT's side of a plugin, with one interface for the C++ and the Python ones.

A tensor's description is a `Desc`. Fields are a dict of NumPy arrays. A refusal raises ValueError.
"""

import ctypes
import operator
from ctypes import POINTER, c_char_p, c_float, c_int32, c_int64, c_size_t, c_void_p
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch

from roihead._native import find_library
from roihead._table import op_table

from .cases import split

# The values of TensorRT's enums.
TYPES = {"FLOAT": 0, "HALF": 1, "INT8": 2, "INT32": 3, "BOOL": 4, "UINT8": 5, "BF16": 7, "INT64": 8}
FORMATS = {"LINEAR": 0, "CHW2": 1, "HWC8": 2, "CHW4": 3, "CHW32": 5, "HWC": 8, "HWC16": 11}
FIELD_TYPES = {"float32": 1, "float64": 2, "int32": 5, "int64": 10}
DTYPES = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "BF16": torch.bfloat16,
    "INT32": torch.int32,
    "BOOL": torch.bool,
    "UINT8": torch.uint8,
    "INT8": torch.int8,
}
STREAM = 0x5712EA  # emulator::kStream


class Desc(NamedTuple):
    shape: tuple
    type: str
    format: str = "LINEAR"


def fields_of(op, op_arguments):
    """Returns the op's attributes as the ONNX parser passes them, which is without the empty lists."""
    _, values = split(op, op_arguments)
    fields = {}
    for attribute, value in zip(op_table()[op].attributes, values, strict=True):
        if value != []:
            fields[attribute.name] = np.array(value, np.float32 if attribute.is_float else np.int64).ravel()
    return fields


def describe(tensors):
    names = {dtype: name for name, dtype in DTYPES.items()}
    return [Desc(tuple(tensor.shape), names[tensor.dtype]) for tensor in tensors]


class Dims(ctypes.Structure):
    _fields_ = (("rank", c_int32), ("sizes", c_int64 * 8))


class TensorDesc(ctypes.Structure):
    _fields_ = (("dims", Dims), ("type", c_int32), ("format", c_int32), ("scale", c_float))


class DynamicDesc(ctypes.Structure):
    _fields_ = (("desc", TensorDesc), ("min", Dims), ("max", Dims), ("opt", Dims))


class Field(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("data", c_void_p), ("type", c_int32), ("length", c_int32))


class Fields(ctypes.Structure):
    _fields_ = (("count", c_int32), ("fields", POINTER(Field)))


def array_of(item_type, items):
    items = list(items)
    return (item_type * len(items))(*items)


def dims(shape):
    return Dims(len(shape), tuple(shape))


def tensor_desc(desc, shape):
    return TensorDesc(dims(shape), TYPES[desc.type], FORMATS[desc.format], -1)


def dynamic_descs(descs):
    """Describes tensors as at build time: the sizes are unknown, and `desc.shape` is their upper bound."""
    items = []
    for desc in descs:
        rank = len(desc.shape)
        unknown = tensor_desc(desc, [-1] * rank)
        items.append(DynamicDesc(unknown, min=dims([1] * rank), max=dims(desc.shape), opt=dims(desc.shape)))
    return array_of(DynamicDesc, items)


def read_fields(address):
    collection = Fields.from_address(address)
    dtypes = {code: np.dtype(name) for name, code in FIELD_TYPES.items()}
    fields = {}
    for field in collection.fields[: collection.count]:
        dtype = dtypes[field.type]
        fields[field.name.decode()] = np.frombuffer(ctypes.string_at(field.data, field.length * dtype.itemsize), dtype)
    return fields


class CppPlugin:
    @staticmethod
    def host():
        if not find_library("tensorrt_host"):
            pytest.skip("the C++ plugins were built without TensorRT's headers: set TENSORRT_ROOT")
        host = ctypes.CDLL(str(find_library("tensorrt_host")))
        for name in ("creator", "field_names", "create", "clone", "attach", "fields"):
            getattr(host, f"host_{name}").restype = c_void_p
        return host

    @classmethod
    def creator(cls, op):
        return c_void_p(cls.host().host_creator(b"roihead", op.encode(), b"1"))

    @classmethod
    def field_types(cls, op):
        fields = read_fields(cls.host().host_field_names(cls.creator(op)))
        return {name: array.dtype.name for name, array in fields.items()}

    @classmethod
    def create(cls, op, fields, at_runtime=False):
        items = (Field * len(fields))()
        for index, (name, array) in enumerate(fields.items()):
            items[index] = Field(name.encode(), array.ctypes.data, FIELD_TYPES[array.dtype.name], array.size)
        return cls(cls.host().host_create(cls.creator(op), ctypes.byref(Fields(len(items), items)), at_runtime))

    def __init__(self, address):
        self.library = self.host()
        self.address = c_void_p(address)
        if not address:
            raise ValueError("the plugin was not created")
        self.outputs = self.call("output_count")

    def __del__(self):
        self.call("destroy")

    def call(self, name, *arguments):
        result = getattr(self.library, f"host_{name}")(self.address, *arguments)
        if name != "destroy" and result == -1:
            raise ValueError(f"{name} failed")
        return result

    def clone(self):
        return CppPlugin(self.call("clone"))

    def attach(self):
        return CppPlugin(self.call("attach"))

    def fields(self):
        return read_fields(self.call("fields"))

    def describe_outputs(self, inputs):
        types = (c_int32 * self.outputs)()
        shapes = (Dims * self.outputs)()
        self.call("output_types", array_of(c_int32, (TYPES[desc.type] for desc in inputs)), len(inputs), types)
        self.call("output_shapes", array_of(Dims, (dims(desc.shape) for desc in inputs)), len(inputs), shapes)
        names = {code: name for name, code in TYPES.items()}
        return [Desc(tuple(shape.sizes[: shape.rank]), names[code]) for shape, code in zip(shapes, types, strict=True)]

    def supports(self, descs, input_count):
        """Returns whether the plugin takes the last of `descs`, given the others."""
        return bool(self.call("supports", len(descs) - 1, dynamic_descs(descs), input_count))

    def configure(self, inputs, outputs):
        size = c_size_t()
        self.call("configure", dynamic_descs(inputs + outputs), len(inputs), ctypes.byref(size))
        return size.value

    def enqueue(self, inputs, outputs, addresses, workspace):
        descs = array_of(TensorDesc, (tensor_desc(desc, desc.shape) for desc in inputs + outputs))
        self.call("enqueue", descs, len(inputs), array_of(c_void_p, addresses), c_void_p(workspace), c_void_p(STREAM))


class _Runtime:
    """TensorRT's module, with shape expressions that are plain numbers: only its builder can make the real ones."""

    def __getattr__(self, name):
        return getattr(pytest.importorskip("tensorrt_rtx", reason="needs TensorRT-RTX, from the extra `rtx`"), name)

    @staticmethod
    def DimsExprs(rank):
        return [None] * rank


class PythonPlugin:
    trt = _Runtime()

    @classmethod
    def creator(cls, op):
        from roihead.inference.tensorrt.python_plugins import make_creator

        return make_creator(cls.trt, op_table()[op])

    @classmethod
    def field_types(cls, op):
        creator = cls.creator(op)
        return {field.name: field.type.name.lower() for field in creator.field_names}

    @classmethod
    def create(cls, op, fields, at_runtime=False):
        trt = cls.trt
        items = [
            trt.PluginField(name, array, getattr(trt.PluginFieldType, array.dtype.name.upper()))
            for name, array in fields.items()
        ]
        phase = trt.TensorRTPhase.RUNTIME if at_runtime else trt.TensorRTPhase.BUILD
        return cls(cls.creator(op).create_plugin("node", trt.PluginFieldCollection(items), phase))

    def __init__(self, plugin):
        self.plugin = plugin

    def desc(self, desc, shape):
        return SimpleNamespace(
            dims=self.trt.Dims(shape),
            type=getattr(self.trt.DataType, desc.type),
            format=getattr(self.trt.TensorFormat, desc.format),
        )

    def dynamic(self, descs):
        return [
            SimpleNamespace(desc=self.desc(desc, [-1] * len(desc.shape)), max=self.trt.Dims(desc.shape))
            for desc in descs
        ]

    def clone(self):
        return PythonPlugin(self.plugin.clone())

    def attach(self):
        return PythonPlugin(self.plugin.attach_to_context(None))

    def fields(self):
        return {field.name: field.data.copy() for field in self.plugin.get_fields_to_serialize()}

    def describe_outputs(self, inputs):
        operations = {
            "PROD": operator.mul,
            "MAX": max,
            "FLOOR_DIV": operator.floordiv,
            "SUM": operator.add,
            "MIN": min,
            "CEIL_DIV": lambda a, b: (a + b - 1) // b,
        }
        builder = SimpleNamespace(constant=int, operation=lambda kind, a, b: operations[kind.name](a, b))
        types = self.plugin.get_output_data_types([getattr(self.trt.DataType, desc.type) for desc in inputs])
        shapes = self.plugin.get_output_shapes([desc.shape for desc in inputs], [], builder)
        return [Desc(tuple(shape), kind.name) for shape, kind in zip(shapes, types, strict=True)]

    def supports(self, descs, input_count):
        return self.plugin.supports_format_combination(len(descs) - 1, self.dynamic(descs), input_count)

    def configure(self, inputs, outputs):
        self.plugin.configure_plugin(self.dynamic(inputs), self.dynamic(outputs))
        return self.plugin.get_workspace_size(self.dynamic(inputs), self.dynamic(outputs))

    def enqueue(self, inputs, outputs, addresses, workspace):
        input_descs = [self.desc(desc, desc.shape) for desc in inputs]
        output_descs = [self.desc(desc, desc.shape) for desc in outputs]
        self.plugin.on_shape_change(input_descs, output_descs)
        input_addresses = addresses[: len(inputs)]
        output_addresses = addresses[len(inputs) :]
        self.plugin.enqueue(input_descs, output_descs, input_addresses, output_addresses, workspace, STREAM)
