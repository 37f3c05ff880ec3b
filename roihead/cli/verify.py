"""`roihead verify`."""

import argparse
import contextlib
import json
import sys
import warnings

from .flags import SOURCE, WEIGHTS, add_config_flags, add_run_flags, fraction, given
from .output import say

SUMMARY = "check that an export gives its source's detections"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_run_flags(parser, "*", "also compare the APs on these annotations; images default to those beside the file")
    parser.add_argument("--model", required=True, metavar="MODEL", help=f"the source: {SOURCE}")
    parser.add_argument("--weights", metavar="FILE", help=WEIGHTS)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    add_config_flags(parser)
    group = parser.add_argument_group("tolerances", "The defaults are wider for fp16, for INT8 and on a GPU.")
    group.add_argument("--min-share", dest="share", type=fraction, metavar="P", help="of detections that must agree")
    group.add_argument("--angle-tol", dest="angle", type=float, metavar="DEGREES")
    for name, unit in {"box": "PIXELS", "score": "P", "mask": "1-IOU", "keypoint": "PIXELS", "ap": "AP"}.items():
        group.add_argument(f"--{name}-tol", dest=name, type=float if unit == "PIXELS" else fraction, metavar=unit)


def run(arguments: argparse.Namespace) -> int:
    from ..data.coco import CocoFile
    from ..data.images import ImageSet, find_images
    from ..export.verify import as_lines, verify
    from ..inference.predictor import Predictor
    from ..models.sources import neighbours_of, read_source

    if not arguments.images and not arguments.coco:
        raise ValueError("give images or a folder to compare on, or --coco FILE")
    listed = arguments.coco and CocoFile(arguments.coco)
    asked = given(arguments, "share", "box", "angle", "score", "mask", "keypoint", "ap")
    # A runtime, a factory or a download may print, and stdout is for the report.
    with contextlib.redirect_stdout(sys.stderr), neighbours_of(arguments.model):
        warnings.filterwarnings("ignore", ".*(fills the limit|is shrunk to)")  # as the source does too
        predictor = Predictor(arguments.file, masks="rle", provider=arguments.provider, tile=0)
        images = ImageSet(
            find_images(arguments.images or [arguments.coco.parent]), listed, predictor.metadata.pixel_format
        )
        source, _ = read_source(arguments.model, arguments.weights, **given(arguments, "ignore", "detectron2"))
        report = verify(source, predictor, images, listed, asked)
    say(*(json.dumps(report, indent=2).splitlines() if arguments.json else as_lines(report)))
    return 0 if report["passed"] else 1
