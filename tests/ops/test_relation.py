import math

import pytest
import torch
from support.op_inputs.tensors import random_boxes

from roihead.ops import Relation


def embedding(box, other):
    (x, y), (width, height) = (box[:2] + box[2:]) / 2, box[2:] - box[:2]
    (other_x, other_y), (other_width, other_height) = (other[:2] + other[2:]) / 2, other[2:] - other[:2]
    ratios = [
        max(abs(x - other_x) / width, 1e-3),
        max(abs(y - other_y) / height, 1e-3),
        other_width / width,
        other_height / height,
    ]
    angles = [100 * math.log(ratio) / 1000 ** (step / 2) for ratio in ratios for step in range(2)]
    return torch.tensor([*map(math.sin, angles), *map(math.cos, angles)])


def double_loop(module, mode, x, boxes, count, context):
    """One receiver and one sender at a time, with 2 heads, keys of 3 and a width of 8."""
    result, (senders, sender_boxes, sender_count) = torch.zeros_like(x), context or (x, boxes, count)
    for image in range(len(x)):
        for i in range(count[image]):
            total, weight_sum = torch.zeros(2, 4), torch.zeros(2, 1)
            for j in range(sender_count[image]):
                weight = torch.full((2, 1), float(context is not None or i != j))
                if mode == "attention":
                    affinity = (module.query(x[image, i]) * module.key(senders[image, j])).view(2, 3).sum(
                        1
                    ) / math.sqrt(3)
                    closeness = module.geometry(embedding(boxes[image, i], sender_boxes[image, j])).clamp(min=1e-6)
                    weight = (closeness * affinity.exp())[:, None]
                total, weight_sum = total + weight * module.value(senders[image, j]).view(2, 4), weight_sum + weight
            message = total if mode == "sum" or not weight_sum.any() else total / weight_sum
            result[image, i] = x[image, i] + message.flatten()
    return result


def rois(counts, rows):
    """Their padding is NaN."""
    count = torch.tensor(counts)
    padding = (torch.arange(rows) >= count[:, None])[:, :, None]
    x, boxes = (
        torch.randn(len(counts), rows, 8),
        random_boxes(len(counts) * rows, 90, 90, smallest=4).view(len(counts), rows, 4),
    )
    return x.masked_fill(padding, math.nan).requires_grad_(), boxes.masked_fill(padding, math.nan), count


@pytest.mark.parametrize("mode", ["sum", "mean", "attention"])
@pytest.mark.parametrize("with_context", [False, True])
@pytest.mark.parametrize("script", [False, True])
def test_equals_a_double_loop_forward_and_backward(mode, with_context, script):
    module = Relation(8, mode, heads=2, key_width=3, geometry_width=16)
    own, context = rois([5, 1, 0, 3], 5), rois([2, 3, 3, 0], 3) if with_context else None
    ours, expected = (
        (torch.jit.script(module) if script else module)(*own, context),
        double_loop(module, mode, *own, context),
    )
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-3)  # the embedding's angles reach 700 radians
    leaves, grad = [own[0], *(context or ())[:1], *module.parameters()], torch.randn_like(ours)
    for a, b in zip(*(torch.autograd.grad(result, leaves, grad) for result in (ours, expected)), strict=True):
        torch.testing.assert_close(a, b, rtol=1e-2, atol=1e-3)
