"""Counts errors by their cause, and confusions between classes, at any score threshold and an IoU of 0.5."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .matching import ANY_SIZE, CORRECT, IGNORED, NO_OBJECT, VERDICTS, Matches


class Mistakes(NamedTuple):
    missed: int  # objects
    wrong: int  # detections


class Confusion(NamedTuple):
    """A cell of the confusion matrix. None stands for no object, or for no detection."""

    labelled: str | None
    detected: str | None


def count_mistakes(matches: Matches, min_score: float) -> Mistakes:
    """Counts the missed objects and the false detections."""
    counts = count_errors(matches, min_score)
    return Mistakes(counts["missed"], sum(counts[verdict] for verdict in VERDICTS[CORRECT + 1 :]))


def count_errors(matches: Matches, min_score: float) -> dict[str, int]:
    """Counts the detections of each of `VERDICTS`, and as "missed" the objects that have no correct detection."""
    verdicts = matches.verdicts[(matches.scores >= min_score) & (matches.verdicts != IGNORED)]
    counts = dict(zip(VERDICTS, np.bincount(verdicts, minlength=len(VERDICTS)).tolist(), strict=True))
    return counts | {"missed": int(matches.is_counted[:, ANY_SIZE].sum()) - counts["correct"]}


def count_objects(matches: Matches) -> NDArray[Any]:
    """Returns each class's number of objects."""
    return np.bincount(matches.object_classes[matches.is_counted[:, ANY_SIZE]], minlength=len(matches.class_names))


def count_verdicts(matches: Matches, thresholds: Sequence[float]) -> NDArray[Any]:
    """Returns [classes, VERDICTS, thresholds]: how many detections reach each of the rising thresholds."""
    rows = matches.verdicts != IGNORED
    shape = len(matches.class_names), len(VERDICTS)
    return _count_reaching((matches.classes[rows], matches.verdicts[rows]), shape, matches.scores[rows], thresholds)


def confusion_matrix(matches: Matches, groups: NDArray[Any], thresholds: Sequence[float]) -> NDArray[Any]:
    """Returns [labelled, detected, thresholds], in which each object and each detection counts once.

    An object counts for its correct detection, or else for its best one of a wrong class, or else in the last column.
    The last row has the detections that are left.

    Args:
        matches: those of one IoU type.
        groups: the row and column of each class, from 0. Several classes may share one.
        thresholds: rising scores.
    """
    side = int(groups.max()) + 2
    shape = side, side
    detected = groups[matches.classes]
    correct = matches.verdicts == CORRECT
    matrix = _count_reaching((detected[correct], detected[correct]), shape, matches.scores[correct], thresholds)
    rows, objects = _confused(matches)
    cells = groups[matches.object_classes[objects]], detected[rows]
    # A confusion ends at the thresholds that the object's correct detection reaches too.
    matrix += _count_reaching(cells, shape, matches.scores[rows], thresholds)
    matrix -= _count_reaching(cells, shape, np.minimum(matches.scores[rows], matches.found_scores[objects]), thresholds)

    counted = matches.verdicts != IGNORED
    detection_counts = _count_reaching((detected[counted],), (side,), matches.scores[counted], thresholds)
    object_counts = np.bincount(groups[matches.object_classes[matches.is_counted[:, ANY_SIZE]]], minlength=side)
    matrix[:, -1] = object_counts[:, None] - matrix.sum(1)
    matrix[-1] = detection_counts - matrix.sum(0)
    matrix[-1, -1] = 0
    return matrix


def count_confusions(matches: Matches, min_score: float) -> Counter[Confusion]:
    """Returns the cells of `confusion_matrix` that are not 0, at one threshold and for any number of classes."""
    names = matches.class_names
    rows, objects = _confused(matches)
    stands = (matches.scores[rows] >= min_score) & (matches.found_scores[objects] < min_score)
    labelled = matches.object_classes[objects[stands]]
    detected = matches.classes[rows[stands]]
    cells = Counter(Confusion(names[row], names[column]) for row, column in zip(labelled, detected, strict=True))
    verdicts = count_verdicts(matches, [min_score])[:, :, 0]
    correct = verdicts[:, CORRECT]
    missed = count_objects(matches) - correct - np.bincount(labelled, minlength=len(names))
    left_over = verdicts.sum(1) - correct - np.bincount(detected, minlength=len(names))
    for index, name in enumerate(names):
        cells[Confusion(name, name)] = int(correct[index])
        cells[Confusion(name, None)] = int(missed[index])
        cells[Confusion(None, name)] = int(left_over[index])
    return +cells


def count_reached(scores: NDArray[Any], thresholds: Sequence[float]) -> NDArray[np.intp]:
    """Returns how many of the rising thresholds each score reaches. A score that is not a number reaches none."""
    return np.where(np.isnan(scores), 0, np.searchsorted(thresholds, scores, side="right"))


def _confused(matches: Matches) -> tuple[NDArray[np.intp], NDArray[np.int32]]:
    """Returns the detections that are the first to give an object a wrong class, and those objects."""
    rows = np.flatnonzero(matches.confused_with != NO_OBJECT)
    return rows, matches.confused_with[rows]


def _count_reaching(
    cells: tuple[NDArray[Any], ...], shape: tuple[int, ...], scores: NDArray[Any], thresholds: Sequence[float]
) -> NDArray[Any]:
    """Returns [*shape, thresholds]: how many of each cell's scores reach each threshold."""
    histogram = np.zeros((*shape, len(thresholds) + 1), np.int64)
    np.add.at(histogram, (*cells, count_reached(scores, thresholds)), 1)
    return histogram[..., ::-1].cumsum(-1)[..., ::-1][..., 1:]
