"""Inductor, AOTInductor and OpenVINO give the eager results."""

import copy
import sys

import onnx
import onnxruntime
import pytest
import torch
from support import cases
from support.commands import run
from support.compare import assert_same_detections
from support.models import full_head, head_inputs, random_images, tiny_mask_detector
from torch import nn

from roihead import ops
from roihead._table import op_table
from roihead.export import Predictor, export_onnx
from roihead.export.graph.lean_masks import LeanMaskPredictor, use_lean_masks

BATCHES = [[(40, 60)], [(70, 50), (33, 90), (64, 64)]]


def assert_matches_torch(predictor):
    for sizes in BATCHES:
        images = random_images(*sizes)
        with torch.no_grad():
            assert_same_detections(predictor(images), tiny_mask_detector()(images))


class EveryOp(nn.Module):
    """Each op of the table, with the attributes that have a default left out."""

    def __init__(self):
        super().__init__()
        self.calls = []
        inputs = []
        for op in op_table().values():
            function = getattr(torch.ops.roihead, op.name).default
            arguments = cases.arguments(op.name)
            if op.offers_channels_last:
                arguments["channels_last"] = False
            if "strides" in arguments:
                arguments["strides"] = [4, 8, 16]
            inputs.append({port.name: arguments.pop(port.name) for port in op.inputs})
            optional = {argument.name for argument in function._schema.arguments if argument.has_default_value()}
            self.calls.append((function, {name: value for name, value in arguments.items() if name not in optional}))
        self.inputs = tuple(inputs)

    def forward(self, *inputs):
        return [function(**tensors, **rest) for (function, rest), tensors in zip(self.calls, inputs, strict=True)]


class FewestArguments(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells = cases.arguments("proposals")["cell_anchors"]
        self.inputs = tuple(
            {port.name: cases.arguments(op)[port.name] for port in op_table()[op].inputs}
            for op in ("proposals", "pyramid_roi_align", "detections")
        )

    def forward(self, rpn, pool, head):
        images, sizes, maps = rpn.values()
        half = len(maps) // 2
        return [
            *ops.select_proposals(images, sizes, maps[:half], maps[half:], self.cells),
            ops.pyramid_roi_align(pool["features"][:1], pool["boxes"], pool["image_index"], [2, 2], [0.5], []),
            *ops.select_detections(*head.values()),
        ]


@pytest.mark.full_size
@pytest.mark.parametrize("module_class", [EveryOp, FewestArguments])
@pytest.mark.parametrize("ahead_of_time", [False, True])
@torch.no_grad()
def test_inductor_runs_every_op(module_class, ahead_of_time, tmp_path):
    module = module_class()
    if ahead_of_time:
        program = torch.export.export(module, module.inputs)
        path = str(tmp_path / "m.pt2")
        compiled = torch._inductor.aoti_load_package(
            torch._inductor.aoti_compile_and_package(program, package_path=path)
        )
    else:
        compiled = torch.compile(module, fullgraph=True)
    torch.testing.assert_close(compiled(*module.inputs), module(*module.inputs), equal_nan=True)


@pytest.mark.full_size
def test_a_package_runs_any_batch_and_size(aoti_package):
    assert_matches_torch(Predictor(aoti_package))


def test_a_package_that_cannot_be_written_or_read_is_named(tmp_path):
    source = "support.models:tiny_mask_detector"
    assert ".pt2" in run("export", source, "--aoti", "-o", tmp_path / "m.onnx")[2]
    assert "none of the flags" in run("export", source, "--aoti", "--half", "-o", tmp_path / "m.pt2")[2]
    (tmp_path / "m.pt2").write_text("cut short")
    with pytest.raises(ValueError, match="Export it again"):
        Predictor(tmp_path / "m.pt2")


@pytest.mark.full_size
def test_openvino_runs_a_standard_file(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)
    openvino = pytest.importorskip("openvino", reason="needs OpenVINO")
    path = tmp_path / "m.onnx"
    export_onnx(tiny_mask_detector(), path, standard=True)
    model = onnx.load(path)
    onnx.checker.check_model(model)
    assert {entry.domain for entry in model.opset_import} == {""}
    assert len(model.functions) == 0
    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})

    def run_in_openvino(session, outputs, inputs):
        results = compiled(dict(inputs))
        return [results[name] for name in outputs]

    # Predictor prepares the images and reads the results, and OpenVINO runs the file in between.
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", run_in_openvino)
    assert_matches_torch(Predictor(path, provider="cpu"))


@torch.no_grad()
def test_the_lean_mask_predictor_gives_the_same_masks_as_the_original():
    head = full_head().eval()
    inputs = head_inputs()
    lean = copy.deepcopy(head)
    use_lean_masks(lean)
    assert isinstance(lean.mask_predictor, LeanMaskPredictor)
    torch.testing.assert_close(lean(*inputs), head(*inputs))
    head.mask_predictor.register_forward_hook(lambda _, inputs, output: -output)
    use_lean_masks(head)
    assert not isinstance(head.mask_predictor, LeanMaskPredictor)
