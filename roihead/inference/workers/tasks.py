"""What runs in a worker: it opens a job's model once, and then detects in images and in tiles."""

import contextlib
import copy
import dataclasses
import hashlib
import os
import pickle
import socket
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple

from ..._files import remove_dead_drafts
from ..._hub import on_this_machine
from ...data.images import ImageSource
from ...data.sample_reader import SampleReader, cause_of
from ...structures.dataset import Sample
from ...structures.detections import Detections
from ..options import PredictorOptions, thread_count
from ..predictor import Predictor
from .pool import T, WorkerError

# The contents of an image's output files by their writers' names, or else why each could not be made.
Files = Mapping[str, bytes | Exception]
Renderer = Callable[[ImageSource, Detections], Files]


@dataclass(frozen=True)
class Job:
    """What every worker needs for one job.

    Attributes:
        id: tells this job from others that use the same cluster.
        options: those of each worker's `Predictor`.
        model_digest: the model file's, by which a worker knows that it sees the same one.
        folder: the command's working folder, from which relative paths start.
        reader: the command's, with what its check of the images' range has learnt.
        render: makes an image's output files.
    """

    id: str
    options: PredictorOptions
    model_digest: str
    folder: str
    reader: SampleReader
    render: Renderer | None


class ImageFile(NamedTuple):
    """An image, and the size of its file as the command sees it."""

    sample: Sample
    file_size: int | None


class UnreadableError(Exception):
    """Raised where a worker cannot open an image. Either the image is damaged, or the worker lacks access to it."""


class Reply(NamedTuple):
    """A task's result or its error, with the warnings that the command is to give."""

    result: Any
    error: Exception | None
    warnings: list[tuple[str, type[Warning]]]
    provider: str


class Worker:
    """One job's model in one process."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._last_image: tuple[ImageFile, ImageSource] | None = None
        self._given_path = ""  # of the latest image
        path = job.options.path
        try:
            path = on_this_machine(path)
            if digest_of(path) != job.model_digest:
                raise ValueError("its file of that name has other contents. Copy the same model to every machine")
            options = dataclasses.replace(job.options, path=path, threads=job.options.threads or _default_threads())
            with warnings.catch_warnings(record=True):  # the command gave these when it opened the file itself
                self.predictor = Predictor(**vars(options))
        except Exception as error:
            raise WorkerError(f"a worker on {socket.gethostname()} cannot use {path}: {cause_of(error)}") from None
        remove_dead_drafts(Path(tempfile.gettempdir()))  # those of a worker that was killed while it made a file

    def start(self) -> None:
        """A task that only has the worker open the model."""

    def detect_image(self, file: ImageFile) -> tuple[tuple[int, int], Detections, Files | None]:
        """Returns an image's size, its detections and its output files."""
        image = self._open(file)
        # A copy has given no warning yet. Images come in any order, so only the command knows which is the first.
        detections = copy.copy(self.predictor)(image)
        return image.size, detections, self.job.render(image, detections) if self.job.render else None

    def detect_tiles(self, file: ImageFile, tiles: Sequence[int]) -> dict[int, Detections]:
        """Runs one batch of an image's tiles. The image stays open for the next batch."""
        if self._last_image is None or self._last_image[0] != file:
            image = self._open(file)
            self._last_image = file, image
        return self.predictor.detect_some_tiles(self._last_image[1], tiles)

    def paste(self, paste: Callable[[Detections], Detections], chunk: Detections) -> Detections:
        """Pastes some of a tiled image's masks, which would otherwise be most of the command's own work."""
        return paste(chunk)

    def as_given(self, message: str) -> str:
        """Returns a message in which the latest image's path is as the user gave it."""
        return message.replace(self._path_here(), self._given_path) if self._given_path else message

    def _path_here(self) -> str:
        """Returns the latest image's path for this process, whose working folder may not be the command's."""
        return self._given_path if os.getcwd() == self.job.folder else str(Path(self.job.folder, self._given_path))

    def _open(self, file: ImageFile) -> ImageSource:
        self._last_image = None  # so that two large images are never held at once
        self._given_path = file.sample.path
        path = self._path_here()
        problems: list[str] = []
        self.job.reader.report = problems.append
        self.job.reader.failed.clear()
        image = self.job.reader.open(file.sample._replace(path=path))
        if image is not None and file_size(path) == file.file_size:
            return image
        cause = problems[0].removeprefix(f"skipped {path}: ") if problems else "its file of that name has another size"
        raise UnreadableError(f"a worker on {socket.gethostname()} cannot read {path}: {cause}")


_lock = threading.Lock()  # a Dask worker has several threads, which would catch each other's warnings
_worker: Worker | None = None  # only the latest job's is kept, which bounds the memory of a long-lived process


@dataclass(frozen=True)
class WorkerTask(Generic[T]):
    """A call of a method of `Worker`, in whichever process it is sent to. The job comes pickled, once for all tasks."""

    job_id: str
    job: bytes
    method: Callable[..., T]
    arguments: tuple[Any, ...]

    def __call__(self) -> Reply:
        global _worker
        with _lock:
            if _worker is None or _worker.job.id != self.job_id:
                _worker = None  # frees the old model first
                _worker = Worker(self._unpickle_job())
            result, error = None, None
            with warnings.catch_warnings(record=True) as caught:
                try:
                    result = self.method(_worker, *self.arguments)
                except Exception as raised:
                    error = portable(raised)
            messages = [(_worker.as_given(str(warning.message)), warning.category) for warning in caught]
            return Reply(result, error, messages, _worker.predictor.provider)

    def _unpickle_job(self) -> Job:
        try:
            job: Job = pickle.loads(self.job)
        except (ImportError, AttributeError) as error:
            raise WorkerError(f"a worker on {socket.gethostname()} lacks code that this job uses: {error}") from None
        return job


def portable(error: Exception) -> Exception:
    """Returns a copy of an error that can be sent to another process. Not every library's errors can."""
    try:
        clone: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(cause_of(error))
    return clone


def digest_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def file_size(path: str) -> int | None:
    """Returns a file's size, or None for an image that has no file of its own."""
    try:
        return os.path.getsize(path)
    except OSError:
        return None


def _default_threads() -> int | None:
    """Returns as many threads as this Dask worker was started with."""
    if "distributed" in sys.modules:
        with contextlib.suppress(ValueError):  # this process is no Dask worker
            return int(sys.modules["distributed"].get_worker().state.nthreads)
    return thread_count(None)
