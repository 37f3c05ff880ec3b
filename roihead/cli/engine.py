"""`roihead engine`: builds a TensorRT engine from an ONNX file."""

import argparse
import re
from pathlib import Path

from .flags import count, given, size
from .output import say

SUMMARY = "build a TensorRT engine"
_DEFAULT_MAX_BATCH = 4  # as in build_engine
_PROFILE_FLAGS = ("opt_batch", "max_batch", "min_size", "opt_size", "max_size", "max_proposals")


def architecture(text: str) -> int:
    """Parses a compute capability that is written as 89, 8.9 or sm_89."""
    match = re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d)", text.lower())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a compute capability, such as 89")
    return int(match[1] + match[2])


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an ONNX file from `roihead export`, or hf://owner/name")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="FILE",
        help="the engine to write. Its metadata is written to FILE.json",
    )
    parser.add_argument(
        "--arch",
        type=architecture,
        help="build with TensorRT-RTX for this compute capability, such as 89. This needs no GPU",
    )
    parser.add_argument(
        "--runtime",
        choices=["tensorrt", "tensorrt_rtx"],
        help="the library that builds the engine (default: the first of the two that is installed)",
    )
    parser.add_argument(
        "--plugins",
        choices=["cpp", "python"],
        help="which implementation of roihead's plugins to use (default: cpp if it was built, else python)",
    )
    parser.add_argument(
        "--timing-cache",
        type=Path,
        metavar="FILE",
        help="a file of kernel timings, which speeds up later builds (default: the output's name plus .timing)",
    )
    profile = parser.add_argument_group(
        "optimisation profile", "The default sizes follow from how the model resizes images."
    )
    profile.add_argument("--opt-batch", type=count, metavar="N", help="the batch size to tune for (default: 1)")
    profile.add_argument(
        "--max-batch", type=count, metavar="N", help="the largest batch that the engine accepts (default: 4)"
    )
    for name, meaning in (("min", "smallest"), ("opt", "typical"), ("max", "largest")):
        profile.add_argument(
            f"--{name}-size",
            type=size,
            metavar="HxW",
            help=f"the {meaning} size of a padded image, or of a frame if the file takes frames",
        )
    profile.add_argument(
        "--max-proposals",
        type=count,
        metavar="N",
        help="for a file exported with --head-only, the most proposals per image (default: 1000)",
    )


def run(arguments: argparse.Namespace) -> int:
    from ..export.trt.engine import build_engine
    from ..structures.metadata import sidecar_path

    options = given(arguments, "arch", "runtime", "plugins", "timing_cache", *_PROFILE_FLAGS)
    options.setdefault("timing_cache", f"{arguments.output}.timing")
    # The default for the largest batch must not be below the batch size to tune for.
    if arguments.opt_batch:
        options.setdefault("max_batch", max(arguments.opt_batch, _DEFAULT_MAX_BATCH))
    build_engine(arguments.model, arguments.output, **options)
    say(f"wrote {arguments.output} and {sidecar_path(arguments.output)}")
    return 0
