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
    parser.add_argument("--font", type=Path, metavar="FILE", help="for names in other than Latin, Greek or Cyrillic")
    parser.add_argument("--resume", action="store_true", help="skip the images that an unfinished run has done")
    add_thresholds(parser.add_argument_group("for a file exported with --threshold-inputs"))


def run(arguments: argparse.Namespace) -> int:
    from ..data.coco import CocoFile
    from ..export.runtime.detect import detect
    from ..export.runtime.journal import Journal, stamp
    from ..export.runtime.predictor import Predictor

    listed = arguments.coco and CocoFile(arguments.coco)
    predictor = Predictor(arguments.file, masks="rle", **given(arguments, "provider", "score_thresh", "nms_thresh"))
    note(f"running on the provider {predictor.provider}")
    draw_thresh = None if arguments.no_pictures else arguments.draw_thresh
    files = {name: stamp(path) for name, path in given(arguments, "file", "coco").items()}
    settings = files | given(arguments, "score_thresh", "nms_thresh") | {"draw_thresh": draw_thresh}
    journal = Journal(arguments.output / "unfinished.jsonl", settings, arguments.resume)
    try:
        done = detect(predictor, arguments.images, arguments.output, listed, draw_thresh, arguments.font, journal)
    except BaseException:
        if journal.path.exists():
            note(f"the finished images' results are in {journal.path}. To go on, run this again with --resume")
        raise
    earlier = f", {done.resumed} of them from the earlier run," * bool(done.resumed)
    say(f"wrote {done.detections} detections in {done.images} images{earlier} to {arguments.output}")
    if done.skipped:
        note(f"skipped {done.skipped} of {done.images + done.skipped} files")
    if done.lost_pictures:
        note(f"{done.lost_pictures} of the pictures could not be written. To try just those again, add --resume")
    return 1 if done.skipped or done.lost_pictures else 0
