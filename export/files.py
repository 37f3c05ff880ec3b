"""Writes files so that a failure leaves no partial one, and keeps the old."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yields a path to write, which takes the place of `path` if the block succeeds.

    Enter it before slow work, so that a path that cannot be written is reported at once.
    """
    target = Path(path)
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder. Give the name of the file to write")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"the folder {target.parent} does not exist")
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".roihead-") as folder:
        draft = Path(folder, target.name)
        yield draft
        draft.replace(target)
