"""torchvision's full-size detectors at 800 by 1344, with random weights.

Near-ties reorder rows, so each op gets torchvision's own inputs and rows are matched as sets.
"""

import copy

import onnx
import pytest
import torch
from support import plain_cascade
from support.commands import assert_builds, assert_succeeded, each_kind_of_plugin, roihead
from support.compare import share_matched
from support.models import random_targets, take_every_box
from support.null_cuda import assert_stays_on_the_gpu
from support.onnx_models import predictor_for, run_session, session
from support.op_inputs.tensors import random_boxes
from torchvision.models import get_model

from roihead import RoIHead, convert, ops
from roihead.export import export_onnx
from roihead.head import Sampler
from roihead.head.branches.mask import select_class_masks

pytestmark = pytest.mark.full_size


@pytest.fixture(
    scope="module",
    params=[
        "fasterrcnn_resnet50_fpn",
        "maskrcnn_resnet50_fpn",
        "maskrcnn_resnet50_fpn_v2",
        "keypointrcnn_resnet50_fpn",
    ],
)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def image():
    torch.manual_seed(0)
    return torch.nn.functional.interpolate(torch.rand(1, 3, 40, 60), (800, 1333), mode="bilinear")[0]


def box_features(model, image):
    heads = model.roi_heads
    boxes = [random_boxes(20, 200, 200, smallest=16)]
    features = model.backbone.eval()(model.transform([image])[0].tensors[:, :, :256, :256])
    return heads.box_head(heads.box_roi_pool(features, boxes, [(256, 256)]))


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
        classifier = model.roi_heads.box_predictor.cls_score
        if classifier.out_features > 2:  # which would otherwise score all classes under the threshold
            classifier.weight *= (
                1.5 / classifier.weight.norm(dim=1).mean() / box_features(model, image).square().mean().sqrt()
            )
    return model.eval()


@pytest.fixture(scope="module")
def stages(model, image):
    """The inputs and the output of each of torchvision's stages."""
    calls = {}
    modules = dict(model.named_modules())
    paths = [
        "",
        "rpn",
        "rpn.head",
        "roi_heads",
        *(f"roi_heads.{child}" for child, _ in model.roi_heads.named_children()),
    ]
    hooks = [
        modules[path].register_forward_hook(lambda _, inputs, output, path=path: calls.update({path: (inputs, output)}))
        for path in paths
    ]
    with torch.no_grad():
        model([image])
    for hook in hooks:
        hook.remove()
    assert calls["rpn"][0][0].tensors.shape == (1, 3, 800, 1344)
    assert len(calls[""][1][0]["boxes"]) == 100
    return calls


def crop(image):
    return image[:, :640, :427]


@pytest.fixture(scope="module")
def detections_in_crop(model, image):
    with torch.no_grad():
        return model([crop(image)])[0]


@pytest.fixture(scope="module")
def onnx_path(name, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp(name)
    torch.save(model.state_dict(), folder / "weights.pth")
    assert_succeeded(roihead("export", name, "--weights", folder / "weights.pth", "-o", folder / "m.onnx"))
    return folder / "m.onnx"


def assert_mostly_matched(detections, expected, what):
    share = share_matched(detections["boxes"], expected["boxes"], 0.05, detections["labels"], expected["labels"])
    print(f"\n{what}: {share:.0%} of the detections match")
    assert share >= 0.95


def test_stage_by_stage(model, stages):
    converted = convert(model)
    sizes = torch.tensor([[800, 1333]])
    (images, _, _), ([proposals], _) = stages["rpn"]
    ours, _, count = ops.select_proposals(images.tensors, sizes, *stages["rpn.head"][1], converted.rpn.cell_anchors)
    assert count.tolist() == [len(proposals)]
    assert share_matched(ours[0, : len(proposals)], proposals, 0.01) == 1

    (features, _, _), expected = stages["roi_heads.box_roi_pool"]
    pooled = converted.roi_heads.box_roi_pool(list(features.values()), proposals, torch.zeros(len(proposals)).int())
    torch.testing.assert_close(pooled, expected, rtol=1e-5, atol=1e-5 * expected.abs().max())

    logits, deltas = stages["roi_heads.box_predictor"][1]
    thresholds = torch.tensor([[0.05], [0.5]])
    detections = ops.select_detections(proposals[None], count, sizes, logits[None], deltas[None], *thresholds)
    [expected] = stages[""][1]
    assert share_matched(detections.boxes[0], expected["boxes"], 0.01, detections.labels[0], expected["labels"]) == 1

    boxes = expected["boxes"]
    heads = converted.roi_heads
    for branch in ("mask", "keypoint"):
        if f"{branch}s" not in expected:
            continue
        reference = stages[f"roi_heads.{branch}_roi_pool"][1]
        pooled = getattr(heads, f"{branch}_roi_pool")(list(features.values()), boxes, torch.zeros(len(boxes)).int())
        torch.testing.assert_close(pooled, reference, rtol=1e-5, atol=1e-5 * reference.abs().max())
    if "masks" in expected:
        masks = select_class_masks(stages["roi_heads.mask_predictor"][1], expected["labels"]).sigmoid()
        torch.testing.assert_close(ops.paste_masks(masks, boxes, (800, 1333))[:, None], expected["masks"])
    if "keypoints" in expected:
        keypoints = ops.decode_keypoints(stages["roi_heads.keypoint_predictor"][1], boxes)
        torch.testing.assert_close(keypoints[..., 2], expected["keypoints_scores"], rtol=1e-4, atol=1e-5)
        distances = (keypoints - expected["keypoints"])[..., :2].abs().amax(2)
        same = distances < 0.01  # a flat peak may round to its neighbour
        print(f"\n{same.float().mean():.1%} of the keypoints are on the same pixel")
        assert same.float().mean() > 0.99


def test_losses(model, image):
    source = take_every_box(copy.deepcopy(model)).train()
    source.rpn._post_nms_top_n["training"] = 200
    source.transform.min_size = (800,)  # the keypoint model would draw one of several
    targets = random_targets([3], (800, 1333), classes=2, keypoints=17)
    with torch.no_grad():
        torch.testing.assert_close(
            torch.jit.script(convert(source))([image], targets)[0], source([image], targets), rtol=1e-3, atol=0
        )


def test_scripted_end_to_end(model, image, stages):
    with torch.no_grad():
        assert_mostly_matched(torch.jit.script(convert(model))([image])[1][0], stages[""][1][0], "scripted")


def test_the_file_is_valid_and_has_no_control_flow(onnx_path):
    proto = onnx.load(onnx_path)
    onnx.checker.check_model(proto, full_check=True)
    assert not {node.op_type for node in proto.graph.node} & {"If", "Loop", "NonZero", "NonMaxSuppression"}


@pytest.mark.parametrize("library", [True, False])
def test_onnx_end_to_end(onnx_path, image, stages, detections_in_crop, library):
    predictor = predictor_for(onnx_path, library)
    [expected] = stages[""][1]
    has_branch = "masks" in expected or "keypoints" in expected  # which takes seconds for each image
    batch_sizes = [1] if has_branch else [1, 3, 8]
    for batch_size in batch_sizes:
        assert_mostly_matched(predictor([image] * batch_size)[-1], expected, f"ONNX, batch {batch_size}")
    assert_mostly_matched(predictor([crop(image)])[0], detections_in_crop, "ONNX, another size")


@each_kind_of_plugin
def test_builds_an_engine(onnx_path, plugins):
    assert assert_builds(onnx_path, plugins).stat().st_size > 10**8


def test_stays_on_the_gpu(onnx_path):
    assert_stays_on_the_gpu(onnx_path)


def test_a_three_stage_cascade(tmp_path):
    head = RoIHead(256, 91, cascade=True, sampler=Sampler(2000, 1.0)).eval()
    size = (800, 1344)
    for stage in (head, *head.cascade):
        stage.box_predictor.cls_score.weight.data *= 80
        stage.box_predictor.bbox_pred.weight.data *= 300
    features = [torch.randn(1, 256, size[0] // stride, size[1] // stride) for stride in (4, 8, 16, 32)]
    boxes = random_boxes(1000, *size, smallest=16)
    targets = random_targets([9], size, classes=91)
    rest = boxes[None], torch.tensor([1000], dtype=torch.int32), torch.tensor([size], dtype=torch.int32)
    with torch.no_grad():
        expected = plain_cascade.losses(head, features, [boxes], size, targets)
        torch.testing.assert_close(torch.jit.script(head)(features, *rest, targets), expected, rtol=1e-3, atol=0)
        [expected] = plain_cascade.detections(head, features, [boxes], size)
        assert_mostly_matched(plain_cascade.unpadded(head(features, *rest))[0], expected, "cascade")
    export_onnx(head, tmp_path / "m.onnx")
    for library in (True, False):
        outputs = dict(
            zip(head.output_names, run_session(session(tmp_path / "m.onnx", library), [*features, *rest]), strict=True)
        )
        assert_mostly_matched(plain_cascade.unpadded(outputs)[0], expected, "cascade in ONNX Runtime")
    for plugins in ("cpp", "python"):
        assert_builds(tmp_path / "m.onnx", plugins)
