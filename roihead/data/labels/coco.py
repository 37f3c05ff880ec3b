"""COCO files, in COCO's own layout, Roboflow's, CVAT's or any other that has the images below the root."""

import os
from pathlib import Path

from ..._files import read_text
from ...structures.dataset import NO_SPLIT, UNUSED
from .builder import DatasetBuilder
from .coco_file import CocoFile
from .folder import ROLE_FOLDERS, Folder, split_named


def read(folder: Folder, builder: DatasetBuilder) -> bool:
    """Adds the folder's COCO files to the builder, and returns whether there were any."""
    splits = {path: _split_of(path, folder) for path in folder.files(".json") if _is_coco(path)}
    # COCO itself has instances, keypoints and captions files for the same images. Only the instances are read.
    with_instances = {split for path, split in splits.items() if os.path.basename(path).startswith("instances_")}
    for path, split in splits.items():
        if split in with_instances and "instances_" not in os.path.basename(path):
            builder.skip(UNUSED, "its split also has an instances file", path)
        elif split == NO_SPLIT and "train" in splits.values():
            builder.skip(UNUSED, "the file's name has no split, while others do", path)
        else:
            read_file(path, folder, builder)
    return bool(splits)


def read_file(path: str, folder: Folder, builder: DatasetBuilder) -> None:
    """Adds one COCO file's categories, images and annotations to the builder. The images lie in `folder`."""
    coco = CocoFile(path)
    dataset = builder.dataset
    split = _split_of(path, folder)
    for id, name in coco.categories:
        if dataset.categories.setdefault(id, name) != name:  # another file uses this id for another class
            dataset.categories[path, id] = name
    dataset.keypoint_names = dataset.keypoint_names or coco.keypoint_names
    for image in coco.images:
        image_path = _find_image(image.file_name, path, folder, split)
        sample = builder.add_image(image_path, image.file_name, split, image.size)
        if sample:
            sample.annotations.extend(coco.annotations(image._replace(size=sample.size)))
    if coco.has_normalised_boxes:
        raise ValueError(f"the boxes of {path} all lie within 0..1, but COCO's are in pixels")


def root_of(path: Path) -> Path:
    """Returns the folder below which a COCO file's images lie. For a file in `annotations`, that is the parent."""
    folder = Path(os.path.abspath(path)).parent
    return folder.parent if folder.name.lower() in ROLE_FOLDERS else path.parent


def _find_image(file_name: str, label_file: str, folder: Folder, split: str) -> str | None:
    for base in (os.path.dirname(label_file), folder.root):
        path = os.path.join(base, file_name)
        if os.path.isfile(path):
            return path
    return folder.find_image(file_name, label_file, split)


def _is_coco(path: str) -> bool:
    """Tells whether a JSON file looks like a COCO file, without parsing it.

    A file that is named after a split and is cut short counts too, so that the damage is reported and not passed over.
    """
    text = read_text(path)
    is_cut_short = split_named(os.path.basename(path)) != NO_SPLIT and not text.rstrip().endswith(("}", "]"))
    return is_cut_short or ('"images"' in text and ('"categories"' in text or '"file_name"' in text))


def _split_of(path: str, folder: Folder) -> str:
    return split_named(os.path.basename(path)) or folder.split_of(path)
