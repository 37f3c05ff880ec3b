"""Each kind's arithmetic, on arrays and on tensors, against torchvision's and against geometry."""

import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import functional
from torchvision.tv_tensors import BoundingBoxFormat

from roihead import rotated
from roihead.structures import KINDS

SIZE = 60, 100
SHAPES = {"values": (6, 3), "points": (6, 2, 3), "boxes": (6, 4), "oriented": (6, 5), "masks": (6, 4, 5)}


def random_rows(name, seed=0):
    return np.random.default_rng(seed).uniform(1, 50, SHAPES[name]).astype(np.float32)


@pytest.mark.parametrize("name", SHAPES)
def test_arrays_and_tensors_agree_and_stay_unchanged(name):
    kind = KINDS[name]
    values = random_rows(name)
    for method, arguments in ((kind.scale, (2.0, 0.7)), (kind.shift, (3.0, -4.0)), (kind.flip, (1, SIZE))):
        from_array = method(values, *arguments)
        assert from_array.dtype == np.float32
        np.testing.assert_allclose(method(torch.from_numpy(values), *arguments), from_array, rtol=1e-5, atol=1e-4)
    np.testing.assert_array_equal(values, random_rows(name))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("name", "form"), [("boxes", BoundingBoxFormat.XYXY), ("oriented", BoundingBoxFormat.CXCYWHR)])
def test_boxes_flip_as_in_torchvision(name, form, axis):
    boxes = torch.from_numpy(random_rows(name))
    flip = [functional.horizontal_flip_bounding_boxes, functional.vertical_flip_bounding_boxes][axis]
    flipped = KINDS[name].flip(boxes, axis, SIZE)
    expected = flip(boxes, form, SIZE)
    torch.testing.assert_close(flipped[:, :4], expected[:, :4])
    torch.testing.assert_close(flipped[:, 4:] % 180, expected[:, 4:] % 180)  # half a turn gives the same box


@pytest.mark.parametrize("seed", range(3))
def test_an_oriented_box_moves_as_its_corners_do(seed):
    boxes = random_rows("oriented", seed)
    corners = rotated.to_corners(boxes)
    for method, arguments in (("scale", (1.5, 1.5)), ("shift", (7, -2)), ("flip", (0, SIZE)), ("flip", (1, SIZE))):
        moved_boxes = getattr(KINDS["oriented"], method)(boxes, *arguments)
        moved_corners = getattr(KINDS["points"], method)(corners, *arguments)
        np.testing.assert_allclose(np.sort(rotated.to_corners(moved_boxes), 1), np.sort(moved_corners, 1), atol=1e-3)


def test_merging_two_halves_worked_by_hand():
    halves = np.float32([[0, 0, 10, 20], [10, 0, 20, 20]])
    union = np.float32([0, 0, 20, 20])
    assert KINDS["boxes"].merge(halves, halves, union).tolist() == union.tolist()
    assert KINDS["values"].merge(np.array([7, 8]), halves, union) == 7
    masks = np.stack([np.ones((8, 8), np.float32), np.zeros((8, 8), np.float32)])
    is_inside = KINDS["masks"].merge(masks, halves, union) > 0.5
    assert is_inside.tolist() == [[True] * 4 + [False] * 4] * 8
