"""`roihead.save`, a run's weights, and hf:// addresses."""

import copy
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from support import runs, stored_modules
from support.commands import python, run
from support.datasets import written
from support.hub import mock_hub
from support.models import built_detector, random_images, tiny_detector, tiny_keypoint_detector, tiny_mask_detector
from torch import nn
from torch.nn.utils import prune
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor

import roihead
from roihead._hub import local_onnx, on_this_machine
from roihead.export import Predictor, load_model
from roihead.head.branches.attributes import set_attributes
from roihead.models.weights_file import write_weights
from roihead.structures.attributes import Attribute

TESTS = Path(__file__).parents[1]
CONFIGS = TESTS / "converters" / "configs"
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")


def detect(model):
    torch.manual_seed(0)
    with torch.no_grad():
        return copy.deepcopy(model).eval()(random_images((70, 90)))[0]


def assert_same_detections(loaded, model):
    expected = detect(model if hasattr(model, "detect") else roihead.convert(model))
    assert len(expected["boxes"]) > 0
    torch.testing.assert_close(detect(loaded), expected, rtol=0, atol=0)


def changed_torchvision():
    model = tiny_detector()
    model.roi_heads.box_predictor = FastRCNNPredictor(32, 3)
    model.transform.min_size = (80,)
    model.roi_heads.nms_thresh = 0.3
    model.roi_heads.box_coder.weights = (2.0, 2.0, 1.0, 1.0)
    model.rpn.anchor_generator.cell_anchors = [anchors * 1.5 for anchors in model.rpn.anchor_generator.cell_anchors]
    model.backbone.body["1"].eps = 0.1
    return model


def changed_converted():
    model = roihead.convert(tiny_detector())
    model.roi_heads.box_predictor = FastRCNNPredictor(32, 3)
    model.transform.max_size = 110
    model.roi_heads.detections_per_img = 7
    return model


def from_config(name):
    model = load_model(CONFIGS / name, "none")
    model.transform.min_size = [64]
    model.roi_heads.score_thresh = 0.0
    model.roi_heads.detections_per_img = 5
    return model


def with_attributes():
    model = roihead.convert(tiny_detector())
    set_attributes(model.roi_heads, [Attribute("side of head", "text", ["left", "right"])])
    return model


MODELS = {
    "attributes": with_attributes,
    "torchvision": changed_torchvision,
    "converted": changed_converted,
    "masks": tiny_mask_detector,
    "keypoints": tiny_keypoint_detector,
    "built": runs.with_norms,
    "timm": lambda: roihead.build_detector("test_resnet", 3, oriented=True, width=8, proposals=(20, 20), min_size=64),
    "detectron2": lambda: from_config("detectron2_mask.yaml"),
}


@pytest.mark.parametrize(("name", "suffix"), list(zip(MODELS, [".pth", ".safetensors"] * 4, strict=False)))
def test_a_saved_model_detects_as_it_did(tmp_path, name, suffix):
    torch.manual_seed(0)
    model = MODELS[name]().train()
    random_state = torch.get_rng_state()
    before = copy.deepcopy(model.state_dict())
    roihead.save(model, tmp_path / f"m{suffix}")
    assert all(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert_same_detections(load_model(tmp_path / f"m{suffix}"), model)


@pytest.mark.full_size
@pytest.mark.parametrize(
    "config", ["detectron2_point_rend.yaml", "detectron2_fast.yaml", "mmdetection_cascade.py", "mmrotate_oriented.py"]
)
def test_the_other_libraries_models_can_be_described(tmp_path, config):
    model = load_model(CONFIGS / config, "none")
    roihead.save(model, tmp_path / "m.pth")
    assert str(load_model(tmp_path / "m.pth").backbone) == str(model.backbone)


def test_a_model_that_an_earlier_release_saved_detects_as_it_did():
    """This fails when a module gains an attribute that stored models lack. They then need an upgrade."""
    expected = safetensors.torch.load_file(stored_modules.DETECTIONS)
    assert len(expected["boxes"]) > 0
    torch.testing.assert_close(stored_modules.detect(load_model(stored_modules.MODEL)), expected, rtol=0, atol=0.01)


def test_wrappers_and_pruning_masks_are_taken_off(tmp_path):
    model = changed_converted()
    wrapped = copy.deepcopy(model)
    prune.identity(wrapped.roi_heads.box_head.fc6, "weight")
    wrapped.backbone = torch.compile(wrapped.backbone, backend="eager")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        roihead.save(torch.compile(nn.parallel.DistributedDataParallel(wrapped), backend="eager"), tmp_path / "m.pth")
    finally:
        torch.distributed.destroy_process_group()
    assert_same_detections(load_model(tmp_path / "m.pth"), model)


@pytest.mark.parametrize("make", [changed_torchvision, pytest.param(changed_converted, marks=pytest.mark.full_size)])
def test_a_script_is_saved_with_its_later_changes(tmp_path, make):
    model = make()
    scripted = torch.jit.script(model)
    scripted.roi_heads.detections_per_img = model.roi_heads.detections_per_img = 3
    for saved in (scripted, model):
        roihead.save(saved, tmp_path / "m.pth", ["cat", "dog"])
        assert_same_detections(load_model(tmp_path / "m.pth"), model)


def test_class_names_may_leave_out_the_background_and_travel_on(tmp_path):
    path = tmp_path / "m.pth"
    roihead.save(changed_torchvision(), path, class_names=np.array(["cat", "dog"]))
    model = load_model(path)
    assert model.class_names == ["background", "cat", "dog"]
    roihead.save(model, path)
    assert load_model(path).class_names == ["background", "cat", "dog"]
    for wrong in (["cat"], ["background", "cat"], ["cat", "dog", "background"], "ab"):
        with pytest.raises((ValueError, TypeError), match="class_names"):
            roihead.save(model, path, wrong)
    model.roi_heads.box_predictor = FastRCNNPredictor(32, 5)
    roihead.save(model, path)
    assert load_model(path).class_names is None


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
def test_a_class_of_ones_own_keeps_its_weights_and_settings_for_a_factory(tmp_path, suffix):
    model = built_detector()
    nn.init.normal_(model.roi_heads.box_predictor.cls_score.weight)
    model.roi_heads.detections_per_img = 3
    path = tmp_path / f"m{suffix}"
    with pytest.warns(UserWarning, match=r"backbone.body is a TinyBody.*file.py:factory --weights"):
        roihead.save(model, path)
    with pytest.raises(ValueError, match=r"TinyBody.*file.py:factory"):
        load_model(path)
    assert_same_detections(load_model("support.models:built_detector", path), model)


def test_a_factory_takes_the_saved_settings(tmp_path):
    model = tiny_detector()
    model.roi_heads.box_coder.weights = (0.1, 0.1, 1.0, 1.0)
    roihead.save(model, tmp_path / "m.pth")
    assert_same_detections(load_model("support.models:tiny_detector", tmp_path / "m.pth"), model)


def test_hooks_and_replaced_methods_are_not_dropped_silently(tmp_path):
    model = tiny_detector()
    hook = model.backbone.fpn.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="backbone.fpn has a hook"):
        roihead.save(model, tmp_path / "m.pth")
    with pytest.raises(ValueError, match="has a forward hook"):
        load_model("support.models:tiny_detector", tmp_path / "m.pth")
    hook.remove()
    model.backbone.body["2"].forward = torch.sigmoid
    with pytest.warns(UserWarning, match="has a replaced forward"):
        roihead.save(model, tmp_path / "m.pth")


def test_a_file_that_rebuilds_otherwise_is_not_called_complete(tmp_path, monkeypatch):
    model = tiny_detector()
    model.roi_heads.box_head.fc6.weight.data[0, 0] = 5.0
    load = nn.Linear._load_from_state_dict

    def lossy_load(layer, *arguments):
        load(layer, *arguments)
        layer.weight.data.clamp_(max=4.0)

    monkeypatch.setattr(nn.Linear, "_load_from_state_dict", lossy_load)
    with pytest.warns(UserWarning, match="rebuilt from the file, it has other"):
        roihead.save(model, tmp_path / "m.pth")
    torch.testing.assert_close(torch.load(tmp_path / "m.pth")["model"], dict(model.state_dict()))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "m.pth"
    roihead.save(changed_torchvision(), path, ["cat", "dog"])
    return path


def edited(saved, path, old, new):
    contents = torch.load(saved)
    assert old in contents["roihead_plan"]["config"]
    contents["roihead_plan"]["config"] = contents["roihead_plan"]["config"].replace(old, new)
    torch.save(contents, path)
    return path


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("torch.nn.modules.activation.ReLU", "colorsys.Layer", "it names colorsys.Layer"),
        ("torch.nn.modules.activation.ReLU", "torch.nn.modules.module.OrderedDict", "it names"),
        ("torchvision.ops.boxes.box_iou", "builtins.print", "it names builtins.print"),
        ('"inplace"', '"forward"', "replaced forward"),
        ('"inplace"', '"_forward_hooks"', "replaced _forward_hooks"),
        ('"fc6"', json.dumps('f"c'), "a part named"),
        ('"roihead_modules":1', '"roihead_modules":2', "Upgrade roihead"),
        ('"attributes"', '"other"', "cannot rebuild"),
    ],
)
def test_a_file_may_name_only_known_layers(saved, tmp_path, monkeypatch, old, new, message):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    with pytest.raises(ValueError, match=message):
        load_model(edited(saved, tmp_path / "m.pth", old, new))
    assert "colorsys" not in sys.modules


def test_other_versions_of_the_libraries_must_compute_the_same(saved, monkeypatch):
    monkeypatch.setattr("roihead.models.saved.trial.__version__", "99")
    assert load_model(saved).class_names == ["background", "cat", "dog"]
    monkeypatch.setattr(nn.ReLU, "forward", lambda _, features: features.abs())
    with pytest.raises(ValueError, match="does not run here as it did"):
        load_model(saved)


def test_a_plain_state_dict_is_told_its_routes(tmp_path):
    torch.save(tiny_detector().state_dict(), tmp_path / "w.pth")
    status, _, errors = run("export", tmp_path / "w.pth", "-o", tmp_path / "m.onnx")
    assert status == 1
    assert "--weights" in errors
    assert "roihead.save" in errors


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with mock_hub(monkeypatch, tmp_path / "cache") as hub:
        yield hub


@pytest.mark.full_size
def test_a_run_starts_from_a_saved_model_and_leaves_its_weights_alone(saved, hub, tmp_path):
    hub.publish("me/pets", {"m.pth": saved.read_bytes()})
    data = written(tmp_path / "data")
    status, _, errors = run("train", data, "--model", "hf://me/pets", "--steps", 2, "-o", tmp_path / "run")
    assert status == 0, errors
    weights = tmp_path / "run" / "model.safetensors"
    torch.testing.assert_close(
        safetensors.torch.load_file(weights), dict(torch.load(weights.with_name("checkpoint.pth"))["model"])
    )
    assert str(data).encode() not in weights.read_bytes()
    expected = load_model(tmp_path / "run" / "checkpoint.pth")
    assert expected.transform.min_size == [80]

    # The whole run is uploaded, and each command finds its kind of file.
    hub.publish(
        "me/run", {name: (tmp_path / "run" / name).read_bytes() for name in ("model.safetensors", "model.onnx")}
    )
    loaded = load_model("hf://me/run")
    assert (loaded.class_names, loaded.trained_on) == (expected.class_names, expected.trained_on)
    assert_same_detections(loaded, expected)
    image = tmp_path / "noise.png"  # on a flat image the scores tie, and rounding decides which boxes NMS keeps
    Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 128, 3), dtype=np.uint8)).save(image)
    for command in (
        ["verify", "hf://me/run", image, "--no-ap", "--model", "hf://me/run"],
        ["detect", "hf://me/run", image, "-o", tmp_path / "found", "--workers", 2],
        ["eval", "hf://me/run", data, "--split", "all", "-o", tmp_path / "report"],
        ["bundle", "hf://me/run/model.onnx", "-o", tmp_path / "triton"],
    ):
        status, output, errors = run(*command)
        assert status == 0, (command, output, errors)


def test_a_runs_checkpoint_and_its_weights_file_give_one_model(tmp_path):
    checkpoint = TESTS / "release" / "format_2" / "checkpoint.pth"
    contents = torch.load(checkpoint)
    notes = {key: value for key, value in contents.items() if key not in ("model", "last")}
    write_weights(tmp_path / "model.safetensors", contents["model"], notes)
    loaded, expected = (
        load_model("support.models:tiny_mask_detector", path) for path in (tmp_path / "model.safetensors", checkpoint)
    )
    assert loaded.class_names[1:] == contents["roihead_plan"]["class_names"]
    assert loaded.transform.image_mean == expected.transform.image_mean
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_an_onnx_file_is_fetched_without_torch_and_again_by_another_machine(hub, tmp_path):
    path = TESTS / "release" / "format_1" / "detector.onnx"
    hub.publish("me/pets", {"model.onnx": path.read_bytes(), "model.safetensors": b"?"})
    script = "from roihead.export import Predictor; print(Predictor('hf://me/pets').class_names)"
    assert python(script, without=["torch"]).stdout.strip() == str(Predictor(path).class_names)

    cached = local_onnx("hf://me/pets")
    hub.publish("me/pets", {"model.onnx": b"a later commit"})
    elsewhere = tmp_path / "other" / cached.relative_to(tmp_path / "cache")
    shutil.rmtree(tmp_path / "cache")
    assert on_this_machine(elsewhere).read_bytes() == path.read_bytes()


def test_an_address_may_name_a_file_and_a_revision(saved, hub, monkeypatch):
    hub.publish("me/pets", {"README.md": b"", "a.pth": b"?", "old/b.safetensors": b"?"})
    hub.publish("me/pets", {"model.onnx": b"?", "best/pets.pth": saved.read_bytes()}, "v1.0")
    for address in ("hf://me/pets@v1.0", "hf://me/pets@v1.0/best/pets.pth", Path("hf://me/pets@v1.0")):
        assert load_model(address).class_names == ["background", "cat", "dog"]
    with pytest.raises(ValueError, match=r"Name one:\nhf://me/pets/a.pth\nhf://me/pets/old/b.safetensors$"):
        load_model("hf://me/pets")
    assert hub.downloads == ["best/pets.pth"]

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    hub.repos.clear()
    assert load_model("hf://me/pets@v1.0").class_names == ["background", "cat", "dog"]
    with pytest.raises(ConnectionError, match="not in its cache"):
        load_model("hf://me/other")


@pytest.mark.parametrize(
    ("command", "address", "message"),
    [
        ("export", "hf://me/other", "there is no repository me/other"),
        ("export", "hf://me/code@v2", "has no revision v2"),
        ("export", "hf://me/code/w.pth", "there is no file hf://me/code/w.pth"),
        ("export", "hf://me/code", "found no checkpoint in hf://me/code. The files found are: m.engine, m.pt2, m.py"),
        ("export", "hf://me", "is not hf://owner/name"),
        ("export", "hf://me/code/m.py", "may be code"),
        ("export", "hf://me/code/m.py:make", "may be code"),
        ("bundle", "hf://me/code/m.engine", "may be code"),
        ("bundle", "hf://me/code/m.pt2", "may be code"),
        ("engine", "hf://me/code", "found no ONNX file"),
    ],
)
def test_a_wrong_address_is_explained_and_code_is_never_fetched(hub, tmp_path, command, address, message):
    hub.publish("me/code", dict.fromkeys(["m.py", "m.pt2", "m.engine"], b"code"))
    status, _, errors = run(command, address, "-o", tmp_path / "out")
    assert (status, hub.downloads) == (1, [])
    assert message in errors


def test_a_missing_client_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ImportError, match="pip install huggingface_hub"):
        load_model("hf://me/pets")
