"""Rotated NMS and matching skip pairs by bounds on their IoU. No pair near a threshold may be lost that way."""

import math
import random

import pytest
import torch

from roihead import ops, reference

# Each changes the boxes' scale, their distance from the origin, or how thin they are.
SCENES = {
    "plain": {},
    "far": {"offset": 1e6},
    "slivers": {"max_aspect": 1e4},
    "tiny": {"scale": 1e-12},
    "huge": {"scale": 1e13},
}


def partner(box, iou, rng):
    """Returns a box that overlaps `box` by `iou`, in one of the ways for which a bound is tight, or a turned one."""
    x, y, width, height, angle = box
    shift = 0.0
    way = rng.choice(["shifted", "cut short", "nested", "crossed", "turned"])
    if way == "shifted":
        shift = width * (1 - iou) / (1 + iou)
    elif way == "cut short":  # which puts the centres as far apart as they can be
        shift = width * (1 - iou) / 2
        width *= iou
    elif way == "nested":
        width, height = width * math.sqrt(iou), height * math.sqrt(iou)
    elif way == "crossed":
        stretch = (1 + iou) / (2 * iou) if iou else 1
        width, height = width * stretch, height / stretch
    x, y = x + shift * math.cos(math.radians(angle)), y - shift * math.sin(math.radians(angle))
    if way == "turned":
        angle += rng.uniform(-45, 45)
    if rng.random() < 0.5:  # the same box, described from its other side
        return [x, y, height, width, angle + rng.choice([-90, 90, 450])]
    return [x, y, width, height, angle]


def pairs(count, ious, *, scale=1.0, offset=0.0, max_aspect=4.0):
    """Returns `count` scattered boxes and then a partner for each, whose IoU is one of `ious` up to rounding."""
    rng = random.Random(0)
    boxes = []
    for _ in range(count):
        x, y = (offset + rng.uniform(0, 100 * math.sqrt(count)) for _ in range(2))
        side = 2 ** rng.uniform(3, 7)
        sides = rng.sample([side, side / max_aspect ** rng.random()], 2)
        angle = rng.choice([0, 45, 90, rng.uniform(-360, 360), rng.uniform(-360, 360)])
        boxes.append([scale * number for number in (x, y, *sides)] + [angle])
    return torch.tensor(boxes + [partner(box, rng.choice(ious), rng) for box in boxes])


def with_odd_boxes(boxes):
    """Makes one box each empty, inverted, not finite and turned many times."""
    for row, (column, value) in enumerate([(2, 0), (3, -5), (0, math.nan), (4, math.inf), (4, 1e9)]):
        boxes[7 * row + 3, column] = value
    return boxes


@pytest.mark.not_emulated
@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.parametrize("threshold", [0, 0.1, 0.25, 0.5, 0.7, 1])
def test_nms_agrees_with_every_pairs_iou_to_the_last_bit(threshold, scene, device):
    boxes = with_odd_boxes(pairs(400, [threshold], **SCENES[scene])).to(device)  # enough for the CPU's grid
    scores = torch.randint(20, [len(boxes)], generator=torch.Generator().manual_seed(0))
    suppresses = (ops.box_iou_rotated(boxes, boxes, True, False) > threshold).cpu()
    is_out = ~boxes.isfinite().all(1).cpu()
    expected = []
    for index in scores.argsort(descending=True, stable=True).tolist():
        if not is_out[index]:
            expected.append(index)
            is_out |= suppresses[index]
    assert ops.nms_rotated(boxes, scores.float().to(device), threshold, True, False).tolist() == expected
    assert threshold == 1 or 100 < len(expected) < 780


@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.parametrize("threshold", [0.1, 0.5, 0.9])
def test_nms_equals_its_reference_on_either_side_of_the_threshold(threshold, scene, device):
    boxes = with_odd_boxes(pairs(30, [threshold - 1e-5, threshold + 1e-5], **SCENES[scene]))
    scores = torch.rand(len(boxes), generator=torch.Generator().manual_seed(0))
    keep, count = reference.nms_rotated(boxes, scores, torch.zeros(len(boxes)), threshold, True, False)
    assert (
        ops.nms_rotated(boxes.to(device), scores.to(device), threshold, True, False).tolist() == keep[:count].tolist()
    )


@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.parametrize("keep_best", [False, True])
@pytest.mark.parametrize(("foreground", "background"), [(0.5, 0.5), (0.7, 0.3), (0.5, 0), (0, 0), (1, 1)])
def test_matching_agrees_with_every_pairs_iou_to_the_last_bit(foreground, background, keep_best, scene, device):
    objects, boxes = pairs(60, [foreground, background, 0.2], **SCENES[scene]).to(device).chunk(2)
    objects = torch.cat([objects, objects[:5]])  # ties
    boxes = torch.cat([boxes, with_odd_boxes(boxes.clone()), objects[:3]])
    iou = ops.box_iou_rotated(objects, boxes, True, False)
    best_iou, best_object = iou.max(0)
    is_foreground = best_iou >= foreground
    if keep_best:
        is_foreground |= (iou == iou.amax(1, keepdim=True)).any(0)
    expected = torch.where(is_foreground, best_object, torch.where(best_iou < background, -1, -2))
    expected[~boxes.isfinite().all(1)] = -2
    count = torch.tensor([len(objects)], device=device)
    match = ops.match_boxes(boxes[None], objects[None], count, foreground, background, keep_best)
    assert match[0].tolist() == expected.tolist()


def test_an_objects_best_box_goes_to_the_object_that_it_overlaps_most(device):
    """The first box is the first object's best, at an IoU of 0.1. It overlaps the second by 0.2, which has a better."""
    objects = torch.tensor([[[0.0, 0, 10, 1, 30], [0, 0, 2, 10, 30]]], device=device)
    boxes = torch.tensor([[[0.0, 0, 10, 10, 30], [0, 0, 1, 30, 30]]], device=device)
    count = torch.tensor([2], device=device)
    assert ops.match_boxes(boxes, objects, count, 0.7, 0.3, keep_best=True).tolist() == [[1, 1]]
