"""`roihead train` and `roihead eval`, from a folder to the figures."""

import contextlib
import csv
import json
import os
import shutil
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from support import commands
from support.commands import assert_succeeded, run
from support.datasets import LAYOUTS, SPLITS, coco_of, put, written
from support.runs import small_detector

import roihead
from roihead.data.labels import read_dataset
from roihead.evaluation.evaluator import Evaluator
from roihead.evaluation.matching import CORRECT
from roihead.export import Predictor, load_model
from roihead.training.config import TrainConfig
from roihead.training.prepare import prepare_run

TESTS = Path(__file__).parents[1]
TINY = "support.runs:small_detector"
ENVIRONMENT = os.environ | {"PYTHONPATH": str(TESTS), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@contextlib.contextmanager
def one_thread():
    """Makes sums round as they do in a process with `ENVIRONMENT`."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("run")
    flags = [written(root / "data", "Roboflow's YOLO"), "--model", TINY, "--steps", 150, "--lr", 0.005]
    flags += ["--amp", "float32"]  # in which so narrow a model is faster, and learns the same on any CPU
    with one_thread():
        status, output, errors = run("train", *flags, "-o", root / "run")
    assert (status, errors) == (0, "")
    return root / "run", flags, output


def weights_of(folder):
    stored = torch.load(folder / "checkpoint.pth")
    return stored["model"], stored["last"]["model"], stored["last"]["average"], stored["metrics"]


def test_a_run_learns_and_leaves_its_files(trained):
    folder, flags, output = trained
    assert {path.name for path in folder.iterdir()} - {"tensorboard"} == {
        ".roihead.jsonl",
        "checkpoint.pth",
        "model.onnx",
        "settings.json",
        "metrics.csv",
        "metrics.png",
        "model.safetensors",
        "report",
    }
    assert all(words in output for words in ("Read YOLO labels with boxes and masks", "ell 6, square 6", "anchors:"))
    history = list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))
    best = max(history, key=lambda row: float(row["bbox"]) + float(row["segm"]))
    assert len(history) == 10
    assert float(best["bbox"]) > 0.2
    evaluation = roihead.evaluate(folder / "model.onnx", flags[0])
    scores = evaluation["ap"]
    report = json.loads((folder / "report" / "report.json").read_text())
    assert report["ap"] == pytest.approx(scores, abs=0.002)
    assert report["classes"].keys() == evaluation["classes"].keys()
    assert len(list((folder / "report").glob("worst/*"))) == len(report["worst"])
    assert f"Open {folder / 'report' / 'report.html'}" in output
    assert scores == pytest.approx({kind: float(best[kind]) for kind in ("bbox", "segm")}, abs=0.002)
    assert "holds a run. Pass --resume" in run("train", *flags, "-o", folder)[2]
    assert "began with steps 150, not 9" in run("train", flags[0], "--steps", 9, "--resume", "-o", folder)[2]


def test_the_stored_thresholds_give_each_class_its_best_f1(trained):
    folder, flags, _ = trained
    predictor = Predictor(folder / "model.onnx", masks="rle")
    samples = read_dataset(flags[0]).splits["val"]

    def f1_by_class(score_thresh):
        evaluator = Evaluator(dict(enumerate(predictor.class_names)))
        for sample in samples:
            evaluator.add(sample, predictor(sample.path, score_thresh=score_thresh))
        matches = evaluator.metrics().matches["bbox"]
        count = len(matches.class_names)
        correct = np.bincount(matches.classes[matches.verdicts == CORRECT], minlength=count)
        totals = np.bincount(matches.classes, minlength=count) + np.bincount(matches.object_classes, minlength=count)
        return dict(zip(matches.class_names, 2 * correct / totals, strict=True))

    best = f1_by_class("best")
    assert min(best.values()) > 0
    for threshold in (0.05, 0.2, 0.35, 0.5, 0.7, 0.9):
        assert all(f1 <= best[name] for name, f1 in f1_by_class(threshold).items())


def test_eval_gives_pycocotools_ap_in_every_format(trained, tmp_path):
    model = trained[0] / "model.onnx"
    coco_path = written(tmp_path / "coco") / "val.json"
    assert run("detect", model, coco_path.parent, "--coco", coco_path, "--no-pictures", "-o", tmp_path / "out")[0] == 0
    expected = {}
    for kind in ("bbox", "segm"):
        evaluation = COCOeval(COCO(coco_path), COCO(coco_path).loadRes(str(tmp_path / "out" / "results.json")), kind)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
        expected[kind] = evaluation.stats[0]
    for name, (_, kinds) in LAYOUTS.items():
        if "label images" not in name:  # which have one class
            data = written(tmp_path / name, name, "masks" if "masks" in kinds else "boxes")
            for path in data.rglob("b3.png"):  # it is blank, and so the same file as a training image
                Image.open(path).copy().save(path, compress_level=0)
            status, output, errors = run("eval", model, data, "--json")
            wanted = expected if "masks" in kinds else {"bbox": expected["bbox"]}
            assert (status, json.loads(output), errors) == (0, pytest.approx(wanted, abs=1e-9), "")


def test_eval_needs_no_torch_and_shows_its_worst_images(trained, tmp_path):
    stored = coco_of(SPLITS["val"], "masks")
    stored["annotations"][0]["category_id"] = 2
    stored["categories"][1]["name"] = "SQUARE"
    put(written(tmp_path / "data") / "val.json", stored)
    (tmp_path / "data" / "images" / "b3.png").unlink()
    arguments = "eval", trained[0] / "model.onnx", tmp_path / "data" / "val.json", "-o", tmp_path / "out"
    result = commands.roihead(*arguments, without=["torch"])
    assert result.returncode == 1
    assert "missing: b3.png" in result.stderr
    assert "Best F1" in result.stdout
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    assert list(report["classes"]) == ["ell", "SQUARE"]
    assert report["worst"][0]["file"].endswith("b0.png")
    assert len(list((tmp_path / "out" / "worst").iterdir())) == len(report["worst"])
    assert Image.open(tmp_path / "out" / "precision_recall.png").width > 900


def test_eval_of_a_copied_model_scores_only_the_images_that_it_did_not_train_on(trained, tmp_path):
    data = written(tmp_path, "LabelMe") / "train"
    for path in (tmp_path / "val").glob("b0.*"):
        shutil.copy(path, data)
    model = shutil.copy(trained[0] / "model.onnx", tmp_path)
    assert roihead.evaluate(model, data)["images"] == 1
    _, _, errors = run("eval", tmp_path / "model.onnx", tmp_path, "--split", "test")
    assert "has no split 'test'. It has train, val" in errors


@pytest.mark.parametrize(
    ("layout", "kind", "digest"),
    [
        ("plain COCO", "masks", "312f226c33eee8edb63d7fab72674aeec8e750c240437cc85dd3594fc66a67c2"),
        ("YOLO", "keypoints", "b40859b196375cd4e8d079206b1f2ef7f30c4e8d49e8df47ba23c411d7de64a7"),
        ("VOC", "boxes", "95256d45e85898639abc0a4fd323b629522dea1161c408189b11995ec1f10837"),
        ("label images", "masks", "fbfb35c00e945862066c930629c7dc0cf4d71a2c4698a636735a9658f63a5c93"),
    ],
)
def test_the_digest_is_the_one_that_released_runs_store(layout, kind, digest, tmp_path):
    """With any other digest, those runs would refuse to resume."""
    assert read_dataset(written(tmp_path, layout, kind)).digest() == digest


def test_evals_memory_does_not_grow_with_the_images(trained, tmp_path):
    peaks = []
    for count in (2, 20):
        for index in range(count):
            put(tmp_path / f"{index}.png", np.zeros((1000, 1000), np.uint8))
            put(
                tmp_path / f"{index}.json",
                {"shapes": [{"label": name, "points": [[0, 0], [900, 0], [0, 900]]} for name in ("ell", "square")]},
            )
        tracemalloc.start()
        roihead.evaluate(trained[0] / "model.onnx", tmp_path, tile=0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 3_000_000  # one image's pixels


def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(trained, tmp_path):
    folder, flags, _ = trained
    command = [sys.executable, "-m", "roihead", "train", *map(str, flags), "--workers", "1", "-o", tmp_path]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not (tmp_path / "metrics.csv").exists():
            time.sleep(0.05)
        process.kill()
    assert 0 < torch.load(tmp_path / "checkpoint.pth")["last"]["step"] < 150
    with one_thread():
        prepare_run(flags[0], tmp_path, TrainConfig(resume=True)).train()
    torch.testing.assert_close(weights_of(tmp_path), weights_of(folder), rtol=0, atol=0)
    assert not list(tmp_path.glob(".roihead-*"))


def test_two_ranks_finish_while_one_has_no_objects(tmp_path):
    written(tmp_path)
    put(tmp_path / "train.json", coco_of({name: SPLITS["train"][name] for name in ("a0", "a3")}, "masks"))
    launcher = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    flags = ["train", tmp_path, "--model", TINY, "--steps", "6", "--batch", "1", "-o", tmp_path / "run"]
    command = [sys.executable, "-m", "torch.distributed.run", *launcher, "-m", "roihead", *flags]
    result = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=300)
    assert_succeeded(result)
    assert result.stdout.count("Wrote") == 1
    assert "6 steps of 2 images" in result.stdout


def test_a_loss_that_is_not_finite_names_the_images_and_keeps_the_checkpoint(tmp_path):
    status, output, errors = run(
        "train", written(tmp_path), "--model", "support.runs:failing", "--steps", 6, "-o", tmp_path / "run"
    )
    assert "Training eagerly, since the model does not script" in output
    assert status == 1
    assert "not finite at step 5, on" in errors
    assert errors.count(".png") == 2
    stored = torch.load(tmp_path / "run" / "checkpoint.pth")["last"]
    assert stored["step"] == 3
    assert all(value.isfinite().all() for value in stored["model"].values())


CONFIGS = TESTS / "converters" / "configs"


@pytest.mark.filterwarnings("ignore:the weights are random")
@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ("timm:resnet10t", "keypoints"),
        pytest.param("fasterrcnn_mobilenet_v3_large_fpn", "boxes", marks=pytest.mark.full_size),
        ("detectron2_mask.yaml", "masks"),
        ("mmdetection_cascade.py", "masks"),
    ],
)
def test_a_checkpoint_is_enough_to_export_or_to_go_on_from(source, kind, tmp_path):
    data = written(tmp_path / "data", kind=kind)
    if (CONFIGS / source).exists():
        source = str(shutil.copytree(CONFIGS, tmp_path / "configs") / source)
    config = TrainConfig(model=source, weights="none", steps=2, size=64, amp="bfloat16")
    prepared = prepare_run(data, tmp_path / "a", config)
    prepared.train()
    best = prepared.trainer.ema_model
    best.load_state_dict(prepared.trainer.best_weights)
    shutil.rmtree(tmp_path / "configs", ignore_errors=True)
    checkpoint = tmp_path / "a" / "checkpoint.pth"
    loaded = load_model(checkpoint)
    loaded.roi_heads.score_thresh = 0.0
    best.roi_heads.score_thresh = 0.0
    for model in (loaded, best):  # another layout rounds otherwise, and the scores of an untrained model nearly tie
        model.to(memory_format=torch.contiguous_format)
    image = torch.rand(3, 64, 128)
    torch.testing.assert_close(loaded([image]), best([image]), rtol=1e-3, atol=1e-2)
    if source.startswith("timm"):
        prepare_run(data, tmp_path / "b", TrainConfig(model=str(checkpoint), steps=1, lr=1e-9)).train()
        torch.testing.assert_close(weights_of(tmp_path / "b")[0], weights_of(tmp_path / "a")[0], rtol=0, atol=1e-6)


def test_a_checkpoint_does_not_run_its_factory(trained):
    checkpoint = trained[0] / "checkpoint.pth"
    with pytest.raises(ValueError, match=f"from the factory {TINY}, and a checkpoint runs no code"):
        load_model(checkpoint)
    assert small_detector().roi_heads.num_classes == 5
    assert load_model(TINY, checkpoint).roi_heads.num_classes == 3
