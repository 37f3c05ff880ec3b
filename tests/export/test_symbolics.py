"""A user's own `torch.onnx.export` call, with either exporter."""

import onnx
import pytest
import torch
from support import cases
from support.models import head_inputs, small_head
from support.onnx_models import run_session, session
from torch import nn

from roihead._table import op_table
from roihead.export import attach_fallbacks
from roihead.ops import MultiScaleRoIAlign


def export(module, inputs, folder, route):
    module = module.eval()
    if route == "scripted":
        module = torch.jit.script(module)
    elif route == "program":
        module = torch.export.export(module, inputs)
    torch.onnx.export(
        module, inputs, folder / "m.onnx", dynamo=route in ("default", "program"), opset_version=18, verbose=False
    )
    return onnx.load(folder / "m.onnx")


def assert_runs_with_and_without_the_library(model, inputs, expected):
    cases.assert_agree(run_session(session(model, library=True), inputs), expected)
    attach_fallbacks(model)
    onnx.checker.check_model(model)
    cases.assert_agree(run_session(session(model, library=False), inputs), expected)


class OneOp(nn.Module):
    def __init__(self, op, values):
        super().__init__()
        self.op = op_table()[op]
        self.values = values

    def forward(self, *tensors):
        last = len(self.op.inputs) - 1
        grouped = (*tensors[:last], list(tensors[last:])) if self.op.inputs[last].is_list else tensors
        channels_last = [False] if self.op.offers_channels_last else []
        return getattr(torch.ops.roihead, self.op.name)(*grouped, *self.values, *channels_last)


@cases.each_op(deployable=True)
@pytest.mark.parametrize("route", ["default", "traced"])
def test_each_op_is_one_node(op, route, tmp_path):
    tensors, values = cases.split(op, cases.arguments(op))
    tensors = tuple(tensor.long() if tensor.dtype == torch.int32 else tensor for tensor in tensors)
    module = OneOp(op, values)
    model = export(module, tensors, tmp_path, route)
    assert [(node.domain, node.op_type) for node in model.graph.node if node.op_type != "Cast"] == [("roihead", op)]
    assert_runs_with_and_without_the_library(model, tensors, cases.as_list(module(*tensors)))


class Pooler(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.pool = MultiScaleRoIAlign(["fine", "coarse"], 3, 2, canonical_scale=100, **options)

    def forward(self, fine, coarse, first, second):
        return self.pool({"fine": fine, "coarse": coarse}, [first, second], [(128, 160), (128, 160)]).flatten(1) * 2


@pytest.mark.parametrize("route", ["default", "program", "traced", "scripted"])
def test_the_pooler_module(route, tmp_path):
    features, proposals, _, _ = head_inputs()
    inputs = (*features, proposals[0].clone(), proposals[1, :7].clone())
    model = export(Pooler(strides=(4, 8) if route == "scripted" else None), inputs, tmp_path, route)
    assert_runs_with_and_without_the_library(model, inputs, [Pooler()(*inputs)])


class Stage(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = small_head()

    def forward(self, fine, coarse, proposals, count, sizes):
        detections = self.head([fine, coarse], proposals, count, sizes)
        return detections["boxes"], detections["labels"]


@pytest.mark.parametrize("route", ["default", "traced", "scripted"])
def test_a_head_inside_the_users_module(route, tmp_path):
    module = Stage()
    features, *rest = head_inputs()
    inputs = (*features, *rest)
    assert_runs_with_and_without_the_library(export(module, inputs, tmp_path, route), inputs, module(*inputs))
