"""`roihead train` with the designed models, from random weights."""

import json
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import tifffile
import torch
from support.commands import assert_succeeded, run
from support.datasets import SPLITS, coco_of, put, written
from support.designs import write_checkpoint
from support.gpu_training import counted_replays, gpu_run, padded_batches, posing_as_a_gpu, take_steps

from roihead.export import load_model
from roihead.training.config import TrainConfig
from roihead.training.muon import Muon
from roihead.training.prepare import prepare_run

pytestmark = pytest.mark.filterwarnings("ignore:'pin_memory' argument is set as true", "ignore:the weights are random")
full_size = pytest.mark.full_size


def prepare(data, output, **options):
    defaults = {"device": "cpu", "workers": 0, "tensorboard": False}
    if not options.get("resume"):
        defaults |= {"model": "nano", "weights": "none", "steps": 2, "size": 64}
    return prepare_run(data, output, TrainConfig(**defaults | options))


def train_eagerly(prepared):
    """Scripting takes most of a short run's time."""
    with mock.patch.object(torch.jit, "script", lambda model: model):
        prepared.train()
    return prepared


def take_a_step(prepared):
    with mock.patch.object(torch.jit, "script", lambda model: model):
        take_steps(prepared, [prepared.batches[0]])


def last_state(folder):
    last = torch.load(folder / "checkpoint.pth")["last"]
    return last["model"], last["average"], last["optimiser"]["state"]


def stop_after_one_step(event):
    return event.step == 1


@pytest.mark.parametrize("amp", ["bfloat16", pytest.param("float32", marks=full_size)])
def test_a_resumed_run_equals_an_unbroken_one(amp, tmp_path):
    data = written(tmp_path / "data", kind="boxes")
    whole = train_eagerly(prepare(data, tmp_path / "whole", steps=3, amp=amp))
    train_eagerly(prepare(data, tmp_path / "broken", steps=3, amp=amp, callbacks=[stop_after_one_step]))
    resumed = prepare(data, tmp_path / "broken", resume=True)
    assert (resumed.trainer.step, type(resumed.trainer.optimiser)) == (1, Muon)
    train_eagerly(resumed)
    torch.testing.assert_close(last_state(tmp_path / "broken"), last_state(tmp_path / "whole"), rtol=0, atol=0)
    assert whole.trainer.model.backbone.body.bn1.num_batches_tracked == 3
    assert torch.load(tmp_path / "whole" / "checkpoint.pth")["roihead_format"] == 3  # which roihead 0.1 refuses


@full_size
def test_a_run_of_the_earlier_default_resumes_with_its_model_and_adamw(tmp_path):
    data = written(tmp_path / "data", kind="boxes")
    train_eagerly(prepare(data, tmp_path / "run", model="timm:resnet18.a1_in1k", callbacks=[stop_after_one_step]))
    path = tmp_path / "run" / "checkpoint.pth"
    stored = torch.load(path)
    assert stored["roihead_format"] == 1
    del stored["settings"]["optimiser"]
    (tmp_path / "old").mkdir()
    torch.save(stored, tmp_path / "old" / "checkpoint.pth")
    resumed = train_eagerly(prepare(data, tmp_path / "old", resume=True))
    assert (resumed.spec.source, resumed.trainer.step) == ("timm:resnet18.a1_in1k", 2)
    assert type(resumed.trainer.optimiser) is torch.optim.AdamW
    tuned = prepare(data, tmp_path / "new", model=None, weights=str(path))
    assert (tuned.spec.source, type(tuned.trainer.optimiser)) == ("timm:resnet18.a1_in1k", torch.optim.AdamW)


def test_fine_tuning_keeps_the_design_its_size_and_a_frozen_backbone(tmp_path, monkeypatch):
    monkeypatch.setattr("roihead.training.planning._SIZE_FACTORS", {"medium": 1.5})
    data = written(tmp_path / "data", kind="boxes")
    for split in SPLITS:
        coco = coco_of(SPLITS[split], "boxes")
        coco["categories"][0]["name"] = "hook"
        coco["categories"].append({"id": 99, "name": "third"})
        coco["annotations"][0]["category_id"] = 99
        put(data / f"{split}.json", coco)
    checkpoint = write_checkpoint(tmp_path / "earlier.pth", "medium", "boxes")
    prepared = prepare(data, tmp_path / "run", model=str(checkpoint), weights=None, size=None, freeze="backbone")
    assert (prepared.spec.size[0], type(prepared.trainer.optimiser)) == (128, Muon)  # 64 * 1.25 * 1.5, rounded up
    take_a_step(prepared)
    before, after = load_model(checkpoint), prepared.trainer.model
    torch.testing.assert_close(after.backbone.state_dict(), before.backbone.state_dict(), rtol=0, atol=0)
    assert after.roi_heads.cascade[0].box_predictor.cls_score.out_features == 4
    assert not torch.equal(after.rpn.head.cls_logits.weight, before.rpn.head.cls_logits.weight)


@full_size
def test_a_new_neck_learns_on_a_frozen_backbone_in_a_script(tmp_path):
    prepared = prepare(written(tmp_path, kind="boxes"), tmp_path / "run", freeze="backbone")
    backbone = prepared.trainer.model.backbone
    before = {key: value.clone() for key, value in backbone.state_dict().items()}
    take_steps(prepared, [prepared.batches[0]])
    for key, value in backbone.state_dict().items():
        assert torch.equal(value, before[key]) == key.startswith("body."), key


@pytest.mark.parametrize("padded", [False, True])
def test_one_image_as_small_as_the_coarsest_cell_trains(padded, tmp_path):
    prepared = prepare(written(tmp_path, kind="boxes"), tmp_path / "run", batch=1, tile=32, size=32, augment=0)
    assert prepared.batches[0].images[0].shape[1:] == (32, 32)
    with mock.patch.object(torch.jit, "script", lambda model: model):
        losses = take_steps(prepared, padded_batches(prepared, [0]) if padded else [prepared.batches[0]])
    assert np.isfinite(losses).all()


def write_deep_images_with_a_field(folder):
    for split in SPLITS:
        coco = coco_of(SPLITS[split], "masks")
        for image in coco["images"]:
            image["file_name"] = image["file_name"].replace(".png", ".tif")
            pixels = np.random.default_rng(list(image["file_name"].encode())).integers(4000, size=(64, 128, 5))
            tifffile.imwrite(folder / image["file_name"], pixels.astype(np.uint16), planarconfig="contig")
        for index, annotation in enumerate(coco["annotations"]):
            annotation["pose"] = ["left", "right"][index % 2]
        put(folder / f"{split}.json", coco)
    return folder


@full_size
@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("nano", "keypoints", {}),
        ("nano", "masks", {"oriented": True}),
        ("small", "deep", {"attributes": ["pose"]}),
        ("medium", "masks", {"oriented": True}),
        ("medium", "masks", {"amp": "float32"}),
    ],
)
def test_a_run_trains_as_a_script_and_its_checkpoint_loads(name, kind, options, tmp_path, capsys):
    data = write_deep_images_with_a_field(tmp_path) if kind == "deep" else written(tmp_path, kind=kind)
    prepared = prepare(data, tmp_path / "run", model=name, **{"amp": "bfloat16"} | options)
    prepared.train()
    assert "eagerly" not in capsys.readouterr().out
    loaded = load_model(tmp_path / "run" / "checkpoint.pth")
    torch.testing.assert_close(loaded.state_dict(), prepared.trainer.best_weights, rtol=0, atol=0)
    assert len(loaded.transform.image_mean) == (5 if kind == "deep" else 3)


def test_nano_trains_as_a_script_on_images_with_no_objects(tmp_path):
    prepared = prepare(written(tmp_path), tmp_path / "run", batch=1, amp="bfloat16")
    batches = [prepared.batches[step] for step in range(8)]
    module = prepared.trainer.wrap_model()
    assert isinstance(module, torch.jit.ScriptModule)
    for choose in (min, max):
        prepared.trainer.take_step(module, choose(batches, key=lambda batch: len(batch.targets[0]["boxes"])))
    assert prepared.trainer.loss_log.is_finite()


@full_size
def test_the_default_on_a_cpu_is_small_as_inspect_says(tmp_path):
    data = written(tmp_path / "data")
    flags = "--weights", "none", "--steps", 2, "--device", "cpu"
    status, output, _ = run("train", data, *flags, "-o", tmp_path / "run")
    assert status == 0
    assert "Model: small, for boxes and masks" in output
    assert "eagerly" not in output
    assert (tmp_path / "run" / "model.onnx").exists()
    plan = json.loads(run("inspect", data, "--json")[1])["plan"]
    settings = json.loads((tmp_path / "run" / "settings.json").read_text())
    assert plan["model"] == settings["model"]
    assert all(plan[name] == settings["plan"][name] for name in ("size", "anchor", "aspect_ratios", "detections"))


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("nano", "boxes", {}),
        pytest.param("nano", "masks", {"amp": "float16", "size": 32}, marks=full_size),
        pytest.param("medium", "masks", {"oriented": True}, marks=full_size),
    ],
)
def test_a_gpus_steps_need_no_sync_and_replay_as_they_run(name, kind, options, tmp_path, capsys):
    data = written(tmp_path, kind=kind)
    options = {"model": name, "weights": "none", "size": 64, "batch": 2} | options
    with posing_as_a_gpu():
        graphed, eager = (gpu_run(data, tmp_path / "run", **options) for _ in range(2))
        with counted_replays() as replays:  # whose capture raises at a sync
            losses = take_steps(graphed, padded_batches(graphed, [0] * 5))
        with mock.patch("roihead.training.step_graphs.MAX_GRAPHS", 0):
            assert losses == take_steps(eager, padded_batches(eager, [0] * 5))
    assert len(replays) == 2, capsys.readouterr().out
    torch.testing.assert_close(graphed.trainer.model.state_dict(), eager.trainer.model.state_dict(), rtol=0, atol=0)


TWO_PROCESSES = """
import sys
from roihead.training.config import TrainConfig
from roihead.training.prepare import prepare_run

run = prepare_run(sys.argv[1], sys.argv[2], TrainConfig("medium", "none", steps=3, batch=1, size=64, device="cpu"))
run.train()
total = sum(parameter.double().sum().item() for parameter in run.trainer.model.parameters())
with open(f"{sys.argv[1]}/{run.processes.rank}.txt", "w") as file:
    print(total, file=file)
"""


@full_size
def test_two_processes_agree_while_one_has_no_objects(tmp_path):
    data = written(tmp_path / "data")
    put(data / "train.json", coco_of({name: SPLITS["train"][name] for name in ("a0", "a3")}, "masks"))
    put(tmp_path / "script.py", TWO_PROCESSES)
    launcher = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *launcher, tmp_path / "script.py", data, tmp_path / "run"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    assert_succeeded(subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300))
    assert (data / "0.txt").read_text() == (data / "1.txt").read_text()
