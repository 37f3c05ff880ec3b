"""Files such as classes.txt, which have a class name on each line."""

import functools
import os
from typing import NamedTuple

from ..._files import read_text
from .folder import CLASS_LIST_NAMES, Folder, paths_below


class ClassList(NamedTuple):
    names: list[str]
    files: list[str]


def read_names(path: str) -> list[str]:
    return [line.strip() for line in read_text(path).strip().splitlines()]


class ClassLists:
    """Finds the class names that speak for each subfolder of a data set."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._found: dict[str, ClassList] = {}

    def for_folder(self, subfolder: str) -> ClassList:
        """Returns the list in or nearest above a folder. Failing that, the lists nearest beside it must agree."""
        if subfolder not in self._found:
            self._found[subfolder] = _longest_list(self._files_for(subfolder))
        return self._found[subfolder]

    def _files_for(self, subfolder: str) -> list[str]:
        parents = [subfolder.rstrip("/")]
        while parents[-1].startswith(self._folder.root):
            parents.append(os.path.dirname(parents[-1]))
        # A file with another name, such as pets.names, counts only where no file has a usual name.
        for files in (self._usual_files, self._folder.files(".names")):
            below = [list(paths_below(parent, files)) for parent in parents]
            inside = [[path for path in files if os.path.dirname(path) == parent] for parent in parents]
            if nearest := next(filter(None, inside + below), None):
                return nearest
        return []

    @functools.cached_property
    def _usual_files(self) -> list[str]:
        files = self._folder.files(".txt", ".names", ".labels")
        return [path for path in files if path.rpartition("/")[2].lower() in CLASS_LIST_NAMES]


def _longest_list(files: list[str]) -> ClassList:
    """labelImg appends to its list as classes are added. So every list must match the start of the longest."""
    lists = {path: read_names(path) for path in files}
    if not lists:
        return ClassList([], [])
    longest = max(lists, key=lambda path: len(lists[path]))
    for path, names in lists.items():
        if names != lists[longest][: len(names)]:
            raise ValueError(f"{path} and {longest} list other classes, or in another order")
    return ClassList(lists[longest], files)
