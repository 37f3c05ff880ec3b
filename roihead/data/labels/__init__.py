"""Reads a data set as labelling tools save it.

Each format has a module, with a function `read(folder, builder)`. If the folder holds labels of that format, `read`
adds the images and their annotations to the builder and returns True. Otherwise it returns False.
"""

import os
from pathlib import Path

from ..._files import PathLike
from ...structures.dataset import UNUSED, Dataset, annotations_of
from . import coco, dota, label_images, labelme, voc, yolo
from .builder import DatasetBuilder
from .folder import Folder
from .options import LabelOptions

__all__ = ["LABEL_FILE_SUFFIXES", "LabelOptions", "NoLabelsError", "coco", "label_images", "read_dataset"]

# The suffixes of a file that describes a whole data set.
LABEL_FILE_SUFFIXES = (".json", ".yaml", ".yml")
_READERS = {
    "COCO": coco.read,
    "DOTA": dota.read,
    "YOLO": yolo.read,
    "Pascal VOC": voc.read,
    "LabelMe": labelme.read,
    label_images.FORMAT: label_images.read,
}


class NoLabelsError(ValueError):
    """Raised for a folder that holds no labels of any known format."""


def read_dataset(data: PathLike, options: LabelOptions | None = None) -> Dataset:
    """Reads a folder, a COCO file or a data.yaml."""
    path = Path(os.path.abspath(data))
    if not path.exists():
        raise FileNotFoundError(f"there is no file or folder {path}")
    builder = DatasetBuilder(Folder(path if path.is_dir() else path.parent), options or LabelOptions())
    dataset = builder.dataset
    dataset.source = os.fspath(data)
    dataset.root = os.path.dirname(builder.folder.root)
    if path.is_dir():
        dataset.format = _read_folder(builder.folder, builder)
    elif path.suffix.lower() == ".json":
        dataset.format = "COCO"
        coco.read_file(str(path), Folder(coco.root_of(path)), builder)
    elif path.suffix.lower() in LABEL_FILE_SUFFIXES:
        dataset.format = "YOLO"
        yolo.read_config(str(path), Folder(path.parent), builder)
    else:
        raise ValueError(f"{path} is not a COCO file or a data.yaml. For other labels, give their folder")
    _check_annotations(dataset, path)
    return dataset


def _read_folder(folder: Folder, builder: DatasetBuilder) -> str:
    """Reads the first format that the folder holds, and returns its name."""
    for name, read in _READERS.items():
        if read(folder, builder):
            for path in folder.own_outputs:
                builder.skip(UNUSED, "the file is a result of roihead", path)
            for path in folder.output_folders:
                builder.skip(UNUSED, "the folder holds results of roihead, such as a results.json", path)
            return name
    message = f"{Path(folder.root)} has {len(folder.images):,} images, but no {' or '.join(_READERS)} labels"
    if folder.own_outputs:
        message += (
            f". Results of roihead, such as {min(folder.own_outputs)}, count as labels only once they are edited, or "
            "copied to another folder"
        )
    raise NoLabelsError(message)


def _check_annotations(dataset: Dataset, path: Path) -> None:
    """Raises if the data set has no objects, or if its objects differ in their number of keypoints."""
    annotations = list(annotations_of(dataset.samples()))
    if not dataset.class_names():
        message = f"the {dataset.format} labels in {path} have no objects"
        if annotations:
            message += ", only crowds or difficult ones, which are ignored"
        raise ValueError("\n".join([message, *dataset.describe_skipped()]))
    keypoint_counts = {len(annotation.keypoints) // 3 for annotation in annotations if annotation.keypoints}
    if keypoint_counts and dataset.keypoint_names:
        keypoint_counts.add(len(dataset.keypoint_names))
    if len(keypoint_counts) > 1:
        raise ValueError(
            f"the objects and the names in {path} have {sorted(keypoint_counts)} keypoints, but all must have "
            "equally many"
        )
