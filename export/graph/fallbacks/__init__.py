"""Standard-ONNX bodies for roihead's nodes, so that a file also runs where the op library is not loaded.

A body is a function of a `Graph`, the node's inputs and its attributes by name, which become constants. A runtime that
has the kernel prefers that.

Where nodes of one op need different bodies, the op's function holds them all, and each node's attribute `body` picks
one. Runtimes fold that choice away. ONNX's own way is `overload`, which ONNX Runtime ignores before 1.27.
"""

import importlib
import pkgutil
from collections.abc import Callable, Iterator, Sequence

import onnx
from onnx.inliner import inline_local_functions

from roihead._table import DOMAIN, op_table

from .graph import OPSET, Graph, Value

__all__ = ["OPSET", "attach_fallbacks", "inlined", "strip_fallbacks"]

# A body is the function with its op's name, in any module of this folder.
_HOMES = [importlib.import_module(f".{home.name}", __name__) for home in pkgutil.iter_modules(__path__)]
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
    nodes = list(_our_nodes(model.graph))
    for op in op_table().values():
        if any(attribute.name == "level_areas" for attribute in op.attributes):
            _even_out([node for node in nodes if node.op_type == op.name])
    groups: dict[str, dict[int, list[onnx.NodeProto]]] = {}
    for node in nodes:
        groups.setdefault(node.op_type, {}).setdefault(len(node.input), []).append(node)
    for by_count in groups.values():
        for count, group in by_count.items():
            for node in group if len(by_count) > 1 else ():  # a function has one count of inputs
                node.overload = str(count)
            model.functions.append(_function(group, opset))
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_OVERLOADS)


def strip_fallbacks(model: onnx.ModelProto) -> None:
    """Removes the bodies. Before 10.7, TensorRT would parse them in place of the plugins."""
    others = [function for function in model.functions if function.domain != DOMAIN]
    del model.functions[:]
    model.functions.extend(others)
    for node in _our_nodes(model.graph):
        node.ClearField("overload")
        for attribute in [attribute for attribute in node.attribute if attribute.name == "body"]:
            node.attribute.remove(attribute)


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """With its bodies in place of roihead's nodes."""
    plain = inline_local_functions(model)
    opsets = [entry for entry in plain.opset_import if entry.domain != DOMAIN]
    del plain.opset_import[:]
    plain.opset_import.extend(opsets)
    return plain


def _our_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        if node.domain == DOMAIN:
            yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _our_nodes(attribute.g)


def _even_out(poolers: list[onnx.NodeProto]) -> None:
    """Gives them equally many maps, by repeating the last one at levels that no box reaches."""
    most = max((len(node.input) for node in poolers), default=0)
    for node in poolers:
        lists = {attribute.name: attribute.floats for attribute in node.attribute}
        while len(node.input) < most and len(lists.get("level_areas", ())) < len(lists["scales"]):
            node.input.append(node.input[-1])
            lists["scales"].append(lists["scales"][-1])


def _function(nodes: list[onnx.NodeProto], opset: int) -> onnx.FunctionProto:
    """For nodes of one op, with as many inputs each. It gives them the attribute `body`, if they need it."""
    keys = [frozenset(attribute.SerializeToString() for attribute in node.attribute) for node in nodes]
    kinds = dict(zip(keys, nodes, strict=True))
    unlike, graph = list(kinds.values()), Graph()

    def choose(g: Graph, first: int, end: int) -> Sequence[Value]:
        if end - first == 1:
            return _body(g, unlike[first])
        middle, branches = (first + end) // 2, {}
        for name, span in (("then_branch", (first, middle)), ("else_branch", (middle, end))):
            inner = Graph(f"body_{span[0]}_{span[1]}_")
            outputs = [onnx.ValueInfoProto(name=value.name) for value in choose(inner, *span)]
            branches[name] = onnx.helper.make_graph(inner.nodes, inner.prefix, [], outputs)
        return g.node("If", g.Less(chosen, middle), outputs=len(outputs), **branches)

    if len(unlike) > 1:
        chosen = graph.Constant()
        graph.nodes[-1].attribute.add(name="value_int", ref_attr_name="body", type=onnx.AttributeProto.INT)
    results = choose(graph, 0, len(unlike))
    for node, key in zip(nodes, keys, strict=True):
        node.attribute.extend([onnx.helper.make_attribute("body", list(kinds).index(key))] * (len(unlike) > 1))
    return onnx.helper.make_function(
        DOMAIN,
        nodes[0].op_type,
        [f"input_{index}" for index in range(len(nodes[0].input))],
        [value.name for value in results],
        graph.nodes,
        [onnx.helper.make_opsetid("", opset)],
        attributes=sorted({attribute.name for node in nodes for attribute in node.attribute}),
        overload=nodes[0].overload or None,
    )


def _body(g: Graph, node: onnx.NodeProto) -> Sequence[Value]:
    op = op_table()[node.op_type]
    stored = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    inputs = [Value(g, f"input_{index}") for index in range(len(node.input))]
    last = len(op.inputs) - 1
    arguments = [*inputs[:last], inputs[last:] if op.inputs[last].is_list else inputs[last]]
    return BODIES[op.name](g, *arguments, **{a.name: a.value_in(stored) for a in op.attributes})
