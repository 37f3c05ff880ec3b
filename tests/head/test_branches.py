"""The mask, keypoint, cascade and custom branches of a bare head."""

import pytest
import torch
from support.compare import assert_same_detections
from support.models import full_head, head_inputs, random_targets, step, to_device

from roihead import RoIHead
from roihead.head import BoxPredictor, Branch, MaskPredictor, MaskScoring, Sampler, SeesawClassifier
from roihead.ops import Preset, PyramidRoIAlign


@pytest.mark.not_emulated
def test_scripted_exported_and_compiled_infer_as_eager(device):
    head = full_head().to(device)
    inputs = head_inputs((30, 1), device=device)
    with torch.no_grad():
        expected = head(*inputs)
        assert [expected[name].shape[2:] for name in ("masks", "keypoints", "size")] == [(8, 8), (3, 3), (2,)]
        count = expected["count"][1]
        assert 0 < count < 20
        assert not any(expected[name][1, count:].any() for name in ("masks", "keypoints", "size"))
        torch.testing.assert_close(torch.jit.script(head)(*inputs), expected)
        torch.testing.assert_close(torch.export.export(head, inputs).module()(*inputs), expected)
        compiled = torch.compile(head, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(compiled(*inputs), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.not_emulated
@pytest.mark.parametrize("route", ["script", "compile", "deterministic", "eval"])
def test_every_route_trains_as_eager(route, device):
    head = full_head(sampler=Sampler(12)).to(device).train()
    inputs = head_inputs(device=device)
    targets = to_device(random_targets(), device)
    expected = step(head, inputs, targets)
    assert len(expected[0]) == 9
    assert step(head, inputs, targets, seed=1)[0]["loss_classifier"] != expected[0]["loss_classifier"]
    if route == "script":
        head = torch.jit.script(head)
    elif route == "compile":
        head = torch.compile(head, backend="aot_eager")
    torch.use_deterministic_algorithms(route == "deterministic")
    try:
        for _ in range(3):  # TorchScript optimises a graph after its first calls
            torch.testing.assert_close(
                step(head.train(route != "eval"), inputs, targets), expected, rtol=1e-3, atol=1e-4
            )
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.not_emulated
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("script", [False, True])
def test_autocast_stays_close_to_fp32(dtype, script, device):
    head = full_head(cascade=False).to(device)
    features, *rest = head_inputs(device=device)
    targets = to_device(random_targets(), device)
    expected, _ = step(head, (features, *rest), targets)
    head = torch.jit.script(head) if script else head
    with torch.autocast(device.type, dtype):
        losses, grads = step(head, ([level.to(dtype) for level in features], *rest), targets)
        detections = head([level.to(dtype) for level in features], *rest)
    torch.testing.assert_close(losses, expected, rtol=0.03, atol=0.01)
    assert all(grad.isfinite().all() for grad in grads)
    assert {detections[name].dtype for name in ("boxes", "scores", "masks", "keypoints")} == {torch.float32}


@pytest.mark.parametrize("proposals", [(30, 12), (0, 0)])
def test_with_no_objects_every_branch_gives_zero_gradients(proposals, device):
    head = full_head().to(device).train()
    losses, grads = step(head, head_inputs(proposals, device=device), to_device(random_targets((0, 0)), device))
    for name, loss in losses.items():
        trains_on_background = "classifier" in name and any(proposals)
        assert (loss != 0) == trains_on_background
    for (name, _), grad in zip(head.named_parameters(), grads[2:], strict=True):
        assert grad.isfinite().all()
        assert name.startswith(("box", "cascade")) or not grad.any()


def test_instance_layers_see_only_real_rows():
    head = full_head()
    inputs = head_inputs((2, 0))
    rows = []
    for layers in (head.mask_head, head.keypoint_head):
        layers.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    count = int(head(*inputs)["count"].sum())
    head(inputs[0], inputs[1], torch.zeros(2, dtype=torch.int32), inputs[3], random_targets())
    assert rows == [count, count, 5, 5]
    assert count < 20


@pytest.mark.may_skip
def test_a_cascade_equals_a_plain_one():
    pytest.importorskip("torchvision", reason="needs torchvision")
    from support import plain_cascade

    head = RoIHead(8, 4, (4, 8), cascade=True, sampler=Sampler(1000, 1.0))
    for stage in (head, *head.cascade):
        stage.box_predictor.cls_score.weight.data *= 50
        stage.box_predictor.bbox_pred.weight.data *= 500
    inputs = head_inputs((300, 120), 300)
    targets = random_targets()
    features = [level.requires_grad_() for level in inputs[0]]
    boxes = [inputs[1][0], inputs[1][1, :120]]
    expected = plain_cascade.losses(head, features, boxes, (128, 160), targets)
    grads = torch.autograd.grad(sum(expected.values()), [*features, *head.parameters()])
    assert all(loss > 0 for loss in expected.values())
    losses, our_grads = step(torch.jit.script(head), inputs, targets)
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)
    # By norm, since a refined box that rounds differently can flip one unit's ReLU.
    assert max((ours - theirs).norm() / theirs.norm() for ours, theirs in zip(our_grads, grads, strict=True)) < 2e-3
    with torch.no_grad():
        detections = plain_cascade.unpadded(head(*inputs))
        assert_same_detections(detections, plain_cascade.detections(head, features, boxes, (128, 160)))


def total_of_targets(logits, targets, samples):
    return logits.sum() * 0 + targets.sum()


def test_a_function_serves_as_a_loss_and_the_preset_rounds_its_targets():
    target = {"boxes": torch.tensor([[0.0, 0, 16, 16]]), "labels": torch.tensor([1]), "masks": torch.zeros(1, 32, 32)}
    target["masks"][:, :, :11] = 255  # five of the eight columns of the target, and half of the sixth
    totals = []
    for binary in (False, True):
        head = full_head(mask_loss=total_of_targets, preset=Preset(aligned=True, binary_mask_targets=binary))
        totals.append(head(*head_inputs([0]), [random_targets([1])[0] | target])["loss_mask"].item())
    assert totals == pytest.approx([5.5 * 8, 6 * 8])


def test_a_few_arguments_make_torchvisions_layers():
    detection = pytest.importorskip("torchvision.models.detection", reason="needs torchvision")
    for name, options in (("maskrcnn", {"masks": True}), ("keypointrcnn", {"num_keypoints": 17})):
        theirs = getattr(detection, f"{name}_resnet50_fpn")(weights_backbone=None, num_classes=3).roi_heads
        ours = RoIHead(256, 3, **options)
        ours.load_state_dict(theirs.state_dict())
        pooled = torch.randn(2, 256, 14, 14)
        branch = name.removesuffix("rcnn")
        outputs = [getattr(h, f"{branch}_predictor")(getattr(h, f"{branch}_head")(pooled)) for h in (ours, theirs)]
        torch.testing.assert_close(*outputs)


class RecordsClasses(Branch):
    def set_classes(self, labels):
        self.labels = labels


@pytest.mark.parametrize(("background_last", "num_labels"), [(False, 7), (True, 6)])
def test_each_part_follows_a_new_class_count(background_last, num_labels):
    head = RoIHead(
        8,
        4,
        (4, 8),
        masks=True,
        cascade=True,
        classifier=SeesawClassifier(4, class_weights=[1, 2, 3, 4]),
        branches={"scoring": MaskScoring(8, 4, (4, 8), width=2, hidden=2), "recorder": RecordsClasses({})},
        preset=Preset(background_last=background_last),
    )
    head.set_classes(7)
    for stage in (head, *head.cascade):
        assert stage.box_predictor.cls_score.out_features == len(stage.classifier.seen) == 7
        assert stage.box_predictor.bbox_pred.out_features == 4  # still class-agnostic
        assert stage.classifier.class_weights is None
    assert head.mask_predictor.mask_fcn_logits.out_channels == num_labels
    assert head.branches["scoring"].predictor.out_features == num_labels
    assert head.branches["recorder"].labels == num_labels


def test_a_new_predictor_changes_the_class_count():
    head = full_head(cascade=False)
    head.box_predictor = BoxPredictor(32, 2)
    with pytest.raises(ValueError, match="Labels run from 1 to 1"):
        head(*head_inputs(), random_targets())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"masks": torch.zeros(3, 9, 9)}, r"image 1 has 2 boxes, but 'masks' of shape \[3, 9, 9\]"),
        ({"masks": torch.zeros(2, 1, 9, 9)}, r"'masks' of image 1 must have shape \[N, _, _\]"),
        ({"masks": torch.zeros(2)}, "'masks' of image 1 must have shape"),
        ({"keypoints": torch.zeros(2, 17, 3)}, r"'keypoints' of image 1 must have shape \[N, 3, 3\]"),
        ({"size": torch.zeros(1, 2)}, "image 1 has 2 boxes, but 'size'"),
        ({"masks": None}, "the target of image 1 has no 'masks'"),
    ],
)
def test_bad_targets_are_named(change, message):
    targets = random_targets()
    targets[1] = {name: value for name, value in (targets[1] | change).items() if value is not None}
    with pytest.raises(ValueError, match=message):
        full_head()(*head_inputs(), targets)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"branches": {"masks": torch.nn.Identity()}}, "cannot be named 'masks'"),
        ({"keypoint_pool": PyramidRoIAlign(2, (4,))}, "needs num_keypoints"),
        ({"mask_predictor": MaskPredictor(256, 2)}, "gives 2 masks, but must give 1, or 4"),
    ],
)
def test_parts_that_do_not_fit_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        RoIHead(8, 4, **options)
