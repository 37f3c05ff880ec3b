"""`roihead eval`."""

import argparse
import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .flags import DATA, EXPORTED, add_bands, add_provider, add_tiles, given
from .output import note, say

SUMMARY = "score an export on labelled images"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help=EXPORTED)
    parser.add_argument("data", type=Path, metavar="DATA", help=DATA)
    parser.add_argument("--split", metavar="NAME", help="train, val or test. Default: val, or all if there are none")
    parser.add_argument("--json", action="store_true", help="print only the APs, as JSON")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FOLDER", help="for the plot and the pictures (evaluation, unless --json)"
    )
    parser.add_argument("--oriented", action="store_true", help="score an upright model as an oriented one is")
    add_provider(parser)
    add_tiles(parser)
    add_bands(parser)


def run(arguments: argparse.Namespace) -> int:
    from ..evaluation.report import evaluate

    output = arguments.output or (None if arguments.json else Path("evaluation"))
    with contextlib.redirect_stdout(sys.stderr):  # a runtime may print
        options = given(arguments, "split", "provider", "tile", "overlap", "bands", "value_range", "oriented")
        report = evaluate(arguments.file, arguments.data, output=output, **options)
    say(*([json.dumps(report["ap"])] if arguments.json else _lines(report, output)))
    if report["left_out"]:
        note(f"these figures leave out {report['left_out']:,} images")
    return 1 if report["left_out"] else 0


def _lines(report: dict[str, Any], output: Path | None) -> Iterator[str]:
    rows = [("AP", report["ap"]), ("AP50", report["ap50"]), ("AP75", report["ap75"])]
    rows += [(f"  {name}", aps) for name, aps in report["classes"].items()]
    width, title = min(max(len(name) for name, _ in rows), 40), f"{report['images']:,} images"
    width = max(width, len(title))
    yield f"{title:{width}}" + "".join(f"{kind:>11}" for kind in report["ap"])
    for index, (name, aps) in enumerate(rows):
        yield from ["AP by class"] * (index == 3)
        yield f"{name:{width}}" + "".join(f"{aps[kind]:11.3f}" if kind in aps else " " * 11 for kind in report["ap"])
    best = "Best F1: {f1:.3f} at a score of {threshold:.3f} or more: precision {precision:.3f}, recall {recall:.3f}"
    yield best.format(**report["best_f1"])
    yield f"Wrote precision_recall.png, report.json and the {len(report['worst'])} worst images to {output}"
