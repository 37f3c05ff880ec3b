"""Reads the files that users name, and writes files so that a failure leaves the old file and no partial file."""

import contextlib
import errno
import fcntl
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ._addresses import hide_secrets

PathLike = str | os.PathLike[str]
DRAFT_PREFIX = ".roihead-"
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_DRAFT_LOCK = f"{DRAFT_PREFIX}lock"  # a file beside a draft, which is locked for as long as the draft's writer lives
_NEW_DRAFT_LOCK = f"{_DRAFT_LOCK}.new"
_locked_files: "weakref.WeakSet[BinaryIO]" = weakref.WeakSet()


def require_file(path: PathLike) -> Path:
    """Returns `path` as a Path, or raises FileNotFoundError if there is no such file."""
    if Path(path).is_dir():
        raise FileNotFoundError(f"there is no file {path}, only a folder")
    if not Path(path).is_file():
        raise FileNotFoundError(hide_secrets(f"there is no file {path}"))
    return Path(path)


def read_text(path: PathLike) -> str:
    """Returns the text of a UTF-8 file, without the byte order mark that Windows editors may add."""
    try:
        return require_file(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8") from error


def refuse_to_replace(output: PathLike, *inputs: PathLike | None) -> None:
    """Raises if `output` is one of the input files, under any name. Inputs that are not files are passed over."""
    for path in inputs:
        if path and os.path.isfile(path) and os.path.isfile(output) and os.path.samefile(path, output):
            raise ValueError(f"{output} is also an input. Give another name with -o")


def try_lock(file: BinaryIO) -> bool:
    """Locks a file until it is closed or this process ends. Returns False if someone else holds the lock."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # some network file systems have no locks, and must still be written to
        return True
    _locked_files.add(file)
    return True


def _drop_inherited_locks() -> None:
    """A forked child, such as a data loader's worker, would otherwise hold the locks of a parent that was killed."""
    for file in list(_locked_files):
        file.close()


os.register_at_fork(after_in_child=_drop_inherited_locks)


def remove_dead_drafts(folder: Path, holds_folder: bool = False) -> None:
    """Removes the drafts that killed processes left in a folder.

    A draft with no lock file may be one that is just being made, so only the job that holds the folder removes it.
    """
    for drafts in folder.glob(f"{DRAFT_PREFIX}*"):
        try:
            with (drafts / _DRAFT_LOCK).open("r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except FileNotFoundError:
            # A draft holds nothing else until it has its lock. So a folder with more is the user's.
            if not holds_folder or any(path.name != _NEW_DRAFT_LOCK for path in drafts.glob("*")):
                continue
        except OSError:  # its writer lives, or there is no telling
            continue
        shutil.rmtree(drafts, ignore_errors=True)


@contextlib.contextmanager
def draft_folder(parent: Path) -> Iterator[Path]:
    """Yields a hidden, empty and temporary folder. A lock beside it tells `remove_dead_drafts` to leave it."""
    with tempfile.TemporaryDirectory(dir=parent, prefix=DRAFT_PREFIX, ignore_cleanup_errors=True) as folder:
        new_lock = Path(folder, _NEW_DRAFT_LOCK)
        with new_lock.open("wb") as lock:
            try_lock(lock)
            new_lock.rename(Path(folder, _DRAFT_LOCK))  # so that it is never seen unlocked
            drafts = Path(folder, "drafts")
            drafts.mkdir()
            yield drafts


@contextlib.contextmanager
def atomic_write(path: PathLike, removes_dead_drafts: bool = True) -> Iterator[Path]:
    """Yields the path of a temporary file, the draft, which replaces `path` if the `with` block succeeds.

    Enter the block before any slow work, so that a path that cannot be written is reported at once.
    Removing dead drafts lists the file's folder, so a job that writes many files does that once by itself.
    """
    path = Path(path)
    target = path.resolve()  # if `path` is a symbolic link, replace the file that it points to, and keep the link
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the name of the file to write")
    if target.exists() and not target.is_file():
        raise OSError(f"{path} is a device or a pipe. Give the name of the file to write")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"the folder {path.parent} does not exist")
    if removes_dead_drafts:
        remove_dead_drafts(target.parent)
    with name_in_errors(path), draft_folder(target.parent) as folder:
        draft = folder / path.name
        yield draft
        fsync(draft)  # without this, a power cut could leave the new name on an empty file
        draft.replace(target)
        with contextlib.suppress(OSError):  # not every file system can sync a folder
            fsync(target.parent)


def link_file(source: PathLike, path: Path) -> None:
    """Gives a file a second name: a hard link, or else a symbolic link, or else a copy.

    A hard link comes first since it survives moving either name, and some readers of data sets refuse symbolic links.
    """
    source = os.path.realpath(source)
    try:
        os.link(source, path)
    except OSError:  # the file is on another disk, or belongs to another user
        try:
            os.symlink(source, path)
        except OSError:  # the file system has no links
            shutil.copyfile(source, path)


def fsync(path: Path) -> None:
    """Waits until a file or a folder has been written to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def name_in_errors(path: Path, drafts: Path | None = None) -> Iterator[None]:
    """Makes a system error name `path`, if the error names a draft of `atomic_write` or names no file.

    A full disk, for example, raises an error that names no file. With `drafts`, `path` is a folder, and an error
    about a file in `drafts` names its counterpart there.
    """
    try:
        with _unmask_write_errors():
            yield
    except OSError as error:
        if drafts and error.filename and Path(error.filename).is_relative_to(drafts):
            path /= Path(error.filename).relative_to(drafts)
        elif drafts and error.filename:  # it is for an enclosing block to name
            raise
        if error.errno and (error.filename is None or DRAFT_PREFIX in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise


@contextlib.contextmanager
def _unmask_write_errors() -> Iterator[None]:
    """Raises the system's error where a library, such as torch or PyAV, answers a failed write with one of its own."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause and not (isinstance(cause, OSError) and cause.errno in (*DISK_FULL, errno.EFBIG)):
            cause = cause.__context__
        if cause is None or cause is error:
            raise
        raise cause from None


def printable(text: str, line_break: str = "\n  ") -> str:
    """Escapes control characters and other unprintable characters, which file names and class names may hold.

    Each line break becomes `line_break`. The default indents the later lines, so that a name with a line break in it
    cannot pass for a separate message.
    """
    # ascii() gives the escape sequence between quotes, which the slice removes.
    escaped = (letter if letter.isprintable() or letter == "\n" else ascii(letter)[1:-1] for letter in text)
    return "".join(escaped).replace("\n", line_break)
