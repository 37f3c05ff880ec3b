"""Imports and includes run one way."""

import ast
import importlib.util
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Each may import those after it. "base" stands for roihead's top-level modules.
LAYERS = [
    "cli",
    "training",
    "export",
    "evaluation",
    "inference",
    "models",
    "converters",
    "detector",
    "head",
    "ops",
    "reference",
    "data",
    "structures",
    "base",
]


def layer_of(module):
    part = [*module.split("."), ""][1]
    return {"RoIHead": "head", "convert": "converters"}.get(part, part if part in LAYERS else "base")


def imported(source, package):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            home = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{home}.{alias.name}" for alias in node.names)


def wrong_way(source, package):
    """No layer imports the twins either, since they are the tests' oracle."""
    own = layer_of(package)
    allowed = {own, *LAYERS[LAYERS.index(own) :]} - ({"reference"} - {own})
    ours = [name for name in imported(source, package) if name.split(".")[0] == "roihead"]
    return [name for name in ours if layer_of(name) not in allowed]


def test_python_imports_run_one_way():
    found = {}
    for path in {*ROOT.glob("roihead/**/*.py"), *ROOT.glob("export/**/*.py")} - {ROOT / "roihead/__init__.py"}:
        package = ".".join(dict.fromkeys(["roihead", *path.parent.relative_to(ROOT).parts]))
        found[str(path)] = wrong_way(path.read_text(), package)
    assert len(found) > 50
    assert found.pop(str(ROOT / "roihead/__main__.py")) == ["roihead.cli.main"]  # it only starts the command
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source", ["from ..head import box", "from .. import RoIHead", "import roihead.export", "from .. import reference"]
)
def test_a_wrong_import_would_be_found(source):
    assert wrong_way(source, "roihead.ops")


def test_kernels_include_no_host_and_no_adapter():
    sources = [path.read_text() for path in ROOT.glob("roihead/csrc/kernels/**/*.*")]
    included = {name for source in sources for name in re.findall(r'#include [<"](.+)[>"]', source)}
    system = {"immintrin.h", "arm_neon.h", "sanitizer/asan_interface.h", "sys/mman.h"}
    system |= {"cuda_runtime.h", "cuda_fp16.h", "cuda_bf16.h"}
    assert "kernels/op.h" in included
    assert {name for name in included if not re.fullmatch(r"kernels/.+|[a-z_]+", name)} <= system
