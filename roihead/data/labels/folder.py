"""The files of a data set: which there are, which split each belongs to, and which image a label file means."""

import functools
import os
import re
import unicodedata
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from ..._files import read_text
from ...structures.dataset import NO_SPLIT
from ..images.files import IMAGE_SUFFIXES

CLASS_LIST_NAMES = ("classes.txt", "labels.txt", "class_names.txt", "obj.names", "classes.names", "_darknet.labels")
# Folders that only say what kind of file they hold, or nothing at all.
ROLE_FOLDERS = {
    *("images", "jpegimages", "img", "imgs"),
    *("annotations", "ann", "labels", "labeltxt", "annfiles", "masks"),
    *("..", ".", ""),
}
_SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "trainval": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
_OUTPUT_FILES = {"checkpoint.pth", "metrics.png", "precision_recall.png", "results.json"}  # that our commands write
_MASK_FOLDER = re.compile("(?i)/(masks|labels|segmentationclass|segmentationobject)(/|$)")

PathKey = tuple[str, ...]  # the parts of a path that an image and its label file share


def split_named(name: str) -> str:
    """Returns the split that the last such word in `name` stands for, or `NO_SPLIT`."""
    splits = [_SPLIT_WORDS[word] for word in re.findall("[a-z]+", name.lower()) if word in _SPLIT_WORDS]
    if not splits:
        return NO_SPLIT
    if splits[-2:] == ["train", "val"]:  # as in "train_val"
        return "train"
    return splits[-1]


def stem_of(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


class _ImageIndex(NamedTuple):
    by_ending: dict[PathKey, list[str]]  # each image under every ending of its key
    parent_names: set[str]
    splits: set[str]


class Folder:
    """A data set's folder, at any depth. Hidden files and our own output folders do not count, and links are followed.

    Paths are strings that start with `root`, since pathlib is too slow for 100,000 files.
    """

    def __init__(self, root: Path) -> None:
        self.root = os.path.join(root, "")  # with a slash at its end
        self._split_of_folder = functools.cache(lambda folder: split_named(self.relative(folder)))

    def relative(self, path: str) -> str:
        return path[len(self.root) :]

    def relative_stem(self, path: str) -> str:
        """Returns the path below the root, without its suffix."""
        return os.path.splitext(self.relative(path))[0]

    def files(self, *suffixes: str) -> list[str]:
        return sorted(path for suffix in suffixes for path in self._files_by_suffix.get(suffix, ()))

    @functools.cached_property
    def images(self) -> list[str]:
        return self.files(*IMAGE_SUFFIXES)

    def class_list(self) -> list[str]:
        """Reads the files of class names, which must agree. labelImg only appends to its lists, so the longest wins."""
        lists = {}
        for path in self.files(".txt", ".names", ".labels"):
            if os.path.basename(path).lower() in CLASS_LIST_NAMES:
                lists[path] = [line.strip() for line in read_text(path).strip().splitlines()]
        if not lists:
            return []
        longest = max(lists, key=lambda path: len(lists[path]))
        for path, names in lists.items():
            if names != lists[longest][: len(names)]:
                raise ValueError(f"{path} and {longest} list other classes, or in another order")
        return lists[longest]

    def key(self, path: str) -> PathKey:
        """Returns a key that is the same for an image and for its label file."""
        return _path_key(self.relative_stem(path) + ".png")

    def split_of(self, path: str) -> str:
        """Returns the split that the names of its folders below the root stand for."""
        return self._split_of_folder(os.path.dirname(path))

    def find_image(self, name: str, label_file: str, split: str) -> str | None:
        """Returns the image whose path ends most like `name`, whatever its case and suffix."""
        index = self._image_index
        key = _path_key(name)
        # If the name's folder exists, an image of the same name in another folder is a different one.
        min_parts = 2 if len(key) > 1 and key[-2] in index.parent_names else 1
        for start in range(len(key) - min_parts + 1):
            candidates = [path for path in index.by_ending.get(key[start:], ()) if not self._is_mask(path, label_file)]
            if split != NO_SPLIT and split in index.splits:
                candidates = [path for path in candidates if self.split_of(path) in (split, NO_SPLIT)]
            if len(candidates) == 1:
                return candidates[0]
            if candidates:
                return self._closest(candidates, name, label_file, split)
        return None

    @functools.cached_property
    def _files_by_suffix(self) -> dict[str, list[str]]:
        files = defaultdict(list)
        visited = set()
        for folder, subfolders, names in os.walk(self.root, followlinks=True):
            real_folder = os.path.realpath(folder)
            is_output_folder = folder != self.root and not _OUTPUT_FILES.isdisjoint(names)
            if real_folder in visited or is_output_folder:
                subfolders.clear()
                continue
            visited.add(real_folder)
            subfolders[:] = sorted(name for name in subfolders if not _is_hidden(name))
            for name in names:
                if not _is_hidden(name) and name not in _OUTPUT_FILES:
                    files[os.path.splitext(name)[1].lower()].append(os.path.join(folder, name))
        return files

    @functools.cached_property
    def _image_index(self) -> _ImageIndex:
        index = _ImageIndex(defaultdict(list), set(), set())
        for path in self.images:
            key = _path_key(self.relative(path))
            for start in range(len(key)):
                index.by_ending[key[start:]].append(path)
            if len(key) > 1:
                index.parent_names.add(key[-2])
            index.splits.add(self.split_of(path))
        return index

    def _is_mask(self, path: str, label_file: str) -> bool:
        """Tells whether it is a mask that has the same name as its image."""
        folder = os.path.dirname(path)
        return folder != os.path.dirname(label_file) and bool(_MASK_FOLDER.search(f"/{self.relative(folder)}"))

    def _closest(self, candidates: list[str], name: str, label_file: str, split: str) -> str:
        def closeness(path: str) -> tuple[bool, bool, int]:
            has_same_name = os.path.basename(path) == os.path.basename(name.replace("\\", "/"))
            common_folder = os.path.commonpath([os.path.abspath(path), os.path.abspath(label_file)])
            return self.split_of(path) == split, has_same_name, len(common_folder)

        first, second, *_ = sorted(candidates, key=closeness, reverse=True)
        if closeness(first) == closeness(second):
            raise ValueError(f"{label_file} may mean {first} or {second}. Move or rename one")
        return first


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _path_key(name: str) -> PathKey:
    """Splits a path into lower-case parts, without role folders and without an image's suffix."""
    *folders, file = unicodedata.normalize("NFC", name.strip()).casefold().replace("\\", "/").split("/")
    stem, suffix = os.path.splitext(file)
    if suffix in IMAGE_SUFFIXES:
        file = stem
    return *(folder for folder in folders if folder not in ROLE_FOLDERS), file
