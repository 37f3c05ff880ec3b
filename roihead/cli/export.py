"""`roihead export`."""

import argparse
from pathlib import Path

from .flags import SOURCE, WEIGHTS, add_bands, add_config_flags, add_thresholds, count, given, refuse_to_replace, size
from .output import note, say

SUMMARY = "write a model as one ONNX file"
_ONNX_OPTIONS = ("half", "input", "size", "batch", "threshold_inputs", "outputs", "fallback", "int8", "standard")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=SOURCE)
    parser.add_argument("--weights", metavar="FILE", help=WEIGHTS)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="the file to write")
    parser.add_argument("--classes", metavar="NAMES", help="cat,dog or a file of names, or a COCO file")
    parser.add_argument("--head-only", action="store_true", help="the RoI head alone, from features and proposals")
    other = parser.add_mutually_exclusive_group()
    other.add_argument("--torchscript", action="store_true", help="write TorchScript in place of ONNX")
    other.add_argument("--aoti", action="store_true", help="compile an AOTInductor package in place of ONNX")
    parser.add_argument("--device", help="what --aoti compiles for: cpu, the default, or cuda")
    add_config_flags(parser)
    limits = parser.add_argument_group("limits", "Each defaults to the model's own.")
    limits.add_argument("--min-size", type=count, metavar="N", help="the shorter side of a resized image")
    limits.add_argument("--max-size", type=count, metavar="N", help="the limit on its longer side")
    add_thresholds(limits)
    limits.add_argument("--detections", dest="detections_per_img", type=count, metavar="N", help="the most per image")
    limits.add_argument("--proposals", type=count, metavar="N", help="the most per image, and at least --detections")
    add_bands(parser)
    onnx = parser.add_argument_group("the ONNX file")
    onnx.add_argument("--half", action="store_const", const=True, help="layers and features in fp16")
    onnx.add_argument("--int8", type=Path, metavar="IMAGES", help="8-bit layers, calibrated on this folder")
    onnx.add_argument("--standard", action="store_const", const=True, help="standard ONNX alone, as for OpenVINO")
    onnx.add_argument("--input", choices=["images", "frames"], help="frames are uint8, and the graph resizes them")
    onnx.add_argument("--size", type=size, metavar="HxW", help="fix the input's size")
    onnx.add_argument("--batch", type=count, metavar="N", help="fix the batch size")
    onnx.add_argument("--threshold-inputs", action="store_const", const=True, help="take both thresholds at run time")
    onnx.add_argument(
        "--outputs", nargs="+", action="extend", choices=["class_scores", "roi_features"], help="add these"
    )
    onnx.add_argument("--no-fallback", dest="fallback", action="store_const", const=False, help="need the op library")


def run(arguments: argparse.Namespace) -> int:
    from ..models.sources import neighbours_of

    with neighbours_of(arguments.model):
        return _export(arguments)


def _export(arguments: argparse.Namespace) -> int:
    from ..data.class_names import parse_class_names
    from ..detector import Detector, head_of
    from ..export.graph.aoti import export_aoti
    from ..export.graph.inputs import describe
    from ..export.graph.onnx_file import export_onnx, quietly
    from ..export.graph.torchscript import export_torchscript
    from ..models.overrides import Overrides
    from ..models.sources import read_source

    refuse_to_replace(arguments.output, arguments.weights, arguments.model.rsplit(":", 1)[0], arguments.classes)
    options = given(arguments, *_ONNX_OPTIONS)
    if (arguments.torchscript or arguments.aoti) and options:
        raise ValueError(f"--{'aoti' if arguments.aoti else 'torchscript'} takes none of the flags for the ONNX file")
    if arguments.device and not arguments.aoti:
        raise ValueError("--device is for --aoti. Any other file runs on any device")
    if arguments.head_only and given(arguments, "min_size", "max_size"):
        raise ValueError("a head resizes nothing, so --head-only takes neither --min-size nor --max-size")
    source, names = read_source(arguments.model, arguments.weights, **given(arguments, "ignore", "detectron2"))
    limits = given(arguments, "min_size", "max_size", "score_thresh", "nms_thresh", "detections_per_img")
    model = Overrides(**limits, **given(arguments, "proposals", "bands", "value_range")).apply(source)
    if isinstance(model, Detector) and (arguments.detections_per_img or 0) > model.rpn.max_proposals[1]:
        if arguments.proposals:
            note(f"with {arguments.proposals} proposals, no class can have more detections than that")
        else:
            note(f"raising the proposals from {model.rpn.max_proposals[1]} to {arguments.detections_per_img}")
            Overrides(proposals=arguments.detections_per_img).apply(model)
    if arguments.classes is not None:
        names = parse_class_names(arguments.classes, head_of(model).num_classes, describe(model, None).background)
    if arguments.head_only:
        model = head_of(model)
    with quietly():
        if arguments.torchscript:
            export_torchscript(model, arguments.output, names)
        elif arguments.aoti:
            export_aoti(model, arguments.output, class_names=names, **given(arguments, "device"))
        else:
            export_onnx(model, arguments.output, class_names=names, **options)
    say(f"wrote {arguments.output}")
    return 0
