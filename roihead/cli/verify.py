"""`roihead verify`: compares an exported model's detections with the detections of its source model."""

import argparse
import contextlib
import sys
import warnings
from pathlib import Path

from .flags import DATA, EXPORTED, SOURCE, WEIGHTS, add_config_flags, add_provider, fraction, given
from .output import say, say_json

SUMMARY = "check that an export gives its source's detections"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help=EXPORTED)
    parser.add_argument("images", type=Path, nargs="*", metavar="IMAGE", help="files or folders, or one data set")
    parser.add_argument("--data", "--coco", type=Path, metavar="DATA", help=f"compare the APs on {DATA}")
    add_provider(parser)
    parser.add_argument("--model", required=True, metavar="MODEL", help=f"the source: {SOURCE}")
    parser.add_argument("--weights", metavar="FILE", help=WEIGHTS)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    add_config_flags(parser)
    group = parser.add_argument_group("tolerances", "The defaults are wider for fp16, for INT8 and on a GPU.")
    group.add_argument("--min-share", dest="share", type=fraction, metavar="P", help="of detections that must agree")
    group.add_argument("--box-tol", dest="box", type=float, metavar="PIXELS")
    group.add_argument("--angle-tol", dest="angle", type=float, metavar="DEGREES")
    group.add_argument("--score-tol", dest="score", type=fraction, metavar="P")
    group.add_argument("--mask-tol", dest="mask", type=fraction, metavar="1-IOU")
    group.add_argument("--keypoint-tol", dest="keypoint", type=float, metavar="PIXELS")
    group.add_argument("--ap-tol", dest="ap", type=fraction, metavar="AP")


def run(arguments: argparse.Namespace) -> int:
    from ..export.verify.compare import verify
    from ..export.verify.inputs import choose_inputs
    from ..inference.predictor import Predictor
    from ..models.sources import model_source

    if not arguments.images and not arguments.data:
        raise ValueError("give images or a folder to compare on, or labels with --data")
    tolerances = given(arguments, "share", "box", "angle", "score", "mask", "keypoint", "ap")
    source = model_source(arguments.model, arguments.ignore or (), arguments.detectron2)
    # A runtime, a factory or a download may print, and stdout is for the report.
    with contextlib.redirect_stdout(sys.stderr), source.imports_available():
        # A full detection limit and a shrunken image affect the source model equally, so neither needs a warning.
        warnings.filterwarnings("ignore", ".*(fills the limit|is shrunk to)")
        # `tile=0` turns tiling off, since the source model runs on whole images.
        predictor = Predictor(arguments.file, masks="rle", provider=arguments.provider, tile=0)
        inputs = choose_inputs(arguments.images, arguments.data, arguments.file, predictor.metadata)
        report = verify(source.build(arguments.weights).model, predictor, inputs, tolerances)
    if arguments.json:
        say_json(report)
    else:
        say(*report.lines())
    return 0 if report.passed else 1
