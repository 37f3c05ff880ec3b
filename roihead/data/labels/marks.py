"""The marks by which labelling tools say that an object is to be ignored."""

from collections.abc import Mapping
from typing import Any

IGNORE_MARKS = frozenset(("difficult", "ignore", "ignored", "iscrowd", "is_crowd", "crowd", "isgroupof"))
_TRUE_WORDS = ("1", "1.0", "2", "true", "yes", "y")  # DOTA's converters keep its second level of difficulty


def is_marked_ignored(fields: Mapping[Any, Any]) -> bool:
    """Tells whether an object's fields, flags or attributes mark it as difficult, as a crowd or as ignored."""
    for name in fields:
        if str(name).lower() in IGNORE_MARKS and str(fields[name]).strip().lower() in _TRUE_WORDS:
            return True
    return False
