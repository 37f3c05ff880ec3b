"""The op table and its kernels, through the C API of csrc/c_api/roihead.h. Needs no torch.

The op table is the compiled library's list of its ops. For each op it gives the inputs, the outputs, the attributes and
a formula for each output's shape. The bindings for torch, ONNX and TensorRT are all derived from this table.
"""

import ctypes
import functools
import json
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ._native import find_library

DOMAIN = "roihead"
MAX_RANK = 4  # the most axes that a tensor may have in the C API

# The codes of two dtypes in onnx.TensorProto, repeated here so that this module need not import onnx.
_ONNX_FLOAT = 1
_ONNX_INT32 = 6

# The arithmetic of an output's shape rule, by the kind of step.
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
    """One step of a size's formula: a value to push on the stack, or an operation on the last two."""

    kind: str  # "constant", "attribute", "input", or one of OPERATIONS
    index: int  # the value of a "constant", or the position of the op's "attribute" or "input"
    axis: int  # for an "input", the axis whose size is pushed


@dataclass(frozen=True)
class Dimension:
    """The formula for the size of one dimension of an output."""

    steps: tuple[Step, ...]  # in postfix order
    bound: bool  # whether the formula is only an upper bound

    def size(
        self,
        input_shapes: Sequence[Sequence[Any]],
        attributes: Sequence[Any],
        constant: Callable[[int], Any] = int,
        operations: Operations = OPERATIONS,
    ) -> Any:
        """Evaluates the formula for one call of the op.

        Args:
            input_shapes: the shape of each input tensor.
            attributes: the value of each attribute, in the op's order.
            constant, operations: how to make a size from an int, and how to combine two sizes. A runtime that has
                symbolic sizes passes its own versions.
        """
        stack: list[Any] = []
        for step in self.steps:
            if step.kind in operations:
                right = stack.pop()
                left = stack.pop()
                stack.append(operations[step.kind](left, right))
            elif step.kind == "input":
                stack.append(input_shapes[step.index][step.axis])
            elif step.kind == "attribute":
                stack.append(constant(int(attributes[step.index])))
            else:
                stack.append(constant(step.index))
        return stack[0]


@dataclass(frozen=True)
class Port:
    """An input or an output of an op.

    The role says which dtypes the tensor may have:
    - "features": any float, the same for all the features of one call.
    - "real": float32, as for coordinates and scores. An input from torch may be any float.
    - "index": int32. An input from torch may also be int64.
    - "mask": bool. An input may also be uint8.
    - "wide": an output that is float64 if the features are float64, and otherwise float32.
    - "pixels": an input that is float32. From torch it may be any float, uint8 or uint16.
    """

    name: str
    role: Literal["features", "real", "index", "mask", "wide", "pixels"]
    is_list: bool
    shape: tuple[Dimension, ...]

    def deployed_dtype(self, features: str) -> str:
        """Returns the tensor's dtype in ONNX and TensorRT, where `features` is the dtype of the op's features.

        An output has the same dtype in torch.
        """
        if self.role == "features":
            return features
        if self.role == "index":
            return "int32"
        if self.role == "mask":
            return "bool"
        if self.role == "wide" and features == "float64":
            return "float64"
        return "float32"

    @property
    def onnx_cast(self) -> int | None:
        """TensorProto's code for the dtype that this input is cast to, or None if it keeps its dtype."""
        if self.role in ("real", "pixels"):  # TensorRT gives a plugin no integer pixels
            return _ONNX_FLOAT
        if self.role == "index":
            return _ONNX_INT32
        return None


@dataclass(frozen=True)
class Attribute:
    """A setting of an op: one number, or a list of them."""

    name: str
    kind: Literal["bool", "int", "float", "ints", "floats"]
    default: float | None

    def value_in(self, stored: Mapping[str, Any]) -> Any:
        """Looks this attribute up in `stored`, the attributes of a node or a plugin by name.

        If the attribute is missing, the result is its default, or an empty list if it has no default.
        """
        if self.name in stored:
            return stored[self.name]
        if self.default is None:
            return []
        return float(self.default) if self.is_float else int(self.default)

    @property
    def is_list(self) -> bool:
        return self.kind in ("ints", "floats")

    @property
    def is_float(self) -> bool:
        return self.kind in ("float", "floats")


@dataclass(frozen=True)
class Backward:
    """Names the op that computes the gradient of one input."""

    input: str
    op: str
    linear: bool  # whether the output is linear in that input, so that the gradient needs only its shape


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
        """Returns the port of a call's input, counting each tensor of a list."""
        return self.inputs[min(index, len(self.inputs) - 1)]

    def split(self, arguments: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Splits a torch op's arguments into a flat list of tensors and a list of attribute values.

        The tensors of a list input are spread out. torch leaves out trailing arguments that have their default values,
        so this method fills those defaults in.
        """
        num_inputs = len(self.inputs)
        tensors = list(arguments[:num_inputs])
        if self.inputs[-1].is_list:
            tensor_list = tensors.pop()
            tensors.extend(tensor_list)
        names = [attribute.name for attribute in self.attributes]
        values_by_name = dict(zip(names, arguments[num_inputs:], strict=False))
        return tensors, [attribute.value_in(values_by_name) for attribute in self.attributes]

    def node_attributes(self, values: Sequence[Any]) -> dict[str, Any]:
        """Returns the attributes of the op's ONNX node by name, given their `values` in the op's order.

        It adds `plugin_namespace` and `plugin_version`, by which TensorRT finds the op's plugin.
        """
        attributes: dict[str, Any] = {}
        for attribute, value in zip(self.attributes, values, strict=True):
            number_type = float if attribute.is_float else int
            if not attribute.is_list:
                attributes[attribute.name] = number_type(value)
            elif value:  # an empty list has no type in ONNX, and is left out
                attributes[attribute.name] = [number_type(item) for item in value]
        return attributes | {"plugin_namespace": DOMAIN, "plugin_version": str(self.version)}

    def features_index(self) -> int | None:
        """Returns the index of the first input that holds features, or None if there is none."""
        for index, port in enumerate(self.inputs):
            if port.role == "features":
                return index
        return None


class Tensor(ctypes.Structure):
    """The C API's description of a strided tensor. It does not keep the data alive."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("size", ctypes.c_int64 * MAX_RANK),
        ("stride", ctypes.c_int64 * MAX_RANK),
    )

    @classmethod
    def of(cls, data: int, dtype: str, shape: Sequence[int], strides: Sequence[int]) -> "Tensor":
        """Describes the tensor at the address `data`. The kernel refuses an unknown dtype, or too high a rank."""
        dtypes = build_info()["dtypes"]
        # An unknown dtype gets the first code that is not in use, so that the kernel reports the error.
        dtype_code = dtypes.index(dtype) if dtype in dtypes else len(dtypes)
        return cls(data, dtype_code, len(shape), tuple(shape)[:MAX_RANK], tuple(strides)[:MAX_RANK])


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
        ("outputs_are_zero", ctypes.c_int32),
    )


class Kernel:
    """An op that is bound to values for its attributes, ready to run.

    Each attribute is given as a sequence of numbers, even if it is a single number. The constructor checks the
    attributes. The constructor and the methods raise ValueError on a bad call.
    """

    def __init__(self, op: Op, attributes: Sequence[Sequence[float]], on_cuda: bool, threads: int = 1) -> None:
        self.op = op
        self.on_cuda = on_cuda
        self.threads = threads
        c_attributes = [_Attribute(_c_array(ctypes.c_double, values), len(values)) for values in attributes]
        self._attributes = _c_array(_Attribute, c_attributes)
        self._call("roihead_check_attributes", inputs=[], outputs=[])

    def workspace_bytes(self, inputs: Sequence[Tensor]) -> int:
        """Returns how much scratch memory a run on these inputs needs."""
        size = ctypes.c_size_t()
        num_outputs = len(self.op.outputs)
        if self.op.outputs[0].is_list:  # it is as long as the list that ends the inputs
            num_outputs = len(inputs) - len(self.op.inputs) + 1
        self._call("roihead_prepare", inputs, [Tensor() for _ in range(num_outputs)], ctypes.byref(size))
        return size.value

    def run(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        workspace: int,
        stream: int = 0,
        outputs_are_zero: bool = False,
    ) -> None:
        """Fills `outputs`. `workspace` is the address of the scratch memory, and `stream` a CUDA stream's handle.

        With `outputs_are_zero`, a CPU kernel whose outputs are mostly zeros writes only the other values.
        """
        pointers = ctypes.c_void_p(workspace), ctypes.c_void_p(stream)
        self._call("roihead_run", inputs, outputs, *pointers, outputs_are_zero=outputs_are_zero)

    def _call(
        self,
        function: str,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        *arguments: object,
        outputs_are_zero: bool = False,
    ) -> None:
        """Calls a function of the C API, which returns an error message, or null on success."""
        call = _Call(
            self.op.name.encode(),
            self._attributes,
            len(self._attributes),
            (Tensor * len(inputs))(*inputs),
            len(inputs),
            (Tensor * len(outputs))(*outputs),
            len(outputs),
            self.on_cuda,
            self.threads,
            outputs_are_zero,
        )
        error = getattr(_library(), function)(ctypes.byref(call), *arguments)
        if error:
            raise ValueError(error.decode())


def _c_array(item_type: Any, items: Sequence[Any]) -> Any:
    return (item_type * len(items))(*items)


class _Tiles(ctypes.Structure):
    _fields_ = (
        ("arrays", ctypes.c_void_p * 7),  # the seven pointers that `group_tiles` lists
        ("rows", ctypes.c_int64),
        ("columns", ctypes.c_int64),
        ("side", ctypes.c_double),
    )


def group_tiles(addresses: Sequence[int], rows: int, columns: int, side: int, groups: int) -> None:
    """Gives the same group number to the detections that show one object in several tiles of a large image.

    Args:
        addresses: the memory addresses of the arrays boxes, scores, labels, starts, tops, lefts and corners.
            `RoiheadTiles` in csrc/c_api/roihead.h describes these arrays.
        rows, columns: the size of the grid of tiles.
        side: the side of a square tile, in pixels.
        groups: the address of the int64 array to fill, with one entry for each detection.
    """
    tiles = _Tiles(tuple(addresses), rows, columns, side)
    error = _library().roihead_group_tiles(ctypes.byref(tiles), ctypes.c_void_p(groups))
    if error:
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
    """Returns the kernel library's description of itself: its ops, its dtypes and what it was built for."""
    description: dict[str, Any] = json.loads(_library().roihead_describe())
    return description


@functools.cache
def op_table() -> Mapping[str, Op]:
    """Returns every op by its name."""
    return {description["name"]: _parse_op(description) for description in build_info()["ops"]}


def deployable_ops() -> list[Op]:
    """Returns the ops that exist in ONNX Runtime and TensorRT, as well as in torch."""
    return [op for op in op_table().values() if op.deployable]


def _parse_op(description: Mapping[str, Any]) -> Op:
    return Op(
        name=description["name"],
        version=description["version"],
        deployable=description["deployable"],
        offers_channels_last=description["offers_channels_last"],
        inputs=tuple(_parse_port(port) for port in description["inputs"]),
        outputs=tuple(_parse_port(port) for port in description["outputs"]),
        attributes=tuple(Attribute(**attribute) for attribute in description["attributes"]),
        backward=tuple(Backward(**backward) for backward in description["backward"]),
        constant_outputs=description["constant_outputs"],
        quantised=description["quantised"],
    )


def _parse_port(description: Mapping[str, Any]) -> Port:
    shape = []
    for dimension in description["shape"]:
        steps = tuple(Step(**step) for step in dimension["steps"])
        shape.append(Dimension(steps, dimension["bound"]))
    return Port(description["name"], description["role"], description["is_list"], tuple(shape))
