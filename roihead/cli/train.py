"""`roihead train`: trains a detector on labelled images, and exports it."""

import argparse
import dataclasses
from pathlib import Path

from .flags import (
    DATA,
    SOURCE,
    add_attributes,
    add_bands,
    add_config_flags,
    add_label_flags,
    add_nms_across_classes,
    count,
    given,
    label_options,
    non_negative,
)

SUMMARY = "train a detector on labelled images, and export it"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="DATA", help=f"the images to train on: {DATA}")
    parser.add_argument(
        "--model", metavar="MODEL", help=f"the model to train: nano, small, medium, timm:NAME, {SOURCE}"
    )
    parser.add_argument(
        "--weights",
        metavar="FILE",
        help="a checkpoint to start from, or the word `none` for random weights (default: the published weights, if "
        "--model is a name)",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="RUN",
        help="the folder to write the checkpoint and the exported model to",
    )
    parser.add_argument(
        "--resume", action="store_true", help="continue from the checkpoint in RUN, with that run's settings"
    )
    parser.add_argument("--oriented", action="store_true", help="train a detector of rotated boxes")
    parser.add_argument(
        "--include-trained", action="store_true", help="validate also on images that the model trains on"
    )
    parser.add_argument("--prefix", metavar="NAME", help="the model to start from, if the checkpoint holds several")
    add_attributes(parser)
    add_nms_across_classes(parser)
    add_label_flags(parser)
    add_config_flags(parser)
    recipe = parser.add_argument_group(
        "the recipe", "A setting that you leave out is chosen to suit the data and the model. The choices are printed."
    )
    recipe.add_argument(
        "--steps",
        type=count,
        metavar="N",
        help="the number of optimiser steps (default: 8 epochs and at least 800 steps for nano, small and medium, and "
        "12 epochs and at least 1,000 steps for other models)",
    )
    recipe.add_argument(
        "--minutes",
        type=float,
        metavar="N",
        help="choose the number of steps so that the run takes about N minutes, with its validations and its export",
    )
    recipe.add_argument(
        "--patience",
        type=count,
        metavar="N",
        help="stop early after N validations in a row with no higher AP. A run has ten",
    )
    recipe.add_argument(
        "--freeze", choices=["backbone"], help="keep the backbone's weights as they are, and train the rest"
    )
    recipe.add_argument(
        "--batch",
        type=count,
        metavar="N",
        help="the number of images per step, in each process (default: 2, or on a GPU as many as suit its memory and "
        "the data)",
    )
    recipe.add_argument("--lr", type=float, metavar="RATE", help="the highest learning rate")
    recipe.add_argument(
        "--size", type=count, metavar="N", help="resize each image so that its shorter side has N pixels"
    )
    recipe.add_argument(
        "--tile",
        type=int,
        metavar="N",
        help="train on crops of N by N pixels, or 0 for whole images (default: tiles for large images with small "
        "objects)",
    )
    recipe.add_argument(
        "--augment",
        type=non_negative,
        metavar="STRENGTH",
        help="how much the images' sizes and colours vary, from 0 to 3. 0 also turns off the default flips and "
        "rotation (default: 1)",
    )
    recipe.add_argument(
        "--flips",
        choices=["none", "horizontal", "both"],
        help="flip images at random: never, horizontally, or both horizontally and vertically",
    )
    recipe.add_argument(
        "--rotation",
        type=float,
        metavar="DEGREES",
        help="with --oriented, the largest angle by which images are rotated at random",
    )
    recipe.add_argument(
        "--amp",
        choices=["float32", "float16", "bfloat16"],
        help="float16 or bfloat16 for mixed precision, or float32 for full precision (default: bfloat16 where the "
        "device has it)",
    )
    recipe.add_argument(
        "--seed",
        type=int,
        metavar="N",
        help="the seed for the random weights, the order of the images and their augmentation (default: 0)",
    )
    add_bands(parser, description="By default, the bands and the range are chosen by measuring the training images.")
    parser.add_argument(
        "--workers", type=int, metavar="N", help="the number of processes that load images (default: to suit the cores)"
    )
    parser.add_argument(
        "--device", help="the device to train on, such as cpu, cuda or cuda:1 (default: a GPU if there is one)"
    )
    parser.add_argument(
        "--tensorboard",
        action=argparse.BooleanOptionalAction,
        help="log losses, APs and pictures to RUN/tensorboard (default: if TensorBoard is installed)",
    )


def run(arguments: argparse.Namespace) -> int:
    from ..training.config import TrainConfig
    from ..training.train import train

    option_names = [field.name for field in dataclasses.fields(TrainConfig) if field.name in arguments]
    options = given(arguments, *option_names) | dataclasses.asdict(label_options(arguments))
    train(arguments.data, arguments.output, **options)
    return 0
