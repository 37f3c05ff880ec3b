"""`roihead export`: writes a model as an ONNX file, as TorchScript or as an AOTInductor package."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._files import refuse_to_replace
from .._garbage import collecting_garbage_rarely
from .flags import (
    DATA,
    SOURCE,
    WEIGHTS,
    add_bands,
    add_checkpoint_flags,
    add_class_map,
    add_config_flags,
    add_format_and_angles,
    add_nms_across_classes,
    add_thresholds,
    count,
    given,
    non_negative,
    size,
)
from .output import note, say

if TYPE_CHECKING:
    from torch import nn

    from ..detector import Detector
    from ..head import RoIHead

SUMMARY = "write a model as one ONNX file"
# The flags that replace a setting of the model, by their names in `Overrides`.
_OVERRIDE_FLAGS = (
    "min_size",
    "max_size",
    "score_thresh",
    "nms_thresh",
    "nms_across_classes",
    "detections_per_img",
    "proposals",
    "bands",
    "value_range",
)
_ONNX_OPTIONS = ("half", "input", "size", "batch", "threshold_inputs", "outputs", "fallback", "int8", "standard")
_TUNING_OPTIONS = ("tune", "max_drop", "split", "class_map", "format", "angles", "label_classes")
_GRAPH_OPTIONS = ("digests", "ignore_forward")  # both an ONNX file and an AOTInductor package take these


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=f"the model to export: {SOURCE}")
    parser.add_argument("--weights", metavar="FILE", help=WEIGHTS)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="the file to write")
    parser.add_argument(
        "--classes", metavar="NAMES", help="the class names: a list such as cat,dog, a file of names, or a COCO file"
    )
    parser.add_argument(
        "--head-only", action="store_true", help="export only the RoI head, which takes feature maps and proposals"
    )
    file_format = parser.add_mutually_exclusive_group()
    file_format.add_argument("--torchscript", action="store_true", help="write TorchScript in place of ONNX")
    file_format.add_argument("--aoti", action="store_true", help="compile an AOTInductor package in place of ONNX")
    parser.add_argument("--device", help="the device that --aoti compiles for: cpu or cuda (default: cpu)")
    parser.add_argument(
        "--no-digests",
        dest="digests",
        action="store_false",
        help="leave out the digests of the training images, by which eval knows not to score those",
    )
    parser.add_argument(
        "--ignore-forward",
        action="store_true",
        help="export a detector although its forward has an override or a hook, which the file lacks",
    )
    add_checkpoint_flags(parser)
    add_config_flags(parser)
    limits = parser.add_argument_group("limits", "A limit that you leave out keeps the model's value.")
    limits.add_argument(
        "--min-size", type=count, metavar="N", help="resize each image so that its shorter side has N pixels"
    )
    limits.add_argument(
        "--max-size", type=count, metavar="N", help="the most pixels that the longer side of a resized image may have"
    )
    add_thresholds(limits)
    add_nms_across_classes(limits)
    limits.add_argument(
        "--detections", dest="detections_per_img", type=count, metavar="N", help="the most detections per image"
    )
    limits.add_argument(
        "--proposals",
        type=count,
        metavar="N",
        help="the most proposals per image. If left out, the model's number is raised to --detections",
    )
    add_bands(parser)
    # The switches here use `store_const`, so that a switch that is left out is None and `given` drops it.
    onnx = parser.add_argument_group("the ONNX file")
    onnx.add_argument(
        "--half", action="store_const", const=True, help="store and compute the layers and the feature maps in fp16"
    )
    onnx.add_argument(
        "--int8",
        type=Path,
        metavar="IMAGES",
        help="quantise the layers to 8 bits, calibrated on the images in this folder. For an engine, add --half",
    )
    onnx.add_argument(
        "--standard",
        action="store_const",
        const=True,
        help="use only standard ONNX operators, for runtimes such as OpenVINO",
    )
    onnx.add_argument(
        "--input",
        choices=["images", "frames"],
        help="what the file takes: images that are already resized, or uint8 frames that it resizes itself",
    )
    onnx.add_argument("--size", type=size, metavar="HxW", help="fix the height and width of the input")
    onnx.add_argument("--batch", type=count, metavar="N", help="fix the batch size")
    onnx.add_argument(
        "--threshold-inputs",
        action="store_const",
        const=True,
        help="make the score threshold and the NMS threshold inputs, so that they can be set at run time",
    )
    onnx.add_argument(
        "--outputs",
        nargs="+",
        action="extend",
        choices=["class_scores", "roi_features"],
        help="also output each detection's scores for all classes, or its feature vector from the box head",
    )
    onnx.add_argument(
        "--no-fallback",
        dest="fallback",
        action="store_const",
        const=False,
        help="leave out the standard ONNX definitions of roihead's ops, so that the file runs only with roihead's "
        "library",
    )
    _add_tuning_flags(parser)


def _add_tuning_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("tuning the ONNX file to a data set")
    group.add_argument(
        "--tune",
        type=Path,
        metavar="DATA",
        help=f"drop the proposals, pyramid levels and ranks that the validation split does not need. DATA is {DATA}",
    )
    group.add_argument(
        "--max-drop",
        type=non_negative,
        metavar="AP",
        help="how far tuning may lower each AP, on a scale from 0 to 1. The cost of --int8 and --half comes on top "
        "(default: 0.005)",
    )
    group.add_argument("--split", metavar="NAME", help="the split to judge by: val, test or all (default: val)")
    add_class_map(group)
    add_format_and_angles(group)
    group.add_argument(
        "--label-classes", metavar="NAMES", help="the class names for labels that have none, as --classes of `eval`"
    )


@collecting_garbage_rarely()  # importing torch makes millions of objects
def run(arguments: argparse.Namespace) -> int:
    _check_flags(arguments)
    if sys.stderr.isatty():  # in a log, the message of a model that cannot be loaded stands alone
        note("loading the model")
    from ..models.sources import model_source

    source = model_source(
        arguments.model, arguments.ignore or (), arguments.detectron2, prefix=arguments.prefix, bn_eps=arguments.bn_eps
    )
    with source.extend_import_path():
        with _watch_opened_files(arguments.output) as opened_files:
            built = source.build(arguments.weights)
        refuse_to_replace(arguments.output, *opened_files)
        _export(_apply_overrides(built.model, arguments), built.class_names, arguments)
    say(f"wrote {arguments.output}")
    return 0


@contextlib.contextmanager
def _watch_opened_files(output: Path) -> Iterator[list[str]]:
    """Lists the files that Python opens or imports meanwhile, such as a config's bases and a factory's own weights."""
    paths: list[str] = []
    is_watching = output.exists()  # an audit hook cannot be removed, so one is added only if a file is at stake

    def record(event: str, details: tuple[Any, ...]) -> None:
        if is_watching and event == "open" and not isinstance(details[0], int):
            paths.append(os.path.abspath(os.fsdecode(details[0])))

    if is_watching:
        sys.addaudithook(record)
    modules_before = set(sys.modules)
    try:
        yield paths
    finally:
        is_watching = False
    # Importing a module opens only its cached bytecode.
    paths += [getattr(sys.modules[name], "__file__", None) or "" for name in sys.modules.keys() - modules_before]


def _check_flags(arguments: argparse.Namespace) -> None:
    model_file = arguments.model.rsplit(":", 1)[0]  # this drops the function's name from file.py:factory
    refuse_to_replace(arguments.output, arguments.weights, model_file, arguments.classes)
    if arguments.int8 and arguments.output.exists():
        from ..data.images.files import find_images

        refuse_to_replace(arguments.output, *find_images([arguments.int8]))
    if arguments.tune:
        from ..export.tuning.options import TuningOptions

        TuningOptions(arguments.tune, **given(arguments, "max_drop", "split"))  # raises before the model is loaded
    elif stray := given(arguments, *_TUNING_OPTIONS):
        raise ValueError(f"--{next(iter(stray)).replace('_', '-')} is for the labels of --tune DATA, so give that too")
    if (arguments.torchscript or arguments.aoti) and given(arguments, *_ONNX_OPTIONS, "tune"):
        flag = "--aoti" if arguments.aoti else "--torchscript"
        raise ValueError(f"{flag} takes none of the flags for the ONNX file")
    if arguments.device and not arguments.aoti:
        raise ValueError("--device is for --aoti. Any other file runs on any device")
    if arguments.head_only and given(arguments, "min_size", "max_size"):
        raise ValueError("a head resizes nothing, so --head-only takes neither --min-size nor --max-size")


def _apply_overrides(source_model: "nn.Module", arguments: argparse.Namespace) -> "Detector | RoIHead":
    """Returns the model with the settings that the flags replace.

    If --detections exceeds the number of proposals and --proposals is not given, the proposals are raised to match.
    """
    from ..detector import Detector
    from ..models.overrides import Overrides

    model = Overrides(**given(arguments, *_OVERRIDE_FLAGS)).apply(source_model)
    if isinstance(model, Detector) and arguments.detections_per_img:
        _, proposals = model.rpn.max_proposals  # the pair holds the limits for training and for inference
        if proposals < arguments.detections_per_img and arguments.proposals:
            note(f"with {proposals} proposals, no class can have more detections than that")
        elif proposals < arguments.detections_per_img:
            note(f"raising the proposals from {proposals} to {arguments.detections_per_img}")
            Overrides(proposals=arguments.detections_per_img).apply(model)
    return model


def _export(model: "Detector | RoIHead", class_names: list[str] | None, arguments: argparse.Namespace) -> None:
    from ..data.class_names import parse_class_names, parse_label_classes
    from ..detector import head_of
    from ..export.graph.aoti import export_aoti
    from ..export.graph.inputs import describe
    from ..export.graph.onnx_file import export_onnx, hide_exporter_warnings
    from ..export.graph.torchscript import export_torchscript

    if arguments.classes is not None:
        background = describe(model, None).background
        class_names = parse_class_names(arguments.classes, head_of(model).num_classes, background)
    if arguments.head_only:
        model = head_of(model)
    with hide_exporter_warnings():
        if arguments.torchscript:
            export_torchscript(model, arguments.output, class_names, arguments.digests)
        elif arguments.aoti:
            note("compiling the package, which takes minutes")
            export_aoti(model, arguments.output, class_names=class_names, **given(arguments, "device", *_GRAPH_OPTIONS))
        else:
            options = given(arguments, *_ONNX_OPTIONS, *_TUNING_OPTIONS, *_GRAPH_OPTIONS)
            if arguments.label_classes is not None:
                options["label_classes"] = parse_label_classes(arguments.label_classes)
            export_onnx(model, arguments.output, class_names=class_names, report=say, progress=note, **options)
