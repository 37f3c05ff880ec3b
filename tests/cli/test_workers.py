"""`detect` and `eval` with worker processes and on a Dask cluster, beside the same command in one process."""

import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
from pathlib import Path

import matplotlib
import numpy as np
import psutil
import pytest
import tifffile
from PIL import Image
from support.commands import run
from support.output_files import files_in, with_metadata
from support.workers import LOOPBACK, Cluster, listening_addresses, mortal_environment, wait_until

import roihead
from roihead.inference.workers import cluster as cluster_pool

pytestmark = pytest.mark.filterwarnings("default")  # the warnings are among what is compared

OUTPUT = Path("detections")
SAVE = "--save", "csv", "geojson", "parquet", "--draw-thresh", 0.1, "--threads", 1
FOLDER = "images", *SAVE
TILED = "scene.tif", "--tile", 64, *SAVE


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    """Fills the working folder. One image is damaged, two are large enough for a warning, and some tiles are blank."""
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    (tmp_path / "images").mkdir()
    for index in range(12):
        side = 600 + index if index in (4, 5) else 40 + index
        pixels = random.integers(256, size=(10, 10, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((side, side), Image.Resampling.NEAREST).save(f"images/{index:02}.png")
    (tmp_path / "images/07-damaged.png").write_bytes(b"no image")
    scene = random.integers(256, size=(300, 330, 3), dtype=np.uint8)
    scene[:130, :190] = 0
    tifffile.imwrite("scene.tif", scene, tile=(64, 64))


@pytest.fixture
def kill(tmp_path, monkeypatch):
    """The file that costs a local worker its life."""
    for name, value in mortal_environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    return tmp_path / "kill"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as started:
        started.add_worker()
        yield started


def detect(model, *arguments):
    """Returns all that a user sees of a job: its status, its output, its messages and its files."""
    seen = *run("detect", model, *arguments), files_in(OUTPUT)
    shutil.rmtree(OUTPUT, ignore_errors=True)
    for journal in [name for name in seen[3] if name.startswith("unfinished")]:
        del seen[3][journal]
    return seen


@pytest.mark.parametrize("job", [FOLDER, pytest.param(TILED, marks=pytest.mark.full_size)], ids=["folder", "tiles"])
def test_workers_match_one_process_though_one_is_killed(job, tiny_onnx, kill):
    alone = detect(tiny_onnx, *job)
    assert len(json.loads(alone[3]["results.json"])) > 20
    if job is FOLDER:
        assert alone[2].count("is shrunk") == alone[2].count("skipped images/07-damaged.png") == 1
    kill.touch()
    before = psutil.Process().children()
    assert detect(tiny_onnx, *job, "--workers", 2) == alone
    assert not kill.exists()
    assert set(psutil.Process().children()) <= set(before)


@pytest.mark.parametrize("job", [FOLDER, TILED], ids=["folder", "tiles"])
def test_a_cluster_matches_one_process_though_a_worker_is_killed(job, tiny_onnx, cluster):
    cluster.add_worker()
    (cluster.folder / "kill").touch()
    assert detect(tiny_onnx, *job, "--scheduler", cluster.address, "--workers", 2) == detect(tiny_onnx, *job)
    living = [process for process in cluster.processes if process.poll() is None]
    assert len(living) == 2  # the scheduler, and one of its two workers
    assert set().union(*(listening_addresses(process.pid) for process in living)) == {LOOPBACK}


@pytest.mark.parametrize("job", [("images/00.png", "images/01.png"), ("images/04.png", "--tile", 256)])
def test_a_cluster_follows_thresholds_classes_and_a_font_by_its_relative_path(job, tiny_onnx, cluster):
    shutil.copy(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSerif.ttf"), "own.ttf")
    everything = json.loads(detect(tiny_onnx, *job, "--no-pictures", "--threads", 1)[3]["results.json"])
    label = statistics.mode(row["category_id"] for row in everything)
    of_class = [row for row in everything if row["category_id"] == label]
    threshold = statistics.median(row["score"] for row in of_class)
    flags = "--classes", label, "--score-thresh", f"{label}={threshold}", "--font", "own.ttf", "--threads", 1
    shared = detect(tiny_onnx, *job, *flags, "--scheduler", cluster.address)
    assert shared[0] == 0
    assert json.loads(shared[3]["results.json"]) == [row for row in of_class if row["score"] > threshold] != []
    assert shared == detect(tiny_onnx, *job, *flags)


@pytest.mark.full_size
def test_a_folder_of_tiled_images_goes_to_a_worker_whole(tiny_onnx, cluster):
    for name in "04.png", "05.png":
        os.remove(f"images/{name}")
    job = "images", "--tile", 24, *SAVE
    assert detect(tiny_onnx, *job, "--scheduler", cluster.address) == detect(tiny_onnx, *job)


def test_eval_matches_one_process(tiny_onnx, cluster, tmp_path):
    os.remove("images/07-damaged.png")
    results = json.loads(detect(tiny_onnx, "images")[3]["results.json"])
    names = sorted({result["file_name"] for result in results})
    labels = {
        "images": [{"id": index, "file_name": name} for index, name in enumerate(names)],
        "categories": list(
            {r["category_id"]: {"id": r["category_id"], "name": r["category_name"]} for r in results}.values()
        ),
        "annotations": [
            {
                "id": index + 1,
                "image_id": names.index(r["file_name"]),
                "category_id": r["category_id"],
                "bbox": r["bbox"],
            }
            for index, r in enumerate(results[::2])
        ],
    }
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    command = "eval", tiny_onnx, "labels.json", "--json", "--threads", 1
    alone = run(*command)
    assert 0 < json.loads(alone[1])["bbox"] < 1
    assert run(*command, "--scheduler", cluster.address) == alone


@pytest.mark.full_size
def test_an_image_that_kills_every_worker_is_named_and_skipped(tiny_onnx, kill):
    shutil.copy("images/00.png", "poison.png")
    status, output, errors, files = detect(tiny_onnx, "images/00.png", "poison.png", "images/01.png", "--workers", 1)
    assert status == 1
    assert "skipped poison.png: every worker that tried it died" in errors
    assert "in 2 images" in output
    assert sum(name.endswith(".jpg") for name in files) == 2


@pytest.mark.full_size
def test_a_cluster_skips_only_the_image_that_kills_its_workers(tiny_onnx, tmp_path):
    shutil.copy("images/00.png", "poison.png")
    with Cluster(tmp_path, DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES="0") as cluster:
        cluster.add_worker(restarts=True)
        images = "poison.png", "images/00.png", "images/01.png"
        _, output, errors = run("detect", tiny_onnx, *images, "--scheduler", cluster.address)
    assert "skipped poison.png: every worker that tried it died" in errors
    assert "in 2 images" in output


@pytest.mark.parametrize("sent", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.full_size)])
def test_a_stopped_job_has_no_port_leaves_no_worker_and_resumes(sent, tiny_onnx, tmp_path):
    script = """
import signal, sys, time
from roihead import cli
signal.signal(signal.SIGINT, signal.default_int_handler)
def stop_at_the_fourth_image(event, arguments):
    if event == "os.rename" and str(arguments[0]).endswith("03.jpg"):
        print(flush=True)
        time.sleep(120)
sys.addaudithook(stop_at_the_fourth_image)
sys.exit(cli.main())
"""
    command = [sys.executable, "-c", script, *map(str, ["detect", tiny_onnx, *FOLDER, "--workers", 1])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True) as job:
        try:
            job.stdout.readline()
            [worker] = psutil.Process(job.pid).children()
            assert listening_addresses(job.pid) == set()
        finally:
            os.killpg(job.pid, sent)
        _, errors = job.communicate(timeout=60)  # which also waits until the worker has closed its stderr
    assert b"Traceback" not in errors
    assert psutil.wait_procs([worker], timeout=1)[0] or worker.status() == psutil.STATUS_ZOMBIE
    _, output, _, files = detect(tiny_onnx, *FOLDER, "--workers", 1, "--resume")
    assert "12 images, 3 of them from the earlier run" in output
    assert files == detect(tiny_onnx, *FOLDER)[3]


@pytest.mark.parametrize("other", ["model", "image", "no image"])
def test_a_worker_that_sees_other_files_stops_the_job(other, tiny_onnx, cluster, tmp_path):
    """/proc/self/cwd is another folder in each process, as one path may be on each machine."""
    shutil.copy(tiny_onnx, "model.onnx")
    with_metadata(tiny_onnx, cluster.folder / "model.onnx", class_names=list("abcd"))
    shutil.copy("images/00.png", "image.png")
    shutil.copy("images/01.png", cluster.folder / "image.png")
    model, image, message = {
        "model": ("/proc/self/cwd/model.onnx", "image.png", "has other contents"),
        "image": ("model.onnx", "/proc/self/cwd/image.png", "has another size. Every worker needs the same images"),
        "no image": ("model.onnx", "/proc/self/cwd/images/00.png", "Every worker needs the same images"),
    }[other]
    status, _, errors = run("detect", model, image, "--scheduler", cluster.address)
    assert status == 1
    assert "a worker on" in errors
    assert message in errors
    assert not (tmp_path / "detections").exists()


def test_a_worker_with_another_version_stops_the_job(tiny_onnx, cluster, monkeypatch):
    monkeypatch.setattr(cluster_pool, "__version__", "99.0")
    status, _, errors = run("detect", tiny_onnx, "images", "--scheduler", cluster.address)
    assert status == 1
    assert f"has roihead {roihead.__version__}. Install 99.0 there" in errors


def test_too_few_workers_are_not_waited_for_forever(tiny_onnx, cluster, monkeypatch):
    monkeypatch.setattr(cluster_pool, "MAX_WAIT_SECONDS", 0)
    status, _, errors = run("detect", tiny_onnx, "images", "--scheduler", cluster.address, "--workers", 5)
    assert status == 1
    assert "the job needs 5. Start them with: dask worker" in errors


@pytest.mark.full_size
def test_a_lost_scheduler_stops_the_job(tiny_onnx, tmp_path):
    with Cluster(tmp_path) as cluster:
        worker = cluster.add_worker()
        (tmp_path / "kill").touch()
        command = [sys.executable, "-m", "roihead", "detect", tiny_onnx, "images", "--scheduler", cluster.address]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
            wait_until(lambda: worker.poll() is not None)
            cluster.processes[0].kill()
            errors = job.communicate(timeout=120)[1]
    assert job.returncode == 1
    assert "lost the Dask scheduler" in errors
    assert "Traceback" not in errors


@pytest.mark.parametrize(
    ("flags", "missing", "message"),
    [
        (["--workers", 10**6], None, "the limit is"),
        (["--scheduler", ""], None, "address is empty"),
        (["--scheduler", "tcp://127.0.0.1:8786"], "distributed", "pip install distributed"),
        (["--save", "parquet"], "pyarrow.parquet", "pip install pyarrow"),
    ],
)
def test_flags_that_cannot_work_stop_before_the_work(flags, missing, message, tiny_onnx, tmp_path, monkeypatch):
    if missing:
        monkeypatch.setitem(sys.modules, missing, None)
    status, _, errors = run("detect", tiny_onnx, "images", *flags)
    assert status == 1
    assert message in errors
    assert not (tmp_path / "detections").exists()


def test_workers_paste_the_masks_of_a_tiled_image(cluster):
    model = Path(__file__).parents[1] / "release/format_1/detector.onnx"
    job = "scene.tif", "--tile", 32, "--no-pictures", "--threads", 1
    alone = detect(model, *job)
    assert sum("segmentation" in result for result in json.loads(alone[3]["results.json"])) > 256  # several chunks
    assert detect(model, *job, "--scheduler", cluster.address) == alone
