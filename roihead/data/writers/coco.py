"""COCO's result format."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..._files import name_in_errors
from ...structures.dataset import Category
from ...structures.detections import BUILTIN_COLUMNS, Detections
from ...structures.kinds import BOXES
from ..records import to_plain
from .protocol import ImageResult, SummaryWriter

# Keys that a custom output must not take. pycocotools would read a result with a "caption" as an image caption.
_RESERVED_KEYS = ("image_id", "file_name", "category_id", "category_name", "bbox", "score", "segmentation", "caption")


class CocoResultsWriter(SummaryWriter):
    """Writes results.json."""

    def file_names(self) -> list[str]:
        return ["results.json"]

    def write(self, folder: Path, results: Iterable[ImageResult]) -> None:
        settings = self.settings
        path = folder / "results.json"
        with name_in_errors(path), path.open("w", encoding="utf-8") as file:
            file.write("[")
            separator = ""
            for image in results:  # one at a time, so that memory does not grow with the job
                for result in coco_results(image.detections, image.id, settings.categories, settings.is_detectron2):
                    file.write(separator + json.dumps(result | {"file_name": str(image.path)}))
                    separator = ", "
            file.write("]")


def coco_results(
    detections: Detections, image_id: Any, categories: Mapping[int, Category], is_detectron2: bool = False
) -> list[dict[str, Any]]:
    """Returns a COCO result for each detection whose label has a category. Masks must be in the form "rle".

    The output of a custom branch is stored under the output's name, with the prefix "branch_" if that name is reserved.
    `is_detectron2` writes keypoints as detectron2 does.
    """
    boxes = detections.boxes if detections.is_oriented else BOXES.to_xywh(detections.boxes)
    custom_columns = {name: detections.rows_of(name) for name in detections if name not in BUILTIN_COLUMNS}
    results = []
    for row, label in enumerate(detections.labels.tolist()):
        if label not in categories:
            continue
        result = {
            "image_id": image_id,
            "category_id": categories[label].id,
            "category_name": categories[label].name,
            "bbox": boxes[row].tolist(),
        }
        if "scores" in detections:
            result["score"] = float(detections.scores[row])
        if "masks" in detections:
            result["segmentation"] = detections.masks[row]
        if "keypoints" in detections:
            keypoints = detections.keypoints[row]
            # detectron2 adds half a pixel to COCO's keypoints for training, and subtracts it again in results. It
            # writes each keypoint's score in place of the visibility.
            if is_detectron2:
                keypoints = np.column_stack([keypoints[:, :2] - 0.5, detections.keypoints_scores[row]])
            result["keypoints"] = keypoints.flatten().tolist()
        for name, values in custom_columns.items():
            key = f"branch_{name}" if name in _RESERVED_KEYS else name
            result[key] = to_plain(values[row])
        results.append(result)
    return results
