"""Runs MMDetection's Python configs by mmengine's rules, without needing mmengine.

mmengine is not a dependency. It is published as two packages that overwrite each other's files, and one of those
packages also pulls in a build of OpenCV that overwrites the user's.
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

_MAX_ERROR_CHARACTERS = 300


def read_python_config(path: Path) -> dict[str, Any]:
    """Runs the Python file and its bases, as MMDetection does. Its `custom_imports` are not imported."""
    try:
        values: dict[str, Any] = _copy_with_dicts_as(_read(path, ()), dict)
    except Exception as error:  # it is code, and can raise anything
        raise ValueError(
            f"cannot read {path} as an MMDetection config: "
            f"{type(error).__name__}: {str(error)[:_MAX_ERROR_CHARACTERS]}\n"
            "If its _base_ files are not at hand, give the checkpoint as MODEL, to use the copy inside. For a "
            "function that builds the model, write file.py:factory"
        ) from error
    if "model" not in values:
        raise ValueError(
            f"{path} sets no `model`, as a config would. For a function that builds one, write {path}:NAME"
        )
    return values


class _Section(dict[Any, Any]):
    """Imitates mmengine's `ConfigDict`: keys are attributes too, and `update` also updates nested dicts."""

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(f"there is no key {key}")
        return self[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, _copy_with_dicts_as(value, _Section))

    __setattr__ = __setitem__
    __delattr__ = dict.__delitem__

    def update(self, *others: Any, **values: Any) -> None:
        for key, value in dict(*others, **values).items():
            if isinstance(value, dict) and isinstance(self.get(key), dict):
                self[key].update(value)
            else:
                self[key] = value

    def copy(self) -> "_Section":
        return _Section(self)

    def to_dict(self) -> Any:
        return _copy_with_dicts_as(self, dict)

    def merge(self, other: dict[Any, Any]) -> None:
        """Updates as `update` does, except that a dict with `_delete_` replaces the old dict entirely."""
        if other.get("_delete_"):
            self.clear()
        for key, value in other.items():
            if isinstance(value, dict):
                if not isinstance(self.get(key), dict):
                    self[key] = {}
                self[key].merge(value)
            elif key != "_delete_":
                self[key] = value


class _ImportedName:
    """A placeholder for what a config without `_base_` imports from another package. It ends as its dotted name."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        # `with read_base():` only marks the imports of bases, which `_run` finds in the syntax tree.
        if name == "read_base":
            return contextlib.nullcontext
        return _ImportedName(f"{self.__name__}.{name}")


def _copy_with_dicts_as(value: Any, dict_type: type) -> Any:
    """Returns a copy in which each dict is a `dict_type`. Within plain dicts, an imported name becomes text."""
    if isinstance(value, dict):
        return dict_type((key, _copy_with_dicts_as(item, dict_type)) for key, item in value.items())
    if type(value) in (list, tuple):
        return type(value)(_copy_with_dicts_as(item, dict_type) for item in value)
    if dict_type is dict and isinstance(value, _ImportedName):
        return value.__name__
    return value


def _read(path: Path, descendants: tuple[Path, ...]) -> _Section:
    """Returns a Python, YAML or JSON file merged onto its bases. `descendants` are the files that inherit from it."""
    if path.resolve() in descendants:
        raise ValueError(f"{path} is its own base")
    descendants = (*descendants, path.resolve())
    text = _fill_placeholders(read_text(path), path)
    if path.suffix.lower() == ".py":
        code = _parse(text, path)
        base_names = _pop_base_names(code)
        config = _read_bases(base_names, path, descendants)
        values = _run(code, path, config, descendants, imports_are_names=not base_names)
    else:
        values = yaml.safe_load(text)
        config = _read_bases(values.pop("_base_", []), path, descendants)
    config.merge(_copy_with_dicts_as(values, _Section))  # a copy, since `values` may share sections with `config`
    return config


def _read_bases(names: str | list[str], path: Path, descendants: tuple[Path, ...]) -> _Section:
    if isinstance(names, str):
        names = [names]
    merged = _Section()
    for name in names:
        base = _read(_find_base(name, path), descendants)
        duplicates = merged.keys() & base.keys()
        if duplicates:
            raise ValueError(f"two bases of {path} set {', '.join(sorted(duplicates))}")
        merged.update(base)
    return merged


def _fill_placeholders(text: str, path: Path) -> str:
    """Replaces mmengine's placeholders: parts of the path such as {{fileDirname}}, and {{$VARIABLE:default}}."""
    path_parts = {
        "fileDirname": str(path.absolute().parent),
        "fileBasename": path.name,
        "fileBasenameNoExtension": path.stem,
        "fileExtname": path.suffix,
    }
    escaped_parts = {name: _escape_for_string(part) for name, part in path_parts.items()}

    def environment_variable(match: re.Match[str]) -> str:
        name, default = match.groups()
        # The second lookup raises KeyError if the variable is unset and has no default.
        return os.environ.get(name, default) or os.environ[name]

    text = re.sub(r"\{\{\s*(file\w+)\s*}}", lambda match: escaped_parts.get(match[1], match[0]), text)
    return re.sub(r"""\{\{['"]?\s*\$(\w+)\s*:\s*(\S*?)\s*['"]?}}""", environment_variable, text)


def _escape_for_string(text: str) -> str:
    """Escapes backslashes, quotes and newlines, so that the text cannot end the string literal that it goes into."""
    return re.sub(r"""[\\'"\n]""", lambda match: f"\\x{ord(match[0]):02x}", text)


def _parse(text: str, path: Path) -> ast.Module:
    """Parses a config. Each {{_base_.key}} becomes a call of `__copy__`, which `_run` defines as a deep copy."""
    return ast.parse(re.sub(r"\{\{\s*(_base_\.[\w.]+)\s*}}", r"__copy__(\1)", text), path)


def _pop_base_names(code: ast.Module) -> Any:
    """Removes the assignment to `_base_`, and returns its value."""
    for statement in code.body:
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "_base_":
            code.body.remove(statement)
            return eval(ast.unparse(statement.value), {})
    return []


def _find_base(name: str, child_path: Path) -> Path:
    """Returns the path of a base, which is relative to its child or has the form PACKAGE::FILE."""
    if "::" not in name:
        return child_path.parent / Path(name).expanduser()
    package, _, file = name.partition("::")
    return _find_package(package) / ".mim/configs" / file


def _find_package(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    if not spec or not spec.submodule_search_locations:
        raise ModuleNotFoundError(f"a base is in {package}, which is not installed")
    return Path(spec.submodule_search_locations[0])


def _find_base_imports(code: ast.Module) -> set[tuple[int, str | None]]:
    """Returns the number of leading dots and the module of each import within `with read_base():`."""
    imports = set()
    for statement in code.body:
        if isinstance(statement, ast.With) and "read_base" in ast.unparse(statement.items[0]):
            imports |= {(line.level, line.module) for line in statement.body if isinstance(line, ast.ImportFrom)}
    return imports


def _run(
    code: ast.Module, path: Path, base: _Section, descendants: tuple[Path, ...], imports_are_names: bool
) -> dict[str, Any]:
    """Runs a config, and returns the variables that it sets.

    Args:
        base: the merged bases, which the config sees as `_base_`.
        descendants: this file and the files that inherit from it, to detect a cycle.
        imports_are_names: whether importing a package outside the standard library gives a placeholder.
    """
    base_imports = _find_base_imports(code)

    def import_module(name: str, _globals: Any = None, _locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        # This is the protocol of `__import__`: `level` counts the leading dots of a relative import.
        package, *submodules = name.split(".")
        if (level, name) in base_imports:
            if level > 0:
                parents = [".."] * (level - 1)
                root = path.parent.joinpath(*parents, package)
            else:
                root = _find_package(package)
            base_path = Path(f"{root.joinpath(*submodules)}.py")
            return types.SimpleNamespace(**_read(base_path, descendants))
        if imports_are_names and package not in sys.stdlib_module_names:
            return _ImportedName(name if fromlist else package)
        return __import__(name, fromlist=fromlist)

    variables = {
        "__builtins__": vars(builtins) | {"__import__": import_module},
        "__file__": str(path),
        "__copy__": copy.deepcopy,
        "_base_": base,
    }
    exec(compile(code, path, "exec"), variables)
    return {
        name: value
        for name, value in variables.items()
        if not name.startswith("__")
        and name != "_base_"
        and not isinstance(value, types.FunctionType | types.ModuleType)
    }
