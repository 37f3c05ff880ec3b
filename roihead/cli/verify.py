"""`roihead verify`: compares an exported model's detections with the detections of its source model."""

import argparse
import contextlib
import sys
from pathlib import Path

from .._hub import local_onnx
from .flags import (
    DATA,
    EXPORTED,
    SOURCE,
    WEIGHTS,
    add_bands,
    add_checkpoint_flags,
    add_class_map,
    add_config_flags,
    add_label_flags,
    add_provider,
    add_split,
    fraction,
    given,
    label_options,
    non_negative,
)
from .output import say, say_json

SUMMARY = "check that an exported model gives the same detections as its source model"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help=EXPORTED)
    parser.add_argument(
        "images",
        type=Path,
        nargs="*",
        metavar="IMAGE",
        help="the images to compare on: files or folders, or one data set",
    )
    parser.add_argument(
        "--data", "--coco", type=Path, metavar="DATA", help=f"labelled images on which to compare the two APs: {DATA}"
    )
    add_split(parser)
    add_class_map(parser)
    parser.add_argument("--no-ap", action="store_true", help="compare only the detections, and read no labels")
    add_provider(parser)
    parser.add_argument("--model", required=True, metavar="MODEL", help=f"the model that was exported: {SOURCE}")
    parser.add_argument("--weights", metavar="FILE", help=WEIGHTS)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    add_label_flags(parser)
    add_bands(parser)
    add_checkpoint_flags(parser)
    add_config_flags(parser)
    group = parser.add_argument_group(
        "tolerances", "The defaults are wider for fp16, for INT8, after --tune and on a GPU."
    )
    group.add_argument(
        "--min-share",
        dest="share",
        type=fraction,
        metavar="P",
        help="the smallest share of the detections that must agree within the tolerances, from 0 to 1",
    )
    group.add_argument(
        "--box-tol",
        dest="box",
        type=non_negative,
        metavar="PIXELS",
        help="how much each coordinate of a box may differ",
    )
    group.add_argument(
        "--attribute-tol",
        dest="attribute",
        type=non_negative,
        metavar="SHARE",
        help="how much a number among the attributes may differ, as a share of its size",
    )
    group.add_argument(
        "--angle-tol",
        dest="angle",
        type=non_negative,
        metavar="DEGREES",
        help="how much the angle of a rotated box may differ",
    )
    group.add_argument("--score-tol", dest="score", type=fraction, metavar="P", help="how much a score may differ")
    group.add_argument(
        "--mask-tol",
        dest="mask",
        type=fraction,
        metavar="IOU",
        help="how far the IoU of a source mask and an exported mask may fall below 1",
    )
    group.add_argument(
        "--keypoint-tol",
        dest="keypoint",
        type=non_negative,
        metavar="PIXELS",
        help="how much each coordinate of a keypoint may differ",
    )
    group.add_argument(
        "--ap-tol",
        dest="ap",
        type=fraction,
        metavar="AP",
        help="how much the two APs may differ, on a scale from 0 to 1",
    )


def run(arguments: argparse.Namespace) -> int:
    from ..export.verify.compare import verify
    from ..export.verify.inputs import Scoring, choose_inputs, without_labels
    from ..inference.predictor import Predictor
    from ..models.sources import model_source

    if not arguments.images and not arguments.data:
        raise ValueError("give images or a folder to compare on, or labels with --data")
    if arguments.no_ap and arguments.data:
        raise ValueError("--data gives the labels for the APs, so it contradicts --no-ap")
    arguments.file = local_onnx(arguments.file)
    labels = label_options(arguments)
    tolerances = given(arguments, "share", "box", "angle", "score", "mask", "keypoint", "attribute", "ap")
    source = model_source(
        arguments.model, arguments.ignore or (), arguments.detectron2, prefix=arguments.prefix, bn_eps=arguments.bn_eps
    )
    # A runtime, a factory or a download may print, and stdout is for the report.
    with contextlib.redirect_stdout(sys.stderr), source.extend_import_path():
        # `tile=0` turns tiling off, since single detections are compared on whole images.
        options = given(arguments, "provider", "bands", "value_range")
        predictor = Predictor(arguments.file, masks="rle", tile=0, **options)
        if predictor.metadata.is_tuned and predictor.runner.metadata.tile:  # it has proposals for one tile only
            predictor = Predictor(arguments.file, masks="rle", **options)
        if arguments.no_ap:
            inputs = without_labels(arguments.images)
        else:
            scoring = Scoring(arguments.file, predictor.metadata, arguments.split, arguments.class_map, labels)
            inputs = choose_inputs(arguments.images, arguments.data, scoring)
        if predictor.metadata.is_tuned and not inputs.labelled and "share" not in tolerances:
            raise ValueError(
                f"{arguments.file} was tuned, so it is judged by AP. Give labels with --data, or give --min-share for "
                "the share of its detections that must agree"
            )
        report = verify(source.build(arguments.weights).model, predictor, inputs, tolerances)
    if arguments.json:
        say_json(report)
    else:
        say(*report.lines())
    return 0 if report.passed else 1
