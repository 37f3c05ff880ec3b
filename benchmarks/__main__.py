"""Runs ours and the peer in turn in one process, checks that they agree, and prints the medians as a table."""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from .workloads import GROUPS, Setup, Workload


def milliseconds(call: Callable[[], Any], device: torch.device) -> float:
    """One call, with its allocations. Both clocks include the time that the host takes to launch."""
    if device.type == "cpu":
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


def measure(workload: Workload, device: torch.device, repeats: int) -> str:
    for _ in range(3):  # TorchScript specialises a graph on its first calls
        ours = workload.ours()
    torch.testing.assert_close(ours, workload.peer(), rtol=0, atol=workload.tolerance)
    times = [(milliseconds(workload.ours, device), milliseconds(workload.peer, device)) for _ in range(repeats)]
    our_time, peer_time = (statistics.median(column) for column in zip(*times, strict=True))
    ratio = f"{peer_time / our_time:.1f}\N{MULTIPLICATION SIGN}"
    return f"| {workload.name} | {our_time:.3g} | {workload.peer_name} | {peer_time:.4g} | {ratio} |"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(GROUPS), default=list(GROUPS))
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--channels", type=int, default=Setup.channels)
    parser.add_argument("--boxes", type=int, default=Setup.boxes)
    parser.add_argument("-o", "--output", type=Path, help="also write the table here")
    arguments = parser.parse_args(argv)
    torch.set_num_threads(arguments.threads)
    setup = Setup(arguments.device, channels=arguments.channels, boxes=arguments.boxes)

    machine = (
        f"{arguments.threads} CPU threads" if setup.device.type == "cpu" else torch.cuda.get_device_name(setup.device)
    )
    lines = [
        f"{machine}, torch {torch.__version__}\n",
        "| Workload | roihead, ms | Peer | Peer, ms | Ratio |",
        "|---|--:|---|--:|--:|",
    ]
    print(*lines, sep="\n")
    for group in arguments.only:
        for workload in GROUPS[group](setup):
            lines.append(measure(workload, setup.device, arguments.repeats))
            print(lines[-1], flush=True)
    if arguments.output:
        arguments.output.write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
