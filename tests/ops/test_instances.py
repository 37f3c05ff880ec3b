"""Pasting, keypoints, mask targets and matching, against torchvision and by hand."""

import pytest
import torch
from support.commands import assert_succeeded, python
from support.op_inputs.tensors import random_boxes

from roihead import ops


@pytest.fixture
def roi_heads():
    return pytest.importorskip("torchvision.models.detection.roi_heads", reason="needs torchvision")


@pytest.mark.may_skip
def test_pasting_equals_torchvision(roi_heads, device):
    masks = torch.rand(19, 28, 28)
    boxes = random_boxes(19, 90, 131)
    expected = roi_heads.paste_masks_in_image(masks[:, None], boxes, (90, 131))[:, 0]
    torch.testing.assert_close(ops.paste_masks(masks.to(device), boxes.to(device), (90, 131)).cpu(), expected)


def test_aligned_pasting_by_hand(device):
    masks = torch.tensor([[[1.0, 0.5]]], device=device)
    boxes = torch.tensor([[2.0, 0, 6, 1]], device=device)
    pasted = ops.paste_masks(masks, boxes, (1, 8), aligned=True)
    assert pasted.flatten().tolist() == [0, 0.25, 0.75, 0.875, 0.625, 0.375, 0.125, 0]
    assert ops.paste_masks(masks, boxes, (1, 8), 0.625, aligned=True).flatten().tolist() == [0, 0, 1, 1, 1, 0, 0, 0]


def test_pasting_as_bool_needs_little_more_than_its_output():
    script = """
import re, torch, roihead.ops
def kilobytes(field): return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
masks, corners = torch.rand(100, 28, 28), torch.rand(100, 2) * 1000
boxes = torch.cat([corners, corners + 40], dim=1)
roihead.ops.paste_masks(masks, boxes, (8, 8), 0.5)
before = kilobytes("VmRSS")
pasted = roihead.ops.paste_masks(masks, boxes, (1080, 1920), 0.5).logical_not_()  # which touches every page
print((kilobytes("VmHWM") - before) * 1024 / pasted.nbytes)"""
    result = python(script)
    assert_succeeded(result)
    assert 0.9 < float(result.stdout) < 1.1


@pytest.mark.may_skip
@pytest.mark.not_emulated
@pytest.mark.parametrize(("count", "threshold"), [(12, None), (40, 0.5)])
def test_a_large_paste_whose_zeros_are_never_written_equals_its_parts(count, threshold, device):
    masks = torch.rand(count, 5, 5, device=device)
    boxes = random_boxes(count, 900, 1000, margin=0.2).to(device)
    parts = [
        ops.paste_masks(*pair, (900, 1000), threshold) for pair in zip(masks.split(1), boxes.split(1), strict=True)
    ]
    assert torch.equal(ops.paste_masks(masks, boxes, (900, 1000), threshold), torch.cat(parts))


def test_keypoints_equal_torchvision(roi_heads, device):
    heatmaps = torch.randn(7, 4, 20, 20)
    boxes = random_boxes(7, 200, 300)
    points, scores = roi_heads.heatmaps_to_keypoints(heatmaps, boxes)
    keypoints = ops.decode_keypoints(heatmaps.to(device), boxes.to(device)).cpu()
    torch.testing.assert_close((keypoints[..., :2], keypoints[..., 2]), (points[..., :2], scores), rtol=1e-5, atol=1e-4)


def test_the_peak_may_lie_away_from_the_heatmaps_own_maximum(device):
    heatmap = torch.zeros(1, 1, 12, 12)
    heatmap[0, 0, 2, 2] = 1.0
    heatmap[0, 0, 8:10, 7:9] = 0.8  # between four equal values the cubic overshoots
    [[(x, y, score)]] = ops.decode_keypoints(heatmap.to(device), torch.tensor([[10.0, 0, 130, 120]], device=device))
    assert abs(x - 90) == 0.5
    assert abs(y - 90) == 0.5
    assert score > 1.1


@pytest.mark.may_skip
def test_mask_targets_equal_torchvision(roi_heads, device):
    masks = torch.rand(3, 90, 131) > 0.5
    boxes = random_boxes(19, 90, 131)
    index = torch.randint(3, [19])
    targets = ops.mask_targets(masks.to(device), boxes.to(device), index.to(device), (14, 14)).cpu()
    torch.testing.assert_close(targets, roi_heads.project_masks_on_boxes(masks, boxes, index, 14))


def test_a_mask_index_out_of_range(device, on_gpu):
    masks = torch.ones(1, 4, 4, dtype=torch.bool, device=device)
    boxes = torch.tensor([[0.0, 0, 2, 2]], device=device)
    mask_index = torch.tensor([1], device=device)
    if on_gpu:
        assert ops.mask_targets(masks, boxes, mask_index, (1, 1)).item() == 0
    else:
        with pytest.raises(RuntimeError, match="box 0 has mask index 1, but there are 1 masks"):
            ops.mask_targets(masks, boxes, mask_index, (1, 1))


@pytest.mark.may_skip
@pytest.mark.parametrize("keep_best", [False, True])
def test_matching_equals_torchvision(roi_heads, keep_best, device):
    boxes = random_boxes(989, 60, 80).round()
    objects = random_boxes(19, 60, 80, smallest=6).round()
    expected = roi_heads.det_utils.Matcher(0.6, 0.3, keep_best)(roi_heads.box_ops.box_iou(objects, boxes))
    match = ops.match_boxes(
        boxes[None].to(device), objects[None].to(device), torch.tensor([19], device=device), 0.6, 0.3, keep_best
    )
    assert match[0].tolist() == expected.tolist()
