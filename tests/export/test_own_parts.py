"""Custom branches and the shipped parts, in ONNX files, in `Predictor`, in engines and in `roihead detect`."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import parts
from support.commands import assert_builds, run
from support.models import built_detector, full_head, head_inputs
from support.onnx_models import run_session, session

from roihead.data.writers.coco import coco_results
from roihead.export import Predictor, export_onnx
from roihead.head import FocalClassifier, MaskScoring, SeesawClassifier, Suppression
from roihead.ops import PyramidRoIAlign
from roihead.structures.dataset import Category
from roihead.structures.detections import Detections

IMAGE = torch.randint(256, (90, 131, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def custom_branches():
    return {"geometry": parts.Geometry(), "area": parts.Area(), "scoring": MaskScoring(8, 4, (4, 8), width=4, hidden=4)}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    suppression = Suppression("gaussian", class_thresholds={2: 0.001})
    model = built_detector(
        branches=custom_branches(), classifier=FocalClassifier(), suppression=suppression, score_thresh=0.001
    )
    path = tmp_path_factory.mktemp("custom") / "m.onnx"
    export_onnx(model, path, input="frames")
    with torch.no_grad():
        return path, model.eval()([IMAGE.permute(2, 0, 1) / 255])[0]


def test_a_file_gives_every_kind_of_output_in_the_frames_pixels(exported):
    path, expected = exported
    detections = {name: torch.tensor(value) for name, value in Predictor(path)([IMAGE.numpy()])[0].items()}
    assert len(detections["boxes"]) == 10
    torch.testing.assert_close(detections, expected, rtol=1e-3, atol=2e-3)
    assert_builds(path, "cpp")


def test_predictor_moves_every_kind_of_output_to_the_images_pixels(tmp_path):
    model = built_detector(branches={"geometry": parts.Geometry()}).eval()
    export_onnx(model, tmp_path / "m.onnx")
    detections = {
        name: torch.tensor(value) for name, value in Predictor(tmp_path / "m.onnx")([IMAGE.numpy()])[0].items()
    }
    torch.testing.assert_close(detections, model([IMAGE.permute(2, 0, 1) / 255])[0], rtol=1e-3, atol=2e-3)


def test_detect_writes_a_branchs_outputs(exported, tmp_path):
    path, expected = exported
    Image.fromarray(IMAGE.numpy()).save(tmp_path / "a.png")
    assert run("detect", path, tmp_path / "a.png", "-o", tmp_path / "out")[0] == 0
    rows = json.loads((tmp_path / "out" / "results.json").read_text())
    for name in ("tip", "whole", "mask_iou", "area"):
        torch.testing.assert_close(torch.tensor([row[name] for row in rows]), expected[name], rtol=1e-3, atol=2e-3)
    assert rows[0]["amodal"]["size"] == [90, 131]


def test_an_output_never_replaces_a_results_own_key_or_spoils_its_json():
    detections = {
        "boxes": np.zeros((1, 4)),
        "labels": np.array([1]),
        "scores": np.array([0.5]),
        "score": np.array([[np.nan, 2]]),
        "n": np.array([3]),
    }
    [row] = coco_results(Detections(detections), 7, {1: Category(1, "a")})
    assert json.dumps([row["score"], row["branch_score"], row["n"]]) == "[0.5, [null, 2.0], 3]"


@torch.no_grad()
def test_a_scripted_head_with_custom_parts_exports_and_builds(tmp_path):
    custom = {"classifier": SeesawClassifier(4), "suppression": Suppression("linear", class_thresholds={1: 0.2})}
    head = full_head(branches=custom_branches(), mask_pool=PyramidRoIAlign(14, (4, 8)), cascade=False, **custom)
    export_onnx(torch.jit.script(head), tmp_path / "m.onnx", threshold_inputs=True, outputs=["class_scores"])
    features, *rest = head_inputs((30, 1, 9))
    for library in (True, False):
        loaded = session(tmp_path / "m.onnx", library)
        outputs = run_session(loaded, [*features, *rest, torch.tensor([0.05]), torch.tensor([0.5])])
        detections = dict(zip((value.name for value in loaded.get_outputs()), outputs, strict=True))
        assert detections.pop("class_scores").shape == (3, 20, 4)
        torch.testing.assert_close(detections, head(features, *rest), rtol=1e-4, atol=1e-3)
    assert_builds(tmp_path / "m.onnx", "python")


@pytest.mark.full_size
def test_the_example_trains_exports_and_builds(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "rescoring.py"
    assert len(example.read_text().splitlines()) < 50
    result = subprocess.run([sys.executable, example], cwd=tmp_path, capture_output=True, text=True)
    assert "as torch does" in result.stdout, result.stderr
    assert_builds(tmp_path / "rescoring.onnx", "cpp")
