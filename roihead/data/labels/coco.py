"""COCO files, in COCO's own layout, Roboflow's, CVAT's or any other that has the images below the root."""

import os

from ..._files import read_text
from ..coco import CocoFile
from .folder import Folder, split_named
from .labels import UNUSED, Labels


def read(folder: Folder, labels: Labels) -> bool:
    files = folder.files(".json")
    # COCO itself has several tasks' files for the same images.
    files = [path for path in files if os.path.basename(path).startswith("instances_")] or files
    files = [path for path in files if '"categories"' in (text := read_text(path)) and '"images"' in text]
    splits = {path: _split(path, folder) for path in files}
    for path in files:
        if splits[path] or "train" not in splits.values():
            read_file(path, folder, labels)
        else:
            labels.leave_out(UNUSED, "the file's name has no split, while others do", path)
    return bool(files)


def _split(path: str, folder: Folder) -> str:
    return split_named(os.path.basename(path)) or folder.split_of(path)


def read_file(path: str, folder: Folder, labels: Labels) -> None:
    listed, split, home = CocoFile(path), _split(path, folder), os.path.dirname(path)
    for category in listed.categories:
        if labels.categories.setdefault(category["id"], category["name"]) != category["name"]:
            labels.categories[path, category["id"]] = category["name"]  # files need not agree on ids
        labels.keypoint_names = labels.keypoint_names or list(map(str, category.get("keypoints") or ()))
    for image_id, name in listed.images.items():
        beside = os.path.join(home, name)
        image = beside if os.path.isfile(beside) else folder.image(name, path, split)
        if example := labels.add(image, name, split, listed.size_of(image_id)):
            example.objects.extend(listed.objects(image_id, example.size))
