"""A build's progress: a bar for each of TensorRT's phases, on a terminal. It also lets a signal stop the build."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm


@contextlib.contextmanager
def progress_monitor(trt: Any) -> Iterator[Any]:
    """Yields an IProgressMonitor that draws the bars, and cancels the build on SIGINT or SIGTERM."""
    bars: dict[str, Any] = {}
    with _defer_signals() as pending_signals:

        class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
            def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
                # disable=None makes tqdm draw only on a terminal.
                bars[phase] = tqdm(desc=phase, total=steps, unit="step", disable=None, leave=False)

            def step_complete(self, phase: str, step: int) -> bool:
                """Advances a bar, and returns whether the build should go on."""
                bar = bars.get(phase)
                if bar is not None:
                    bar.update(step + 1 - bar.n)
                return not pending_signals

            def phase_finish(self, phase: str) -> None:
                if phase in bars:
                    bars.pop(phase).close()

        try:
            yield Monitor()
        finally:
            for bar in bars.values():
                bar.close()


@contextlib.contextmanager
def _defer_signals() -> Iterator[list[int]]:
    """Yields a list that collects SIGINT and SIGTERM. The first of them is raised again after the block.

    During a build, a signal's handler would run inside a callback, and TensorRT swallows what a callback raises.
    """
    pending_signals: list[int] = []
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
        for number in (signal.SIGINT, signal.SIGTERM):
            if callable(signal.getsignal(number)):
                previous_handlers[number] = signal.signal(number, lambda received, _: pending_signals.append(received))
    try:
        yield pending_signals
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
        if pending_signals:
            signal.raise_signal(pending_signals[0])
