"""Runs batches in a worker thread while the next one is read."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from ..structures.arrays import Array
from ..structures.detections import Detections


def stream_batches(
    frames: Iterator[Array], batch_size: int, detect: Callable[[list[Array]], list[Detections]]
) -> Iterator[Detections]:
    """Yields each frame's detections in order, while `detect` runs on the next batch in a worker thread.

    If reading a frame fails, the results of the earlier frames are yielded before the error is raised.
    """
    batches = _batches_of_one_size(frames, batch_size)
    with ThreadPoolExecutor(1, "roihead") as worker:
        running: Future[list[Detections]] | None = None
        while True:
            try:
                batch = next(batches, None)
            except Exception:
                if running:
                    yield from running.result()
                raise
            # The next batch is submitted before the previous batch's results are yielded, so the worker stays busy
            # while the caller handles them.
            previous = running
            running = worker.submit(detect, batch) if batch else None
            if previous:
                yield from previous.result()
            if running is None:
                return


def _batches_of_one_size(frames: Iterator[Array], batch_size: int) -> Iterator[list[Array]]:
    """Groups neighbours of the same shape. If reading a frame fails, an unfinished batch comes before the error."""
    batch: list[Array] = []
    try:
        for frame in frames:
            if batch and frame.shape != batch[0].shape:
                yield batch
                batch = []
            batch.append(frame)
            if len(batch) == batch_size:
                yield batch
                batch = []
    except Exception:
        if batch:
            yield batch
        raise
    if batch:
        yield batch
