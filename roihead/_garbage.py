"""Spares Python's garbage collector work that finds nothing."""

import contextlib
import gc
from collections.abc import Iterator

_OBJECTS_BETWEEN_COLLECTIONS = 100_000


@contextlib.contextmanager
def collecting_garbage_rarely() -> Iterator[None]:
    """Keeps Python from searching millions of objects for garbage again and again, while more are being made."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
