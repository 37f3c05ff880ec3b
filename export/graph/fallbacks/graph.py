"""Writes ONNX nodes as Python expressions: `g.Where(x > 0.0, x, 0.0)`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

# TensorRT 10.3 reads up to 20, and ONNX Runtime 1.18 up to 21.
OPSET = 18

FLOAT, INT32, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT32, onnx.TensorProto.INT64


def _operator(op_type: str) -> Callable[["Value", Any], "Value"]:
    return lambda value, other: value.graph.node(op_type, value, other)[0]


class Value:
    def __init__(self, graph: "Graph", name: str) -> None:
        self.graph = graph
        self.name = name

    __add__ = _operator("Add")
    __sub__ = _operator("Sub")
    __mul__ = _operator("Mul")
    __truediv__ = _operator("Div")
    __floordiv__ = _operator("Div")  # of integers that are not negative
    __mod__ = _operator("Mod")
    __and__ = _operator("And")
    __or__ = _operator("Or")
    __lt__ = _operator("Less")
    __le__ = _operator("LessOrEqual")
    __gt__ = _operator("Greater")
    __ge__ = _operator("GreaterOrEqual")

    def to(self, element_type: int) -> "Value":
        return self.graph.Cast(self, to=element_type)

    def size(self, axis: int) -> "Value":
        """The size along an axis, as a vector of one."""
        return self.graph.Shape(self, start=axis, end=axis + 1)

    def reshape(self, *sizes: "Value | int") -> "Value":
        """Give every size, since -1 is ambiguous for an empty tensor."""
        return self.graph.Reshape(self, self.graph.vector(*sizes), allowzero=1)

    def unsqueeze(self, *axes: int) -> "Value":
        return self.graph.Unsqueeze(self, axes)

    def narrow(self, start: int, end: int, axis: int = -1) -> "Value":
        return self.graph.Slice(self, [start], [end], [axis])

    def take(self, index: Any, axis: int = 0) -> "Value":
        return self.graph.Gather(self, index, axis=axis)

    def all(self, axis: int = 1) -> "Value":
        """Older releases of ONNX Runtime ignore a negative axis of an empty tensor."""
        return self.graph.ReduceMin(self.to(INT32), [axis], keepdims=0).to(onnx.TensorProto.BOOL)

    def is_finite(self) -> "Value":
        return self.graph.Abs(self) < np.inf


class Graph:
    """Any capitalised method adds a node of that type. Python floats become float32 constants, and ints int64."""

    def __init__(self, prefix: str = "") -> None:
        self.prefix = prefix
        self.nodes: list[onnx.NodeProto] = []

    def __getattr__(self, op_type: str) -> Callable[..., Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *inputs, **attributes: self.node(op_type, *inputs, **attributes)[0]

    def node(self, op_type: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> list[Value]:
        names = ["" if x is None else (x if isinstance(x, Value) else self.constant(x)).name for x in inputs]
        results = [Value(self, f"{self.prefix}{op_type}_{len(self.nodes)}_{index}") for index in range(outputs)]
        self.nodes.append(
            onnx.helper.make_node(op_type, names, [result.name for result in results], results[0].name, **attributes)
        )
        return results

    def constant(self, value: Any) -> Value:
        array = np.asarray(value)
        return self.Constant(
            value=onnx.numpy_helper.from_array(array.astype(np.float32) if array.dtype == float else array)
        )

    def vector(self, *sizes: Value | int) -> Value:
        return self.Concat(*([size] if isinstance(size, int) else size for size in sizes), axis=0)

    def full(self, sizes: Sequence[Value | int], value: Any) -> Value:
        return self.Expand(value, self.vector(*sizes))

    def arange(self, size: Value) -> Value:
        return self.Range(0, self.Squeeze(size), 1)

    def where_true(self, mask: Value) -> Value:
        """The indices at which a vector is true."""
        return self.Squeeze(self.NonZero(mask), [0])

    def loop(
        self, count: Value, body: Callable[..., list[Value]], types: Sequence[int], carried: Value | None = None
    ) -> list[Value]:
        """Stacks the vectors that body(graph, i) gives for each i. It must add its nodes to that graph.

        With `carried`, it is body(graph, i, vector), whose first result is the next vector and in the end the loop's.
        """
        step = Graph(f"{self.prefix}step_{len(self.nodes)}_")
        index, proceed, state = (Value(step, step.prefix + name) for name in ("index", "proceed", "state"))
        describe, boolean = onnx.helper.make_tensor_value_info, onnx.TensorProto.BOOL
        inputs, initial = [describe(index.name, INT64, []), describe(proceed.name, boolean, [])], []
        if carried is not None:
            inputs.append(describe(state.name, types[0], [None]))
            initial.append(carried)
        results = body(step, index, *[state] * len(initial))
        outputs = [describe(step.Identity(proceed).name, boolean, [])]
        outputs += [describe(value.name, kind, [None]) for value, kind in zip(results, types, strict=True)]
        graph = onnx.helper.make_graph(step.nodes, step.prefix, inputs, outputs)
        return self.node("Loop", self.Squeeze(count), True, *initial, outputs=len(types), body=graph)
