"""Relation, against a loop over every pair of RoIs."""

import math

import pytest
import torch
from support.op_inputs.tensors import random_boxes

from roihead.ops import Relation


def embedding(box, other):
    x, y = (box[:2] + box[2:]) / 2
    width, height = box[2:] - box[:2]
    other_x, other_y = (other[:2] + other[2:]) / 2
    other_width, other_height = other[2:] - other[:2]
    ratios = [
        max(abs(x - other_x) / width, 1e-3),
        max(abs(y - other_y) / height, 1e-3),
        other_width / width,
        other_height / height,
    ]
    angles = [100 * math.log(ratio) / 1000 ** (step / 2) for ratio in ratios for step in range(2)]
    return torch.tensor([*map(math.sin, angles), *map(math.cos, angles)])


def double_loop(module, mode, x, boxes, count, context):
    """Computes the module one receiver and one sender at a time, for 2 heads, keys of 3 and a width of 8."""
    result = torch.zeros_like(x)
    senders, sender_boxes, sender_count = context or (x, boxes, count)
    for image in range(len(x)):
        for i in range(count[image]):
            total = torch.zeros(2, 4)
            weight_sum = torch.zeros(2, 1)
            for j in range(sender_count[image]):
                if mode == "attention":
                    products = module.query(x[image, i]) * module.key(senders[image, j])
                    affinity = products.view(2, 3).sum(1) / math.sqrt(3)
                    closeness = module.geometry(embedding(boxes[image, i], sender_boxes[image, j])).clamp(min=1e-6)
                    weight = (closeness * affinity.exp())[:, None]
                elif context is None and i == j:
                    weight = torch.zeros(2, 1)
                else:
                    weight = torch.ones(2, 1)
                total = total + weight * module.value(senders[image, j]).view(2, 4)
                weight_sum = weight_sum + weight
            message = total if mode == "sum" or not weight_sum.any() else total / weight_sum
            result[image, i] = x[image, i] + message.flatten()
    return result


def rois(counts, rows):
    """Returns random vectors, boxes and counts, whose padding is NaN."""
    count = torch.tensor(counts)
    padding = (torch.arange(rows) >= count[:, None])[:, :, None]
    x = torch.randn(len(counts), rows, 8)
    boxes = random_boxes(len(counts) * rows, 90, 90, smallest=4).view(len(counts), rows, 4)
    return x.masked_fill(padding, math.nan).requires_grad_(), boxes.masked_fill(padding, math.nan), count


@pytest.mark.parametrize("mode", ["sum", "mean", "attention"])
@pytest.mark.parametrize("with_context", [False, True])
@pytest.mark.parametrize("script", [False, True])
def test_equals_a_double_loop_forward_and_backward(mode, with_context, script):
    module = Relation(8, mode, heads=2, key_width=3, geometry_width=16)
    receivers = rois([5, 1, 0, 3], 5)
    context = rois([2, 3, 3, 0], 3) if with_context else None
    tested = torch.jit.script(module) if script else module
    ours = tested(*receivers, context)
    expected = double_loop(module, mode, *receivers, context)
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-3)  # the embedding's angles reach 700 radians

    leaves = [receivers[0], *module.parameters()]
    if with_context:
        leaves.append(context[0])
    grad = torch.randn_like(ours)
    our_grads = torch.autograd.grad(ours, leaves, grad)
    expected_grads = torch.autograd.grad(expected, leaves, grad)
    torch.testing.assert_close(our_grads, expected_grads, rtol=1e-2, atol=1e-3)
