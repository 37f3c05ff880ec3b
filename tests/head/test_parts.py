"""Samplers, regions to ignore, suppressions and coders."""

import pytest
import torch
from support import parts
from support.mmdetection_parts import recorded
from support.models import full_head, head_inputs, random_targets, small_head, step, to_device

from roihead import RoIHead, ops
from roihead.head import (
    BoxCoder,
    BoxPredictor,
    Classifier,
    GroundTruth,
    IoUBalancedSampler,
    OHEMSampler,
    Sampler,
    Suppression,
)
from roihead.ops import DETECTRON2, MMDETECTION, Preset, Relation


def one_object(device):
    boxes = torch.tensor([[[0.0, 0, 100, 10]]], device=device)
    return GroundTruth(boxes, labels=torch.tensor([[1]], device=device), count=torch.tensor([1], device=device))


def strips(widths, device):
    """Returns boxes whose IoU with `one_object` is their width divided by 100."""
    return torch.tensor([[[0.0, 0, width, 10] for width in widths]], device=device)


@pytest.mark.parametrize(
    ("supply", "expected"), [((90, 9, 9), [4, 4, 4]), ((90, 9, 2), [5, 5, 2]), ((3, 0, 1), [3, 0, 1])]
)
def test_iou_balanced_sampling_evens_out_its_ranges(supply, expected, device):
    widths = [5] * supply[0] + [25] * supply[1] + [45] * supply[2] + [80] * 9
    sampler = torch.jit.script(IoUBalancedSampler(16, 0.25, 0.6, 0.6))
    seen = set()
    for _ in range(9):
        rows = sampler(strips(widths, device), one_object(device))[1].tolist()
        assert [[widths[row] for row in rows].count(width) for width in (5, 25, 45, 80)] == [*expected, 4]
        seen |= set(rows)
    assert len(seen) > sum(expected) + 4


def trained_on(head, inputs, targets):
    """Returns the first stage's samples, and its logits for them."""
    calls = []
    head.box_loss.register_forward_pre_hook(lambda _, inputs: calls.append(inputs))
    head(*inputs, targets)
    logits, _, samples = calls[-1]
    return samples, logits


def test_ohem_draws_the_greatest_losses_of_each_image_and_kind(device):
    head = small_head(sampler=Sampler(999, 1.0)).to(device)
    inputs = head_inputs(device=device)
    targets = to_device(random_targets(), device)

    def ranked(samples, logits):
        losses = torch.nn.functional.cross_entropy(
            logits, samples.gt_labels * (samples.gt_index >= 0), reduction="none"
        )
        kinds = [
            (samples.image_index == image) & ((samples.gt_index >= 0) == kind) for image in (0, 1) for kind in (1, 0)
        ]
        return [losses[kind].sort(descending=True).values for kind in kinds]

    every = ranked(*trained_on(head, inputs, targets))
    head.sampler = OHEMSampler(8, 0.25)
    expected = [losses[:count] for losses, count in zip(every, (2, 6, 2, 6), strict=True)]
    torch.testing.assert_close(ranked(*trained_on(head, inputs, targets)), expected, rtol=1e-3, atol=1e-4)


def test_no_background_is_drawn_from_an_ignored_region(device):
    """Of the proposals, the first has the object, the second lies in the crowd, and the third only half."""
    features, _, count, sizes = head_inputs([4], device=device)
    proposals = torch.tensor([[[0.0, 0, 20, 21], [30, 30, 40, 40], [40, 0, 60, 9], [60, 60, 90, 90]]], device=device)
    target = {"boxes": torch.tensor([[0.0, 0, 20, 20]]), "labels": torch.tensor([1])}
    target["ignore_boxes"] = torch.tensor([[0.0, 0, 50, 50]])
    samples, _ = trained_on(small_head().to(device), (features, proposals, count, sizes), to_device([target], device))
    assert sorted(samples.boxes[:, 3].tolist()) == [9, 20, 21, 90]


@pytest.mark.not_emulated
@pytest.mark.parametrize("script", [False, True])
def test_a_custom_sampler_may_give_its_rows_in_any_order(script, device):
    head = full_head(sampler=Sampler(999, 1.0), relation=Relation(32, heads=2)).to(device)
    inputs = head_inputs(device=device)
    targets = to_device(random_targets(), device)
    expected = step(head, inputs, targets)[0]
    head.sampler = parts.ShuffledSampler(1)
    for form in (targets, [head.pad(targets, 4)]):
        losses = step(torch.jit.script(head) if script else head, inputs, form)[0]
        torch.testing.assert_close(losses, expected, rtol=1e-3, atol=1e-5)


class HighestLossSampler(Sampler):
    needs_losses = True

    def forward(self, boxes, gt: GroundTruth, losses: torch.Tensor | None = None, padded: bool = False):
        assert losses is not None
        image_index = torch.arange(boxes.size(0))
        row = losses.argmax(1)
        return image_index, row, self.matcher(boxes, gt)[image_index, row].long()


@pytest.mark.not_emulated
def test_a_custom_forward_gets_the_losses_as_a_built_in_one_does():
    head = small_head(sampler=Sampler(999, 1.0))
    inputs = head_inputs()
    targets = random_targets()
    samples, logits = trained_on(head, inputs, targets)
    losses = torch.nn.functional.cross_entropy(logits, samples.gt_labels, reduction="none")
    expected = (losses[samples.image_index == 0].max() + losses[samples.image_index == 1].max()) / 2

    sampled = small_head(sampler=HighestLossSampler())
    sampled.load_state_dict(head.state_dict())
    for module in (sampled, torch.jit.script(sampled)):
        torch.testing.assert_close(module(*inputs, targets)["loss_classifier"], expected)


def test_a_sampler_must_be_a_sampler():
    with pytest.raises(TypeError, match="or a subclass, not Identity"):
        small_head(sampler=torch.nn.Identity())


def test_thresholds_are_set_on_the_matcher(device):
    sampler = Sampler()
    sampler.matcher.foreground_iou = 0.9
    sampler.matcher.background_iou = 0.2
    assert sampler(strips([10, 50, 95], device), one_object(device))[1].tolist() == [2, 0]


@pytest.mark.parametrize("case", range(3))
def test_soft_nms_equals_mmdetections(case, device):
    case = recorded("soft_nms")[case]
    tensors = [case["boxes"][None], case["scores"][None], torch.tensor([60]), torch.tensor([[100, 100]])]
    tensors += [torch.tensor([0.05]), torch.tensor([0.3])]  # the score and IoU thresholds
    tensors = [tensor.to(device) for tensor in tensors]
    detections = ops.multiclass_nms(*tensors, 80, 3, case["across"], case["method"], 0.4, 0.02)
    count = len(case["labels"])
    assert detections.count.tolist() == [count]
    assert detections.labels[0, :count].tolist() == case["labels"].tolist()
    torch.testing.assert_close(
        torch.cat([detections.boxes, detections.scores[..., None]], 2)[0, :count].cpu(), case["found"]
    )


def test_a_class_may_have_its_own_threshold(device):
    head = small_head(detections_per_img=90, score_thresh=0.0).to(device)
    inputs = head_inputs([30], device=device)
    every = head(*inputs)
    head.suppression = Suppression(class_thresholds={1: 0.01, 3: 0.6}).to(device)
    head.score_thresh = 0.2
    passes = every["scores"] > torch.tensor([1, 0.01, 0.2, 0.6], device=device)[every["labels"].long()]
    detections = head(*inputs)
    assert 0 < passes.sum() == detections["count"] < every["count"]
    torch.testing.assert_close(detections["boxes"][0, : passes.sum()], every["boxes"][passes], rtol=0, atol=1e-3)
    with pytest.raises(ValueError, match=r"labels \[4\], but num_classes is 4"):
        small_head(suppression=Suppression(class_thresholds={4: 0.5}))


class SameCoder(BoxCoder):
    pass


class SameClassifier(Classifier):
    pass


@pytest.mark.parametrize("preset", [Preset(coder_means=(0.1, 0, 0, -0.2)), DETECTRON2, MMDETECTION])
@pytest.mark.parametrize("cascade", [False, True])
def test_the_parts_one_by_one_give_what_the_fused_op_does(preset, cascade, device):
    head = small_head(preset=preset, cascade=cascade).to(device)
    inputs = head_inputs(device=device)
    expected = head(*inputs)
    for name, part in (("coder", SameCoder(preset)), ("classifier", SameClassifier()), ("suppression", Suppression())):
        setattr(head, name, part)
        torch.testing.assert_close(head(*inputs), expected, rtol=1e-5, atol=1e-3)


def depth_parts():
    return {
        "coder": parts.DepthCoder(),
        "box_pool": parts.DepthPool(),
        "sampler": Sampler(matcher=parts.DepthMatcher()),
        "suppression": parts.DepthSuppression(),
    }


@pytest.mark.not_emulated
@pytest.mark.parametrize("depth", [False, True])
def test_a_coder_of_another_width_learns_its_objects(depth):
    custom = depth_parts() if depth else {"coder": parts.ShiftCoder()}
    box_width = custom["coder"].box_width
    predictor = BoxPredictor(392, 3, width=custom["coder"].width)
    head = RoIHead(
        8, 3, (4, 8), box_head=torch.nn.Flatten(), box_predictor=predictor, branches={"area": parts.Area()}, **custom
    )
    features, _, count, sizes = head_inputs(counts=[2])
    boxes = torch.tensor([[10.0, 10, 50, 60, 7], [80, 50, 150, 120, -2]])[:, :box_width]
    proposals = (boxes + torch.tensor([4.0, -3, 4, -3, 2])[:box_width])[None]
    scripted = torch.jit.script(head)
    optimiser = torch.optim.SGD(head.parameters(), 0.02, momentum=0.5)
    for index in range(200):
        optimiser.param_groups[0]["lr"] = 0.02 * 0.98**index
        optimiser.zero_grad()
        target = {"boxes": boxes, "labels": torch.tensor([1, 2])}
        sum(scripted(features, proposals, count, sizes, [target]).values()).backward()
        optimiser.step()
    detections = scripted(features, proposals, count, sizes)
    order = detections["source"][0, :2].argsort()
    torch.testing.assert_close(detections["boxes"][0, order], boxes, atol=0.5, rtol=0)
    assert detections["area"][0, order].tolist() == pytest.approx([2000, 4900], rel=0.03)


def test_a_branchs_loss_can_be_taken_away_and_a_coder_replaced():
    head = full_head(cascade=False)
    head.mask_loss = None
    head.coder = BoxCoder(Preset(coder_weights=(1.0, 1.0, 1.0, 1.0)))
    assert "loss_mask" not in head(*head_inputs(), random_targets())
    assert head.box_loss.coder.weights == (1, 1, 1, 1)
