"""Worker processes on this machine. They talk through pipes, so no port is opened.

`ProcessPoolExecutor` does not serve: one dead process fails all of its tasks, its processes outlive a parent that is
killed, and they import the user's main script again.
"""

import contextlib
import ctypes
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection

from .pool import KilledWorkersError, Pool, T, WorkerError

_ATTEMPTS = 3
_STDERR = 2
# A worker finds its modules where its parent does.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"


class LocalPool(Pool):
    """Keeps `size` processes, and replaces any that dies. With `uses_gpus`, they take the visible GPUs in turn."""

    def __init__(self, size: int, uses_gpus: bool = False) -> None:
        gpus = _visible_gpus() if uses_gpus else []
        self._workers = [_Process(gpus[index % len(gpus)] if gpus else None) for index in range(size)]
        self._idle: queue.SimpleQueue[_Process] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(size)  # each only waits for a process

    @property
    def size(self) -> int:
        return len(self._workers)

    def submit(self, task: Callable[[], T]) -> Future[T]:
        return self._threads.submit(self._run, task)

    def result(self, future: Future[T]) -> T:
        return future.result()

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.release()

    def _run(self, task: Callable[[], T]) -> T:
        request = pickle.dumps(task)
        worker = self._idle.get()
        try:
            reply = worker.ask(request)
        finally:
            self._idle.put(worker)
        result: T
        result, error = pickle.loads(reply)
        if error:
            raise error
        return result


class _Process:
    """One worker's process, which starts when it is needed. One thread at a time may `ask`, and any may `kill`."""

    def __init__(self, gpu: str | None) -> None:
        self._environment = dict(os.environ)
        if gpu is not None:
            self._environment["CUDA_VISIBLE_DEVICES"] = gpu
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()  # so that no process starts after `kill`
        self._is_killed = False

    def ask(self, request: bytes) -> bytes:
        """Returns the reply to a request. A process that dies is replaced, and the new one gets the request again."""
        for _ in range(_ATTEMPTS):
            with self._lock:
                if self._is_killed:
                    raise WorkerError("the workers have been stopped")
                if self._process is None:
                    self._start()
            try:
                self._requests.send_bytes(request)
                return self._replies.recv_bytes()
            except (EOFError, OSError):
                self.release()
        raise KilledWorkersError

    def kill(self) -> None:
        """Ends the process for good."""
        with self._lock:
            self._is_killed = True
            if self._process:
                self._process.kill()

    def release(self) -> None:
        """Ends the process, and closes its pipes."""
        with self._lock:
            if self._process:
                self._process.kill()
                self._process.wait()
                self._process = None
                self._requests.close()
                self._replies.close()

    def _start(self) -> None:
        request_reader, request_writer = os.pipe()
        reply_reader, reply_writer = os.pipe()
        self._requests = Connection(request_writer, readable=False)
        self._replies = Connection(reply_reader, writable=False)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(reply_writer), *map(str, sys.path)],
                stdin=request_reader,
                stdout=_STDERR,  # a runtime may print, and stdout is for the command's results
                pass_fds=[reply_writer],
                env=self._environment,
                start_new_session=True,  # Ctrl-C reaches only the parent, which then ends its workers
            )
        finally:
            os.close(request_reader)
            os.close(reply_writer)


def serve(reply_descriptor: int) -> None:
    """A worker's program: runs each task that comes on stdin, and sends back its result or its error."""
    replies = Connection(reply_descriptor, readable=False)
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_receive, args=[requests], daemon=True).start()
    while True:
        request = requests.get()
        try:
            reply = pickle.dumps((pickle.loads(request)(), None))
        except Exception as error:
            reply = pickle.dumps((None, error))
        with contextlib.suppress(BrokenPipeError):  # the parent has gone, as `_receive` is about to see
            replies.send_bytes(reply)


def _receive(requests: queue.SimpleQueue[bytes]) -> None:
    """Reads the requests, and ends this process, even within a task, once the parent's end of the pipe closes."""
    connection = Connection(sys.stdin.fileno(), writable=False)
    try:
        while True:
            requests.put(connection.recv_bytes())
    finally:
        os._exit(0)


def _visible_gpus() -> list[str]:
    """Returns each GPU of this process, which has started CUDA, as CUDA_VISIBLE_DEVICES names it."""
    count = ctypes.c_int(0)
    ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(count))
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return os.environ["CUDA_VISIBLE_DEVICES"].split(",")[: count.value]
    return [str(index) for index in range(count.value)]
