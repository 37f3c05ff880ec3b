"""`roihead bench`."""

import argparse
import contextlib
import json
import sys
from pathlib import Path

from .flags import EXPORTED, add_provider, count, size
from .output import note, say

SUMMARY = "time a file on this machine, and show where the time goes"
_MAX_IMAGES = 16


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help=EXPORTED)
    parser.add_argument("images", type=Path, nargs="*", metavar="IMAGE", help="files or folders. Default: noise")
    parser.add_argument("--size", type=size, default=(720, 1280), metavar="HxW", help="of the noise (720x1280)")
    parser.add_argument("--batch", type=count, default=4, metavar="N", help="for the throughput (4)")
    parser.add_argument("--seconds", type=count, default=10, metavar="N", help="about how long to measure (10)")
    parser.add_argument("--threads", type=count, metavar="N", help="default: one for each core")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    add_provider(parser)


def run(arguments: argparse.Namespace) -> int:
    import numpy as np

    from ..data.images import ImageSet, find_images
    from ..data.pixels import as_image
    from ..evaluation.bench import measure
    from ..inference.predictor import Predictor

    with contextlib.redirect_stdout(sys.stderr):
        predictor = Predictor(arguments.file, masks="rle", provider=arguments.provider, threads=arguments.threads)
        metadata = predictor.metadata
        if arguments.images:
            found = ImageSet(find_images(arguments.images)[:_MAX_IMAGES], None, metadata.pixel_format)
            images = [as_image(pixels) for _, pixels in found]
        else:
            note("on noise a model detects little, so that its masks cost little. Give images for a true figure")
            images = [np.random.default_rng(0).random((metadata.channels, *arguments.size), np.float32)]
        if not images:
            raise ValueError("none of the images can be read")
        report = measure(predictor, images, arguments.seconds, arguments.batch)
    lines = [
        "{precision} on {provider}, with {detections:.0f} detections in an image",
        "Latency: {latency_ms:.1f} ms as a median, and 95% within {latency_95_ms:.1f} ms",
        "Throughput: {images_per_second:.1f} images a second, in batches of up to {batch_size}",
    ]
    lines = [line.format(**report) for line in lines]
    lines += [f"{share:7.1%}  {name}" for name, share in sorted(report["shares"].items(), key=lambda item: -item[1])]
    say(*(json.dumps(report, indent=2).splitlines() if arguments.json else lines))
    return 0
