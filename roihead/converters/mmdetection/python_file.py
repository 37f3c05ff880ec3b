"""Runs MMDetection's Python configs by mmengine's rules.

mmengine is no dependency, since its two packages overwrite each other and one of them also overwrites OpenCV.
"""

import ast
import builtins
import contextlib
import copy
import importlib.util
import os
import re
import sys
import types
from pathlib import Path
from typing import Any

import yaml

from ..._files import read_text


def read_mmdetection(path: Path) -> dict[str, Any]:
    """Runs the Python file and its bases, as MMDetection does. Its `custom_imports` are not imported."""
    try:
        values: dict[str, Any] = _nested(_read(path, ()), dict)
    except Exception as error:  # it is code, and can raise anything
        raise ValueError(
            f"cannot read {path} as an MMDetection config: {type(error).__name__}: {str(error)[:300]}\n"
            "If its _base_ files are not at hand, give the checkpoint as MODEL, to use the copy inside. For a "
            "function that builds the model, write file.py:factory"
        ) from error
    if "model" not in values:
        raise ValueError(
            f"{path} sets no `model`, as a config would. For a function that builds one, write {path}:NAME"
        )
    return values


class _Section(dict[Any, Any]):
    """A dict whose keys are attributes too, and whose updates reach into its dicts."""

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(f"there is no key {key}")
        return self[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, _nested(value, _Section))

    __setattr__, __delattr__ = __setitem__, dict.__delitem__

    def update(self, *others: Any, **values: Any) -> None:
        for key, value in dict(*others, **values).items():
            if isinstance(value, dict) and isinstance(self.get(key), dict):
                self[key].update(value)
            else:
                self[key] = value

    def copy(self) -> "_Section":
        return _Section(self)

    def to_dict(self) -> Any:
        return _nested(self, dict)

    def merge(self, other: dict[Any, Any]) -> None:
        """The same, except that a dict with `_delete_` replaces the one that was there."""
        if other.get("_delete_"):
            self.clear()
        for key, value in other.items():
            if isinstance(value, dict):
                if not isinstance(self.get(key), dict):
                    self[key] = {}
                self[key].merge(value)
            elif key != "_delete_":
                self[key] = value


class _Imported:
    """Stands for what a config without `_base_` imports from another package. It becomes its dotted name."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return contextlib.nullcontext if name == "read_base" else _Imported(f"{self.__name__}.{name}")


def _nested(value: Any, kind: type) -> Any:
    """A copy in which each dict is of that kind."""
    if isinstance(value, dict):
        return kind((key, _nested(item, kind)) for key, item in value.items())
    if type(value) in (list, tuple):
        return type(value)(_nested(item, kind) for item in value)
    return value.__name__ if kind is dict and isinstance(value, _Imported) else value


def _read(path: Path, children: tuple[Path, ...]) -> _Section:
    if path.resolve() in children:
        raise ValueError(f"{path} is its own base")
    children, text = (*children, path.resolve()), _filled_in(read_text(path), path)
    is_python = path.suffix.lower() == ".py"
    own: Any = _parsed(text, path) if is_python else yaml.safe_load(text)
    names = _take_bases(own) if is_python else own.pop("_base_", [])
    base = _Section()
    for name in [names] if isinstance(names, str) else names:
        values = _read(_locate(name, path), children)
        if twice := base.keys() & values.keys():
            raise ValueError(f"two bases of {path} set {', '.join(sorted(twice))}")
        base.update(values)
    own = _run(own, path, base, children, is_lazy=not names) if is_python else own
    base.merge(_nested(own, _Section))  # a copy, since it may hold the very sections that it replaces
    return base


def _filled_in(text: str, path: Path) -> str:
    """Replaces {{fileDirname}} and its like, and {{$VARIABLE:default}}."""
    parts = {"Dirname": path.absolute().parent, "Basename": path.name, "BasenameNoExtension": path.stem}
    parts["Extname"] = path.suffix

    def variable(match: re.Match[str]) -> str:
        return os.environ.get(match[1], match[2]) or os.environ[match[1]]

    # These stand within a string, so a name must not end that.
    escaped = {key: re.sub(r"""[\\'"\n]""", lambda m: f"\\x{ord(m[0]):02x}", str(part)) for key, part in parts.items()}
    text = re.sub(r"\{\{\s*file(\w+)\s*}}", lambda match: escaped.get(match[1], match[0]), text)
    return re.sub(r"""\{\{['"]?\s*\$(\w+)\s*:\s*(\S*?)\s*['"]?}}""", variable, text)


def _parsed(text: str, path: Path) -> ast.Module:
    return ast.parse(re.sub(r"\{\{\s*(_base_\.[\w.]+)\s*}}", r"__copy__(\1)", text), path)


def _take_bases(code: ast.Module) -> Any:
    for line in code.body:
        if isinstance(line, ast.Assign) and ast.unparse(line.targets[0]) == "_base_":
            code.body.remove(line)
            return eval(ast.unparse(line.value), {})
    return []


def _locate(name: str, child: Path) -> Path:
    package, scoped, rest = name.partition("::")
    return _installed(package) / ".mim/configs" / rest if scoped else child.parent / Path(name).expanduser()


def _installed(package: str) -> Path:
    if not (spec := importlib.util.find_spec(package)) or not spec.submodule_search_locations:
        raise ModuleNotFoundError(f"a base is in {package}, which is not installed")
    return Path(spec.submodule_search_locations[0])


def _run(code: ast.Module, path: Path, base: _Section, children: tuple[Path, ...], is_lazy: bool) -> dict[str, Any]:
    blocks = (line for line in code.body if isinstance(line, ast.With) and "read_base" in ast.unparse(line.items[0]))
    bases = {(line.level, line.module) for block in blocks for line in block.body if isinstance(line, ast.ImportFrom)}

    def load(name: str, _: Any = None, __: Any = None, wanted: Any = (), level: int = 0) -> Any:
        first, *rest = name.split(".")
        if (level, name) in bases:
            folder = path.parent.joinpath(*[".."] * (level - 1), first) if level else _installed(first)
            return types.SimpleNamespace(**_read(Path(f"{folder.joinpath(*rest)}.py"), children))
        if is_lazy and first not in sys.stdlib_module_names:
            return _Imported(name if wanted else first)
        return __import__(name, fromlist=wanted)

    names = {"__builtins__": vars(builtins) | {"__import__": load}, "__file__": str(path), "__copy__": copy.deepcopy}
    exec(compile(code, path, "exec"), values := names | {"_base_": base})
    skipped = types.FunctionType | types.ModuleType
    return {k: v for k, v in values.items() if not (k.startswith("__") or k == "_base_" or isinstance(v, skipped))}
