"""What a callback of `roihead.train` is told."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from ..detector import Detector

EventName = Literal["step", "validation", "end"]


@dataclass(frozen=True)
class Event:
    """Something that has happened in a run.

    Attributes:
        name: "step" after each step, "validation" after each validation, and "end" after the last of either.
        step, steps: how many steps have been taken, and how many are planned.
        metrics: after a step, `loss` and `lr`. After a validation, its row of metrics.csv. At the end, the best row.
        model: the model with the averaged weights, in eval mode. A callback must not change it.
    """

    name: EventName
    step: int
    steps: int
    metrics: Mapping[str, float]
    model: "Detector"


Callback = Callable[[Event], object]  # it stops the run by returning True
