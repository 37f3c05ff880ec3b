"""Takes the dicts out of a script, since the exporter for scripts cannot follow those that branches pass on."""

from functools import cmp_to_key
from typing import Any

import torch

_USES = ("aten::__getitem__", "aten::_set_item", "aten::append", "prim::ListUnpack")


def without_dicts(module: Any) -> Any:
    """A frozen copy, in which each read of a constant key has become the value that was written there."""
    torch._C._jit_pass_onnx_function_substitution(module.forward.graph)  # which the exporter does before it inlines
    frozen = torch.jit.freeze(module.eval(), optimize_numerics=False)
    torch._C._jit_pass_constant_propagation(frozen.graph)  # freezing leaves some keys in their tuples
    for node in list(frozen.graph.findAllNodes("prim::DictConstruct")):
        inputs = list(node.inputs())
        if not _follow(node, {key.toIValue(): value for key, value in zip(inputs[::2], inputs[1::2], strict=True)}):
            raise RuntimeError("a scripted branch must only read and write constant keys. Export the eager head")
    for node in list(frozen.graph.findAllNodes("prim::ListConstruct")):  # the exporter no longer unrolls frozen ones
        _follow(node, dict(enumerate(node.inputs())))
    return frozen


def _follow(container: Any, contents: dict[Any, Any]) -> bool:
    """Removes a dict or a list, if all its uses are such reads and writes."""
    users: list[Any] = [use.user for use in container.output().uses()]
    users.sort(key=cmp_to_key(_earlier_first))
    reads: list[tuple[Any, Any]] = []
    for node in users:
        kind, second = node.kind(), [*node.inputs(), node][1]
        if kind not in _USES or node.owningBlock() != container.owningBlock():
            return False
        if kind == "prim::ListUnpack":
            reads += zip(node.outputs(), contents.values(), strict=True)
        elif kind == "aten::append":
            contents[len(contents)] = second
        elif kind == "aten::_set_item":
            contents[second.toIValue()] = node.inputsAt(2)
        elif second.toIValue() in contents and None not in contents:
            reads.append((node.output(), contents[second.toIValue()]))
        else:
            return False
    for read, value in reversed(reads):
        read.replaceAllUsesWith(value)
    for node in (*reversed(users), container):
        node.destroy()
    return True


def _earlier_first(a: Any, b: Any) -> int:
    return -1 if a.isBefore(b) else 1
