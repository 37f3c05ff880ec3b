"""Picks an object's further fields out of its record, for attributes and for the targets of custom branches."""

from collections.abc import Container, Mapping
from typing import Any

from ...structures.attributes import Fields

# Where tools nest an object's fields: CVAT and X-AnyLabeling, LabelMe, QuPath, and Roboflow.
_NESTS = ("attributes", "flags", "measurements", "extra")


def fields_of(record: Mapping[str, Any], standard_keys: Container[str]) -> Fields | None:
    """Returns a record's keys other than the format's own, and its nested fields, which win. None if there are none."""
    fields = {key: value for key, value in record.items() if key not in standard_keys and key not in _NESTS}
    for nest in _NESTS:
        nested = record.get(nest)
        if isinstance(nested, dict):
            fields |= nested
        elif isinstance(nested, list):
            fields |= {str(item["name"]): item.get("value") for item in nested if _is_named(item)}
        elif nested is not None:
            fields[nest] = nested
    return fields or None


def _is_named(item: Any) -> bool:
    return isinstance(item, dict) and "name" in item
