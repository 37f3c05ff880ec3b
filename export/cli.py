"""The `roihead` command: its flags, and how it ends. commands.py does the work."""

import argparse
import re
import signal
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from roihead import __version__

from . import commands
from .files import printable

_SOURCE = "a torchvision name, a config of detectron2 or MMDetection, module:factory or file.py:factory"
_WEIGHTS = "a checkpoint, or DEFAULT for torchvision's published weights"
_EXPORTED = "an ONNX file or an engine"
# Of each module that we import, the package. Another missing module may be a typo, which pip must not be sent for.
_PACKAGES = {"PIL": "pillow", "google": "protobuf", "mmengine": "mmengine-lite", "yaml": "pyyaml"}
_PACKAGES |= {
    name: name for name in ("numpy", "onnx", "onnxscript", "pycocotools", "safetensors", "torch", "torchvision", "tqdm")
}


def _size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*0*([1-9]\d*)\s*(?:[xX\N{MULTIPLICATION SIGN},]\s*0*([1-9]\d*)\s*)?", text)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not HEIGHTxWIDTH, such as 800x1344")
    return int(match[1]), int(match[2] or match[1])


def _architecture(text: str) -> int:
    match = re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d)", text.lower())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a compute capability, such as 89")
    return int(match[1] + match[2])


def _count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _fraction(text: str) -> float:
    if not re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)(e-\d+)?\s*", text) or float(text) > 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 1, such as 0.5")
    return float(text)


def _thresholds(group: "argparse._ArgumentGroup") -> None:
    group.add_argument("--score-thresh", type=_fraction, metavar="P", help="a detection's score is greater")
    group.add_argument("--nms-thresh", type=_fraction, metavar="IOU", help="the most that two of a class overlap")


def _export_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_SOURCE)
    parser.add_argument("--weights", metavar="FILE", help=_WEIGHTS)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="the file to write")
    parser.add_argument("--classes", metavar="NAMES", help="cat,dog or a file of names, or a COCO file")
    parser.add_argument("--head-only", action="store_true", help="the RoI head alone, from features and proposals")
    parser.add_argument("--torchscript", action="store_true", help="write TorchScript in place of ONNX")
    limits = parser.add_argument_group("limits", "Each defaults to the model's own.")
    limits.add_argument("--min-size", type=_count, metavar="N", help="the shorter side of a resized image")
    limits.add_argument("--max-size", type=_count, metavar="N", help="the limit on its longer side")
    _thresholds(limits)
    limits.add_argument("--detections", dest="detections_per_img", type=_count, metavar="N", help="the most per image")
    onnx = parser.add_argument_group("the ONNX file")
    onnx.add_argument("--half", action="store_const", const=True, help="layers and features in fp16")
    onnx.add_argument("--input", choices=["images", "frames"], help="frames are uint8, and the graph resizes them")
    onnx.add_argument("--size", type=_size, metavar="HxW", help="fix the input's size")
    onnx.add_argument("--batch", type=_count, metavar="N", help="fix the batch size")
    onnx.add_argument("--threshold-inputs", action="store_const", const=True, help="take both thresholds at run time")
    onnx.add_argument(
        "--outputs", nargs="+", action="extend", choices=["class_scores", "roi_features"], help="add these"
    )
    onnx.add_argument("--no-fallback", dest="fallback", action="store_const", const=False, help="need the op library")


def _engine_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an ONNX file from `roihead export`")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="FILE.json is written too")
    parser.add_argument(
        "--arch", type=_architecture, help="a compute capability to build for with TensorRT-RTX and no GPU"
    )
    parser.add_argument("--runtime", choices=["tensorrt", "tensorrt_rtx"], help="default: the first that is installed")
    parser.add_argument("--plugins", choices=["cpp", "python"], help="default: cpp, if it was built")
    profile = parser.add_argument_group("optimisation profile", "The sizes default to what the resize rule gives.")
    profile.add_argument("--opt-batch", type=_count, metavar="N", help="the batch size to tune for (default: 1)")
    profile.add_argument("--max-batch", type=_count, metavar="N", help="the largest batch (default: 4)")
    for name, meaning in (("min", "smallest"), ("opt", "usual"), ("max", "largest")):
        profile.add_argument(f"--{name}-size", type=_size, metavar="HxW", help=f"the {meaning} padded image, or frame")
    profile.add_argument("--max-proposals", type=_count, metavar="N", help="per image, for a bare head (default: 1000)")


def _run_flags(parser: argparse.ArgumentParser, images: str, coco: str) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help=_EXPORTED)
    parser.add_argument("images", type=Path, nargs=images, metavar="IMAGE", help="files, or folders of them")
    parser.add_argument("--coco", type=Path, metavar="JSON", help=coco)
    parser.add_argument("--provider", choices=["cuda", "cpu"], help="default: cuda where it is installed")


def _detect_flags(parser: argparse.ArgumentParser) -> None:
    _run_flags(parser, "+", "run the images that this file lists, and give results its ids")
    parser.add_argument("-o", "--output", type=Path, default="detections", metavar="FOLDER", help="default: detections")
    parser.add_argument("--no-pictures", action="store_true", help="write results.json alone")
    parser.add_argument("--draw-thresh", type=_fraction, default=0.5, metavar="P", help="the least score to draw (0.5)")
    _thresholds(parser.add_argument_group("for a file exported with --threshold-inputs"))


def _verify_flags(parser: argparse.ArgumentParser) -> None:
    _run_flags(parser, "*", "also compare the APs on these annotations; images default to those beside the file")
    parser.add_argument("--model", required=True, metavar="MODEL", help=f"the source: {_SOURCE}")
    parser.add_argument("--weights", metavar="FILE", help=_WEIGHTS)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    group = parser.add_argument_group("tolerances", "The defaults are wider for fp16 and on a GPU.")
    group.add_argument("--min-share", dest="share", type=_fraction, metavar="P", help="of detections that must agree")
    for name, unit in {"box": "PIXELS", "score": "P", "mask": "1-IOU", "keypoint": "PIXELS", "ap": "AP"}.items():
        group.add_argument(f"--{name}-tol", dest=name, type=float if unit == "PIXELS" else _fraction, metavar=unit)


def _bundle_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help=_EXPORTED)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FOLDER", help="the repository")
    parser.add_argument("--name", help="the model's name in Triton (default: the file's)")
    parser.add_argument("--size", type=_size, metavar="HxW", help="of every request (default: one that fits any image)")
    parser.add_argument("--max-batch", type=_count, metavar="N", help="default: the engine's, or 8")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))  # it repeats stray arguments, which may be file names from a wildcard


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="roihead", description="Deploy R-CNNs to ONNX Runtime and TensorRT.")
    parser.add_argument("--version", action="version", version=f"roihead {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for run, add_flags, summary in (
        (commands.export, _export_flags, "write a model as one ONNX file"),
        (commands.engine, _engine_flags, "build a TensorRT engine"),
        (commands.verify, _verify_flags, "check that an export gives its source's detections"),
        (commands.detect, _detect_flags, "write COCO results and pictures for images"),
        (commands.bundle, _bundle_flags, "write a model repository for Triton Inference Server"),
        (commands.info, None, "show versions, and which libraries were built"),
    ):
        subparser = subparsers.add_parser(run.__name__, help=summary, description=summary)
        subparser.set_defaults(run=run)
        if add_flags:
            add_flags(subparser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that drafts are removed then too
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: commands.note(message)
            status: int = arguments.run(arguments)
        return status
    except ModuleNotFoundError as error:
        module = (error.name or "").split(".")[0]
        commands.note(f"this needs {module}. Run pip install {_PACKAGES[module]}" if module in _PACKAGES else error)
    except (ImportError, MemoryError, OSError, RuntimeError, TypeError, ValueError) as error:
        commands.note(error)
    except KeyboardInterrupt:
        return 130
    finally:
        signal.signal(signal.SIGTERM, before)
    return 1
