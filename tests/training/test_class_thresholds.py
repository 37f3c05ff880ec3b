"""What a run stores for its results: each class's threshold, the skeleton, and NMS across classes."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from support.commands import run
from support.datasets import written
from torchvision.ops import box_iou
from torchvision.transforms.functional import to_tensor

from roihead import Detections
from roihead.data.labels import read_dataset
from roihead.evaluation.evaluator import Evaluator
from roihead.export import Predictor, load_model
from roihead.export.graph.inputs import describe
from roihead.structures.annotation import Annotation
from roihead.structures.dataset import Sample
from roihead.training.thresholds import choose_thresholds

NAMES = ["cat", "dog", "cow", "hen"]


def thresholds_for(**scores_by_class):
    """Each class has the scores of its correct detections and of its false ones. Each is on an image of its own."""
    evaluator = Evaluator(dict(enumerate(NAMES)))
    for name, (correct, false) in scores_by_class.items():
        for score in correct + false:
            objects = [Annotation(name, [0, 0, 10, 10])] if score in correct else []
            columns = {"boxes": [[0.0, 0, 10, 10]], "labels": [NAMES.index(name)], "scores": [score]}
            evaluator.add(Sample("a", (20, 20), objects), Detections({k: np.array(v) for k, v in columns.items()}))
    return choose_thresholds(evaluator.metrics(), NAMES, lowest_score=0.1)


def test_thresholds_worked_by_hand():
    cats = [0.99, 0.98, 0.97, 0.96, 0.9], [0.7, 0.65]
    dogs = [0.6, 0.55, 0.5, 0.45, 0.4], []
    cows = [0.95], [0.2]
    # All classes together do best down to 0.4, and the next score is 0.2. Cows are too few, and there are no hens.
    assert thresholds_for(cat=cats, dog=dogs, cow=cows) == pytest.approx([0.8, 0.25, 0.3, 0.3])
    assert thresholds_for(cow=cows) == [0.5] * 4


def with_skeleton(folder, skeleton):
    data = written(folder, kind="keypoints")
    for path in folder.rglob("*.json"):
        coco = json.loads(path.read_text())
        for category in coco["categories"]:
            category["skeleton"] = skeleton
        path.write_text(json.dumps(coco))
    return data


@pytest.mark.parametrize(
    ("listed", "limbs"), [([[2, 1]], [[1, 0]]), ([[0, 1]], [[0, 1]]), ([[1], "ab", [1, 2]], [[0, 1]]), (None, [])]
)
def test_a_skeleton_counts_from_1_unless_it_has_a_0(listed, limbs, tmp_path):
    assert read_dataset(with_skeleton(tmp_path, listed)).skeleton == limbs


def test_the_checkpoint_and_the_export_keep_what_the_run_chose(tmp_path):
    factory = "support.runs:keypoint_detector"
    data = with_skeleton(tmp_path / "data", [[1, 2]])
    flags = ["--model", factory, "--steps", 2, "--nms-across-classes", "-o", tmp_path / "run"]
    status, output, errors = run("train", data, *flags)
    assert status == 0, errors
    predictor = Predictor(tmp_path / "run" / "model.onnx")
    restored = describe(load_model(factory, tmp_path / "run" / "checkpoint.pth"), None)
    for metadata in (predictor.metadata, restored):
        assert (metadata.skeleton, metadata.nms_across_classes) == ([[0, 1]], True)
    assert predictor.metadata.class_thresholds == restored.class_thresholds
    assert f"Score thresholds: {predictor.class_names[1]} {restored.class_thresholds[1]:.2f}" in output

    image = read_dataset(data).samples()[0].path
    detections = predictor(image)
    assert detections.conventions.skeleton == [[0, 1]]

    # With so few proposals, every class fits within the limit on detections.
    flags = ["--weights", tmp_path / "run" / "checkpoint.pth", "--proposals", 10, "--torchscript"]
    for switch, is_suppressed in (("--nms-across-classes", True), ("--no-nms-across-classes", False)):
        assert run("export", factory, *flags, switch, "-o", tmp_path / "model.pt")[0] == 0
        with torch.no_grad():
            _, [outputs] = torch.jit.load(tmp_path / "model.pt")([to_tensor(Image.open(image).convert("RGB"))])
        highest_iou = box_iou(outputs["boxes"], outputs["boxes"]).triu(1).max()
        assert (highest_iou <= restored.iou_threshold + 1e-3) == is_suppressed
