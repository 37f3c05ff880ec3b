"""Oriented boxes: their geometry, their coders and loss, and a head that uses them."""

import math

import numpy as np
import pytest
import torch
from support.op_inputs.tensors import random_boxes, randomly_rotated

from roihead import RoIHead, ops, rotated
from roihead.head import IoULoss, RotatedIoULoss, Suppression
from roihead.head.box.oriented import MidpointCoder, OrientedCoder, by_long_side, enclosing_boxes, scale_rotated_boxes
from roihead.structures import KINDS

ODD = [[30, 20, 40, 1e-3, 33], [30, 20, 10, 10, 45], [30, 20, 10, 10, 0], [9, 9, 4, 8, 90], [5, 6, 7, 8, 36e5 + 30]]


def some_boxes(count=40):
    torch.manual_seed(count)
    return torch.cat([randomly_rotated(random_boxes(count, 60, 80, smallest=15), 200), torch.tensor(ODD)])


def other_forms(boxes):
    """Returns the same boxes, written with other angles and sides."""
    swapped = boxes[:, [0, 1, 3, 2, 4]]
    one_degree = torch.tensor([0, 0, 0, 0, 1])
    return [boxes + 180 * one_degree, swapped + 90 * one_degree, swapped - 630 * one_degree]


def assert_same_corners(first, second, tolerance=1e-3):
    apart = np.linalg.norm(np.asarray(first)[:, :, None] - np.asarray(second)[:, None], axis=3)
    assert max(apart.min(1).max(), apart.min(2).max()) < tolerance


def test_corners_by_hand_and_as_opencv_has_them():
    cv2 = pytest.importorskip("cv2")
    pytest.importorskip("shapely")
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
    boxes = some_boxes().numpy()
    theirs = rotated.to_convention(boxes, name)
    assert_same_corners(rotated.to_corners(rotated.from_convention(theirs, name)), rotated.to_corners(boxes))
    degrees = np.round(theirs[:, 4] if name == "opencv" else np.degrees(theirs[:, 4]), 9)
    min_angle, max_angle = {"le90": (-90, 89.999), "le135": (-45, 134.999)}.get(name, (1e-3, 90))
    assert min_angle <= degrees.min() <= degrees.max() <= max_angle
    assert (theirs[:, 2] >= theirs[:, 3]).all() == name.startswith("le")


def test_torch_and_numpy_agree_with_moving_the_corners():
    pytest.importorskip("shapely")
    boxes = some_boxes()
    corners = rotated.to_corners(boxes)
    np.testing.assert_allclose(enclosing_boxes(boxes), np.hstack([corners.min(1), corners.max(1)]), atol=1e-3)
    np.testing.assert_allclose(by_long_side(boxes), rotated.by_long_side(boxes), atol=1e-4)
    assert_same_corners(rotated.to_corners(scale_rotated_boxes(boxes, 2.5, 2.5)), corners * 2.5)
    np.testing.assert_allclose(
        scale_rotated_boxes(boxes, 2, 3), KINDS["oriented"].scale(boxes.numpy(), 2, 3), rtol=1e-5, atol=1e-4
    )
    np.testing.assert_allclose(scale_rotated_boxes(torch.tensor([1.0, 1, 4, 6, 90]), 2, 3), [2, 3, 12, 12, 90])
    np.testing.assert_allclose(rotated.box_iou(boxes, boxes), ops.box_iou_rotated(boxes, boxes, True, False), atol=1e-5)


@pytest.mark.parametrize("as_detectron2", [False, True])
def test_the_op_decodes_what_the_coder_encodes_in_any_form(as_detectron2):
    coder = OrientedCoder(as_detectron2=as_detectron2)
    boxes = some_boxes()[:40].double() + torch.tensor([99, 99, 0, 0, 0])
    references = boxes.flip(0)
    deltas = coder.encode(references, boxes)
    for form in other_forms(boxes):
        torch.testing.assert_close(coder.encode(references, form), deltas)
    assert_same_corners(rotated.to_corners(coder.decode(references, deltas)), rotated.to_corners(boxes))
    count = torch.tensor([40])
    size = torch.tensor([[999, 999]])
    scores = torch.ones(1, 40, 2)
    one = torch.ones(1)
    detections = ops.select_oriented_detections(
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
    assert_same_corners(rotated.to_corners(detections.boxes[0]), rotated.to_corners(boxes))


def test_the_op_decodes_midpoint_offsets_of_slivers_squares_and_any_angle():
    boxes = some_boxes()
    coder = MidpointCoder()
    anchor = [-20.0, -10, 20, 10]
    deltas = coder.encode(torch.tensor([anchor]).expand(len(boxes), 4), boxes)
    images = torch.zeros(len(boxes), 1, 1, 1)
    logits = torch.zeros(len(boxes), 1, 1, 1)
    sizes = torch.ones(len(boxes), 2).int()
    maps = [deltas[:, :, None, None]]
    detections, _, _ = ops.select_oriented_proposals(
        images, sizes, [logits], maps, anchor, [1], coder.weights, min_size=0
    )
    assert_same_corners(rotated.to_corners(detections[:, 0]), rotated.to_corners(boxes))


def test_the_iou_loss_has_the_kernels_value_and_a_true_gradient():
    gt_boxes = some_boxes().double()
    loss = torch.jit.script(RotatedIoULoss())
    near = (gt_boxes + torch.randn(len(gt_boxes), 5) * torch.tensor([3, 3, 0, 0, 20])).requires_grad_()
    assert torch.autograd.gradcheck(lambda boxes: loss(boxes, gt_boxes[:12]), near[:12])
    parallel = gt_boxes + torch.tensor([2, 1, 1, 0, 0])
    empty = gt_boxes * torch.tensor([1, 1, 0, 1, 1])
    for predicted in (near, gt_boxes, parallel, empty, gt_boxes.flip(0), *other_forms(near)):
        predicted = predicted.detach().requires_grad_()
        torch.testing.assert_close(
            loss(predicted, gt_boxes).float(), 1 - ops.box_iou_rotated(predicted, gt_boxes, True, False).diag()
        )
        assert torch.autograd.grad(loss(predicted, gt_boxes).sum(), predicted)[0].isfinite().all()


@pytest.mark.parametrize("options", [{}, {"cascade": True, "regression_loss": RotatedIoULoss()}])
def test_a_scripted_head_has_the_same_losses_for_each_form_of_its_objects(options, device):
    boxes = some_boxes(4).round().clamp(min=1)
    head = RoIHead(4, 3, (4, 8), oriented=True, **options).to(device)
    features = [torch.randn(2, 4, 64 // stride, 80 // stride, device=device) for stride in (4, 8)]
    inputs = (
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
        return model(*inputs, pad([{key: value.to(device) for key, value in target.items()} for target in targets]))

    expected = losses(head, boxes)
    scripted = torch.jit.script(head)
    assert expected["loss_box_reg"] > 0
    for form in other_forms(boxes):
        torch.testing.assert_close(losses(scripted, form), expected)
    torch.testing.assert_close(losses(head, boxes, lambda targets: head.pad(targets, max_ignored=1)), expected)
    sum(expected.values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in head.parameters())
    assert scripted(*inputs)["boxes"].shape == (2, 100, 5)
    with pytest.raises(ValueError, match="a width and a height"):
        losses(head, boxes * torch.tensor([1, 1, 0, 1, 1]))


@pytest.mark.parametrize(
    "part", [{"masks": True}, {"num_keypoints": 2}, {"suppression": Suppression()}, {"regression_loss": IoULoss()}]
)
def test_what_needs_upright_boxes_is_refused(part):
    with pytest.raises(ValueError, match="an oriented head takes no"):
        RoIHead(4, 3, oriented=True, **part)
