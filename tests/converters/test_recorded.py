"""Models built from configs, against what detectron2 and MMDetection themselves detected."""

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
    BASIC_NAMES,
    NAMES,
    TOLERANCES,
    WITHOUT_RPN,
    as_detections,
    assert_as_recorded,
    config_of,
    detect_in,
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

# An export is slow, so only these two are exported by default. They have the box, mask and keypoint branches.
EXPORTED_BY_DEFAULT = ("detectron2_keypoint", "mmdetection_cascade")
each_config = pytest.mark.parametrize("name", NAMES)
each_export = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in EXPORTED_BY_DEFAULT else pytest.mark.full_size) for name in NAMES]
)
# ONNX Runtime's GroupNorm sums a large map in fp32, and the random weights of one model amplify that rounding. Its
# largest errors are 0.21 px, 0.0016 in score and 0.02 in mask IoU. In a padded batch they are 0.65 px and 0.009.
ONNX_TOLERANCES = {"mmdetection_standardised": {"box": 0.3, "score": 0.002, "mask": 0.03}}
PADDED_BATCH_TOLERANCES = {"mmdetection_standardised": {"box": 0.8, "score": 0.012}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("recorded")


@pytest.fixture
def weights(name, folder):
    path = folder / f"{name}.pth"
    if not path.exists():
        torch.save({"model" if name.startswith("detectron2") else "state_dict": weights_of(name)}, path)
    return path


@pytest.fixture
def model(name, weights):
    return load_model(config_of(name), weights)


@pytest.fixture
def onnx_file(name, weights):
    """Each config is exported once, whatever the order of the tests."""
    path = weights.with_suffix(".onnx")
    if not path.exists():
        result = run("export", config_of(name), "--weights", weights, "-o", path)
        assert result == (0, f"wrote {path}\n", "roihead: exporting the graph\n")
    return path


@pytest.fixture
def detect(name, model):
    if name == "mmdetection_detectors":  # its random weights amplify fp32's rounding 700 times, which differs by CPU
        model.backbone.double().register_forward_pre_hook(lambda _, inputs: inputs[0].double())
        model.backbone.register_forward_hook(lambda _, __, maps: tree_map(torch.Tensor.float, maps))
    return detector_on_bytes(model)


@each_config
def test_the_model_gives_the_librarys_detections(name, detect):
    assert_as_recorded(detect, name)


@each_export
def test_on_real_images(name, detect, shared):
    assert_as_recorded(detect, name, recordings.REAL_IMAGES, shared)


@each_export
def test_its_onnx_file_gives_the_librarys_detections(name, onnx_file):
    assert_as_recorded(Predictor(onnx_file), name, tolerances=ONNX_TOLERANCES.get(name, TOLERANCES))


@each_export
def test_its_onnx_file_on_real_images(name, onnx_file, shared):
    tolerances = ONNX_TOLERANCES.get(name, TOLERANCES)
    assert_as_recorded(Predictor(onnx_file), name, recordings.REAL_IMAGES, shared, tolerances)


@each_export
def test_its_onnx_file_takes_other_batches_and_sizes(name, model, onnx_file):
    pixels = recordings.pixels("blobs")
    images = [pixels[460:, :300], pixels[600:, :250]]
    from_onnx = detect_in(Predictor(onnx_file), name, images)
    from_torch = detect_in(detector_on_bytes(model), name, images)
    tolerances = PADDED_BATCH_TOLERANCES.get(name, TOLERANCES)
    for actual, expected in zip(from_onnx, from_torch, strict=True):
        pairs = pair_up(without_branches(actual), without_branches(expected))
        assert np.mean([pair.agrees(tolerances) for pair in pairs]) >= 0.9


def without_branches(detections):
    return as_detections({key: np.asarray(detections[key]) for key in ("boxes", "scores", "labels")})


@each_export
def test_it_builds_an_engine(onnx_file):
    assert_builds(onnx_file, "python", op="_roi_align")


@each_export
def test_it_stays_on_the_gpu(onnx_file):
    assert_stays_on_the_gpu(onnx_file)


@pytest.mark.full_size
@pytest.mark.parametrize("name", ["mmdetection_standardised"])
def test_standardised_weights_are_folded(onnx_file):
    graph = onnx.load(onnx_file).graph
    conv_weights = {node.input[1] for node in graph.node if node.op_type == "Conv"}
    assert conv_weights <= {tensor.name for tensor in graph.initializer}


@pytest.mark.full_size
@pytest.mark.parametrize("name", [name for name in NAMES if name not in BASIC_NAMES])
def test_each_family_scripts_and_learns_other_classes(name, model):
    scripted = torch.jit.script(model)
    if name == "mmdetection_detectors":  # it matches its recording only in float64, so the eager model stands in
        images = [torch.rand(3, 96, 128)]
        with torch.no_grad():
            _, detections = scripted(images)
            assert len(detections[0]["boxes"]) > 5
            torch.testing.assert_close(detections, model(images))
    else:
        assert_as_recorded(detector_on_bytes(scripted), name)
    if name not in WITHOUT_RPN:
        model = adapt_to_dataset(model, ModelSpec("", list("abcde"), True, 0, [], 20, None, None))
    targets = random_targets([4, 0])
    last_class = model.roi_heads.num_classes - 2
    for target in targets:
        target |= {"labels": torch.full_like(target["labels"], last_class), "proposals": target["boxes"] + 2}
        if model.roi_heads.oriented:
            target["boxes"] = from_upright(target["boxes"], target["boxes"][:, 0])
    losses, _ = torch.jit.script(model).train()([torch.rand(3, 128, 160)] * 2, targets)
    sum(losses.values()).backward()

    gradients = {key: value.grad for key, value in model.named_parameters() if value.requires_grad}
    assert all(gradient.isfinite().all() for gradient in gradients.values() if gradient is not None)
    without_gradient = [key for key, gradient in gradients.items() if gradient is None]
    if name in WITHOUT_RPN:  # nothing then reads the pyramid's coarsest map
        without_gradient = [key for key in without_gradient if ".fpn." not in key]
    assert not without_gradient


@pytest.mark.parametrize("case", ["detectron2_keypoint", "mmdetection_cascade"])
def test_it_scripts_and_fine_tunes_and_its_checkpoint_loads(case, tmp_path):
    torch.save(weights_of(case), tmp_path / "start.pth")
    model = load_model(config_of(case), tmp_path / "start.pth")
    scripted = torch.jit.script(model)
    assert_as_recorded(detector_on_bytes(scripted), case)

    before = {key: value.clone() for key, value in model.state_dict().items()}
    images = [torch.rand(3, 128, 160)]
    [target] = random_targets([4], keypoints=4)
    target["labels"] = torch.zeros(4, dtype=torch.int64)
    optimiser = torch.optim.Adam(model.parameters(), 3e-4)
    totals = []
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


@pytest.mark.parametrize("name", ["detectron2_keypoint"])
def test_detect_writes_keypoints_as_detectron2_does(onnx_file, tmp_path):
    frame = torch.randint(256, (60, 80, 3), dtype=torch.uint8).numpy()
    Image.fromarray(frame).save(tmp_path / "a.png")
    assert run("detect", onnx_file, tmp_path / "a.png", "-o", tmp_path)[0] == 0
    written = json.loads((tmp_path / "results.json").read_text())[0]["keypoints"]
    [detections] = Predictor(onnx_file)([frame])
    assert written[:3] == [*(detections["keypoints"][0, 0, :2] - 0.5), detections["keypoints_scores"][0, 0]]
