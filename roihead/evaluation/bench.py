"""`roihead bench`: times a file, and finds where its time goes."""

import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from .._table import op_table
from ..inference.predictor import Predictor
from ..inference.runners.onnx import OnnxRunner

_DENSE = ("Conv", "Gemm", "MatMul")  # within a node's type, as in QLinearConv
_MAX_PROFILED = 20  # calls


def measure(predictor: Predictor, images: Sequence[Any], seconds: float, batch_size: int) -> dict[str, Any]:
    """The report, as `--json` prints it. Latency and throughput each take half of the time."""
    counts = [len(predictor([image])[0]["boxes"]) for image in images]
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds / 2:
        times.append(_seconds(predictor, images[len(times) % len(images)]))
    count = max(len(times) // batch_size, 1) * batch_size
    for total in (batch_size, count):  # the first warms up for this batch size
        start = time.perf_counter()
        for _ in predictor.stream(itertools.islice(itertools.cycle(images), total), batch_size):
            pass
    throughput = count / (time.perf_counter() - start)
    return {
        "provider": predictor.provider,
        "precision": predictor.metadata.precision,
        "detections": statistics.mean(counts),
        "latency_ms": 1000 * statistics.median(times),
        "latency_95_ms": 1000 * statistics.quantiles(times, n=20, method="inclusive")[-1],
        "batch_size": batch_size,
        "images_per_second": throughput,
        "shares": shares(predictor, images, min(len(times), _MAX_PROFILED)),
    }


def shares(predictor: Predictor, images: Sequence[Any], calls: int) -> dict[str, float]:
    """Of a call's time, for an ONNX file on a CPU. A GPU's nodes return before they have run."""
    runner, times = predictor._runner, list[float]()
    if not isinstance(runner, OnnxRunner) or runner.provider != "cpu":
        return {}
    chosen = [images[0], *itertools.islice(itertools.cycle(images), calls)]
    events = runner.profile(lambda: times.extend(_seconds(predictor, image) for image in chosen))
    first, *runs = (event for event in events if event["name"] == "model_run")
    nodes = [event for event in events if event["cat"] == "Node" and event["ts"] > first["ts"] + first["dur"]]
    parts = _by_part(node for node in nodes if node["name"].endswith("_kernel_time"))
    parts["Resizing and masks, outside the runtime"] = 1e6 * sum(times[1:]) - sum(run["dur"] for run in runs)
    return {name: value / sum(parts.values()) for name, value in parts.items()}


def _by_part(nodes: Iterable[dict[str, Any]]) -> dict[str, float]:
    """Microseconds. A node belongs to the part that the last of our selecting ops began."""
    parts: dict[str, float] = defaultdict(float)
    part, nodes = "Backbone and RPN", list(nodes)
    for node in nodes:
        kind = node["args"]["op_name"]
        if node["name"] == nodes[0]["name"]:
            part = "Backbone and RPN"
        elif kind.endswith("proposals"):
            part = "Box head"
        elif kind.endswith(("detections", "multiclass_nms")):
            part = "Branches"
        is_dense = any(word in kind for word in _DENSE)
        name = f"roihead's {kind}" if kind in op_table() else f"{part}: dense layers" if is_dense else "Other nodes"
        parts[name] += node["dur"]
    return parts


def _seconds(predictor: Predictor, image: Any) -> float:
    start = time.perf_counter()
    predictor([image])
    return time.perf_counter() - start
