"""Masks, keypoints, cascades and custom branches, from a model to ONNX Runtime and an engine."""

import numpy as np
import onnx
import pytest
import torch
from pycocotools import mask as rle
from support.commands import assert_builds, each_kind_of_plugin
from support.compare import assert_same_detections
from support.models import full_head, head_inputs, random_images, tiny_keypoint_detector, tiny_mask_detector
from support.null_cuda import assert_stays_on_the_gpu
from support.onnx_models import run_session, session
from torch import nn

from roihead import ops
from roihead.export import Predictor, export_onnx
from roihead.structures.metadata import ONNX_KEY, Metadata


@pytest.fixture(scope="module", params=["eager", "scripted"])
def exported_head(request, tmp_path_factory):
    torch.manual_seed(0)
    head = full_head()
    path = tmp_path_factory.mktemp("head") / "head.onnx"
    export_onnx(torch.jit.script(head) if request.param == "scripted" else head, path)
    return head, path


@pytest.mark.parametrize("library", [True, False])
@pytest.mark.parametrize(
    "shapes", [{"counts": [30, 0, 1], "size": (64, 200)}, {"counts": [0]}, {"counts": [0], "rows": 0}]
)
def test_a_head_with_every_branch(exported_head, shapes, library):
    (head, path) = exported_head
    (features, *rest) = head_inputs(**shapes)
    loaded = session(path, library)
    outputs = dict(
        zip([value.name for value in loaded.get_outputs()], run_session(loaded, [*features, *rest]), strict=True)
    )
    with torch.no_grad():
        torch.testing.assert_close(outputs, head(features, *rest), rtol=1e-4, atol=1e-4)


@each_kind_of_plugin
def test_a_head_with_every_branch_builds(exported_head, plugins):
    assert_builds(exported_head[1], plugins)


def test_a_head_with_every_branch_stays_on_the_gpu(exported_head):
    assert_stays_on_the_gpu(exported_head[1])


@pytest.fixture(scope="module")
def both_branches(tmp_path_factory):
    model = tiny_mask_detector()
    other = tiny_keypoint_detector()
    for name in ("keypoint_roi_pool", "keypoint_head", "keypoint_predictor"):
        setattr(model.roi_heads, name, getattr(other.roi_heads, name))
    path = tmp_path_factory.mktemp("detector") / "m.onnx"
    export_onnx(model, path)
    return model, path


def test_predictor_gives_torchvisions_masks_and_keypoints(both_branches):
    (model, path) = both_branches
    images = random_images((70, 90), (131, 77))
    with torch.no_grad():
        assert_same_detections(Predictor(path)(images), model(images))


def test_a_detector_stays_on_the_gpu_unless_it_gathers_int32_by_gather_nd(both_branches, tmp_path):
    assert_stays_on_the_gpu(both_branches[1])
    model = onnx.load(both_branches[1])
    flat_labels = {node.output[0] for node in model.graph.node if "labels" in node.input}
    [(at, node)] = (
        (at, node)
        for at, node in enumerate(model.graph.node)
        if node.op_type == "Gather" and node.input[0] in flat_labels
    )
    node.op_type, index, node.input[1] = "GatherND", node.input[1], "column"
    del node.attribute[:]
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([1]), "last"))
    model.graph.node.insert(at, onnx.helper.make_node("Unsqueeze", ["wide", "last"], ["column"]))
    model.graph.node.insert(at, onnx.helper.make_node("Cast", [index], ["wide"], to=onnx.TensorProto.INT64))
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(AssertionError, match=r"on the CPU: .*GatherND"):
        assert_stays_on_the_gpu(tmp_path / "m.onnx")


def test_the_forms_of_masks_agree(both_branches):
    path = both_branches[1]
    images = random_images((70, 90))
    by_form = {form: Predictor(path, masks=form)(images)[0] for form in ("float", "bool", "rle", "unpasted")}
    probabilities = by_form["float"]["masks"]
    assert 0 < by_form["bool"]["masks"].mean() < 1
    np.testing.assert_array_equal(by_form["bool"]["masks"], probabilities >= 0.5, strict=True)
    np.testing.assert_array_equal(
        rle.decode(by_form["rle"]["masks"]).transpose(2, 0, 1), by_form["bool"]["masks"][:, 0]
    )
    small, boxes = (torch.from_numpy(by_form["unpasted"][name]) for name in ("masks", "boxes"))
    np.testing.assert_array_equal(ops.paste_masks(small[:, 0], boxes, (70, 90)), probabilities[:, 0])
    with pytest.raises(ValueError, match="masks must be one of float, bool, rle, polygons, labels, unpasted"):
        Predictor(path, masks="png")


class Paster(nn.Module):
    def forward(self, masks, boxes, images):
        size = images.size(2), images.size(3)
        return ops.paste_masks(masks, boxes, size), ops.paste_masks(masks, boxes, size, 0.5, aligned=True)


@pytest.fixture(scope="module", params=["default", "scripted"])
def paster(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("paste") / "m.onnx"
    names = ["masks", "boxes", "images"]
    axes = [{0: "proposals"}, {0: "proposals"}, {2: "height", 3: "width"}]
    inputs = torch.rand(3, 5, 5), torch.rand(3, 4), torch.rand(1, 3, 20, 30)
    if request.param == "default":
        torch.onnx.export(
            Paster().eval(), inputs, path, input_names=names, dynamic_shapes=axes, opset_version=18, verbose=False
        )
    else:
        dynamic_axes = dict(zip(names, axes, strict=True))
        torch.onnx.export(
            torch.jit.script(Paster()), inputs, path, input_names=names, dynamic_axes=dynamic_axes, dynamo=False
        )
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {ONNX_KEY: Metadata("head", 3, 1).to_json()})  # for the engine's profile
    onnx.save(model, path)
    return path


def test_pasting_follows_the_size_of_the_image(paster):
    inputs = torch.rand(2, 5, 5), torch.tensor([[1.0, 2, 30, 20], [5, 5, 9, 60]]), torch.rand(1, 3, 50, 41)
    torch.testing.assert_close(run_session(session(paster, library=True), inputs), list(Paster()(*inputs)))


@each_kind_of_plugin
def test_pasting_builds(paster, plugins):
    assert_builds(paster, plugins, op="paste_binary_masks")
