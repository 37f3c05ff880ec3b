"""`roihead bundle`: writes a model repository for Triton Inference Server."""

import argparse
from pathlib import Path

from .._hub import local_onnx
from .flags import add_bands, add_threads, add_tiles, count, given, size
from .output import note, say

SUMMARY = "write a model repository for Triton Inference Server"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="the exported model: an ONNX file, a TensorRT engine or hf://owner/name"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="FOLDER",
        help="the model repository to create, or to add the model to",
    )
    parser.add_argument("--name", help="the model's name in Triton (default: the name of FILE, without its suffix)")
    parser.add_argument(
        "--encoded",
        action="store_true",
        help="write a model for Triton's Python backend, which takes an encoded image, such as a JPEG, and returns "
        "final detections (default: a model that takes and returns the file's own tensors)",
    )
    parser.add_argument(
        "--size",
        type=size,
        metavar="HxW",
        help="without --encoded, the image size that every request must have (default: one that any image fits)",
    )
    parser.add_argument(
        "--max-batch",
        type=count,
        metavar="N",
        help="the largest batch that Triton may form (default: an engine's own limit, and otherwise 8)",
    )
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="delete an earlier model of this name (default: move it to a numbered folder)",
    )
    parser.add_argument(
        "--max-pixels",
        type=count,
        metavar="N",
        help="with --encoded, the most pixels that an image may have (default: those of 8192x8192)",
    )
    add_threads(parser)
    add_tiles(parser)
    add_bands(parser, "These need --encoded. The defaults are stored in the model.")


def run(arguments: argparse.Namespace) -> int:
    from ..export.bundle import bundle, bundle_encoded
    from ..export.triton.settings import Settings

    arguments.file = local_onnx(arguments.file)
    name = arguments.name or arguments.file.stem
    settings = given(arguments, "max_pixels", "threads", "tile", "overlap", "bands", "value_range")
    if arguments.encoded:
        if arguments.size:
            raise ValueError("with --encoded, images may have any size. Leave out --size")
        client_instructions = bundle_encoded(
            arguments.file, arguments.output, name, Settings(**settings), arguments.max_batch, arguments.overwrite, note
        )
    else:
        if settings:
            raise ValueError("--max-pixels, --threads, --tile, --overlap, --bands and --range need --encoded")
        client_instructions = bundle(
            arguments.file, arguments.output, name, arguments.size, arguments.max_batch, arguments.overwrite, note
        )
    script = arguments.output / "serve.sh"
    say(f"wrote the model {name} to {arguments.output}. {client_instructions}")
    say(f"Serve it to this machine with {script}, or to others with {script} ADDRESS")
    return 0
