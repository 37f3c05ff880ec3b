"""When a run validates, and when it has finished. Both follow from what its checkpoint stores."""

import math
from collections.abc import Mapping, Sequence

from ..evaluation.attributes import SCORE_WORDS
from ..structures.annotation import IOU_TYPES

VALIDATIONS = 10
SHORT_RUN_VALIDATIONS = 2  # halfway, and at the end
MIN_STEPS_OF_LONG_RUN = 100


def validation_steps(steps: int) -> set[int]:
    """Returns the steps after which the model is validated. The last step is always among them."""
    if steps < MIN_STEPS_OF_LONG_RUN:
        return {steps // 2, steps}
    return {math.ceil(steps * number / VALIDATIONS) for number in range(1, VALIDATIONS + 1)}


def attribute_scores(record: Mapping[str, float]) -> dict[str, float]:
    """Returns the attributes' scores in a row of the history, such as "pose accuracy"."""
    endings = tuple(f" {word}" for word in SCORE_WORDS.values())
    return {name: value for name, value in record.items() if name.endswith(endings)}


def score_of(record: Mapping[str, float]) -> float:
    """Returns the figure by which validations are compared: the sum of their APs and their attributes' scores."""
    ap = sum(record.get(name, 0) for name in IOU_TYPES)
    return ap + sum(max(score, 0) for score in attribute_scores(record).values())


def is_out_of_patience(history: Sequence[Mapping[str, float]], patience: int | None) -> bool:
    """Tells whether the last `patience` validations have all failed to beat the best one before them."""
    if patience is None or len(history) <= patience:
        return False
    scores = [score_of(record) for record in history]
    return max(scores[-patience:]) <= max(scores[:-patience])


def has_finished(step: int, steps: int, history: Sequence[Mapping[str, float]], patience: int | None) -> bool:
    return step == steps or is_out_of_patience(history, patience)


def steps_that_fit(seconds: float, step_seconds: float, validation_seconds: float) -> int:
    """Returns the most steps that take at most this time, with their validations. It may be 0."""
    long_run = int((seconds - VALIDATIONS * validation_seconds) / step_seconds)
    if long_run >= MIN_STEPS_OF_LONG_RUN:
        return long_run
    short_run = int((seconds - SHORT_RUN_VALIDATIONS * validation_seconds) / step_seconds)
    return max(min(short_run, MIN_STEPS_OF_LONG_RUN - 1), 0)
