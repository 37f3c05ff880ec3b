"""Reads the files that users name, and writes files so that a failure leaves no partial one, and keeps the old."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]
DRAFTS = ".roihead-"


def require_file(path: PathLike) -> Path:
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no file {path}{', only a folder' * Path(path).is_dir()}")
    return Path(path)


def read_text(path: PathLike) -> str:
    try:
        return require_file(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8") from error


@contextlib.contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Yields a path to write, which takes the place of `path` if the block succeeds.

    Enter it before slow work, so that a path that cannot be written is reported at once.
    """
    named = Path(path)
    target = named.resolve()  # a link stays one
    if target.is_dir():
        raise IsADirectoryError(f"{named} is a folder. Give the name of the file to write")
    if target.exists() and not target.is_file():
        raise OSError(f"{named} is a device or a pipe. Give the name of the file to write")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"the folder {named.parent} does not exist")
    with naming(named), tempfile.TemporaryDirectory(dir=target.parent, prefix=DRAFTS) as folder:
        draft = Path(folder, named.name)
        yield draft
        _fsync(draft)  # or a power cut could leave the new name on an empty file
        draft.replace(target)
        with contextlib.suppress(OSError):  # not every file system can sync a folder
            _fsync(target.parent)


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Makes the system's errors name `path`, where they would name a draft or, as for a full disk, nothing."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or DRAFTS in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise


def printable(text: str, line_break: str = "\n  ") -> str:
    """Escapes what a terminal would obey or could not encode. File names and class names may hold anything.

    Later lines are indented, so that a name with a line break in it cannot pass for a message of its own.
    """
    escaped = (letter if letter.isprintable() or letter == "\n" else ascii(letter)[1:-1] for letter in text)
    return "".join(escaped).replace("\n", line_break)
