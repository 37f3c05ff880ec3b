"""A command's output folder: one job holds it at a time, and no file that the command did not write is replaced.

The folder has a record of the files that roihead wrote there. The job's lock is on the record, and the system releases
it when the process ends in any way.

A subfolder may be a data set of pre-labels, which the user goes on to correct. It is moved or deleted only as a whole.
"""

import contextlib
import filecmp
import itertools
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import BinaryIO, Literal

from ._files import PathLike, atomic_write, draft_folder, fsync, link_file, name_in_errors, remove_dead_drafts, try_lock
from ._output_record import (
    DATASET_MARK,
    NO_COMMAND,
    RECORD_NAME,
    Entry,
    checksum_of,
    datasets_in,
    is_in_dataset,
    read_record,
    record_line,
)

__all__ = ["RECORD_NAME", "Earlier", "OutputFolder", "OwnOutputs"]

Earlier = Literal["move", "delete", "keep"]


class OutputFolder:
    """A folder that one job writes to. Use it in a `with` block, which makes the folder and holds its lock.

    Files are named relative to the folder, with slashes. A job that writes nothing leaves the folder as it was.

    Args:
        path: the folder.
        command: whose files these are, such as "detect". Another command's files count as the user's.
        earlier: what the job's first write does to the command's earlier files. "move" moves them all to a numbered
            subfolder. "delete" deletes them, but moves any that the user has changed. "keep" goes on with them.
        report: shows the message that names the numbered subfolder.
    """

    def __init__(
        self, path: PathLike, command: str, earlier: Earlier = "move", report: Callable[[str], None] = print
    ) -> None:
        self.path = Path(path)
        self._command = command
        self._earlier = earlier
        self._is_cleared = earlier == "keep"  # whether nothing is left to move or delete
        self._report = report
        self._record: BinaryIO | None = None
        self._entries: dict[str, Entry] = {}
        self._made_folders: list[Path] = []
        self._kept: set[str] = set()

    def __enter__(self) -> "OutputFolder":
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"{self.path} is a file. Give a folder with -o")
        self._made_folders = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self._record = self._lock_record()
        self._entries = read_record(self.path)
        for name in ["", *filter(_is_folder_name, self._entries)]:
            remove_dead_drafts(self.path / name, holds_folder=True)
        return self

    def __exit__(self, *error: object) -> None:
        assert self._record is not None
        with self._record:
            if os.fstat(self._record.fileno()).st_size == 0:
                (self.path / RECORD_NAME).unlink(missing_ok=True)
                _remove_if_empty(self._made_folders)
        self._record = None

    def is_listed(self, name: str) -> bool:
        """Tells whether this command wrote a file of this name, whatever has become of it since."""
        return name in self._entries and self._entries[name].command == self._command

    def wrote(self, name: str) -> bool:
        """Tells whether the file is there as this command wrote it."""
        return self.is_listed(name) and self._entries[name].matches(self.path / name)

    def files(self) -> list[str]:
        """Returns this command's files that are still there, changed or not, without those of its data sets."""
        names = (name for name in self._entries if self.is_listed(name) and not is_in_dataset(name, self._entries))
        return [name for name in names if (self.path / name).is_file()]

    def datasets(self) -> list[str]:
        """Returns the subfolders that this command wrote as data sets, and that are still there."""
        names = datasets_in(self._entries)
        return [name for name in names if self.is_listed(name + DATASET_MARK) and (self.path / name).is_dir()]

    def keep(self, names: Iterable[str]) -> None:
        """Makes these earlier files or data sets a part of this job, so that they are not moved or deleted."""
        self._kept.update(names)

    def is_kept(self, name: str) -> bool:
        """Tells whether an earlier file is there, and stays."""
        return name in self._kept and self.is_listed(name) and (self.path / name).is_file()

    def check(self, names: Iterable[str]) -> None:
        """Raises if writing any of these files would replace the user's. Call it before the work starts."""
        in_the_way = [name for name in names if not self._may_write(name)]
        if not in_the_way:
            return
        first = in_the_way[0]
        if self.is_listed(first):
            reason = f"it has changed since `roihead {self._command}` wrote it"
        else:
            reason = f"`roihead {self._command}` has no record of writing it"
        others = f" The same goes for {len(in_the_way) - 1:,} more." if len(in_the_way) > 1 else ""
        raise FileExistsError(
            f"{self.path / first} would be replaced, and {reason}.{others} Move it, or give another folder with -o"
        )

    def check_dataset(self, name: str) -> None:
        """Raises if a data set in this subfolder would be mixed with the user's files. Call it before the work."""
        path = self.path / name
        if os.path.lexists(path) and name not in self.datasets() and (not path.is_dir() or any(path.iterdir())):
            raise FileExistsError(
                f"{path} is in the way, and `roihead {self._command}` has no record of writing it. Move it, or give "
                "another folder with -o"
            )

    @contextlib.contextmanager
    def write(self, name: str) -> Iterator[Path]:
        """Yields the path of a draft, which becomes the file `name` if the `with` block succeeds."""
        self._prepare(name)
        with atomic_write(self.path / name, removes_dead_drafts=False) as draft:
            yield draft
            self.check([name])  # the block may have taken hours
            self._append(name, Entry(self._command))
        self.adopt([name])

    @contextlib.contextmanager
    def write_several(self) -> Iterator[Path]:
        """Yields an empty folder, whose files move to this one if the block succeeds. Equal files stay untouched."""
        with draft_folder(self.path) as drafts:
            with name_in_errors(self.path, drafts):
                yield drafts
            names = [path.relative_to(drafts).as_posix() for path in sorted(drafts.rglob("*")) if path.is_file()]
            self.check(names)
            self.clear_earlier()
            for name in names:
                if not (self.wrote(name) and filecmp.cmp(drafts / name, self.path / name, shallow=False)):
                    with self.write(name) as draft:
                        shutil.move(drafts / name, draft)

    @contextlib.contextmanager
    def write_dataset(self, name: str, links: Mapping[str, Path]) -> Iterator[Path]:
        """Yields an empty folder, which becomes the data set in the subfolder `name` if the block succeeds.

        A data set that was kept is brought up to date around the user's corrections. If that would lose a correction or
        a new result, it is treated as an earlier result after all.

        Args:
            name: the subfolder.
            links: the user's files that are linked into the data set, by their names below the subfolder.
        """
        with draft_folder(self.path) as drafts:
            with name_in_errors(self.path, drafts):
                (drafts / name).mkdir()
                yield drafts / name
                entries = {file: self._entry_of(drafts / file) for file in _files_below(drafts, name)}
            for file, source in links.items():
                status = source.stat()
                link = Entry(self._command, status.st_size, status.st_mtime_ns, source=os.path.realpath(source))
                entries[f"{name}/{file}"] = link
            self.check_dataset(name)
            self.clear_earlier()
            if name in self.datasets() and not self._can_update(name, entries):
                self._clear([], [name])
            self._append(name + DATASET_MARK, Entry(self._command))
            for file, entry in entries.items():
                if not (self._is_as_before(file, entry) and (self.path / file).exists()):
                    self._place(file, entry, drafts)

    def _is_as_before(self, name: str, entry: Entry) -> bool:
        """Tells whether a new file equals the one that was written earlier, whatever has become of that one."""
        if not self.is_listed(name):
            return False
        earlier = self._entries[name]
        if entry.source:
            return earlier == entry
        return (earlier.size, earlier.checksum) == (entry.size, entry.checksum)

    def _can_update(self, dataset: str, entries: Mapping[str, Entry]) -> bool:
        """Tells whether a data set can take these files, with no correction replaced and no outdated file left."""
        for name in _files_below(self.path, dataset):
            if name not in entries:
                if self.is_listed(name):
                    return False
            elif not (self._is_as_before(name, entries[name]) or self.wrote(name)):
                return False
        return True

    def _place(self, name: str, entry: Entry, drafts: Path) -> None:
        """Puts one file into a data set. Unlike `write`, it never follows a link, which leads to the user's image."""
        draft = drafts / name
        path = self.path / name
        with name_in_errors(path):
            if entry.source is None:
                fsync(draft)
            else:
                draft.parent.mkdir(parents=True, exist_ok=True)
                link_file(entry.source, draft)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)  # so that a kill cannot leave the old file under the new line
            self._append(name, entry)
            shutil.move(draft, path)

    def write_in_place(self, name: str) -> Path:
        """Returns the path of a file that grows during the job, such as a log. `adopt` it once it is complete."""
        self._prepare(name)
        self._append(name, Entry(self._command))
        return self.path / name

    def adopt(self, names: Iterable[str]) -> None:
        """Records the files as this command's, as they are now. Those that do not exist are passed over."""
        for name in names:
            path = self.path / name
            if path.is_file():
                self._append(name, self._entry_of(path))

    def _entry_of(self, path: Path) -> Entry:
        status = path.stat()
        return Entry(self._command, status.st_size, status.st_mtime_ns, checksum_of(path))

    def clear_earlier(self) -> None:
        """Moves or deletes the earlier files now, as the first write would. Later calls do nothing."""
        if not self._is_cleared:
            names = [name for name in self.files() if name not in self._kept]
            self._clear(names, [name for name in self.datasets() if name not in self._kept])
            self._is_cleared = True

    def _clear(self, names: list[str], datasets: list[str]) -> None:
        if self._earlier == "delete":
            for dataset in filter(self._is_untouched, datasets):
                shutil.rmtree(self.path / dataset)  # which removes links, and never what they lead to
            for name in filter(self.wrote, names):
                # A line with no checksum fits any contents, and a subfolder may be a link to anywhere.
                if self._entries[name].checksum is not None or "/" not in name:
                    (self.path / name).unlink()
        to_move = [name for name in names + datasets if (self.path / name).exists()]
        if to_move:
            self._move_aside(to_move)
        subfolders = {parent for name in names for parent in Path(name).parents[:-1]}
        _remove_if_empty(self.path / subfolder for subfolder in sorted(subfolders, reverse=True))

        # A record with nothing left to say starts afresh. Any other only grows, so that a kill cannot cost it a line.
        if not any(os.path.lexists(self.path / name) for name in self._entries if not _is_folder_name(name)):
            assert self._record is not None
            self._record.truncate(0)
            self._entries = {}
        else:
            for name in self._lines_about(names + datasets):
                self._append(name, Entry(NO_COMMAND))

    def _is_untouched(self, dataset: str) -> bool:
        """Tells whether the user has changed no file of a data set, and added none."""
        return not (self.path / dataset).is_symlink() and all(map(self.wrote, _files_below(self.path, dataset)))

    def _lines_about(self, names: list[str]) -> list[str]:
        """Returns the names in the record that are these files, or that lie in these data sets."""
        wanted = set(names)
        return [name for name in self._entries if name in wanted or name.partition("/")[0] in wanted]

    def _move_aside(self, names: list[str]) -> None:
        """Moves files to the next numbered subfolder, which gets their record and is an output folder in its turn."""
        numbered = (self.path / f"earlier-{number}" for number in itertools.count(1))
        aside = next(path for path in numbered if not os.path.lexists(path))
        aside.mkdir()
        with name_in_errors(aside / RECORD_NAME):
            lines = [record_line(name, self._entries[name]) for name in self._lines_about(names)]
            (aside / RECORD_NAME).write_bytes(b"".join(lines))
        for name in names:
            (aside / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(self.path / name, aside / name)
        what = "the earlier results" if self._earlier == "move" else "the earlier results that you have changed"
        self._report(f"moved {what} to {aside}")

    def _lock_record(self) -> BinaryIO:
        path = self.path / RECORD_NAME
        while True:
            self.path.mkdir(parents=True, exist_ok=True)
            record = path.open("ab", buffering=0)
            if not try_lock(record):
                record.close()
                raise BlockingIOError(
                    f"another run of roihead is writing to {self.path}. Wait for it, or give another folder with -o"
                )
            if os.fstat(record.fileno()).st_nlink > 0:  # otherwise a job that wrote nothing has just removed it
                return record
            record.close()

    def _may_write(self, name: str) -> bool:
        path = os.path.join(self.path, name)
        if not os.path.lexists(path) or self.wrote(name):
            return True
        is_earlier = not self._is_cleared and name not in self._kept and self.is_listed(name)
        return is_earlier and os.path.isfile(path)  # it will have been moved

    def _prepare(self, name: str) -> None:
        self.check([name])
        self.clear_earlier()
        subfolder = PurePosixPath(name).parent
        if subfolder.name and f"{subfolder}/" not in self._entries:
            self._append(f"{subfolder}/", Entry(self._command))  # so that the next job looks there for dead drafts
        (self.path / subfolder).mkdir(parents=True, exist_ok=True)

    def _append(self, name: str, entry: Entry) -> None:
        assert self._record is not None, "use the OutputFolder in a `with` block"
        line = record_line(name, entry)
        with name_in_errors(self.path / RECORD_NAME):
            while line:  # a write to a disk that is filling up may be short
                line = line[self._record.write(line) :]
        self._entries[name] = entry


class OwnOutputs:
    """The files that roihead's commands wrote, in any folder. `path in OwnOutputs()` is quick for many paths.

    A file that the user has changed since is the user's. A data set of pre-labels is roihead's with all that it holds,
    so that it never joins the data around it, unless the user names it.

    Args:
        given: what the user has named as input. A data set that is or holds one of these paths is the user's.
    """

    def __init__(self, given: PathLike | Iterable[PathLike] = ()) -> None:
        paths = [given] if isinstance(given, str | os.PathLike) else given
        folders = {os.fspath(path) if os.path.isdir(path) else os.path.dirname(path) for path in paths}
        self._given_folders = [Path(os.path.realpath(folder)) for folder in folders]
        self._records_above: dict[str, list[tuple[str, dict[str, Entry]]]] = {}

    def __contains__(self, path: PathLike) -> bool:
        folder, name = os.path.split(path)
        for prefix, entries in self._records_of(folder):
            entry = entries.get(prefix + name)
            if is_in_dataset(prefix + name, entries) or (entry and entry.matches(path)):
                return True
        return False

    def _records_of(self, folder: str) -> list[tuple[str, dict[str, Entry]]]:
        """Returns the records in and above a folder, each with the prefix that it gives to that folder's files."""
        if folder not in self._records_above:
            real_folder = os.path.realpath(folder)
            parent, name = os.path.split(real_folder)
            if real_folder != folder:
                records = self._records_of(real_folder)
            else:
                above = self._records_of(parent) if name else []
                records = [(f"{prefix}{name}/", entries) for prefix, entries in above]
                if entries := self._without_given(Path(folder), read_record(Path(folder))):
                    records.append(("", entries))
            self._records_above[folder] = records
        return self._records_above[folder]

    def _without_given(self, folder: Path, entries: dict[str, Entry]) -> dict[str, Entry]:
        """Returns a folder's record without the data sets that the user has named."""
        for dataset in datasets_in(entries):
            if any(given.is_relative_to(folder / dataset) for given in self._given_folders):
                entries = {name: entry for name, entry in entries.items() if not name.startswith(f"{dataset}/")}
        return entries


def _files_below(folder: Path, subfolder: str) -> Iterator[str]:
    """Yields the names of the files and links in a subfolder, at any depth. It follows no link."""
    for path in sorted((folder / subfolder).iterdir()):
        name = f"{subfolder}/{path.name}"
        if path.is_dir() and not path.is_symlink():
            yield from _files_below(folder, name)
        else:
            yield name


def _is_folder_name(name: str) -> bool:
    return name.endswith("/")


def _remove_if_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()
