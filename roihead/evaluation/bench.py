"""`roihead bench`: times a file, and finds where its time goes."""

import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..inference.parts import title_of
from ..inference.predictor import Predictor
from ..inference.runners.protocol import LayerTime, NoProfilerError

_MIN_CALLS = 3
_MAX_PROFILED_CALLS = 20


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
    shares: dict[str, float]  # the share of a call's time that each part takes, from the largest
    why_no_shares: str | None  # a sentence, if the runtime cannot time the parts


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
    shares = {}
    why_no_shares = None
    try:
        shares = time_shares(predictor, images, min(len(latencies), _MAX_PROFILED_CALLS))
    except NoProfilerError as error:
        why_no_shares = str(error)
    return BenchReport(
        provider=predictor.provider,
        precision=predictor.metadata.precision,
        detections=statistics.mean(counts),
        latency_ms=1000 * statistics.median(latencies),
        # The last cut between 20 equal groups is the 95th percentile.
        latency_95_ms=1000 * statistics.quantiles(latencies, n=20, method="inclusive")[-1],
        batch_size=batch_size,
        images_per_second=frame_count / stream_seconds,
        shares=shares,
        why_no_shares=why_no_shares,
    )


def time_shares(predictor: Predictor, images: Sequence[Any], calls: int) -> dict[str, float]:
    """Returns each part's share of a call's time, from the largest. Raises `NoProfilerError` if it cannot be known."""
    if predictor.provider == "tensorrt":  # its profiler cannot see into CUDA graphs, and slows every later call
        options: dict[str, Any] = vars(predictor.options) | {"cuda_graphs": False}
        predictor = Predictor(**options)

    def run_calls() -> None:
        for image in itertools.islice(itertools.cycle(images), calls):
            predictor(image)

    profile = predictor.runner.profile(run_calls)
    if not any(layer.parts for layer in profile.layers):
        raise NoProfilerError(
            "The layers of this engine do not name their parts. Build it again with `roihead engine`."
        )
    seconds = time_by_part(profile.layers) | {"Outside the runtime": profile.seconds_outside}
    total = sum(seconds.values())
    return {name: seconds[name] / total for name in sorted(seconds, key=seconds.__getitem__, reverse=True)}


def time_by_part(layers: Sequence[LayerTime]) -> dict[str, float]:
    """Sums the seconds of layers, which are in the order in which they ran, by the titles of their parts.

    A layer that the runtime has added, such as a change of layout, counts for a part if it runs between two of its own.
    """
    groups = [
        (" + ".join(map(title_of, parts)), sum(layer.seconds for layer in group))
        for parts, group in itertools.groupby(layers, key=lambda layer: layer.parts)
    ]
    seconds: dict[str, float] = defaultdict(float)
    for index, (title, group_seconds) in enumerate(groups):
        if not title:
            is_within_a_part = 0 < index < len(groups) - 1 and groups[index - 1][0] == groups[index + 1][0]
            title = groups[index - 1][0] if is_within_a_part else "No known part"
        seconds[title] += group_seconds
    return seconds


def _time_call(predictor: Predictor, image: Any) -> float:
    start = time.perf_counter()
    predictor(image)
    return time.perf_counter() - start


def _time_stream(predictor: Predictor, images: Sequence[Any], frame_count: int, batch_size: int) -> float:
    start = time.perf_counter()
    for _ in predictor.stream(itertools.islice(itertools.cycle(images), frame_count), batch_size):
        pass
    return time.perf_counter() - start
