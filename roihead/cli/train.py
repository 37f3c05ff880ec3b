"""`roihead train`."""

import argparse
import dataclasses
from pathlib import Path

from .flags import DATA, SOURCE, add_bands, add_config_flags, count, given

SUMMARY = "train a detector on labelled images, and export it"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="DATA", help=DATA)
    parser.add_argument("--model", metavar="MODEL", help=f"timm:NAME, {SOURCE}")
    parser.add_argument(
        "--weights", metavar="FILE", help="to start from, or none. Default: a named model's published weights"
    )
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="RUN", help="the folder to write")
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint in RUN, with its settings")
    parser.add_argument("--oriented", action="store_true", help="find rotated boxes")
    add_config_flags(parser)
    recipe = parser.add_argument_group(
        "the recipe", "What is not given follows the data and the model, and is printed."
    )
    recipe.add_argument("--steps", type=count, metavar="N")
    recipe.add_argument("--batch", type=count, metavar="N", help="images per step and process")
    recipe.add_argument("--lr", type=float, metavar="RATE", help="the highest learning rate")
    recipe.add_argument("--size", type=count, metavar="N", help="the shorter side of a resized image")
    recipe.add_argument("--tile", type=count, metavar="N", help="train on crops of this side from large images")
    recipe.add_argument("--flips", choices=["none", "horizontal", "both"])
    recipe.add_argument(
        "--rotation", type=float, metavar="DEGREES", help="the largest angle that --oriented rotates by"
    )
    recipe.add_argument("--amp", choices=["float32", "float16", "bfloat16"], help="the layers' precision")
    recipe.add_argument("--seed", type=int, metavar="N")
    add_bands(parser, description="By default they are measured.")
    parser.add_argument("--workers", type=int, metavar="N", help="processes that load images")
    parser.add_argument("--device", help="cpu, cuda or cuda:1. By default a GPU if there is one")


def run(arguments: argparse.Namespace) -> int:
    from ..training.config import TrainConfig
    from ..training.train import train

    option_names = [field.name for field in dataclasses.fields(TrainConfig)]
    train(arguments.data, arguments.output, **given(arguments, *option_names))
    return 0
