"""A COCO data set, as CVAT and Label Studio import it."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from ...._files import name_in_errors
from ....structures.annotation import Annotation
from .base import DatasetWriter, LabelledImage, keypoint_names, outline, rounded


class CocoWriter(DatasetWriter):
    """Writes one file in annotations/. Masks are polygons, since Label Studio cannot import run lengths."""

    images_folder = "images"

    def write_labels(self, folder: Path, images: Iterable[LabelledImage]) -> None:
        path = folder / "annotations" / "instances_default.json"
        path.parent.mkdir()
        image_records = []
        annotation_id = 0
        keypoint_count = 0
        with name_in_errors(path), path.open("w", encoding="utf-8") as file:
            file.write('{"info": {}, "licenses": [], "annotations": [')
            separator = "\n"
            for image_id, image in enumerate(images, start=1):  # one at a time, so that memory stays small
                height, width = image.size
                image_records.append({"id": image_id, "file_name": image.file_name, "width": width, "height": height})
                keypoint_count = image.keypoint_count
                for annotation in image.annotations:
                    annotation_id += 1
                    record = {"id": annotation_id, "image_id": image_id} | self._record(annotation)
                    file.write(separator + json.dumps(record))
                    separator = ",\n"
            file.write(f'\n],\n"images": {json.dumps(image_records)},\n')
            file.write(f'"categories": {json.dumps(self._categories(keypoint_count))}}}\n')
        if keypoint_count:  # CVAT goes by the file's name
            path.rename(path.with_name("person_keypoints_default.json"))

    def _record(self, annotation: Annotation) -> dict[str, Any]:
        x1, y1, x2, y2 = annotation.box
        polygons = outline(annotation)
        polygon_area = sum(shapely.Polygon(np.reshape(polygon, (-1, 2))).area for polygon in polygons)
        record = {
            "category_id": self.class_indices[annotation.class_name] + 1,  # to CVAT, 0 means no class
            "bbox": rounded([x1, y1, x2 - x1, y2 - y1]),
            "area": round(polygon_area or annotation.box_area, 3),
            "segmentation": polygons,
            "iscrowd": 0,
        }
        if annotation.keypoints:
            record["keypoints"] = annotation.keypoints
            record["num_keypoints"] = sum(visibility > 0 for visibility in annotation.keypoints[2::3])
        if annotation.attributes:
            record["attributes"] = annotation.attributes
        return record

    def _categories(self, keypoint_count: int) -> list[dict[str, Any]]:
        skeleton = {"keypoints": keypoint_names(keypoint_count), "skeleton": []} if keypoint_count else {}
        return [{"id": index + 1, "name": name, **skeleton} for name, index in self.class_indices.items()]
