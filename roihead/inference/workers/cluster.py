"""The workers of a Dask cluster. This process only connects to the scheduler, and listens on no port."""

import asyncio
import concurrent.futures
import logging
import pickle
import time
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Any

from ... import __version__
from ...data.sample_reader import print_problem
from .pool import KilledWorkersError, Pool, T, Task, WorkerError

MAX_WAIT_SECONDS = 60.0  # for workers to join a cluster that lacks them
_CONNECT_SECONDS = 10
_CHECK_SECONDS = 2.0  # between two counts of the workers


class ClusterPool(Pool):
    """Connects to the scheduler at `address`, and waits until it has `min_workers`."""

    def __init__(self, address: str, min_workers: int = 1) -> None:
        import distributed

        connect: Any = distributed.Client
        self._address = address
        try:
            self._client = connect(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise WorkerError(f"cannot reach a Dask scheduler at {address}: {error}") from error
        # Dask logs each result that it computes again, and tracebacks for a lost scheduler. We report what matters.
        self._log_levels = {name: logging.getLogger(name).level for name in ("distributed", "distributed.client")}
        for name in self._log_levels:
            logging.getLogger(name).setLevel(logging.CRITICAL)
        self._killed_worker: type[Exception] = distributed.KilledWorker
        self._tasks: weakref.WeakKeyDictionary[Future[Any], Task] = weakref.WeakKeyDictionary()
        self._size = 0
        self._counted_at = 0.0
        try:
            self._wait_for_workers(min_workers)
        except BaseException:
            self.close()
            raise

    @property
    def size(self) -> int:
        if time.monotonic() - self._counted_at > _CHECK_SECONDS:
            self._count_workers()
        return max(self._size, 1)

    def submit(self, task: Callable[[], T]) -> Future[T]:
        self._check_connection()
        remote = self._client.submit(_entry_point(), __version__, pickle.dumps(task), pure=False)
        future: Future[T] = asyncio.run_coroutine_threadsafe(_fetch(remote), self._client.loop.asyncio_loop)
        self._tasks[future] = task
        return future

    def result(self, future: Future[T]) -> T:
        reply: bytes
        try:
            reply = self._wait(future)
        except self._killed_worker:
            # Dask blames every task that a dead worker held or had in its queue. So this one gets a trial by itself.
            for other in list(self._tasks):
                self._wait_until_done(other)
            try:
                reply = self._wait(self.submit(self._tasks[future]))
            except self._killed_worker:
                raise KilledWorkersError from None
        result: T = pickle.loads(reply)
        return result

    def close(self) -> None:
        self._client.close()  # the scheduler then drops this client's tasks
        for name, level in self._log_levels.items():
            logging.getLogger(name).setLevel(level)

    def _wait(self, future: Future[Any]) -> Any:
        self._wait_until_done(future)
        try:
            return future.result()
        except CancelledError:
            raise self._lost_scheduler() from None

    def _wait_until_done(self, future: Future[Any]) -> None:
        while concurrent.futures.wait([future], _CHECK_SECONDS).not_done:
            self._wait_for_workers(1)

    def _wait_for_workers(self, count: int) -> None:
        """Returns once the cluster has `count` workers. Dask itself would wait forever."""
        start = time.monotonic()
        has_reported = False
        while self._count_workers() < count:
            waited = time.monotonic() - start
            state = f"the cluster at {self._address} has {self._size} workers, and the job needs {count}"
            if waited > MAX_WAIT_SECONDS:
                raise WorkerError(f"{state}. Start them with: dask worker {self._address}")
            if waited > _CHECK_SECONDS and not has_reported:
                print_problem(f"{state}. Waiting for up to {MAX_WAIT_SECONDS:.0f} s")
                has_reported = True
            time.sleep(0.2)

    def _count_workers(self) -> int:
        self._check_connection()
        try:
            self._size = len(self._client.nthreads())
        except OSError as error:
            raise self._lost_scheduler() from error
        self._counted_at = time.monotonic()
        return self._size

    def _check_connection(self) -> None:
        if self._client.status != "running":
            raise self._lost_scheduler()

    def _lost_scheduler(self) -> WorkerError:
        return WorkerError(f"lost the Dask scheduler at {self._address}")


async def _fetch(remote: Any) -> Any:
    """Brings a result here as soon as it exists, so that it is not lost with its worker.

    Dask's own `ClientExecutor` does this too, but never completes a future whose fetch fails.
    """
    return await remote


def _entry_point() -> Callable[[str, bytes], bytes]:
    """Returns the function that a worker is sent.

    Dask pickles a nested function by its code, not by its name. So the scheduler needs no roihead, and a worker with
    none, or with another version, can still say so.
    """

    def roihead_task(version: str, task: bytes) -> bytes:
        import importlib
        import pickle
        import socket

        try:
            own_version = importlib.import_module("roihead").__version__
        except ImportError:
            raise OSError(f"a worker on {socket.gethostname()} has no roihead. Install {version} there") from None
        if own_version != version:
            raise OSError(f"a worker on {socket.gethostname()} has roihead {own_version}. Install {version} there")
        return pickle.dumps(pickle.loads(task)())

    return roihead_task
