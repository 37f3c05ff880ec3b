"""COCO's average precision and the best F1, from the matches of each image."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .attributes import SCORE_WORDS, score_attribute
from .matching import ANY_SIZE, CORRECT, IGNORED, IOU_THRESHOLDS, TRUE_POSITIVE, Matches, concatenate
from .sizes import SIZES

RECALLS = np.linspace(0, 1, 101)  # the recalls at which COCO samples the precision
ImageMatches = dict[str, Matches]  # by IoU type


class OperatingPoint(NamedTuple):
    threshold: float  # the minimum score to keep
    f1: float
    precision: float
    recall: float


class _ClassRows(NamedTuple):
    name: str
    rows: NDArray[np.intp]  # of its detections, by falling score
    object_counts: NDArray[Any]  # [SIZES]


class Metrics:
    """The average precisions and the best F1 of a data set.

    Attributes:
        matches: by IoU type, the matches of all images. A type without objects is absent.
        precisions: by IoU type and then class, an array [IOU_THRESHOLDS, RECALLS]. Classes without objects are absent.
    """

    def __init__(self, images: Iterable[ImageMatches]) -> None:
        by_type = defaultdict(list)
        for image in images:
            for iou_type, matches in image.items():
                by_type[iou_type].append(matches)
        joined = {iou_type: concatenate(parts) for iou_type, parts in by_type.items()}
        self.matches = {iou_type: matches for iou_type, matches in joined.items() if matches.is_counted.any()}
        if not self.matches:
            raise ValueError("there are no annotations for these images, so there is no AP")
        self._classes = {iou_type: list(_by_class(matches)) for iou_type, matches in self.matches.items()}
        self.precisions = {iou_type: self._precisions(iou_type, ANY_SIZE) for iou_type in self.matches}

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

    def size_ap(self, size: str) -> dict[str, float]:
        """Returns the AP of "small", "medium" or "large" objects, for each IoU type that has such objects."""
        aps = {}
        for iou_type in self.matches:
            if by_class := self._precisions(iou_type, list(SIZES).index(size)):
                aps[iou_type] = float(np.mean(list(by_class.values())))
        return aps

    def attributes(self) -> dict[str, dict[str, Any]]:
        """Returns each attribute's accuracy or explained variance, with the counts of its objects."""
        return {name: score_attribute(pairs) for name, pairs in (self.matches["bbox"].attributes or {}).items()}

    def attribute_scores(self) -> dict[str, float]:
        """Returns one figure for each attribute that the labels have, under a name such as "pose accuracy"."""
        return {
            f"{name} {word}": score[key] or 0.0
            for name, score in self.attributes().items()
            for key, word in SCORE_WORDS.items()
            if key in score and score["objects"] + score["missed"] > 0
        }

    def best_f1(self) -> OperatingPoint:
        """Finds the score threshold with the best F1, over the boxes of all classes at an IoU of 0.5."""
        matches = self.matches["bbox"]
        return _best_f1(matches, np.argsort(-matches.scores), int(matches.is_counted[:, ANY_SIZE].sum()))

    def class_thresholds(self, iou_type: str = "bbox") -> dict[str, float]:
        """Returns each class's score threshold with the best F1. A class with no correct detection is absent."""
        matches = self.matches[iou_type]
        points = {name: _best_f1(matches, rows, counts[ANY_SIZE]) for name, rows, counts in self._classes[iou_type]}
        return {name: point.threshold for name, point in points.items() if point.f1 > 0}

    def _precisions(self, iou_type: str, size: int) -> dict[str, NDArray[Any]]:
        """Returns [IOU_THRESHOLDS, RECALLS] for each class that has objects of this size."""
        outcomes = self.matches[iou_type].outcomes
        return {
            name: np.array([_precision_curve(at_iou, counts[size]) for at_iou in outcomes[rows, size].T])
            for name, rows, counts in self._classes[iou_type]
            if counts[size]
        }


def _by_class(matches: Matches) -> Iterator[_ClassRows]:
    """Yields each class that has objects. Detections of equal score stay in the order of their images."""
    class_count = len(matches.class_names)
    order = np.lexsort((-matches.scores, matches.classes))
    ends = np.cumsum(np.bincount(matches.classes, minlength=class_count))
    object_counts = np.column_stack(
        [np.bincount(matches.object_classes[is_counted], minlength=class_count) for is_counted in matches.is_counted.T]
    )
    for name, rows, counts in zip(matches.class_names, np.split(order, ends[:-1]), object_counts, strict=True):
        if counts[ANY_SIZE]:
            yield _ClassRows(name, rows, counts)


def _precision_curve(outcomes: NDArray[Any], object_count: int) -> NDArray[Any]:
    """Returns COCO's interpolated precision: for each of `RECALLS`, the best precision at that recall or above.

    `outcomes` must be sorted by falling score. A recall that is never reached gets the appended precision of 0.
    """
    true_positives = np.cumsum(outcomes[outcomes != IGNORED] == TRUE_POSITIVE)
    precision = np.append(true_positives / np.arange(1, len(true_positives) + 1), 0)
    best_from_here: NDArray[Any] = np.maximum.accumulate(precision[::-1])[::-1]
    return best_from_here[np.searchsorted(true_positives / object_count, RECALLS)]


def _best_f1(matches: Matches, rows: NDArray[np.intp], object_count: int) -> OperatingPoint:
    """Finds the best threshold for these detections, which are sorted by falling score."""
    scores = matches.scores[rows]
    true_positives = np.cumsum(matches.verdicts[rows] == CORRECT)
    positives = np.cumsum(matches.verdicts[rows] != IGNORED)
    # F1 is 2 TP / (2 TP + FP + FN), where TP + FP are the positives, and TP + FN are the objects.
    f1 = 2 * true_positives / (positives + object_count)
    # A threshold cannot fall between equal scores, so only the last of them is a candidate. The appended -1 differs
    # from every score, so the last detection of all is a candidate.
    f1[np.diff(scores, append=-1) == 0] = 0
    if not f1.any():
        return OperatingPoint(threshold=0.0, f1=0.0, precision=0.0, recall=0.0)
    best = f1.argmax()
    return OperatingPoint(
        threshold=float(scores[best]),
        f1=float(f1[best]),
        precision=float(true_positives[best] / positives[best]),
        recall=float(true_positives[best] / object_count),
    )
