"""Runs ours and the peer in turn in one process, checks that they agree, and prints the medians as tables."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch

from . import (
    deformable,
    detectors,
    frames,
    instances,
    library,
    oriented,
    report,
    runtimes,
    scaling,
    tiles,
    training,
    workloads,
)
from .timing import compare
from .workloads import Setup

# Each table, and its groups of workloads.
TABLES = {
    "Beside the peers": {
        "pool": workloads.pooling,
        "detect": workloads.detection,
        "nms": workloads.suppression,
        "soft-nms": workloads.soft_suppression,
        "decode": instances.decoding,
        "onnx": runtimes.in_onnxruntime,
        "resize": frames.resizing,
        "whole": detectors.whole,
        "full-size": frames.full_size,
        "train": detectors.training,
        "step": training.head_step,
    },
    "Other cases": {"cases": workloads.pooling_cases, "real": detectors.real_proposals, "masks": runtimes.sparse_masks},
    "The op library": {"drop-ins": library.drop_ins, "crop": library.crops, "targets": training.targets},
    "Oriented boxes": {"rotated": oriented.beside_mmcv, "angle": oriented.beside_upright},
    "Deformable and precise ops": {"deform-conv": deformable.convolutions, "deform-pool": deformable.poolers},
}
GROUPS = [
    *(group for groups in TABLES.values() for group in groups),
    "predictor",
    "op-counts",
    "tiles",
    "scaling",
    "floors",
]


def run(setup: Setup, chosen: Sequence[str], repeats: int, output: Path | None, docs: Path | None = None) -> None:
    machine = torch.cuda.get_device_name(setup.device) if setup.gpu else f"{torch.get_num_threads()} CPU threads"
    page = report.Page(f"{machine}, torch {torch.__version__}, medians of {repeats}.")
    results = {}
    for title, groups in TABLES.items():
        selected = [group for name, group in groups.items() if name in chosen]
        comparisons = (compare(workload, setup.gpu, repeats) for group in selected for workload in group(setup))
        results[title] = page.comparisons(title, comparisons)
    if "predictor" in chosen and not setup.gpu:
        columns = ["full-size", "In the session, ms", "Outside it, ms"]
        page.table("Predictor's share of a call", columns, frames.around_the_session(setup, repeats))
        page.table("One mask of 40 px", ["Form", "On 256², ms", "On 6000², ms"], frames.encoding(repeats))
        page.table("Where the time goes", ["full-size in ONNX Runtime", "Share"], frames.profile(setup))
    if "op-counts" in chosen and not setup.gpu:
        columns = ["Images", "On padded targets", "On lists", "torchvision"]
        page.table("Ops in one head step", columns, training.op_counts(setup))
    if "tiles" in chosen and not setup.gpu:
        page.table("Tiles", tiles.COLUMNS, tiles.beside_sahi(setup))
    if "scaling" in chosen and not setup.gpu:
        page.table("Scaling", scaling.COLUMNS, scaling.growth(setup, repeats))
    if "floors" in chosen:
        page.table("Memory's floors", ["Work", "ms"], scaling.floors(setup, repeats))
    if output:
        output.write_text(page.text, encoding="utf-8")
    if docs:
        page.insert_into(docs / "performance.md")
        report.chart(results["Beside the peers"], machine, docs / "speed.png")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS, help="the groups of workloads to run")
    parser.add_argument("--cuda", action="store_true", help="run on the GPU, timed with CUDA events")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--channels", type=int, default=Setup.channels)
    parser.add_argument("--boxes", type=int, default=Setup.boxes)
    parser.add_argument("-o", "--output", type=Path, help="also write the tables here")
    parser.add_argument("--docs", type=Path, metavar="FOLDER", help="update performance.md and its chart there")
    arguments = parser.parse_args()
    if arguments.cuda and not torch.cuda.is_available():
        parser.error("--cuda needs a GPU, and torch sees none")
    torch.set_num_threads(arguments.threads)
    device = torch.device("cuda" if arguments.cuda else "cpu")
    setup = Setup(device, channels=arguments.channels, boxes=arguments.boxes, gpu=arguments.cuda)
    run(setup, arguments.only, arguments.repeats, arguments.output, arguments.docs)


if __name__ == "__main__":
    main()
