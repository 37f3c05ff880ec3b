"""Trains on real images, and prints each figure beside its bound. Exits with 1 if a bound is missed.

Each result is stored as soon as it is measured, so the same command goes on where it stopped. Delete the output folder
to measure again.
"""

import argparse
import functools
import json
import math
import os
import re
import runpy
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import roihead
from roihead._files import atomic_write
from roihead.export import export_onnx, load_model

from . import tuning
from .attributes import nuclei_with_areas, tubes_with_sides
from .paths import ROOT, SUPPORT, shared_folder

BASELINE = "timm:resnet18.a1_in1k"  # the default of roihead 0.1, which trained it in float32
BASELINE_AP = {"bccd": {"bbox": 0.602}, "nuclei": {"bbox": 0.574, "segm": 0.600}}
MIN_NANO_MASK_AP = 0.57
MIN_MEDIUM_GAIN = 0.02
MAX_SHARE_OF_BASELINE_TIME = 0.4
# What torchvision's small detectors reach, as in docs/performance.md.
TORCHVISION_AP = {"bccd": {"bbox": 0.581}, "nuclei": {"bbox": 0.558, "segm": 0.489}}
SEED_TOLERANCE = 0.02  # by how much the AP of one run may differ from another's
MAX_MINUTES = 30
MIN_DEEP_AP = 0.45
MIN_GAIN_ON_LONG_OBJECTS = 0.03
MIN_DRONE_AP = 0.40
MIN_GAIN_ON_DRONE = 0.10
SHORT_BASELINE_DRONE_AP = 0.20  # after 250 steps at a size of 352
MIN_KEYPOINT_AP = 0.95
MAX_MASK_AP_LOSS = 0.03  # from going on with a mix in which other classes have only boxes
MIN_CELL_AP = 0.2  # 300 steps, half of them on nuclei, were measured at 0.25
MIN_SIDE_ACCURACY = 0.9
MIN_EXPLAINED_VARIANCE = 0.8


class Figure(NamedTuple):
    name: str
    value: float
    low: float = -math.inf
    high: float = math.inf

    def is_met(self) -> bool:
        return self.low < self.value < self.high

    def describe(self) -> str:
        limits = []
        if self.low > -math.inf:
            limits.append(f"above {self.low:.4g}")
        if self.high < math.inf:
            limits.append(f"below {self.high:.4g}")
        text = f"{self.name}: {self.value:.4f}"
        if limits:
            verdict = "met" if self.is_met() else "MISSED"
            text += f" (must be {' and '.join(limits)}: {verdict})"
        return text


@dataclass(frozen=True)
class Workspace:
    """Where the runs go. `steps` replaces the length of every run, for a rehearsal."""

    folder: Path
    steps: int | None = None

    def train(
        self, name: str, data: Path, steps: int | None = None, model: str = BASELINE, **options: Any
    ) -> dict[str, float]:
        """Starts or resumes the run of this name, and returns its AP in torch."""
        return roihead.train(data, self.folder / name, model=model, steps=self.steps or steps, resume=True, **options)

    def onnx_file(self, name: str) -> Path:
        return self.folder / name / "model.onnx"

    def figures_file(self, name: str) -> Path:
        return self.folder / f"{name}.json"

    def cleared_path(self, name: str) -> Path:
        """Deletes what an earlier attempt left under this name, and returns its path."""
        shutil.rmtree(self.folder / name, ignore_errors=True)
        return self.folder / name


def _dataset(name: str) -> Path:
    return shared_folder() / "data" / name


def _support(module: str, function: str) -> Any:
    """Returns a function of tests/support, which is not a package that can be imported from here."""
    return runpy.run_path(str(SUPPORT / f"{module}.py"))[function]


def baseline(workspace: Workspace, name: str) -> list[Figure]:
    """The baseline must beat torchvision's detector on the same backbone. It is timed, so it never resumes."""
    workspace.cleared_path(name)
    start = time.monotonic()
    cpu_start = time.process_time()
    workspace.train(name, _dataset(name), amp="float32", workers=0)
    cpu_minutes = (time.process_time() - cpu_start) / 60
    ap = roihead.evaluate(workspace.onnx_file(name), _dataset(name))["ap"]
    minutes = (time.monotonic() - start) / 60
    figures = [Figure(f"{iou_type} AP", ap[iou_type], low=peer) for iou_type, peer in TORCHVISION_AP[name].items()]
    return [*figures, Figure("minutes", minutes, high=MAX_MINUTES), Figure("CPU minutes", cpu_minutes)]


def designed_model(workspace: Workspace, model: str, data: str) -> list[Figure]:
    """A designed model must reach its APs by the default recipe. It is timed, so it never resumes."""
    name = f"{model}-{data}"
    workspace.cleared_path(name)
    start = time.process_time()
    workspace.train(name, _dataset(data), model=model, workers=0)
    cpu_minutes = (time.process_time() - start) / 60
    ap = roihead.evaluate(workspace.onnx_file(name), _dataset(data))["ap"]
    bounds = {
        "nano": {"segm": MIN_NANO_MASK_AP},
        "small": BASELINE_AP[data],
        "medium": {"bbox": BASELINE_AP[data]["bbox"] + MIN_MEDIUM_GAIN},
    }[model]
    figures = [Figure(f"{iou_type} AP", value, low=bounds.get(iou_type, -math.inf)) for iou_type, value in ap.items()]
    figures.append(Figure("CPU minutes", cpu_minutes))
    if model == "small":
        baseline_figures = {figure.name: figure.value for figure in figures_of(data, workspace)}
        share = cpu_minutes / baseline_figures["CPU minutes"]
        figures.append(Figure("share of the baseline's CPU time", share, high=MAX_SHARE_OF_BASELINE_TIME))
    return figures


def small_on_tubes(workspace: Workspace) -> list[Figure]:
    """A short run of the default model must find the two ends of the tubes."""
    workspace.train("small-tubes", _dataset("tubes"), steps=300, model="small")
    ap = roihead.evaluate(workspace.onnx_file("small-tubes"), _dataset("tubes"))["ap"]
    return [Figure("bbox AP", ap["bbox"]), Figure("keypoints AP", ap["keypoints"], low=MIN_KEYPOINT_AP)]


def small_on_drone(workspace: Workspace) -> list[Figure]:
    """A short run of the default model on shrunk images must find the cars as well as the baseline's does."""
    workspace.train("small-drone", _dataset("drone"), steps=250, model="small", size=352, oriented=True)
    ap = roihead.evaluate(workspace.onnx_file("small-drone"), _dataset("drone"), oriented=True)["ap"]
    return [Figure("rotated AP", ap["bbox"], low=SHORT_BASELINE_DRONE_AP)]


def tuned_stock_detector(workspace: Workspace) -> list[Figure]:
    """`export --tune` must speed up a detector of COCO's shape, and keep its AP."""
    return [Figure(*row) for row in tuning.measure(workspace.folder / "tuning", workspace.steps)]


def example_recipe(workspace: Workspace, max_objects: int | None = None) -> list[Figure]:
    """examples/train.py must reach what torchvision does by the same recipe."""
    checkpoint = workspace.folder / ("example-padded.pth" if max_objects else "example.pth")
    command = [sys.executable, str(ROOT / "examples" / "train.py"), str(_dataset("nuclei")), "-o", str(checkpoint)]
    command += ["--model", f"{SUPPORT / 'recipe.py'}:nuclei_from_imagenet"]
    if max_objects:
        command += ["--max-objects", str(max_objects)]
    if workspace.steps:
        command += ["--steps", str(workspace.steps)]
    if checkpoint.exists():
        command.append("--resume")
    environment = os.environ | {"ROIHEAD_SHARED": str(shared_folder())}
    printed = dict(re.findall(r"(\w+) AP ([\d.]+)", subprocess.check_output(command, env=environment, text=True)))
    figures = []
    for word, iou_type in (("box", "bbox"), ("mask", "segm")):
        peer = TORCHVISION_AP["nuclei"][iou_type]
        ap = float(printed.get(word, 0))  # it prints no mask AP for a model that finds nothing
        figures.append(Figure(f"{iou_type} AP", ap, peer - SEED_TOLERANCE, peer + SEED_TOLERANCE))
    return figures


def deep_images(workspace: Workspace, change: str) -> list[Figure]:
    """A short run must find nuclei that show only in the low bits, or only in one band."""
    data = workspace.cleared_path(f"{change}-data")
    data.mkdir()
    _support("mosaics", "deep_copy")(_dataset("nuclei"), data, _support("recipe", change))
    workspace.train(change, data, steps=250, size=256)
    ap = roihead.evaluate(workspace.onnx_file(change), data)["ap"]
    return [Figure(f"{iou_type} AP", value, low=MIN_DEEP_AP) for iou_type, value in ap.items()]


def keypoints(workspace: Workspace) -> list[Figure]:
    """The baseline must find the two ends of the tubes."""
    workspace.train("tubes", _dataset("tubes"))
    ap = roihead.evaluate(workspace.onnx_file("tubes"), _dataset("tubes"))["ap"]
    return [Figure("bbox AP", ap["bbox"]), Figure("keypoints AP", ap["keypoints"], low=MIN_KEYPOINT_AP)]


def tube_sides(workspace: Workspace) -> list[Figure]:
    """The exported model must tell the side that a tube's head is on, although half of its images were flipped."""
    data = tubes_with_sides(_dataset("tubes"), workspace.cleared_path("sides-data"))
    workspace.train("sides", data, steps=300, attributes=["side"])
    score = roihead.evaluate(workspace.onnx_file("sides"), data)["attributes"]["side"]
    return [Figure("accuracy", score["accuracy"] or 0, low=MIN_SIDE_ACCURACY), Figure("missed tubes", score["missed"])]


def nucleus_areas(workspace: Workspace) -> list[Figure]:
    """The exported model must give a nucleus's area in the pixels of the original image."""
    data = nuclei_with_areas(_dataset("nuclei"), workspace.cleared_path("areas-data"))
    workspace.train("areas", data, steps=400, size=256, attributes=["pixels"])
    score = roihead.evaluate(workspace.onnx_file("areas"), data)["attributes"]["pixels"]
    return [Figure("explained variance", score["explained_variance"] or 0, low=MIN_EXPLAINED_VARIANCE)]


def partial_labels(workspace: Workspace) -> list[Figure]:
    """A model of the nuclei must keep its masks while it learns blood cells, which have only boxes."""
    nuclei = _dataset("nuclei")
    mix = _merge_coco([nuclei, _dataset("bccd")], workspace.cleared_path("mix-data"))
    workspace.train("before-mix", nuclei, steps=300, size=320)
    workspace.train("mix", mix, steps=300, size=320, weights=str(workspace.folder / "before-mix" / "checkpoint.pth"))
    before = roihead.evaluate(workspace.onnx_file("before-mix"), nuclei)["ap"]["segm"]
    after = roihead.evaluate(workspace.onnx_file("mix"), nuclei)["ap"]["segm"]
    cells = roihead.evaluate(workspace.onnx_file("mix"), _dataset("bccd"))["ap"]["bbox"]
    return [
        Figure("the nuclei's segm AP before", before),
        Figure("the nuclei's segm AP after", after, low=before - MAX_MASK_AP_LOSS),
        Figure("the cells' bbox AP", cells, low=MIN_CELL_AP),
    ]


def _merge_coco(sources: Sequence[Path], folder: Path) -> Path:
    """Writes one data set with the images and classes of all `sources` into a new folder, and returns that."""
    (folder / "images").mkdir(parents=True)
    for split in ("train.json", "val.json"):
        merged: dict[str, list[dict[str, Any]]] = {"images": [], "categories": [], "annotations": []}
        for source in sources:
            coco = json.loads((source / split).read_text())
            new_ids = {}
            for table in ("images", "categories"):
                new_ids[table] = {row["id"]: id for id, row in enumerate(coco[table], start=len(merged[table]) + 1)}
                merged[table] += [row | {"id": new_ids[table][row["id"]]} for row in coco[table]]
            for row in coco["annotations"]:
                row["id"] = len(merged["annotations"]) + 1
                row["image_id"] = new_ids["images"][row["image_id"]]
                row["category_id"] = new_ids["categories"][row["category_id"]]
                merged["annotations"].append(row)
            for image in coco["images"]:
                shutil.copy(source / "images" / image["file_name"], folder / "images")
        (folder / split).write_text(json.dumps(merged))
    return folder


def oriented_drone(workspace: Workspace) -> list[Figure]:
    return _oriented_against_upright(workspace, "drone", _dataset("drone"), MIN_GAIN_ON_DRONE, MIN_DRONE_AP)


def oriented_stretched_nuclei(workspace: Workspace) -> list[Figure]:
    data = _support("mosaics", "stretched_copy")(_dataset("nuclei"), workspace.cleared_path("stretched-data"))
    return _oriented_against_upright(workspace, "stretched", data, MIN_GAIN_ON_LONG_OBJECTS)


def _oriented_against_upright(
    workspace: Workspace, name: str, data: Path, min_gain: float, min_ap: float = -math.inf
) -> list[Figure]:
    """Compares the two by rotated AP. The oriented model must also keep its AP when it is exported."""

    def rotated_ap(path: Path) -> float:
        return float(roihead.evaluate(path, data, oriented=True)["ap"]["bbox"])

    workspace.train(name, data)
    upright = rotated_ap(workspace.onnx_file(name))
    in_torch = workspace.train(f"{name}-oriented", data, oriented=True)["bbox"]
    path = workspace.onnx_file(f"{name}-oriented")
    exported = rotated_ap(path)
    half_path = path.with_name("half.onnx")
    export_onnx(load_model(path.with_name("checkpoint.pth")), half_path, half=True)
    return [
        Figure("upright AP", upright),
        Figure("oriented AP in torch", in_torch, low=min_ap),
        Figure("oriented AP of the ONNX file", exported, in_torch - 0.002, in_torch + 0.002),
        Figure("oriented AP with --half", rotated_ap(half_path), in_torch - 0.005, in_torch + 0.005),
        Figure("oriented minus upright AP", exported - upright, low=min_gain),
    ]


MEASUREMENTS: dict[str, Callable[[Workspace], list[Figure]]] = {
    "bccd": functools.partial(baseline, name="bccd"),
    "nuclei": functools.partial(baseline, name="nuclei"),
    "nano-nuclei": functools.partial(designed_model, model="nano", data="nuclei"),
    "small-bccd": functools.partial(designed_model, model="small", data="bccd"),
    "small-nuclei": functools.partial(designed_model, model="small", data="nuclei"),
    "small-tubes": small_on_tubes,
    "small-drone": small_on_drone,
    "medium-bccd": functools.partial(designed_model, model="medium", data="bccd"),
    "medium-nuclei": functools.partial(designed_model, model="medium", data="nuclei"),
    "tuning": tuned_stock_detector,
    "example": example_recipe,
    "example-padded": functools.partial(example_recipe, max_objects=400),
    "low-bits": functools.partial(deep_images, change="in_the_low_bits"),
    "fifth-band": functools.partial(deep_images, change="in_the_fifth_band"),
    "tubes": keypoints,
    "sides": tube_sides,
    "areas": nucleus_areas,
    "partial-labels": partial_labels,
    "oriented": oriented_drone,
    "oriented-stretched": oriented_stretched_nuclei,
}


def figures_of(name: str, workspace: Workspace) -> list[Figure]:
    """Returns the stored figures of a measurement, which it takes first if there are none."""
    path = workspace.figures_file(name)
    if not path.exists():
        figures = MEASUREMENTS[name](workspace)
        with atomic_write(path) as draft:
            draft.write_text(json.dumps(figures))
    return [Figure(*fields) for fields in json.loads(path.read_text())]


def run(names: Sequence[str], workspace: Workspace) -> bool:
    """Measures those that have no stored result, prints all their figures, and returns whether each bound is met."""
    workspace.folder.mkdir(parents=True, exist_ok=True)
    lines = []
    all_met = True
    for name in names:
        path = workspace.figures_file(name)
        lines.append(f"{name}, as stored in {path}" if path.exists() else name)
        figures = figures_of(name, workspace)
        lines += [f"  {figure.describe()}" for figure in figures]
        all_met = all_met and all(figure.is_met() for figure in figures)
    print("\n".join(lines))  # last, so that it is not lost among what the runs print
    return all_met


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(MEASUREMENTS)}. By default all")
    parser.add_argument("-o", "--output", type=Path, default=ROOT / "build" / "accuracy")
    parser.add_argument("--steps", type=int, help="rehearse with runs of so many steps, in a folder of their own")
    arguments = parser.parse_args(argv)
    for name in arguments.names:
        if name not in MEASUREMENTS:
            parser.error(f"{name} is not one of {', '.join(MEASUREMENTS)}")
    if not _dataset("nuclei").is_dir():
        parser.error("set ROIHEAD_SHARED to the folder of real images and detectors")
    folder = arguments.output / f"{arguments.steps}-steps" if arguments.steps else arguments.output
    all_met = run(arguments.names or list(MEASUREMENTS), Workspace(folder, arguments.steps))
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
