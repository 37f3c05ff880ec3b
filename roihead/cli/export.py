"""`roihead export`: writes a model as an ONNX file, as TorchScript or as an AOTInductor package."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from .flags import SOURCE, WEIGHTS, add_bands, add_config_flags, add_thresholds, count, given, refuse_to_replace, size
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
    "detections_per_img",
    "proposals",
    "bands",
    "value_range",
)
_ONNX_OPTIONS = ("half", "input", "size", "batch", "threshold_inputs", "outputs", "fallback", "int8", "standard")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=SOURCE)
    parser.add_argument("--weights", metavar="FILE", help=WEIGHTS)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="the file to write")
    parser.add_argument("--classes", metavar="NAMES", help="cat,dog or a file of names, or a COCO file")
    parser.add_argument("--head-only", action="store_true", help="the RoI head alone, from features and proposals")
    file_format = parser.add_mutually_exclusive_group()
    file_format.add_argument("--torchscript", action="store_true", help="write TorchScript in place of ONNX")
    file_format.add_argument("--aoti", action="store_true", help="compile an AOTInductor package in place of ONNX")
    parser.add_argument("--device", help="what --aoti compiles for: cpu, the default, or cuda")
    add_config_flags(parser)
    limits = parser.add_argument_group("limits", "Each defaults to the model's.")
    limits.add_argument("--min-size", type=count, metavar="N", help="the shorter side of a resized image")
    limits.add_argument("--max-size", type=count, metavar="N", help="the limit on its longer side")
    add_thresholds(limits)
    limits.add_argument("--detections", dest="detections_per_img", type=count, metavar="N", help="the limit per image")
    limits.add_argument("--proposals", type=count, metavar="N", help="the limit per image, and at least --detections")
    add_bands(parser)
    # The switches here use `store_const`, so that a switch that is left out is None and `given` drops it.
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
    from ..models.sources import model_source

    _check_flags(arguments)
    source = model_source(arguments.model, arguments.ignore or (), arguments.detectron2)
    with source.imports_available():
        model, class_names = source.build(arguments.weights)
        _export(_apply_overrides(model, arguments), class_names, arguments)
    say(f"wrote {arguments.output}")
    return 0


def _check_flags(arguments: argparse.Namespace) -> None:
    model_file = arguments.model.rsplit(":", 1)[0]  # without a factory's function
    refuse_to_replace(arguments.output, arguments.weights, model_file, arguments.classes)
    if (arguments.torchscript or arguments.aoti) and given(arguments, *_ONNX_OPTIONS):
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
        _, proposals = model.rpn.max_proposals  # in training, and in inference
        if proposals < arguments.detections_per_img and arguments.proposals:
            note(f"with {proposals} proposals, no class can have more detections than that")
        elif proposals < arguments.detections_per_img:
            note(f"raising the proposals from {proposals} to {arguments.detections_per_img}")
            Overrides(proposals=arguments.detections_per_img).apply(model)
    return model


def _export(model: "Detector | RoIHead", class_names: list[str] | None, arguments: argparse.Namespace) -> None:
    from ..data.class_names import parse_class_names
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
            export_torchscript(model, arguments.output, class_names)
        elif arguments.aoti:
            export_aoti(model, arguments.output, class_names=class_names, **given(arguments, "device"))
        else:
            export_onnx(model, arguments.output, class_names=class_names, **given(arguments, *_ONNX_OPTIONS))
