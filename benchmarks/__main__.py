"""Runs ours and the peer in turn in one process, checks that they agree, and prints the medians as tables."""

import argparse
import platform
import re
import runpy
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from . import (
    deformable,
    designed,
    designed_chart,
    detectors,
    frames,
    instances,
    library,
    oriented,
    report,
    runtimes,
    scaling,
    training,
    workloads,
)
from .journal import RESTART, Journal, Outcome, Row
from .paths import SUPPORT
from .recorder import BrokenContextError, Group, Recorder
from .workloads import Setup

_PEERS = "Beside the peers"
_OTHER_CASES = "Other cases"
_LIBRARY = "The op library"
_DESIGNED = "The designed models"
_DEFORMABLE = "Deformable and precise ops"
_SESSION_COLUMNS = ("full-size", "In the session, ms", "Outside it, ms")
_ENCODING_COLUMNS = ("Form", "On 256², ms", "On 6000², ms")
_PROFILE_COLUMNS = ("full-size in ONNX Runtime", "Share")
_OP_COUNT_COLUMNS = ("Images", "On padded targets", "On lists", "torchvision")
_TILE_COLUMNS = ("Mosaic", "roihead, s", "Box AP", "Mask AP", "SAHI, s", "Box AP", "Mask AP", "Ratio")
_TUNING_COLUMNS = ("File", "ms", "Beside the plain file", "Beside torchvision's", "Box AP")
_SCALING_COLUMNS = ("Work", "Ten times the", "Time", "Memory", "Speed-up from a second thread")


def _tiles(setup: Setup) -> Iterator[list[str]]:
    from .tiles import beside_sahi  # it needs packages that the other groups do without

    return beside_sahi(setup)


def _tuning(setup: Setup) -> Iterator[list[str]]:
    from .tuning import stored_files  # likewise

    return stored_files(setup)


GROUPS = (
    Group("designed", _DESIGNED, designed.on_the_nuclei, designed.COLUMNS, runs_on_gpu=False),
    Group("tuning", "Tuning a stock detector", _tuning, _TUNING_COLUMNS, runs_on_gpu=False, max_repeats=3),
    Group("pool", _PEERS, workloads.pooling),
    Group("detect", _PEERS, workloads.detection),
    Group("nms", _PEERS, workloads.suppression),
    Group("soft-nms", _PEERS, workloads.soft_suppression),
    Group("decode", _PEERS, instances.decoding),
    Group("onnx", _PEERS, runtimes.in_onnxruntime, runs_on_gpu=False),
    Group("resize", _PEERS, frames.resizing),
    Group("whole", _PEERS, detectors.whole),
    Group("full-size", _PEERS, frames.full_size),
    Group("train", _PEERS, detectors.training),
    Group("step", _PEERS, training.head_step),
    Group("cases", _OTHER_CASES, workloads.pooling_cases),
    Group("real", _OTHER_CASES, detectors.real_proposals),
    Group("masks", _OTHER_CASES, runtimes.sparse_masks, runs_on_gpu=False),  # a GPU runs the branch on every slot
    Group("drop-ins", _LIBRARY, library.drop_ins),
    Group("crop", _LIBRARY, library.crops),
    Group("targets", _LIBRARY, training.targets),
    Group("rotated", "Oriented boxes", oriented.beside_mmcv, runs_on_gpu=False),
    Group("angle", "What the angle costs", oriented.beside_upright),
    Group("deform-conv", _DEFORMABLE, deformable.convolutions),
    Group("deform-pool", _DEFORMABLE, deformable.poolers),
    Group("predictor", "Predictor's share of a call", frames.around_the_session, _SESSION_COLUMNS, runs_on_gpu=False),
    Group("predictor", "One mask of 40 px", frames.encoding, _ENCODING_COLUMNS, runs_on_gpu=False),
    Group("predictor", "Where the time goes", frames.profile, _PROFILE_COLUMNS, runs_on_gpu=False),
    Group("op-counts", "Ops in one head step", training.op_counts, _OP_COUNT_COLUMNS, runs_on_gpu=False),
    Group("tiles", "Tiles", _tiles, _TILE_COLUMNS, runs_on_gpu=False),
    Group("scaling", "Scaling", scaling.growth, _SCALING_COLUMNS, runs_on_gpu=False),
    Group("floors", "Memory's floors", scaling.floors, ("Work", "ms")),
    Group("designed", "The designed models on a GPU", frames.designed_on_gpu),  # last, as no goal waits for its engines
)
NAMES = list(dict.fromkeys(group.name for group in GROUPS))
_DETECTORS = ("whole", "full-size", "train", "real", "predictor", "tiles", "designed", "tuning")


def _machine(setup: Setup) -> str:
    if setup.gpu:
        return torch.cuda.get_device_name(setup.device)
    cpu_info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", cpu_info.read_text()) if cpu_info.exists() else None
    return f"{named[1] if named else platform.machine()}, {torch.get_num_threads()} threads"


def _caption(setup: Setup, repeats: int) -> str:
    return f"{_machine(setup)}, torch {torch.__version__}, medians of {repeats}."


def _update_docs(docs: Path, setup: Setup, chosen: Sequence[str], rows: Sequence[Row]) -> None:
    """Replaces each table whose groups have all run, and its chart. The others may be from another machine."""
    charts = {_PEERS: (report.chart, "speed.png"), _DESIGNED: (designed_chart.plot, "models.png")}
    sections = {}
    for title in dict.fromkeys(row.table for row in rows):
        groups = [group for group in GROUPS if group.table == title]
        missing = [group.name for group in groups if group.name not in chosen]
        if missing:
            print(f'The docs keep their table "{title}", which also needs: {" ".join(missing)}', file=sys.stderr)
            continue
        table_rows = [row for row in rows if row.table == title]
        sections[title] = report.tables(table_rows, _caption(setup, groups[0].repeats(setup)))
        if title in charts:
            draw, name = charts[title]
            draw(table_rows, _machine(setup), docs / name)
    report.replace_tables(docs / "performance.md", sections, [group.table for group in GROUPS])


def run(
    setup: Setup, chosen: Sequence[str], output: Path | None, docs: Path | None = None, journal_path: Path | None = None
) -> int:
    """Measures the chosen groups, and returns the exit status. The docs are updated only if nothing failed."""
    journal = Journal(journal_path)
    recorder = Recorder(setup, _caption(setup, setup.repeats), journal, output)
    try:
        for group in GROUPS:
            if group.name in chosen:
                recorder.measure(group)
    except BrokenContextError:
        print("That failure broke the CUDA context. `make gpu-report` goes on in a new process", file=sys.stderr)
        return RESTART
    finally:
        print(recorder.notes(), end="")
    if journal.with_outcome(Outcome.FAILED):
        return 1
    if docs:
        _update_docs(docs, setup, chosen, journal.rows())
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES, help="the groups of workloads to run")
    parser.add_argument("--part", choices=["ops", "detectors"], help="run only the whole detectors, or only the rest")
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--cuda", action="store_true", help="run on the GPU, timed with CUDA events")
    place.add_argument("--rehearse", action="store_true", help="run the code of --cuda on the CPU, once and small")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=Setup.repeats)
    parser.add_argument("--channels", type=int, default=Setup.channels)
    parser.add_argument("--boxes", type=int, default=Setup.boxes)
    parser.add_argument("-o", "--output", type=Path, help="also write the tables here, row by row")
    parser.add_argument("--docs", type=Path, metavar="FOLDER", help="update the measured tables and charts there")
    parser.add_argument("--journal", type=Path, help="record each row in this file, and skip those that it has")
    arguments = parser.parse_args()
    if arguments.cuda and not torch.cuda.is_available():
        parser.error("--cuda needs a GPU, and torch sees none")
    torch.set_num_threads(arguments.threads)
    chosen = arguments.only
    if arguments.part:
        chosen = [name for name in chosen if (name in _DETECTORS) == (arguments.part == "detectors")]
    if arguments.rehearse:
        with runpy.run_path(str(SUPPORT / "rehearsal.py"))["torch_cuda"]():
            return run(replace(workloads.SMALL, gpu=True), chosen, arguments.output, arguments.docs, arguments.journal)
    device = torch.device("cuda" if arguments.cuda else "cpu")
    setup = Setup(
        device, channels=arguments.channels, boxes=arguments.boxes, gpu=arguments.cuda, repeats=arguments.repeats
    )
    return run(setup, chosen, arguments.output, arguments.docs, arguments.journal)


if __name__ == "__main__":
    sys.exit(main())
