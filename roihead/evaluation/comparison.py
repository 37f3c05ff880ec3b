"""Pairs two lists of detections by overlap, and measures how the partners differ."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools.mask import area, iou

from .. import rotated

# `share` of the detections must have a partner within the next five, and the APs must be within `ap`.
# A GPU gets the wider ones, since it multiplies fp32 with fp16's mantissa.
TOLERANCES = {
    "exact": {"share": 0.95, "box": 0.1, "angle": 0.5, "score": 0.002, "mask": 0.05, "keypoint": 1.5, "ap": 0.002},
    "reduced": {"share": 0.9, "box": 2.0, "angle": 5.0, "score": 0.03, "mask": 0.1, "keypoint": 4.0, "ap": 0.005},
    "int8": {"share": 0.75, "box": 8.0, "angle": 10.0, "score": 0.08, "mask": 0.25, "keypoint": 8.0, "ap": 0.01},
}
_MIN_OVERLAP = 0.5


@dataclass(frozen=True)
class Pair:
    """A detection of either side, or of both."""

    label: int
    box: list[float]
    score: float
    only_in: str | None  # "source" or "export", for one with no partner
    # For partners: `box` and `keypoint` in pixels, `angle` in degrees, `score`, and `mask` as one minus the IoU.
    differences: dict[str, float]

    def agrees(self, tolerances: Mapping[str, float]) -> bool:
        return not self.only_in and all(value <= tolerances[kind] for kind, value in self.differences.items())


def pair_up(source: Mapping[str, Any], export: Mapping[str, Any]) -> list[Pair]:
    """Both are one image's detections as Predictor gives them, with any masks run-length encoded.

    Partners have one label, and the closest are paired first. So near-ties in the scores may order them either way.
    """
    sides = {"source": source, "export": export}
    alone = {name: set(range(len(found["boxes"]))) for name, found in sides.items()}
    overlaps = _overlaps(source["boxes"], export["boxes"]) * (source["labels"][:, None] == export["labels"])
    pairs = []
    for i, j in sorted(np.argwhere(overlaps >= _MIN_OVERLAP).tolist(), key=lambda index: -overlaps[tuple(index)]):
        if i in alone["source"] and j in alone["export"]:
            alone["source"].remove(i)
            alone["export"].remove(j)
            pairs.append(_pair(source, i, None, _differences(source, i, export, j)))
    return pairs + [_pair(sides[name], row, name, {}) for name, rows in alone.items() for row in sorted(rows)]


def _pair(found: Mapping[str, Any], row: int, only_in: str | None, differences: dict[str, float]) -> Pair:
    box = [round(number, 1) for number in found["boxes"][row].tolist()]
    return Pair(int(found["labels"][row]), box, float(found["scores"][row]), only_in, differences)


def _overlaps(first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    """IoU, of boxes grown by half a pixel on each side so that a sliver too overlaps its partner."""
    if first.shape[-1] == 5:
        return rotated.overlaps(*(boxes + np.array([0, 0, 1, 1, 0]) for boxes in (first, second)))
    first, second = (
        np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2] + 1]).astype(float) for boxes in (first, second)
    )
    return np.reshape(iou(first, second, [False] * len(second)), (len(first), len(second)))


def _differences(source: Mapping[str, Any], i: int, export: Mapping[str, Any], j: int) -> dict[str, float]:
    compared = {"box": "boxes", "score": "scores", "keypoint": "keypoints"}
    result = {
        name: float(np.abs(source[key][i] - export[key][j]).max()) for name, key in compared.items() if key in source
    }
    if len(box := source["boxes"][i]) == 5:
        apart = np.abs(rotated.near_angle(export["boxes"][j], box[4]) - box)
        result |= {"box": float(apart[:4].max()), "angle": float(apart[4])}
    if "masks" in source:
        masks = [source["masks"][i], export["masks"][j]]
        result["mask"] = 1 - float(iou(masks[:1], masks[1:], [False])[0, 0]) if area(masks).any() else 0.0
    return result
