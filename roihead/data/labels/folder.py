"""The files of a data set: which there are, which split each belongs to, and which image a label file means."""

import functools
import os
import re
import unicodedata
from collections import defaultdict
from pathlib import Path

from ..._files import read_text
from ..images import SUFFIXES

CLASS_LISTS = ("classes.txt", "labels.txt", "class_names.txt", "obj.names", "classes.names", "_darknet.labels")
_SPLITS = {"train": "train", "training": "train", "trainval": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("val", "valid", "validation"), "val")
_OUR_FILES = {"checkpoint.pth", "metrics.png", "precision_recall.png", "results.json"}  # which mark an output folder
_DERIVED = re.compile("(?i)/(masks|labels|segmentationclass|segmentationobject)(/|$)")
# Folders that only say what kind of file they hold.
ROLES = {
    "images",
    "jpegimages",
    "img",
    "imgs",
    "annotations",
    "ann",
    "labels",
    "labeltxt",
    "annfiles",
    "masks",
    "..",
    ".",
    "",
}


def split_named(name: str) -> str:
    """The split that a word of the name stands for, or an empty string."""
    words = [_SPLITS[word] for word in re.findall("[a-z]+", name.lower()) if word in _SPLITS]
    return "train" if words[-2:] == ["train", "val"] else words[-1] if words else ""


def stem_of(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


class Folder:
    """Paths are text, and start with the root. Hidden files do not count, and links are followed."""

    def __init__(self, root: Path) -> None:
        self.root = os.path.join(root, "")
        self._split_of_folder = functools.cache(lambda folder: split_named(folder[len(self.root) :]))

    @functools.cached_property
    def _by_suffix(self) -> dict[str, list[str]]:
        files, seen = defaultdict(list), set()
        for folder, below, names in os.walk(self.root, followlinks=True):
            is_ours = folder != self.root and not _OUR_FILES.isdisjoint(names)
            is_skipped = (real := os.path.realpath(folder)) in seen or is_ours
            below[:] = [] if is_skipped else sorted(filter(_is_shown, below))
            for name in [] if is_skipped else sorted(filter(_is_shown, set(names) - _OUR_FILES)):
                files[os.path.splitext(name)[1].lower()].append(os.path.join(folder, name))
            seen.add(real)
        return files

    def files(self, *suffixes: str) -> list[str]:
        return sorted(path for suffix in suffixes for path in self._by_suffix.get(suffix, ()))

    @functools.cached_property
    def images(self) -> list[str]:
        return self.files(*SUFFIXES)

    def class_list(self) -> list[str]:
        """The lines of the files of class names, which must agree. labelImg's only grow, so the longest serves."""
        found = [x for x in self.files(".txt", ".names", ".labels") if os.path.basename(x).lower() in CLASS_LISTS]
        lists = {path: [line.strip() for line in read_text(path).strip().splitlines()] for path in found}
        longest = max(found, key=lambda path: len(lists[path]), default="")
        for path in (path for path in found if lists[path] != lists[longest][: len(lists[path])]):
            raise ValueError(f"{path} and {longest} list other classes, or in another order")
        return lists.get(longest, [])

    def key(self, path: str) -> tuple[str, ...]:
        """The same for an image and for its label file."""
        return _parts(os.path.splitext(path[len(self.root) :])[0] + ".png")

    def split_of(self, path: str) -> str:
        """By the names of its folders below the root."""
        return self._split_of_folder(os.path.dirname(path))

    @functools.cached_property
    def _index(self) -> tuple[dict[tuple[str, ...], list[str]], set[str], set[str]]:
        """The images by every ending of their paths, the names of their folders, and their splits."""
        endings, parents = defaultdict(list), set[str]()
        for path in self.images:
            parts = _parts(path[len(self.root) :])
            parents.update(parts[-2:-1])
            for start in range(len(parts)):
                endings[parts[start:]].append(path)
        return endings, parents, set(map(self.split_of, self.images))

    def image(self, name: str, label_file: str, split: str) -> str | None:
        """The image whose path ends most like `name`, whatever its case and suffix."""
        endings, parents, splits = self._index
        parts = _parts(name)
        least = 2 if parents.intersection(parts[-2:-1]) else 1  # in a folder that exists, and not a namesake elsewhere
        for start in range(len(parts) - least + 1):
            found = [x for x in endings.get(parts[start:], ()) if not self._is_derived(x, label_file)]
            if split and split in splits:
                found = [path for path in found if self.split_of(path) in (split, "")]
            if found:
                return found[0] if len(found) == 1 else self._nearest(found, name, label_file, split)
        return None

    def _is_derived(self, path: str, label_file: str) -> bool:
        """Whether it is a mask that has its image's name."""
        home = os.path.dirname(path)
        return home != os.path.dirname(label_file) and bool(_DERIVED.search(home[len(self.root) - 1 :]))

    def _nearest(self, found: list[str], name: str, label_file: str, split: str) -> str:
        def rank(path: str) -> tuple[bool, bool, int]:
            same_name = os.path.basename(path) == os.path.basename(name.replace("\\", "/"))
            shared = os.path.commonpath([os.path.abspath(path), os.path.abspath(label_file)])
            return self.split_of(path) == split, same_name, len(shared)

        first, second = sorted(found, key=rank, reverse=True)[:2]
        if rank(first) == rank(second):
            raise ValueError(f"{label_file} may mean {first} or {second}. Move or rename one")
        return first


def _is_shown(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def _parts(name: str) -> tuple[str, ...]:
    *folders, last = unicodedata.normalize("NFC", name.strip()).casefold().replace("\\", "/").split("/")
    stem, suffix = os.path.splitext(last)
    return *(folder for folder in folders if folder not in ROLES), stem if suffix in SUFFIXES else last
