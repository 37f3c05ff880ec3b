"""Times a stock-shaped detector as torchvision exports it, and as we do: plain, tuned, and tuned in INT8.

It trains, tunes and exports only what its folder lacks, so a second run just times the stored files.
"""

import argparse
import functools
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import roihead
from roihead._files import atomic_write
from roihead.export.graph.inputs import copy_for_inference, describe
from roihead.export.graph.onnx_file import export_onnx, hide_exporter_warnings
from roihead.export.tuning.data import TuningData
from roihead.export.tuning.options import DEFAULT_MAX_DROP, TuningOptions
from roihead.export.tuning.search import tune_detector

from .paths import ROOT, accuracy_folder, shared_folder
from .report import figure, times
from .routes import to_floats
from .runtimes import TimedSession, predictor_around, runner, traced
from .stock_detector import STEPS, fine_tune, stock_detector
from .timing import medians
from .workloads import Setup, Unavailable

MIN_GAIN_OVER_PLAIN = 2.5
MIN_INT8_GAIN_OVER_PEER = 10
MAX_AP_LOSS = 0.01
_REPEATS = 5
_COMPARED_SCORES = 5
_OURS = ("plain", "tuned", "tuned-int8")
_TITLES = {
    "torchvision": "torchvision's export",
    "plain": "Our plain file",
    "tuned": "`--tune`",
    "tuned-int8": "`--tune --int8`",
}

Row = tuple[str, float, float]  # a figure's name, its value, and the value that it must pass


def _frame(data: Path) -> Any:
    name = json.loads((data / "val.json").read_text())["images"][0]["file_name"]
    return np.array(Image.open(data / "images" / name).convert("RGB"))


def _write_files(folder: Path, data: Path, steps: int) -> dict[str, float]:
    """Writes the four files, and returns the box AP of each of ours. That of the plain one is measured in torch."""
    checkpoint_path = folder / "checkpoint.pth"
    if not checkpoint_path.exists():
        fine_tune(data, checkpoint_path, steps)
    checkpoint = torch.load(checkpoint_path, weights_only=True)
    class_names = checkpoint["class_names"]
    source = stock_detector().eval()
    source.load_state_dict(checkpoint["model"])

    # This is the search of `export --tune`, run once for both tuned files.
    model: Any = copy_for_inference(source)
    tuning_data = TuningData(TuningOptions(data), describe(model, class_names), folder / "tuned.onnx")
    tuned, record = tune_detector(model, tuning_data, DEFAULT_MAX_DROP, functools.partial(print, flush=True))

    calibration = folder / "calibration"
    calibration.mkdir(exist_ok=True)
    for index, view in enumerate(tuning_data.example_views()):  # these are training images
        Image.fromarray(view).save(calibration / f"{index}.png")
    with hide_exporter_warnings():
        export_onnx(source, folder / "plain.onnx", class_names=class_names)
        export_onnx(tuned, folder / "tuned.onnx", class_names=class_names)
        export_onnx(tuned, folder / "tuned-int8.onnx", class_names=class_names, int8=calibration)
    with torch.no_grad():
        peer = traced(lambda frame: source([to_floats(frame)]), [torch.from_numpy(_frame(data))], source)
    (folder / "torchvision.onnx").write_bytes(peer)
    ap = {name: roihead.evaluate(folder / f"{name}.onnx", data)["ap"]["bbox"] for name in _OURS[1:]}
    return {"plain": record.source_ap["bbox"], **ap}


def _time_files(folder: Path, frame: Any, repeats: int = _REPEATS) -> dict[str, float]:
    """Returns the milliseconds of each file, from a frame to its detections."""
    calls: dict[str, Callable[[], Any]] = {}
    for name in _OURS:
        path = folder / f"{name}.onnx"
        calls[name] = functools.partial(predictor_around(TimedSession(path).run, path), [frame])
    calls["torchvision"] = functools.partial(
        runner((folder / "torchvision.onnx").read_bytes()), torch.from_numpy(frame)
    )
    results = {name: call() for name, call in calls.items()}  # which also warms them up
    _, _, peer_scores = results["torchvision"]
    np.testing.assert_allclose(results["plain"][0].scores[:_COMPARED_SCORES], peer_scores[:_COMPARED_SCORES], atol=0.01)
    return dict(zip(calls, medians(list(calls.values()), on_gpu=False, repeats=repeats), strict=True))


def stored_files(setup: Setup) -> Iterator[list[str]]:
    """Yields a row of `make bench` for each file that `measure` has stored."""
    data = shared_folder() / "data" / "bccd"
    folder = accuracy_folder() / "tuning"
    if not data.is_dir():
        raise Unavailable("needs the real images: set ROIHEAD_SHARED to their folder")
    if not (folder / "ap.json").exists():  # it is written last
        raise Unavailable("needs its run: make bench-accuracy ONLY=tuning")
    ap = json.loads((folder / "ap.json").read_text())
    ms = _time_files(folder, _frame(data), setup.repeats)
    for name, title in _TITLES.items():
        speedups = [times(ms[other] / ms[name]) for other in ("plain", "torchvision")]
        yield [title, figure(ms[name]), *speedups, f"{ap[name]:.3f}" if name in ap else ""]


def measure(folder: Path, steps: int | None = None) -> list[Row]:
    """Returns the figures. `steps` replaces the length of the training, for a rehearsal."""
    data = shared_folder() / "data" / "bccd"
    folder.mkdir(parents=True, exist_ok=True)
    ap_path = folder / "ap.json"
    if not ap_path.exists():
        with atomic_write(ap_path) as draft:
            draft.write_text(json.dumps(_write_files(folder, data, steps or STEPS)))
    ap = json.loads(ap_path.read_text())
    ms = _time_files(folder, _frame(data))
    rows = [(f"{name}, ms", value, -np.inf) for name, value in ms.items()]
    rows.append(("plain, bbox AP", ap["plain"], -np.inf))
    rows += [(f"{name}, bbox AP", ap[name], ap["plain"] - MAX_AP_LOSS) for name in _OURS[1:]]
    rows.append(("tuned, times as fast as plain", ms["plain"] / ms["tuned"], MIN_GAIN_OVER_PLAIN))
    gain = ms["torchvision"] / ms["tuned-int8"]
    return [*rows, ("tuned-int8, times as fast as torchvision", gain, MIN_INT8_GAIN_OVER_PEER)]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuning", description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=ROOT / "build" / "accuracy" / "tuning")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args(argv)
    torch.set_num_threads(arguments.threads)
    rows = measure(arguments.output)
    for name, value, low in rows:
        print(f"{name}: {value:.4f}" + ("" if value > low else f" (must be above {low:.4g}: MISSED)"))
    return 0 if all(value > low for _, value, low in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
