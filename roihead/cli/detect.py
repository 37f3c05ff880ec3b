"""`roihead detect`: runs an exported model on images and videos, and writes the results."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from .._addresses import parse_source
from .flags import (
    EXPORTED,
    add_bands,
    add_class_map,
    add_provider,
    add_selection,
    add_threads,
    add_tiles,
    given,
    score_thresholds,
)
from .output import note, say
from .worker_flags import add_workers

if TYPE_CHECKING:
    from ..inference.batch_detector import DetectReport

SUMMARY = "write COCO results and pictures for images and videos"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help=EXPORTED)
    parser.add_argument(
        "images",
        type=parse_source,
        nargs="+",
        metavar="IMAGE",
        help="what to run on: images, folders of images, videos, a camera's number, or RTSP or HTTP addresses",
    )
    parser.add_argument("--track", action="store_true", help="give each object in a video an id, as track_id")
    parser.add_argument(
        "--coco",
        type=Path,
        metavar="JSON",
        help="run only on the images that this COCO file lists, and use its ids in the results",
    )
    add_class_map(parser)
    add_provider(parser)
    add_threads(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default="detections",
        metavar="FOLDER",
        help="the folder to write the results to (default: detections)",
    )
    parser.add_argument("--no-pictures", action="store_true", help="draw no pictures or videos")
    parser.add_argument(
        "--save",
        nargs="+",
        action="extend",
        type=_writer_name,
        metavar="FORM",
        help="also write the detections as geojson, labels, csv, parquet or dota, or as a data set to correct and "
        "train on: coco, yolo, voc or labelme",
    )
    parser.add_argument(
        "--draw-thresh",
        type=score_thresholds,
        metavar="P",
        help="the lowest score of a detection that is drawn, or written by --save: one number, or pairs such as "
        "cat=0.7 (default: --score-thresh, or else the model's threshold for each class, or else 0.5)",
    )
    add_font(parser)
    parser.add_argument(
        "--resume", action="store_true", help="continue an unfinished run, and skip the files that it completed"
    )
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="delete the earlier results in FOLDER (default: move them to a numbered folder)",
    )
    add_tiles(parser)
    add_bands(parser)
    add_selection(parser)
    add_workers(parser)


def add_font(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--font",
        type=Path,
        metavar="FILE",
        help="a font for class names in a script other than Latin, Greek or Cyrillic",
    )


def _writer_name(name: str) -> str:
    """Checks a value of --save. argparse's `choices` would import the writers whenever any command starts."""
    from ..data.writers import optional_writers

    if name not in optional_writers():
        raise argparse.ArgumentTypeError(f"invalid choice: {name!r} (choose from {', '.join(optional_writers())})")
    return name


def run(arguments: argparse.Namespace) -> int:
    from .._hub import local_onnx
    from .._output_folder import OutputFolder
    from ..inference.batch_detector import BatchDetector, DetectConfig
    from ..inference.journal import DamagedJournalError, Journal, file_stamp
    from ..inference.options import thread_count
    from ..inference.predictor import Predictor

    arguments.file = local_onnx(arguments.file)
    options = given(arguments, "score_thresh", "classes", "nms_thresh", "tile", "overlap", "bands", "value_range")
    threads = thread_count(arguments.threads)
    predictor = Predictor(arguments.file, masks="rle", provider=arguments.provider, threads=threads, **options)
    note(f"running on the provider {predictor.provider}")
    writers = ["results"] if arguments.no_pictures else ["results", "pictures"]
    writers += sorted(set(arguments.save or ()))
    config = DetectConfig(
        writers=writers,
        min_score=predictor.min_scores(arguments.draw_thresh),
        font=arguments.font and arguments.font.absolute(),  # a cluster's workers are in another folder
        coco=arguments.coco,
        class_map=arguments.class_map,
        is_range_given=arguments.value_range is not None,
        resume=arguments.resume,
        threads=threads,
        track=arguments.track,
        workers=arguments.workers,
        scheduler=arguments.scheduler,
    )

    # The journal records finished work for --resume, which is allowed only while these settings stay the same.
    settings = {name: file_stamp(path) for name, path in given(arguments, "file", "coco").items()} | options
    settings |= given(arguments, "class_map", "draw_thresh")
    if arguments.track:
        settings["track"] = True
    with OutputFolder(arguments.output, "detect", "delete" if arguments.overwrite else "move", note) as folder:
        journal = Journal(folder, settings)
        try:
            report = BatchDetector(predictor, arguments.images, config, folder, journal).run()
        except BaseException as error:
            if journal.has_unfinished_work and not isinstance(error, DamagedJournalError):
                note(f"what has been finished is kept in {arguments.output}. To go on, run this again with --resume")
            raise
        finally:
            journal.close()

    say(f"wrote {report.detections} detections in {_describe_inputs(report)} to {arguments.output}")
    if report.full:
        note(f"the results of {report.full} images or frames may lack objects, and are marked with limit_reached")
    if report.skipped and not report.frames:
        note(f"skipped {report.skipped} of {report.images + report.skipped} files")
    if report.unwritten:
        note(f"{report.unwritten} of the files could not be written. To try just those again, add --resume")
    return 1 if report.skipped or report.unwritten else 0


def _describe_inputs(report: "DetectReport") -> str:
    """Returns the words for what was processed, such as "3 images and 120 frames"."""
    parts = []
    if report.resumed:
        parts.append(f"{report.images} images, {report.resumed} of them from the earlier run,")
    elif report.images:
        parts.append(f"{report.images} images")
    if report.frames:
        parts.append(f"{report.frames} frames")
    return " and ".join(parts)
