"""Objects with no mask or keypoints, the visibility of keypoints, and frozen branches."""

import math

import pytest
import torch
from support.models import built_detector, full_head, head_inputs, random_images, random_targets, step, to_device
from torch import nn

from roihead.head import MaskScoring
from roihead.models.kept_weights import follow_classes, lend_mask_weights
from roihead.ops import PyramidRoIAlign


def scoring_head(**options):
    scoring = MaskScoring(8, 4, (4, 8), width=4, hidden=4)
    return full_head(mask_pool=PyramidRoIAlign(14, (4, 8)), branches={"scoring": scoring}, **options)


def test_the_mask_loss_is_the_mean_over_the_objects_with_masks():
    head = full_head()
    logits = head.mask_predictor.mask_fcn_logits
    nn.init.zeros_(logits.weight)
    nn.init.constant_(logits.bias, 2.0)
    target = {
        "boxes": torch.tensor([[10.0, 10, 50, 50], [80, 60, 130, 110]]),
        "labels": torch.tensor([1, 2]),
        "masks": torch.stack([torch.ones(128, 160), torch.zeros(128, 160)]).bool(),
        "keypoints": torch.zeros(2, 3, 3),
        "size": torch.zeros(2, 2),
    }
    inputs = head_inputs(counts=[0])  # so the samples are the two objects
    on_ones, on_zeros = math.log1p(math.exp(-2)), math.log1p(math.exp(2))
    unflagged, _ = step(head, inputs, [target])
    for flags, expected in (([1, 0], on_ones), ([0, 1], on_zeros), ([1, 1], (on_ones + on_zeros) / 2), ([0, 0], 0)):
        losses, _ = step(head, inputs, [target | {"has_masks": torch.tensor(flags).bool()}])
        assert losses["loss_mask"].item() == pytest.approx(expected, abs=1e-5)
        assert losses["loss_box_reg"] == unflagged["loss_box_reg"]


def test_every_form_of_a_step_ignores_the_masks_of_objects_that_have_none(device):
    head = scoring_head(keypoint_visibility=True).to(device)
    inputs = head_inputs([20, 20, 20], device=device)
    targets = random_targets((3, 0, 2))
    targets[0]["has_masks"] = torch.tensor([True, False, False])
    targets = to_device(targets, device)
    expected = step(head, inputs, targets)
    targets[0]["masks"][1:] = 1 - targets[0]["masks"][1:]
    padded = head.pad(targets, 4)
    scripted = torch.jit.script(head)
    for module, given in ((head, targets), (head, padded), (scripted, targets), (scripted, [padded])):
        torch.testing.assert_close(step(module, inputs, given), expected, rtol=2e-3, atol=2e-3)
    # Meta tensors have no values, so a sync would be an error.
    features = [level.to("meta") for level in inputs[0]]
    rest = [tensor.to("meta") for tensor in inputs[1:]]
    assert step(head.to("meta"), (features, *rest), to_device([padded], "meta"))[0].keys() == expected[0].keys()


@pytest.mark.parametrize("is_padded", [False, True])
def test_with_only_boxes_every_weight_of_a_branch_gets_a_gradient_of_zero(is_padded):
    """DistributedDataParallel waits for the gradient of every parameter."""
    head = scoring_head(keypoint_visibility=True)
    targets = random_targets()
    for target in targets:
        target["has_masks"] = torch.zeros(len(target["boxes"]), dtype=torch.bool)
        target["keypoints"].zero_()
    losses = head(*head_inputs(), head.pad(targets, 4) if is_padded else targets)
    sum(losses.values()).backward()
    for name in ("loss_mask", "loss_mask_iou", "loss_keypoint", "loss_keypoint_visibility"):
        assert losses[name] == 0
    for name, parameter in head.named_parameters():
        assert parameter.grad.isfinite().all()
        assert not (name.startswith(("mask", "keypoint", "branches")) and parameter.grad.any())


def test_flags_of_the_wrong_shape_are_refused():
    targets = random_targets()
    targets[1]["has_masks"] = torch.tensor(True)
    with pytest.raises(ValueError, match=r"image 1 has 2 boxes, but has_masks of shape \[\]"):
        full_head()(*head_inputs(), targets)


@pytest.mark.parametrize("x", [30, 55], ids=["inside the box", "outside the box"])
def test_the_visibility_loss_worked_by_hand(x):
    head = full_head(keypoint_visibility=True)
    nn.init.zeros_(head.keypoint_visibility.logits.weight)
    nn.init.constant_(head.keypoint_visibility.logits.bias, math.log(3))  # 75% each
    visible, hidden, not_labelled = [x, 30, 2], [x, 30, 1], [0, 0, 0]
    target = {
        "boxes": torch.tensor([[10.0, 10, 50, 50], [80, 60, 130, 110]]),
        "labels": torch.tensor([1, 2]),
        "masks": torch.ones(2, 128, 160).bool(),
        "keypoints": torch.tensor([[visible, hidden, not_labelled], [not_labelled] * 3]).float(),
        "size": torch.zeros(2, 2),
    }
    losses, _ = step(head, head_inputs(counts=[0]), [target])  # so the samples are the two objects
    assert losses["loss_keypoint_visibility"].item() == pytest.approx(-(math.log(0.75) + 2 * math.log(0.25)) / 3)


def test_visibility_adds_one_layer_and_changes_only_the_third_number():
    model = built_detector(num_keypoints=3).eval()
    images = random_images((64, 80))
    [before] = model(images)
    keys = set(model.state_dict())
    model.roi_heads.add_keypoint_visibility()
    model.roi_heads.keypoint_visibility.logits.bias.data = torch.tensor([9.0, -9, 9])
    [after] = model(images)
    assert {key.split(".")[1] for key in model.state_dict().keys() - keys} == {"keypoint_visibility"}
    assert before["keypoints"][:, :, 2].unique().tolist() == [1]
    assert after.pop("keypoints_visible").round().unique(dim=0).tolist() == [[1, 0, 1]]
    before["keypoints"][:, 1, 2] = 0
    torch.testing.assert_close(after, before)
    model.roi_heads.set_keypoints(2, kept={0: 1, 1: 0})
    assert model(images)[0]["keypoints"][0, :, 2].tolist() == [0, 1]


def test_freezing_masks_takes_mask_scoring_along_and_nothing_else():
    head = scoring_head().train()
    head.freeze_branch("masks")
    frozen = {name.split(".")[0] for name, parameter in head.named_parameters() if not parameter.requires_grad}
    assert frozen == {"mask_head", "mask_predictor", "branches"}


def test_classes_with_no_mask_weights_get_the_mean_of_the_others():
    head = full_head()
    head.mask_predictor.mask_fcn_logits.bias.data = torch.tensor([100.0, 1, 2, 6])
    follow_classes(head, ["cat", "dog", "fox"], ["hen", "fox", "cat"])
    assert head.mask_predictor.mask_fcn_logits.bias.tolist() == [100, 3, 6, 1]
    lend_mask_weights(head, ["hen", "fox", "cat"], ["hen"])
    layer = head.mask_predictor.mask_fcn_logits
    assert layer.bias.tolist() == [100, 3.5, 6, 1]
    torch.testing.assert_close(layer.weight[1], (layer.weight[2] + layer.weight[3]) / 2)
