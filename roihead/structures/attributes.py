"""Attributes: the fields of labelled objects that a model learns, such as a pose or an area."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Fields = Mapping[str, Any]  # what a label file says of one object beside its class and shape, as the file has it

MAX_VALUES = 1000  # that a classified attribute may have
SIZE_KINDS = ("values", "lengths", "areas")  # the kind of a number, by the power of a length that it grows with
# The names of a model's other inputs, outputs and targets, and of the columns that commands add.
_TAKEN_NAMES = frozenset(
    (
        *("boxes", "labels", "scores", "masks", "keypoints", "keypoints_scores", "keypoints_visible", "source"),
        *("count", "images", "image_sizes", "frames", "proposals", "proposal_count", "score_thresh", "nms_thresh"),
        *("score_threshold", "iou_threshold", "class_scores", "roi_features", "ignore_boxes", "has_masks", "names"),
        *("image_size", "track_id", "limit_reached", "frame", "time"),
    )
)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
_NO_VALUE = ("", "nan", "null", "__undefined__")  # the last is CVAT's
_MAX_NUMBER = 1e30  # which leaves room in float32


@dataclass(frozen=True)
class Attribute:
    """One attribute of a model. Checkpoints and exported files store these fields by name.

    Attributes:
        name: the field's name in the labels.
        values: those of a classified attribute, which a model gives by their index.
        mean, std: of a number, once it is divided by its box's side to the power of `size_power`.
        size_power: 1 for a number that grows with its object as a length does, 2 for an area, and otherwise 0.
        on_flip: what a flip does to it. It is "unknown", "fixed", or for a horizontal flip "swap" or "negate".
        swaps: for "swap", the index of each value's mirror image.
    """

    name: str
    type: Literal["text", "boolean", "number"]
    values: list[str | bool] | None = None
    mean: float = 0
    std: float = 1
    size_power: Literal[0, 1, 2] = 0
    on_flip: Literal["unknown", "fixed", "swap", "negate"] = "unknown"
    swaps: list[int] | None = None

    def __post_init__(self) -> None:
        if (self.type == "number") == bool(self.values):
            raise ValueError(f"the attribute {self.name!r} must list its values unless it is a number")
        if not 0 < self.std < math.inf:
            raise ValueError(f"the std of the attribute {self.name!r} must be positive, not {self.std}")

    @property
    def column(self) -> str:
        """Its name as a target, an output and a column of `Detections`. A name that is taken gets a prefix."""
        return f"attribute_{self.name}" if self.name in _TAKEN_NAMES or self.name.isdecimal() else self.name

    @property
    def kind(self) -> str:
        return SIZE_KINDS[self.size_power]

    def value_in(self, fields: Fields | None) -> str | bool | float | None:
        """Returns an object's value as this attribute's type, or None if it has no such value."""
        stated = field_named(fields, self.name)
        if self.type == "number":
            return as_number(stated)
        return as_boolean(stated) if self.type == "boolean" else as_text(stated)

    def decode(self, output: NDArray[Any]) -> NDArray[Any]:
        """Returns the values that a model's output stands for. A column that holds them already stays as it is."""
        if not self.values or output.dtype.kind not in "iu":
            return output
        if output.size and output.max() >= len(self.values):
            raise ValueError(f"the model's metadata lists too few values for the attribute {self.name!r}")
        values: NDArray[Any] = np.array(self.values)[output]
        return values


def field_named(fields: Fields | None, name: str) -> Any:
    return fields.get(name) if fields else None


def as_text(value: Any) -> str | None:
    """Returns a field as text, or None if it is empty or is no single value. 2 and 2.0 give the same text."""
    if value is None or isinstance(value, list | tuple | dict):
        return None
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = str(value).strip().encode(errors="backslashreplace").decode()
    return None if text.lower() in _NO_VALUE else text


def as_boolean(value: Any) -> bool | None:
    return _BOOLEANS.get((as_text(value) or "").lower())


def as_number(value: Any) -> float | None:
    """Returns a field as a finite number, also if the file has it as text. Anything else gives None."""
    if isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
        value = float(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return float(value) if abs(value) < _MAX_NUMBER else None
