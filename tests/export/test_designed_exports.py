"""The designed models in every form of export."""

import json

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from support.commands import assert_builds, run
from support.compare import share_matched
from support.datasets import put
from support.designs import write_checkpoint
from support.models import head_inputs
from support.onnx_models import run_session, session

from roihead.export import Predictor, export_onnx, load_model

pytestmark = pytest.mark.filterwarnings("ignore:an image fills the limit")
full_size = pytest.mark.full_size


def frames(count, size, seed=0):
    return list(np.random.default_rng(seed).integers(256, size=(count, *size, 3), dtype=np.uint8))


@torch.no_grad()
def detect(model, images):
    return model([torch.from_numpy(image).permute(2, 0, 1) / 255 for image in images])


def export(folder, name, kind, *flags):
    checkpoint = write_checkpoint(folder / "checkpoint.pth", name, kind)
    status, _, errors = run("export", checkpoint, *flags, "-o", folder / "model.onnx")
    assert status == 0, errors
    return load_model(checkpoint), folder / "model.onnx"


def assert_detects_as_torch(path, model):
    predictor = Predictor(path)
    for images in (frames(1, (64, 96)), frames(3, (128, 64))):
        for actual, expected in zip(predictor(images), detect(model, images), strict=True):
            assert len(actual) == len(expected["boxes"]) > 0
            np.testing.assert_allclose(actual["scores"], expected["scores"], atol=2e-4)
            assert share_matched(actual["boxes"], expected["boxes"], 0.02) >= 0.95  # the last rank may be a near tie
            if "keypoints" in expected:
                keypoints = actual["keypoints"].reshape(len(actual), -1)
                assert share_matched(keypoints, expected["keypoints"].flatten(1), 0.02) >= 0.9
            if "masks" in expected:
                np.testing.assert_allclose(actual["masks"][0, 0], expected["masks"][0, 0], atol=0.01)


def assert_bench_finds_the_parts(path, *more):
    status, output, _ = run("bench", path, "--size", "64x96", "--seconds", 1, "--json")
    assert status == 0
    shares = json.loads(output)["shares"]
    assert {"Backbone", "Neck", "RPN", "Box head", *more} <= shares.keys()


def test_nano_with_masks(tmp_path):
    model, path = export(tmp_path, "nano", "masks")
    assert_detects_as_torch(path, model)
    assert_bench_finds_the_parts(path, "Branches")


@full_size
@pytest.mark.parametrize(
    ("name", "kind", "flags"),
    [
        ("nano", "oriented", ["--standard"]),
        ("small", "keypoints", ["--input", "frames"]),
        ("medium", "oriented", []),
    ],
)
def test_a_file_detects_as_torch_does(name, kind, flags, tmp_path):
    model, path = export(tmp_path, name, kind, *flags)
    assert_detects_as_torch(path, model)
    if "--standard" not in flags:  # such a file has more nodes than ONNX Runtime's profile holds
        assert_bench_finds_the_parts(path)


@full_size
@torch.no_grad()
def test_a_scripted_head_exports(tmp_path):
    head = load_model(write_checkpoint(tmp_path / "checkpoint.pth", "medium", "masks")).roi_heads
    export_onnx(torch.jit.script(head), tmp_path / "head.onnx")
    _, *others = head_inputs(size=(128, 160))
    features = [torch.randn(2, head.in_channels, 128 // int(stride), 160 // int(stride)) for stride in head.strides]
    outputs = run_session(session(onnx.load(tmp_path / "head.onnx"), library=True), [*features, *others])
    torch.testing.assert_close(outputs, head.detect_tensors(features, *others), rtol=1e-3, atol=1e-3)


@full_size
@pytest.mark.parametrize(
    ("name", "kind", "precision"), [("nano", "masks", "int8"), ("small", "boxes", "half"), ("medium", "masks", "both")]
)
def test_fewer_bits_keep_the_scores_and_build_into_an_engine(name, kind, precision, tmp_path):
    images = frames(2, (64, 96))
    for index, image in enumerate(images):
        put(tmp_path / "images" / f"{index}.png", image)
    int8 = ["--int8", tmp_path / "images"]
    model, path = export(
        tmp_path, name, kind, *{"int8": int8, "half": ["--half"], "both": [*int8, "--half"]}[precision]
    )
    for actual, expected in zip(Predictor(path)(images), detect(model, images), strict=True):
        np.testing.assert_allclose(actual["scores"][:10], expected["scores"][:10], atol=0.03)
    assert_bench_finds_the_parts(path)
    assert_builds(path, "python", op="roi_align")


@full_size
def test_tuning_keeps_the_ap(tmp_path):
    """The labels are the model's own detections, so its AP is 1."""
    model = load_model(write_checkpoint(tmp_path / "checkpoint.pth", "medium", "boxes"))
    coco = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "ell"}, {"id": 2, "name": "square"}]}
    images = frames(12, (64, 64))
    (tmp_path / "data").mkdir()
    for index, detections in enumerate(detect(model, images)):
        Image.fromarray(images[index]).save(tmp_path / "data" / f"{index}.png")
        coco["images"].append({"id": index, "file_name": f"{index}.png", "height": 64, "width": 64})
        for (x1, y1, x2, y2), label in zip(detections["boxes"].tolist(), detections["labels"].tolist(), strict=True):
            annotation = {"id": len(coco["annotations"]) + 1, "image_id": index, "category_id": label}
            coco["annotations"].append(annotation | {"bbox": [x1, y1, x2 - x1, y2 - y1]})
    put(tmp_path / "data" / "val.json", coco)
    _, path = export(tmp_path, "medium", "boxes", "--tune", tmp_path / "data", "--max-drop", 0.1)
    assert Predictor(path).metadata.tuning
    assert json.loads(run("eval", path, tmp_path / "data", "--json")[1])["bbox"] >= 0.9
