"""`build_detector` with a designed model, and the parts that those models brought."""

import math

import pytest
import timm
import torch
from support.designs import NAMES, weights_from_keys
from support.models import random_images, random_targets

import roihead
from roihead.export import load_model
from roihead.head import (
    BoxCoder,
    BoxLayers,
    BoxLoss,
    FocalClassifier,
    IoULoss,
    MaskLayers,
    OHEMSampler,
    QualityLoss,
    Sampler,
    SeesawClassifier,
)
from roihead.head.box.oriented import OrientedCoder
from roihead.head.poolers import EnlargedPooler
from roihead.head.sampling.samples import Samples
from roihead.head.targets import GroundTruth
from roihead.ops import Preset, PyramidRoIAlign, RoIPool

SIZE = (64, 96)
SMALL = {"min_size": 64, "max_size": 96, "proposals": (20, 20)}


def assert_trains_and_detects(model, channels=3, oriented=False, module=None):
    """Checks that every parameter gets a gradient, as DistributedDataParallel demands."""
    images = [torch.rand(channels, *SIZE) for _ in range(2)]
    targets = random_targets((2, 0), SIZE, classes=3, keypoints=2)
    if oriented:
        targets[0]["boxes"] = torch.tensor([[30.0, 30, 30, 12, 20], [60, 30, 20, 16, -50]])
        targets[1]["boxes"] = torch.zeros(0, 5)
    if model.roi_heads.background_last:
        targets = [target | {"labels": target["labels"] - 1} for target in targets]
    losses = (module or model).train()(images, targets)
    sum((losses[0] if module else losses).values()).backward()
    unused = [name for name, value in model.named_parameters() if value.grad is None or not value.grad.isfinite().all()]
    assert unused == []
    with torch.no_grad():
        assert model.eval()(images)[0]["boxes"].size(1) == (5 if oriented else 4)


def test_the_second_stage_follows_the_given_parts():
    preset = Preset(background_last=True)
    parts = {"classifier": FocalClassifier(), "regression_loss": IoULoss("giou"), "sampler": OHEMSampler(16)}
    parts |= {"box_head": BoxLayers(24 * 49, 8), "mask_head": MaskLayers(24, 8, 1)}
    model = roihead.build_detector("medium", 3, width=24, preset=preset, **parts, **SMALL)
    head = model.roi_heads
    [second] = head.cascade
    assert all(getattr(head, name) is parts[name] for name in ("classifier", "sampler", "box_head", "mask_head"))
    assert head.box_loss.regression_loss is parts["regression_loss"]
    for stage in (head, second):
        assert (type(stage.classifier), type(stage.box_loss.regression_loss)) == (FocalClassifier, IoULoss)
        assert stage.box_loss.classifier is stage.classifier
        assert stage.background_last
        assert stage.box_predictor.cls_score.bias.sigmoid().tolist() == pytest.approx([0.01] * 3)
    assert second.classifier is not head.classifier
    assert_trains_and_detects(model)


class OtherCoder(BoxCoder):
    pass


def test_a_coder_and_the_classifier_of_a_box_loss_reach_the_second_stage():
    coder = OtherCoder()
    box_loss = BoxLoss(coder=coder, classifier=SeesawClassifier(3))
    head = roihead.build_detector("medium", 3, coder=coder, box_loss=box_loss).roi_heads
    assert head.box_loss is box_loss
    assert (type(head.cascade[0].coder), type(head.cascade[0].classifier)) == (OtherCoder, SeesawClassifier)


@pytest.mark.parametrize(
    ("name", "options", "stages"),
    [
        ("nano", {"cascade": True, "box_pool": RoIPool(5, 0.25), "image_mean": [0.5], "image_std": [0.2]}, 2),
        ("nano", {"oriented": True, "preset": Preset(), "image_mean": [0.5] * 5, "image_std": [0.2] * 5}, 0),
        ("medium", {"cascade": False, "num_keypoints": 2, "mask_head": None, "box_head": None}, 0),
    ],
)
def test_other_given_parts(name, options, stages):
    model = roihead.build_detector(name, 3, sampler=Sampler(8), **options, **SMALL)
    assert len(model.roi_heads.cascade) == stages
    assert model.roi_heads.mask_head is None
    if "oriented" in options:
        assert model.roi_heads.box_roi_pool.pool.aligned
    assert_trains_and_detects(model, len(model.transform.image_mean), "oriented" in options)


def test_a_number_that_equals_the_usual_default_replaces_the_designs():
    given = roihead.build_detector("nano", 3, width=256, proposals=(2000, 1000))
    assert (given.roi_heads.in_channels, given.rpn.max_proposals) == (256, (2000, 1000))
    designed = roihead.build_detector("nano", 3)
    assert designed.roi_heads.in_channels < 256
    assert designed.rpn.max_proposals[1] < 1000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"oriented": True, "regression_loss": IoULoss()}, "use RotatedIoULoss"),
        ({"oriented": True, "masks": True}, "an oriented head takes no masks"),
        ({"box_pool": RoIPool(2, 0.25)}, "at least 3 by 3"),
        ({"box_loss": BoxLoss(), "regression_loss": IoULoss()}, "Give one of them"),
    ],
)
def test_parts_that_cannot_work_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        roihead.build_detector("nano", 3, **options)


def test_pretrained_may_be_a_path_but_not_to_another_models_weights(tmp_path):
    weights = timm.create_model("mobilenetv4_conv_small").state_dict()
    torch.save(weights, tmp_path / "backbone.pth")
    model = roihead.build_detector("nano", 3, pretrained=tmp_path / "backbone.pth")
    for key, value in model.backbone.body.state_dict().items():
        assert torch.equal(value, weights[key]), key
    for other in ({"bn1.weight": torch.ones(64)}, {"stem.weight": torch.ones(8, 3, 3, 3)}):
        torch.save(other, tmp_path / "other.pth")
        with pytest.raises(ValueError, match="does not hold the weights of the backbone mobilenetv4"):
            roihead.build_detector("nano", 3, pretrained=str(tmp_path / "other.pth"))


@pytest.mark.parametrize("name", ["nano", pytest.param("medium", marks=pytest.mark.full_size)])
@pytest.mark.filterwarnings("error:.*cannot describe the model")
@torch.no_grad()
def test_a_saved_model_loads(name, tmp_path):
    model = roihead.build_detector(name, 3, masks=True, detections_per_img=5, **SMALL).eval()
    model.load_state_dict(weights_from_keys(model))
    roihead.save(model, tmp_path / "model.safetensors")
    images = random_images(SIZE)
    assert len(model(images)[0]["boxes"]) > 0
    torch.testing.assert_close(load_model(tmp_path / "model.safetensors")(images), model(images))


@pytest.mark.full_size
@pytest.mark.parametrize(
    ("name", "options"),
    list(zip(NAMES, [{"oriented": True}, {"masks": True, "num_keypoints": 2}, {"oriented": True}], strict=True)),
)
def test_a_built_model_trains_as_a_script(name, options):
    model = roihead.build_detector(name, 3, **options, **SMALL)
    with torch.jit.optimized_execution(False):
        assert_trains_and_detects(model, oriented="oriented" in options, module=torch.jit.script(model))


@pytest.mark.parametrize("oriented", [False, True])
def test_the_quality_loss_of_a_case_worked_by_hand(oriented):
    """The first sample's deltas double its width, to an IoU of 3/4. The second is background, and the third padding."""
    box, wanted = ([10.0, 5, 6, 4, 90], [10.0, 5, 16, 4, 90]) if oriented else ([7.0, 3, 13, 7], [2.0, 3, 18, 7])
    preset = Preset(coder_weights=(1.0, 1.0, 1.0, 1.0))
    loss = QualityLoss(preset, coder=OrientedCoder(preset) if oriented else None)
    samples = Samples(
        torch.tensor([box] * 3),
        torch.zeros(3, dtype=torch.int64),
        torch.tensor([0, -1, -1]),
        torch.tensor([wanted] * 3),
        torch.tensor([1, 0, 0]),
        torch.tensor([1.0, 1.0, 0.0]),
    )
    logits = torch.tensor([[0.25, 0.75], [0.4, 0.6], [0.1, 0.9]]).log().requires_grad_()
    deltas = torch.zeros(3, len(box))
    deltas[0, 2] = math.log(2)
    deltas[1:] = math.nan
    value = loss(logits, deltas.requires_grad_(), samples)["loss_classifier"]
    assert value.item() == pytest.approx(-(0.75 * math.log(0.75) + 0.25 * math.log(0.25) + math.log(0.4)) / 2)
    value.backward()
    assert logits.grad[0].tolist() == pytest.approx([0, 0], abs=1e-6)  # it scores its IoU already
    assert deltas.grad is None


@pytest.mark.parametrize(
    ("box", "enlarged"), [([20, 16, 40, 24], [15, 14, 45, 26]), ([30, 20, 20, 8, 35], [30, 20, 30, 12, 35])]
)
def test_an_enlarged_pooler_pools_the_enlarged_box(box, enlarged):
    pool = PyramidRoIAlign(3, [4, 8], oriented=len(box) == 5)
    features = [torch.randn(2, 4, 16, 16), torch.randn(2, 4, 8, 8)]
    index = torch.tensor([1])
    pooled = EnlargedPooler(pool, 1.5)(features, torch.tensor([box]).float(), index)
    torch.testing.assert_close(pooled, pool(features, torch.tensor([enlarged]).float(), index))


def test_upright_copies_move_by_a_share_of_their_sides_and_padding_stays():
    sampler = Sampler()
    sampler.jittered_copies = 2000
    box = torch.tensor([10.0, 20, 110, 30])
    gt = GroundTruth(box.expand(1, 2, 4), torch.ones(1, 2, dtype=torch.int64), torch.tensor([1], dtype=torch.int32))
    copies = sampler.candidates(torch.zeros(1, 0, 4), torch.tensor([0], dtype=torch.int32), gt)[0, 2:]
    assert copies[1::2].isnan().all()
    assert (copies[::2] - box).square().mean(0).sqrt().tolist() == pytest.approx([10, 1, 10, 1], rel=0.1)
