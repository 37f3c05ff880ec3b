"""The commands run with only the packages that docs/install.md lists under "Without torch"."""

import importlib.metadata
import json
import re
from pathlib import Path

import onnx
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support.commands import assert_succeeded, roihead
from support.datasets import NAMES, written
from support.stored import RELEASE

PAGE = Path(__file__).parents[2] / "docs" / "install.md"
DETECTOR = RELEASE / "format_1" / "detector.onnx"


def packages_on_the_page():
    """Returns those that are installed after roihead itself. The ones before it only build it."""
    section = PAGE.read_text().split("## Without torch")[1].split("\n## ")[0]
    after_roihead = section.split("--no-deps")[1]
    return [name for line in re.findall(r"^pip install ([^#\n]+)", after_roihead, re.M) for name in line.split()]


def with_dependencies(packages):
    closure = set()
    waiting = list(packages)
    while waiting:
        name = canonicalize_name(waiting.pop())
        if name in closure:
            continue
        closure.add(name)
        try:
            requirements = importlib.metadata.requires(name) or []
        except importlib.metadata.PackageNotFoundError:  # such as onnxruntime, where its GPU build stands in
            continue
        for requirement in map(Requirement, requirements):
            if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
                waiting.append(requirement.name)
    return closure


@pytest.fixture(scope="module")
def other_modules():
    """The installed modules that a reader who follows the page would lack."""
    allowed = with_dependencies(packages_on_the_page()) | {"roihead", "onnxruntime-gpu"}
    modules = []
    for module, packages in importlib.metadata.packages_distributions().items():
        if not any(canonicalize_name(package) in allowed for package in packages):
            modules.append(module)
    assert {"torch", "pytest"} <= set(modules)
    return modules


@pytest.mark.parametrize("layout", ["plain COCO", "YOLO"])
def test_eval(layout, other_modules, tmp_path):
    data = written(tmp_path / "data", layout)
    model = with_class_names(tmp_path / "m.onnx")
    assert_succeeded(roihead("eval", model, data, "-o", tmp_path / "out", without=other_modules))
    assert json.loads((tmp_path / "out" / "report.json").read_text())["ap"].keys() == {"bbox", "segm"}
    assert (tmp_path / "out" / "precision_recall.png").is_file()


@pytest.mark.parametrize("flags", [[], ["--tile", 48]])
def test_detect(flags, other_modules, tmp_path):
    images = written(tmp_path / "data", "YOLO") / "images" / "val"
    outputs = "--draw-thresh", 0, "--save", "geojson", "labels", "csv", "dota", "-o", tmp_path / "out"
    outputs += "--save", "coco", "yolo", "voc", "labelme"
    assert_succeeded(roihead("detect", DETECTOR, images, *flags, *outputs, without=other_modules))
    assert json.loads((tmp_path / "out" / "results.json").read_text())
    assert len(list((tmp_path / "out" / "pictures").iterdir())) == 4


def test_inspect(other_modules, tmp_path):
    data = written(tmp_path / "data", "YOLO")
    result = roihead("inspect", data, "--json", "-o", tmp_path / "out", without=other_modules)
    assert_succeeded(result)
    assert json.loads(result.stdout)["plan"]["masks"]
    assert (tmp_path / "out" / "labels.png").is_file()


def with_class_names(path):
    """Writes the stored detector with the names of the data's classes."""
    model = onnx.load(DETECTOR)
    metadata = json.loads(model.metadata_props[0].value) | {"class_names": ["background", *NAMES, "other"]}
    onnx.helper.set_model_props(model, {"roihead": json.dumps(metadata)})
    onnx.save(model, path)
    return path
