"""Runs detectron2's Python configs (LazyConfig) by detectron2's rules, without needing detectron2.

A config gets a placeholder for each class or function that it imports. The placeholder only records its dotted name.
"""

import builtins
import functools
import importlib.util
import re
import sys
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf

from ..._files import read_text

# An MMDetection config has relative imports only within `with read_base():`, where they are indented.
_DETECTRON2_IMPORT = re.compile(r"^(from|import) (detectron2|omegaconf|fvcore|\.)", re.MULTILINE)
_ALLOW_OBJECTS = {"allow_objects": True}
_NORM_KEYS = ("norm", "conv_norm")
# These packages and the standard library are really imported. Any other import gives a placeholder.
_REALLY_IMPORTED = ("omegaconf", "numpy")
_MAX_ERROR_CHARACTERS = 400


def is_lazy_config(path: Path) -> bool:
    """Returns whether a Python config is detectron2's rather than MMDetection's, judging by its imports."""
    return bool(_DETECTRON2_IMPORT.search(read_text(path)))


def read_lazy_config(path: Path, checkout: Path | None) -> dict[str, Any]:
    """Runs the config and returns it as plain data.

    Args:
        checkout: detectron2's source, for a config that reads the files of its model zoo.
    """
    try:
        return resolve_references(_ConfigRunner(path, checkout).read_sections(path))
    except Exception as error:  # it is code, and can raise anything
        raise ValueError(
            f"cannot read {path} as a detectron2 config: {type(error).__name__}: {str(error)[:_MAX_ERROR_CHARACTERS]}\n"
            "The config.yaml in training's output folder needs no other file"
        ) from error


def resolve_references(sections: Any) -> dict[str, Any]:
    """Returns the config as plain data, with the ${references} resolved in the model and the test mapper.

    References elsewhere may point to things that only a training run has, so they stay as text.
    """
    config = OmegaConf.create(sections, flags=_ALLOW_OBJECTS)
    values: Any = OmegaConf.to_container(config)
    for key in ("model", "dataloader.test.mapper"):
        section = OmegaConf.select(config, key)
        if OmegaConf.is_config(section):
            *parent_names, name = key.split(".")
            parent = values
            for parent_name in parent_names:
                parent = parent[parent_name]
            parent[name] = OmegaConf.to_container(section, resolve=True)
    plain: dict[str, Any] = _to_plain_data(values)
    return plain


def _to_plain_data(value: Any, key: Any = None) -> Any:
    """Replaces imported names by text, and partial functions by calls. `value` is stored under `key`."""
    if isinstance(value, dict):
        return {name: _to_plain_data(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_plain_data(item) for item in value]
    if isinstance(value, functools.partial):
        return _to_plain_data({"_target_": value.func, **value.keywords})
    if isinstance(value, types.FunctionType):
        if key in _NORM_KEYS:  # calling it, for any number of channels, shows which norm it makes
            any_channels = 1
            return _to_plain_data(value(any_channels))
        return value.__name__
    if isinstance(value, _ImportedName):
        return value.dotted_name
    return value


class _ImportedName:
    """A placeholder for something that a config imports.

    Calling the placeholder returns a section with `_target_` and the keywords, as a lazy call does. Two of detectron2's
    functions are imitated instead: `LazyCall(target)(**keywords)`, and `model_zoo.get_config(path)`.
    """

    def __init__(self, dotted_name: str, runner: "_ConfigRunner") -> None:
        self.dotted_name = dotted_name
        self._runner = runner

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _ImportedName(f"{self.dotted_name}.{name}", self._runner)

    def __deepcopy__(self, memo: Any) -> "_ImportedName":
        return self

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        is_from_detectron2 = self.dotted_name.startswith("detectron2.")
        if is_from_detectron2 and self.dotted_name.endswith(".LazyCall"):
            target = arguments[0]
            return lambda **call_keywords: DictConfig({**call_keywords, "_target_": target}, flags=_ALLOW_OBJECTS)
        if is_from_detectron2 and self.dotted_name.endswith(".get_config"):
            path = self._runner.find_model_zoo() / arguments[0]
            return DictConfig(self._runner.read_sections(path), flags=_ALLOW_OBJECTS)
        return {"_target_": self.dotted_name, **keywords}


class _ConfigRunner:
    """Runs the config at `path`, and the files that it imports."""

    def __init__(self, path: Path, checkout: Path | None) -> None:
        self._path = path
        self._checkout = checkout

    def find_model_zoo(self) -> Path:
        """Returns detectron2's folder of configs.

        If the user named a checkout, only that is searched. Otherwise the folders above the config are searched, and
        then an installed detectron2.
        """
        if self._checkout:
            candidates = [self._checkout]
            problem = f"{self._checkout} has no configs/common"
        else:
            candidates = list(self._path.resolve().parents)
            installed = importlib.util.find_spec("detectron2")
            if installed and installed.submodule_search_locations:
                candidates += [Path(folder, "model_zoo") for folder in installed.submodule_search_locations]
            problem = "detectron2 is not installed"

        for folder in candidates:
            if (folder / "configs" / "common" / "models").is_dir():
                return folder / "configs"
        raise FileNotFoundError(
            f"the config reads detectron2's own configs, but {problem}. Name a checkout with --detectron2"
        )

    def read_sections(self, path: Path) -> dict[str, Any]:
        """Runs a file, and returns the variables that detectron2 counts as sections."""
        return {
            name: value
            for name, value in self._run(path).items()
            if isinstance(value, dict | DictConfig | ListConfig) and not name.startswith("_")
        }

    def _run(self, path: Path) -> dict[str, Any]:
        """Runs a file with its imports redirected, and returns its variables."""

        def import_module(
            name: str, _globals: Any = None, _locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            # This is the protocol of `__import__`: `level` counts the leading dots of a relative import.
            if level > 0:
                return self._import_relative(path, name, fromlist, level)
            package = name.partition(".")[0]
            if package in sys.stdlib_module_names or package in _REALLY_IMPORTED:
                return __import__(name, fromlist=fromlist)
            # `from a.b import c` expects the module a.b, and `import a.b` expects the package a.
            return _ImportedName(name if fromlist else package, self)

        variables = {"__builtins__": vars(builtins) | {"__import__": import_module}, "__file__": str(path)}
        exec(compile(read_text(path), path, "exec"), variables)
        return variables

    def _import_relative(self, importer: Path, name: str, fromlist: Sequence[str], level: int) -> Any:
        """Runs another config anew. As in detectron2, each dict that is imported from it becomes a `DictConfig`."""
        parents = [".."] * (level - 1)
        module_path = importer.parent.joinpath(*parents, *name.split("."))
        variables = self._run(Path(f"{module_path}.py"))
        for imported in fromlist:
            if isinstance(variables.get(imported), dict):
                variables[imported] = DictConfig(variables[imported], flags=_ALLOW_OBJECTS)
        return types.SimpleNamespace(**variables)
