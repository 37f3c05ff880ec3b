"""Targets, their augmentation, and the model that is fitted to the data."""

import dataclasses

import pytest
import torch
from support.datasets import LAYOUTS, put, written
from support.models import built_detector

from roihead.data.labels import read_labels
from roihead.models.adapting import anchor_sides
from roihead.structures.annotations import Example, Object
from roihead.training import planning
from roihead.training.batches import Batches, Targets


def batches_of(root, axes=(0, 1), rank=0, ranks=1):
    labels, model = read_labels(root), built_detector(min_size=96, max_size=300)
    plan = planning.measure("", labels.splits["train"], labels.class_names(), None)
    mirrored = labels.mirrored_keypoints()
    return Batches(labels.splits["train"], Targets(model, plan), model.transform, axes, mirrored, 2, 0, rank, ranks)


@pytest.mark.parametrize("kind", ["boxes", "masks", "keypoints"])
def test_every_format_gives_the_same_batches(kind, tmp_path):
    names = [name for name, (_, kinds) in LAYOUTS.items() if kind in kinds and "label images" not in name]
    first, *others = ([batches_of(written(tmp_path / name, name, kind))[step][:2] for step in (0, 5)] for name in names)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["masks", "keypoints"])
def test_targets_follow_their_image_through_scaling_and_flips(kind, tmp_path):
    batches, sizes = batches_of(written(tmp_path, kind=kind), (0, 1) if kind == "masks" else (0,)), set()
    for images, targets, _ in map(batches.__getitem__, range(12)):
        for image, target in zip(images, targets, strict=True):
            sizes.add(image.size(1))
            for row, box in enumerate(target["boxes"]):
                if kind == "masks":
                    ys, xs = target["masks"][row].nonzero().T
                    assert torch.stack([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]).sub(box).abs().max() <= 0.51
                    assert (image[0, ys, xs] > image.min() + 0.1).float().mean() > 0.97
                else:  # the left one is still on the left
                    torch.testing.assert_close(target["keypoints"][row, :, :2].flatten(), box[[0, 1, 2, 1]])
    assert min(sizes) < 90 < 102 < max(sizes)


def test_ranks_share_out_each_epoch_and_a_damaged_image_is_passed_over(tmp_path):
    written(tmp_path)
    seen = [name for rank in (0, 1) for step in (0, 1) for name in batches_of(tmp_path, (), rank, 2)[step][2]]
    assert len(set(seen)) == 8
    batches = batches_of(tmp_path)
    put(tmp_path / "images" / "a0.png", [])
    (tmp_path / "images" / "a0.png").write_bytes((tmp_path / "images" / "a1.png").read_bytes()[:50])
    with pytest.warns(UserWarning, match="skipped .*a0.png"):
        assert sum(len(batches[step][0]) for step in range(4)) == 8


def test_crowds_become_regions_to_ignore():
    objects = [Object("a", (-5, 0, 10, 10)), Object("a", (20, 0, 60, 30), is_crowd=True), Object("a", (3, 3, 3, 9))]
    example = Example("", (50, 100), objects)
    target = Targets(built_detector(), planning.measure("", [example], ["a"], None))(example, (100, 200))
    assert (target["boxes"].tolist(), target["ignore_boxes"].tolist()) == ([[0, 0, 20, 20]], [[40, 0, 120, 60]])


def plan_for(source, side, count, image=(1000, 1500), names=("a", "b")):
    objects = [Object(names[0], (0, 0, side, side), [[0, 0, 9, 0, 9, 9]], [1, 1, 2] * 3)] * count
    return planning.measure(source, [Example("", image, objects)], list(names), None)


def test_sizes_anchors_and_limits_follow_the_data():
    small, large = plan_for("", 15, 900), plan_for("", 400, 3)
    assert (small.size, small.anchor, small.detections) == ((800, 1216), 12, 1300)
    assert (large.size, large.anchor, large.detections) == ((320, 480), 32, 100)


@pytest.mark.filterwarnings("ignore:the weights are random")
@pytest.mark.parametrize("source", ["keypointrcnn_resnet50_fpn", "timm:resnet10t", "support.models:tiny_mask_detector"])
def test_a_model_gets_the_datas_classes_keypoints_and_limits(source):
    model, plan = planning.start(plan_for(source, 15, 900, names="abcdefg"), "none", True)
    head = model.roi_heads
    assert (head.box_predictor.cls_score.out_features, head.box_predictor.bbox_pred.out_features) == (8, 32)
    assert (head.detections_per_img, model.rpn.max_proposals[1]) == (1300, 3900)
    assert head.num_keypoints == plan.keypoints == (0 if "tiny" in source else 3)
    assert (
        (anchor_sides(model)[0] == pytest.approx(12)) == (model.transform.min_size == [800]) == ("tiny" not in source)
    )
    with pytest.raises(ValueError, match="trains on masks, but the labels have none"):
        planning.start(dataclasses.replace(plan, source="support.models:tiny_mask_detector", masks=False), None, True)
