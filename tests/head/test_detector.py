"""`build_detector`, and what a detector does around its head's branches."""

import warnings

import pytest
import torch
from support import models, parts
from support.models import SizeBranch, built_detector, full_head, head_inputs, random_images, random_targets

import roihead
from roihead.head import BoxPredictor, Branch, KeypointPredictor, Sampler

pytestmark = [pytest.mark.not_emulated, pytest.mark.may_skip]
pytest.importorskip("torchvision", reason="needs torchvision")

SIZES = (50, 70), (180, 120)


def batch():
    return random_images(*SIZES), [parts.with_geometry(random_targets([2], size)[0]) for size in SIZES]


def record_targets(branch, seen):
    """Makes the branch append its targets to `seen`, in place of computing losses."""

    def losses(outputs, targets, samples):
        seen.append(targets)
        return {}

    branch.losses = losses


@pytest.mark.parametrize("body", [models.TinyBody, models.TupleBody, models.DictBody, models.OneMapBody])
def test_any_container_of_maps_is_a_backbone(body):
    model = built_detector(body)
    images, targets = batch()
    assert model.roi_heads.strides == ([8] if body is models.OneMapBody else [4, 8])
    scripted = torch.jit.script(model)
    torch.autograd.grad(sum(scripted(images, targets)[0].values()), list(model.parameters()))
    torch.testing.assert_close(scripted.eval()(images)[1], model.eval()(images))


def test_a_timm_resnet_is_torchvisions_mask_rcnn():
    pytest.importorskip("timm", reason="needs timm")
    from torchvision.models.detection import maskrcnn_resnet50_fpn

    sizes = {"min_size": 64, "max_size": 96}
    theirs = maskrcnn_resnet50_fpn(weights_backbone=None, num_classes=3, box_detections_per_img=3, **sizes).eval()
    ours = roihead.build_detector("resnet50", 3, True, detections_per_img=3, proposals=(2000, 1000), **sizes).eval()
    for layer in theirs.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.weight.data *= 0.6  # so that nothing saturates
    ours.load_state_dict(theirs.state_dict())
    with torch.no_grad():
        images = random_images((60, 80))
        torch.testing.assert_close(ours(images), theirs(images), rtol=1e-3, atol=1e-2)


def test_bad_backbones_and_arguments_are_named():
    for backbone, options, message in (
        (torch.nn.Flatten(), {}, r"must give \[B, C, H, W\] maps, but gives \[\[1, 196608\]\]"),
        (torch.nn.Conv2d(3, 4, 4, 4), {"anchor_sizes": [9]}, r"for each of the strides \[4.0, 8.0\]"),
        (torch.nn.Identity(), {"pretrained": True}, "for a timm name"),
    ):
        with pytest.raises(ValueError, match=message):
            roihead.build_detector(backbone, 2, **options)


def test_targets_and_outputs_follow_the_resize():
    model = built_detector(branches={"geometry": parts.Geometry(), "area": parts.Area()})
    images, targets = batch()
    seen = []
    model.roi_heads.mask_loss.register_forward_pre_hook(lambda _, inputs: seen.append(inputs))
    branch = model.roi_heads.branches["geometry"]
    branch.mask_size = 28
    record_targets(branch, seen)
    model(images, targets)
    (_, masks, samples), branch_targets = seen
    assert samples.image_index.unique().tolist() == [0, 1]
    torch.testing.assert_close(branch_targets["whole"], samples.gt_boxes)
    torch.testing.assert_close(
        branch_targets["tip"][:, 0], torch.cat([samples.gt_boxes[:, :2], samples.weights[:, None]], 1)
    )
    torch.testing.assert_close(branch_targets["amodal"], masks)

    for detections, size in zip(model.eval()(images), SIZES, strict=True):
        assert detections["amodal"].shape == detections["masks"].shape == (len(detections["boxes"]), 1, *size)
        torch.testing.assert_close(detections["whole"], detections["boxes"] / 2)
        torch.testing.assert_close(detections["tip"][:, 0, :2], detections["boxes"][:, :2])


def test_a_mask_targets_area_is_its_objects():
    head = full_head(branches={"geometry": parts.Geometry()})
    seen = []
    record_targets(head.branches["geometry"], seen)
    target = random_targets([1])[0] | {"boxes": torch.tensor([[10.0, 20, 70, 50]]), "masks": torch.zeros(1, 128, 160)}
    target["masks"][:, 20:50, 10:40] = 1
    head(*head_inputs([0]), [parts.with_geometry(target)])
    assert seen[0]["amodal_area"].tolist() == pytest.approx([900])


def test_rescoring_reorders_every_output():
    head = full_head(branches={"geometry": parts.Geometry(), "area": parts.Area()})
    inputs = head_inputs((30, 2))
    detections = head(*inputs)
    plain = full_head(branches={})
    plain.load_state_dict(head.state_dict(), strict=False)
    before = plain(*inputs)
    scores = before["scores"] * (before["boxes"][..., 2] - before["boxes"][..., 0]) / 200
    expected, order = scores.sort(descending=True, stable=True)
    assert order[0].tolist() != sorted(order[0].tolist())
    torch.testing.assert_close(detections["scores"], expected)
    for name in ("boxes", "labels", "source", "masks", "keypoints"):
        torch.testing.assert_close(detections[name], before[name][torch.arange(2)[:, None], order])
    torch.testing.assert_close(detections["filled"], detections["masks"].mean([2, 3]))
    torch.testing.assert_close(
        detections["area"], (detections["boxes"][..., 2:] - detections["boxes"][..., :2]).prod(2)
    )


@pytest.mark.parametrize(
    "name", ["mask", "keypoint", "classifier", "box_reg", "box_reg_2", "objectness", "rpn_box_reg"]
)
def test_two_losses_of_one_name_are_an_error(name):
    model = built_detector()
    images, targets = batch()
    model.roi_heads = full_head(branches={name: SizeBranch()})
    with pytest.raises(ValueError, match=f"gives a 'loss_{name}', and so does another"):
        model(images, [target | {name: target["size"]} for target in targets])


@pytest.mark.parametrize(
    ("branches", "message"),
    [
        ({"a": Branch({"b": "values"}), "b": parts.Area()}, "cannot be named 'b'"),
        ({"a": Branch({"boxes": "boxes"})}, "cannot be named 'boxes'"),
        ({"a": Branch({}, {"masks": "values"})}, "'masks' of the branch 'a' already has another meaning"),
    ],
)
def test_two_meanings_of_one_name_are_an_error(branches, message):
    with pytest.raises(ValueError, match=message):
        full_head(branches=branches)


def test_masks_for_the_short_form_are_sent_to_the_long_one():
    images, targets = batch()
    with pytest.raises(ValueError, match="If they are masks, say so"):
        built_detector(branches={"amodal": SizeBranch()})(images, targets)


def test_a_swapped_predictor_must_fit_the_others():
    head = full_head(cascade=False)
    inputs = head_inputs()
    head.box_predictor = BoxPredictor(32, 9)
    for call in (lambda: head(*inputs), lambda: head(*inputs, random_targets()), lambda: torch.jit.script(head)):
        with pytest.raises(ValueError, match="gives 9 classes, but mask_predictor only 4"):
            call()
    head = full_head()
    head.box_predictor = BoxPredictor(32, 3)
    head.keypoint_predictor = KeypointPredictor(8, 5)
    for targets in (None, random_targets(classes=3, keypoints=5)):
        with pytest.raises(ValueError, match=r"gives 3 classes, but that of cascade\[0\] gives 4"):
            head(*inputs, targets)


@pytest.mark.parametrize("path", ["roi_heads", "roi_heads.cascade.0", "roi_heads.cascade.1"])
def test_hooks_and_compile_run_in_training_and_inference(path):
    model = built_detector()
    images, targets = batch()
    calls = []
    model.roi_heads = full_head()
    module = model.get_submodule(path)
    module.register_forward_hook(lambda *_: calls.append("hook"))
    model(images, targets)
    model.eval()(images)
    assert calls == ["hook"] * 2
    module._forward_hooks.clear()

    def compiled_call(*arguments):
        calls.append("compiled")
        return module._call_impl(*arguments)

    module._compiled_call_impl = compiled_call  # as compile() sets it
    model(images)
    model.train()(images, targets)
    assert calls[2:] == ["compiled"] * 2


@pytest.mark.parametrize("script", [False, True])
@pytest.mark.parametrize(
    ("strides", "message"),
    [
        ((2, 4), r"strides \[2.0?, 4.0?\], maps of the sizes \[\[32, 40\], \[16, 20\]\] cover .* up to \[128.0?, 160"),
        ((4, 16), r"strides \[4.0?, 16.0?\], maps .* each cover an image of another size"),
        ((4, 8, 16), "need 3 feature maps, but there are 2"),
    ],
)
def test_strides_that_contradict_the_maps_are_refused(strides, message, script):
    head = roihead.RoIHead(8, 4, strides, box_head=torch.nn.Flatten())
    with pytest.raises(torch.jit.Error if script else ValueError, match=message):
        (torch.jit.script(head) if script else head)(*head_inputs(), random_targets())


def test_strides_that_only_much_padding_would_explain_are_pointed_out():
    with pytest.warns(UserWarning, match=r"strides \[8.0, 16.0\].* too large"):
        roihead.RoIHead(8, 4, (8, 16))(*head_inputs(), random_targets())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for size in ((33, 8), (64, 64), (100, 190)):
            built_detector(min_size=min(size), max_size=max(size))(random_images(size), random_targets([1], size))


def test_the_rpn_draws_no_background_from_an_ignored_region():
    model = built_detector(sampler=Sampler(999))
    images, targets = batch()
    drawn = []
    model.rpn.sampler.register_forward_hook(lambda _, inputs, result: drawn.append(result))
    model(images, [targets[0] | {"ignore_boxes": torch.tensor([[-999.0, -999, 999, 999]])}, targets[1]])
    [(image, _, match)] = drawn
    assert match[image == 0].min() >= 0 > match[image == 1].min()
