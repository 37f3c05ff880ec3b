"""Runs on labels in which some objects, or all, have no mask or keypoints."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from support.commands import assert_succeeded, run
from support.datasets import written
from torchvision.transforms.functional import to_tensor

from roihead import Detections
from roihead.data.labels import read_dataset
from roihead.evaluation.errors import count_mistakes
from roihead.evaluation.evaluator import Evaluator
from roihead.export import Predictor, load_model
from roihead.structures.annotation import Annotation, labelled_iou_types
from roihead.structures.dataset import Sample
from roihead.training.config import TrainConfig
from roihead.training.padded_batches import PaddedBatches
from roihead.training.planning import plan_geometry
from roihead.training.prepare import prepare_run

MASKS = "support.runs:with_norms"
KEYPOINTS = "support.runs:keypoint_detector"
BOX = [0, 0, 10, 10]
TRIANGLE = [[0, 0, 10, 0, 10, 10]]


def edited(folder, kind, change):
    """Writes the data set of shapes, with `change` applied to each COCO annotation."""
    written(folder, kind=kind)
    for path in folder.glob("*.json"):
        coco = json.loads(path.read_text())
        for annotation in coco["annotations"]:
            change(annotation)
        path.write_text(json.dumps(coco))
    return folder


def trained(data, output, scripted=False, **options):
    """Returns a finished run, with no export. Scripting takes most of its time."""
    prepared = prepare_run(data, output, TrainConfig(steps=2, device="cpu", workers=0, **options))
    with pytest.MonkeyPatch.context() as patch:
        if not scripted:
            patch.setattr(torch.jit, "script", lambda model: model)
        prepared.train()
    return prepared


@pytest.mark.parametrize(("masks", "boxes", "is_trained"), [(20, 900, True), (19, 900, False), (3, 2, True)])
def test_masks_are_trained_if_there_are_enough(masks, boxes, is_trained):
    annotations = [Annotation("a", BOX, TRIANGLE)] * masks + [Annotation("b", BOX)] * boxes
    assert ("segm" in labelled_iou_types(annotations)) == is_trained


@pytest.mark.parametrize(
    ("flags", "is_learned"), [((2, 2), False), ((1, 1), False), ((2, 1), True), ((2, 0), True), ((1, 0), True)]
)
def test_visibility_is_learned_if_the_flags_differ(flags, is_learned):
    labelled = Annotation("a", BOX, keypoints=[1, 1, flags[0], 2, 2, flags[1]])
    sample = Sample("a", (20, 20), [labelled, Annotation("a", BOX, keypoints=[0] * 6)])
    assert plan_geometry("timm:resnet18", [sample], ["a"]).keypoint_visibility == is_learned


@pytest.mark.parametrize(("objects", "limit"), [(1, 10), (20, 30), (100, 150)])
def test_a_keypoint_models_limit_follows_the_data(objects, limit):
    sample = Sample("a", (20, 20), [Annotation("a", BOX, keypoints=[1, 1, 2])] * objects)
    assert plan_geometry("timm:resnet18", [sample], ["a"]).detections == limit


def test_objects_and_classes_with_only_boxes_count_for_no_other_ap():
    size = (99, 99)
    full = Annotation("a", BOX, TRIANGLE, [1, 1, 2])
    annotations = [full, Annotation("a", [30, 30, 40, 40]), Annotation("b", [60, 60, 70, 70])]
    columns = {
        "boxes": np.array([item.box for item in annotations], float),
        "labels": np.array([1, 1, 2]),
        "scores": np.array([0.7, 0.8, 0.9]),  # those that must be left out come first
        "keypoints": np.array([[[1.0, 1, 1]], [[35, 35, 1]], [[65, 65, 1]]]),
    }
    detections = Detections(columns).with_columns({"masks": [item.to_rle(size) for item in annotations]}, "rle")
    samples = [Sample("a", size, annotations), Sample("b", size, [])]
    metadata = SimpleNamespace(oriented=False, is_detectron2=False)
    evaluator = Evaluator.for_model(metadata, list(detections), samples, {1: "a", 2: "b"})
    evaluator.add(samples[0], detections)
    false_one = evaluator.match(samples[1], detections[[2]]).matches
    assert {name: count_mistakes(item, 0).wrong for name, item in false_one.items()} == {
        "bbox": 1,
        "segm": 0,
        "keypoints": 0,
    }
    assert evaluator.metrics().ap() == pytest.approx({"bbox": 1, "segm": 1, "keypoints": 1})
    assert evaluator.metrics().class_ap("b").keys() == {"bbox"}


def test_a_class_with_only_boxes_is_trained_and_borrows_its_masks(tmp_path, capsys):
    def change(annotation):
        if annotation["category_id"] == 2 and annotation["id"] > 2:
            annotation["segmentation"] = []
        elif annotation["category_id"] == 2:
            annotation["category_id"] = 1

    finished = trained(edited(tmp_path / "data", "masks", change), tmp_path / "run", model=MASKS)
    assert "No masks on 7 objects, which train all but the masks: square 7" in capsys.readouterr().out
    padded_batches = PaddedBatches(finished.batches, finished.trainer.model)
    labels = []
    for step in range(4):
        padded = padded_batches[step].targets
        for image, target in enumerate(finished.batches[step].targets):
            has_masks = (target["labels"] == 1).tolist()
            assert target["has_masks"].tolist() == padded["has_masks"][image, : len(has_masks)].tolist() == has_masks
            labels += target["labels"].tolist()
    assert labels.count(2) == 5
    weight = finished.trainer.best_weights["roi_heads.mask_predictor.mask_fcn_logits.weight"]
    assert torch.equal(weight[2], weight[1])


@pytest.mark.parametrize(("model", "kind"), [(MASKS, "masks"), (KEYPOINTS, "keypoints")])
@pytest.mark.parametrize("scripted", [False, pytest.param(True, marks=pytest.mark.full_size)])
def test_only_boxes_leave_a_trained_branch_as_it_is(model, kind, scripted, tmp_path, capsys):
    first = trained(written(tmp_path / "full", kind=kind), tmp_path / "first", model=model)
    data = written(tmp_path / "boxes", kind="boxes")
    options = {"model": model, "weights": str(tmp_path / "first" / "checkpoint.pth")}
    trained(data, tmp_path / "second", scripted, **options)
    assert "Training eagerly" not in capsys.readouterr().out
    resumed = trained(data, tmp_path / "second", resume=True, **options)
    assert resumed.spec.frozen_branches == [kind]
    assert resumed.spec.keypoint_names == first.spec.keypoint_names

    before = first.trainer.best_weights
    restored = load_model(model, tmp_path / "second" / "checkpoint.pth")
    changed = {key for key, value in restored.state_dict().items() if not torch.equal(value, before[key])}
    assert "roi_heads.box_predictor.cls_score.weight" in changed
    assert not any(kind.removesuffix("s") in key for key in changed)
    assert kind in restored.roi_heads.output_names
    assert restored.roi_heads.detections_per_img == (10 if kind == "keypoints" else 100)


@pytest.mark.full_size
def test_visibility_reaches_the_onnx_file_and_saved_labels(tmp_path):
    def hide_the_second(annotation):
        annotation["keypoints"][5] = 1

    data = edited(tmp_path / "data", "keypoints", hide_the_second)
    recipe = ["--steps", 30, "--lr", 0.003, "--flips", "none"]  # a flip would swap the hidden keypoint with the other
    status, _, errors = run("train", data, "--model", KEYPOINTS, *recipe, "-o", tmp_path / "run")
    assert status == 0, errors
    image = data / "images" / "b0.png"
    detections = Predictor(tmp_path / "run" / "model.onnx")(image)
    assert np.unique(detections.keypoints[:, :, 2], axis=0).tolist() == [[1, 0]]
    model = load_model(KEYPOINTS, tmp_path / "run" / "checkpoint.pth")
    with torch.no_grad():
        [expected] = model([to_tensor(Image.open(image).convert("RGB"))])
    np.testing.assert_allclose(detections["keypoints_visible"], expected["keypoints_visible"], atol=1e-3)

    flags = ["--save", "yolo", "--draw-thresh", 0.05, "-o", tmp_path / "found"]
    status, _, errors = run("detect", tmp_path / "run" / "model.onnx", image, *flags)
    assert status == 0, errors
    [sample] = read_dataset(next((tmp_path / "found").rglob("data.yaml"))).samples()
    assert {tuple(annotation.keypoints[2::3]) for annotation in sample.annotations} == {(2, 1)}


@pytest.mark.full_size
def test_two_processes_train_while_some_images_have_no_mask(tmp_path):
    def change(annotation):
        if annotation["image_id"] in (0, 1):
            annotation["segmentation"] = []

    data = edited(tmp_path / "data", "masks", change)
    launcher = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    flags = ["train", data, "--model", MASKS, "--steps", "6", "--batch", "1", "-o", tmp_path / "run"]
    command = [sys.executable, "-m", "torch.distributed.run", *launcher, "-m", "roihead", *flags]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert_succeeded(result)
    assert "No masks on 8 objects" in result.stdout
    assert "mask AP" in result.stdout
