"""Reads the copy of its config that MMDetection stores in a checkpoint. It is Python, but is parsed and never run."""

import ast
from typing import Any


class _ToLiterals(ast.NodeTransformer):
    """Rewrites `dict(...)`, `inf` and `nan` as the literals that `ast.literal_eval` takes."""

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if ast.unparse(node.func) != "dict":
            return node
        if not node.args:
            keys: list[ast.expr | None] = [ast.Constant(keyword.arg) for keyword in node.keywords]
            return ast.Dict(keys, [keyword.value for keyword in node.keywords])
        if len(node.args) == 1 and not node.keywords:  # dict({...}), for keys that are not identifiers
            return node.args[0]
        return node

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in ("inf", "nan"):
            return ast.Constant(float(node.id))
        return node


def read_embedded_config(meta: Any, checkpoint_path: str) -> dict[str, Any]:
    """Returns the config in a checkpoint's entry `meta`, as plain data."""
    advice = f"Give the model's name or config file as MODEL, and --weights {checkpoint_path}"
    text = meta.get("cfg", meta.get("config")) if isinstance(meta, dict) else None
    if not isinstance(text, str):
        raise ValueError(
            f"{checkpoint_path} holds weights, but does not say which model they are for. Give the model's torchvision "
            f"name, config file or file.py:factory as MODEL, and --weights {checkpoint_path}. Or write the checkpoint "
            "with roihead.save(model, path, class_names=[...]), which needs nothing else"
        )
    try:
        assignments: list[Any] = _ToLiterals().visit(ast.parse(text)).body
        values = {assignment.targets[0].id: ast.literal_eval(assignment.value) for assignment in assignments}
    except (SyntaxError, ValueError, TypeError, AttributeError, RecursionError, MemoryError) as error:
        raise ValueError(f"the config in {checkpoint_path} is more than data, so it is not run. {advice}") from error
    if "_base_" in values:
        raise ValueError(f"the config in {checkpoint_path} needs its _base_ files. {advice}")
    return values
