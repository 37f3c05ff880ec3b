"""Scores attributes, on the objects that have them and whose boxes were found at an IoU of 0.5."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..structures.annotation import Annotation
from ..structures.detections import Detections

SCORE_WORDS = {"accuracy": "accuracy", "explained_variance": "explained variance"}  # an attribute has one of them


class AttributePairs(NamedTuple):
    """One attribute's true and predicted values, for each object that was found."""

    is_number: bool
    true: list[Any]
    predicted: list[Any]
    missed: int  # the objects that have the attribute, and were not found


def pair_attributes(
    annotations: Sequence[Annotation], detections: Detections, rows: Mapping[int, int]
) -> dict[str, AttributePairs]:
    """Pairs one image's values, by attribute. `rows` maps the index of each found object to its detection's."""
    pairs = {}
    for attribute in detections.conventions.attributes:
        if attribute.column not in detections:
            continue
        values = [attribute.value_in(item.attributes) if item.is_object else None for item in annotations]
        labelled = [index for index, value in enumerate(values) if value is not None]
        found = [index for index in labelled if index in rows]
        predicted = detections[attribute.column][[rows[index] for index in found]].tolist()
        true = [values[index] for index in found]
        pairs[attribute.name] = AttributePairs(attribute.type == "number", true, predicted, len(labelled) - len(found))
    return pairs


def join_pairs(images: Iterable[Mapping[str, AttributePairs]]) -> dict[str, AttributePairs]:
    joined: dict[str, AttributePairs] = {}
    for image in images:
        for name, pairs in image.items():
            total = joined.get(name) or AttributePairs(pairs.is_number, [], [], 0)
            total.true.extend(pairs.true)
            total.predicted.extend(pairs.predicted)
            joined[name] = total._replace(missed=total.missed + pairs.missed)
    return joined


def score_attribute(pairs: AttributePairs) -> dict[str, Any]:
    """Returns an attribute's entry in report.json. A score that these objects cannot give is None."""
    counts = {"objects": len(pairs.true), "missed": pairs.missed}
    if not pairs.is_number:
        is_right = [true == predicted for true, predicted in zip(pairs.true, pairs.predicted, strict=True)]
        return {"accuracy": float(np.mean(is_right)) if is_right else None, **counts}
    true = np.array(pairs.true, float)
    errors = np.array(pairs.predicted, float) - true
    has_errors = len(errors) > 0 and np.isfinite(errors).all()
    return {
        "explained_variance": float(1 - errors.var() / true.var()) if has_errors and np.ptp(true) > 0 else None,
        "mean_absolute_error": float(np.abs(errors).mean()) if has_errors else None,
        **counts,
    }


def describe_score(score: Mapping[str, Any]) -> str:
    """Returns the result of `score_attribute` in words."""
    total = score["objects"] + score["missed"]
    if total == 0:
        return "not scored, since no object has it in these labels"
    words = SCORE_WORDS | {"mean_absolute_error": "mean absolute error"}
    figures = [f"{word} {score[key]:.3f}" for key, word in words.items() if score.get(key) is not None]
    return f"{', '.join(figures) or 'not scored'}, on the {score['objects']:,} of {total:,} objects that were found"
