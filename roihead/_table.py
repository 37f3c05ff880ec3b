"""The op table and its kernels, through the C API of csrc/c_api/roihead.h. Needs no torch."""

import ctypes
import functools
import json
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ._native import find_library

DOMAIN = "roihead"


Operations = Mapping[str, Callable[[Any, Any], Any]]
OPERATIONS: Operations = {
    "add": operator.add,
    "multiply": operator.mul,
    "divide": operator.floordiv,
    "divide_up": lambda a, b: (a + b - 1) // b,
    "min": min,
    "max": max,
}


@dataclass(frozen=True)
class Step:
    kind: str  # "constant", "attribute", "input", or one of OPERATIONS
    index: int
    axis: int


@dataclass(frozen=True)
class Dimension:
    steps: tuple[Step, ...]  # in postfix order
    bound: bool

    def size(
        self,
        input_shapes: Sequence[Sequence[Any]],
        attributes: Sequence[Any],
        constant: Callable[[int], Any] = int,
        operations: Operations = OPERATIONS,
    ) -> Any:
        """The size, or its bound, in a host's own arithmetic."""
        stack: list[Any] = []
        for step in self.steps:
            if step.kind in operations:
                stack[-2:] = [operations[step.kind](*stack[-2:])]
            elif step.kind == "input":
                stack.append(input_shapes[step.index][step.axis])
            else:
                stack.append(constant(int(attributes[step.index]) if step.kind == "attribute" else step.index))
        return stack[0]


@dataclass(frozen=True)
class Port:
    name: str
    role: Literal["features", "real", "index", "mask", "wide", "pixels"]
    is_list: bool
    shape: tuple[Dimension, ...]

    def deployed_dtype(self, features: str) -> str:
        """The dtype in ONNX and TensorRT, and of an output everywhere."""
        wide = "float64" if features == "float64" else "float32"
        return {"features": features, "wide": wide, "index": "int32", "mask": "bool"}.get(self.role, "float32")

    @property
    def onnx_cast(self) -> int | None:
        """TensorProto's code for the dtype that an input is cast to. TensorRT gives a plugin no integer pixels."""
        return {"real": 1, "pixels": 1, "index": 6}.get(self.role)


@dataclass(frozen=True)
class Attribute:
    name: str
    kind: Literal["bool", "int", "float", "ints", "floats"]
    default: float | None

    def value_in(self, stored: Mapping[str, Any]) -> Any:
        """Its number or list among a node's or a plugin's attributes. An empty list stands for one that is missing."""
        if self.name in stored or self.default is None:
            return stored.get(self.name, [])
        return float(self.default) if self.is_float else int(self.default)

    @property
    def is_list(self) -> bool:
        return self.kind in ("ints", "floats")

    @property
    def is_float(self) -> bool:
        return self.kind in ("float", "floats")


@dataclass(frozen=True)
class Backward:
    input: str
    op: str
    linear: bool


@dataclass(frozen=True)
class Op:
    """A row of the table. csrc/kernels/op.h explains the fields."""

    name: str
    version: int
    deployable: bool
    offers_channels_last: bool
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    attributes: tuple[Attribute, ...]
    backward: tuple[Backward, ...]
    constant_outputs: bool
    quantised: bool

    def input(self, index: int) -> Port:
        """The port of a call's input, counting each tensor of a list."""
        return self.inputs[min(index, len(self.inputs) - 1)]

    def split(self, arguments: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Splits a torch op's arguments into its tensors, with a list's spread out, and its attributes.

        torch leaves out the last arguments where they have their defaults.
        """
        count = len(self.inputs)
        last = arguments[count - 1] if self.inputs[-1].is_list else [arguments[count - 1]]
        given = dict(zip((attribute.name for attribute in self.attributes), arguments[count:], strict=False))
        return [*arguments[: count - 1], *last], [attribute.value_in(given) for attribute in self.attributes]

    def node_attributes(self, values: Sequence[Any]) -> dict[str, Any]:
        """For ONNX, where an empty list has no type and is left out. TensorRT finds a plugin by the last two."""
        attributes: dict[str, Any] = {}
        for attribute, value in zip(self.attributes, values, strict=True):
            number = float if attribute.is_float else int
            if not attribute.is_list:
                attributes[attribute.name] = number(value)
            elif value:
                attributes[attribute.name] = [number(item) for item in value]
        return attributes | {"plugin_namespace": DOMAIN, "plugin_version": str(self.version)}

    def features_index(self) -> int | None:
        """The input whose dtype the op's features share."""
        return next((index for index, port in enumerate(self.inputs) if port.role == "features"), None)


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("size", ctypes.c_int64 * 4),
        ("stride", ctypes.c_int64 * 4),
    )

    @classmethod
    def of(cls, data: int, dtype: str, shape: Sequence[int], strides: Sequence[int]) -> "Tensor":
        dtypes = build_info()["dtypes"]
        code = dtypes.index(dtype) if dtype in dtypes else len(dtypes)
        return cls(data, code, len(shape), tuple(shape)[:4], tuple(strides)[:4])


class _Attribute(ctypes.Structure):
    _fields_ = (("values", ctypes.POINTER(ctypes.c_double)), ("count", ctypes.c_size_t))


class _Call(ctypes.Structure):
    _fields_ = (
        ("op", ctypes.c_char_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_size_t),
        ("inputs", ctypes.POINTER(Tensor)),
        ("input_count", ctypes.c_size_t),
        ("outputs", ctypes.POINTER(Tensor)),
        ("output_count", ctypes.c_size_t),
        ("on_cuda", ctypes.c_int32),
        ("threads", ctypes.c_int32),
    )


class Kernel:
    """An op with its attributes, each as a sequence of numbers. Its methods raise ValueError on a bad call."""

    def __init__(self, op: Op, attributes: Sequence[Sequence[float]], on_cuda: bool, threads: int = 1) -> None:
        self.op = op
        self.on_cuda = on_cuda
        self.threads = threads
        arrays = [_Attribute((ctypes.c_double * len(values))(*values), len(values)) for values in attributes]
        self._attributes = (_Attribute * len(arrays))(*arrays)
        self._call("roihead_check_attributes", [], [])

    def workspace_bytes(self, inputs: Sequence[Tensor]) -> int:
        size = ctypes.c_size_t()
        self._call("roihead_prepare", inputs, [Tensor() for _ in self.op.outputs], ctypes.byref(size))
        return size.value

    def run(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: int, stream: int = 0) -> None:
        self._call("roihead_run", inputs, outputs, ctypes.c_void_p(workspace), ctypes.c_void_p(stream))

    def _call(self, function: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], *arguments: object) -> None:
        call = _Call(
            *(self.op.name.encode(), self._attributes, len(self._attributes)),
            *((Tensor * len(inputs))(*inputs), len(inputs), (Tensor * len(outputs))(*outputs), len(outputs)),
            self.on_cuda,
            self.threads,
        )
        if error := getattr(_library(), function)(ctypes.byref(call), *arguments):
            raise ValueError(error.decode())


class _Tiles(ctypes.Structure):
    _fields_ = (("arrays", ctypes.c_void_p * 7), ("grid", ctypes.c_int64 * 2), ("side", ctypes.c_double))


def group_tiles(addresses: Sequence[int], rows: int, columns: int, side: int, groups: int) -> None:
    """`addresses` are those of the arrays in RoiheadTiles."""
    tiles = _Tiles(tuple(addresses), (rows, columns), side)
    if error := _library().roihead_group_tiles(ctypes.byref(tiles), ctypes.c_void_p(groups)):
        raise MemoryError(error.decode())


@functools.cache
def _library() -> ctypes.CDLL:
    path = find_library("roihead")
    if path is None:
        raise FileNotFoundError("roihead's kernels are not built. Install the package with pip before importing it.")
    library = ctypes.CDLL(str(path))
    for function in ("describe", "check_attributes", "prepare", "run", "group_tiles"):
        getattr(library, f"roihead_{function}").restype = ctypes.c_char_p
    return library


@functools.cache
def build_info() -> Mapping[str, Any]:
    description: dict[str, Any] = json.loads(_library().roihead_describe())
    return description


def _ports(rows: Sequence[Mapping[str, Any]]) -> tuple[Port, ...]:
    def dimension(row: Mapping[str, Any]) -> Dimension:
        return Dimension(tuple(Step(**step) for step in row["steps"]), row["bound"])

    return tuple(Port(row["name"], row["role"], row["is_list"], tuple(map(dimension, row["shape"]))) for row in rows)


@functools.cache
def op_table() -> Mapping[str, Op]:
    return {
        row["name"]: Op(
            *(row["name"], row["version"], row["deployable"], row["offers_channels_last"]),
            *(_ports(row["inputs"]), _ports(row["outputs"])),
            tuple(Attribute(**attribute) for attribute in row["attributes"]),
            tuple(Backward(**backward) for backward in row["backward"]),
            row["constant_outputs"],
            row["quantised"],
        )
        for row in build_info()["ops"]
    }


def deployable_ops() -> list[Op]:
    return [op for op in op_table().values() if op.deployable]
