"""Pairs two models' detections in one image by overlap, and measures how the partners differ."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pycocotools.mask
from numpy.typing import NDArray

from .. import rotated
from ..structures.attributes import Attribute
from ..structures.detections import Detections
from ..structures.kinds import BOXES

# How far an export may differ from its source. `share` is the share of the detections that must agree with a partner.
# Partners agree if each of their `Pair.differences` is within the tolerance of that name. `ap` limits the difference of
# the APs. A GPU gets the "reduced" tolerances even for fp32, since it multiplies with TF32, which has fp16's mantissa.
TOLERANCES = {
    "exact": {
        "share": 0.95,
        "box": 0.1,
        "angle": 0.5,
        "score": 0.002,
        "mask": 0.05,
        "keypoint": 1.5,
        "ap": 0.002,
        "attribute": 0.005,
    },
    "reduced": {
        "share": 0.9,
        "box": 2.0,
        "angle": 5.0,
        "score": 0.03,
        "mask": 0.1,
        "keypoint": 4.0,
        "ap": 0.005,
        "attribute": 0.05,
    },
    "int8": {
        "share": 0.75,
        "box": 8.0,
        "angle": 10.0,
        "score": 0.08,
        "mask": 0.25,
        "keypoint": 8.0,
        "ap": 0.01,
        "attribute": 0.25,
    },
}
_MIN_PARTNER_IOU = 0.5


@dataclass(frozen=True)
class Pair:
    """A detection that both the source and the export have, or only one of them.

    Attributes:
        only_in: "source" or "export", for a detection with no partner.
        differences: `box` and `keypoint` in pixels, `angle` in degrees, `score`, and `mask` as one minus the IoU.
            `attribute` is 1 for another value, or the difference of two numbers as a share of their size.
    """

    label: int
    box: list[float]
    score: float
    only_in: str | None
    differences: dict[str, float]

    def agrees(self, tolerances: Mapping[str, float]) -> bool:
        return not self.only_in and all(value <= tolerances[name] for name, value in self.differences.items())


def pair_up(source: Detections, export: Detections) -> list[Pair]:
    """Pairs detections of the same label, the closest first, so that near-ties may come in either order.

    Masks must be in the form "rle".
    """
    ious = _box_iou(source, export)
    ious[source.labels[:, None] != export.labels] = 0
    # Each candidate is a pair [source row, export row].
    candidates = np.argwhere(ious >= _MIN_PARTNER_IOU).tolist()
    candidates.sort(key=lambda rows: ious[rows[0], rows[1]], reverse=True)
    unpaired_source = set(range(len(source)))
    unpaired_export = set(range(len(export)))
    pairs = []
    for source_row, export_row in candidates:
        if source_row in unpaired_source and export_row in unpaired_export:
            unpaired_source.remove(source_row)
            unpaired_export.remove(export_row)
            differences = _differences(source[source_row], export[export_row])
            pairs.append(_make_pair(source, source_row, only_in=None, differences=differences))
    pairs += [_make_pair(source, row, only_in="source", differences={}) for row in sorted(unpaired_source)]
    pairs += [_make_pair(export, row, only_in="export", differences={}) for row in sorted(unpaired_export)]
    return pairs


def _make_pair(detections: Detections, row: int, only_in: str | None, differences: dict[str, float]) -> Pair:
    box = [round(number, 1) for number in detections.boxes[row].tolist()]
    return Pair(int(detections.labels[row]), box, float(detections.scores[row]), only_in, differences)


def _box_iou(source: Detections, export: Detections) -> NDArray[Any]:
    """Returns the IoU [source, export] of the boxes.

    Each box is made a pixel wider and taller, so that even a box of almost no area overlaps its partner.
    """
    if source.is_oriented:
        growth = np.array([0, 0, 1, 1, 0])
        return rotated.box_iou(source.boxes + growth, export.boxes + growth)
    growth = np.array([0, 0, 1, 1])
    is_crowd = [False] * len(export)
    ious = pycocotools.mask.iou(BOXES.to_xywh(source.boxes) + growth, BOXES.to_xywh(export.boxes) + growth, is_crowd)
    return np.reshape(ious, (len(source), len(export)))


def _differences(source: Detections, export: Detections) -> dict[str, float]:
    """Compares two `Detections` of one row each."""

    def largest(name: str) -> float:
        return float(np.abs(source[name] - export[name]).max())

    differences = {"box": largest("boxes"), "score": largest("scores")}
    if "keypoints" in source:
        differences["keypoint"] = largest("keypoints")
    if source.is_oriented:
        [box] = source.boxes
        # One rectangle can be written with several angles, so the export's box is rewritten with the angle nearest to
        # the source's.
        apart = np.abs(rotated.near_angle(export.boxes[0], box[4]) - box)
        differences["box"] = float(apart[:4].max())
        differences["angle"] = float(apart[4])
    if "masks" in source:
        are_empty = not pycocotools.mask.area(source.masks + export.masks).any()
        iou = 1.0 if are_empty else float(pycocotools.mask.iou(source.masks, export.masks, [False])[0, 0])
        differences["mask"] = 1 - iou
    attributes = [item for item in source.conventions.attributes if item.column in source and item.column in export]
    if attributes:
        differences["attribute"] = max(_attribute_difference(item, source, export) for item in attributes)
    return differences


def _attribute_difference(attribute: Attribute, source: Detections, export: Detections) -> float:
    [first], [second] = source[attribute.column].tolist(), export[attribute.column].tolist()
    if attribute.type != "number":
        return float(first != second)
    return float(abs(first - second) / max(abs(first), attribute.std))  # a number near 0 is measured by its spread
