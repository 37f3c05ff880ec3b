"""What each field of the metadata may hold. People edit it, and its numbers size allocations."""

import reprlib
from collections.abc import Callable, Mapping
from typing import Any

from .limits import MOST_CLASSES

Test = Callable[[Any], bool]
Rule = tuple[Test, str]  # and what it asks for, in words


def _whole(least: int, most: int = 2**63 - 1) -> Test:
    return lambda value: type(value) is int and least <= value <= most


def _number(least: float, most: float) -> Test:
    return lambda value: isinstance(value, int | float) and least <= value <= most


def _text(value: Any) -> bool:
    return isinstance(value, str)


def _list(item: Test, length: int | None = None) -> Test:
    return lambda value: isinstance(value, list) and length in (None, len(value)) and all(map(item, value))


def _named(item: Test) -> Test:
    return lambda value: isinstance(value, dict) and all(map(item, value.values()))


def _record(**members: Test) -> Test:
    return lambda value: (
        isinstance(value, dict) and value.keys() == members.keys() and all(members[key](value[key]) for key in value)
    )


def _choice(*names: str) -> Rule:
    return lambda value: value in names, f"one of {', '.join(names)}"


def _or_null(test: Test, words: str) -> Rule:
    return lambda value: value is None or test(value), words


_COUNT = _whole(1), "a whole number of 1 or more"
_SIZE = _or_null(_list(_whole(1), 2), "a height and a width")
_THRESHOLD = _or_null(lambda value: isinstance(value, float) or _whole(-(2**63))(value), "a number")
_TENSORS = _named(_record(dtype=_text, shape=_list(lambda size: _text(size) or _whole(-1)(size))))

_RULES: dict[str, Rule] = {
    "kind": _choice("detector", "head"),
    "channels": _COUNT,
    "size_multiple": _COUNT,
    "min_size": _COUNT,
    "max_size": _COUNT,
    "fixed_size": _SIZE,
    "canvas": _SIZE,
    "filter": _choice("bilinear", "pillow", "opencv"),
    "rounding": _choice("down", "nearest", "detectron2"),
    "strides": _or_null(_list(_number(2**-31, 2**31)), "a list of positive numbers"),
    "class_names": _or_null(_list(_text), "a list of names"),
    "paste": _or_null(*_choice("torchvision", "aligned")),
    "num_classes": _or_null(_whole(2, MOST_CLASSES), f"within the limits of 2 to {MOST_CLASSES:,}"),
    "background": (_whole(0, MOST_CLASSES), "a label"),
    "score_threshold": _THRESHOLD,
    "iou_threshold": _THRESHOLD,
    "max_detections": _or_null(*_COUNT),
    "precision": _choice("float32", "float16"),
    "exact_frames": (lambda value: isinstance(value, bool), "true or false"),
    "builder": _or_null(_record(name=_choice("tensorrt", "tensorrt_rtx")[0], version=_text), "a runtime and a version"),
    "signature": _or_null(_record(inputs=_TENSORS, outputs=_TENSORS), "each tensor's dtype and shape"),
    "profile": _or_null(_named(_list(_whole(1), 3)), "three sizes for each axis"),
}


def check_fields(fields: Mapping[str, Any]) -> None:
    for name, (test, words) in _RULES.items():
        if name in fields and not test(fields[name]):
            raise ValueError(f"{name} must be {words}, not {reprlib.repr(fields[name])}")
