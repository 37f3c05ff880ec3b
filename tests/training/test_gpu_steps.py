"""The GPU's way to train, on a CPU: padded batches, the fall back from graphs, late losses, and the batch's size."""

import dataclasses
import os
import random
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import gpu_training
from support.commands import assert_succeeded
from support.datasets import put, written
from support.gpu_training import GIB, counted_replays, gpu_run, padded_batches, posing_as_a_gpu, take_steps

from roihead.head import Sampler
from roihead.structures.annotation import Annotation
from roihead.structures.dataset import Sample
from roihead.training import machine
from roihead.training.input_buffers import InputBuffers
from roihead.training.padded_batches import PaddedBatches
from roihead.training.processes import Processes

pytestmark = pytest.mark.filterwarnings("ignore:'pin_memory' argument is set as true", "ignore:the weights are random")
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _pose():
    with posing_as_a_gpu():
        yield


@pytest.fixture
def run(tmp_path):
    return gpu_run(written(tmp_path), tmp_path / "run")


def test_a_padded_batch_is_what_the_model_makes_of_the_list(run):
    model = run.trainer.wrap_model()
    whole_image = Annotation("ell", (0, 0, 128, 64), [[0, 0, 128, 0, 128, 64, 0, 64]])
    crowd = Annotation("ell", (5, 5, 30, 40), is_crowd=True)
    samples = [sample._replace(annotations=[*sample.annotations, whole_image, crowd]) for sample in run.batches.samples]
    batches = dataclasses.replace(run.batches, samples=[*samples[:3], run.batches.samples[3]], flip_axes=(0, 1))
    batches.targets.packs_masks = False  # `pad` takes whole masks
    padded = PaddedBatches(batches, model)
    buffers = InputBuffers(CPU)
    for step in range(8):
        images, targets = buffers.load(padded[step])
        expected_images, expected = model.pad(*batches[step][:2], 8, images.shape[2:], 8)
        for image, count in enumerate(targets["count"]):
            targets["masks"][image, count:] = 0
        torch.testing.assert_close((images, targets), (expected_images, expected), rtol=0, atol=0, check_dtype=False)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("masks", {"tile": 48}),
        ("masks", {"model": "support.runs:upright_detector", "oriented": True, "rotation": 180}),
        ("keypoints", {"model": "support.runs:keypoint_detector"}),
    ],
)
def test_padded_and_list_steps_have_the_same_losses_and_can_be_graphs(kind, options, tmp_path):
    run = gpu_run(written(tmp_path, kind=kind), tmp_path / "run", batch=2, **options)
    with counted_replays() as replays:
        take_steps(run, padded_batches(run, [0] * 4))
    assert len(replays) == 1
    model = run.trainer.model
    model.roi_heads.sampler = Sampler(10**4, 0.5)  # both take every box, so that chance plays no part
    model.rpn.sampler.samples_per_image = 10**7
    model.rpn.max_proposals = (20, 20)
    for step, batch in enumerate(padded_batches(run, range(3))):
        losses = model(*InputBuffers(CPU).load(batch))
        torch.testing.assert_close(losses, model(*run.batches[step][:2]), rtol=2e-3, atol=1e-5)


def test_a_crop_with_more_objects_than_any_tile_loses_none(tmp_path):
    run = gpu_run(written(tmp_path, kind="boxes"), tmp_path / "run", model="support.runs:upright_detector", tile=48)
    boxes = [(x, y, x + 2, y + 2) for x in range(42, 54, 3) for y in range(42, 54, 3)]  # four in each of four tiles
    sample = Sample(run.batches.samples[0].path, (64, 128), [Annotation("ell", box) for box in boxes])
    padded = PaddedBatches(dataclasses.replace(run.batches, samples=[sample]), run.trainer.model)
    assert max(padded[step].targets["count"].max() for step in range(5)) == 16


@pytest.mark.parametrize(("model", "is_coarse"), [("small_detector", True), ("with_norms", False)])
def test_batches_have_few_shapes_unless_a_batch_norm_would_see_the_padding(model, is_coarse, tmp_path):
    run = gpu_run(written(tmp_path), tmp_path / "run", model=f"support.runs:{model}", size=384, batch=1)
    shapes = {batch.images.shape for batch in padded_batches(run, range(25))}
    list_shapes = {run.trainer.wrap_model().transform(run.batches[step].images)[0].shape for step in range(25)}
    assert len(shapes) < 0.7 * len(list_shapes) if is_coarse else shapes == list_shapes


def count_steps(module, inputs, output):
    module.steps = getattr(module, "steps", 0) + 1


def replace_a_cache(module, inputs, output):
    module.cache = output.detach().mean()


@pytest.mark.parametrize(
    ("hook", "cause"),
    [
        (lambda module, inputs, output: output * random.random(), "acts differently from step to step"),
        (count_steps, "acts differently from step to step"),
        (replace_a_cache, "acts differently from step to step"),
        (lambda module, inputs, output: output if output.sum() != 0 else -output, "needs the host"),
        (lambda module, inputs, output: output + output[output > -1].mean(), "needs the host"),
    ],
)
def test_a_model_that_a_graph_cannot_follow_trains_eagerly(hook, cause, run, capsys):
    run.trainer.model.backbone.body.register_forward_hook(hook)
    with counted_replays() as replays:
        take_steps(run, padded_batches(run, [0] * 5))
    assert (replays, capsys.readouterr().out.count(cause)) == ([], 1)


def test_a_batch_norm_in_the_head_trains_eagerly_on_the_real_rows(tmp_path, capsys):
    run = gpu_run(written(tmp_path), tmp_path / "run", model="support.runs:with_norms")
    rows = []
    run.trainer.model.roi_heads.mask_head.register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
    batches = padded_batches(run, range(4))
    take_steps(run, [min(batches, key=lambda batch: batch.targets["count"].sum())] * 3)
    assert "without CUDA graphs, since the model needs the host" in capsys.readouterr().out
    assert max(rows) <= run.trainer.model.roi_heads.sampler.max_foreground()  # one of the two images has no objects


def test_graphs_give_way_to_an_eager_step_that_runs_out_of_memory(run, capsys):
    small, large = sorted(padded_batches(run, range(6)), key=lambda batch: batch.images.numel())[::5]
    errors = [torch.OutOfMemoryError()]

    def run_out_once(module, inputs):
        if inputs[0].shape == small.images.shape and errors:
            raise errors.pop()

    run.trainer.model.backbone.register_forward_pre_hook(run_out_once)
    assert len(take_steps(run, [large] * 4 + [small, large])) == 6
    assert "too little memory for graphs" in capsys.readouterr().out


def test_a_loss_that_is_read_late_still_names_its_step_and_keeps_the_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr("roihead.training.run._SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr("roihead.training.step_graphs.MAX_GRAPHS", 0)
    run = gpu_run(written(tmp_path), tmp_path / "run", model="support.runs:failing", batch=2)
    with pytest.raises(RuntimeError, match=f"at step 5, on {', '.join(run.batches[4].paths)}\\."):
        run.train()
    assert run.trainer.step == 7
    stored = torch.load(tmp_path / "run" / "checkpoint.pth")["last"]
    assert stored["step"] == 4
    assert all(value.isfinite().all() for value in stored["model"].values())


def test_a_resumed_run_keeps_its_batch_and_ends_as_an_unbroken_one(tmp_path):
    data = written(tmp_path)
    with posing_as_a_gpu(free_bytes=2 * GIB):
        whole, broken = (gpu_run(data, tmp_path / name, steps=12) for name in ("whole", "broken"))
    whole.train()

    def validate_once():
        if broken.trainer.history:
            raise KeyboardInterrupt
        return type(broken).validate(broken)

    broken.validate = validate_once
    with pytest.raises(KeyboardInterrupt):
        broken.train()
    resumed = gpu_run(data, tmp_path / "broken", steps=12, resume=True)
    assert (resumed.trainer.step, resumed.batches.batch_size) == (6, 1)
    resumed.train()
    expected, actual = (torch.load(tmp_path / name / "checkpoint.pth")["last"] for name in ("whole", "broken"))
    for name in ("model", "average"):
        torch.testing.assert_close(actual[name], expected[name], rtol=0, atol=0)
    assert all(type(group["lr"]) is float for group in actual["optimiser"]["param_groups"])


@pytest.mark.parametrize(
    ("images", "free_gib", "batch", "steps"),
    [(2000, 80, 16, 1500), (2000, 11, 4, 6000), (2000, 3, 2, 12000), (2000, 2, 1, 24000), (8, 80, 2, 1000)],
)
def test_the_batch_fits_the_memory_and_the_data(images, free_gib, batch, steps, tmp_path, monkeypatch):
    monkeypatch.setattr("roihead.training.planning.epoch_samples", lambda samples, tile: samples * (images // 8))
    with posing_as_a_gpu(free_bytes=free_gib * GIB):
        run = gpu_run(written(tmp_path), tmp_path / "run", steps=None, lr=None)
    assert (run.settings.batch, len(run.batches[0].images), run.settings.steps) == (batch, batch, steps)
    assert run.settings.lr == pytest.approx(
        gpu_run(written(tmp_path), tmp_path / "run", batch=2, lr=None).settings.lr * (batch / 2) ** 0.5
    )


def test_graphs_give_way_to_a_validation_that_needs_their_memory(tmp_path, monkeypatch, capsys):
    run = gpu_run(written(tmp_path), tmp_path / "run", steps=2, workers=0)
    validate = type(run).validate

    def validate_in_little_memory(self):
        if self.trainer.has_graphs:
            raise torch.OutOfMemoryError
        return validate(self)

    monkeypatch.setattr(type(run), "validate", validate_in_little_memory)
    run.train()
    assert [record["step"] for record in run.trainer.history] == [1, 2]
    assert "Validation needs the memory" in capsys.readouterr().out


def test_measuring_a_step_leaves_the_model_alone(tmp_path):
    data = written(tmp_path)
    runs = [gpu_run(data, tmp_path / "run", model="support.runs:with_norms", batch=batch) for batch in (None, 2)]
    torch.testing.assert_close(*(run.trainer.model.state_dict() for run in runs), rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in runs[0].trainer.model.parameters())


@pytest.mark.parametrize(
    ("on_gpu", "processes", "cgroup", "shared_bytes", "workers"),
    [
        (True, 1, {"cpu.max": "max 100000"}, GIB, 8),
        (True, 4, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, GIB, 3),
        (True, 1, {"cpu.max": "400000 100000"}, GIB, 3),
        (True, 1, {"cpu/cpu.cfs_quota_us": "150000", "cpu/cpu.cfs_period_us": "100000"}, GIB, 1),
        (True, 1, {}, 4_000_000, 2),
        (False, 1, {}, GIB, 4),
    ],
)
def test_the_workers_fit_16_cores(on_gpu, processes, cgroup, shared_bytes, workers, run, tmp_path, monkeypatch):
    for name, text in cgroup.items():
        put(tmp_path / "cgroup" / name, text + "\n")
    monkeypatch.setattr(machine, "_CGROUP", tmp_path / "cgroup")
    monkeypatch.setattr(machine, "_SHARED_MEMORY", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda process: set(range(16)))
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=shared_bytes))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(processes))
    kind = gpu_training.PosingProcesses if on_gpu else Processes
    assert machine.default_workers(kind("cpu"), run.batches) == workers


TWO_PROCESSES = """
import os, sys
from support.gpu_training import GIB, gpu_run, posing_as_a_gpu

with posing_as_a_gpu(free_bytes=(80 if os.environ["RANK"] == "0" else 2) * GIB):
    run = gpu_run(sys.argv[1], sys.argv[2], steps=4)
    run.train()
total = sum(parameter.double().sum().item() for parameter in run.trainer.model.parameters())
with open(f"{sys.argv[2]}/{os.environ['RANK']}.txt", "w") as file:
    print(run.settings.batch, total, file=file)
"""


@pytest.mark.full_size
def test_two_processes_agree_on_the_batch_and_the_weights(tmp_path):
    put(tmp_path / "script.py", TWO_PROCESSES)
    launcher = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    arguments = [tmp_path / "script.py", written(tmp_path / "data"), tmp_path / "run"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "torch.distributed.run", *launcher, *arguments]
    assert_succeeded(subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300))
    first, second = ((tmp_path / "run" / f"{rank}.txt").read_text() for rank in (0, 1))
    assert first == second
    assert first.startswith("1 ")
