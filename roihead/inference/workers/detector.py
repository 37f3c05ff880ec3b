"""Shares a job's images and tiles among workers, and returns their results in order."""

import collections
import copy
import dataclasses
import os
import pickle
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from tqdm import tqdm

from ...data.images import ImageError, ImageSource
from ...data.sample_reader import SampleReader, print_problem
from ...structures.dataset import UNKNOWN_SIZE, Sample
from ...structures.detections import Detections
from ..input_checks import size_of
from ..predictor import Predictor
from ..tiles import Grid, TileLog, tile_batches
from ..user_warnings import ShrunkImageWarning, warn_user
from .cluster import ClusterPool
from .local import LocalPool
from .pool import KilledWorkersError, Pool, T, WorkerError
from .tasks import Files, ImageFile, Job, Renderer, Reply, UnreadableError, Worker, WorkerTask, digest_of, file_size

MAX_WORKERS_PER_CORE = 8
_TASKS_PER_WORKER = 4  # that are queued, running, or finished ahead of their turn
_MAX_TILES_IN_A_TASK = 64  # an image with more is shared out, even if there are other images for every worker

_Paste = Callable[[Detections], Detections]


class DetectedImage(NamedTuple):
    """An image's results. It has the open `image` if this process ran or merged it, and else any `files`."""

    sample: Sample  # with its size
    detections: Detections
    image: ImageSource | None = None
    files: Files | None = None


class ImageDetector:
    """Runs a predictor on a job's images. Use it in a `with` block, at whose end any workers stop.

    Args:
        predictor: runs the images, unless there are workers. Each worker opens its file with the same options.
        reader: opens the images, and reports and records those that are left out.
        workers: how many processes to start. With `scheduler`, how many of its workers to wait for.
        scheduler: the address of a Dask scheduler, whose workers run the images.
        render: makes an image's output files in the worker that ran it.
        skipped_errors: the errors that cost only their image. Any other stops the job.
    """

    def __init__(
        self,
        predictor: Predictor,
        reader: SampleReader,
        workers: int | None = None,
        scheduler: str | None = None,
        render: Renderer | None = None,
        skipped_errors: tuple[type[Exception], ...] = (ImageError,),
    ) -> None:
        max_workers = MAX_WORKERS_PER_CORE * _cores()
        if workers is not None and workers < 1:
            raise ValueError(f"workers must be at least 1, not {workers}")
        if workers is not None and scheduler is None and workers > max_workers:
            raise ValueError(
                f"the limit is {max_workers} workers, or {MAX_WORKERS_PER_CORE} for each of this machine's cores"
            )
        if scheduler is not None and not scheduler.strip():  # Dask would start a cluster of its own, with a dashboard
            raise ValueError("the scheduler's address is empty. Give one such as tcp://127.0.0.1:8786")
        self._predictor = predictor
        self._reader = reader
        self._workers = workers
        self._scheduler = scheduler
        self._render = render
        self._skipped_errors: tuple[type[Exception], ...] = (*skipped_errors, KilledWorkersError)
        self._pool: Pool | None = None
        self._providers = {predictor.provider}
        self._has_warned_of_shrinking = False

    def __enter__(self) -> "ImageDetector":
        return self

    def __exit__(self, *error: object) -> None:
        if self._pool:
            self._pool.close()
            self._pool = None

    def run(
        self, samples: Sequence[Sample], tile_log: Callable[[Sample], TileLog] = lambda sample: TileLog()
    ) -> Iterator[DetectedImage]:
        """Yields each image's results in order. `tile_log` makes the log of an image that this process merges."""
        if samples and self._pool is None and (self._workers or self._scheduler):
            self._start_workers(len(samples))
        started = self._ahead((sample, self._submit_image(sample, len(samples))) for sample in samples)
        # To tqdm, `disable=None` means that the bar is shown only on a terminal.
        for sample, future in tqdm(started, total=len(samples), unit="image", disable=None, leave=False):
            try:
                result = self._receive_image(sample, future) if future else self._run_here(sample, tile_log)
            except UnreadableError as error:
                # If the image is at fault, opening it here reports that in the words of a job without workers.
                if not future or self._reader.open(sample) is not None:
                    raise WorkerError(f"{error}. Every worker needs the same images at the same path") from None
            except self._skipped_errors as error:
                if isinstance(error, KilledWorkersError):
                    self._check_workers(1)
                self._reader.skip(sample.path, error)
            else:
                if result:
                    yield result

    def _start_workers(self, image_count: int) -> None:
        options = self._predictor.options
        if self._scheduler:
            self._pool = ClusterPool(self._scheduler, self._workers or 1)
        else:
            assert self._workers is not None
            size = self._workers if self._predictor.metadata.tile else min(self._workers, image_count)
            options = dataclasses.replace(options, threads=options.threads or max(_cores() // size, 1))
            self._pool = LocalPool(size, uses_gpus=self._predictor.provider != "cpu")
        reader = copy.copy(self._reader)
        reader.report = print_problem
        reader.failed = set()
        job = Job(uuid.uuid4().hex, options, digest_of(options.path), os.getcwd(), reader, self._render)
        self._job_id = job.id
        self._job = pickle.dumps(job)
        self._check_workers(self._pool.size)

    def _check_workers(self, count: int) -> None:
        """Has workers open the model, so that no image takes the blame for a worker that cannot."""
        try:
            for future in [self._submit(Worker.start) for _ in range(count)]:
                self._receive(future)
        except KilledWorkersError:
            raise WorkerError("the workers die as they open the model. Give fewer --workers, or more memory") from None

    def _ahead(self, tasks: Iterable[T]) -> Iterator[T]:
        """Yields tasks in order, and draws later ones early, so that each worker has a few and no more."""
        started: collections.deque[T] = collections.deque()
        for task in tasks:
            started.append(task)
            while started and (self._pool is None or len(started) >= _TASKS_PER_WORKER * self._pool.size):
                yield started.popleft()
        while started:
            yield started.popleft()

    def _submit_image(self, sample: Sample, image_count: int) -> Future[Reply] | None:
        """Sends a whole image to a worker, unless there are none or its tiles are to be shared out."""
        if self._pool is None:
            return None
        if self._predictor.metadata.tile and self._is_worth_sharing(sample, image_count):
            return None
        return self._submit(Worker.detect_image, _file_of(sample))

    def _is_worth_sharing(self, sample: Sample, image_count: int) -> bool:
        """Tells whether to share out an image's tiles. That leaves their merge, and the drawing, to this process."""
        assert self._pool is not None
        size = size_of(sample)
        if size == UNKNOWN_SIZE:
            return True
        try:
            tiles = len(self._grid(size))
        except ValueError:  # it has too many, which is reported when its turn comes
            return True
        has_enough_images = image_count >= _TASKS_PER_WORKER * self._pool.size
        return tiles > (_MAX_TILES_IN_A_TASK if has_enough_images else self._predictor.tile_batch_size)

    def _receive_image(self, sample: Sample, future: Future[Reply]) -> DetectedImage:
        size, detections, files = self._receive(future)
        return DetectedImage(sample._replace(size=size), detections, files=files)

    def _run_here(self, sample: Sample, tile_log: Callable[[Sample], TileLog]) -> DetectedImage | None:
        """Opens an image in this process and detects in it, with any workers' help for its tiles."""
        image = self._reader.open(sample)
        if image is None:
            return None
        if self._predictor.metadata.tile:
            log = tile_log(sample)
            if self._pool:
                log = self._share_tiles(sample, image, log)
            detections = self._predictor.detect_tiled(image, log=log)
        else:
            detections = self._predictor(image)
        return DetectedImage(sample._replace(size=image.size), detections, image)

    def _share_tiles(self, sample: Sample, image: ImageSource, log: TileLog) -> TileLog:
        """Has the workers run the tiles that a log lacks, and returns a log that is ready for the merge."""
        file = _file_of(sample)
        batches = tile_batches(log.remaining(len(self._grid(image.size))), self._predictor.tile_batch_size)
        for future in self._ahead(self._submit(Worker.detect_tiles, file, tiles) for tiles in batches):
            for tile, detections in self._receive(future).items():
                log.add(tile, detections)
        return _SharedTileLog(log, self._share_pasting)

    def _share_pasting(self, paste: _Paste, chunks: Iterable[Detections]) -> Iterable[Detections]:
        return map(self._receive, self._ahead(self._submit(Worker.paste, paste, chunk) for chunk in chunks))

    def _grid(self, size: tuple[int, int]) -> Grid:
        return Grid(size, self._predictor.metadata.tile or 0, self._predictor.options.overlap)

    def _submit(self, method: Callable[..., Any], *arguments: Any) -> Future[Reply]:
        assert self._pool is not None
        return self._pool.submit(WorkerTask(self._job_id, self._job, method, arguments))

    def _receive(self, future: Future[Reply]) -> Any:
        """Waits for a task, gives its warnings, and returns its result or raises its error."""
        assert self._pool is not None
        reply = self._pool.result(future)
        if reply.provider not in self._providers:
            self._providers.add(reply.provider)
            print_problem(f"a worker runs on the provider {reply.provider}. To require one, give --provider")
        for message, category in reply.warnings:
            if category is ShrunkImageWarning:
                if self._has_warned_of_shrinking:
                    continue
                self._has_warned_of_shrinking = True
            warn_user(message, category)
        if reply.error:
            raise reply.error
        return reply.result


class _SharedTileLog(TileLog):
    """The tiles that workers have run, of which any that is missing is blank. Workers paste the masks too."""

    def __init__(self, log: TileLog, share: Callable[[_Paste, Iterable[Detections]], Iterable[Detections]]) -> None:
        self.finished = log.finished
        self._share = share

    def remaining(self, count: int) -> Iterable[int]:
        return ()

    def map(self, paste: _Paste, chunks: Iterable[Detections]) -> Iterable[Detections]:
        return self._share(paste, chunks)


def _file_of(sample: Sample) -> ImageFile:
    return ImageFile(sample._replace(annotations=[]), file_size(sample.path))


def _cores() -> int:
    return len(os.sched_getaffinity(0))
