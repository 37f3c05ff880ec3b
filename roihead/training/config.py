"""The options that a user gives a run, and the settings that it ends up with."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..data.labels import LabelOptions
from ..inference.tiles import MIN_TILE_SIDE
from .callbacks import Callback
from .schedule import VALIDATIONS

FLIP_AXES = {"none": (), "horizontal": (0,), "both": (0, 1)}  # 0 is x, and 1 is y
_PRECISIONS = ("float32", "float16", "bfloat16")
_NEW_RUN_ADVICE = "For a new run from its weights, give them with --weights"
_LABEL_OPTIONS = [field.name for field in dataclasses.fields(LabelOptions)]
_NOT_SETTINGS = ("resume", "workers", "device", "tensorboard")  # options that may change when a run is resumed
_PYTHON_OBJECTS = ("transform", "callbacks")  # options that no file can store
_MAX_AUGMENT = 3


@dataclass(frozen=True)
class TrainConfig:
    """The options of `roihead.train`, which explains each. None leaves the choice to the data and the model."""

    model: str | None = None
    weights: str | None = None
    steps: int | None = None
    batch: int | None = None
    lr: float | None = None
    size: int | None = None
    tile: int | None = None
    bands: list[int] | None = None
    value_range: list[float] | None = None
    flips: str | None = None
    amp: str | None = None
    seed: int | None = None
    ignore: list[str] | None = None
    detectron2: str | None = None
    oriented: bool | None = None
    rotation: float | None = None
    prefix: str | None = None
    include_trained: bool | None = None
    format: str | None = None
    angles: str | None = None
    classes: list[str] | None = None
    nms_across_classes: bool | None = None
    attributes: list[str] | None = None
    freeze: str | None = None
    augment: float | None = None
    transform: Callable[..., Any] | None = None
    minutes: float | None = None
    patience: int | None = None
    callbacks: Sequence[Callback] = ()
    tensorboard: bool | None = None
    resume: bool = False
    workers: int | None = None
    device: str | None = None

    def __post_init__(self) -> None:
        for name in ("steps", "batch", "lr", "size", "minutes", "patience"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be positive, not {value}")
        if self.flips not in (None, *FLIP_AXES):
            raise ValueError(f"flips must be one of {', '.join(FLIP_AXES)}, not {self.flips!r}")
        if self.amp not in (None, *_PRECISIONS):
            raise ValueError(f"amp must be one of {', '.join(_PRECISIONS)}, not {self.amp!r}")
        if self.tile and self.tile < MIN_TILE_SIDE:
            raise ValueError(f"a tile needs a side of at least {MIN_TILE_SIDE}, or 0 for no tiles, not {self.tile}")
        if self.rotation is not None and not 0 <= self.rotation <= 180:
            raise ValueError(f"rotation must be from 0 to 180 degrees, not {self.rotation}")
        if self.seed is not None and self.seed < 0:
            raise ValueError(f"seed must not be negative, but is {self.seed}")
        if self.freeze not in (None, "backbone"):
            raise ValueError(f"freeze must be 'backbone', not {self.freeze!r}")
        if self.augment is not None and not 0 <= self.augment <= _MAX_AUGMENT:
            raise ValueError(f"augment must be from 0 to {_MAX_AUGMENT}, not {self.augment}")
        if self.patience is not None and self.patience not in range(1, VALIDATIONS):
            raise ValueError(
                f"patience counts validations, of which a run has {VALIDATIONS}. So it must be from 1 to "
                f"{VALIDATIONS - 1}, not {self.patience}"
            )
        if self.transform is not None and not callable(self.transform):
            raise TypeError(f"transform must be callable, as a v2.Compose is, not a {type(self.transform).__name__}")
        if not all(map(callable, self.callbacks)):
            raise TypeError("each of callbacks must be a function that takes an event")

    def check_new_run(self) -> None:
        """Refuses options that can agree only for a run that has begun."""
        if self.minutes and self.steps:
            raise ValueError("--minutes chooses the count of steps, so give either --minutes or --steps")

    def label_options(self) -> LabelOptions:
        return LabelOptions(self.format, self.angles, self.classes)

    def chosen_settings(self) -> dict[str, Any]:
        """Returns the fields of `Settings` that the user has chosen."""
        options = {name: value for name, value in vars(self).items() if name not in _PYTHON_OBJECTS}
        chosen = {name: value for name, value in options.items() if value is not None and name not in _NOT_SETTINGS}
        if self.tile == 0:
            chosen["tile"] = None
        if self.transform is not None:
            chosen["transform"] = _describe_transform(self.transform)
        return chosen


@dataclass(frozen=True)
class Settings:
    """Everything that decides a run's result. Checkpoints store these fields by name, and may lack the defaults."""

    data: str
    model: str
    weights: str | None
    steps: int
    batch: int
    lr: float
    size: int | None
    tile: int | None
    bands: list[int] | None
    value_range: list[float] | None
    flips: str
    amp: str
    seed: int
    processes: int
    labels: str  # the data set's digest
    ignore: list[str] | None = None
    detectron2: str | None = None
    oriented: bool = False
    rotation: float = 0
    prefix: str | None = None
    include_trained: bool = True  # whether validation may score images that the model trains on
    contents: dict[str, str] | None = None  # the result of `digest_contents`
    format: str | None = None
    angles: str | None = None
    classes: list[str] | None = None
    nms_across_classes: bool | None = None
    freeze: str | None = None
    augment: float = 1
    transform: str | None = None  # a description of the user's transform
    minutes: float | None = None  # the time from which `steps` was found
    patience: int | None = None
    attributes: list[str] | None = None
    optimiser: str = "adamw"  # or "muon"

    def label_options(self, config: TrainConfig) -> LabelOptions:
        """Returns the run's options for its labels, or those given to resume it. `check_data` judges the result."""
        return LabelOptions(config.format or self.format, config.angles or self.angles, config.classes or self.classes)

    def check_options(self, config: TrainConfig, processes: int) -> None:
        """Refuses to resume if an option or the number of processes has changed."""
        if self.transform and config.transform is None:
            raise ValueError(
                f"the run began with the transform {self.transform}. Resume it in Python, and give `roihead.train` "
                "that transform again"
            )
        for name, value in (config.chosen_settings() | {"processes": processes}).items():
            if name in _LABEL_OPTIONS and getattr(self, name) is None:
                continue  # the folder may have gained other labels since, which only a flag can set aside
            if value != getattr(self, name):
                raise ValueError(f"the run began with {name} {getattr(self, name)}, not {value}. {_NEW_RUN_ADVICE}")

    def check_data(self, labels: str, contents: Mapping[str, str]) -> None:
        """Refuses to resume if the data has other digests than those stored."""
        changed = [name for name, digest in (self.contents or {}).items() if contents.get(name, digest) != digest]
        if labels != self.labels:
            changed = ["labels"]
        if changed:
            raise ValueError(f"the run began with other {' and '.join(changed)}. {_NEW_RUN_ADVICE}")


def _describe_transform(transform: Callable[..., Any]) -> str:
    """Returns a text by which a resumed run knows its transform. It holds no address, which would change."""
    return " ".join(re.sub(r" at 0x[0-9a-fA-F]+", "", repr(transform)).split())
