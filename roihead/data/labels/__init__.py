"""Reads a data set as labelling tools save it. Each format has a module, whose `read` says whether it found one."""

import os
from pathlib import Path

from ..._files import PathLike
from . import coco, dota, instances, labelme, voc, yolo
from .folder import ROLES, Folder
from .labels import Labels

_FORMATS = {"COCO": coco, "DOTA": dota, "YOLO": yolo, "Pascal VOC": voc, "LabelMe": labelme, "label-image": instances}


def read_labels(data: PathLike) -> Labels:
    """`data` is a folder, a COCO file or a data.yaml."""
    path, labels = Path(os.path.abspath(data)), Labels()
    if not path.exists():
        raise FileNotFoundError(f"there is no file or folder {path}")
    if path.is_dir():
        folder = Folder(path)
        labels.format = next((name for name, reader in _FORMATS.items() if reader.read(folder, labels)), "")
        if not labels.format:
            raise ValueError(f"{path} has {len(folder.images):,} images, but no {' or '.join(_FORMATS)} labels")
    elif path.suffix.lower() in (".yaml", ".yml"):
        labels.format = "YOLO"
        yolo.read_config(str(path), labels)
    elif path.suffix.lower() == ".json":
        labels.format, home = "COCO", path.parent
        coco.read_file(str(path), Folder(home.parent if home.name.lower() in ROLES else home), labels)
    else:
        raise ValueError(f"{path} is not a COCO file or a data.yaml. For other labels, give their folder")
    if not labels.class_names():
        crowds = ", only crowds or difficult ones, which are ignored" * any(labels.objects())
        raise ValueError(
            "\n".join([f"the {labels.format} labels in {path} have no objects{crowds}", *labels.problems()])
        )
    counts = {len(item.keypoints) // 3 for item in labels.objects() if item.keypoints}
    counts |= {len(labels.keypoint_names)} if counts and labels.keypoint_names else set()
    if len(counts) > 1:
        raise ValueError(
            f"the objects and the names in {path} have {sorted(counts)} keypoints, but all must have equally many"
        )
    return labels


__all__ = ["Labels", "read_labels"]
