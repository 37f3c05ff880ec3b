"""Reads a data set as labelling tools save it.

Each format has a module, with a function `read(folder, builder)`. If the folder holds labels of that format, `read`
adds the images and their annotations to the builder and returns True. It passes over any file that is not of its
format. Every reader has a builder of its own. merge.py makes one data set of them, and unused_files.py lists the rest.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ..._files import PathLike
from ..._garbage import collecting_garbage_rarely
from ...structures.dataset import Dataset, annotations_of
from ..images.files import IMAGE_SUFFIXES
from . import coco, csv_boxes, cvat, dota, geojson, label_images, labelme, voc, yolo
from .builder import DatasetBuilder
from .folder import IMAGE_FOLDERS, ROLE_FOLDERS, Folder
from .merge import Merger
from .options import LabelOptions
from .split_names import is_plain_split_name
from .unused_files import unused_files
from .yolo_manifest import MANIFEST_SUFFIXES

__all__ = ["LABEL_FILE_SUFFIXES", "LabelOptions", "NoLabelsError", "coco", "label_images", "read_dataset"]

# The suffixes of a file that can describe a whole data set.
LABEL_FILE_SUFFIXES = (".json", *MANIFEST_SUFFIXES, ".xml", ".csv", ".tsv", ".geojson")
_LABEL_FOLDER = re.compile("(?i)anno|label|json|coco")


class _Format(NamedTuple):
    name: str
    read: Callable[[Folder, DatasetBuilder], bool]


# By their names for `--format`. YOLO is first since it has the manifests, and label images yield to all the others.
_FORMATS = {
    "yolo": _Format("YOLO", yolo.read),
    "coco": _Format("COCO", coco.read),
    "dota": _Format("DOTA", dota.read),
    "voc": _Format("Pascal VOC", voc.read),
    "labelme": _Format("LabelMe", labelme.read),
    "cvat": _Format("CVAT", cvat.read),
    "csv": _Format("CSV", csv_boxes.read),
    "geojson": _Format("GeoJSON", geojson.read),
    "masks": _Format(label_images.FORMAT, label_images.read),
}


class NoLabelsError(ValueError):
    """Raised for a folder that holds no labels of any known format."""


@collecting_garbage_rarely()
def read_dataset(
    data: PathLike, options: LabelOptions | None = None, needs_objects: bool = True, keeps_fields: bool = False
) -> Dataset:
    """Reads a folder, or a file that describes a data set, such as a COCO file or a data.yaml.

    Args:
        needs_objects: whether to refuse labels that have no objects.
        keeps_fields: whether annotations get their `attributes`, which takes more time and memory.
    """
    path = Path(os.path.abspath(data))
    options = options or LabelOptions()
    if not path.exists():
        raise FileNotFoundError(f"there is no file or folder {path}")
    if path.is_dir():
        dataset = _read_folder(Folder(path), options, keeps_fields)
    elif path.suffix.lower() in MANIFEST_SUFFIXES:
        dataset = _read_folder(Folder(path.parent), options, keeps_fields, manifest=str(path))
    elif path.suffix.lower() in LABEL_FILE_SUFFIXES:
        dataset = _read_file(path, options, keeps_fields)
    else:
        raise ValueError(f"{path} is not a COCO file or a data.yaml. For other labels, give their folder")
    dataset.source = os.fspath(data)
    if needs_objects:
        _check_has_objects(dataset, path)
    _check_keypoints(dataset, path)
    return dataset


def _read_folder(folder: Folder, options: LabelOptions, keeps_fields: bool, manifest: str | None = None) -> Dataset:
    formats = dict(_FORMATS)
    if manifest:
        if options.format not in (None, "yolo"):
            raise ValueError(f"{manifest} describes YOLO labels. For --format {options.format}, give its folder")
        formats["yolo"] = _Format("YOLO", lambda folder, builder: yolo.read(folder, builder, [manifest]))
    builders = _run_readers(formats, folder, options, keeps_fields)
    if not builders:
        raise NoLabelsError(_describe_no_labels(folder, options))
    merger = Merger(folder, builders)
    dataset = merger.merge()
    if not dataset.samples() and any(skipped.reason == yolo.NO_CLASS_NAMES for skipped in dataset.skipped):
        raise ValueError(f"{folder.root} has YOLO labels, but no data.yaml, classes.txt or --classes to name them")
    dataset.skipped += list(unused_files(folder, merger, dataset, options.format))
    return dataset


def _read_file(path: Path, options: LabelOptions, keeps_fields: bool) -> Dataset:
    """Reads one label file. The other files around it are no part of its data set."""
    folder = Folder(_root_of(path), only=str(path))
    formats = {flag: entry for flag, entry in _FORMATS.items() if flag not in ("yolo", "masks")}
    builders = _run_readers(formats, folder, options, keeps_fields, stops_at_first=True)
    if not builders and path.suffix.lower() == ".json" and options.format in (None, "coco"):
        builders["COCO"] = DatasetBuilder(folder, options, "COCO", keeps_fields=keeps_fields)
        coco.read_file(str(path), folder, builders["COCO"])  # which says what the file lacks
    if not builders:
        raise NoLabelsError(f"{path} holds no labels of {options.format or 'a format that roihead reads'}")
    return Merger(folder, builders).merge()


def _run_readers(
    formats: dict[str, _Format], folder: Folder, options: LabelOptions, keeps_fields: bool, stops_at_first: bool = False
) -> dict[str, DatasetBuilder]:
    """Returns the builder of each format that the folder holds, by the format's name."""
    builders: dict[str, DatasetBuilder] = {}
    claimed: set[str] = set()
    for flag, (name, read) in formats.items():
        if options.format not in (None, flag):
            continue
        builder = DatasetBuilder(folder, options, name, claimed, keeps_fields)
        try:
            if not read(folder, builder):
                continue
        except ValueError as error:
            if not any(other.readings for other in builders.values()):
                raise
            raise ValueError(f"{error}\nTo read only the {' or the '.join(builders)} labels, give --format") from error
        builder.finish()
        builders[name] = builder
        subfolders = builder.open_subfolders()
        if stops_at_first or subfolders == ():
            break
        if subfolders:
            folder = folder.with_labels_only_in(subfolders)
        claimed |= builder.claimed_files()
    return builders


def _root_of(label_file: Path) -> Path:
    """Returns the folder below which a label file's images lie: its own, or the parent of a folder of labels."""
    folder = label_file.parent
    if folder.name.lower() in ROLE_FOLDERS:
        return folder.parent
    for _, _, names in os.walk(folder, followlinks=True):
        if any(os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES for name in names):
            return folder
    beside = [path.name.lower() for path in folder.parent.glob("*/") if path != folder]
    has_images_beside = any(name in IMAGE_FOLDERS or is_plain_split_name(name) for name in beside)
    return folder.parent if has_images_beside or _LABEL_FOLDER.search(folder.name) else folder


def _describe_no_labels(folder: Folder, options: LabelOptions) -> str:
    *names, last = [entry.name for flag, entry in _FORMATS.items() if options.format in (None, flag)]
    formats = f"{', '.join(names)} or {last}" if names else last
    message = f"{Path(folder.root)} has {len(folder.images):,} images, but no {formats} labels"
    if folder.own_outputs:
        message += (
            f". Results of roihead, such as {min(folder.own_outputs)}, count as labels only once they are edited, or "
            "copied to another folder. To train on a data set of `detect --save`, give its own folder, such as "
            "detections/coco"
        )
    return message


def _check_has_objects(dataset: Dataset, path: Path) -> None:
    if any(not annotation.is_crowd for annotation in annotations_of(dataset.samples())):
        return
    message = f"the {dataset.format} labels in {path} have no objects"
    if any(annotations_of(dataset.samples())):
        message += ", only crowds or difficult ones, which are ignored"
    raise ValueError("\n".join([message, *dataset.describe_skipped(), *dataset.describe_notes()]))


def _check_keypoints(dataset: Dataset, path: Path) -> None:
    """Raises if the objects differ in their number of keypoints."""
    annotations = annotations_of(dataset.samples())
    keypoint_counts = {len(annotation.keypoints) // 3 for annotation in annotations if annotation.keypoints}
    if keypoint_counts and dataset.keypoint_names:
        keypoint_counts.add(len(dataset.keypoint_names))
    if len(keypoint_counts) > 1:
        raise ValueError(
            f"the objects and the names in {path} have {sorted(keypoint_counts)} keypoints, but all must have "
            "equally many"
        )
