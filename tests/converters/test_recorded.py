"""Models built from configs, against what detectron2 and MMDetection themselves detected."""

import copy
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from support import recordings
from support.commands import assert_builds, assert_succeeded, require_builder, run
from support.library_cases import (
    NAMES,
    PLAIN,
    WITHOUT_RPN,
    assert_as_recorded,
    config_of,
    detector_on_bytes,
    weights_of,
)
from support.models import random_targets
from support.null_cuda import assert_stays_on_the_gpu
from torch.utils._pytree import tree_map

from roihead import library_path
from roihead.evaluation.comparison import pair_up
from roihead.export import Predictor, load_model
from roihead.head.box.oriented import from_upright
from roihead.models.adapting import adapt_to_dataset
from roihead.models.spec import ModelSpec

# An export is slow, and these three have each library's box, mask and keypoint branches between them.
EXPORTED_IN_CI = ("detectron2_keypoint", "mmdetection_cascade")
each_export = pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in EXPORTED_IN_CI else pytest.mark.full_size) for name in NAMES],
    indirect=True,
)


@pytest.fixture(scope="module", params=NAMES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def weights(name, tmp_path_factory):
    path = tmp_path_factory.mktemp(name) / "weights.pth"
    torch.save({"model" if name.startswith("detectron2") else "state_dict": weights_of(name)}, path)
    return path


@pytest.fixture(scope="module")
def model(name, weights):
    return load_model(config_of(name), weights)


@pytest.fixture(scope="module")
def onnx_file(name, weights):
    path = weights.with_name("m.onnx")
    assert run("export", config_of(name), "--weights", weights, "-o", path) == (0, f"wrote {path}\n", "")
    return path


@pytest.fixture
def close_in_onnxruntime(name, request):
    if name == "mmdetection_standardised":
        reason = "ONNX Runtime's GroupNorm sums a large map in fp32, and these random weights amplify its rounding"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError))


@pytest.fixture
def detect(name, model):
    if name == "mmdetection_detectors":  # its random weights amplify fp32's rounding 700 times, which differs by CPU
        model = copy.deepcopy(model)
        model.backbone.double().register_forward_pre_hook(lambda _, inputs: inputs[0].double())
        model.backbone.register_forward_hook(lambda _, __, maps: tree_map(torch.Tensor.float, maps))
    return detector_on_bytes(model)


def test_the_model_gives_the_librarys_detections(name, detect):
    assert_as_recorded(detect, name)


@each_export
def test_on_real_images(name, detect, shared):
    assert_as_recorded(detect, name, recordings.REAL_IMAGES, shared)


@each_export
@pytest.mark.usefixtures("close_in_onnxruntime")
def test_so_does_its_onnx_file(name, onnx_file):
    assert_as_recorded(Predictor(onnx_file), name)


@each_export
@pytest.mark.usefixtures("close_in_onnxruntime")
def test_its_onnx_file_on_real_images(name, onnx_file, shared):
    assert_as_recorded(Predictor(onnx_file), name, recordings.REAL_IMAGES, shared)


@each_export
@pytest.mark.usefixtures("close_in_onnxruntime")
def test_its_onnx_file_takes_other_batches_and_sizes(name, model, onnx_file):
    images = [recordings.pixels("blobs")[top:, :right] for top, right in ((460, 300), (600, 250))]
    given = [list(map(recordings.proposals, images))] * (name in WITHOUT_RPN)
    for found, expected in zip(
        Predictor(onnx_file)(images, *given), detector_on_bytes(model)(images, *given), strict=True
    ):
        sides = [{key: np.asarray(side[key]) for key in ("boxes", "scores", "labels")} for side in (found, expected)]
        assert np.mean([pair.agrees({"box": 0.05, "angle": 0.05, "score": 1e-3}) for pair in pair_up(*sides)]) >= 0.9


@each_export
def test_it_builds_an_engine(onnx_file):
    assert_builds(onnx_file, "python", op="_roi_align")


@each_export
def test_it_stays_on_the_gpu(onnx_file):
    assert_stays_on_the_gpu(onnx_file)


@pytest.mark.full_size
@pytest.mark.parametrize("name", [name for name in NAMES if name not in PLAIN], indirect=True)
def test_each_family_scripts_and_learns_other_classes(name, weights):
    model = load_model(config_of(name), weights)
    assert_as_recorded(detector_on_bytes(torch.jit.script(model)), name)
    if name not in WITHOUT_RPN:
        model = adapt_to_dataset(model, ModelSpec("", list("abcde"), True, 0, [], 20, None, None))
    images, targets = [torch.rand(3, 128, 160)] * 2, random_targets([4, 0])
    for target in targets:
        target |= {"labels": target["labels"] * 0 + model.roi_heads.num_classes - 2, "proposals": target["boxes"] + 2}
        if model.roi_heads.oriented:
            target["boxes"] = from_upright(target["boxes"], target["boxes"][:, 0])
    losses, _ = torch.jit.script(model).train()(images, targets)
    sum(losses.values()).backward()
    learning = {key: value.grad for key, value in model.named_parameters() if value.requires_grad}
    assert all(grad.isfinite().all() for grad in learning.values() if grad is not None)
    # With no RPN, nothing reads a pyramid's coarsest map.
    assert not [key for key, grad in learning.items() if grad is None and not (name in WITHOUT_RPN and ".fpn." in key)]


@pytest.mark.parametrize("case", ["detectron2_keypoint", "mmdetection_cascade"])
def test_it_scripts_and_fine_tunes_and_its_checkpoint_loads(case, tmp_path):
    torch.save(weights_of(case), tmp_path / "start.pth")
    model = load_model(config_of(case), tmp_path / "start.pth")
    scripted = torch.jit.script(model)
    assert_as_recorded(detector_on_bytes(scripted), case)

    before = {key: value.clone() for key, value in model.state_dict().items()}
    images, [target] = [torch.rand(3, 128, 160)], random_targets([4], keypoints=4)
    target["labels"] = torch.zeros(4, dtype=torch.int64)
    optimiser, totals = torch.optim.Adam(model.parameters(), 3e-4), []
    for _ in range(8):
        losses, _ = scripted.train()(images, [target])
        totals.append(sum(losses.values()))
        optimiser.zero_grad()
        totals[-1].backward()
        optimiser.step()
    assert totals[-1] < 0.8 * totals[0]
    assert ("loss_mask_3" in losses) == ("cascade" in case)
    assert all(parameter.grad is not None for parameter in model.parameters() if parameter.requires_grad)
    changed = [key for key, value in model.state_dict().items() if not torch.equal(value, before[key])]
    assert "backbone.body.layer2.0.conv1.weight" in changed
    assert not [key for key in changed if "running" in key or "body.layer1" in key or "body.conv1" in key]

    torch.save(model.state_dict(), tmp_path / "tuned.pth")
    torch.testing.assert_close(load_model(config_of(case), tmp_path / "tuned.pth").state_dict(), model.state_dict())


@pytest.mark.parametrize("case", ["detectron2_faster", pytest.param("mmdetection_faster", marks=pytest.mark.full_size)])
def test_a_file_that_takes_frames_resizes_as_the_library_does(case, tmp_path):
    path = tmp_path / "m.onnx"
    torch.save(weights_of(case), tmp_path / "w.pth")
    assert run("export", config_of(case), "--weights", tmp_path / "w.pth", "--input", "frames", "-o", path)[0] == 0
    assert_as_recorded(Predictor(path), case)
    assert_builds(path, "python", op="resize_frames")
    assert [node.op_type for node in onnx.load(path).graph.node if "frames" in node.input] == ["Cast"]

    require_builder("cpp")
    documented = re.search(
        r"^polygraphy convert .*?\n\n", (Path(__file__).parents[2] / "docs/cpp.md").read_text(), re.M | re.S
    )
    command = documented[0].strip().replace("model.onnx", "m.onnx") + " --compute-capabilities 8.9"
    variables = {"plugins": library_path("tensorrt"), "POLYGRAPHY_USE_TENSORRT_RTX": "1"}
    variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    assert_succeeded(subprocess.run(command, shell=True, cwd=tmp_path, env=os.environ | variables, capture_output=True))
    assert b"resize_frames" in (tmp_path / "model.engine").read_bytes()


@pytest.mark.parametrize("name", ["detectron2_keypoint"], indirect=True)
def test_detect_writes_keypoints_as_detectron2_does(onnx_file, tmp_path):
    frame = torch.randint(256, (60, 80, 3), dtype=torch.uint8).numpy()
    Image.fromarray(frame).save(tmp_path / "a.png")
    assert run("detect", onnx_file, tmp_path / "a.png", "-o", tmp_path)[0] == 0
    written, [found] = (
        json.loads((tmp_path / "results.json").read_text())[0]["keypoints"],
        Predictor(onnx_file)([frame]),
    )
    assert written[:3] == [*(found["keypoints"][0, 0, :2] - 0.5), found["keypoints_scores"][0, 0]]
