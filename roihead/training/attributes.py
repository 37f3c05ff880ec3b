"""Reads `--attributes`, and plans each attribute from the labels. Only `add_attributes` needs torch."""

import dataclasses
import difflib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from ..data.fields import Field, shown, survey_fields
from ..models.spec import ModelSpec
from ..structures.annotation import Annotation
from ..structures.attributes import MAX_VALUES, Attribute, as_boolean, as_number, as_text, field_named
from ..structures.dataset import Sample, annotations_of, list_some
from .config import Settings, TrainConfig

if TYPE_CHECKING:
    from ..detector import Detector

SizePower = Literal[0, 1, 2]

_NUMBER_MARKS = ("number", "length", "area", "negate")
_MARKS = ("fixed", "class", *_NUMBER_MARKS)
_SIZE_MARKS: dict[str, SizePower] = {"length": 1, "area": 2}
_MAX_SPREAD_OF_SIZE = 0.7  # a number is a size if dividing by its box's leaves at most this share of its spread
_MIN_RELATIVE_STD = 0.05  # of a size that is almost the same multiple of every box's
_MAX_DISTINCT_SHARE = 0.9  # text with more distinct values than this share of its objects names them, as an id does
_MIN_OBJECTS_TO_JUDGE = 50


class _Request(NamedTuple):
    """One argument of `--attributes`."""

    name: str
    marks: frozenset[str] = frozenset()
    pairs: tuple[tuple[str, str], ...] = ()  # of values that a horizontal flip swaps


def needs_fields(options: TrainConfig | Settings) -> bool:
    """Tells whether a run may learn fields: it names some, or its model may have branches that need them."""
    from ..models.sources import model_source

    return bool(options.attributes or options.weights or (options.model and not model_source(options.model).is_name))


def add_attributes(
    model: "Detector", spec: ModelSpec, arguments: Sequence[str] | None, samples: Sequence[Sample]
) -> ModelSpec:
    """Gives a new run's model its attributes, and returns the spec with them. By default it keeps those that it has."""
    from ..head.branches.attributes import attributes_of, set_attributes

    if spec.oriented:
        samples = [_with_boxes_upright(sample.to_oriented()) for sample in samples]
    attributes = plan_attributes(arguments, samples, attributes_of(model.roi_heads))
    if attributes:
        set_attributes(model.roi_heads, attributes)
    return dataclasses.replace(spec, attributes=attributes or None)


def plan_attributes(
    arguments: Sequence[str] | None, samples: Sequence[Sample], earlier: Sequence[Attribute] = ()
) -> list[Attribute]:
    """Returns the attributes to learn from these training images.

    Args:
        arguments: those of `--attributes`. Without any, the `earlier` attributes are learned further.
        earlier: those of the model that the run starts from. They keep their marks, their scale and their values.
    """
    if not arguments and not earlier:
        return []
    fields = survey_fields(samples)
    known = {attribute.name: attribute for attribute in earlier}
    requests = [_parse(text, fields | known) for text in arguments] if arguments else [_Request(name) for name in known]
    objects = [annotation for annotation in annotations_of(samples) if annotation.is_object]
    attributes: dict[str, Attribute] = {}
    for request in requests:
        if request.name in fields:
            attribute = _plan(request, fields[request.name], objects, known.get(request.name))
        else:
            attribute = known[request.name]
        if attribute.column in attributes:
            raise ValueError(f"--attributes names {shown(request.name)} twice")
        attributes[attribute.column] = _with_flip_marks(attribute, request)
    return list(attributes.values())


def describe_attribute(attribute: Attribute) -> str:
    """Returns an attribute's name and what is learned of it."""
    name = shown(attribute.name)
    if attribute.column != attribute.name:
        name += f" (as the column {shown(attribute.column)})"
    if attribute.values:
        return f"{name}: one of {list_some(map(shown, attribute.values))}"
    return f"{name}: a number" + ("", " that grows as a length", " that grows as an area")[attribute.size_power]


def _with_boxes_upright(sample: Sample) -> Sample:
    """Gives each object the sides of its oriented box, by which an oriented model measures sizes."""
    boxes = [(0, 0, *item.oriented_box[2:4]) if item.oriented_box else item.box for item in sample.annotations]
    annotations = [item._replace(box=box) for item, box in zip(sample.annotations, boxes, strict=True)]
    return sample._replace(annotations=annotations)


def _parse(text: str, names: Mapping[str, Any]) -> _Request:
    """Reads NAME or NAME:MARK,MARK. A name may hold colons itself."""
    if text in names:
        return _Request(text)
    name, _, marks = text.rpartition(":")
    if name not in names:
        message = f"no object to train on has a field {shown(name or text)!r}."
        by_folded = {known.casefold(): known for known in names}
        for close in difflib.get_close_matches((name or text).casefold(), by_folded, n=1):
            message += f" Did you mean {shown(by_folded[close])!r}?"
        if names:
            raise ValueError(f"{message} The fields are {list_some(map(shown, names))}. `roihead inspect` lists them")
        raise ValueError(f"{message} These labels have no fields beside their classes and shapes")
    words = [word.strip() for word in marks.split(",")]
    for word in words:
        if word not in _MARKS and word.count("=") != 1:
            raise ValueError(f"{word!r} in {text!r} is no mark. The marks are {', '.join(_MARKS)} and VALUE=VALUE")
    pairs = tuple((word.split("=")[0].strip(), word.split("=")[1].strip()) for word in words if "=" in word)
    request = _Request(name, frozenset(words).intersection(_MARKS), pairs)
    is_classified = "class" in words or bool(pairs)
    flip_rules = ("fixed" in words) + ("negate" in words) + bool(pairs)
    if (is_classified and request.marks & {*_NUMBER_MARKS}) or flip_rules > 1 or request.marks >= {*_SIZE_MARKS}:
        raise ValueError(f"the marks of {text!r} contradict each other")
    return request


def _plan(request: _Request, field: Field, objects: Sequence[Annotation], earlier: Attribute | None) -> Attribute:
    name = shown(field.name)
    if field.type == "list":
        raise ValueError(f"the field {name} holds lists, which only a factory's own branch can learn")
    type = field.type
    if request.marks.intersection(_NUMBER_MARKS):
        type = "number"
    elif "class" in request.marks or request.pairs:
        type = "boolean" if type == "boolean" else "text"
    elif earlier and (type, earlier.type) in (("number", "text"), ("boolean", "text"), ("mixed", "text")):
        type = "text"
    elif earlier and earlier.type == "number" and type != "text":
        type = "number"
    if type == "mixed":
        others = list_some(shown(value) for value in field.values if as_number(value) is None)
        raise ValueError(
            f"the field {name} has numbers, but also {others}. Give {name}:number to learn only from the numbers, or "
            f"{name}:class to classify every value"
        )
    if earlier and earlier.type != type:
        earlier = None
    if type == "number":
        return _plan_number(request, objects, earlier)

    convert = as_boolean if type == "boolean" else as_text
    seen: set[Any] = {convert(value) for value in field.values} - {None}
    old_values = (earlier.values or []) if earlier else []
    values = [*old_values, *sorted(seen.difference(old_values))]
    if len(values) > MAX_VALUES or len(seen) > _MAX_DISTINCT_SHARE * max(len(field.values), _MIN_OBJECTS_TO_JUDGE):
        raise ValueError(
            f"the field {name} has {len(values):,} different values on {len(field.values):,} objects. An attribute may "
            f"have {MAX_VALUES:,}, and they must recur. Group them in the labels"
        )
    if len(values) < 2 and not request.pairs:
        raise _one_value_error(name, values[0])
    if earlier:  # a new value is its own mirror image, as is any that no pair names
        swaps = earlier.swaps and [*earlier.swaps, *range(len(old_values), len(values))]
        return dataclasses.replace(earlier, values=values, swaps=swaps)
    return Attribute(field.name, "boolean" if type == "boolean" else "text", values)


def _plan_number(request: _Request, objects: Sequence[Annotation], earlier: Attribute | None) -> Attribute:
    stated = [(as_number(field_named(item.attributes, request.name)), item) for item in objects]
    numbers = np.array([number for number, _ in stated if number is not None])
    sides = np.sqrt([item.box_area for number, item in stated if number is not None])
    marked_power = next((power for mark, power in _SIZE_MARKS.items() if mark in request.marks), None)
    if earlier and marked_power in (None, earlier.size_power):
        return earlier
    if len(numbers) == 0:
        raise ValueError(f"the field {shown(request.name)} holds no numbers")
    if numbers.min() == numbers.max():
        raise _one_value_error(shown(request.name), f"{numbers[0]:g}")
    power = marked_power or _size_power(numbers, sides)
    ratios = numbers / sides**power
    if "negate" in request.marks:
        ratios = np.concatenate([ratios, -ratios])
    min_std = _MIN_RELATIVE_STD * np.abs(ratios).mean() if power else 0
    return Attribute(request.name, "number", None, float(ratios.mean()), float(max(ratios.std(), min_std)), power)


def _size_power(numbers: Any, sides: Any) -> SizePower:
    """Returns the power of its box's side that a number follows, or 0 if it follows none."""
    is_positive = numbers > 0
    if numbers.min() < 0 or is_positive.sum() < 2:
        return 0
    spreads = [np.log(numbers[is_positive] / sides[is_positive] ** power).std() for power in range(3)]
    if min(spreads[1:]) >= _MAX_SPREAD_OF_SIZE * spreads[0]:
        return 0
    return 1 if spreads[1] < spreads[2] else 2


def _with_flip_marks(attribute: Attribute, request: _Request) -> Attribute:
    if "negate" in request.marks:
        return dataclasses.replace(attribute, on_flip="negate", swaps=None)
    if request.marks & {"fixed", *_SIZE_MARKS}:
        return dataclasses.replace(attribute, on_flip="fixed", swaps=None)
    if not request.pairs:
        return attribute
    name = shown(attribute.name)
    values = list(attribute.values or [])
    swaps: dict[int, int] = {}
    for texts in request.pairs:
        pair: list[Any] = [attribute.value_in({attribute.name: text}) for text in texts]
        for text, value in zip(texts, pair, strict=True):
            # Labels with only one value get its mirror image from the flips.
            if value not in values and value is not None and len(values) == 1:
                values.append(value)
            if value not in values:
                raise ValueError(f"the field {name} has no value {text!r}. It has {list_some(map(shown, values))}")
        first, second = map(values.index, pair)
        if first in swaps or second in swaps or first == second:
            raise ValueError(f"the pairs of {name} name a value twice")
        swaps |= {first: second, second: first}
    mirrored = [swaps.get(index, index) for index in range(len(values))]
    return dataclasses.replace(attribute, values=values, on_flip="swap", swaps=mirrored)


def _one_value_error(name: str, value: Any) -> ValueError:
    return ValueError(
        f"the field {name} is {shown(value)} on every training object that has it, so there is nothing to learn. An "
        "object without the field does not count as having another value"
    )
