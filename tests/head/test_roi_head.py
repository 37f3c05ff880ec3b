"""The box stage of a bare head: padding, sampling, learning, and the checks of its targets."""

import pytest
import torch
from support.models import head_inputs, random_targets, small_head, to_device

from roihead import RoIHead
from roihead.head import BoxPredictor, GroundTruth, Sampler
from roihead.head.targets import pad_targets
from roihead.ops import Preset, PyramidRoIAlign


def test_padding_is_never_read_and_on_a_cpu_never_computed(device, on_gpu):
    head = small_head().to(device)
    features, proposals, count, sizes = head_inputs(device=device)
    rows = []
    head.box_head.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    expected = head(features, proposals, count, sizes)
    proposals[1, 12:] = torch.nan
    torch.testing.assert_close(head(features, proposals, count, sizes), expected)
    assert expected["source"][1].max() < 12
    assert rows == [60 if on_gpu else 42] * 2


@pytest.mark.parametrize(
    "preset", [Preset(), Preset(background_last=True, aligned=True, coder_means=(0.5, 0, 0, -0.5))]
)
def test_learns_to_find_its_objects(preset):
    head = RoIHead(8, 3, (4, 8), box_head=torch.nn.Flatten(), box_predictor=BoxPredictor(392, 3), preset=preset)
    features, _, count, sizes = head_inputs(counts=[2])
    boxes = torch.tensor([[10.0, 10, 50, 60], [80, 50, 150, 120]])
    labels = torch.tensor([0, 1] if preset.background_last else [1, 2])
    proposals = (boxes + torch.tensor([4.0, -3, 2, 5]))[None]
    scripted = torch.jit.script(head)
    optimiser = torch.optim.SGD(head.parameters(), 0.02, momentum=0.5)
    for step in range(200):
        optimiser.param_groups[0]["lr"] = 0.02 * 0.98**step
        optimiser.zero_grad()
        sum(scripted(features, proposals, count, sizes, [{"boxes": boxes, "labels": labels}]).values()).backward()
        optimiser.step()
    detections = head(features, proposals, count, sizes)
    order = detections["source"][0, :2].argsort()
    assert detections["labels"][0, order].tolist() == labels.tolist()
    torch.testing.assert_close(detections["boxes"][0, order], boxes, atol=0.5, rtol=0)


@pytest.mark.parametrize(("proposals", "objects"), [((30, 12), (0, 0)), ((0, 0), (0, 0)), ((0, 0), (2, 0))])
def test_empty_batches_give_every_input_and_parameter_a_gradient(proposals, objects, device):
    head = small_head().to(device).train()
    features, *rest = head_inputs(proposals, device=device)
    features = [level.requires_grad_() for level in features]
    targets = to_device(random_targets(objects), device)
    losses = head(features, *rest, targets)
    grads = torch.autograd.grad(sum(losses.values()), [*features, *head.parameters()])
    assert all(grad.isfinite().all() for grad in grads)
    assert any(grad.any() for grad in grads) == any(proposals + objects)
    assert (losses["loss_box_reg"] > 0) == any(objects)


@pytest.mark.parametrize(("positives", "negatives", "expected"), [(50, 50, (4, 12)), (2, 50, (2, 14)), (50, 3, (4, 3))])
def test_the_sampler_balances_and_a_seed_repeats_it(positives, negatives, expected, device):
    hit = [0.0, 0, 10, 10]
    ignored = [0.0, 0, 10, 4]
    miss = [50.0, 50, 60, 60]
    boxes = torch.tensor([[hit] * positives + [ignored] * 20 + [miss] * negatives], device=device)
    gt = pad_targets([{"boxes": torch.tensor([hit]), "labels": torch.tensor([1])}], device)
    draws = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        _, rows, match = Sampler(16, 0.25, 0.5, 0.3)(boxes, gt)
        draws.append(rows.tolist())
        assert ((rows < positives).sum(), (rows >= positives + 20).sum()) == expected
        assert len(set(draws[-1])) == sum(expected)
        assert match.tolist() == [0 if row < positives else -1 for row in draws[-1]]
    assert draws[0] == draws[1] != draws[2]


@pytest.mark.parametrize("script", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": torch.tensor([1, 4])}, "object 1 of image 1 has the label 4. Labels run from 1 to 3"),
        ({"labels": torch.tensor([0, 1])}, "object 0 of image 1 has the label 0"),
        ({"labels": torch.tensor([1])}, "image 1 has 2 boxes, but labels of shape"),
        ({"labels": torch.ones(2)}, "labels of image 1 must be integers"),
        ({"boxes": torch.tensor([[0.0, 0, 5, 5], [3, 3, 3, 9]])}, "object 1 of image 1 has the box"),
        ({"boxes": torch.full((2, 4), torch.nan)}, "object 0 of image 1 has the box"),
        ({"boxes": torch.ones(2, 5)}, r"boxes of image 1 must have shape \[N, 4\]"),
    ],
)
def test_bad_targets_are_named(change, message, script):
    head = small_head()
    targets = random_targets()
    targets[1] |= change
    with pytest.raises(torch.jit.Error if script else ValueError, match=message):
        (torch.jit.script(head) if script else head)(*head_inputs(), targets)


def test_default_layers_fit_the_pooler():
    pool = PyramidRoIAlign((2, 3), (8,), levels=[1], preset=Preset(aligned=True))
    head = RoIHead(8, 5, (4, 8), box_pool=pool)
    assert head.box_head.fc6.weight.shape == (1024, 8 * 2 * 3)
    assert head(*head_inputs())["boxes"].shape == (2, 100, 4)


class DoublesLosses(RoIHead):
    def losses(
        self,
        features: list[torch.Tensor],
        proposals,
        proposal_count,
        image_sizes,
        gt: GroundTruth,
        targets: list[dict[str, torch.Tensor]],
    ) -> dict[str, torch.Tensor]:
        losses = self.default_losses(features, proposals, proposal_count, image_sizes, gt, targets)
        return {name: 2 * loss for name, loss in losses.items()}


def test_an_override_of_losses_scripts_with_public_methods_only():
    plain = small_head(sampler=Sampler(999, 1.0))
    doubling = DoublesLosses(8, 4, (4, 8), box_head=plain.box_head, box_predictor=plain.box_predictor)
    doubling.sampler = plain.sampler
    inputs = (*head_inputs(), random_targets())
    expected = {name: 2 * loss for name, loss in plain(*inputs).items()}
    torch.testing.assert_close(torch.jit.script(doubling)(*inputs), expected)
