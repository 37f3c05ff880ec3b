"""A LabelMe data set: a JSON file beside each image."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ....structures.annotation import Annotation
from .base import DatasetWriter, LabelledImage, keypoint_names, outline, write_lines

_VERSION = "5.0.1"  # older releases of LabelMe need this key. The shapes used here are in all releases


class LabelMeWriter(DatasetWriter):
    """Writes rectangles, polygons and points. The pieces of an object and its keypoints share a group."""

    images_folder = ""

    def write_labels(self, folder: Path, images: Iterable[LabelledImage]) -> None:
        for image in images:
            shapes = []
            for number, annotation in enumerate(image.annotations, start=1):
                parts = list(_shapes(annotation))
                shapes += [part | {"group_id": number if len(parts) > 1 else None} for part in parts]
            height, width = image.size
            contents: dict[str, Any] = {
                "version": _VERSION,
                "flags": {},
                "shapes": shapes,
                "imagePath": image.file_name,
                "imageData": None,
                "imageHeight": height,
                "imageWidth": width,
            }
            write_lines(folder / f"{image.stem}.json", [json.dumps(contents)])


def _shapes(annotation: Annotation) -> Iterator[dict[str, Any]]:
    polygons = outline(annotation)
    for polygon in polygons:
        yield _shape(annotation.class_name, "polygon", polygon) | _fields(annotation)
    if not polygons:
        yield _shape(annotation.class_name, "rectangle", annotation.box) | _fields(annotation)
    keypoints = np.reshape(annotation.keypoints or [], (-1, 3))
    for name, (x, y, visibility) in zip(keypoint_names(len(keypoints)), keypoints, strict=True):
        if visibility:
            yield _shape(name, "point", [x, y])


def _fields(annotation: Annotation) -> dict[str, Any]:
    """Returns booleans as LabelMe's flags, and other values as X-AnyLabeling's attributes, which LabelMe keeps."""
    fields: dict[str, Any] = {}
    for name, value in (annotation.attributes or {}).items():
        fields.setdefault("flags" if isinstance(value, bool) else "attributes", {})[name] = value
    return fields


def _shape(label: str, shape_type: str, coordinates: Sequence[float]) -> dict[str, Any]:
    return {"label": label, "points": np.reshape(coordinates, (-1, 2)).tolist(), "shape_type": shape_type, "flags": {}}
