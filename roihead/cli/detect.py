"""`roihead detect`."""

import argparse
from pathlib import Path

from .flags import add_bands, add_run_flags, add_thresholds, add_tiles, fraction, given
from .output import note, say

SUMMARY = "write COCO results and pictures for images and videos"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_run_flags(parser, "+", "run the images that this file lists, and give results its ids")
    parser.add_argument("-o", "--output", type=Path, default="detections", metavar="FOLDER", help="default: detections")
    parser.add_argument("--no-pictures", action="store_true", help="draw no pictures or videos")
    parser.add_argument(
        "--save", nargs="+", action="extend", choices=["geojson", "labels", "csv", "dota"], help="write these too"
    )
    parser.add_argument(
        "--draw-thresh", type=fraction, default=0.5, metavar="P", help="the least score to draw or --save (0.5)"
    )
    parser.add_argument("--font", type=Path, metavar="FILE", help="for names in other than Latin, Greek or Cyrillic")
    parser.add_argument("--resume", action="store_true", help="skip what an unfinished run has done")
    add_tiles(parser)
    add_bands(parser)
    add_thresholds(parser.add_argument_group("for a file exported with --threshold-inputs"))


def run(arguments: argparse.Namespace) -> int:
    from ..data.coco import CocoFile
    from ..inference.batch_detector import Job
    from ..inference.journal import Journal, stamp
    from ..inference.predictor import Predictor

    listed = arguments.coco and CocoFile(arguments.coco)
    options = given(arguments, "score_thresh", "nms_thresh", "tile", "overlap", "bands", "value_range")
    predictor = Predictor(arguments.file, masks="rle", provider=arguments.provider, **options)
    note(f"running on the provider {predictor.provider}")
    saves = sorted({*(arguments.save or ()), *["pictures"] * (not arguments.no_pictures)})
    files = {name: stamp(path) for name, path in given(arguments, "file", "coco").items()}
    settings = files | options | {"draw_thresh": arguments.draw_thresh if saves else None}
    journal = Journal(arguments.output / "unfinished.jsonl", settings, arguments.resume)
    try:
        done = Job(predictor, arguments.output, listed, saves, arguments.draw_thresh, arguments.font, journal).run(
            arguments.images
        )
    except BaseException:
        if any(arguments.output.glob("unfinished*.jsonl")):
            note(f"what has been finished is kept in {arguments.output}. To go on, run this again with --resume")
        raise
    earlier = f", {done.resumed} of them from the earlier run," * bool(done.resumed)
    inputs = [f"{done.images} images{earlier}"] * bool(done.images) + [f"{done.frames} frames"] * bool(done.frames)
    say(f"wrote {done.detections} detections in {' and '.join(inputs)} to {arguments.output}")
    if done.skipped and not done.frames:
        note(f"skipped {done.skipped} of {done.images + done.skipped} files")
    if done.lost_files:
        note(f"{done.lost_files} of the files could not be written. To try just those again, add --resume")
    return 1 if done.skipped or done.lost_files else 0
