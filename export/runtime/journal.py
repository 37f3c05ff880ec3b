"""The record of a long job's finished files, from which it can resume."""

import contextlib
import json
from pathlib import Path
from typing import Any

from roihead._files import naming


def stamp(path: Path) -> list[Any]:
    """What tells a file from another, and from its later self."""
    with contextlib.suppress(OSError):
        status = path.stat()
        return [str(path.resolve()), status.st_size, status.st_mtime_ns]
    return [str(path)]


class Journal:
    """JSON lines: the job's settings, and then each file's stamp and result. A killed job loses only its last line."""

    def __init__(self, path: Path, settings: dict[str, Any], resume: bool) -> None:
        self.path, self._settings = path, settings
        self._results: dict[tuple[Any, ...], Any] = {}
        self._length = 0  # of what stays. An earlier job's record is replaced only once this one has a result
        lines = path.read_bytes().split(b"\n")[:-1] if resume and path.exists() else []
        for number, line in enumerate(lines):
            try:
                entry = json.loads(line)
                if number:
                    self._results[tuple(entry["file"])] = entry["result"]
            except (ValueError, KeyError, TypeError):  # as a power cut leaves it
                break
            if not number and entry != settings:
                raise ValueError(f"{path} is from a run with another model or other flags. Leave out --resume")
            self._length += len(line) + 1

    def get(self, file: Path) -> Any:
        """None unless the file, as it is now, was finished."""
        return self._results.get(tuple(stamp(file)))

    def add(self, file: Path, result: Any) -> None:
        entries = [self._settings] * (not self._length) + [{"file": stamp(file), "result": result}]
        with naming(self.path), open(self.path, "ab") as stream:
            stream.truncate(self._length)
            self._length += stream.write("".join(f"{json.dumps(entry)}\n" for entry in entries).encode())
