"""The flags with which `detect` and `eval` share out their work."""

import argparse

from .flags import count


def add_workers(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("many cores and many machines", "Each worker gets --threads threads.")
    group.add_argument(
        "--workers",
        type=count,
        metavar="N",
        help="share the images and their tiles among N processes, which share the cores and the GPUs. "
        "With --scheduler, wait for N workers",
    )
    group.add_argument(
        "--scheduler", metavar="ADDRESS", help="use the workers of this Dask scheduler, such as tcp://127.0.0.1:8786"
    )
