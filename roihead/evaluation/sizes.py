"""COCO's small, medium and large objects."""

import math
from typing import Any

import numpy as np
import pycocotools.mask
from numpy.typing import NDArray

from ..structures.dataset import Sample
from ..structures.detections import Detections

# The range of areas, in pixels of the image as it is stored. As in COCO, both ends belong to a range.
SIZES = {
    "all": (-math.inf, math.inf),
    "small": (-math.inf, 32**2),
    "medium": (32**2, 96**2),
    "large": (96**2, math.inf),
}
_MIN_AREAS, _MAX_AREAS = np.array(list(SIZES.values())).T


def has_size(areas: NDArray[Any]) -> NDArray[np.bool_]:
    """Returns [N, SIZES]: whether each area is in each range. An area that is not a number is in them all."""
    is_outside: NDArray[np.bool_] = (areas[:, None] < _MIN_AREAS) | (areas[:, None] > _MAX_AREAS)
    return ~is_outside


def object_areas(sample: Sample, iou_type: str, oriented: bool) -> NDArray[Any]:
    """Returns each annotation's area as its label file states it, or else that of the shape which is scored."""
    areas = []
    for annotation in sample.annotations:
        if annotation.area > 0:
            areas.append(annotation.area)
        elif oriented and annotation.oriented_box:
            areas.append(math.prod(annotation.oriented_box[2:4]))
        elif iou_type == "segm" and annotation.segmentation:
            areas.append(pycocotools.mask.area(annotation.to_rle(sample.size)))
        else:
            areas.append(annotation.box_area)
    return np.array(areas, float)


def detection_areas(detections: Detections, iou_type: str) -> NDArray[Any]:
    """Returns the area of each detection's box, of its mask, or of the box around its keypoints."""
    if len(detections) == 0:
        return np.zeros(0)
    if iou_type == "segm":
        return np.array([pycocotools.mask.area(rle) for rle in detections.masks], float)
    if iou_type == "keypoints":
        sides = np.ptp(detections.keypoints[:, :, :2].astype(float), axis=1)
    else:
        sides = detections.box_kind.to_oriented(detections.boxes)[:, 2:4]
    return np.asarray(sides.prod(1), float)
