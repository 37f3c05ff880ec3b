"""Writes ONNX nodes as Python expressions: `g.Where(x > 0.0, x, 0.0)`.

As in torch's symbolic functions, `g` is the graph that is being written. A capitalised method takes the ONNX operator's
inputs in the order of the ONNX specification. These are the operators whose order is hard to guess:

    Slice(data, starts, ends, axes)
    ReduceSum(data, axes), and the other reductions, which keep the reduced axes unless keepdims=0
    Pad(data, pads), where `pads` has the amount before each axis, and then the amount after each axis
    Resize(data, roi, scales, sizes), where this folder gives only `sizes`
    ScatterND(data, indices, updates)

Note: values in loops
An operator or a method of a `Value` adds its node to that value's graph. For `a + b`, the node goes to the graph of
`a`. The body of a loop is a separate graph, named `step`. So in a loop's body, start each expression with a value of
the body, or call the body's graph: `step.Add(a, b)`.
"""

from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any

import numpy as np
import onnx
from onnx.helper import make_tensor_value_info

# The version of ONNX's operator set that files use. TensorRT 10.3 reads up to 20, and ONNX Runtime 1.18 up to 21.
OPSET = 18

BOOL = onnx.TensorProto.BOOL
DOUBLE = onnx.TensorProto.DOUBLE
FLOAT = onnx.TensorProto.FLOAT
INT32 = onnx.TensorProto.INT32
INT64 = onnx.TensorProto.INT64


def _binary_operator(op_type: str) -> Callable[["Value", Any], "Value"]:
    def apply(left: "Value", right: Any) -> "Value":
        return left.graph.node(op_type, left, right)[0]

    return apply


class Value:
    """A named tensor in a graph, with the operators and a few of the methods of a torch tensor."""

    def __init__(self, graph: "Graph", name: str) -> None:
        self.graph = graph
        self.name = name

    __add__ = _binary_operator("Add")
    __sub__ = _binary_operator("Sub")
    __mul__ = _binary_operator("Mul")
    __truediv__ = _binary_operator("Div")
    __floordiv__ = _binary_operator("Div")  # Div rounds towards 0, so use this only on integers of 0 or more
    __mod__ = _binary_operator("Mod")
    __and__ = _binary_operator("And")
    __or__ = _binary_operator("Or")
    __lt__ = _binary_operator("Less")
    __le__ = _binary_operator("LessOrEqual")
    __gt__ = _binary_operator("Greater")
    __ge__ = _binary_operator("GreaterOrEqual")

    def __rsub__(self, left: float) -> "Value":
        return self.graph.Sub(left, self)

    def __neg__(self) -> "Value":
        return self.graph.Neg(self)

    def __invert__(self) -> "Value":
        return self.graph.Not(self)

    def __getitem__(self, index: tuple[EllipsisType, slice]) -> "Value":
        """Slices the last axis. The only form is `value[..., start:stop]`, with both ends."""
        _, span = index
        return self.slice(span.start, span.stop, axis=-1)

    def slice(self, start: int, stop: int, axis: int) -> "Value":
        return self.graph.Slice(self, [start], [stop], [axis])

    def first_columns(self, count: int) -> list["Value"]:
        """Returns the first `count` entries of the last axis as separate values. Each keeps that axis, with size 1."""
        return [self[..., column : column + 1] for column in range(count)]

    def to(self, element_type: int) -> "Value":
        return self.graph.Cast(self, to=element_type)

    def size(self, axis: int) -> "Value":
        """Returns the size along an axis, as a vector of one element."""
        return self.graph.Shape(self, start=axis, end=axis + 1)

    def reshape(self, *sizes: "Value | int") -> "Value":
        """Reshapes to `sizes`. Avoid -1, which is ambiguous for an empty tensor."""
        return self.graph.Reshape(self, self.graph.vector(*sizes), allowzero=1)

    def unsqueeze(self, *axes: int) -> "Value":
        return self.graph.Unsqueeze(self, axes)

    def take(self, index: Any, axis: int = 0) -> "Value":
        """Selects entries along an axis, as `np.take` does."""
        return self.graph.Gather(self, index, axis=axis)

    def all(self, axis: int) -> "Value":
        """Returns whether all entries along an axis are true.

        The axis must not be negative: older releases of ONNX Runtime ignore a negative axis of an empty tensor.
        """
        return self.graph.ReduceMin(self.to(INT32), [axis], keepdims=0).to(BOOL)

    def is_finite(self) -> "Value":
        return self.graph.Abs(self) < np.inf


class Graph:
    """A growing list of nodes. Any capitalised method adds a node of that type, such as `g.Relu(x)`.

    Among a node's inputs, Python floats become float32 constants, ints become int64, and None leaves an input out.
    """

    def __init__(self, prefix: str = "") -> None:
        self.prefix = prefix
        self.nodes: list[onnx.NodeProto] = []

    def __getattr__(self, op_type: str) -> Callable[..., Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *inputs, **attributes: self.node(op_type, *inputs, **attributes)[0]

    def node(self, op_type: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> list[Value]:
        """Adds a node, and returns its `outputs` results."""
        input_names = [self._input_name(value) for value in inputs]
        output_names = [f"{self.prefix}{op_type}_{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(onnx.helper.make_node(op_type, input_names, output_names, output_names[0], **attributes))
        return [Value(self, name) for name in output_names]

    def _input_name(self, value: Any) -> str:
        if value is None:
            return ""
        if isinstance(value, Value):
            return value.name
        return self.constant(value).name

    def constant(self, value: Any) -> Value:
        """Adds a constant. float64 values, which include Python's floats, become float32."""
        array = np.asarray(value)
        if array.dtype == np.float64:
            array = array.astype(np.float32)
        return self.Constant(value=onnx.numpy_helper.from_array(array))

    def vector(self, *sizes: Value | int) -> Value:
        """Joins ints and vectors into one vector."""
        parts = [[size] if isinstance(size, int) else size for size in sizes]
        return self.Concat(*parts, axis=0)

    def full(self, sizes: Sequence[Value | int], value: Any) -> Value:
        return self.Expand(value, self.vector(*sizes))

    def pad_end(self, data: Value, *, axis: int, count: int, value: Any = None) -> Value:
        """Appends `count` entries to one axis of `data`. The new entries hold `value`, or by default zero."""
        return self.Pad(data, [0, count], value, [axis])

    def arange(self, size: Value) -> Value:
        return self.Range(0, self.Squeeze(size), 1)

    def nonzero(self, mask: Value) -> Value:
        """Returns the indices at which a vector is true."""
        return self.Squeeze(self.NonZero(mask), [0])

    def loop(
        self, count: Value, body: Callable[..., list[Value]], types: Sequence[int], state: Value | None = None
    ) -> list[Value]:
        """Runs `body(step, i)` for each i below `count`, and stacks each of the vectors that it returns.

        Args:
            body: must add its nodes to the graph `step`. See "Note: values in loops".
            types: the element type of each vector that `body` returns.
            state: a vector that is carried from step to step. The call is then `body(step, i, state)`, and its first
                result is the next state. The loop's first result is the last state.
        """
        step = Graph(f"{self.prefix}step_{len(self.nodes)}_")
        index = Value(step, f"{step.prefix}index")
        proceed = Value(step, f"{step.prefix}proceed")
        step_inputs = [make_tensor_value_info(index.name, INT64, []), make_tensor_value_info(proceed.name, BOOL, [])]
        # ONNX's Loop runs for `count` steps, or until a condition is false. Here the condition starts as true, and each
        # step passes it on unchanged as `proceed`.
        initial_condition = True
        loop_inputs = [self.Squeeze(count), initial_condition]
        if state is None:
            results = body(step, index)
        else:
            step_state = Value(step, f"{step.prefix}state")
            step_inputs.append(make_tensor_value_info(step_state.name, types[0], [None]))
            loop_inputs.append(state)
            results = body(step, index, step_state)

        # The body's first output is the condition to continue. Identity passes the incoming condition on unchanged.
        step_outputs = [make_tensor_value_info(step.Identity(proceed).name, BOOL, [])]
        for result, element_type in zip(results, types, strict=True):
            step_outputs.append(make_tensor_value_info(result.name, element_type, [None]))
        step_graph = onnx.helper.make_graph(step.nodes, step.prefix, step_inputs, step_outputs)
        return self.node("Loop", *loop_inputs, outputs=len(types), body=step_graph)
