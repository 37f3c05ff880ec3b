"""Which of a model's detections to keep: a score threshold for each class, and a list of classes."""

import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeGuard

import numpy as np

from .detections import CONFIDENT_SCORE, Detections
from .metadata import Metadata

ClassKey = str | int  # a class's name or its label
# One threshold, one for each class, or "best" for those that the model stores.
ScoreThresholds = float | Mapping[Any, float] | Literal["best"]
Classes = Iterable[ClassKey] | ClassKey

_MAX_LISTED_NAMES = 20


@dataclass(frozen=True)
class Selection:
    """Keeps the detections of some classes that score above their class's threshold.

    Attributes:
        threshold: the threshold of any class that has none of its own, or None to keep what the model gives.
        class_thresholds: by label.
        labels: the classes to keep, or None for all.
    """

    threshold: float | None
    class_thresholds: Mapping[int, float]
    labels: frozenset[int] | None

    @classmethod
    def parse(cls, metadata: Metadata, score_thresh: ScoreThresholds | None, classes: Classes | None) -> "Selection":
        """Checks a user's arguments against the model, and turns names into labels."""
        labels = None
        if classes is not None:
            keys = [classes] if isinstance(classes, str) or not isinstance(classes, Iterable) else classes
            labels = frozenset(label for key in keys for label in _labels_of(metadata, key))
        if score_thresh is None:
            return cls(None, {}, labels)
        if isinstance(score_thresh, str) and score_thresh == "best":
            if metadata.class_thresholds is None:
                raise ValueError(
                    "this model stores no best thresholds, which only `roihead train` measures. Give a number instead"
                )
            lowest = metadata.score_threshold or 0
            return cls(None, {label: max(score, lowest) for label, score in best_scores(metadata).items()}, labels)
        if isinstance(score_thresh, Mapping):
            by_label = {
                label: _checked(score) for key, score in score_thresh.items() for label in _labels_of(metadata, key)
            }
            return cls(None, by_label, labels)
        return cls(_checked(score_thresh), {}, labels)

    def lowest_threshold(self, metadata: Metadata) -> float:
        """Returns the threshold that the model must run with, so that no detection to keep is lost."""
        default = (metadata.score_threshold or 0) if self.threshold is None else self.threshold
        return min([default, *self.class_thresholds.values()])

    def updated(self, other: "Selection") -> "Selection":
        """Returns this selection with whatever `other` states in place of its own."""
        labels = self.labels if other.labels is None else other.labels
        if other.threshold is not None:
            return Selection(other.threshold, other.class_thresholds, labels)
        return Selection(self.threshold, {**self.class_thresholds, **other.class_thresholds}, labels)

    def apply(self, detections: Detections) -> Detections:
        """Returns the rows to keep. Scores are compared in float32, as the model compares them."""
        if self.threshold is None and not self.class_thresholds and self.labels is None:
            return detections
        keep = np.ones(len(detections), bool)
        if self.threshold is not None or self.class_thresholds:
            default = -np.inf if self.threshold is None else self.threshold
            thresholds = [self.class_thresholds.get(label, default) for label in detections.labels.tolist()]
            keep &= detections.scores > np.array(thresholds, np.float32)
        if self.labels is not None:
            keep &= np.isin(detections.labels, list(self.labels))
        return detections if keep.all() else detections[keep]

    def misses(self, cut_score: float | None) -> TypeGuard[float]:
        """Tells whether rows to keep may be lost, if the model's limit has cut off those of up to this score."""
        return cut_score is not None and cut_score > min([self.threshold or 0, *self.class_thresholds.values()])

    def override(self, scores: Mapping[int, float]) -> dict[int, float]:
        """Returns `scores`, which are by label, with this selection's threshold wherever it has one."""
        if self.threshold is not None:
            scores = dict.fromkeys(scores, self.threshold)
        return {**scores, **self.class_thresholds}


def best_scores(metadata: Metadata) -> dict[int, float]:
    """Returns by label the threshold that the model stores, or else 0.5."""
    scores = metadata.class_thresholds or [CONFIDENT_SCORE] * _class_count(metadata)
    return {label: score for label, score in enumerate(scores) if label != metadata.background}


def _class_count(metadata: Metadata) -> int:
    return metadata.num_classes or len(metadata.class_names or ())


def _checked(score: Any) -> float:
    if not isinstance(score, numbers.Real) or not 0 <= float(score) <= 1:
        raise ValueError(f"a threshold must be within 0..1, not {score!r}")
    return float(score)


def _labels_of(metadata: Metadata, key: Any) -> list[int]:
    """Returns the labels that a name or a number stands for. An exact name wins over another case, or a number."""
    labels = [label for label in range(_class_count(metadata)) if label != metadata.background]
    if isinstance(key, str):
        found = [label for label in labels if metadata.name_of(label) == key]
        found = found or [label for label in labels if metadata.name_of(label).casefold() == key.strip().casefold()]
        found = found or [label for label in labels if str(label) == key.strip()]
    else:
        found = [label for label in labels if label == key]
    if found:
        return found
    listed = [f"{metadata.name_of(label)} ({label})" if metadata.class_names else str(label) for label in labels]
    more = f" and {len(listed) - _MAX_LISTED_NAMES:,} more" if len(listed) > _MAX_LISTED_NAMES else ""
    raise ValueError(f"the model has no class {key!r}. It has {', '.join(listed[:_MAX_LISTED_NAMES])}{more}")
