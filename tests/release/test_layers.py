"""Imports and includes run one way, as docs/architecture.md says."""

import ast
import importlib.util
import re
from pathlib import Path

import pytest
from support.commands import assert_succeeded, python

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
LAYERS_OF_PUBLIC_NAMES = {
    "Detections": "structures",
    "RoIHead": "head",
    "build_detector": "detector",
    "convert": "converters",
    "evaluate": "evaluation",
    "save": "models",
    "train": "training",
}
ENTRY_POINTS = ("roihead/__init__.py", "roihead/__main__.py")


def layer_of(module):
    name = [*module.split("."), ""][1]
    return name if name in LAYERS else LAYERS_OF_PUBLIC_NAMES.get(name, "base")


def roihead_imports(source, package):
    """Returns the full name of everything that a source file imports from roihead."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    return [name for name in names if name.split(".")[0] == "roihead"]


def upward_imports(source, package):
    """No other layer imports the reference implementations either, since the tests judge the kernels by them."""
    layer = layer_of(package)
    allowed = set(LAYERS[LAYERS.index(layer) :]) - {"reference"} | {layer}
    names = roihead_imports(source, package)
    # The methods of `Detections` that draw or convert import `data` on first use.
    for node in ast.parse(source).body:
        if layer == "structures" and isinstance(node, ast.ClassDef) and node.name == "Detections":
            for name in roihead_imports(ast.unparse(node), package):
                if layer_of(name) == "data":
                    names.remove(name)
    return [name for name in names if layer_of(name) not in allowed]


def private_imports(source, package):
    """The base modules, such as `_files`, are private to roihead and open to all its folders."""
    foreign = [name for name in roihead_imports(source, package) if layer_of(name) != layer_of(package)]
    return [name for name in foreign if any(part.startswith("_") for part in name.split(".")[2:])]


def source_files():
    """Yields each file's path from the root, its text and its package."""
    for path in sorted([*ROOT.glob("roihead/**/*.py"), *ROOT.glob("export/**/*.py")]):
        relative = path.relative_to(ROOT)
        package = ".".join(relative.parent.parts)
        yield str(relative), path.read_text(), package if package.startswith("roihead") else f"roihead.{package}"


@pytest.mark.parametrize("find_faults", [upward_imports, private_imports])
def test_python_imports(find_faults):
    faults = {path: find_faults(text, package) for path, text, package in source_files() if path not in ENTRY_POINTS}
    assert len(faults) > 100
    assert {path: names for path, names in faults.items() if names} == {}


@pytest.mark.parametrize(
    "source", ["from ..head import box", "from .. import RoIHead", "import roihead.export", "from .. import reference"]
)
def test_an_upward_import_would_be_found(source):
    assert upward_imports(source, "roihead.ops")


@pytest.mark.parametrize("source", ["from ..ops._library import load", "from ..ops.pooling import _check"])
def test_a_private_import_would_be_found(source):
    assert private_imports(source, "roihead.head")


def test_every_folder_has_its_place_in_the_order_that_the_docs_give():
    folders = {path.parent.name for path in ROOT.glob("roihead/*/__init__.py")} | {"export"}
    assert folders == set(LAYERS) - {"base"}
    documented = re.findall(r"^\| `(?:roihead/)?(\w+)/` ", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    assert [name for name in documented if name in LAYERS] == LAYERS[:-1]


def test_deployment_and_planning_import_no_torch():
    modules = ["roihead.training.config", "roihead.training.planning", "roihead.upgrades"]
    for path, _, package in source_files():
        if layer_of(package) in ("cli", "evaluation", "inference", "data", "structures"):
            modules.append(f"{package}.{Path(path).stem}".removesuffix(".__init__"))
    modules.remove("roihead.inference.runners.aoti")  # an AOTInductor package runs in torch
    assert_succeeded(python("\n".join(f"import {module}" for module in modules), without=["torch"]))


def test_kernels_include_no_host_and_no_adapter():
    sources = [path.read_text() for path in ROOT.glob("roihead/csrc/kernels/**/*.*")]
    included = {name for source in sources for name in re.findall(r'#include [<"](.+)[>"]', source)}
    system = {"immintrin.h", "arm_neon.h", "sanitizer/asan_interface.h", "sys/mman.h"}
    system |= {"cuda_runtime.h", "cuda_fp16.h", "cuda_bf16.h"}
    assert "kernels/op.h" in included
    assert {name for name in included if not re.fullmatch(r"kernels/.+|[a-z_]+", name)} <= system
