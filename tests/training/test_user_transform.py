"""A target follows a user's torchvision transform. The image shows where each object went."""

import random

import numpy as np
import pytest
import torch
from torchvision import transforms
from torchvision.transforms import v2

from roihead.structures.attributes import Attribute
from roihead.structures.masks import CroppedMask
from roihead.training.fields import FieldTargets
from roihead.training.masks import stack_masks
from roihead.training.user_transform import UserTransform

KINDS = {"boxes": "boxes", "ignore_boxes": "boxes", "keypoints": "points", "parts": "boxes"}
BOXES = torch.tensor([[4.0, 6, 20, 18], [30, 20, 50, 36], [56, 4, 76, 24]])


def example():
    """Returns an image of 40 by 80 whose three channels each show one object, with its target and its masks."""
    masks = [CroppedMask(np.ones((y2 - y1, x2 - x1), bool), y1, x1) for x1, y1, x2, y2 in BOXES.int().tolist()]
    left = torch.cat([BOXES[:, :2] + 2, torch.full((3, 1), 2.0)], 1)
    right = torch.cat([BOXES[:, 2:] - 2, torch.full((3, 1), 1.0)], 1)
    target = {
        "boxes": BOXES.clone(),
        "labels": torch.tensor([7, 8, 9]),
        "weight": torch.tensor([0.0, 1, 2]),
        "keypoints": torch.stack([left, right], 1),
        "parts": BOXES + torch.tensor([1, 1, -1, -1]),
        "ignore_boxes": torch.tensor([[60.0, 30, 70, 38]]),
    }
    return stack_masks(masks, (40, 80)).float(), target, masks


def apply(transform, largest_size=lambda size: size, **options):
    return UserTransform(transform, KINDS, **options)(*example(), largest_size)


def test_a_flip_mirrors_everything_and_swaps_the_keypoints():
    _, target, masks = apply(v2.RandomHorizontalFlip(1), flip_indices=[1, 0])
    assert target["boxes"][0].tolist() == [60, 6, 76, 18]
    assert target["parts"][0].tolist() == [61, 7, 75, 17]
    assert target["keypoints"][0].tolist() == [[62, 16, 1], [74, 8, 2]]
    assert target["ignore_boxes"].tolist() == [[10, 30, 20, 38]]
    assert (masks[0].top, masks[0].left) == (6, 60)
    _, target, _ = apply(v2.Compose([v2.RandomHorizontalFlip(1), v2.RandomVerticalFlip(1)]), flip_indices=[1, 0])
    assert target["keypoints"][0].tolist() == [[74, 32, 2], [62, 24, 1]]  # two flips are a rotation


@pytest.mark.parametrize("last", [v2.Identity(), v2.SanitizeBoundingBoxes()])
def test_a_crop_drops_an_object_from_every_key(last):
    image, target, masks = apply(v2.Compose([v2.CenterCrop((40, 40)), last]))
    assert image.shape == (3, 40, 40)
    assert target["labels"].tolist() == [8, 9]
    assert target["weight"].tolist() == [1, 2]
    assert target["boxes"].tolist() == [[10, 20, 30, 36], [36, 4, 40, 24]]
    assert target["keypoints"][1].tolist() == [[38, 6, 2], [54, 22, 0]]
    assert (len(masks), len(target["parts"]), len(target["ignore_boxes"])) == (2, 2, 0)


@pytest.mark.parametrize("seed", range(12))
def test_masks_and_boxes_stay_on_their_objects(seed):
    torch.manual_seed(seed)
    steps = [v2.RandomZoomOut(side_range=(1, 2)), v2.RandomIoUCrop(), v2.RandomHorizontalFlip(), v2.RandomRotation(30)]
    image, target, masks = apply(v2.Compose([*steps, v2.SanitizeBoundingBoxes()]))
    whole_masks = stack_masks(masks, image.shape[1:])
    for row, channel in enumerate(target["weight"].int().tolist()):
        assert torch.equal(whole_masks[row].float(), image[channel])
        y, x = image[channel].nonzero().T
        x1, y1, x2, y2 = target["boxes"][row].tolist()
        assert x1 - 1 <= x.min() <= x.max() <= x2
        assert y1 - 1 <= y.min() <= y.max() <= y2


NAN = float("nan")


@pytest.mark.parametrize(
    ("transform", "sides", "poses", "areas"),
    [
        (v2.ColorJitter(0.5), [0, 1, 0], [1, 1, 0], [10, 20, 30]),
        (v2.RandomHorizontalFlip(1), [1, 0, 1], [NAN] * 3, [10, 20, 30]),
        (v2.RandomRotation((5, 5), expand=True), [NAN] * 3, [NAN] * 3, [10, 20, 30]),
        (v2.Resize((20, 80)), [0, 1, 0], [1, 1, 0], [5, 10, 15]),
        (v2.CenterCrop((40, 40)), [1, 0], [1, 0], [20, NAN]),
    ],
)
def test_attributes_follow_what_the_transform_did(transform, sides, poses, areas):
    attributes = [
        Attribute("side", "text", ["left", "right"], on_flip="swap", swaps=[1, 0]),
        Attribute("pose", "text", ["sitting", "standing"]),
        Attribute("size", "number", size_power=2, on_flip="fixed"),
    ]
    fields = FieldTargets(attributes)
    image, target, masks = example()
    columns = [attribute.column for attribute in attributes]
    target |= dict(zip(columns, torch.tensor([[0.0, 1, 0], [1, 1, 0], [10, 20, 30]]), strict=True))
    _, moved, _ = UserTransform(transform, KINDS | fields.kinds, fields=fields)(image, target, masks, lambda size: size)
    actual = torch.stack([moved[column] for column in columns])
    torch.testing.assert_close(actual, torch.tensor([sides, poses, areas]).float(), equal_nan=True, rtol=1e-4, atol=0)


def test_an_oriented_box_turns_with_the_image():
    target = {"boxes": torch.tensor([[60.0, 40, 20, 6, 10]]), "ignore_boxes": torch.zeros(0, 4)}
    transform = UserTransform(v2.RandomRotation((30, 30)), {"boxes": "oriented"})
    _, moved, _ = transform(torch.zeros(3, 80, 80), target, [], lambda size: size)
    assert moved["boxes"][0].tolist() == pytest.approx([40 + 20 * 3**0.5 / 2, 30, 20, 6, 40], abs=1e-3)


def test_an_image_with_no_objects_passes():
    image, target, _ = example()
    empty = {key: values[:0] for key, values in target.items()}
    steps = [v2.RandomRotation(30), v2.RandomHorizontalFlip(1), v2.RandomCrop(30), v2.SanitizeBoundingBoxes()]
    _, moved, masks = UserTransform(v2.Compose(steps), KINDS, [1, 0])(image, empty, [], lambda size: size)
    torch.testing.assert_close(moved, empty)
    assert masks == []


def test_an_image_that_grows_past_the_models_size_is_shrunk():
    image, target, masks = apply(v2.Pad((0, 0, 80, 40)), largest_size=lambda size: (40, 80))
    assert image.shape == (3, 40, 80)
    assert torch.equal(target["boxes"], BOXES / 2)
    assert target["keypoints"][0, 0].tolist() == [3, 4, 2]
    assert masks[0].pixels.shape == (6, 8)


def test_every_random_generator_follows_the_steps_seed():
    def brighten(image, target):
        return image + random.random() + np.random.rand(), target

    sums = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        random.random()
        sums.append(apply(brighten)[0].sum())
    assert sums[0] == sums[1] != sums[2]


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (v2.Compose([v2.Normalize([0.5], [0.5])]), "normalises its images itself"),
        (transforms.RandomHorizontalFlip(), "would not move the labels"),
        (v2.Grayscale(), r"shape \[3, H, W\]"),
        (lambda image, target: image, "and the target"),
        (lambda image, target: (image, {"boxes": target["boxes"]}), "leaves out labels"),
        (lambda image, target: (image, target | {"labels": target["labels"] + 1}), "change none"),
    ],
)
def test_a_transform_that_would_spoil_the_run_is_refused(transform, message):
    with pytest.raises(ValueError, match=message):
        apply(transform)
