"""Class names as people type them into tables, attribute forms and label tools."""

import functools
import unicodedata
from collections.abc import Sequence

_UNNAMED_CLASS = "object"
_INVISIBLE = str.maketrans({"\u00a0": " ", "\u202f": " ", "\u200b": None, "\ufeff": None, "\0": None})


@functools.lru_cache(maxsize=4096)
def clean_name(name: str) -> str:
    """Returns the same text for names that look the same, whatever their spaces and their way to store an accent."""
    return unicodedata.normalize("NFC", name).translate(_INVISIBLE).strip()


class ClassNamer:
    """Gives each object its class, in a format that declares none.

    Args:
        classes: the names of `--classes`, or None.
    """

    def __init__(self, classes: Sequence[str] | None) -> None:
        self._classes = [clean_name(name) for name in classes or ()]
        self._given = {_without_spelling(name): name for name in self._classes}
        self._seen: dict[str, str] = {}

    def name(self, stated_name: str) -> str:
        """Returns the class of an object. `--classes` names one that is missing, or that is a number counted from 0.

        Raises for a name such as `Cat` after `cat`, unless `--classes` says whether the two are one class.
        """
        name = clean_name(stated_name)
        if not name:
            if len(self._classes) > 1:
                raise ValueError(f"it has no class, so --classes must give one name, and not {len(self._classes)}")
            return self._classes[0] if self._classes else _UNNAMED_CLASS
        if name in self._classes:
            return name
        if self._classes and name.isdecimal():
            if int(name) >= len(self._classes):
                raise ValueError(f"its class is {name}, but --classes names only 0 to {len(self._classes) - 1}")
            return self._classes[int(name)]
        key = _without_spelling(name)
        if key in self._given:
            return self._given[key]
        first = self._seen.setdefault(key, name)
        if first != name:
            raise ValueError(
                f"its class {name!r} is nearly {first!r}. Give --classes {first} for one class, "
                f"or --classes {first},{name} for two"
            )
        return name


@functools.lru_cache(maxsize=4096)
def _without_spelling(name: str) -> str:
    """Returns what is left without case, width and a full stop. A single letter stays, as in data sets of text."""
    if len(name) == 1:
        return name
    return " ".join(unicodedata.normalize("NFKC", name).casefold().removesuffix(".").split())
