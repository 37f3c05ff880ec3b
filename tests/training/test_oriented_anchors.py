"""The anchors and the samples that an oriented run starts with."""

import math

import pytest
import torch
from PIL import Image
from support.datasets import put
from torch.testing import assert_close

from roihead import rotated
from roihead.head import GroundTruth, Sampler
from roihead.training.config import TrainConfig
from roihead.training.prepare import prepare_run


def prepared_model(folder, boxes):
    for index in range(5):
        Image.new("RGB", (128, 64)).save(folder / f"{index}.png")
        rows = [" ".join(map(str, corners.ravel())) + " car 0\n" for corners in rotated.to_corners(boxes)]
        put(folder / f"{index}.txt", "".join(rows))
    config = TrainConfig(model="support.runs:upright_detector", oriented=True, steps=1, include_trained=True)
    return prepare_run(folder, folder / "run", config).trainer.model


@pytest.mark.parametrize(
    ("boxes", "elongations"),
    [
        ([[40, 30, 30, 10, 20], [90, 30, 36, 12, -70]], [3]),
        ([[40, 30, 20, 20, 20], [90, 30, 50, 10, -20]], [1, 5]),
    ],
)
def test_each_size_of_anchor_gets_the_objects_shapes_at_six_angles(boxes, elongations, tmp_path):
    rpn = prepared_model(tmp_path, boxes).rpn
    assert rpn.angles == [-60, -30, 0, 30, 60, 90]
    expected = [
        [side * math.sqrt(elongation), side / math.sqrt(elongation)]
        for side in (20, 32)  # the factory's
        for elongation in elongations
        for _ in rpn.angles
    ]
    anchors = torch.tensor(rpn.cell_anchors).view(-1, 4)
    assert_close(anchors[:, 2:] - anchors[:, :2], torch.tensor(expected), rtol=0.01, atol=0)


def test_jittered_copies_lie_around_their_object_and_padding_has_none():
    sampler = Sampler()
    sampler.jittered_copies = 200
    objects = torch.tensor([[[50.0, 50, 40, 16, 30], [0, 0, 0, 0, 0]]])
    gt = GroundTruth(objects, torch.ones(1, 2, dtype=torch.int64), torch.tensor([1], dtype=torch.int32))
    boxes = sampler.candidates(torch.zeros(1, 0, 5), torch.zeros(1, dtype=torch.int32), gt)
    assert boxes[0, 1::2].isnan().all()
    assert_close(boxes[0, 2::2].median(0).values, objects[0, 0], rtol=0.1, atol=0)
    assert 0.7 < (sampler.matcher(boxes, gt)[0, 2::2] == 0).float().mean() < 1
