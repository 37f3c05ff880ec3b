"""How much faster `detect --workers 2` is than one worker, with one thread each.

    python -m benchmarks.workers model.onnx FOLDER

Each job also runs on a tiny input, whose cost is taken off as the start-up. The clock needs two idle cores. The last
two columns come from CPU times, and hold on a busy machine too. The worst case is that no work of the command's own
process overlaps the workers'.
"""

import argparse
import contextlib
import io
import itertools
import resource
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tifffile
from PIL import Image

from roihead import cli
from roihead.data.images.files import find_images

TARGET = 1.8
TILE = 256


class Cost(NamedTuple):
    """The seconds of a job."""

    clock: float
    command_cpu: float
    workers_cpu: float


def measure(arguments: Sequence[object], workers: int) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        command = ["detect", *map(str, arguments), "--workers", str(workers), "--threads", "1", "-o", folder]
        messages = io.StringIO()
        start = _now()
        with contextlib.redirect_stdout(messages), contextlib.redirect_stderr(messages):
            status = cli.main([*command, "--provider", "cpu"])
        if status:
            raise RuntimeError(messages.getvalue())
        return _difference(_now(), start)


def compare(name: str, job: Sequence[object], tiny_job: Sequence[object]) -> str:
    """Returns the table's row for one job."""
    one, two = (_difference(measure(job, workers), measure(tiny_job, workers)) for workers in (1, 2))
    serial_share = two.command_cpu / (two.command_cpu + two.workers_cpu)
    worst = two.workers_cpu / (two.workers_cpu / 2 + two.command_cpu)
    cells = (
        f"{one.clock:.2f}",
        f"{two.clock:.2f}",
        f"{one.clock / two.clock:.2f}",
        f"{serial_share:.1%}",
        f"{worst:.2f}",
    )
    return f"| {name} | {' | '.join(cells)} |"


def write_mosaic(path: Path, images: Sequence[Path], side: int) -> None:
    """Writes a TIFF of `side` by `side` images, each resized to a tile."""
    tiles = (np.asarray(Image.open(image).convert("RGB").resize((TILE, TILE))) for image in itertools.cycle(images))
    shape = side * TILE, side * TILE, 3
    tifffile.imwrite(path, itertools.islice(tiles, side**2), shape=shape, dtype="uint8", tile=(TILE, TILE))


def _now() -> Cost:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return Cost(time.perf_counter(), time.process_time(), children.ru_utime + children.ru_stime)


def _difference(first: Cost, second: Cost) -> Cost:
    return Cost(*(a - b for a, b in zip(first, second, strict=True)))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("folder", type=Path, help="of images, which are repeated as needed")
    parser.add_argument("--images", type=int, default=60, help="how many to run")
    parser.add_argument("--mosaic", type=int, default=8, help="the side of the tiled image in images, or 0 for none")
    arguments = parser.parse_args(argv)
    sources = find_images([arguments.folder])

    print(f"| Job | One worker, s | Two, s | Speed-up (target {TARGET}) | Serial share of the CPU time | Worst case |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        copies = zip(range(arguments.images + 2), itertools.cycle(sources))
        images = [shutil.copy(source, Path(folder, f"{index}{source.suffix}")) for index, source in copies]
        whole = [arguments.model, "--tile", 0]
        tiny_job = [*whole, *images[:2]]
        measure(tiny_job, 1)  # so that no figure includes this process's imports
        print(compare(f"{arguments.images} images, with pictures", [*whole, *images], tiny_job), flush=True)
        if arguments.mosaic:
            scene, tiny_scene = Path(folder, "scene.tif"), Path(folder, "tiny.tif")
            write_mosaic(scene, sources, arguments.mosaic)
            write_mosaic(tiny_scene, sources, 1)
            tiled = [arguments.model, "--tile", TILE, "--no-pictures"]
            name = f"One image of {arguments.mosaic * TILE:,} pixels squared, in tiles"
            print(compare(name, [*tiled, scene], [*tiled, tiny_scene]))


if __name__ == "__main__":
    main()
