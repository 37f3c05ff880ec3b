"""Oriented boxes: their geometry, their coders and loss, and a head that uses them."""

import math

import numpy as np
import pytest
import torch
from support.op_inputs.tensors import random_boxes, turned

from roihead import RoIHead, ops, rotated
from roihead.head import IoULoss, RotatedIoULoss, Suppression
from roihead.head.box.oriented import MidpointCoder, OrientedCoder, by_long_side, enclosing_boxes, scaled

ODD = [[30, 20, 40, 1e-3, 33], [30, 20, 10, 10, 45], [30, 20, 10, 10, 0], [9, 9, 4, 8, 90], [5, 6, 7, 8, 36e5 + 30]]


def some_boxes(count=40):
    torch.manual_seed(count)
    return torch.cat([turned(random_boxes(count, 60, 80, smallest=15), 200), torch.tensor(ODD)])


def other_forms(boxes):
    swapped = boxes[:, [0, 1, 3, 2, 4]]
    return [own + torch.tensor([0, 0, 0, 0, turn]) for own, turn in ((boxes, 180), (swapped, 90), (swapped, -630))]


def assert_same_corners(first, second, tolerance=1e-3):
    apart = np.linalg.norm(np.asarray(first)[:, :, None] - np.asarray(second)[:, None], axis=3)
    assert max(apart.min(1).max(), apart.min(2).max()) < tolerance


def test_corners_by_hand_and_as_opencv_has_them():
    cv2, _ = pytest.importorskip("cv2"), pytest.importorskip("shapely")
    # Turned a quarter counter-clockwise, the top left corner is at the bottom left.
    np.testing.assert_allclose(rotated.to_corners([10, 20, 8, 2, 90]), [[9, 24], [9, 16], [11, 16], [11, 24]])
    boxes = some_boxes().numpy()
    theirs = [cv2.boxPoints(((x, y), (w, h), angle)) for x, y, w, h, angle in rotated.to_convention(boxes, "opencv")]
    assert_same_corners(rotated.to_corners(boxes), theirs)
    assert_same_corners(rotated.to_corners(rotated.from_corners(theirs)), theirs)
    for points in np.random.default_rng(0).uniform(0, 99, (20, 9, 2)).astype(np.float32):
        assert rotated.from_corners(points)[2:4].prod() == pytest.approx(math.prod(cv2.minAreaRect(points)[1]), 1e-4)
    np.testing.assert_allclose(
        rotated.from_corners([[[1, 1], [1, 5]], [[2, 3], [2, 3]]]), [[1, 3, 4, 0, 90], [2, 3, 0, 0, 0]]
    )
    assert (rotated.to_corners([]).shape, rotated.from_corners(np.zeros((0, 4, 2))).shape) == ((0, 4, 2), (0, 5))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("opencv", [8, 2, 60]),
        ("oc", [8, 2, math.pi / 3]),
        ("le90", [8, 2, math.pi / 3]),
        ("le135", [8, 2, math.pi / 3]),
    ],
)
def test_other_conventions(name, expected):
    np.testing.assert_allclose(rotated.to_convention([1, 2, 2, 8, 30], name)[2:], expected)
    theirs = rotated.to_convention(boxes := some_boxes().numpy(), name)
    assert_same_corners(rotated.to_corners(rotated.from_convention(theirs, name)), rotated.to_corners(boxes))
    degrees = np.round(theirs[:, 4] if name == "opencv" else np.degrees(theirs[:, 4]), 9)
    least, most = {"le90": (-90, 89.999), "le135": (-45, 134.999)}.get(name, (1e-3, 90))
    assert least <= degrees.min() <= degrees.max() <= most
    assert (theirs[:, 2] >= theirs[:, 3]).all() == name.startswith("le")


def test_torch_and_numpy_agree_with_moving_the_corners():
    pytest.importorskip("shapely")
    boxes = some_boxes()
    corners = rotated.to_corners(boxes)
    np.testing.assert_allclose(enclosing_boxes(boxes), np.hstack([corners.min(1), corners.max(1)]), atol=1e-3)
    np.testing.assert_allclose(by_long_side(boxes), rotated.by_long_side(boxes), atol=1e-4)
    assert_same_corners(rotated.to_corners(scaled(boxes, 2.5, 2.5)), corners * 2.5)
    np.testing.assert_allclose(scaled(boxes, 2, 3), rotated.scaled(boxes.numpy(), 2, 3), rtol=1e-5, atol=1e-4)
    np.testing.assert_allclose(scaled(torch.tensor([1.0, 1, 4, 6, 90]), 2, 3), [2, 3, 12, 12, 90])
    np.testing.assert_allclose(
        rotated.overlaps(boxes, boxes), ops.box_iou_rotated(boxes, boxes, True, False), atol=1e-5
    )


@pytest.mark.parametrize("as_detectron2", [False, True])
def test_the_op_decodes_what_the_coder_encodes_in_any_form(as_detectron2):
    coder, boxes = (
        OrientedCoder(as_detectron2=as_detectron2),
        some_boxes()[:40].double() + torch.tensor([99, 99, 0, 0, 0]),
    )
    references = boxes.flip(0)
    deltas = coder.encode(references, boxes)
    for form in other_forms(boxes):
        torch.testing.assert_close(coder.encode(references, form), deltas)
    assert_same_corners(rotated.to_corners(coder.decode(references, deltas)), rotated.to_corners(boxes))
    count, size, scores, one = torch.tensor([40]), torch.tensor([[999, 999]]), torch.ones(1, 40, 2), torch.ones(1)
    found = ops.select_oriented_detections(
        references[None],
        count,
        size,
        scores,
        deltas[None],
        one * 0,
        one,
        coder.weights,
        40,
        as_detectron2=as_detectron2,
    )
    assert_same_corners(rotated.to_corners(found.boxes[0]), rotated.to_corners(boxes))


def test_the_op_decodes_midpoint_offsets_of_slivers_squares_and_any_angle():
    boxes, coder, anchor = some_boxes(), MidpointCoder(), [-20.0, -10, 20, 10]
    deltas = coder.encode(torch.tensor([anchor]).expand(len(boxes), 4), boxes)
    images, logits = torch.zeros(len(boxes), 1, 1, 1), torch.zeros(len(boxes), 1, 1, 1)
    sizes, maps = torch.ones(len(boxes), 2).int(), [deltas[:, :, None, None]]
    found, _, _ = ops.select_oriented_proposals(images, sizes, [logits], maps, anchor, [1], coder.weights, min_size=0)
    assert_same_corners(rotated.to_corners(found[:, 0]), rotated.to_corners(boxes))


def test_the_iou_loss_has_the_kernels_value_and_a_true_gradient():
    wanted, loss = some_boxes().double(), torch.jit.script(RotatedIoULoss())
    near = (wanted + torch.randn(len(wanted), 5) * torch.tensor([3, 3, 0, 0, 20])).requires_grad_()
    assert torch.autograd.gradcheck(lambda boxes: loss(boxes, wanted[:12]), near[:12])
    parallel, empty = wanted + torch.tensor([2, 1, 1, 0, 0]), wanted * torch.tensor([1, 1, 0, 1, 1])
    for own in (near, wanted, parallel, empty, wanted.flip(0), *other_forms(near)):
        own = own.detach().requires_grad_()
        torch.testing.assert_close(loss(own, wanted).float(), 1 - ops.box_iou_rotated(own, wanted, True, False).diag())
        assert torch.autograd.grad(loss(own, wanted).sum(), own)[0].isfinite().all()


@pytest.mark.parametrize("options", [{}, {"cascade": True, "regression_loss": RotatedIoULoss()}])
def test_a_scripted_head_has_the_same_losses_for_each_form_of_its_objects(options, device):
    boxes, head = some_boxes(4).round().clamp(min=1), RoIHead(4, 3, (4, 8), oriented=True, **options).to(device)
    features = [torch.randn(2, 4, 64 // stride, 80 // stride, device=device) for stride in (4, 8)]
    given = (
        features,
        some_boxes(30).repeat(2, 1, 1).to(device),
        torch.tensor([35, 9], device=device),
        torch.tensor([[64, 80]] * 2, device=device),
    )

    def losses(model, form, pad=lambda targets: targets):
        torch.manual_seed(0)
        first = {
            "boxes": form,
            "labels": torch.ones(len(form)).long(),
            "ignore_boxes": torch.tensor([[0.0, 0, 30, 30]]),
        }
        targets = first, {"boxes": torch.zeros(0, 5), "labels": torch.zeros(0).long()}
        return model(*given, pad([{key: value.to(device) for key, value in own.items()} for own in targets]))

    expected, scripted = losses(head, boxes), torch.jit.script(head)
    assert expected["loss_box_reg"] > 0
    for form in other_forms(boxes):
        torch.testing.assert_close(losses(scripted, form), expected)
    torch.testing.assert_close(losses(head, boxes, lambda targets: head.pad(targets, max_ignored=1)), expected)
    sum(expected.values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in head.parameters())
    assert scripted(*given)["boxes"].shape == (2, 100, 5)
    with pytest.raises(ValueError, match="a width and a height"):
        losses(head, boxes * torch.tensor([1, 1, 0, 1, 1]))


@pytest.mark.parametrize(
    "part", [{"masks": True}, {"num_keypoints": 2}, {"suppression": Suppression()}, {"regression_loss": IoULoss()}]
)
def test_what_needs_upright_boxes_is_refused(part):
    with pytest.raises(ValueError, match="an oriented head takes no"):
        RoIHead(4, 3, oriented=True, **part)
