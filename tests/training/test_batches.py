"""Targets, their augmentation, and the model that is adapted to the data."""

import dataclasses

import numpy as np
import pycocotools.mask
import pytest
import torch
from support.datasets import LAYOUTS, written
from support.models import built_detector
from torchvision.transforms import v2

from roihead.data.labels import read_dataset
from roihead.models.adapting import anchor_sides
from roihead.models.sources import model_source
from roihead.structures.annotation import Annotation
from roihead.structures.dataset import Sample
from roihead.training.augmentation import color_jitter
from roihead.training.batches import Batches
from roihead.training.masks import stack_masks
from roihead.training.model import build_model
from roihead.training.planning import plan_geometry
from roihead.training.targets import TargetMaker

FACTORY = "support.models:tiny_mask_detector"


def make_batches(root, flip_axes=(0, 1), **options):
    dataset = read_dataset(root)
    samples = dataset.splits["train"]
    model = built_detector(min_size=96, max_size=300)
    targets = TargetMaker(model, plan_geometry("", samples, dataset.class_names()))
    flip_indices = dataset.keypoint_flip_indices()
    return Batches(samples, targets, model.transform, 2, flip_axes=flip_axes, flip_indices=flip_indices, **options)


@pytest.mark.parametrize("kind", ["boxes", "masks", "keypoints"])
def test_every_format_gives_the_same_batches(kind, tmp_path):
    results = []
    for name, (_, kinds) in LAYOUTS.items():
        if kind in kinds and "label images" not in name:
            batches = make_batches(written(tmp_path / name, name, kind))
            results.append([(batch.images, batch.targets) for batch in (batches[0], batches[5])])
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "flip_axes"), [("masks", (0, 1)), ("keypoints", (0,))])
def test_targets_follow_their_image_through_scaling_and_flips(kind, flip_axes, tmp_path):
    batches = make_batches(written(tmp_path, kind=kind), flip_axes)
    batches.targets.packs_masks = False
    heights = set()
    for step in range(12):
        images, targets, _ = batches[step]
        for image, target in zip(images, targets, strict=True):
            heights.add(image.size(1))
            for row, box in enumerate(target["boxes"]):
                if kind == "masks":
                    ys, xs = target["masks"][row].nonzero().T
                    mask_box = torch.stack([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1])
                    assert (mask_box - box).abs().max() <= 0.51
                    assert (image[0, ys, xs] > image.min() + 0.1).float().mean() > 0.97
                else:  # the left one is still on the left
                    torch.testing.assert_close(target["keypoints"][row, :, :2].flatten(), box[[0, 1, 2, 1]])
    assert min(heights) < 90
    assert max(heights) > 102


def test_processes_share_out_each_epoch(tmp_path):
    written(tmp_path)
    paths = set()
    for rank in (0, 1):
        batches = make_batches(tmp_path, (), rank=rank, world_size=2)
        paths.update(batches[0].paths, batches[1].paths)
    assert len(paths) == 8


def test_a_damaged_image_is_skipped(tmp_path):
    batches = make_batches(written(tmp_path))
    (tmp_path / "images" / "a0.png").write_bytes((tmp_path / "images" / "a1.png").read_bytes()[:50])
    with pytest.warns(UserWarning, match="skipped .*a0.png"):
        assert sum(len(batches[step].images) for step in range(4)) == 8


def test_crowds_become_regions_to_ignore():
    annotations = [
        Annotation("a", (-5, 0, 10, 10)),
        Annotation("a", (20, 0, 60, 30), is_crowd=True),
        Annotation("a", (3, 3, 3, 9)),
    ]
    sample = Sample("", (50, 100), annotations)
    target, _ = TargetMaker(built_detector(), plan_geometry("", [sample], ["a"]))(sample, (100, 200))
    assert target["boxes"].tolist() == [[0, 0, 20, 20]]
    assert target["ignore_boxes"].tolist() == [[40, 0, 120, 60]]


@pytest.mark.parametrize("size", [(50, 100), (133, 251), (7, 19)])
def test_masks_are_those_of_resizing_the_whole_images(size):
    noise = pycocotools.mask.encode(np.asfortranarray(np.random.default_rng(0).random((50, 100)) > 0.5, np.uint8))
    triangles = [3, 4, 40.5, 9, 20, 33.3], [-9, -9, 120, 30, 70, 80], [1, 1, 2, 1, 2, 2], [110, 0, 130, 0, 130, 9]
    annotations = [Annotation("a", (0, 0, 9, 9), mask) for mask in (noise, *([triangle] for triangle in triangles))]
    sample = Sample("", (50, 100), annotations)
    _, masks = TargetMaker(built_detector(), plan_geometry("", [sample], ["a"]))(sample, size)
    whole = torch.from_numpy(pycocotools.mask.decode([item.to_rle(sample.size) for item in annotations]))
    expected = v2.functional.resize(whole.permute(2, 0, 1), size, v2.InterpolationMode.NEAREST_EXACT)
    assert torch.equal(stack_masks(masks, size), expected)


@pytest.mark.parametrize("channels", [1, 3])
def test_colours_vary_as_in_torchvision(channels):
    image = torch.rand(channels, 9, 11)
    transform = built_detector().transform
    for seed in range(8):
        torch.manual_seed(seed)
        expected = v2.ColorJitter(0.2, 0.2)(image)
        torch.manual_seed(seed)
        torch.testing.assert_close(color_jitter(image.clone(), transform), expected)


def spec_for_squares(source, side, count, class_names=("a", "b")):
    square = Annotation(class_names[0], (0, 0, side, side), [[0, 0, 9, 0, 9, 9]], [1, 1, 2] * 3)
    return plan_geometry(source, [Sample("", (1000, 1500), [square] * count)], list(class_names))


def test_sizes_anchors_and_limits_follow_the_data():
    small = spec_for_squares("", side=15, count=900)
    large = spec_for_squares("", side=400, count=3)
    assert (small.size, small.anchor, small.detections) == ((800, 1216), 12, 1300)
    assert (large.size, large.anchor, large.detections) == ((320, 480), 32, 10)  # the squares have keypoints
    only_boxes = [Sample("", (1000, 1500), [Annotation("a", (0, 0, 400, 400))])]
    assert plan_geometry("", only_boxes, ["a"]).detections == 100


@pytest.mark.filterwarnings("ignore:the weights are random")
@pytest.mark.parametrize("source", ["keypointrcnn_resnet50_fpn", "timm:resnet10t", FACTORY])
def test_a_model_gets_the_datas_classes_keypoints_and_limits(source):
    spec = spec_for_squares(source, side=15, count=900, class_names="abcdefg")
    model, spec, _ = build_model(model_source(source), "none", spec, has_chosen_size=False)
    head = model.roi_heads
    assert (head.box_predictor.cls_score.out_features, head.box_predictor.bbox_pred.out_features) == (8, 32)
    assert (head.detections_per_img, model.rpn.max_proposals[1]) == (1300, 3900)
    is_name = source != FACTORY  # a factory keeps its own anchors and size
    assert head.num_keypoints == spec.keypoints == (3 if is_name else 0)
    assert (anchor_sides(model)[0] == pytest.approx(12)) == is_name
    assert (model.transform.min_size == [800]) == is_name


def test_a_mask_model_is_refused_for_labels_without_masks():
    spec = dataclasses.replace(spec_for_squares(FACTORY, side=15, count=9), masks=False)
    with pytest.raises(ValueError, match="trains on masks, but the labels have none"):
        build_model(model_source(FACTORY), None, spec, has_chosen_size=False)
