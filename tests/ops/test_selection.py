"""Detections and proposals, on cases small enough to work by hand."""

import functools
import math
import time
import timeit

import pytest
import torch
from support.cases import arguments, map_tensors, run
from support.op_inputs.tensors import random_boxes

from roihead import ops, reference
from roihead.ops import select_detections, select_proposals


def detect(boxes, probabilities, device, iou=0.5, dtype=torch.float32, **options):
    """Returns each detection's proposal index and label. The deltas are zero, so a detection is its proposal."""
    tensors = (
        torch.tensor([boxes], dtype=torch.float32),
        torch.tensor([len(boxes)]),
        torch.tensor([[100, 100]]),
        torch.tensor([probabilities]).log().to(dtype),
        torch.zeros(1, len(boxes), 4, dtype=dtype),
        torch.tensor([0.05]),
        torch.tensor([iou]),
    )
    detections = select_detections(*(tensor.to(device) for tensor in tensors), **options)
    count = detections.count[0]
    return list(zip(detections.source[0, :count].tolist(), detections.labels[0, :count].tolist(), strict=True))


def test_suppression_needs_more_than_the_threshold(device):
    boxes = [[0, 0, 10, 10], [0, 0, 10, 5]]
    scores = [[0.1, 0.9], [0.2, 0.8]]  # an IoU of exactly a half
    assert detect(boxes, scores, device, iou=0.5) == [(0, 1), (1, 1)]
    assert detect(boxes, scores, device, iou=0.499) == [(0, 1)]


def test_a_suppressed_box_suppresses_nothing(device):
    boxes = [[0, 0, 10, 10], [3, 0, 13, 10], [6, 0, 16, 10]]
    assert detect(boxes, [[0.1, 0.9], [0.2, 0.8], [0.3, 0.7]], device) == [(0, 1), (2, 1)]


def test_classes_compete_only_on_request(device):
    boxes = [[0, 0, 10, 10]]
    scores = [[0.1, 0.3, 0.6]]
    assert detect(boxes, scores, device) == [(0, 2), (0, 1)]
    assert detect(boxes, scores, device, across_classes=True) == [(0, 2)]
    assert detect(boxes, scores, device, background_last=True) == [(0, 1), (0, 0)]


def test_the_same_box_twice_in_a_high_class_under_bfloat16(device):
    scores = [[0.001] * 30 + [0.97]] * 2
    with torch.autocast(device.type, torch.bfloat16):
        assert detect([[10, 10, 42, 42]] * 2, scores, device, dtype=torch.bfloat16) == [(0, 30)]


def test_a_proposal_is_its_anchor_moved_scaled_and_clipped(device):
    objectness = torch.full((1, 1, 2, 2), -9.0)
    deltas = torch.zeros(1, 4, 2, 2)
    objectness[0, 0, 1, 0] = 0
    deltas[0, :, 1, 0] = torch.tensor([0.5, 0, math.log(2), 0])
    images = torch.zeros(1, 3, 32, 32, device=device)
    sizes = torch.tensor([[18, 32]], device=device)
    anchor = [-4.0, -4.0, 4.0, 4.0]
    boxes, scores, count = select_proposals(
        images, sizes, [objectness.to(device)], [deltas.to(device)], anchor, max_proposals=2, score_threshold=0.5
    )
    assert boxes.tolist() == [[[0, 12, pytest.approx(12), 18], [0, 0, 0, 0]]]
    assert (scores.tolist(), count.tolist()) == ([[0.5, 0]], [1])


@pytest.mark.parametrize("op", ["detections", "proposals"])
def test_an_image_does_not_depend_on_its_neighbours(op, device):
    inputs = arguments(op)
    alone = run(op, map_tensors(lambda tensor: tensor[1:] if len(tensor) == 2 else tensor, inputs), device)
    torch.testing.assert_close(alone, [output[1:] for output in run(op, inputs, device)], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        (
            "detections",
            {"deltas": torch.zeros(2, 111, 8)},
            "deltas must have 4 columns, or 4 for each of the 5 classes",
        ),
        ("detections", {"proposal_count": torch.zeros(3).int()}, r"proposal_count must have shape \[B\], with 2"),
        ("detections", {"max_detections": 0}, "max_detections is 0"),
        ("detections", {"coder_weights": [1.0]}, "must hold 4 numbers"),
        ("proposals", {"cell_anchors": [0.0] * 8}, "9 anchors per cell over all levels"),
        ("proposals", {"strides": [4]}, "3 levels but 1 strides"),
        ("proposals", {"maps": [torch.zeros(2, 3, 4, 4)] * 2}, r"its deltas must be \[B 12 4 4\]"),
        ("proposals", {"maps": []}, "at least one tensor"),
    ],
)
def test_mismatched_arguments_are_named(op, change, message, device):
    with pytest.raises(RuntimeError, match=message):
        run(op, arguments(op) | change, device)


@pytest.mark.parametrize(
    ("count", "threshold", "scale"),
    [
        (4500, 0.7, 1),
        (700, 0.3, 1e-3),
        (700, 0.5, 1e13),
        (700, 0.5, 1e-17),
        (700, 0, 1),
        (1500, 0.2, 1),
        (700, 0.1, 1e9),
    ],
)
def test_nms_of_a_long_list_misses_no_overlap(count, threshold, scale, device):
    """The list fills the CPU's grid, and two of a GPU's chunks. Near-duplicates lie across cells and octaves."""
    boxes = random_boxes(count // 2, 300, 400, margin=0.5)
    sides = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
    boxes = torch.cat([boxes, boxes + sides * (1 - threshold) * (torch.rand_like(boxes) - 0.5)]) * scale
    boxes[::50] = boxes[::50].flip(1)
    scores = torch.randperm(count).float()
    groups = torch.randint(2, [count // 2]).repeat(2)
    expected, expected_count = reference.batched_nms(boxes, scores, groups, threshold)
    keep = ops.batched_nms(boxes.to(device), scores.to(device), groups.to(device), threshold)
    assert keep.tolist() == expected[:expected_count].tolist()
    assert len(keep) < 0.9 * count


def test_nms_of_a_list_that_a_gpu_merges_twice(device):
    """By falling score, each 50 boxes are the same, so the first of each stays. Ties go by index."""
    scores = torch.randint(5000, [17500]).float()
    order = scores.argsort(descending=True, stable=True)
    boxes = torch.empty(17500, 4)
    boxes[order] = (torch.arange(17500) // 50 * 2)[:, None] + torch.tensor([0.0, 0, 1, 1])
    assert ops.nms(boxes.to(device), scores.to(device), 0.5).tolist() == order[::50].tolist()


def sparse_rotated(count):
    """Returns rotated boxes of 4 to 120 px, equally dense at any count, and their scores."""
    sides = torch.empty(count, 1).uniform_(2, 6).exp2() * torch.empty(count, 2).uniform_(1, 2)
    return torch.cat([torch.rand(count, 2) * 50 * count**0.5, sides, torch.rand(count, 1) * 360], 1), torch.rand(count)


@pytest.mark.not_emulated
@pytest.mark.parametrize("threshold", [0, 0.3])
def test_rotated_nms_of_a_long_list_misses_no_overlap(threshold, device):
    boxes, scores = sparse_rotated(3000)
    boxes[::500, 2] = 2000
    overlaps = ops.box_iou_rotated(boxes, boxes, True, True) > threshold
    expected = []
    for index in scores.argsort(descending=True, stable=True).tolist():
        if not overlaps[index, expected].any():
            expected.append(index)
    assert ops.nms_rotated(boxes.to(device), scores.to(device), threshold, True, True).tolist() == expected
    assert len(expected) < 2950


@pytest.mark.not_emulated
def test_rotated_nms_on_a_cpu_is_near_linear():
    def seconds(count):
        call = functools.partial(ops.nms_rotated, *sparse_rotated(count), 0.3, True, True)
        return min(timeit.repeat(call, number=1, repeat=3, timer=time.thread_time))

    assert seconds(100_000) < 35 * seconds(10_000)  # all pairs would take 100 times as long
