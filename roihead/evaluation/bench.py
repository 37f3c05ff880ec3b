"""`roihead bench`: times a file, and finds where its time goes."""

import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._table import op_table
from ..inference.predictor import Predictor
from ..inference.runners.onnx import OnnxRunner

_DENSE_OPS = ("Conv", "Gemm", "MatMul")  # anywhere in a node's type, as in QLinearConv
_MIN_CALLS = 3
_MAX_PROFILED_CALLS = 20

# One event of ONNX Runtime's profile. `ts` is its start and `dur` is its duration, both in microseconds.
Event = dict[str, Any]


@dataclass(frozen=True)
class BenchReport:
    """The keys that `--json` prints."""

    provider: str
    precision: str
    detections: float  # the mean number of detections per image
    latency_ms: float  # the median
    latency_95_ms: float
    batch_size: int
    images_per_second: float
    shares: dict[str, float]  # the share of a call's time that each part takes


def measure(predictor: Predictor, images: Sequence[Any], seconds: float, batch_size: int) -> BenchReport:
    """Spends about half of `seconds` on the latency, and half on the throughput."""
    counts = [len(predictor(image)) for image in images]
    latencies: list[float] = []
    for image in itertools.cycle(images):
        latencies.append(_time_call(predictor, image))
        if len(latencies) >= _MIN_CALLS and sum(latencies) >= seconds / 2:
            break
    # The stream gets about as many frames as the latency test had calls, in whole batches.
    frame_count = max(len(latencies) // batch_size, 1) * batch_size
    # This first run only warms up for the batch size.
    _time_stream(predictor, images, frame_count=batch_size, batch_size=batch_size)
    stream_seconds = _time_stream(predictor, images, frame_count, batch_size)
    return BenchReport(
        provider=predictor.provider,
        precision=predictor.metadata.precision,
        detections=statistics.mean(counts),
        latency_ms=1000 * statistics.median(latencies),
        # The last cut between 20 equal groups is the 95th percentile.
        latency_95_ms=1000 * statistics.quantiles(latencies, n=20, method="inclusive")[-1],
        batch_size=batch_size,
        images_per_second=frame_count / stream_seconds,
        shares=time_shares(predictor, images, min(len(latencies), _MAX_PROFILED_CALLS)),
    )


def time_shares(predictor: Predictor, images: Sequence[Any], calls: int) -> dict[str, float]:
    """Returns each part's share of a call's time, for an ONNX file on a CPU."""
    runner = predictor.runner
    if not isinstance(runner, OnnxRunner) or runner.provider != "cpu":  # a GPU's nodes return before they have run
        return {}
    latencies = []

    def run_calls() -> None:
        predictor(images[0])  # this call warms up the profiling session
        for image in itertools.islice(itertools.cycle(images), calls):
            latencies.append(_time_call(predictor, image))

    events = runner.profile(run_calls)
    warm_up, *runs = [event for event in events if event["name"] == "model_run"]
    start = warm_up["ts"] + warm_up["dur"]
    nodes = [event for event in events if event["name"].endswith("_kernel_time") and event["ts"] > start]
    microseconds = time_by_part(nodes)
    in_runtime = sum(run["dur"] for run in runs)
    microseconds["Resizing and masks, outside the runtime"] = 1e6 * sum(latencies) - in_runtime
    total = sum(microseconds.values())
    return {name: value / total for name, value in microseconds.items()}


def time_by_part(nodes: Sequence[Event]) -> dict[str, float]:
    """Sums the microseconds of the profile's nodes by the part of the model that they belong to.

    The nodes must be in the order in which they ran. The box head starts at roihead's proposal op, and the mask and
    keypoint branches start at its NMS op.
    """
    microseconds: dict[str, float] = defaultdict(float)
    part = ""
    for node in nodes:
        op = node["args"]["op_name"]
        if node["name"] == nodes[0]["name"]:  # the start of a call
            part = "Backbone and RPN"
        elif op.endswith("proposals"):
            part = "Box head"
        elif op.endswith(("detections", "multiclass_nms")):
            part = "Branches"
        if op in op_table():
            name = f"roihead's {op}"
        elif any(word in op for word in _DENSE_OPS):
            name = f"{part}: dense layers"
        else:
            name = "Other nodes"
        microseconds[name] += node["dur"]
    return microseconds


def _time_call(predictor: Predictor, image: Any) -> float:
    start = time.perf_counter()
    predictor(image)
    return time.perf_counter() - start


def _time_stream(predictor: Predictor, images: Sequence[Any], frame_count: int, batch_size: int) -> float:
    start = time.perf_counter()
    for _ in predictor.stream(itertools.islice(itertools.cycle(images), frame_count), batch_size):
        pass
    return time.perf_counter() - start
