"""The files of a data set: which there are, which split each belongs to, and which image a label file means."""

import functools
import os
import re
import unicodedata
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from ..._files import read_text
from ..._output_folder import RECORD_NAME, OwnOutputs
from ...structures.dataset import NO_SPLIT
from ..images.files import IMAGE_SUFFIXES

CLASS_LIST_NAMES = ("classes.txt", "labels.txt", "class_names.txt", "obj.names", "classes.names", "_darknet.labels")
# A role folder's name says only what kind of file it holds, or nothing at all. Such folders are ignored when an image
# is paired with its label file, so that images/train/a.jpg matches labels/train/a.txt.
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
# roihead's commands write these files. A subfolder that holds one is an output folder and not part of the data,
# unless it has a record that says which of its files are roihead's.
_OUTPUT_FILES = {"checkpoint.pth", "metrics.png", "precision_recall.png", "results.json"}
_MASK_FOLDER = re.compile("(?i)/(masks|labels|segmentationclass|segmentationobject)(/|$)")

PathKey = tuple[str, ...]  # the parts of a path that an image and its label file share


def split_named(name: str) -> str:
    """Returns the split that a file's or folder's name stands for, or `NO_SPLIT`. The last split word decides."""
    splits = [_SPLIT_WORDS[word] for word in re.findall("[a-z]+", name.lower()) if word in _SPLIT_WORDS]
    if not splits:
        return NO_SPLIT
    if splits[-2:] == ["train", "val"]:  # as in "train_val"
        return "train"
    return splits[-1]


def stem_of(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


class _ImageIndex(NamedTuple):
    by_ending: dict[PathKey, list[str]]  # an image with the key (a, b, c) is under (a, b, c), (b, c) and (c,)
    parent_names: set[str]  # the last folder in each image's key
    splits: set[str]  # the splits that have images


class Folder:
    """A data set's folder, at any depth. Hidden files and our own output folders do not count, and links are followed.

    Paths are strings that start with `root`, since pathlib is too slow for 100,000 files.
    """

    def __init__(self, root: Path) -> None:
        self.root = os.path.join(root, "")  # joining with "" adds a slash at the end
        self.output_folders: list[str] = []  # the subfolders that are passed over, once the folder has been searched
        self.own_outputs: list[str] = []  # the files that roihead wrote, once the folder has been searched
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
        """Returns the class names from files such as classes.txt, or an empty list if there is no such file.

        labelImg appends to its list as classes are added. So the longest list is used, and every other list must match
        the start of the longest.
        """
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
        # `_path_key` removes an image's suffix. Adding one keeps it from shortening a stem such as `a.jpg`.
        return _path_key(self.relative_stem(path) + ".png")

    def split_of(self, path: str) -> str:
        """Returns the split that a file belongs to, going by the names of its folders below the root."""
        return self._split_of_folder(os.path.dirname(path))

    def split_of_file(self, path: str) -> str:
        """Returns the split of a file that labels many images, going by its name and its folders."""
        return split_named(os.path.basename(path)) or self.split_of(path)

    def find_image(self, name: str, label_file: str, split: str) -> str | None:
        """Returns the image whose path ends most like `name`, whatever its case and suffix, or None.

        The whole of `name` is tried first, and then ever shorter endings. Raises if two images fit equally well.

        Args:
            name: the image's name or path, as the labels give it.
            label_file: the file that names the image. Of several images that fit, the nearest to this file is chosen.
            split: the label file's split. If that split has images, the images of other splits are not considered.
        """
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
        own_outputs = OwnOutputs()
        for folder, subfolders, names in os.walk(self.root, followlinks=True):
            real_folder = os.path.realpath(folder)
            is_output_folder = folder != self.root and RECORD_NAME not in names and not _OUTPUT_FILES.isdisjoint(names)
            if is_output_folder:
                self.output_folders.append(folder)
            if real_folder in visited or is_output_folder:
                subfolders.clear()
                continue
            visited.add(real_folder)
            subfolders[:] = sorted(name for name in subfolders if not _is_hidden(name))
            for name in names:
                if _is_hidden(name) or name in _OUTPUT_FILES:
                    continue
                path = os.path.join(folder, name)
                if path in own_outputs:
                    self.own_outputs.append(path)
                else:
                    files[os.path.splitext(name)[1].lower()].append(path)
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
        """Tells whether an image file lies in a folder of masks, other than the label file's folder."""
        folder = os.path.dirname(path)
        return folder != os.path.dirname(label_file) and bool(_MASK_FOLDER.search(f"/{self.relative(folder)}"))

    def _closest(self, candidates: list[str], name: str, label_file: str, split: str) -> str:
        """Chooses among images: first by the split, then by the exact file name, then by nearness to the label file."""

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
