"""COCO files, in COCO's own layout, Roboflow's, CVAT's or any other that has the images below the root."""

import codecs
import functools
import os
import re
from pathlib import Path

from ...structures.dataset import NO_SPLIT, UNUSED
from .builder import DatasetBuilder
from .coco_file import CocoFile
from .folder import ROLE_FOLDERS, Folder
from .split_names import split_named

_OBJECT_START = re.compile(rb"(\xef\xbb\xbf)?\s*\{")


def read(folder: Folder, builder: DatasetBuilder) -> bool:
    """Adds the folder's COCO files to the builder, and returns whether there were any."""
    splits = {path: folder.split_of_file(path) for path in folder.files(".json") if _is_coco(path)}
    # COCO itself has instances, keypoints and captions files for the same images. Only the instances are read.
    with_instances = {
        (os.path.dirname(path), split)
        for path, split in splits.items()
        if os.path.basename(path).startswith("instances_")
    }
    training_files = [path for path, split in splits.items() if split == "train"]
    for path, split in splits.items():
        if (os.path.dirname(path), split) in with_instances and "instances_" not in os.path.basename(path):
            builder.skip(UNUSED, "its split also has an instances file", path)
        elif split == NO_SPLIT and any(other.startswith(_home_of(path)) for other in training_files):
            builder.skip(UNUSED, "the file's name has no split, while others do", path)
        else:
            read_file(path, folder, builder)
    return bool(splits)


def read_file(path: str, folder: Folder, builder: DatasetBuilder) -> None:
    """Adds one COCO file's categories, images and annotations to the builder. The images lie in `folder`."""
    coco = CocoFile(path, builder.angles, builder.keeps_fields)
    split = folder.split_of_file(path)
    builder.use(path)
    builder.add_categories(coco.categories)
    builder.name_keypoints(coco.keypoint_names, [], path)
    builder.dataset.skeleton = builder.dataset.skeleton or coco.skeleton
    for image in coco.images:
        is_for_rotated = functools.partial(coco.is_for_rotated, image)
        listed = builder.find_listed_image(image.file_name, path, split)
        sample = builder.add_listed_image(listed, image.size, is_for_rotated)
        if sample:
            sample.annotations.extend(coco.annotations(image, sample.size))
    if coco.has_normalised_boxes:
        raise ValueError(f"the boxes of {path} all lie within 0..1, but COCO's are in pixels")


def _home_of(path: str) -> str:
    """Returns the folder that a file speaks for, with a slash at the end. For `annotations`, that is the parent."""
    folder = Path(path).parent
    return os.path.join(folder.parent if folder.name.lower() in ROLE_FOLDERS else folder, "")


def _is_coco(path: str) -> bool:
    """Tells whether a JSON file looks like a COCO file, without parsing it.

    A file that is named after a split and is cut short counts too, so that the damage is reported and not passed over.
    """
    if not os.path.isfile(path):
        return False
    data = Path(path).read_bytes()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # so that it is refused by name
        data = data[2:].replace(b"\0", b"")
    if data and not _OBJECT_START.match(data):
        return False
    if b'"images"' in data and (b'"categories"' in data or (b'"file_name"' in data and b'"annotations"' in data)):
        return True
    return not data.rstrip().endswith(b"}") and split_named(os.path.basename(path)) != NO_SPLIT
