"""Latency and throughput of an encoded bundle on the real tritonserver, beside `Predictor` in one process.

    python -m benchmarks.triton model.onnx images/

Each client is a thread with its own gRPC connection on loopback, and sends its next image when a reply has come. Every
reply is compared with the detections that `Predictor` gives for that image alone.
"""

import argparse
import itertools
import json
import runpy
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from roihead.export.bundle import bundle_encoded
from roihead.export.triton.settings import Settings
from roihead.inference.predictor import Predictor
from roihead.structures import Detections

from .paths import SUPPORT

MAX_IMAGES = 16
CLIENT_COUNTS = (1, 8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="an ONNX file")
    parser.add_argument("images", type=Path, help=f"a folder of images, of which the first {MAX_IMAGES} are sent")
    parser.add_argument("--seconds", type=float, default=10, help="how long each row is measured")
    parser.add_argument("--threads", type=int, help="the model's CPU threads")
    arguments = parser.parse_args()

    images = [path.read_bytes() for path in sorted(arguments.images.iterdir())[:MAX_IMAGES]]
    predictor = Predictor(arguments.model, masks="rle", threads=arguments.threads)
    expected = [predictor(image) for image in images]
    print("| Route | Clients | Requests | Median, ms | 95th percentile, ms | Images/s | Mean batch |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    _, columns = _measure([predictor], images, arguments.seconds)
    print(f"| `Predictor` | {columns} | 1.0 |", flush=True)

    support = runpy.run_path(str(SUPPORT / "triton_server.py"))
    with tempfile.TemporaryDirectory() as folder:
        repository = Path(folder, "repository")
        bundle_encoded(arguments.model, repository, "model", Settings(threads=arguments.threads), max_batch=None)
        with support["serve"](repository, Path(folder, "log")) as server:

            def connect() -> Callable[[bytes], Any]:
                client = server.client()
                support["detect"](client, "model", images[0])  # connects, and warms the model up
                return lambda image: support["detect"](client, "model", image)

            for client_count in CLIENT_COUNTS:
                clients = [connect() for _ in range(client_count)]
                before = server.counts("model")
                replies, columns = _measure(clients, images, arguments.seconds)
                requests, batches = server.counts("model") - before
                for index, outputs in replies:
                    _check(outputs, expected[index])
                print(f"| Triton | {columns} | {requests / batches:.1f} |", flush=True)


def _measure(
    clients: list[Callable[[bytes], Any]], images: list[bytes], seconds: float
) -> tuple[list[tuple[int, Any]], str]:
    """Runs all clients at once. Returns each reply with its image's index, and the table's columns of figures."""
    indices = itertools.cycle(range(len(images)))
    replies: list[tuple[int, Any]] = []
    latencies: list[float] = []

    def send(client: Callable[[bytes], Any]) -> None:
        while (sent := time.perf_counter()) < start + seconds:
            index = next(indices)
            replies.append((index, client(images[index])))
            latencies.append(time.perf_counter() - sent)

    start = time.perf_counter()
    with ThreadPoolExecutor(len(clients)) as pool:
        list(pool.map(send, clients))
    rate = len(replies) / (time.perf_counter() - start)
    median, slow = 1000 * np.percentile(latencies, [50, 95])
    return replies, f"{len(clients)} | {len(replies)} | {median:.0f} | {slow:.0f} | {rate:.1f}"


def _check(outputs: dict[str, Any], detections: Detections) -> None:
    np.testing.assert_array_equal(outputs["labels"], detections.labels)
    np.testing.assert_allclose(outputs["boxes"], detections.boxes, atol=0.01)
    np.testing.assert_allclose(outputs["scores"], detections.scores, atol=1e-4)
    for text, rle in zip(outputs.get("masks", ()), detections.get("masks", ()), strict=True):
        masks = [json.loads(text), rle]
        differing_pixels = coco_mask.area(coco_mask.merge(masks)) - coco_mask.area(
            coco_mask.merge(masks, intersect=True)
        )
        np.testing.assert_allclose(differing_pixels, 0, atol=2)


if __name__ == "__main__":
    main()
