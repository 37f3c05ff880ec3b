"""The files of a data set: which there are, which split each belongs to, and which image a label file means."""

import bisect
import copy
import functools
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..._output_folder import RECORD_NAME, OwnOutputs
from ...structures.dataset import NO_SPLIT
from ..images.files import IMAGE_SUFFIXES
from .split_names import is_plain_split_name, split_named
from .unrecorded_outputs import OUTPUT_MARKS, unrecorded_outputs

CLASS_LIST_NAMES = ("classes.txt", "labels.txt", "class_names.txt", "obj.names", "classes.names", "_darknet.labels")
IMAGE_FOLDERS = ("images", "image", "jpegimages", "img", "imgs")
_MASK_FOLDERS = ("masks", "mask", "labels", "label", "annotations", "gt", "ground_truth", "groundtruth")
# A role folder's name says only what kind of file it holds, or nothing at all. Such folders are ignored when an image
# is paired with its label file, so that images/train/a.jpg matches labels/train/a.txt.
ROLE_FOLDERS = {
    *IMAGE_FOLDERS,
    *_MASK_FOLDERS,
    *("ann", "labeltxt", "annfiles"),
    *("..", ".", ""),
}
# The image files in such a folder show labels, as masks or drawn on their photographs.
_PICTURE_FOLDER = re.compile(r"masks|labels|segmentation(class|object)\w*|.*visuali[sz]ations?|.*_viz|viz|overlays?")
_ROLE = "|".join((*IMAGE_FOLDERS, *_MASK_FOLDERS))
_ROLE_AFFIX = re.compile(rf"^({_ROLE})[-_ ]|[-_ ]({_ROLE})$")  # as in train_images and labels_val
_LOSSLESS_SUFFIXES = (".png", ".tif", ".tiff", ".bmp", ".gif")

PathKey = tuple[str, ...]  # the parts of a path that an image and its label file share


def stem_of(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def parent_of(path: str) -> str:
    """Returns a file's folder, several times faster than `os.path.dirname`."""
    return path.rpartition("/")[0]


def paths_below(folder: str, sorted_paths: Sequence[str]) -> Sequence[str]:
    """Returns the paths that lie in a folder, at any depth."""
    folder = folder.rstrip("/")
    # "0" is the character after the slash.
    return sorted_paths[bisect.bisect_left(sorted_paths, f"{folder}/") : bisect.bisect_left(sorted_paths, f"{folder}0")]


class _Listing(NamedTuple):
    by_suffix: dict[str, list[str]]
    own_outputs: list[str]


class _ImageIndex(NamedTuple):
    by_ending: dict[PathKey, list[str]]  # an image with the key (a, b, c) is under (a, b, c), (b, c) and (c,)
    parent_names: set[str]  # the last folder in each image's key
    splits: set[str]  # the splits that have images


class Folder:
    """A data set's folder, at any depth. Hidden files and our own results do not count, and links are followed.

    Paths are strings that start with `root`, since pathlib is too slow for 100,000 files.

    Args:
        root: an absolute path.
        only: a label file that the user has named. The folder then has its images, and no other file but this.
    """

    def __init__(self, root: Path, only: str | None = None) -> None:
        self.root = os.path.join(root, "")  # joining with "" adds a slash at the end
        self._only = only
        self._label_folders: tuple[str, ...] = ()
        self._split_of_folder = functools.cache(self._find_split)
        self._key_of_folder = functools.cache(lambda folder: _folder_key(self.relative(folder)))
        self._holds_masks = functools.cache(self._find_masks)
        self._picture_folder = functools.cache(self._find_picture_folder)

    def relative(self, path: str) -> str:
        return path[len(self.root) :]

    def relative_stem(self, path: str) -> str:
        """Returns the path below the root, without its suffix."""
        return os.path.splitext(self.relative(path))[0]

    def files(self, *suffixes: str) -> list[str]:
        if self._only and IMAGE_SUFFIXES.isdisjoint(suffixes):
            return [self._only] if self._only.lower().endswith(suffixes) else []
        paths = sorted(path for suffix in suffixes for path in self._listing.by_suffix.get(suffix, ()))
        if self._label_folders and IMAGE_SUFFIXES.isdisjoint(suffixes):
            return [path for path in paths if path.startswith(self._label_folders)]
        return paths

    def with_labels_only_in(self, subfolders: tuple[str, ...]) -> "Folder":
        """Returns the folder with all its images, but with no other files than those in `subfolders`."""
        folder = copy.copy(self)
        folder._label_folders = subfolders
        return folder

    @functools.cached_property
    def images(self) -> list[str]:
        return self.files(*IMAGE_SUFFIXES)

    @functools.cached_property
    def image_folders(self) -> list[str]:
        return sorted({parent_of(path) for path in self.images})

    @property
    def own_outputs(self) -> list[str]:
        """The files that roihead wrote."""
        return self._listing.own_outputs

    def key(self, path: str) -> PathKey:
        """Returns a key that is the same for an image and for its label file."""
        folder, _, name = path.rpartition("/")
        return *self._key_of_folder(folder), _fold(name.rpartition(".")[0] or name)

    def split_of(self, path: str) -> str:
        """Returns the split of the outermost folder below the root that names one, of those that hold a file."""
        return self._split_of_folder(parent_of(path))

    def split_within(self, manifest: str, split: str) -> str:
        """Returns the split of images that a manifest puts in `split`. It cannot undo a folder that holds them out."""
        outer = self.split_of(manifest)
        return outer if outer in ("val", "test") or split == NO_SPLIT else split

    def split_of_file(self, path: str) -> str:
        """Returns the split of a file that labels many images.

        Its folders decide, and otherwise its name. But train.json and val.json may divide a training folder.
        """
        folder, name = os.path.split(path)
        outer = self.split_of(path)
        if outer == "train" and split_named(name) in ("val", "test"):
            beside = [other for other in self.files(Path(name).suffix.lower()) if os.path.dirname(other) == folder]
            if any(split_named(stem_of(other)) == "train" for other in beside):
                return split_named(name)
        return outer or split_named(stem_of(name))

    def is_among_masks(self, image: str) -> bool:
        """Tells whether an image file lies in a folder that is named for masks, and whose files pair with images."""
        return self._holds_masks(parent_of(image))

    def shows_labels(self, image: str, label_file: str = "") -> bool:
        """Tells whether an image file lies in a folder of masks or of drawn labels.

        A folder that also holds the `label_file` has photographs, unless that file is an image itself.
        """
        pictures = self._picture_folder(parent_of(image))
        if not pictures:
            return False
        return not label_file.startswith(pictures) or os.path.splitext(label_file)[1].lower() in IMAGE_SUFFIXES

    def find_image(self, name: str, label_file: str, split: str) -> str | None:
        """Returns the image whose path ends most like `name`, whatever its case and suffix, or None.

        The whole of `name` is tried first, and then ever shorter endings. Raises if two images fit equally well.

        Args:
            name: the image's name or path, as the labels give it.
            label_file: the file that names the image. Of several images that fit, the nearest to this file is chosen.
            split: the label file's split. If that split has images, the images of other splits are not considered.
        """
        images = self.find_images(name, label_file, split)
        if len(images) > 1:
            raise ValueError(f"{label_file} may mean {images[0]} or {images[1]}. Move or rename one")
        return images[0] if images else None

    def find_images(self, name: str, label_file: str, split: str, in_any_split: bool = False) -> list[str]:
        """Returns the images that `find_image` finds equally good. With `in_any_split`, `split` only breaks ties."""
        index = self._image_index
        key = _path_key(name)
        # If the name's folder exists, an image of the same name in another folder is a different one.
        min_parts = 2 if len(key) > 1 and key[-2] in index.parent_names else 1
        for start in range(len(key) - min_parts + 1):
            found = [path for path in index.by_ending.get(key[start:], ()) if not self.shows_labels(path, label_file)]
            if split != NO_SPLIT and split in index.splits and not in_any_split:
                found = [path for path in found if self.split_of(path) in (split, NO_SPLIT)]
            if found:
                return found if len(found) == 1 else self._closest(found, name, label_file, split)
        return []

    @functools.cached_property
    def _listing(self) -> _Listing:
        paths = []
        marks = []
        visited = set()
        for folder, subfolders, names in os.walk(self.root, followlinks=True):
            real_folder = os.path.realpath(folder)
            if real_folder in visited:
                subfolders.clear()
                continue
            visited.add(real_folder)
            subfolders[:] = sorted(name for name in subfolders if not _is_hidden(name))
            prefix = os.path.join(folder, "")
            paths += [prefix + name for name in names if not _is_hidden(name)]
            if folder != self.root and RECORD_NAME not in names:
                marks += [prefix + name for name in OUTPUT_MARKS.keys() & names if os.path.isfile(prefix + name)]
        paths.sort()
        unrecorded = {path for mark in marks for path in unrecorded_outputs(mark, paths_below(parent_of(mark), paths))}
        recorded = OwnOutputs(given=self.root)
        listing = _Listing(defaultdict(list), [])
        for path in paths:
            if path in unrecorded or path in recorded:
                listing.own_outputs.append(path)
            else:
                listing.by_suffix[path[path.rfind(".") :].lower()].append(path)
        return listing

    @functools.cached_property
    def _image_index(self) -> _ImageIndex:
        index = _ImageIndex(defaultdict(list), set(), set())
        for path in self.images:
            key = self.key(path)
            for start in range(len(key)):
                index.by_ending[key[start:]].append(path)
            if len(key) > 1:
                index.parent_names.add(key[-2])
            index.splits.add(self.split_of(path))
        return index

    def _find_split(self, folder: str) -> str:
        if not folder.startswith(self.root):
            return NO_SPLIT
        path = self.root
        for name in self.relative(folder).split("/"):
            path = os.path.join(path, name)
            if split_named(name) and not self._is_wrapper(path):
                return split_named(name)
        return NO_SPLIT

    def _is_wrapper(self, folder: str) -> bool:
        """Tells whether a folder such as `training_data` holds a whole data set, with splits of its own."""
        if is_plain_split_name(os.path.basename(folder)) and len(paths_below(folder, self.images)) < len(self.images):
            return False
        subfolders = paths_below(folder, self.image_folders)
        names = {name for path in subfolders for name in path[len(folder) :].split("/")}
        splits = {split_named(name) for name in names if is_plain_split_name(name)}
        return "train" in splits and len(splits) > 1

    def _find_masks(self, folder: str) -> bool:
        """Tells whether a folder such as `gt` or `train_masks` holds masks, and no class of photographs."""
        if not folder.startswith(self.root):
            return False
        if not _is_named_for_masks(os.path.basename(folder)):
            return os.path.basename(folder).lower() not in IMAGE_FOLDERS and self._holds_masks(parent_of(folder))
        files = paths_below(folder, self.images)
        if not all(path.lower().endswith(_LOSSLESS_SUFFIXES) for path in files):
            return False
        counts = Counter(map(self.key, files))
        return sum(self._key_counts[key] > count for key, count in counts.items()) > len(counts) / 2

    @functools.cached_property
    def _key_counts(self) -> Counter[PathKey]:
        return Counter(map(self.key, self.images))

    def _find_picture_folder(self, folder: str) -> str:
        """Returns the folder of masks or drawn labels that is or holds `folder`, with a slash at its end, or ""."""
        while folder.startswith(self.root):
            parent, _, name = folder.rpartition("/")
            if name.lower() in IMAGE_FOLDERS:  # as in masks/images, a data set of face masks
                break
            if _PICTURE_FOLDER.fullmatch(name.lower()) or (_is_named_for_masks(name) and self._holds_masks(folder)):
                return f"{folder}/"
            folder = parent
        return ""

    def _closest(self, candidates: list[str], name: str, label_file: str, split: str) -> list[str]:
        """Chooses among images: first by the split, then by the exact path and name, then by their places."""
        name = name.replace("\\", "/")
        is_mask = os.path.splitext(label_file)[1].lower() in IMAGE_SUFFIXES  # whose suffix says nothing of its image's

        def closeness(path: str) -> tuple[int, ...]:
            fits_exactly = "/" in name and path.endswith(f"/{name}")
            has_same_name = os.path.basename(path) == os.path.basename(name)
            common_folder = os.path.commonpath([path, label_file])
            has_same_key = self.key(path) == self.key(label_file)
            is_among_images = os.path.basename(parent_of(path)).lower() in IMAGE_FOLDERS
            likeness = has_same_key if is_mask else fits_exactly
            is_in_split = self.split_of(path) == split
            return is_in_split, likeness, has_same_name, len(common_folder), has_same_key, is_among_images

        ranks = {path: closeness(path) for path in candidates}
        best = max(ranks.values())
        return [path for path in candidates if ranks[path] == best]


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip()).casefold()


def _folder_key(folder: str) -> PathKey:
    return tuple(
        _without_role(name) for name in _fold(folder).replace("\\", "/").split("/") if name not in ROLE_FOLDERS
    )


@functools.lru_cache(maxsize=1024)
def _without_role(name: str) -> str:
    """Returns "train" for "train_images" or "labels_train", and any other name as it is."""
    rest = _ROLE_AFFIX.sub("", name)
    return rest if is_plain_split_name(rest) else name


def _is_named_for_masks(name: str) -> bool:
    name = name.lower()
    return name in _MASK_FOLDERS or name.replace(_without_role(name), "").strip("-_ ") in _MASK_FOLDERS


def _path_key(name: str) -> PathKey:
    """Splits a path into lower-case parts, without role folders and without an image's suffix."""
    *folders, file = _fold(name).replace("\\", "/").split("/")
    stem, dot, suffix = file.rpartition(".")
    if stem and dot + suffix in IMAGE_SUFFIXES:
        file = stem.strip()
    return *[_without_role(folder) for folder in folders if folder not in ROLE_FOLDERS], file
