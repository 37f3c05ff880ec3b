"""Finds a data set's label images, and the image that each belongs to."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from .folder import IMAGE_FOLDERS, Folder, stem_of

_NAME_SUFFIX = re.compile(r"(?i)[-_.](cp_masks|masks?|labels?|seg)(?=\.\w+$)")
_LABEL_FOLDER = re.compile(r"(?i)(^|/)(masks|labels)/")
_OBJECT_NUMBER = re.compile(r"[-_.]\d+(?=\.\w+$)")


class MaskFiles(NamedTuple):
    """The label images of one image: a single one with all its objects, or one for each object."""

    image: str | None  # None if it is missing
    paths: list[str]
    is_per_object: bool = False


def is_label_image(relative_path: str) -> bool:
    """Tells whether a file lies in `masks` or `labels`, or has a name such as `a_masks.png`."""
    return bool(_NAME_SUFFIX.search(relative_path) or _LABEL_FOLDER.search(relative_path))


def pair_with_images(files: list[str], folder: Folder) -> list[MaskFiles]:
    """Groups label images by their image.

    With a file for each object, the image a.png has `a/masks/*` beside `a/images/a.png`, or `masks/a/*`, or
    `masks/a_1.png`, `masks/a_2.png` and so on.
    """
    groups = list(_find_groups(files, folder))
    if all(len(group.paths) == 1 for group in groups):  # then each file has all the objects, whatever its name
        return [group._replace(is_per_object=False) for group in groups]
    return groups


def _find_groups(files: list[str], folder: Folder) -> Iterator[MaskFiles]:
    label_files = set(files)
    files_by_folder = defaultdict(list)
    for path in files:
        files_by_folder[os.path.dirname(path)].append(path)
    images_by_owner = defaultdict(list)
    for path in folder.images:
        if path not in label_files:
            images_by_owner[_owner_of(os.path.dirname(path))].append(path)

    def find(name: str, label_file: str) -> str | None:
        image = folder.find_image(name, label_file, folder.split_of(label_file))
        return None if image in label_files else image

    def find_by_name(name: str, label_file: str) -> str | None:
        name = _NAME_SUFFIX.sub("", name)
        cellpose_name = f"{os.path.splitext(name)[0]}_img"
        return find(name, label_file) or find(cellpose_name, label_file)

    for mask_folder, paths in files_by_folder.items():
        named_images = [find_by_name(folder.relative(path), path) for path in paths]
        shared_image = None
        if _is_named(mask_folder, "masks", "labels"):
            owner = os.path.dirname(mask_folder)
            shared_image = _only_image(owner, images_by_owner[owner], named_images, folder)
        elif _LABEL_FOLDER.search(folder.relative(mask_folder)):
            shared_image = find(folder.relative(mask_folder), paths[0])
        if shared_image:
            yield MaskFiles(shared_image, paths, is_per_object=True)
            continue
        numbered_files = defaultdict(list)
        for path, image in zip(paths, named_images, strict=True):
            if image is None and (owner_image := find_by_name(_OBJECT_NUMBER.sub("", folder.relative(path)), path)):
                numbered_files[owner_image].append(path)
            else:
                yield MaskFiles(image, [path])
        labelled = set(named_images)
        for image, numbered in numbered_files.items():
            if image in labelled:  # so these are the masks of other images, which are missing
                yield from (MaskFiles(None, [path]) for path in numbered)
            else:
                yield MaskFiles(image, numbered, is_per_object=True)


def _only_image(owner: str, images: list[str], named_images: list[str | None], folder: Folder) -> str | None:
    """Returns the image that all of a folder's masks belong to, if `owner` is the folder of that one image.

    Args:
        owner: the folder above the masks' folder.
        images: the images in it, or in its `images`.
        named_images: the image that each mask's name fits, if any.
    """
    if len(images) != 1:
        return None
    if stem_of(images[0]) == os.path.basename(owner):
        return images[0]
    # A data set or a split may also have just one image left, beside the mask of a missing one.
    is_whole_set = not folder.relative(owner) or folder.split_of(os.path.join(owner, "")) != folder.split_of(owner)
    if images[0] in named_images or (is_whole_set and len(named_images) == 1):
        return None
    return images[0]


def _owner_of(image_folder: str) -> str:
    return os.path.dirname(image_folder) if _is_named(image_folder, *IMAGE_FOLDERS) else image_folder


def _is_named(path: str, *names: str) -> bool:
    return os.path.basename(path).lower() in names
