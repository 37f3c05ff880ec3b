"""What a job needs of its workers, wherever they run."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
Task = Callable[[], Any]


class WorkerError(OSError):
    """Raised where the workers cannot go on with the job, whichever image they get."""


class KilledWorkersError(RuntimeError):
    """Raised for a task that ended the process of each worker that tried it."""

    def __init__(self) -> None:
        super().__init__("every worker that tried it died. It may need more memory than a worker has")


class Pool(ABC):
    """Runs tasks in other processes. The task of a worker that is lost goes to another."""

    @property
    @abstractmethod
    def size(self) -> int:
        """How many workers there are now, and at least 1."""

    @abstractmethod
    def submit(self, task: Callable[[], T]) -> Future[T]:
        """Starts a task, which must pickle."""

    @abstractmethod
    def result(self, future: Future[T]) -> T:
        """Waits for a task, and returns its result. Raises the task's own error, or one of the two above."""

    @abstractmethod
    def close(self) -> None:
        """Gives up the unfinished tasks, without waiting for them."""
