"""torchvision's full-size detectors at 800 by 1344, with random weights.

Near-ties reorder rows, so each op gets torchvision's own inputs and rows are matched as sets.
"""

import onnx
import pytest
import torch
from roihead.export import Predictor
from support.commands import assert_builds, assert_succeeded, each_kind_of_plugin, roihead
from support.compare import share_matched
from support.onnx_models import session
from torchvision.models import get_model

from roihead import convert, ops

pytestmark = pytest.mark.full_size


@pytest.fixture(scope="module", params=["fasterrcnn_resnet50_fpn"])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def image():
    torch.manual_seed(0)
    return torch.nn.functional.interpolate(torch.rand(1, 3, 40, 60), (800, 1333), mode="bilinear")[0]


@pytest.fixture(scope="module")
def model(name, image):
    """Its BatchNorm statistics come from one image, so that activations have the size of a trained model's."""
    torch.manual_seed(0)
    model = get_model(name, weights_backbone=None).eval()
    for layer in model.backbone.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.backbone.train()(model.transform([image])[0].tensors)
        model.roi_heads.box_predictor.cls_score.weight *= 8
    return model.eval()


@pytest.fixture(scope="module")
def stages(model, image):
    """The inputs and the output of each of torchvision's stages."""
    seen, modules = {}, dict(model.named_modules())
    paths = [
        "",
        "rpn",
        "rpn.head",
        "roi_heads",
        *(f"roi_heads.{child}" for child, _ in model.roi_heads.named_children()),
    ]
    hooks = [
        modules[path].register_forward_hook(lambda _, inputs, output, path=path: seen.update({path: (inputs, output)}))
        for path in paths
    ]
    with torch.no_grad():
        model([image])
    for hook in hooks:
        hook.remove()
    assert seen["rpn"][0][0].tensors.shape == (1, 3, 800, 1344)
    assert len(seen[""][1][0]["boxes"]) == 100
    return seen


@pytest.fixture(scope="module")
def onnx_path(name, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp(name)
    torch.save(model.state_dict(), folder / "weights.pth")
    assert_succeeded(roihead("export", name, "--weights", folder / "weights.pth", "-o", folder / "m.onnx"))
    return folder / "m.onnx"


def assert_mostly_matched(found, expected, what):
    share = share_matched(found["boxes"], expected["boxes"], 0.05, found["labels"], expected["labels"])
    print(f"\n{what}: {share:.0%} of the detections match")
    assert share >= 0.95


def test_stage_by_stage(model, stages):
    converted, sizes = convert(model), torch.tensor([[800, 1333]])
    (images, _, _), ([proposals], _) = stages["rpn"]
    ours, _, count = ops.select_proposals(images.tensors, sizes, *stages["rpn.head"][1], converted.rpn.cell_anchors)
    assert count.tolist() == [len(proposals)]
    assert share_matched(ours[0, : len(proposals)], proposals, 0.01) == 1

    (features, _, _), expected = stages["roi_heads.box_roi_pool"]
    pooled = converted.roi_heads.box_roi_pool(list(features.values()), proposals, torch.zeros(len(proposals)).int())
    torch.testing.assert_close(pooled, expected, rtol=1e-5, atol=1e-5 * expected.abs().max())

    logits, deltas = stages["roi_heads.box_predictor"][1]
    thresholds = torch.tensor([[0.05], [0.5]])
    found = ops.select_detections(proposals[None], count, sizes, logits[None], deltas[None], *thresholds)
    [expected] = stages[""][1]
    assert share_matched(found.boxes[0], expected["boxes"], 0.01, found.labels[0], expected["labels"]) == 1


def test_scripted_end_to_end(model, image, stages):
    with torch.no_grad():
        assert_mostly_matched(torch.jit.script(convert(model))([image])[1][0], stages[""][1][0], "scripted")


def test_the_file_is_valid_and_has_no_control_flow(onnx_path):
    proto = onnx.load(onnx_path)
    onnx.checker.check_model(proto, full_check=True)
    assert not {node.op_type for node in proto.graph.node} & {"If", "Loop", "NonZero", "NonMaxSuppression"}


@pytest.mark.parametrize("library", [True, False])
def test_onnx_end_to_end(model, onnx_path, image, stages, library):
    predictor = Predictor(onnx_path)
    predictor._runner._session = session(onnx_path, library)
    for batch in (1, 3, 8):
        assert_mostly_matched(predictor([image] * batch)[-1], stages[""][1][0], f"ONNX, batch {batch}")
    other = [image[:, :640, :427]]
    with torch.no_grad():
        assert_mostly_matched(predictor(other)[0], model(other)[0], "ONNX, another size")


@each_kind_of_plugin
def test_builds_an_engine(onnx_path, plugins):
    assert assert_builds(onnx_path, plugins).stat().st_size > 10**8
