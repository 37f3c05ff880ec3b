"""COCO's average precision, with any number of detections. Each image is matched at once, so no masks are kept."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask

from .. import rotated
from ..structures.annotations import Object, Size
from ..structures.masks import LONGEST_RUN, CroppedMask, decode

Row = Mapping[str, Any]  # a COCO result, with its `category_name`
THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)
_PERSON = np.array([26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89]) / 1000  # COCO's tolerances
_MAX_PAIRS = 1 << 22  # whose overlaps are held at once


class Matches(NamedTuple):
    """Of one class and kind."""

    scores: NDArray[Any]  # [D]
    hits: NDArray[Any]  # [thresholds, D]: 1 if right, 0 if wrong, and -1 if ignored
    objects: int


Matched = dict[tuple[str, str], Matches]  # an image's, by kind and class


def match(
    objects: Sequence[Object], rows: Sequence[Row], size: Size, kinds: Iterable[str], oriented: bool = False
) -> Matched:
    """With `oriented`, boxes are matched to the objects' rectangles by their rotated IoU."""
    objects = [item.oriented() for item in objects] if oriented else objects
    by_class: dict[str, tuple[list[Object], list[Row]]] = defaultdict(lambda: ([], []))
    for item in objects:
        by_class[item.name][0].append(item)
    for row in sorted(rows, key=lambda row: -row["score"]):
        by_class[row["category_name"]][1].append(row)
    return {(kind, name): _match(kind, *sides, size, oriented) for kind in kinds for name, sides in by_class.items()}


def _match(kind: str, objects: list[Object], rows: list[Row], size: Size, oriented: bool) -> Matches:
    reusable = [item.is_crowd or (kind == "segm" and item.shape is None) for item in objects]
    unposed = [kind == "keypoints" and not any((item.keypoints or ())[2::3]) for item in objects]
    ignored = np.logical_or(reusable, unposed).tolist()
    is_huge = kind == "segm" and size[0] * size[1] > LONGEST_RUN
    mask_of = Object.window if is_huge else Object.run_lengths
    truth: Any = [mask_of(item, size) if kind == "segm" else _xywh(item.box) for item in objects]
    hits, taken = np.zeros((len(THRESHOLDS), len(rows)), np.int8), [set[int]() for _ in THRESHOLDS]
    step = max(_MAX_PAIRS // max(len(objects), 1), 1)
    for start in range(0, len(rows) if objects else 0, step):
        found = [row["segmentation" if kind == "segm" else kind] for row in rows[start : start + step]]
        if oriented:
            rectangles: Any = [item.rectangle for item in objects]
            overlaps = rotated.overlaps(np.array(list(map(rotated.from_coco, found))), rectangles, reusable)
        elif is_huge:
            overlaps = _window_overlaps(list(map(decode, found)), truth, reusable)
        else:
            overlaps = _similarities(found, objects) if kind == "keypoints" else mask.iou(found, truth, reusable)
        for index in np.flatnonzero(overlaps.max(1) >= THRESHOLDS[0]):
            near = np.flatnonzero(overlaps[index] >= THRESHOLDS[0]).tolist()
            ranked = sorted(((not ignored[i], overlaps[index, i], i) for i in near), reverse=True)
            for level, least in enumerate(THRESHOLDS):
                for counts, overlap, i in ranked:
                    if overlap >= least and (reusable[i] or i not in taken[level]):
                        taken[level].add(i)
                        hits[level, start + index] = 1 if counts else -1
                        break
    return Matches(np.array([row["score"] for row in rows], float), hits, len(objects) - sum(ignored))


def _xywh(box: Sequence[float]) -> list[float]:
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


def _window_overlaps(found: list[CroppedMask], truth: list[CroppedMask], is_region: list[bool]) -> NDArray[Any]:
    """What `mask.iou` gives, for an image of more pixels than it can count."""
    boxes = ([[x.left, x.top, *x.inside.shape[::-1]] for x in side] for side in (found, truth))
    overlaps: NDArray[Any] = mask.iou(*boxes, is_region)
    for row, column in np.argwhere(overlaps):
        own, other = found[row], truth[column]
        shared, area = np.logical_and(*own.overlap(other.top, other.left, other.inside)).sum(), own.inside.sum()
        overlaps[row, column] = shared / (area if is_region[column] else area + other.inside.sum() - shared)
    return overlaps


def _similarities(found: list[list[float]], objects: list[Object]) -> NDArray[Any]:
    """COCO's OKS. Other than 17 keypoints each get the mean of its tolerances."""
    points = np.reshape(found, (len(found), -1, 3))[:, :, :2]
    tolerances = _PERSON if points.shape[1] == len(_PERSON) else np.full(points.shape[1], _PERSON.mean())
    columns = []
    for item in objects:
        true = np.reshape(item.keypoints or [0] * 3 * points.shape[1], (-1, 3))
        if len(true) != points.shape[1]:
            raise ValueError(f"the model has {points.shape[1]} keypoints, and the labels {len(true)}")
        low, high, seen = np.array(item.box[:2]), np.array(item.box[2:]), true[:, 2] > 0
        # With none labelled, what counts is the distance to the box, grown by its own size on each side.
        offsets = points - (true[:, :2] if seen.any() else points.clip(2 * low - high, 2 * high - low))
        area = item.area or np.prod(high - low)
        errors = np.square(offsets).sum(2) / (8 * tolerances**2 * (area + np.spacing(1)))
        columns.append(np.exp(-errors[:, seen if seen.any() else ~seen]).mean(1))
    return np.column_stack(columns)


def pooled(parts: Sequence[Matches]) -> Matches:
    """All in one, by falling score."""
    scores = np.concatenate([part.scores for part in parts])
    order = np.argsort(-scores, kind="stable")
    return Matches(scores[order], np.hstack([part.hits for part in parts])[:, order], sum(x.objects for x in parts))


class Scores:
    """The figures of a data set, from each image's matches.

    Attributes:
        curves: by kind and class, the precision [THRESHOLDS, RECALLS]. A class with no objects has none.
    """

    def __init__(self, images: Sequence[Matched]) -> None:
        parts = defaultdict(list)
        for image in images:
            for key, matches in image.items():
                parts[key].append(matches)
        self._classes = {key: pooled(own) for key, own in parts.items()}
        self.curves: dict[str, dict[str, NDArray[Any]]] = defaultdict(dict)
        for (kind, name), matches in self._classes.items():
            if matches.objects:
                self.curves[kind][name] = np.array([_curve(hits, matches.objects) for hits in matches.hits])
        if not self.curves:
            raise ValueError("there are no annotations for these images, so there is no AP")

    def ap(self, level: int | slice = slice(None)) -> dict[str, float]:
        """By kind, at those of THRESHOLDS."""
        return {kind: float(np.mean([x[level] for x in curves.values()])) for kind, curves in self.curves.items()}

    def best_f1(self) -> dict[str, float]:
        """Over the boxes of all classes, at an IoU of 0.5. `threshold` is the least score to keep."""
        scores, hits, objects = pooled([own for (kind, _), own in self._classes.items() if kind == "bbox"])
        right, kept = np.cumsum(hits[0] == 1), np.cumsum(hits[0] >= 0)
        f1 = 2 * right / (kept + objects) * (np.diff(scores, append=-1) < 0)  # no threshold parts equal scores
        if not f1.any():
            return {"threshold": 0.0, "f1": 0.0, "precision": 0.0, "recall": 0.0}
        i = f1.argmax()
        best = {"threshold": scores[i], "f1": f1[i], "precision": right[i] / kept[i], "recall": right[i] / objects}
        return {name: float(value) for name, value in best.items()}


def _curve(hits: NDArray[Any], objects: int) -> NDArray[Any]:
    right = np.cumsum(hits[hits >= 0])
    precision = np.append(right / np.arange(1, len(right) + 1), 0)
    best_later: NDArray[Any] = np.maximum.accumulate(precision[::-1])[::-1]
    return best_later[np.searchsorted(right / objects, RECALLS)]


def mistakes(image: Matched, threshold: float) -> tuple[int, int]:
    """How many objects are missed, and how many detections are wrong, by boxes at an IoU of 0.5."""
    boxes = [own for (kind, _), own in image.items() if kind == "bbox"]
    kept = [hit for own in boxes for hit in own.hits[0, own.scores >= threshold].tolist()]
    return sum(own.objects for own in boxes) - kept.count(1), kept.count(0)
