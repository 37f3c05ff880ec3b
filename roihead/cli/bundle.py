"""`roihead bundle`: writes a model repository for Triton Inference Server."""

import argparse
from pathlib import Path

from .flags import EXPORTED, count, size
from .output import say

SUMMARY = "write a model repository for Triton Inference Server"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help=EXPORTED)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FOLDER", help="the repository")
    parser.add_argument("--name", help="the model's name in Triton (default: the file's)")
    parser.add_argument("--size", type=size, metavar="HxW", help="of every request (default: one that fits any image)")
    parser.add_argument("--max-batch", type=count, metavar="N", help="default: the engine's, or 8")


def run(arguments: argparse.Namespace) -> int:
    from ..export.bundle import bundle

    name = arguments.name or arguments.file.stem
    client_instructions = bundle(arguments.file, arguments.output, name, arguments.size, arguments.max_batch)
    say(f"wrote the model {name} to {arguments.output}. {client_instructions}")
    say(f"Serve it with {arguments.output / 'serve.sh'}")
    return 0
