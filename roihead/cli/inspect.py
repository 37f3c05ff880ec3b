"""`roihead inspect`: shows what `roihead train` would read from a data set, and what it would choose."""

import argparse
import contextlib
from pathlib import Path

from .detect import add_font
from .flags import DATA, add_attributes, add_bands, add_label_flags, count, given, label_options
from .output import note, say, say_json

SUMMARY = "show what train would read and choose, and draw the labels"
_DEFAULT_OUTPUT = Path("inspection")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="DATA", help=f"the data to inspect: {DATA}")
    parser.add_argument("--json", action="store_true", help="print every image, object and skipped file as JSON")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FOLDER",
        help=f"the folder for the contact sheet and the plots (default: {_DEFAULT_OUTPUT}, or with --json none)",
    )
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="delete the earlier pictures in FOLDER (default: move them to a numbered folder)",
    )
    add_font(parser)
    add_label_flags(parser)
    plan = parser.add_argument_group("the plan", "These are the flags of train.")
    plan.add_argument("--oriented", action="store_true", help="plan and draw rotated boxes")
    plan.add_argument("--include-trained", action="store_true", help="validate also on copies of training images")
    plan.add_argument("--size", type=count, metavar="N", help="the shorter side of a resized image")
    plan.add_argument("--tile", type=int, metavar="N", help="the side of the crops, or 0 for whole images")
    add_attributes(plan)
    add_bands(parser, description="By default, the bands and the range are chosen by measuring the training images.")


def run(arguments: argparse.Namespace) -> int:
    from .._output_folder import OutputFolder
    from ..data.drawing import load_font
    from ..data.labels import read_dataset
    from ..training.config import TrainConfig
    from ..training.inspection import PICTURES, Inspection

    options = given(arguments, "oriented", "include_trained", "size", "tile", "bands", "value_range", "attributes")
    config = TrainConfig(**options)
    output = arguments.output or (None if arguments.json else _DEFAULT_OUTPUT)
    with contextlib.ExitStack() as stack:
        folder = None
        if output:
            load_font(arguments.font)  # loading the font now reports a bad file before any work is done
            folder = OutputFolder(output, "inspect", "delete" if arguments.overwrite else "move", note)
            stack.enter_context(folder)
            folder.check(PICTURES)
        dataset = read_dataset(arguments.data, label_options(arguments), needs_objects=False, keeps_fields=True)
        inspection = Inspection(dataset, config)
        if arguments.json:
            say_json(inspection.to_json())
        else:
            say(*inspection.describe())
        if folder and (names := inspection.write_pictures(folder, arguments.font)):
            report = note if arguments.json else say
            report(f"wrote {', '.join(names)} to {output}")
    return 0
