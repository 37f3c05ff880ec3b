"""Puts off Ctrl-C until the work in hand can be saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def deferring_interrupt() -> Iterator[threading.Event]:
    """Yields an event that the first Ctrl-C sets. If it is set, the block's end raises `KeyboardInterrupt`.

    A second Ctrl-C raises at once. A program that handles or ignores the signal itself is left to do so.
    """
    interrupted = threading.Event()

    def defer(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        interrupted.set()

    is_main_thread = threading.current_thread() is threading.main_thread()
    may_defer = is_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if may_defer:
        signal.signal(signal.SIGINT, defer)
    try:
        yield interrupted
    finally:
        if may_defer:
            signal.signal(signal.SIGINT, signal.default_int_handler)
    if interrupted.is_set():
        raise KeyboardInterrupt
