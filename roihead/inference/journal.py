"""The record of a long job's finished files, from which it can resume."""

import base64
import contextlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from .._files import naming


def stamp(path: Path) -> list[Any]:
    """What tells a file from another, and from its later self."""
    with contextlib.suppress(OSError):
        status = path.stat()
        return [str(path.resolve()), status.st_size, status.st_mtime_ns]
    return [str(path)]


class Journal:
    """JSON lines: the job's settings, and then each file's stamp and result. A killed job loses only its last line."""

    def __init__(self, path: Path, settings: dict[str, Any], resume: bool) -> None:
        self.path, self.settings, self.resume = path, settings, resume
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

    def take_parts(self, file: Path) -> dict[int, Any]:
        """The results of its numbered parts."""
        own = tuple(stamp(file))
        return {key[-1]: self._results.pop(key) for key in list(self._results) if key[:-1] == own}

    def add(self, file: Path, result: Any, *part: int) -> None:
        entries = [self.settings] * (not self._length) + [{"file": [*stamp(file), *part], "result": result}]
        with naming(self.path), open(self.path, "ab") as stream:
            stream.truncate(self._length)
            self._length += stream.write("".join(f"{json.dumps(entry)}\n" for entry in entries).encode())


class FinishedTiles(dict[int, dict[str, Any]]):
    """The detections of an image's tiles, which also go into a journal."""

    def __init__(self, journal: Journal, file: Path) -> None:
        self._journal, self._file = journal, file
        super().__init__(
            (
                tile,
                {
                    name: np.frombuffer(base64.b64decode(data), dtype).reshape(shape)
                    for name, dtype, shape, data in found
                },
            )
            for tile, found in journal.take_parts(file).items()
        )

    def __setitem__(self, tile: int, found: dict[str, Any]) -> None:
        super().__setitem__(tile, found)
        stored = [(name, x.dtype.str, x.shape, base64.b64encode(x.tobytes()).decode()) for name, x in found.items()]
        self._journal.add(self._file, stored, tile)
