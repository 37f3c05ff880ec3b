import copy

import pytest
import torch
from support.commands import assert_succeeded, python
from support.compare import assert_same_detections, assert_same_training_step
from support.models import (
    random_images,
    random_targets,
    take_every_box,
    tiny_detector,
    tiny_keypoint_detector,
    tiny_mask_detector,
)
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNConvFCHead
from torchvision.ops import MultiScaleRoIAlign

import roihead
from roihead.export import Predictor, export_onnx


def one_map_backbone():
    backbone = nn.Sequential(nn.Conv2d(3, 8, 8, 8))
    backbone.out_channels = 8
    return {
        "backbone": backbone,
        "rpn_anchor_generator": AnchorGenerator(((16, 40, 64),), ((0.5, 1.0, 2.0),)),
        "box_roi_pool": MultiScaleRoIAlign(["0"], (3, 4), 0),
    }


VARIANTS = {
    "fpn": dict,
    "one-map": one_map_backbone,
    "coarse-level-only": lambda: {"box_roi_pool": MultiScaleRoIAlign(["coarse"], (3, 4), 2)},
    "our-pooler": None,
    "masks": None,
    "keypoints": None,
    "batch-norm-head": lambda: {"box_head": FastRCNNConvFCHead((8, 3, 4), [8], [32], nn.BatchNorm2d)},
    "fixed-size": lambda: {"fixed_size": (120, 70), "size_divisible": 16},
    "rpn-threshold": lambda: {"rpn_score_thresh": 0.6},
}


def build(variant):
    torch.manual_seed(1)
    if variant in ("masks", "keypoints"):
        return tiny_mask_detector() if variant == "masks" else tiny_keypoint_detector()
    if variant != "our-pooler":
        return tiny_detector(**VARIANTS[variant]())
    model = tiny_detector()
    model.roi_heads.box_roi_pool = roihead.ops.MultiScaleRoIAlign(["fine", "coarse"], (3, 4), 2, canonical_scale=80)
    return model


@pytest.mark.parametrize("variant", VARIANTS)
def test_detections_equal_torchvisions(variant):
    model = build(variant)
    images = random_images((427, 640), (100, 61))
    converted = roihead.convert(model)
    with torch.no_grad():
        expected = model(images)
        assert sum(len(detections["boxes"]) for detections in expected) > 10
        assert_same_detections(converted(images), expected)
        losses, detections = torch.jit.script(converted)(images)
    assert losses == {}
    assert_same_detections(detections, expected)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("objects", [(3, 2), (0, 4)])
def test_scripted_losses_and_gradients_equal_torchvisions(variant, objects):
    model = take_every_box(build(variant))
    images = random_images((128, 160), (140, 170))
    targets = random_targets(objects[:1]) + random_targets(objects[1:], (140, 170))
    before = copy.deepcopy(targets)
    assert_same_training_step(torch.jit.script(roihead.convert(model)), model, images, targets)
    torch.testing.assert_close(targets, before)


def test_the_original_is_untouched_and_the_state_dicts_agree():
    model = tiny_detector().train()
    model.backbone.body["1"].eval()
    model.backbone.body["0"].requires_grad_(False)
    before = copy.deepcopy(model.state_dict())
    converted = roihead.convert(model)
    assert (converted.training, converted.rpn.training, converted.backbone.body["1"].training) == (True, True, False)
    for module in (converted, torch.jit.script(converted)):
        assert list(module.state_dict()) == list(before)
        torch.testing.assert_close(module.state_dict(), before)
    assert [p.requires_grad for p in converted.parameters()] == [p.requires_grad for p in model.parameters()]

    sum(converted.train()(random_images((90, 90)), random_targets([2])).values()).backward()
    torch.optim.SGD(converted.parameters(), 1.0).step()
    torch.testing.assert_close(model.state_dict(), before)
    assert model.roi_heads.box_roi_pool.scales is None


def test_a_saved_script_loads_without_torchvision(tmp_path):
    scripted = torch.jit.script(roihead.convert(tiny_detector()))
    images = random_images((80, 100))
    scripted.save(tmp_path / "m.pt")
    torch.save((images, scripted(images)[1]), tmp_path / "io.pt")
    script = """
import torch, roihead.ops
images, expected = torch.load(sys.argv[2])
torch.testing.assert_close(torch.jit.load(sys.argv[1])(images)[1], expected)"""
    assert_succeeded(
        python(script, tmp_path / "m.pt", tmp_path / "io.pt", without=["torchvision", "onnx", "onnxscript"])
    )


class CustomAnchors(AnchorGenerator):
    def grid_anchors(self, grid_sizes, strides):
        return super().grid_anchors(grid_sizes, strides)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda m: setattr(m.rpn, "anchor_generator", CustomAnchors()),
            "rpn.anchor_generator: CustomAnchors overrides.*grid_anchors",
        ),
        (lambda m: setattr(m.roi_heads, "box_roi_pool", nn.Identity()), "roi_heads.box_roi_pool: it is a Identity"),
        (
            lambda m: setattr(m.roi_heads, "postprocess_detections", print),
            "roi_heads: RoIHeads overrides.*postprocess_detections",
        ),
        (lambda m: setattr(m.rpn, "box_similarity", print), "rpn.box_similarity"),
        (lambda m: m.transform.register_forward_hook(print), "transform: it has forward hooks"),
        (lambda m: setattr(m, "extra", nn.Linear(1, 1)), "extra.bias"),
        (lambda m: setattr(m.roi_heads.box_roi_pool, "featmap_names", ["fine", "pool"]), "strides"),
        (lambda m: setattr(m.roi_heads.box_roi_pool, "featmap_names", ["0"]), "none of"),
    ],
)
def test_what_it_cannot_convert_is_refused_by_name(edit, message):
    model = tiny_detector()
    edit(model)
    with pytest.raises((TypeError, ValueError), match=message):
        roihead.convert(model)


def test_other_models_are_refused():
    with pytest.raises(TypeError, match="the model: it is a SSD"):
        roihead.convert(detection.ssdlite320_mobilenet_v3_large(weights_backbone=None))


BUILDERS = [name for name in dir(detection) if "rcnn_" in name]
# Each of these is part of a builder that CI does run, or differs from one only in its sizes.
REPEATS = ("fasterrcnn_resnet50_fpn", "fasterrcnn_resnet50_fpn_v2", "fasterrcnn_mobilenet_v3_large_320_fpn")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.full_size if name in REPEATS else ()) for name in BUILDERS]
)
def test_every_builder(name):
    options = {"min_size": 128, "max_size": 160, "rpn_post_nms_top_n_train": 30, "rpn_post_nms_top_n_test": 30}
    model = getattr(detection, name)(weights_backbone=None, num_classes=4, **options)
    targets = random_targets((2, 1), keypoints=17)
    # Our boxes are fp32, and their rounding flips a few of the v2 heads' millions of ReLUs. A smooth unit has no flips.
    for path, layer in list(model.roi_heads.named_modules()):
        if isinstance(layer, nn.ReLU):
            model.roi_heads.set_submodule(path, nn.Softplus(beta=10))
    # In fp32, BatchNorm over such small maps magnifies rounding past the bound.
    model = take_every_box(model).double()
    images = [image.double() for image in random_images((128, 160), (128, 160))]
    assert_same_training_step(torch.jit.script(roihead.convert(model)), model, images, targets)


def test_masks_of_another_size_are_named():
    with pytest.raises(ValueError, match=r"image 0 is 90 by 90, but its masks have shape \[2, 128, 160\]"):
        roihead.convert(tiny_mask_detector()).losses(random_images((90, 90)), random_targets([2]))


@pytest.mark.parametrize("statistics", [{"image_mean": [0.45]}, {"image_mean": [0.45], "image_std": [0.2]}])
@torch.no_grad()
def test_one_mean_serves_every_channel(statistics, tmp_path):
    model = tiny_detector(**statistics)
    images = random_images((50, 70))
    assert_same_detections(roihead.convert(model)(images), model(images))
    if len(statistics) == 2:
        export_onnx(model, tmp_path / "m.onnx")
        assert_same_detections(Predictor(tmp_path / "m.onnx")(images), model(images))
