"""The designed models and the baseline as trained on the nuclei, beside the bare session of a one-stage detector.

The runs are those of `make bench-accuracy`. Their INT8 files and each file's AP are made once, and kept beside them.
"""

import functools
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import roihead
from roihead._files import atomic_write
from roihead.structures.training_record import digest_file

from .paths import accuracy_folder, shared_folder
from .report import figure
from .routes import Frame
from .timing import medians_in_bursts
from .workloads import LeftOut, Setup, Unavailable

BASELINE = "ResNet-18"
PEER = "YOLO26n-seg"
RUNS = {"nano": "nano-nuclei", "small": "small-nuclei", "medium": "medium-nuclei", BASELINE: "nuclei"}
INT8_SUFFIX = ", INT8"
COLUMNS = ("Model", "ms", f"Of {PEER}'s time", f"Of {BASELINE}'s", "Detections", "Box AP", "Mask AP")
_IMAGE_SIDE = 256
_PEER_SIDE = 320  # to which our models resize those images too
_MAX_IMAGES = 20
_CALIBRATION_STEP = 8  # every eighth training image
_DIGEST_LENGTH = 16


def on_the_nuclei(setup: Setup) -> Iterator[list[str] | LeftOut]:
    """Yields a row for each model in float32 and in INT8, and one for the peer."""
    data = shared_folder() / "data" / "nuclei"
    if not data.is_dir():
        raise Unavailable("needs the real images: set ROIHEAD_SHARED to their folder")
    frames = _validation_frames(data)

    calls: dict[str, Sequence[Callable[[], Any]]] = {}
    peer_path = os.environ.get("YOLO_ONNX")
    if peer_path:
        calls[PEER] = _peer_calls(Path(peer_path), frames)
    else:
        yield LeftOut(PEER, f"needs the peer: set YOLO_ONNX to its export at {_PEER_SIDE} pixels")

    files = {}
    for name, run_name in RUNS.items():
        run = accuracy_folder() / run_name
        if (run / "model.onnx").is_file():
            files[name] = run / "model.onnx"
            files[name + INT8_SUFFIX] = _int8_file(run, data)
        else:
            yield LeftOut(name, f"needs its run: make bench-accuracy ONLY={run_name}")

    quality = {}
    for name, path in files.items():
        predictor = roihead.export.Predictor(path, provider="cpu", threads=torch.get_num_threads())
        calls[name] = [functools.partial(predictor, frame) for frame in frames]
        detections = np.mean([len(call()) for call in calls[name]])
        ap = _ap(path, data)
        quality[name] = [f"{detections:.1f}", f"{ap['bbox']:.3f}", f"{ap['segm']:.3f}"]

    ms = dict(zip(calls, medians_in_bursts(list(calls.values()), setup.repeats), strict=True))
    for name in calls:
        ratios = [f"{ms[name] / ms[other]:.2f}" if other in ms else "" for other in (PEER, BASELINE)]
        yield [name, figure(ms[name]), *ratios, *quality.get(name, ["", "", ""])]  # the peer is untrained


def _images(data: Path, split: str) -> list[dict[str, Any]]:
    images: list[dict[str, Any]] = json.loads((data / f"{split}.json").read_text())["images"]
    return images


def _validation_frames(data: Path) -> list[Frame]:
    names = [image["file_name"] for image in _images(data, "val") if image["width"] == image["height"] == _IMAGE_SIDE]
    return [np.array(Image.open(data / "images" / name).convert("RGB")) for name in names[:_MAX_IMAGES]]


def _peer_calls(path: Path, frames: Sequence[Frame]) -> list[Callable[[], Any]]:
    """Returns a run of the peer's session for each frame. It is spared resizing the frame, and making its masks."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    [images] = session.get_inputs()
    calls: list[Callable[[], Any]] = []
    for frame in frames:
        resized = np.array(Image.fromarray(frame).resize((_PEER_SIDE, _PEER_SIDE)), np.float32) / 255
        batch = np.ascontiguousarray(resized.transpose(2, 0, 1)[None])
        calls.append(functools.partial(session.run, None, {images.name: batch}))
    calls[0]()  # so that a file for another size fails before the slow exports
    return calls


def _derived_path(source: Path, suffix: str) -> Path:
    """Returns where to keep what is made from a file. The name follows its bytes, so a new run finds nothing stale."""
    folder = accuracy_folder() / "derived"
    folder.mkdir(exist_ok=True)
    return folder / (digest_file(source).hex()[:_DIGEST_LENGTH] + suffix)


def _int8_file(run: Path, data: Path) -> Path:
    from roihead.export.graph.onnx_file import export_onnx, hide_exporter_warnings

    checkpoint = run / "checkpoint.pth"
    path = _derived_path(checkpoint, f"-{run.name}-int8.onnx")
    if not path.exists():
        with tempfile.TemporaryDirectory() as calibration, hide_exporter_warnings():
            for image in _images(data, "train")[::_CALIBRATION_STEP]:
                shutil.copy(data / "images" / image["file_name"], calibration)
            export_onnx(roihead.export.load_model(checkpoint), path, int8=calibration)
    return path


def _ap(model: Path, data: Path) -> dict[str, float]:
    """Returns the file's APs on the whole validation split."""
    path = _derived_path(model, "-ap.json")
    if not path.exists():
        with atomic_write(path) as draft:
            draft.write_text(json.dumps(roihead.evaluate(model, data, provider="cpu")["ap"]))
    ap: dict[str, float] = json.loads(path.read_text())
    return ap
