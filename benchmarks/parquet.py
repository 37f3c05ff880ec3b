"""The time and the memory of `--save parquet`, on synthetic results: python -m benchmarks.parquet 1000000"""

import argparse
import resource
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from roihead.data.writers import WRITERS, ImageResult, SummaryWriter, WriterSettings
from roihead.structures import Detections
from roihead.structures.dataset import Category

OBJECTS_PER_IMAGE = 10


def synthetic_results(count: int) -> Iterator[ImageResult]:
    random = np.random.default_rng(0)
    labels = np.arange(OBJECTS_PER_IMAGE) % 2
    for index in range(count):
        values = random.random((OBJECTS_PER_IMAGE, 5), np.float32)
        detections = Detections({"boxes": 1000 * values[:, :4], "labels": labels, "scores": values[:, 4]})
        yield ImageResult(Path(f"images/{index:07}.jpg"), index, str(index), detections)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=int)
    images = parser.parse_args().images
    writer = WRITERS["parquet"](WriterSettings({0: Category(1, "cat"), 1: Category(2, "dog")}, min_score=0))
    assert isinstance(writer, SummaryWriter)
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        writer.write(Path(folder), synthetic_results(images))
        seconds = time.process_time() - start
        size = Path(folder, "objects.parquet").stat().st_size / 2**20
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    print(f"{images:,} images: {seconds:.1f} s of CPU time, a file of {size:.0f} MiB, peak memory {memory:.0f} MiB")


if __name__ == "__main__":
    main()
