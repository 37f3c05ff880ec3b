"""Runs ours and the peer in turn in one process, checks that they agree, and prints the medians as a table."""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from . import instances, library, workloads
from .workloads import Setup, Workload

GROUPS = {
    "pool": workloads.pooling,
    "detect": workloads.detection,
    "nms": workloads.suppression,
    "drop-ins": library.drop_ins,
    "crop": library.crops,
    "decode": instances.decoding,
    "masks": instances.sparse_masks,
    "train": instances.training,
}


def milliseconds(call: Callable[[], Any], on_gpu: bool) -> float:
    """One call, with its allocations. Both clocks include the time that the host takes to launch."""
    if not on_gpu:
        start = time.perf_counter()
        call()
        return (time.perf_counter() - start) * 1000
    before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    before.record()
    call()
    after.record()
    after.synchronize()
    return float(before.elapsed_time(after))


def measure(workload: Workload, on_gpu: bool, repeats: int) -> str:
    for _ in range(3):  # TorchScript specialises a graph on its first calls
        ours = workload.ours()
    torch.testing.assert_close(ours, workload.peer(), rtol=0, atol=workload.tolerance)
    times = [(milliseconds(workload.ours, on_gpu), milliseconds(workload.peer, on_gpu)) for _ in range(repeats)]
    our_time, peer_time = (statistics.median(column) for column in zip(*times, strict=True))
    ratio = f"{peer_time / our_time:.1f}\N{MULTIPLICATION SIGN}"
    return f"| {workload.name} | {our_time:.4g} | {workload.peer_name} | {peer_time:.4g} | {ratio} |"


def run(setup: Setup, groups: Sequence[str], repeats: int, output: Path | None) -> None:
    machine = torch.cuda.get_device_name(setup.device) if setup.gpu else f"{torch.get_num_threads()} CPU threads"
    lines = [f"{machine}, torch {torch.__version__}\n"]
    lines += ["| Workload | roihead, ms | Peer | Peer, ms | Ratio |", "|---|--:|---|--:|--:|"]
    print(*lines, sep="\n")
    for group in groups:
        for workload in GROUPS[group](setup):
            lines.append(measure(workload, setup.gpu, repeats))
            print(lines[-1], flush=True)
    if output:
        output.write_text("\n".join(lines) + "\n", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(GROUPS), default=list(GROUPS))
    parser.add_argument("--cuda", action="store_true", help="run on the GPU, timed with CUDA events")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--channels", type=int, default=Setup.channels)
    parser.add_argument("--boxes", type=int, default=Setup.boxes)
    parser.add_argument("-o", "--output", type=Path, help="also write the table here")
    arguments = parser.parse_args()
    if arguments.cuda and not torch.cuda.is_available():
        parser.error("--cuda needs a GPU, and torch sees none")
    torch.set_num_threads(arguments.threads)
    device = torch.device("cuda" if arguments.cuda else "cpu")
    setup = Setup(device, channels=arguments.channels, boxes=arguments.boxes, gpu=arguments.cuda)
    run(setup, arguments.only, arguments.repeats, arguments.output)


if __name__ == "__main__":
    main()
