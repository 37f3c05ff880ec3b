"""The record of the files that roihead wrote in an output folder.

It has a JSON line for each write, and the last line about a file counts.
"""

import contextlib
import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ._files import PathLike

RECORD_NAME = ".roihead.jsonl"
NO_COMMAND = ""  # in the line about a file that has been moved or deleted
DATASET_MARK = "/**"  # a line about "coco/**" says that the subfolder "coco" is a data set
_CHUNK_BYTES = 2**20


class Entry(NamedTuple):
    """What the record says of one file. One that is still being written in place has no size, time or checksum."""

    command: str
    size: int | None = None
    mtime_ns: int | None = None
    checksum: int | None = None
    source: str | None = None  # for a link, the user's file that it was made for

    def matches(self, path: PathLike) -> bool:
        """Tells whether the file is as it was written. A copy, which has another time, still is."""
        if self.command == NO_COMMAND or not os.path.isfile(path):
            return False
        if self.source is not None:  # once the source has gone, a hard link may be the only copy of the user's file
            return os.path.isfile(self.source) and os.path.samefile(path, self.source)
        if self.size is None:
            return True
        status = os.stat(path)
        return status.st_size == self.size and (
            status.st_mtime_ns == self.mtime_ns or checksum_of(path) == self.checksum
        )


def record_line(name: str, entry: Entry) -> bytes:
    """Starts with the line break, so that a line that a full disk cut short cannot spoil the next."""
    fields = entry if entry.source else entry[:-1]
    return b"\n" + json.dumps([name, *fields]).encode()


def read_record(folder: Path) -> dict[str, Entry]:
    """Reads a folder's record, without lines that are cut short or that name a file outside the folder."""
    entries = {}
    with contextlib.suppress(OSError), (folder / RECORD_NAME).open("rb") as record:
        for line in record:
            with contextlib.suppress(ValueError, TypeError, AttributeError):
                name, *fields = json.loads(line)
                if not name.startswith("/") and ".." not in name.split("/"):
                    entries[name] = Entry(*fields)
    return entries


def datasets_in(entries: Mapping[str, Entry]) -> list[str]:
    """Returns the subfolders that a record marks as data sets."""
    names = [name.removesuffix(DATASET_MARK) for name in entries if name.endswith(DATASET_MARK)]
    return [name for name in names if name not in ("", ".") and "/" not in name and is_in_dataset(f"{name}/", entries)]


def is_in_dataset(name: str, entries: Mapping[str, Entry]) -> bool:
    subfolder, slash, _ = name.partition("/")
    mark = entries.get(subfolder + DATASET_MARK)
    return bool(slash) and mark is not None and mark.command != NO_COMMAND


def checksum_of(path: PathLike) -> int:
    checksum = 0
    with open(path, "rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
