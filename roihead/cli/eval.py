"""`roihead eval`: scores an exported model on labelled images."""

import argparse
import contextlib
import dataclasses
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .flags import (
    DATA,
    EXPORTED,
    add_bands,
    add_class_map,
    add_label_flags,
    add_provider,
    add_split,
    add_threads,
    add_tiles,
    given,
    label_options,
)
from .output import note, say
from .worker_flags import add_workers

SUMMARY = "score an export on labelled images"
_MAX_NAME_WIDTH = 40
_COLUMN_WIDTH = 11


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help=EXPORTED)
    parser.add_argument("data", type=Path, metavar="DATA", help=f"the images to score on: {DATA}")
    add_split(parser)
    add_class_map(parser)
    parser.add_argument("--json", action="store_true", help="print only the APs and the attributes' scores, as JSON")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FOLDER",
        help="the folder for report.html and the other files (default: evaluation, or no folder with --json)",
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="delete an earlier report, instead of moving it to a numbered folder"
    )
    parser.add_argument(
        "--oriented",
        action="store_true",
        help="score a model of upright boxes by rotated IoU, to compare it with an oriented model",
    )
    add_provider(parser)
    add_threads(parser)
    add_workers(parser)
    add_label_flags(parser)
    add_tiles(parser)
    add_bands(parser)


def run(arguments: argparse.Namespace) -> int:
    from ..data.fields import shown
    from ..evaluation.attributes import describe_score
    from ..evaluation.report import evaluate

    output = arguments.output
    if output is None and not arguments.json:
        output = Path("evaluation")
    options = given(arguments, "split", "provider", "tile", "overlap", "bands", "value_range", "oriented")
    options |= given(arguments, "class_map", "threads", "workers", "scheduler", "overwrite")
    options |= dataclasses.asdict(label_options(arguments))
    with contextlib.redirect_stdout(sys.stderr):  # a runtime may print, and stdout is for the report
        report = evaluate(arguments.file, arguments.data, output=output, **options)
    if arguments.json:
        attributes = {"attributes": report["attributes"]} if report["attributes"] else {}
        say(json.dumps(report["ap"] | attributes))
    else:
        say(*_table(report))
        for name, score in report["attributes"].items():
            say(f"Attribute {shown(name)}: {describe_score(score)}")
        best = "Best F1: {f1:.3f} at a score of {threshold:.3f} or more: precision {precision:.3f}, recall {recall:.3f}"
        say(best.format(**report["best_f1"]))
        errors = {cause: count for cause, count in report["errors"]["bbox"].items() if cause != "correct"}
        say("Errors there: " + ", ".join(f"{count:,} {cause.replace('_', ' ')}" for cause, count in errors.items()))
        say(f"Wrote report.json, precision_recall.png and the {len(report['worst'])} worst images to {output}")
        say(f"Open {output / 'report.html'} in a browser")
    if report["left_out"]:
        note(f"these figures leave out {report['left_out']:,} images")
        return 1
    return 0


def _table(report: dict[str, Any]) -> list[str]:
    """Returns the lines of a table with a column for each IoU type."""
    title = f"{report['images']:,} images"
    by_class = {f"  {name}": ap for name, ap in report["classes"].items()}
    longest_name = max(map(len, by_class), default=0)
    name_width = max(min(longest_name, _MAX_NAME_WIDTH), len(title), len("AP medium"))

    def line(name: str, cells: Iterable[str]) -> str:
        return name.ljust(name_width) + "".join(cell.rjust(_COLUMN_WIDTH) for cell in cells)

    def ap_line(name: str, ap: dict[str, float]) -> str:
        return line(name, [f"{ap[iou_type]:.3f}" if iou_type in ap else "" for iou_type in report["ap"]])

    return [
        line(title, report["ap"].keys()),  # the IoU types head the columns
        ap_line("AP", report["ap"]),
        ap_line("AP50", report["ap50"]),
        ap_line("AP75", report["ap75"]),
        *(ap_line(f"AP {size}", ap) for size, ap in report["sizes"].items() if ap),
        "AP by class",
        *(ap_line(name, ap) for name, ap in by_class.items()),
    ]
