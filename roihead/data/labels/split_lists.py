"""Lists of a split's images, such as train.txt or VOC's ImageSets/Main/val.txt, for labels of any format."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..._files import read_text
from ...structures.dataset import Skipped
from .builder import MISSING_IMAGE
from .folder import Folder, stem_of
from .split_names import is_plain_split_name, one_split_each, split_named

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


def read_split_lists(folder: Folder) -> SplitLists:
    """Reads the lists. Each speaks only for the images in its own folder."""
    lists = SplitLists()
    for home, files in _lists_by_home(folder).items():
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


def _lists_by_home(folder: Folder) -> dict[str, list[str]]:
    """Returns the lists by the folder that they speak for, outer folders first."""
    lists = defaultdict(list)
    for path in folder.files(".txt"):
        parent, _, name = path.rpartition("/")
        if is_plain_split_name(name[: -len(".txt")]) and not folder.find_images(name[: -len(".txt")], path, ""):
            home = os.path.join(_LIST_FOLDER.sub("", parent), "")
            lists[max(home, folder.root, key=len)].append(path)
    # VOC has lists for each of its tasks, and those of Main are for detection.
    return {
        home: [path for path in lists[home] if _MAIN_LISTS in path.lower()] or lists[home] for home in sorted(lists)
    }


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
    for line in filter(None, map(str.strip, lines)):
        images = folder.find_images(line, path, split, in_any_split=True)
        images = images or folder.find_images(line.split()[0], path, split, in_any_split=True)
        yield line, [image for image in images if image.startswith(home)]
