"""A build's progress: a bar for each of TensorRT's phases, on a terminal. It also lets a signal stop the build."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm


@contextlib.contextmanager
def monitor(trt: Any) -> Iterator[Any]:
    """Yields an IProgressMonitor.

    TensorRT swallows what a callback raises, as a signal's handler would there. So a signal is only noted, which
    cancels the build, and is raised again afterwards.
    """
    bars: dict[str, Any] = {}
    noted: list[int] = []

    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            bars[phase] = tqdm(desc=phase, total=steps, unit="step", disable=None, leave=False)

        def step_complete(self, phase: str, step: int) -> bool:
            if (bar := bars.get(phase)) is not None:
                bar.update(step + 1 - bar.n)
            return not noted

        def phase_finish(self, phase: str) -> None:
            if phase in bars:
                bars.pop(phase).close()

    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: handler for number in signals if callable(handler := signal.getsignal(number))}
    for number in handlers:
        signal.signal(number, lambda number, _: noted.append(number))
    try:
        yield Monitor()
    finally:
        for bar in bars.values():
            bar.close()
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for received in noted[:1]:
            signal.raise_signal(received)
