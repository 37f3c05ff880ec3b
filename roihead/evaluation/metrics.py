"""COCO's average precision and the best F1, from the matches of each image."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .matching import FALSE_POSITIVE, IGNORED, IOU_THRESHOLDS, TRUE_POSITIVE, Matches

RECALLS = np.linspace(0, 1, 101)  # the recalls at which COCO samples the precision
_AT_IOU_50 = 0  # the index of 0.5 in IOU_THRESHOLDS
ImageMatches = dict[tuple[str, str], Matches]  # the keys are (IoU type, class name)


class OperatingPoint(NamedTuple):
    threshold: float  # the minimum score to keep
    f1: float
    precision: float
    recall: float


class Mistakes(NamedTuple):
    missed: int  # objects
    wrong: int  # detections


class Metrics:
    """The average precisions and the best F1 of a data set.

    Attributes:
        precisions: by IoU type and then class, an array [IOU_THRESHOLDS, RECALLS]. Classes without objects are absent.
    """

    def __init__(self, images: Iterable[ImageMatches]) -> None:
        by_class = defaultdict(list)
        for image in images:
            for key, matches in image.items():
                by_class[key].append(matches)
        self._matches = {key: _concatenate(parts) for key, parts in by_class.items()}
        self.precisions: dict[str, dict[str, NDArray[Any]]] = {}
        for (iou_type, name), matches in self._matches.items():
            if matches.object_count:
                curves = [_precision_curve(outcomes, matches.object_count) for outcomes in matches.outcomes]
                self.precisions.setdefault(iou_type, {})[name] = np.array(curves)
        if not self.precisions:
            raise ValueError("there are no annotations for these images, so there is no AP")

    def ap(self, iou: float | None = None) -> dict[str, float]:
        """Returns the AP by IoU type: at one of `IOU_THRESHOLDS`, or by default averaged over them all."""
        levels = slice(None) if iou is None else np.isclose(IOU_THRESHOLDS, iou)
        return {
            iou_type: float(np.mean([precision[levels] for precision in by_class.values()]))
            for iou_type, by_class in self.precisions.items()
        }

    def class_ap(self, name: str) -> dict[str, float]:
        """Returns one class's AP by IoU type."""
        return {
            iou_type: float(by_class[name].mean()) for iou_type, by_class in self.precisions.items() if name in by_class
        }

    def best_f1(self) -> OperatingPoint:
        """Finds the score threshold with the best F1, over the boxes of all classes at an IoU of 0.5."""
        return _best_f1(_concatenate(_box_matches(self._matches)))

    def class_thresholds(self) -> dict[str, float]:
        """Returns each class's score threshold with the best F1. A class with no correct detection is absent."""
        points = {name: _best_f1(matches) for (iou_type, name), matches in self._matches.items() if iou_type == "bbox"}
        return {name: point.threshold for name, point in points.items() if point.f1 > 0}


def _best_f1(matches: Matches) -> OperatingPoint:
    true_positives = np.cumsum(matches.outcomes[_AT_IOU_50] == TRUE_POSITIVE)
    positives = np.cumsum(matches.outcomes[_AT_IOU_50] != IGNORED)
    # F1 is 2 TP / (2 TP + FP + FN), where TP + FP are the positives, and TP + FN are the objects.
    f1 = 2 * true_positives / np.maximum(positives + matches.object_count, 1)
    # A threshold cannot fall between equal scores, so only the last of them is a candidate. The appended -1 differs
    # from every score, so the last detection of all is a candidate.
    f1[np.diff(matches.scores, append=-1) == 0] = 0
    if not f1.any():
        return OperatingPoint(threshold=0.0, f1=0.0, precision=0.0, recall=0.0)
    best = f1.argmax()
    return OperatingPoint(
        threshold=float(matches.scores[best]),
        f1=float(f1[best]),
        precision=float(true_positives[best] / positives[best]),
        recall=float(true_positives[best] / matches.object_count),
    )


def count_mistakes(image: ImageMatches, min_score: float) -> Mistakes:
    """Counts one image's missed objects and wrong detections, by boxes at an IoU of 0.5."""
    missed = 0
    wrong = 0
    for matches in _box_matches(image):
        outcomes = matches.outcomes[_AT_IOU_50, matches.scores >= min_score].tolist()
        missed += matches.object_count - outcomes.count(TRUE_POSITIVE)
        wrong += outcomes.count(FALSE_POSITIVE)
    return Mistakes(missed, wrong)


def _box_matches(all_matches: ImageMatches) -> list[Matches]:
    return [matches for (iou_type, _), matches in all_matches.items() if iou_type == "bbox"]


def _concatenate(parts: Sequence[Matches]) -> Matches:
    """Joins matches into one, sorted by falling score."""
    scores = np.concatenate([part.scores for part in parts])
    outcomes = np.hstack([part.outcomes for part in parts])
    order = np.argsort(-scores, kind="stable")
    return Matches(scores[order], outcomes[:, order], sum(part.object_count for part in parts))


def _precision_curve(outcomes: NDArray[Any], object_count: int) -> NDArray[Any]:
    """Returns COCO's interpolated precision: for each of `RECALLS`, the best precision at that recall or above.

    `outcomes` must be sorted by falling score. A recall that is never reached gets the appended precision of 0.
    """
    true_positives = np.cumsum(outcomes[outcomes != IGNORED] == TRUE_POSITIVE)
    precision = np.append(true_positives / np.arange(1, len(true_positives) + 1), 0)
    best_from_here: NDArray[Any] = np.maximum.accumulate(precision[::-1])[::-1]
    return best_from_here[np.searchsorted(true_positives / object_count, RECALLS)]
