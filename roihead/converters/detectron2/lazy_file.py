"""Runs detectron2's Python configs by its rules, but without it. What they import from it is only a name."""

import builtins
import functools
import importlib.util
import re
import sys
import types
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf

from ..._files import read_text

# An MMDetection config has relative imports only within `with read_base():`.
_IMPORTS = re.compile(r"^(from|import) (detectron2|omegaconf|fvcore|\.)", re.MULTILINE)
_OBJECTS = {"allow_objects": True}
_NORMS = ("norm", "conv_norm")


def is_lazy(path: Path) -> bool:
    return bool(_IMPORTS.search(read_text(path)))


def read_lazy(path: Path, checkout: Path | None) -> dict[str, Any]:
    """`checkout` is detectron2's source, for a config that reads the files of its model zoo."""
    try:
        return resolved(_Runner(path, checkout).sections(path))
    except Exception as error:  # it is code, and can raise anything
        raise ValueError(
            f"cannot read {path} as a detectron2 config: {type(error).__name__}: {str(error)[:400]}\n"
            "The config.yaml in training's output folder needs no other file"
        ) from error


def resolved(sections: Any) -> dict[str, Any]:
    """As plain data, with the references of the model and its test images replaced by what they refer to."""
    config = OmegaConf.create(sections, flags=_OBJECTS)
    values: Any = OmegaConf.to_container(config)
    for key in ("model", "dataloader.test.mapper"):
        if OmegaConf.is_config(section := OmegaConf.select(config, key)):
            *path, last = key.split(".")
            functools.reduce(dict.__getitem__, path, values)[last] = OmegaConf.to_container(section, resolve=True)
    plain: dict[str, Any] = _plain(values)
    return plain


def _plain(value: Any, key: Any = None) -> Any:
    if isinstance(value, dict):
        return {name: _plain(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, functools.partial):
        return _plain({"_target_": value.func, **value.keywords})
    if isinstance(value, types.FunctionType):
        return _plain(value(1)) if key in _NORMS else value.__name__
    return value.dotted if isinstance(value, _Name) else value


class _Name:
    """Stands for what a config imports. Calling it gives a section like that of a lazy call."""

    def __init__(self, dotted: str, runner: "_Runner") -> None:
        self.dotted, self._runner = dotted, runner

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _Name(f"{self.dotted}.{name}", self._runner)

    def __deepcopy__(self, memo: Any) -> "_Name":
        return self

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        name = self.dotted.rpartition(".")[2] if self.dotted.startswith("detectron2.") else None
        if name == "LazyCall":
            return lambda **given: DictConfig({**given, "_target_": arguments[0]}, flags=_OBJECTS)
        if name == "get_config":
            return DictConfig(self._runner.sections(self._runner.zoo() / arguments[0]), flags=_OBJECTS)
        return {"_target_": self.dotted, **options}


class _Runner:
    def __init__(self, path: Path, checkout: Path | None) -> None:
        self._path, self._checkout = path, checkout

    def zoo(self) -> Path:
        """In the named checkout. Or else in one that holds the config, or in the install."""
        spec = None if self._checkout else importlib.util.find_spec("detectron2")
        installed = [Path(place, "model_zoo") for place in (spec and spec.submodule_search_locations) or ()]
        for home in [self._checkout] if self._checkout else [*self._path.resolve().parents, *installed]:
            if (home / "configs" / "common" / "models").is_dir():
                return home / "configs"
        lack = f"{self._checkout} has no configs/common" if self._checkout else "detectron2 is not installed"
        raise FileNotFoundError(f"it reads detectron2's own configs, but {lack}. Name a checkout with --detectron2")

    def sections(self, path: Path) -> dict[str, Any]:
        kinds = dict, DictConfig, ListConfig
        return {k: v for k, v in self._run(path).items() if isinstance(v, kinds) and not k.startswith("_")}

    def _run(self, path: Path) -> dict[str, Any]:
        def load(name: str, _: Any = None, __: Any = None, wanted: Any = (), level: int = 0) -> Any:
            first = name.partition(".")[0]
            if level:
                values = self._run(Path(f"{path.parent.joinpath(*['..'] * (level - 1), *name.split('.'))}.py"))
                dicts = {k: DictConfig(values[k], flags=_OBJECTS) for k in wanted if isinstance(values.get(k), dict)}
                return types.SimpleNamespace(**values | dicts)
            if first in sys.stdlib_module_names or first in ("omegaconf", "numpy"):
                return __import__(name, fromlist=wanted)
            return _Name(name if wanted else first, self)

        values = {"__builtins__": vars(builtins) | {"__import__": load}, "__file__": str(path)}
        exec(compile(read_text(path), path, "exec"), values)
        return values
