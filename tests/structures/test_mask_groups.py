"""Masks that are pasted, encoded and traced together get what each gets alone."""

import numpy as np
import pytest
from pycocotools import mask as coco

from roihead.structures.mask_forms import finish_masks
from roihead.structures.masks import CroppedMask, all_to_polygons, encode_rles, find_contours


def test_crops_give_the_run_lengths_and_the_pixels_of_their_whole_images():
    random = np.random.default_rng(0)
    for _ in range(200):
        size = random.integers(1, 7, 2).tolist()
        crops = []
        images = np.zeros((4, *size), np.uint8)
        for image in images:
            height, width = random.integers(0, np.add(size, 1)).tolist()
            top, left = random.integers(0, np.subtract(size, (height, width)) + 1).tolist()
            crops.append(CroppedMask(random.random((height, width)) < random.choice([0, 0.6, 1]), top, left))
            image[top : top + height, left : left + width] = crops[-1].pixels
        expected = [rle["counts"] for rle in coco.encode(np.asfortranarray(images.transpose(1, 2, 0)))]
        assert [rle["counts"].encode() for rle in encode_rles(crops, size)] == expected
        for polygons, image, counts in zip(all_to_polygons(crops), images, expected, strict=True):
            assert bool(polygons) == image.any()
            if polygons:
                assert coco.merge(coco.frPyObjects(polygons, *size))["counts"] == counts


def test_a_ring_keeps_only_its_corners():
    pixels = np.ones((3, 3), bool)
    pixels[1, 1] = False
    [[outline, hole]] = find_contours(CroppedMask(pixels, top=20, left=10))
    corners = [[0, 0.5], [0, 2.5], [0.5, 0], [0.5, 3], [2.5, 0], [2.5, 3], [3, 0.5], [3, 2.5]]
    assert sorted((outline - [10, 20]).tolist()) == corners
    assert sorted((hole - [10, 20]).tolist()) == [[1, 1.5], [1.5, 1], [1.5, 2], [2, 1.5]]


@pytest.mark.parametrize("form", ["rle", "polygons"])
def test_a_mask_does_not_depend_on_its_neighbours(form):
    random = np.random.default_rng(0)
    corners = random.uniform(-30, 400, (60, 2))
    boxes = np.hstack([corners, corners + np.exp(random.uniform(0, 6.3, (60, 2)))]).astype(np.float32)
    masks = random.random((60, 6, 6), np.float32)
    size = 450, 500
    alone = [finish_masks(mask[None], box[None], size, False, form)[0] for mask, box in zip(masks, boxes, strict=True)]
    assert finish_masks(masks, boxes, size, False, form) == alone
    assert finish_masks(masks[:0], boxes[:0], size, False, form) == []
