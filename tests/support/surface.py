"""What users may rely on, as lines of text. Run it to add new lines to tests/release/surface.txt."""

import argparse
import importlib
import inspect
from pathlib import Path

import torch

from roihead import cli
from roihead._table import op_table
from roihead.detector import Detector

PINNED = Path(__file__).parents[1] / "release" / "surface.txt"
PACKAGES = ("roihead", "roihead.export", "roihead.head", "roihead.ops", "roihead.rotated")


def _parameters(name, function):
    """A line for each, so that a later one with a default is an addition."""
    parameters = [item for item in inspect.signature(function).parameters.values() if item.name not in ("self", "cls")]
    yield f"{name} needs ({', '.join(item.name for item in parameters if item.default is item.empty)})"
    for index, item in enumerate(parameters):
        if item.default is not item.empty:
            default = (
                "Preset()" if item.name == "preset" and item.default == type(item.default)() else repr(item.default)
            )
            yield f"{name} takes {item.name}={default}" + f" at {index}" * (item.kind != item.KEYWORD_ONLY)


def _methods(name, kind):
    for method, function in inspect.getmembers(kind, inspect.isfunction):
        is_public = method == "__call__" or (method[0] != "_" and method != "extra_repr")
        if is_public and function.__module__.startswith("roihead"):
            yield from _parameters(f"{name}.{method}", function)


def _python():
    for package in map(importlib.import_module, PACKAGES):
        for name, value in ((f"{package.__name__}.{name}", getattr(package, name)) for name in package.__all__):
            if not callable(value):
                yield name
            else:
                is_layer = inspect.isclass(value) and issubclass(value, torch.nn.Module)
                yield from _parameters(name, value.__init__ if is_layer else value)
            if inspect.isclass(value):
                yield from _methods(name, value)
    yield from _methods("roihead.convert()", Detector)


def _ops():
    for op in op_table().values():
        yield f"op {getattr(torch.ops.roihead, op.name).default._schema}"
        if op.deployable:
            ports = (", ".join(f"{port.name}: {port.role}" for port in side) for side in (op.inputs, op.outputs))
            yield f"node {op.name} version {op.version} ({') -> ('.join(ports)})"


def _flags():
    yield from (f"roihead {flag}" for action in cli._parser()._actions for flag in action.option_strings)
    [commands] = (action for action in cli._parser()._actions if isinstance(action, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        for index, action in enumerate(parser._actions):
            for flag in action.option_strings or [f"{action.metavar} at {index - 1}"]:
                default = f", default {action.default}" * (action.default not in (None, False, argparse.SUPPRESS))
                values = 1 if action.nargs is None else action.nargs
                required = ", required" * (action.required and values != "*")
                yield f"roihead {command} {flag}: {values} values{required}{default}"
                yield from (f"roihead {command} {flag} {choice}" for choice in action.choices or ())


def surface():
    return [*_python(), *_ops(), *_flags()]


def pinned():
    return PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in dict.fromkeys(pinned() + surface())))
