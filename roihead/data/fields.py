"""Surveys the fields that labelled objects have, and says which type each is."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .._files import printable
from ..structures.attributes import as_boolean, as_number, as_text
from ..structures.dataset import Sample, annotations_of, list_some

_NO_NUMBER = ("n/a", "na", "none", "unknown", "-", "?", "inf", "-inf", "infinity", "-infinity")  # among numbers
_MAX_SHOWN_LENGTH = 40
_MAX_LISTED_FIELDS = 50


class Field(NamedTuple):
    """The values that objects have for one field.

    Attributes:
        type: "text", "boolean", "number", "mixed" for numbers among other text, or "list".
    """

    name: str
    type: str
    values: list[Any]  # as the files have them, one for each object that has a value

    def counts(self) -> Counter[Any]:
        """Returns how many objects have each value. Lists are not counted."""
        convert = {"number": as_number, "boolean": as_boolean}.get(self.type, as_text)
        return Counter(value for value in map(convert, self.values) if value is not None)

    def describe(self) -> str:
        counts = self.counts()
        start = f"{shown(self.name)}: {len(self.values):,} objects"
        if self.type == "list":
            return f"{start}, lists"
        if self.type == "number":
            return f"{start}, numbers from {min(counts):g} to {max(counts):g}"
        words = "numbers and text" if self.type == "mixed" else self.type
        return f"{start}, {words}: {list_some(f'{shown(value)} ({count:,})' for value, count in counts.most_common())}"

    def to_json(self) -> dict[str, Any]:
        counts = self.counts()
        record: dict[str, Any] = {"type": self.type, "objects": len(self.values), "distinct": len(counts)}
        if self.type == "number":
            record |= {"min": min(counts), "max": max(counts)}
        return record


def survey_fields(samples: Iterable[Sample]) -> dict[str, Field]:
    """Returns each field that some object has a value for, by name. Ignored regions do not count."""
    values_by_name = defaultdict(list)
    for annotation in annotations_of(samples):
        if annotation.attributes and annotation.is_object:
            for name, value in annotation.attributes.items():
                if as_text(value) is not None or (isinstance(value, list) and value):
                    values_by_name[name].append(value)
    return {name: _to_field(name, values_by_name[name]) for name in sorted(values_by_name)}


def describe_fields(fields: Sequence[Field]) -> list[str]:
    """Returns the lines with which `inspect` lists the fields."""
    if not fields:
        return []
    lines = ["Fields of the objects, which --attributes learns:"]
    lines += [f"  {field.describe()}" for field in fields[:_MAX_LISTED_FIELDS]]
    if len(fields) > _MAX_LISTED_FIELDS:
        lines.append(f"  and {len(fields) - _MAX_LISTED_FIELDS:,} more, which --json lists")
    return lines


def shown(value: Any) -> str:
    """Returns a name or a value for one line of a message."""
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return printable(text[:_MAX_SHOWN_LENGTH], line_break="\\n")


def _to_field(name: str, values: list[Any]) -> Field:
    if any(isinstance(value, list) for value in values):
        return Field(name, "list", values)
    stated = [value for value in values if str(value).strip().lower() not in _NO_NUMBER]
    # XML and tables write a boolean as 0 or 1. In JSON those are numbers, unless other objects have true or false.
    if stated and all(as_boolean(value) is not None for value in stated):
        if any(isinstance(value, str | bool) for value in stated):
            return Field(name, "boolean", stated)
        return Field(name, "number", stated)
    number_count = sum(as_number(value) is not None for value in stated)
    if stated and number_count == len(stated):
        return Field(name, "number", stated)
    return Field(name, "mixed" if number_count > len(stated) / 2 else "text", values)
