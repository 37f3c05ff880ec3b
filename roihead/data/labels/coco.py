"""COCO files, in COCO's own layout, Roboflow's, CVAT's or any other that has the images below the root."""

import os

from ..._files import read_text
from ..coco import CocoFile
from .folder import Folder, split_named
from .labels import UNUSED, Labels


def read(folder: Folder, labels: Labels) -> bool:
    files = folder.files(".json")
    files = [path for path in files if _is_coco(path)]
    # COCO itself has several tasks' files for the same images.
    instances = {_split(path, folder): path for path in files if os.path.basename(path).startswith("instances_")}
    for path in [x for x in files if _split(x, folder) in instances and "instances_" not in os.path.basename(x)]:
        labels.leave_out(UNUSED, "its split also has an instances file", path)
        files.remove(path)
    splits = {path: _split(path, folder) for path in files}
    for path in files:
        if splits[path] or "train" not in splits.values():
            read_file(path, folder, labels)
        else:
            labels.leave_out(UNUSED, "the file's name has no split, while others do", path)
    return bool(files)


def _is_coco(path: str) -> bool:
    """A file that is cut short counts too, so that it is not passed over."""
    text = read_text(path)
    is_cut = bool(split_named(os.path.basename(path))) and not text.rstrip().endswith(("}", "]"))
    return is_cut or ('"images"' in text and ('"categories"' in text or '"file_name"' in text))


def _split(path: str, folder: Folder) -> str:
    return split_named(os.path.basename(path)) or folder.split_of(path)


def read_file(path: str, folder: Folder, labels: Labels) -> None:
    listed, split, home = CocoFile(path), _split(path, folder), os.path.dirname(path)
    for category in listed.categories:
        if labels.categories.setdefault(category["id"], category["name"]) != category["name"]:
            labels.categories[path, category["id"]] = category["name"]  # files need not agree on ids
        labels.keypoint_names = labels.keypoint_names or list(map(str, category.get("keypoints") or ()))
    for image_id, name in listed.images.items():
        exact = (os.path.join(place, name) for place in (home, folder.root))
        image = next(filter(os.path.isfile, exact), None) or folder.image(name, path, split)
        if example := labels.add(image, name, split, listed.size_of(image_id)):
            example.objects.extend(listed.objects(image_id, example.size))
    if (boxes := [row["bbox"] for row in listed.index.anns.values()]) and all(0 < max(box) <= 1 for box in boxes):
        raise ValueError(f"the boxes of {path} all lie within 0..1, but COCO's are in pixels")
