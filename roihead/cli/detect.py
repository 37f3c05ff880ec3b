"""`roihead detect`."""

import argparse
from pathlib import Path

from .flags import add_run_flags, add_thresholds, fraction, given
from .output import note, say

SUMMARY = "write COCO results and pictures for images"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_run_flags(parser, "+", "run the images that this file lists, and give results its ids")
    parser.add_argument("-o", "--output", type=Path, default="detections", metavar="FOLDER", help="default: detections")
    parser.add_argument("--no-pictures", action="store_true", help="write results.json alone")
    parser.add_argument("--draw-thresh", type=fraction, default=0.5, metavar="P", help="the least score to draw (0.5)")
    add_thresholds(parser.add_argument_group("for a file exported with --threshold-inputs"))


def run(arguments: argparse.Namespace) -> int:
    from ..data.coco import CocoFile
    from ..export.runtime.detect import detect
    from ..export.runtime.predictor import Predictor

    listed = arguments.coco and CocoFile(arguments.coco)
    predictor = Predictor(arguments.file, masks="rle", **given(arguments, "provider", "score_thresh", "nms_thresh"))
    note(f"running on the provider {predictor.provider}")
    draw_thresh = None if arguments.no_pictures else arguments.draw_thresh
    images, results = detect(predictor, arguments.images, arguments.output, listed, draw_thresh)
    say(f"wrote {len(results)} detections in {len(images.ids) - len(images.failed)} images to {arguments.output}")
    if images.failed:
        note(f"skipped {len(images.failed)} of {len(images.ids)} files")
    return 1 if images.failed else 0
