import json

import imagecodecs
import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from support.commands import run
from support.models import tiny_detector
from support.stored import RELEASE

from roihead.evaluation.comparison import pair_up

SOURCE = "support.models:tiny_detector"


@pytest.fixture
def images(tmp_path):
    for index, size in enumerate([(60, 80), (120, 70)]):
        Image.fromarray(torch.randint(256, (*size, 3), dtype=torch.uint8).numpy()).save(tmp_path / f"{index}.png")
    return tmp_path


def found(*rows):
    table = np.array(rows, np.float32).reshape(-1, 6)
    return {"boxes": table[:, :4], "labels": table[:, 4].astype(int), "scores": table[:, 5]}


def test_partners_are_found_by_overlap_and_label():
    source = found([0, 0, 10, 10, 1, 0.9], [1, 0, 11, 10, 1, 0.8], [50, 50, 60, 60, 1, 0.5], [5, 5, 5, 9, 3, 0.1])
    export = found([1, 0, 11, 10.5, 1, 0.8], [0, 0, 10, 10, 1, 0.65], [50, 50, 60, 60, 2, 0.5], [5, 5, 5, 9, 3, 0.1])
    assert [(pair.label, pair.only_in, pair.differences) for pair in pair_up(source, export)] == [
        (1, None, {"box": 0, "score": pytest.approx(0.25)}),
        (3, None, {"box": 0, "score": 0}),
        (1, None, {"box": 0.5, "score": 0}),
        (1, "source", {}),
        (2, "export", {}),
    ]
    assert [pair.only_in for pair in pair_up(found(), export)] == ["export"] * 4


def test_passes_on_its_own_source_until_the_tolerance_is_nothing(tiny_onnx, images):
    status, output, _ = run("verify", tiny_onnx, images, "--model", SOURCE, "--json")
    report = json.loads(output)
    assert (status, report["passed"], report["images"], report["agreeing"]) == (0, True, 2, report["detections"])
    assert min(report["latency_ms"].values()) > 0
    assert run("verify", tiny_onnx, images, "--model", SOURCE, "--box-tol", 0, "--score-tol", 0)[0] == 1


def test_fails_on_other_weights(tiny_onnx, images):
    model = tiny_detector()
    model.roi_heads.box_predictor.bbox_pred.bias.data += 0.2
    torch.save(model.state_dict(), images / "other.pth")
    status, output, _ = run("verify", tiny_onnx, images, "--model", SOURCE, "--weights", images / "other.pth")
    assert status == 1
    assert "worst box" in output
    assert "Failed: fewer than 95%" in output


def test_the_source_takes_the_limits_of_the_export(images):
    source, flags = "support.models:tiny_keypoint_detector", ["--min-size", 80, "--detections", 5, "--size", "96x96"]
    assert run("export", source, *flags, "-o", images / "m.onnx")[0] == 0
    status, output, _ = run("verify", images / "m.onnx", images, "--model", source)
    assert status == 0
    assert "the export's min_size, 80" in output
    assert "worst keypoint" in output
    assert (
        "only one of the source and the export has keypoints"
        in run("verify", images / "m.onnx", images, "--model", SOURCE)[2]
    )


def test_an_unreadable_image_fails_it(tiny_onnx, images):
    (images / "empty.png").touch()
    status, output, errors = run("verify", tiny_onnx, images, "--model", SOURCE)
    assert (status, errors.count("empty.png")) == (1, 1)
    assert "1 of the images could not be read" in output


def test_json_stays_json_and_a_coco_file_needs_no_sizes(images):
    factory = (
        "from support.models import tiny_mask_detector\ndef build(): print('building'); return tiny_mask_detector()"
    )
    (images / "noisy.py").write_text(factory)
    square = {
        "id": 1,
        "image_id": 1,
        "category_id": 1,
        "bbox": [0, 0, 9, 9],
        "segmentation": [[0, 0, 9, 0, 9, 9, 0, 9]],
    }
    listed = {"images": [{"id": 1, "file_name": "0.png"}], "categories": [{"id": 1, "name": "cat"}]}
    (images / "val.json").write_text(json.dumps(listed | {"annotations": [square]}))
    stored = RELEASE / "format_1"
    source = "--model", f"{images / 'noisy.py'}:build", "--weights", stored / "checkpoint.pth"
    status, output, errors = run("verify", stored / "detector.onnx", *source, "--coco", images / "val.json", "--json")
    assert (status, errors) == (0, "building\n")
    assert json.loads(output)["ap"]["export"].keys() == {"box", "mask"}


def test_what_the_cuda_provider_prints_stays_out_of_the_json(tiny_onnx, images, monkeypatch):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr("onnxruntime.preload_dlls", lambda: print("Failed to load libcudnn"), raising=False)
    start = onnxruntime.InferenceSession
    monkeypatch.setattr("onnxruntime.InferenceSession", lambda *given, providers: print("EP Error") or start(*given))
    _, output, errors = run("verify", tiny_onnx, images, "--model", SOURCE, "--json")
    assert (json.loads(output)["passed"], "libcudnn" in errors, "EP Error" in errors) == (True, True, True)


def test_a_file_that_takes_frames_passes_on_16_bits(tmp_path):
    imagecodecs.imwrite(tmp_path / "a.png", np.random.default_rng(0).integers(65536, size=(60, 80, 3), dtype=np.uint16))
    source = "--model", "support.models:tiny_mask_detector", "--weights", RELEASE / "format_1/checkpoint.pth"
    assert run("verify", RELEASE / "format_1/frames.onnx", tmp_path, *source, "--score-tol", "1e-5")[0] == 0
