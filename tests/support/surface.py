"""What users may rely on, as lines of text: what the docs show, and the schemas that stored files use.

Run it to add the new lines to tests/release/surface.txt.
"""

import argparse
import importlib
import inspect
import re
from pathlib import Path
from typing import NamedTuple

import torch

from roihead import cli
from roihead._table import op_table
from roihead.detector import Detector

ROOT = Path(__file__).parents[2]
PINNED = ROOT / "tests" / "release" / "surface.txt"
PACKAGES = ("roihead", "roihead.export", "roihead.head", "roihead.ops", "roihead.rotated", "roihead.structures")
PAGES_FOR_CONTRIBUTORS = ("architecture.md", "testing.md")


class Fact(NamedTuple):
    line: str
    words: tuple[str, ...]  # it is a promise if the docs show all of these


def documented_words(root=ROOT):
    """Returns the names and flags within the code of the user docs."""
    pages = [root / "README.md", *(page for page in root.glob("docs/*.md") if page.name not in PAGES_FOR_CONTRIBUTORS)]
    text = "\n".join(page.read_text() for page in pages)
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    return set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", code)) | set(re.findall(r"\w+", code))


def signature_facts(name, function, words):
    """An optional argument has its own line, so that a later one is an addition."""
    parameters = [item for item in inspect.signature(function).parameters.values() if item.name not in ("self", "cls")]
    required = [item.name for item in parameters if item.default is item.empty]
    yield Fact(f"{name} needs ({', '.join(required)})", words)
    for index, item in enumerate(parameters):
        if item.default is item.empty:
            continue
        is_default_preset = item.name == "preset" and item.default == type(item.default)()
        line = f"{name} takes {item.name}={'Preset()' if is_default_preset else repr(item.default)}"
        if item.kind != item.KEYWORD_ONLY:
            line += f" at {index}"
        yield Fact(line, (*words, item.name))


def method_facts(name, cls, words):
    for method, function in inspect.getmembers(cls, inspect.isfunction):
        if not function.__module__.startswith("roihead"):
            continue
        if method in ("__call__", "forward"):
            yield from signature_facts(f"{name}.{method}", function, words)
        elif not method.startswith("_"):
            yield from signature_facts(f"{name}.{method}", function, (*words, method))


def python_facts():
    for package in map(importlib.import_module, PACKAGES):
        for word in package.__all__:
            name = f"{package.__name__}.{word}"
            value = getattr(package, word)
            is_layer = inspect.isclass(value) and issubclass(value, torch.nn.Module)
            if callable(value):
                yield from signature_facts(name, value.__init__ if is_layer else value, (word,))
            else:
                yield Fact(name, (word,))
            if inspect.isclass(value):
                yield from method_facts(name, value, (word,))
    yield from method_facts("roihead.convert()", Detector, ())


def schema_facts():
    """TorchScript files hold calls of the ops, and ONNX files and engines hold the nodes."""
    for op in op_table().values():
        yield Fact(f"op {getattr(torch.ops.roihead, op.name).default._schema}", ())
        if op.deployable:
            inputs = ", ".join(f"{port.name}: {port.role}" for port in op.inputs)
            outputs = ", ".join(f"{port.name}: {port.role}" for port in op.outputs)
            yield Fact(f"node {op.name} version {op.version} ({inputs}) -> ({outputs})", ())


def flag_facts():
    [commands] = [action for action in cli.make_parser()._actions if isinstance(action, argparse._SubParsersAction)]
    for command, parser in commands.choices.items():
        for index, action in enumerate(parser._actions):
            count = 1 if action.nargs is None else action.nargs
            details = f"{count} values"
            if action.required and count != "*":
                details += ", required"
            if action.default not in (None, False, argparse.SUPPRESS):
                details += f", default {action.default}"
            if not action.option_strings:
                yield Fact(f"roihead {command} {action.metavar} at {index - 1}: {details}", ())
            for flag in action.option_strings:
                yield Fact(f"roihead {command} {flag}: {details}", (flag,))
                for choice in action.choices or ():
                    yield Fact(f"roihead {command} {flag} {choice}", (flag, choice))


def all_facts():
    return [*python_facts(), *schema_facts(), *flag_facts()]


def promised_lines():
    words = documented_words()
    return [fact.line for fact in all_facts() if words.issuperset(fact.words)]


def pinned_lines():
    return PINNED.read_text().splitlines()


if __name__ == "__main__":
    lines = dict.fromkeys(pinned_lines() + promised_lines())
    PINNED.write_text("".join(f"{line}\n" for line in lines))
