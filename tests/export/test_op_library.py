"""The op library's functions and modules: scripted, compiled, exported, and built into engines."""

import copy

import onnx
import pytest
import torch
from support.commands import assert_builds, each_kind_of_plugin
from support.models import head_inputs, random_targets, small_head
from support.null_cuda import assert_stays_on_the_gpu
from support.onnx_models import run_session, session
from support.op_inputs.tensors import random_boxes
from torch import nn

from roihead import ops
from roihead._table import deployable_ops
from roihead.export import attach_fallbacks, export_onnx
from roihead.head import BoxLayers
from roihead.structures.metadata import ONNX_KEY, Metadata


class FixedShapes(nn.Module):
    def __init__(self):
        super().__init__()
        self.pools = nn.ModuleList(
            [
                ops.RoIAlign((2, 3), 0.5, 2, mode="avg"),
                ops.RoIAlign((2, 3), 0.5, 2, mode="max"),
                ops.RoIPool(2, 0.5),
                ops.PSRoIAlign(2, 0.5, -1),
                ops.PSRoIPool(2, 0.5),
                ops.RoIAlignAvg(2, 3, 0.5),
                ops.RoICrop(3, 0.5),
                ops.PrRoIPool(2, 0.5),
            ]
        )
        self.deformable = ops.DeformConv2d(8, 4, (1, 2), dilation=(1, 2), padding=(0, 1), groups=2)

    def forward(self, maps, rois, scores):
        pooled = []
        for pool in self.pools:
            pooled.append(pool(maps, rois).flatten(1))
        rotated = torch.cat([rois[:, 1:], scores[:, None]], dim=1)
        index = rois[:, 0].long()
        deformed = self.deformable(maps, maps[:, :4])
        offset = rois[:, 1:].reshape(-1, 2, 1, 2).sin()
        pooled.append(ops.deform_roi_pool(deformed, rois, offset, (1, 2), 0.5).flatten(1))
        pooled.append(ops.roi_align_rotated(maps, [rotated], 2, False, True, 0.5).flatten(1))
        pooled.append(
            ops.affine_crop(maps, ops.invert_affine(ops.similarity_matrix(rois[:, 1:] / 9)), index, 2).flatten(1)
        )
        keep, count = ops.padded_nms(rois[:, 1:], scores, 0.2)
        by_image, _ = ops.padded_nms(rois[:, 1:], scores, 0.2, index)
        keep_rotated, _ = ops.padded_nms_rotated(rotated, scores, 0.1, False, True)
        return (
            torch.cat(pooled, dim=1),
            keep,
            count,
            by_image,
            keep_rotated,
            ops.box_iou_rotated(rotated, rotated, False, True),
        )


class DataDependentShapes(nn.Module):
    def forward(self, maps, rois, scores):
        rotated = torch.cat([rois[:, 1:], scores[:, None]], dim=1)
        return (
            ops.nms(rois[:, 1:], scores, 0.2),
            ops.batched_nms(rois[:, 1:], scores, rois[:, 0], 0.2),
            ops.nms_rotated(rotated, scores, 0.1, False, True),
        )


def inputs(boxes, height, width):
    rois = torch.cat([torch.randint(2, (boxes, 1)), random_boxes(boxes, 2 * height, 2 * width, smallest=6)], dim=1)
    return torch.randn(2, 8, height, width), rois, torch.rand(boxes)


def export(module, route, path):
    names = ["maps", "rois", "scores"]
    axes = [{2: "height", 3: "width"}, {0: "proposals"}, {0: "proposals"}]
    options = {"dynamic_shapes": axes} if route == "default" else {"dynamic_axes": dict(zip(names, axes, strict=True))}
    module = torch.jit.script(module.eval()) if route == "scripted" else module.eval()
    torch.onnx.export(
        module,
        inputs(9, 10, 12),
        path,
        input_names=names,
        opset_version=18,
        dynamo=route == "default",
        verbose=False,
        **options,
    )
    model = onnx.load(path)
    attach_fallbacks(model)
    onnx.helper.set_model_props(model, {ONNX_KEY: Metadata("head", 8, 1).to_json()})  # for the engine's profile
    onnx.save(model, path)
    return model


@pytest.mark.parametrize("module_class", [FixedShapes, DataDependentShapes])
@pytest.mark.parametrize("route", ["default", "traced", "scripted"])
def test_exports_for_other_sizes(module_class, route, tmp_path):
    module = module_class().requires_grad_(False)
    model = export(module, route, tmp_path / "m.onnx")
    example = inputs(19, 13, 7)
    for library in (True, False):
        loaded = session(model, library)
        torch.testing.assert_close(
            run_session(loaded, example[-len(loaded.get_inputs()) :]), list(module(*example)), rtol=1e-4, atol=1e-4
        )


@pytest.mark.parametrize("module_class", [FixedShapes, DataDependentShapes])
def test_compiles_whole(module_class):
    module = module_class()
    example = inputs(9, 10, 12)
    torch.testing.assert_close(torch.compile(module, fullgraph=True, backend="aot_eager")(*example), module(*example))


def test_builds_into_an_engine(tmp_path):
    nodes = {node.op_type for node in export(FixedShapes(), "default", tmp_path / "m.onnx").graph.node}
    head_ops = {"detections", "proposals", "valid_rows", "keypoints", "paste_masks", "paste_binary_masks"}
    head_ops |= {"resize_frames", "multiclass_nms", "quantised_roi_align"}
    head_ops |= {"oriented_roi_align", "oriented_detections", "oriented_proposals"}
    assert {op.name for op in deployable_ops()} - nodes == head_ops
    for plugins in ("python", "cpp"):
        assert_builds(tmp_path / "m.onnx", plugins)


@pytest.fixture(scope="module", params=["attention", "mean"])
def relation_head(request, tmp_path_factory):
    torch.manual_seed(0)
    pool = ops.RoIAlignAvg(3, 3, 0.25) if request.param == "attention" else ops.RoIPool(3, 0.25)
    head = small_head(relation=ops.Relation(32, request.param, 4, 8, 16), box_pool=pool, box_head=BoxLayers(72, 32))
    path = tmp_path_factory.mktemp("relation") / "head.onnx"
    export_onnx(head if request.param == "attention" else torch.jit.script(head), path)
    return head, path


@pytest.mark.parametrize("shapes", [{"counts": [30, 0, 7]}, {"counts": [0], "rows": 0}])
def test_a_head_with_relations_exports(relation_head, shapes):
    head, path = relation_head
    features, *rest = head_inputs(**shapes)
    loaded = session(path, library=True)
    feed = dict(zip(["features_0", "features_1"], features, strict=True))
    feed |= dict(zip(["proposals", "proposal_count", "image_sizes"], rest, strict=True))
    outputs = run_session(loaded, [feed[value.name] for value in loaded.get_inputs()])
    with torch.no_grad():
        torch.testing.assert_close(outputs, head.detect_tensors(features, *rest), rtol=1e-3, atol=1e-3)


@each_kind_of_plugin
def test_a_head_with_relations_builds(relation_head, plugins):
    assert_builds(relation_head[1], plugins, op="detections")


def test_a_head_with_relations_stays_on_the_gpu(relation_head):
    assert_stays_on_the_gpu(relation_head[1])


def test_a_head_with_relations_trains_and_keeps_images_apart(relation_head):
    head, _ = relation_head
    features, *rest = head_inputs()
    targets = random_targets()
    with torch.no_grad():
        alone = head([level[1:] for level in features], *(tensor[1:] for tensor in rest))
        torch.testing.assert_close(alone["scores"], head(features, *rest)["scores"][1:])
    scripted = torch.jit.script(copy.deepcopy(head).train())
    optimiser = torch.optim.Adam(scripted.relation.parameters(), 0.01)
    losses = []
    for _ in range(30):
        optimiser.zero_grad()
        losses.append(sum(scripted(features, *rest, targets).values()))
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] / 2
