"""Rehearses `make test-gpu`, `bench-gpu` and `gpu-report` on a CPU, with only torch, torchvision and pytest."""

import getpass
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from support.bare_machine import make_bare_python

import roihead
from benchmarks.gpu_report import page
from benchmarks.gpu_report.goals import GOALS, goal_rows
from benchmarks.gpu_report.privacy import anonymise
from benchmarks.gpu_report.running import run_stage
from benchmarks.gpu_report.stages import NAMES, Stage
from benchmarks.journal import Journal, Outcome, Row

ROOT = Path(__file__).parents[1]
# Every file is collected, and three tests run: one that needs shapely, one of the head, and one of a CUDA graph.
FEW_TESTS = "-k 'equals_shapely or padding_is_never_read or (replays and valid_rows)'"


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    """Runs make in a copy of the sources, on a bare machine. Its CMake only installs the libraries that we have."""
    folder = tmp_path_factory.mktemp("bare")
    checkout = folder / "checkout"
    for name in ("roihead", "export", "benchmarks", "examples", "tests"):
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("*-pytest-*.pyc"))
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, checkout)
    python = make_bare_python(folder / "python")
    cmake = python.with_name("cmake")
    libraries = Path(roihead.library_path("torch")).parent
    cmake.write_text(
        f'#!/bin/sh\necho "$@" >> cmake.log\nif [ "$1" = --install ]; then ln -s {libraries} "$4/lib"; fi\n'
    )
    cmake.chmod(0o755)
    environment = os.environ | {"PATH": f"{python.parent}:{os.environ['PATH']}", "PYTHONPATH": ""}
    environment.setdefault("ROIHEAD_SHARED", str(ROOT.parent / "shared"))

    def run(target, **variables):
        variables = {"PYTHON": python, "GPU_ARCH": 90, "GPU_FLAG": "--rehearse"} | variables
        command = ["make", target, *(f"{name}={value}" for name, value in variables.items())]
        return subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)

    run.checkout = checkout
    return run


def output_of(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def section(text, title):
    return text.partition(f"\n## {title}\n")[2].partition("\n## ")[0]


def table(text, title):
    """Returns each row's other cells, by its first."""
    rows = [line.strip("| ").split(" | ") for line in section(text, title).splitlines() if line.startswith("| ")]
    return {name: cells for name, *cells in rows[1:]}


def report_of(make):
    return (make.checkout / "build/gpu-report.md").read_text()


def results_in(text):
    return {stage: result.partition(",")[0] for stage, (result, *_) in table(text, "Stages").items()}


def test_the_tests_run_and_name_what_they_left_out(make):
    output = output_of(make("test-gpu", TESTS=FEW_TESTS))
    assert re.search(r"= left out =+\n(.*\n)*needs shapely: tests/ops/test_sampling.py\n", output)
    assert re.search(r"\n\d+ passed", output)
    assert "-DROIHEAD_ONNXRUNTIME=OFF" in (make.checkout / "cmake.log").read_text()  # or CMake would go online


def test_a_missing_gpu_is_a_failure(make):
    result = make("test-gpu", GPU_FLAG="--cuda", CUDA_VISIBLE_DEVICES="")
    assert result.returncode != 0
    assert "--cuda needs a GPU" in result.stderr


def test_the_benchmarks_run_and_name_what_they_left_out(make):
    output_of(make("bench-gpu", BENCH="--only nms whole tiles designed"))
    text = (make.checkout / "build/bench-gpu.md").read_text()
    assert "nms" in table(text, "Beside the peers")
    assert re.search(r"- needs (pycocotools|the real images).*: whole", section(text, "Left out"))
    assert "- needs timm: designed (The designed models on a GPU)" in section(text, "Left out")


@pytest.mark.full_size
def test_the_report(make):
    variables = {"TESTS": FEW_TESTS, "BENCH": "--threads 1 --only pool detect nms decode full-size"}
    result = make("gpu-report", STAGES="gpu", **variables)
    assert result.returncode != 0
    assert "needs the stage build" in result.stdout

    stages = ["build", "gpu", "bench-ops", "bench-detectors"]
    output_of(make("gpu-report", STAGES=" ".join(stages), **variables))
    text = report_of(make)
    assert results_in(text) == dict.fromkeys(NAMES, "not run") | dict.fromkeys(stages, "passed")
    assert re.search(r"- Packages: .*torchvision \d", text)
    assert "msgspec" not in text.partition("## Stages")[0]
    assert re.search(r"needs \w+: .*tests/gpu/test_runtimes.py", section(text, "Left out"))
    assert "needs onnxruntime-gpu: full-size in ONNX Runtime, fp16" in section(text, "Left out")
    assert "CUDA kernels" in section(text, "The build")
    for name, (*_, verdict) in table(text, "Goals").items():
        assert (verdict == "not measured") == bool(re.search("ONNX Runtime|engine|head step", name)), name
    assert str(make.checkout) not in text

    assert "gpu: passed earlier" in output_of(make("gpu-report", STAGES="gpu", **variables))
    (make.checkout / "roihead" / "new.py").touch()
    assert "earlier results are discarded" in output_of(make("gpu-report", STAGES="build"))
    assert results_in(report_of(make))["gpu"] == "not run"


@pytest.mark.full_size
def test_the_whole_report(make):
    output_of(make("gpu-report"))
    assert results_in(report_of(make)) == dict.fromkeys(NAMES, "passed")


def test_the_goals_are_those_of_the_docs():
    docs = (ROOT / "docs" / "performance.md").read_text()
    rows = docs.partition("| Workload on a GPU |")[2].partition("\n\n")[0].splitlines()[2:]
    documented = set()
    for row in rows:
        workload, goal, *_ = row.strip("| ").split(" | ")
        ratio = re.match(r"([\d.]+)\N{MULTIPLICATION SIGN}", goal)
        documented.add((workload, float(ratio[1]) if ratio else 1))  # or it is "faster than"
        if "half of the card's copy bandwidth" in goal:
            documented.add((workload, 0.5))
    assert {(goal.workload, goal.min_speedup) for goal in GOALS} == documented


def test_a_goal_is_met_or_missed():
    rows = goal_rows([Row("", [], ["nms"], speedup=3.01), Row("", [], ["detect"], speedup=9.99)])
    verdicts = {row.cells[0]: row.cells[-1] for row in rows}
    assert (verdicts["nms"], verdicts["detect"], verdicts["paste"]) == ("met", "MISSED", "not measured")


def pytest_stage(folder, source, *flags):
    """Returns a stage of one file of tests, under the rules of a run on a GPU."""
    (folder / "test_a.py").write_text(textwrap.dedent(source))
    (folder / "pytest.ini").write_text(f"[pytest]\npythonpath = {ROOT} {ROOT}/tests\n")
    plugins = ["-p", "benchmarks.gpu_report.pytest_journal", "-p", "support.devices", "--rehearse"]
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", *plugins, "--journal=a.jsonl", *flags]
    return Stage("a", command, folder, folder, user_flags=[])


def names(stage, outcome):
    return [entry.name.rpartition("::test_")[2] for entry in Journal(stage.journal_path).with_outcome(outcome)]


def test_a_stage_outlives_failures_crashes_and_a_broken_cuda_context(tmp_path):
    source = """
        import os, pytest, torch
        from unittest import mock

        def test_first(device):
            open("once", "x").close()
        def test_imports_a_missing_package(device):
            import absent_package.part
        def test_asks_for_a_missing_package(device):
            pytest.importorskip("other_absent_package", reason="no name in here")
        def test_imports_a_wrong_name(device):
            import json.absent
        def test_skips(device):
            pytest.skip("for no good reason")
        def test_breaks_the_context(device):
            torch.cuda.is_initialized = lambda: True
            torch.cuda.synchronize = mock.Mock(side_effect=RuntimeError("an illegal memory access"))
            torch.cuda.synchronize()
        def test_needs_a_new_process(device):
            assert not torch.cuda.is_initialized()
        def test_crashes(device):
            os._exit(139)
        def test_last(device):
            pass
    """
    stage = pytest_stage(tmp_path, source)
    assert run_stage(stage, limit=600).status == "failed"
    assert names(stage, Outcome.PASSED) == ["first", "needs_a_new_process", "last"]
    assert names(stage, Outcome.FAILED) == ["imports_a_wrong_name", "skips", "breaks_the_context", "crashes"]
    text = page.render({}, [stage], "")
    assert table(text, "Stages")["a"][2:] == ["3", "4", "2"]
    assert re.findall(r"- needs (\w+):", text) == ["absent_package", "other_absent_package"]
    assert "an illegal memory access" in section(text, "Failures")
    assert "status 139" in section(text, "Failures")


def test_a_stage_goes_on_after_its_time_limit_and_gives_up_on_what_hangs_twice(tmp_path, monkeypatch):
    script = """
import pathlib, time
from benchmarks.journal import Entry, Journal, Outcome
journal = Journal(pathlib.Path("a.jsonl"))
for name in ("first", "hangs", "last"):
    if not journal.is_finished(name):
        journal.add(Entry(name, Outcome.STARTED))
        time.sleep(600 if name == "hangs" else 0)
        journal.add(Entry(name, Outcome.PASSED))
"""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    stage = Stage("a", [sys.executable, "-S", "-c", script], tmp_path, tmp_path, user_flags=[])
    while not names(stage, Outcome.FAILED):  # twice, unless the machine is too busy for Python to start in time
        assert run_stage(stage, limit=1).status == "out of time"
    assert run_stage(stage, limit=600).status == "failed"
    assert names(stage, Outcome.PASSED) == ["first", "last"]
    outcomes = [entry.outcome for entry in Journal(stage.journal_path).history if entry.name == "hangs"]
    assert outcomes == [Outcome.STARTED, Outcome.INTERRUPTED, Outcome.STARTED, Outcome.FAILED]


def test_a_stage_that_cannot_start_fails_with_its_output(tmp_path):
    stage = Stage("a", [sys.executable, "-S", "-c", "raise SystemExit('no nvcc')"], tmp_path, tmp_path, user_flags=[])
    assert run_stage(stage, limit=600).status == "failed"
    assert "no nvcc" in section(page.render({}, [stage], ""), "Failures")


def test_names_and_home_folders_stay_out_of_the_report(monkeypatch):
    monkeypatch.setenv("HOME", "/data/people/ada")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr("platform.node", lambda: "lab-7.example.org")
    message = f"/data/people/ada/x.py /home/bob/y.py /tmp/pytest-of-ada/z {ROOT}/a.py on lab-7.example.org: adaptive"
    assert anonymise(message) == "~/x.py ~/y.py /tmp/pytest-of-<user>/z <checkout>/a.py on <host>: adaptive"
