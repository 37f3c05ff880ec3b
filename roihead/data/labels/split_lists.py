"""Lists of a split's images, such as train.txt or VOC's ImageSets/Main/val.txt, for labels of any format."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..._files import read_text
from ...structures.dataset import Skipped
from .builder import MISSING_IMAGE
from .folder import Folder, parent_of, paths_below, stem_of
from .manifest_scope import ManifestScope
from .sniffing import read_head
from .split_names import is_plain_split_name, one_split_each, prefix_of_split_name, split_named

LIST_SUFFIXES = (".txt", ".lst", ".list")
# A list in such a folder speaks for the folder above.
_LIST_FOLDER = re.compile(r"(?i)/(imagesets(/[^/]+)?|splits?|lists?|annotations|labels)$")
_MAIN_LISTS = "/imagesets/main/"


@dataclass
class SplitLists:
    """What a folder's lists say.

    Attributes:
        splits: the split of each listed image.
        files: the lists that name at least one image.
        closed_folders: those with a list of training images, where an image that no list has is not one.
        missing: the listed images that do not exist.
    """

    splits: dict[str, str] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    closed_folders: tuple[str, ...] = ()
    missing: list[Skipped] = field(default_factory=list)


def read_split_lists(folder: Folder, scope: ManifestScope) -> SplitLists:
    """Reads the lists. Each speaks only for the images in its own folder, and none does where a manifest speaks."""
    lists = SplitLists()
    for home, files in _lists_by_home(folder, scope).items():
        images_by_split: dict[str, list[str]] = defaultdict(list)
        for path in files:
            split = folder.split_within(path, split_named(stem_of(path)))
            images_by_line = dict(_find_listed(path, home, split, folder))
            if not any(images_by_line.values()):
                continue  # such as a log
            lists.files.append(path)
            for line, images in images_by_line.items():
                images_by_split[split] += images
                if not images:
                    lists.missing.append(Skipped(split, MISSING_IMAGE, os.path.join(home, line), f"{line} of {path}"))
        lists.splits = one_split_each(images_by_split) | lists.splits  # an outer folder's lists come first
        if "train" in images_by_split:
            lists.closed_folders += (home,)
    return lists


def _lists_by_home(folder: Folder, scope: ManifestScope) -> dict[str, list[str]]:
    """Returns the lists by the folder that they speak for, outer folders first."""
    lists = defaultdict(list)
    for path in _files_named_as_lists(folder):
        if not scope.speaks_for(path) and not folder.find_images(stem_of(path), path, ""):
            lists[_home_of(path, folder)].append(path)

    def rank(path: str, home: str) -> tuple[bool, bool, bool]:
        """VOC has lists for each of its tasks and classes, and the plain ones of Main are for detection."""
        return _is_in_place(path, home), is_plain_split_name(stem_of(path)), _MAIN_LISTS in path.lower()

    best = {home: max(rank(path, home) for path in paths) for home, paths in lists.items()}
    return {home: [path for path in lists[home] if rank(path, home) == best[home]] for home in sorted(lists)}


def _files_named_as_lists(folder: Folder) -> Iterator[str]:
    """Yields files such as val.txt, and those such as pets_val.txt that have a pets_train.txt beside them."""
    by_prefix = defaultdict(list)
    for path in folder.files(*LIST_SUFFIXES) + list(filter(_has_one_column, folder.files(".csv"))):
        name = path[path.rfind("/") + 1 : path.rfind(".")]
        if is_plain_split_name(name):
            yield path
        elif prefix := prefix_of_split_name(name):
            by_prefix[parent_of(path), prefix].append(path)
    for paths in by_prefix.values():
        splits = {split_named(stem_of(path)) for path in paths}
        if "train" in splits and len(splits) > 1 and "/imagesets/" not in paths[0].lower():
            yield from paths


def _has_one_column(table: str) -> bool:
    head, _ = read_head(table)
    return set(head).isdisjoint(",;\t|")


def _home_of(path: str, folder: Folder) -> str:
    """Returns the folder that a list speaks for, with a slash at its end: its own or, with no images, the parent."""
    home = _LIST_FOLDER.sub("", parent_of(path))
    if not paths_below(home, folder.images) and not split_named(os.path.basename(home)):
        home = parent_of(home)
    return max(f"{home}/", folder.root, key=len)


def _is_in_place(path: str, home: str) -> bool:
    """Tells whether a list lies in the folder that it speaks for, or in a usual folder for lists."""
    return len(_LIST_FOLDER.sub("", parent_of(path))) < len(home)


def _find_listed(path: str, home: str, split: str, folder: Folder) -> Iterator[tuple[str, list[str]]]:
    """Yields each line with the images that it names. A label file or a number may follow the image's name."""
    try:
        lines = read_text(path).splitlines()
    except ValueError:  # a list that is lost would let its images join training, but a binary file is no list
        with open(path, "rb") as file:
            text = file.read().replace(b"\0", b"").decode("ascii", "ignore")
        if any(folder.find_images(word, path, split, in_any_split=True) for word in text.split()):
            raise
        return
    for number, line in enumerate(filter(None, map(str.strip, lines))):
        images = folder.find_images(line, path, split, in_any_split=True)
        images = images or folder.find_images(line.split()[0], path, split, in_any_split=True)
        if number == 0 and not images and path.lower().endswith(".csv"):
            continue  # a header
        yield line, [image for image in images if image.startswith(home)]
