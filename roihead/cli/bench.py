"""`roihead bench`: times an exported model."""

import argparse
import contextlib
import functools
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .flags import EXPORTED, add_provider, add_threads, count, size
from .output import note, say, say_json

if TYPE_CHECKING:
    from ..structures.bands import Bands

SUMMARY = "time a file on this machine, and show where the time goes"
_MAX_IMAGES = 16  # all are held in memory, decoded


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help=EXPORTED)
    parser.add_argument(
        "images",
        type=Path,
        nargs="*",
        metavar="IMAGE",
        help="the images to time the model on: files or folders (default: one image of random noise)",
    )
    parser.add_argument(
        "--size",
        type=size,
        default=(720, 1280),
        metavar="HxW",
        help="the size of the image of noise, used if no IMAGE is given (default: 720x1280)",
    )
    parser.add_argument(
        "--batch",
        type=count,
        default=4,
        metavar="N",
        help="the batch size at which the throughput is measured (default: 4)",
    )
    parser.add_argument(
        "--seconds", type=count, default=10, metavar="N", help="roughly how many seconds to measure for (default: 10)"
    )
    add_threads(parser)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    add_provider(parser)


def run(arguments: argparse.Namespace) -> int:
    from ..evaluation.bench import measure
    from ..inference.predictor import Predictor

    open_predictor = functools.partial(
        Predictor, arguments.file, masks="rle", provider=arguments.provider, threads=arguments.threads
    )
    with contextlib.redirect_stdout(sys.stderr):  # a runtime may print, and stdout is for the report
        predictor = open_predictor()
        if predictor.metadata.tile is None:  # only the time matters, so an image of any size may be shrunk
            predictor = open_predictor(tile=0)
        images = _read_images(arguments, predictor.metadata.pixel_format)
        report = measure(predictor, images, arguments.seconds, arguments.batch)
    if arguments.json:
        say_json(report)
        return 0
    say(
        f"{report.precision} on {report.provider}, with {report.detections:.0f} detections in an image",
        f"Latency: {report.latency_ms:.1f} ms as a median, and 95% within {report.latency_95_ms:.1f} ms",
        f"Throughput: {report.images_per_second:.1f} images a second, in batches of up to {report.batch_size}",
    )
    for name, share in report.shares.items():
        say(f"{share:7.1%}  {name}")
    if report.why_no_shares:
        say(report.why_no_shares)
    return 0


def _read_images(arguments: argparse.Namespace, bands: "Bands") -> list[Any]:
    """Returns the decoded images, or one image of noise if none were given. Decoding is thus not timed."""
    import numpy as np

    from ..data.images import ArrayImage
    from ..data.images.files import find_images
    from ..data.labels.image_list import unlabelled_dataset
    from ..data.sample_reader import SampleReader, print_problem

    if not arguments.images:
        note("on noise a model detects little, so that its masks cost little. Give images for a true figure")
        return [np.random.default_rng(0).random((bands.channels, *arguments.size), np.float32)]
    samples = unlabelled_dataset(find_images(arguments.images)[:_MAX_IMAGES]).samples()
    images = [ArrayImage(image.read()) for _, image in SampleReader(bands, report=print_problem).read(samples)]
    if not images:
        raise ValueError("none of the images can be read")
    return images
