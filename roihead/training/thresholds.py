"""Chooses each class's score threshold from a validation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..evaluation.errors import count_objects
from ..evaluation.metrics import Metrics
from ..structures.detections import CONFIDENT_SCORE

MIN_OBJECTS = 5  # the best threshold for fewer says more about those objects than about the model


def choose_thresholds(metrics: Metrics, class_names: Sequence[str], lowest_score: float) -> list[float]:
    """Returns for each class the threshold with the best F1 of its boxes, at an IoU of 0.5.

    A class with too few objects, or with no correct detection, gets the best threshold of all classes together. Where
    the same holds for them all, it gets 0.5. `lowest_score` is the model's own threshold.
    """
    shared = CONFIDENT_SCORE
    matches = metrics.matches.get("bbox")
    if matches is None:
        return [shared] * len(class_names)
    object_counts = dict(zip(matches.class_names, count_objects(matches).tolist(), strict=True))
    overall = metrics.best_f1()
    if overall.f1 > 0 and sum(object_counts.values()) >= MIN_OBJECTS:
        shared = _middle_of_gap(overall.threshold, matches.scores, lowest_score)
    thresholds = {
        name: _middle_of_gap(score, matches.scores[matches.classes == matches.class_names.index(name)], lowest_score)
        for name, score in metrics.class_thresholds().items()
        if object_counts[name] >= MIN_OBJECTS
    }
    return [thresholds.get(name, shared) for name in class_names]


def _middle_of_gap(last_kept: float, scores: NDArray[Any], lowest_score: float) -> float:
    """Returns the threshold halfway to the next lower score. It has the same F1, and leaves room on both sides."""
    first_dropped = np.max(scores[scores < last_kept], initial=lowest_score)
    return (last_kept + float(first_dropped)) / 2
