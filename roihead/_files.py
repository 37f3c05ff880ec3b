"""Reads the files that users name, and writes files so that a failure leaves the old file and no partial file."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]
DRAFT_PREFIX = ".roihead-"


def require_file(path: PathLike) -> Path:
    """Returns `path` as a Path, or raises FileNotFoundError if there is no such file."""
    if Path(path).is_dir():
        raise FileNotFoundError(f"there is no file {path}, only a folder")
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no file {path}")
    return Path(path)


def read_text(path: PathLike) -> str:
    """Returns the text of a UTF-8 file, without the byte order mark that Windows editors may add."""
    try:
        return require_file(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8") from error


@contextlib.contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Yields the path of a temporary file, the draft, which replaces `path` if the `with` block succeeds.

    Enter the block before any slow work, so that a path that cannot be written is reported at once.
    """
    path = Path(path)
    target = path.resolve()  # if `path` is a symbolic link, replace the file that it points to, and keep the link
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the name of the file to write")
    if target.exists() and not target.is_file():
        raise OSError(f"{path} is a device or a pipe. Give the name of the file to write")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"the folder {path.parent} does not exist")
    with name_in_errors(path), tempfile.TemporaryDirectory(dir=target.parent, prefix=DRAFT_PREFIX) as folder:
        draft = Path(folder, path.name)
        yield draft
        _fsync(draft)  # without this, a power cut could leave the new name on an empty file
        draft.replace(target)
        with contextlib.suppress(OSError):  # not every file system can sync a folder
            _fsync(target.parent)


def _fsync(path: Path) -> None:
    """Waits until a file or a folder has been written to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def name_in_errors(path: Path) -> Iterator[None]:
    """Makes a system error name `path`, if the error names a draft of `atomic_write` or names no file.

    A full disk, for example, raises an error that names no file.
    """
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or DRAFT_PREFIX in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise


def printable(text: str, line_break: str = "\n  ") -> str:
    """Escapes control characters and other unprintable characters, which file names and class names may hold.

    Each line break becomes `line_break`. The default indents the later lines, so that a name with a line break in it
    cannot pass for a separate message.
    """
    # ascii() gives the escape sequence between quotes, which the slice removes.
    escaped = (letter if letter.isprintable() or letter == "\n" else ascii(letter)[1:-1] for letter in text)
    return "".join(escaped).replace("\n", line_break)
