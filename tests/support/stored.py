"""Writes the files of the current format, with their outputs, into a new folder of tests/release.

Run it once for each format version. The files then never change, since they stand for those that users hold.
With a name as its argument, it adds a file of that name for the ops that have none yet.
"""

import dataclasses
import io
import sys
import zipfile
from pathlib import Path

import torch
from support.designs import write_pins

import roihead
from roihead._table import deployable_ops
from roihead.export import export_onnx
from roihead.export.graph.torchscript import export_torchscript
from roihead.models.adapting import adapt_to_dataset
from roihead.models.spec import SPEC_KEY, ModelSpec
from roihead.structures.metadata import sidecar_path
from roihead.upgrades import FORMAT_VERSION

from . import cases, op_inputs
from .commands import assert_builds
from .models import full_head, head_inputs, random_targets, tiny_mask_detector
from .onnx_models import one_node_model
from .plugins import PythonPlugin, fields_of
from .runs import upright_detector

RELEASE = Path(__file__).parents[1] / "release"
FACTORY = "support.models:tiny_mask_detector"
NAMES = ["nothing", "cat", "dog", "caf\N{LATIN SMALL LETTER E WITH ACUTE}"]


def _drop_source_paths(path):
    """TorchScript keeps them for its error messages."""
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old, zipfile.ZipFile(path, "w") as new:
        for entry in old.infolist():
            if not entry.filename.endswith(".debug_pkl"):
                new.writestr(entry, old.read(entry))


def _detector(folder):
    model, image = tiny_mask_detector(box_detections_per_img=5), torch.randint(256, (24, 32, 3), dtype=torch.uint8)
    own = roihead.convert(model)
    torch.save({"model": own.state_dict(), "class_names": NAMES, "roihead_format": 1}, folder / "checkpoint.pth")
    export_torchscript(own, folder / "detector.pt", NAMES)
    export_onnx(own, folder / "detector.onnx", class_names=NAMES)
    engine = assert_builds(folder / "detector.onnx", "python")
    sidecar_path(engine).rename(folder / "sidecar.json")
    engine.unlink()  # a plan suits one version of TensorRT. Our part of it is the plugins' fields
    return {"image": image, "detections": model([image.permute(2, 0, 1) / 255])}


def _head(folder):
    head, size = full_head(detections_per_img=4), (32, 40)
    inputs, targets = head_inputs((6, 3), 6, size), random_targets(size=size)
    torch.save(head.state_dict(), folder / "head.pth")
    export_torchscript(head, folder / "head.pt", None)
    return {"inputs": inputs, "targets": targets, "outputs": head(*inputs), "losses": head(*inputs, targets)}


def _op(op):
    given = op_inputs.CASES[op][0](**op_inputs.CHANGING_SHAPES[op][1])
    given = cases.map_tensors(torch.Tensor.contiguous, cases.as_deployed(op, given, features=()))
    tensors, values = cases.split(op, given)
    fields = PythonPlugin.create(op, fields_of(op, given)).fields()
    return {
        "inputs": [tensor.clone() for tensor in tensors],
        "onnx": torch.tensor(list(one_node_model(op, tensors, values).SerializeToString()), dtype=torch.uint8),
        "fields": {name: torch.from_numpy(array) for name, array in fields.items()},
        "outputs": cases.run_reference(op, given),
        "gpu_outputs": cases.run_reference(op, given, on_gpu=True),
    }


@torch.no_grad()
def write(folder):
    folder.mkdir()
    torch.manual_seed(0)
    ops = {op.name: _op(op.name) for op in deployable_ops()}
    torch.save({"detector": _detector(folder), "head": _head(folder), "ops": ops}, folder / "expected.pth")
    for path in folder.glob("*.pt"):
        _drop_source_paths(path)


def add_new_ops(folder, name):
    torch.manual_seed(0)
    stored = {*torch.load(folder / "expected.pth")["ops"], *(op for p in folder.glob("ops_*") for op in torch.load(p))}
    with open(folder / f"ops_{name}.pth", "xb") as file:
        torch.save({op.name: _op(op.name) for op in deployable_ops() if op.name not in stored}, file)


@torch.no_grad()
def write_format_2(folder):
    """A detector with bands and a range, an oriented one, and the checkpoints of their runs."""
    folder.mkdir()
    plan = ModelSpec(
        FACTORY, ["cat", "dog"], True, 0, [0.5, 1, 2], 100, None, None, bands=[5, 1], value_range=[100, 4100]
    )
    plan = dataclasses.replace(plan, mean=[0.5, 0.4], std=[0.2, 0.3])
    torch.manual_seed(0)
    model, image = (
        adapt_to_dataset(tiny_mask_detector(), plan).eval(),
        torch.randint(4096, (24, 32, 5)).to(torch.uint16),
    )
    stored = {"model": model.state_dict(), "roihead_format": 2, SPEC_KEY: dataclasses.asdict(plan)}
    torch.save(stored, folder / "checkpoint.pth")
    export_onnx(model, folder / "detector.onnx", class_names=plan.names_by_label(model))
    [found] = model([((image.float()[:, :, [4, 0]] - 100) / 4000).clamp(0, 1).permute(2, 0, 1)])
    torch.save(
        {"image": image, "detections": {name: value[:5].clone() for name, value in found.items()}},
        folder / "expected.pth",
    )
    write_oriented(folder)


@torch.no_grad()
def write_oriented(folder):
    plan = ModelSpec("support.runs:upright_detector", ["cat"], False, 0, [0.5, 1, 2], 5, None, None, oriented=True)
    torch.manual_seed(0)
    model, image = adapt_to_dataset(upright_detector(), plan).eval(), torch.rand(3, 24, 32)
    expected = {name: value[:5].clone() for name, value in model([image])[0].items()}
    stored = {"model": model.state_dict(), "roihead_format": 2, SPEC_KEY: dataclasses.asdict(plan)}
    torch.save(stored | {"image": image, "detections": expected}, folder / "oriented.pth")
    export_onnx(model, folder / "oriented.onnx", fallback=False)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        add_new_ops(RELEASE / "format_1", sys.argv[1])
    else:
        {1: write, 2: write_format_2, 3: write_pins}[FORMAT_VERSION](RELEASE / f"format_{FORMAT_VERSION}")
