"""Reads the configs that are data: detectron2's YAML files, and the copy in an MMDetection checkpoint."""

import ast
import contextlib
from pathlib import Path
from typing import Any

import yaml
from omegaconf.errors import OmegaConfBaseException

from ..._files import read_text
from ...models.checkpoints import Checkpoint
from .lazy_file import resolved


class _Loader(yaml.SafeLoader):
    """Takes the Python tags that `yaml.dump(cfg)` writes, and runs none."""

    def construct_python(self, suffix: str, node: Any) -> Any:
        if suffix == "tuple":
            return self.construct_sequence(node, deep=True)
        if suffix.endswith(".CfgNode"):
            return self.construct_mapping(node, deep=True).get("dictitems", {})
        if suffix.startswith("name:"):
            return suffix.removeprefix("name:")
        if suffix == "object/apply:functools.partial":
            function, _, options, *_ = self.construct_mapping(node, deep=True)["state"]
            return {"_target_": function, **options}
        return f"!!python/{suffix}"  # which no setting accepts


_Loader.add_multi_constructor("tag:yaml.org,2002:python/", _Loader.construct_python)


def read_detectron2(path: Path, children: tuple[Path, ...] = ()) -> dict[str, Any]:
    """The YAML file on top of its `_BASE_`, or the one that the run of a Python config saves."""
    if path.resolve() in children:
        raise ValueError(f"{path} is its own _BASE_")
    try:
        own = yaml.load(read_text(path), _Loader)
        if isinstance(own, dict) and "model" in own and "MODEL" not in own:
            return resolved(own)
        own = _evaluated(own)
    except (yaml.YAMLError, OmegaConfBaseException, RecursionError, KeyError) as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(own, dict):
        raise ValueError(f"{path} is not a detectron2 config: it has no section MODEL")
    bases, merged = own.pop("_BASE_", None) or [], dict[str, Any]()
    for name in bases if isinstance(bases, list) else [bases]:
        base = path.parent / Path(str(name).replace("\\", "/")).expanduser()
        if not base.is_file():
            raise FileNotFoundError(
                f"_BASE_ of {path} is {name!r}, but there is no file {base}. "
                "Put it there, or use the config.yaml in training's output folder, which is whole"
            )
        merged = _merged(merged, read_detectron2(base, (*children, path.resolve())))
    return _merged(merged, own)


def _evaluated(value: Any) -> Any:
    """detectron2 reads a string as a Python literal where it can, such as "(640, 800)" or "1e-3"."""
    if isinstance(value, dict):
        return {key: _evaluated(item) for key, item in value.items()}
    if isinstance(value, str):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return ast.literal_eval(value)
    return value


def _merged(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    nested = [key for key, value in own.items() if isinstance(value, dict) and isinstance(base.get(key), dict)]
    return base | own | {key: _merged(base[key], own[key]) for key in nested}


class _DictCalls(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if ast.unparse(node.func) != "dict":
            return node
        if node.args:  # dict({...}), for keys that are not identifiers
            return node if node.keywords or len(node.args) > 1 else node.args[0]
        return ast.Dict([ast.Constant(item.arg) for item in node.keywords], [item.value for item in node.keywords])

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(float(node.id)) if node.id in ("inf", "nan") else node


def config_within(checkpoint: Checkpoint) -> dict[str, Any]:
    """The copy that MMDetection stores in a checkpoint. It is Python, so it is read as data and never run."""
    meta = checkpoint.notes.get("meta")
    text = meta.get("cfg", meta.get("config")) if isinstance(meta, dict) else None
    advice = f"Give the model's name or config file as MODEL, and --weights {checkpoint.path}"
    if not isinstance(text, str):
        raise ValueError(f"{checkpoint.path} holds no MMDetection config. {advice}")
    try:
        statements: list[Any] = _DictCalls().visit(ast.parse(text)).body
        values = {line.targets[0].id: ast.literal_eval(line.value) for line in statements}
    except (SyntaxError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"the config in {checkpoint.path} is more than data, so it is not run. {advice}") from error
    if "_base_" in values:
        raise ValueError(f"the config in {checkpoint.path} needs its _base_ files. {advice}")
    return values
