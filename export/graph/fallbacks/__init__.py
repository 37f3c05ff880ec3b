"""Standard-ONNX bodies for roihead's nodes, so that a file also runs where the op library is not loaded.

A body is a function of a `Graph`, the node's inputs and its attributes by name. Each node gets a body of its own,
with its attributes as constants. A runtime that has the kernel prefers that.
"""

from collections.abc import Callable, Iterator, Sequence

import onnx

from roihead._table import DOMAIN, op_table

from . import detections, frames, keypoints, masks, nms, proposals, roi_align, sampling, valid_rows
from .graph import OPSET, Graph, Value

__all__ = ["OPSET", "attach_fallbacks", "strip_fallbacks"]

# A body is the function with its op's name.
_HOMES = (detections, frames, keypoints, masks, nms, proposals, roi_align, sampling, valid_rows)
BODIES: dict[str, Callable[..., Sequence[Value]]] = {
    name: body for home in _HOMES for name, body in vars(home).items() if name in op_table() and callable(body)
}
_FIRST_IR_WITH_OVERLOADS = 10


def attach_fallbacks(model: onnx.ModelProto) -> None:
    """Gives each roihead node in `model` a body, in place. For files from your own `torch.onnx.export` call."""
    opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    if opset < OPSET:
        raise ValueError(f"the fallback bodies need opset {OPSET} or later, but the model has {opset}")
    strip_fallbacks(model)
    for index, node in enumerate(_our_nodes(model.graph)):
        node.overload = str(index)
        model.functions.append(_function(node, opset))
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_OVERLOADS)


def strip_fallbacks(model: onnx.ModelProto) -> None:
    """Removes the bodies. Before 10.7, TensorRT would parse them in place of the plugins."""
    others = [function for function in model.functions if function.domain != DOMAIN]
    del model.functions[:]
    model.functions.extend(others)
    for node in _our_nodes(model.graph):
        node.ClearField("overload")


def _our_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        if node.domain == DOMAIN:
            yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _our_nodes(attribute.g)


def _function(node: onnx.NodeProto, opset: int) -> onnx.FunctionProto:
    op = op_table()[node.op_type]
    stored = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    graph = Graph()
    inputs = [Value(graph, f"input_{index}") for index in range(len(node.input))]
    last = len(op.inputs) - 1
    arguments = [*inputs[:last], inputs[last:] if op.inputs[last].is_list else inputs[last]]
    results = BODIES[op.name](graph, *arguments, **{a.name: stored.get(a.name, []) for a in op.attributes})
    return onnx.helper.make_function(
        DOMAIN,
        op.name,
        [value.name for value in inputs],
        [value.name for value in results],
        graph.nodes,
        [onnx.helper.make_opsetid("", opset)],
        attributes=list(stored),
        overload=node.overload,
    )
