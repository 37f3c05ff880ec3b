"""Removes the dicts from a TorchScript module, before it is exported to ONNX.

The branches of a RoIHead pass their results on in dicts, which torch's TorchScript-based exporter cannot follow.
"""

from functools import cmp_to_key
from typing import Any

import torch

_READS_AND_WRITES = ("aten::__getitem__", "aten::_set_item", "aten::append", "prim::ListUnpack")


def without_dicts(module: Any) -> Any:
    """Returns a frozen copy, in which each read of a constant key is replaced by the value that was written there."""
    # The exporter runs this pass before it inlines calls. Freezing inlines them too, so the pass must run first here.
    torch._C._jit_pass_onnx_function_substitution(module.forward.graph)
    frozen = torch.jit.freeze(module.eval(), optimize_numerics=False)
    torch._C._jit_pass_constant_propagation(frozen.graph)  # freezing leaves some keys in their tuples
    for node in list(frozen.graph.findAllNodes("prim::DictConstruct")):
        inputs = list(node.inputs())  # keys and values in turn
        keys = [key.toIValue() for key in inputs[::2]]
        if not _remove_container(node, dict(zip(keys, inputs[1::2], strict=True))):
            raise RuntimeError("a scripted branch must only read and write constant keys. Export the eager head")
    for node in list(frozen.graph.findAllNodes("prim::ListConstruct")):  # the exporter does not unroll frozen lists
        _remove_container(node, dict(enumerate(node.inputs())))
    return frozen


def _remove_container(container: Any, contents: dict[Any, Any]) -> bool:
    """Removes a dict or a list from its graph, if it is only read and written at constant keys. Returns whether it was.

    Args:
        container: the node that constructs the dict or the list.
        contents: what the container starts with: the graph's value for each key or list index. A key that is not a
            constant appears as None. This function updates `contents` as it follows the writes.
    """
    users: list[Any] = [use.user for use in container.output().uses()]
    users.sort(key=cmp_to_key(_compare_positions))
    replacements: list[tuple[Any, Any]] = []  # the result of a read, and the value that it would get
    for node in users:
        kind = node.kind()
        if kind not in _READS_AND_WRITES or node.owningBlock() != container.owningBlock():
            return False
        if kind == "prim::ListUnpack":
            replacements.extend(zip(node.outputs(), contents.values(), strict=True))
        elif kind == "aten::append":
            contents[len(contents)] = node.inputsAt(1)
        elif kind == "aten::_set_item":
            contents[node.inputsAt(1).toIValue()] = node.inputsAt(2)
        else:
            key = node.inputsAt(1).toIValue()
            if key not in contents or None in contents:
                return False
            replacements.append((node.output(), contents[key]))
    # A later read may be replaced by the result of an earlier read. Going in reverse lets the earlier replacement
    # update those new uses too.
    for result, value in reversed(replacements):
        result.replaceAllUsesWith(value)
    for node in (*reversed(users), container):
        node.destroy()
    return True


def _compare_positions(first: Any, second: Any) -> int:
    return -1 if first.isBefore(second) else 1
