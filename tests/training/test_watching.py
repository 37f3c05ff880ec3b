"""A run can be watched, stopped, fitted into a time, and continued."""

import io
import json
import re
import signal
import sys
import types

import pytest
import torch
from PIL import Image
from support.commands import run
from support.datasets import SPLITS, put, written
from torchvision.transforms import v2

import roihead
from roihead.export import Predictor
from roihead.training import progress, schedule, time_budget
from roihead.training.config import TrainConfig
from roihead.training.prepare import prepare_run
from roihead.training.processes import Processes

TINY = "support.runs:minimal_detector"


@pytest.fixture(autouse=True)
def _skip_slow_work(monkeypatch):
    """Scripting and plotting take longer than these runs."""
    monkeypatch.setattr(torch.jit, "script", lambda model: model)
    monkeypatch.setattr("roihead.training.run_folder.plot_history", lambda history, path: path.touch())
    monkeypatch.setattr("roihead.evaluation.plots.plot_precision", lambda metrics, path: path.touch())


@pytest.fixture
def exported(monkeypatch):
    """Replaces the ONNX exporter. It holds the weights of each model that was to be exported."""
    states = []

    def export(model, path, class_names):
        states.append({key: value.clone() for key, value in model.state_dict().items()})
        path.write_text(f"export {len(states)}")

    monkeypatch.setattr("roihead.training.run.export_onnx", export)
    return states


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return written(tmp_path_factory.mktemp("data"))


def train(data, output, **options):
    return roihead.train(data, output, **{"model": TINY, "tensorboard": False, "workers": 0} | options)


def stored(folder):
    return torch.load(folder / "checkpoint.pth")


def assert_same_runs(first, second):
    states = [
        (run["model"], run["last"]["model"], run["last"]["average"], run["last"]["step"], run["metrics"])
        for run in (stored(first), stored(second))
    ]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def stop_at(step):
    return lambda event: event.step == step


def ctrl_c_at(step):
    def callback(event):
        if (event.name, event.step) == ("step", step):
            signal.raise_signal(signal.SIGINT)

    return callback


@pytest.fixture
def _default_sigint():
    """A job in the background starts with Ctrl-C ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("exported")
def test_callbacks_and_tensorboard_get_the_runs_figures(data, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    events = []
    ap = train(data, tmp_path, steps=4, callbacks=[events.append], tensorboard=None)
    expected = [("step", 1), ("step", 2), ("validation", 2), ("step", 3), ("step", 4), ("validation", 4), ("end", 4)]
    assert [(event.name, event.step) for event in events] == expected
    history = stored(tmp_path)["metrics"]
    assert [event.metrics for event in events if event.name == "validation"] == history
    assert events[-1].metrics["bbox"] == ap["bbox"]
    losses = [event.metrics["loss"] for event in events if event.name == "step"]
    assert history[0]["loss"] == pytest.approx(sum(losses[:2]) / 2)

    log = reader.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [item.value for item in log.Scalars("step/loss")] == pytest.approx(losses)
    for tag, name in (("AP/bbox", "bbox"), ("losses/loss_classifier", "loss_classifier")):
        logged = {item.step: item.value for item in log.Scalars(tag)}
        assert logged == pytest.approx({record["step"]: record[name] for record in history})
    pictures = log.Images("detections/1")
    assert [picture.step for picture in pictures] == [2, 4]
    assert Image.open(io.BytesIO(pictures[0].encoded_image_string)).size == Image.open(data / "images/b0.png").size


def test_a_missing_tensorboard_is_named_before_the_work(data, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    status, _, errors = run("train", data, "--model", TINY, "--tensorboard", "-o", tmp_path / "run")
    assert (status, "pip install tensorboard" in errors) == (1, True)
    assert not prepare_run(data, tmp_path / "run", TrainConfig(model=TINY)).logs_to_tensorboard


@pytest.mark.usefixtures("_default_sigint")
def test_ctrl_c_leaves_the_best_model_and_the_run_goes_on_exactly(data, tmp_path, exported):
    train(data, tmp_path / "whole", steps=8)
    folder = tmp_path / "broken"
    for step, best in ((2, "average"), (6, "validated")):
        with pytest.raises(KeyboardInterrupt):
            train(data, folder, steps=8, resume=True, callbacks=ctrl_c_at(step))
        checkpoint = stored(folder)
        assert checkpoint["last"]["step"] == step
        assert (folder / "model.onnx").read_text() == f"export {len(exported)}"
        torch.testing.assert_close(exported[-1], checkpoint["model"], rtol=0, atol=0)
        is_latest = all(torch.equal(value, checkpoint["last"]["average"][key]) for key, value in exported[-1].items())
        assert is_latest == (best == "average")
        assert not (folder / "report").exists()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    # This run is killed between its last step and its export. The earlier export must not pass for its result.
    prepare_run(data, folder, TrainConfig(resume=True, tensorboard=False)).train()
    train(data, folder, resume=True)
    assert_same_runs(folder, tmp_path / "whole")
    torch.testing.assert_close(exported[-1], exported[0], rtol=0, atol=0)
    reports = [json.loads((path / "report" / "report.json").read_text()) for path in (folder, tmp_path / "whole")]
    assert reports[0] == reports[1]


@pytest.mark.full_size
@pytest.mark.usefixtures("_default_sigint")
def test_the_model_that_ctrl_c_leaves_runs(data, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(data, tmp_path, steps=8, callbacks=ctrl_c_at(1))
    assert Predictor(tmp_path / "model.onnx").class_names[1:] == ["ell", "square"]


@pytest.mark.parametrize(
    ("scores", "is_out"),
    [([1, 1], False), ([1, 1, 1], True), ([1, 0, 2], False), ([1, 3, 2, 2.5], True), ([3, 1, 4, 2], False)],
)
def test_patience_counts_validations_since_the_best(scores, is_out):
    history = [{"bbox": score / 8, "segm": score / 8, "loss": -index} for index, score in enumerate(scores)]
    assert schedule.is_out_of_patience(history, 2) == is_out


@pytest.mark.usefixtures("exported")
def test_a_run_that_stops_early_resumes_to_the_same_end(data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(schedule, "MIN_STEPS_OF_LONG_RUN", 10)
    options = {"steps": 20, "patience": 2, "lr": 1e-12}  # so the AP never rises
    train(data, tmp_path / "whole", **options)
    assert "Stopping early" in capsys.readouterr().out
    assert [record["step"] for record in stored(tmp_path / "whole")["metrics"]] == [2, 4, 6]
    assert (tmp_path / "whole" / "report" / "report.html").exists()
    train(data, tmp_path / "broken", **options, callbacks=stop_at(5))
    for _ in range(2):  # the second time it has finished
        train(data, tmp_path / "broken", resume=True)
        assert_same_runs(tmp_path / "broken", tmp_path / "whole")
    assert "stays as it is" in capsys.readouterr().out


@pytest.mark.usefixtures("exported")
def test_a_run_with_attributes_resumes_exactly(tmp_path, capsys):
    data = written(tmp_path / "data")
    for split in SPLITS:
        coco = json.loads((data / f"{split}.json").read_text())
        for index, item in enumerate(coco["annotations"]):
            item["attributes"] = {"side": ("left", "right")[index % 2], "mass": index % 5}
        put(data / f"{split}.json", coco)
    options = {"steps": 4, "patience": 1, "attributes": ["side:left=right", "mass"]}
    train(data, tmp_path / "whole", **options)
    assert "side accuracy" in capsys.readouterr().out
    train(data, tmp_path / "broken", **options, callbacks=stop_at(1))
    train(data, tmp_path / "broken", resume=True)
    assert_same_runs(tmp_path / "broken", tmp_path / "whole")


def test_an_attribute_that_still_improves_keeps_the_run_going():
    history = [{"bbox": 0.5, "side accuracy": score, "mass explained variance": -9 * score} for score in (0.6, 0.7)]
    assert not schedule.is_out_of_patience(history, 1)


@pytest.mark.usefixtures("exported")
def test_a_resumed_run_of_minutes_equals_an_unbroken_one_of_its_steps(data, tmp_path, monkeypatch):
    seconds = []  # on this clock, each reading takes a second

    def clock():
        seconds.append(None)
        return float(len(seconds))

    fake_time = types.SimpleNamespace(monotonic=clock, thread_time=clock)
    monkeypatch.setattr(time_budget, "time", fake_time)
    monkeypatch.setattr("roihead.training.prepare.time", fake_time)
    train(data, tmp_path / "timed", minutes=0.75, callbacks=stop_at(3))
    steps = json.loads((tmp_path / "timed" / "settings.json").read_text())["steps"]
    assert 3 < steps < 45 - len(seconds)
    readings = len(seconds)
    train(data, tmp_path / "timed", minutes=0.75, resume=True)
    assert len(seconds) == readings + 1  # it was not timed again
    train(data, tmp_path / "counted", steps=steps)
    assert_same_runs(tmp_path / "timed", tmp_path / "counted")


@pytest.mark.parametrize(("seconds", "steps"), [(600, 1100), (100, 100), (90, 99), (30, 40), (5, 0)])
def test_the_steps_that_fit_leave_time_for_their_validations(seconds, steps):
    assert schedule.steps_that_fit(seconds, step_seconds=0.5, validation_seconds=5) == steps


def test_a_log_gets_the_time_left_at_a_modest_rate(monkeypatch, capsys):
    now = types.SimpleNamespace(seconds=0)
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda: now.seconds))
    shown = progress.Progress(400, 4000, Processes("cpu"))
    for _ in range(3600):
        now.seconds += 1
        shown.advance(0.5)
    shown.close()
    output, errors = capsys.readouterr()
    assert output.startswith("Step 415 of 4,000: loss 0.500, 00:15 so far, 59:45 left\n")
    assert 20 < len(output.splitlines()) < 60
    assert errors == ""


@pytest.mark.usefixtures("exported")
def test_a_run_with_a_transform_resumes_exactly_and_only_with_it(data, tmp_path):
    def transform(degrees=20):
        return v2.Compose([v2.RandomRotation(degrees), v2.RandomIoUCrop(), v2.SanitizeBoundingBoxes()])

    train(data, tmp_path / "whole", steps=4, transform=transform())
    train(data, tmp_path / "broken", steps=4, transform=transform(), callbacks=stop_at(1))
    with pytest.raises(ValueError, match=r"began with the transform Compose.*RandomIoUCrop"):
        train(data, tmp_path / "broken", resume=True)
    with pytest.raises(ValueError, match="began with transform"):
        train(data, tmp_path / "broken", resume=True, transform=transform(30))
    train(data, tmp_path / "broken", resume=True, transform=transform())
    assert_same_runs(tmp_path / "broken", tmp_path / "whole")


@pytest.mark.usefixtures("exported")
def test_a_frozen_backbone_keeps_its_weights_and_statistics(data, tmp_path, capsys):
    def changed_parts(folder, start):
        last = stored(folder)["last"]["model"]
        keys = [key for key, value in start.items() if not torch.equal(value, last[key])]
        return {re.match(r"backbone\.\w+|\w+", key)[0] for key in keys}

    options = {"model": "support.runs:with_norms", "steps": 2, "freeze": "backbone", "amp": "float32"}
    start = prepare_run(data, tmp_path / "a", TrainConfig(**options)).trainer.model.state_dict()
    train(data, tmp_path / "a", **options)
    assert "none loaded" in capsys.readouterr().out
    assert changed_parts(tmp_path / "a", start) == {"backbone.fpn", "rpn", "roi_heads"}

    weights = tmp_path / "a" / "checkpoint.pth"
    train(data, tmp_path / "b", weights=weights, callbacks=stop_at(1), **options)
    assert f"the RPN and the head from {weights}" in capsys.readouterr().out
    train(data, tmp_path / "b", resume=True, model=None)
    assert changed_parts(tmp_path / "b", stored(tmp_path / "a")["model"]) == {"rpn", "roi_heads"}


def test_augmentation_can_be_turned_off_or_up(data, tmp_path):
    def images(augment):
        batches = prepare_run(data, tmp_path, TrainConfig(model=TINY, augment=augment)).batches
        batches.samples = batches.samples[:1]
        return [batches[step].images[0] for step in range(12)]

    first, *others = images(0)
    assert all(torch.equal(first, other) for other in others)
    scales = {augment: [image.size(1) / first.size(1) for image in images(augment)] for augment in (1, 3)}
    assert 0.78 < min(scales[1]) < max(scales[1]) < 1.27
    assert max(scales[3]) / min(scales[3]) > 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--minutes", 1, "--steps", 5], "either --minutes or --steps"),
        (["--minutes", "nan"], "minutes must be positive"),
        (["--patience", 10], "from 1 to 9"),
        (["--augment", 4], "from 0 to 3"),
    ],
)
def test_bad_flags_stop_before_the_work(flags, message, data, tmp_path):
    status, _, errors = run("train", data, *flags, "-o", tmp_path / "run")
    assert (status, message in errors, (tmp_path / "run").exists()) == (1, True, False)
