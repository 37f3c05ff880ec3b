"""Reads another library's config so that no key goes unnoticed, and every refusal names its key."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

_T = TypeVar("_T")
_REQUIRED: Any = object()


class UnsupportedSetting(ValueError):
    pass


class Settings:
    """A section of nested dicts and lists. A key may have dots, and "" is the section itself. None counts as absent."""

    def __init__(self, values: Any, path: tuple[str, ...] = (), read: set[tuple[str, ...]] | None = None) -> None:
        self._values, self._path = values, path
        self._read = set() if read is None else read

    def __getitem__(self, key: str | int) -> "Settings":
        section = self
        for name in filter(None, str(key).split(".")):
            if not isinstance(section._values, Mapping | list | tuple | None):
                section.refuse("", "it must be a section")
            section = Settings(section._children().get(name), (*section._path, name), self._read)
        return section

    def __contains__(self, key: str) -> bool:
        return self[key]._values is not None

    @property
    def is_given(self) -> bool:
        return self._values is not None

    def peek(self) -> Any:
        """The value, without marking it as read."""
        return _as_lists(self._values)

    def _children(self) -> dict[str, Any]:
        if isinstance(self._values, Mapping):
            return {str(name): value for name, value in self._values.items()}
        return {str(i): item for i, item in enumerate(self._values)} if isinstance(self._values, list | tuple) else {}

    def refuse(self, key: str, reason: str) -> NoReturn:
        section = self[key]
        shown = "missing" if section._values is None else repr(section._values)
        shown = shown if len(shown) <= 80 else f"{shown[:77]}..."
        raise UnsupportedSetting(f"{'.'.join(section._path)} is {shown}, but {reason}")

    def skip(self, *keys: str) -> None:
        """Marks keys, with all that is below them, as ones that cannot change a detection."""
        self._read.update(self[key]._path for key in keys)

    def check_all_read(self) -> None:
        if self._path in self._read or self._values is None or self._path[-1:] == ("_scope_",):
            return
        if not any(path[: len(self._path)] == self._path for path in self._read) and self._values not in ({}, [], ()):
            self.refuse("", "roihead does not support that key. If it cannot change a detection, remove it")
        for name, value in self._children().items():
            Settings(value, (*self._path, name), self._read).check_all_read()

    def first_of(self, *keys: str) -> str:
        """The key in use, among the names that different versions have for one setting."""
        given = [key for key in keys if key in self]
        for key in given[1:]:
            self.choice(key, None, [self.raw(given[0])])
        return (given or keys)[0]

    def sections(self, key: str) -> list["Settings"]:
        """Those in a list, or the one that is given in place of a list."""
        values = self[key]._values
        is_list = isinstance(values, list | tuple) and values
        return [self[key][index] for index in range(len(values))] if is_list else [self[key]]

    def raw(self, key: str, default: Any = _REQUIRED) -> Any:
        self.skip(key)
        if key not in self and default is _REQUIRED:
            self.refuse(key, "it is needed")
        return _as_lists(self[key]._values if key in self else default)

    def choice(self, key: str, default: Any, options: Collection[_T]) -> _T:
        value: _T = self.raw(key, default)
        if value not in list(options):
            its_default = f"that means {default!r}, and " * (key not in self and default not in (None, _REQUIRED))
            self.refuse(key, f"{its_default}roihead supports only {' or '.join(map(repr, options))}")
        return value

    def only(self, key: str, default: Any) -> None:
        self.choice(key, default, [_as_lists(default)])

    def flag(self, key: str, default: bool) -> bool:
        return bool(self.choice(key, default, [True, False]))

    def real(self, key: str, default: Any = _REQUIRED, least: float = 0, most: float = math.inf) -> float:
        value = self.raw(key, default)
        if not _within(value, least, most):
            self.refuse(key, f"it must be a number{_bounds(least, most)}")
        return float(value)

    def whole(self, key: str, default: Any = _REQUIRED, least: int = 1, most: int = 1 << 20) -> int:
        value = self.raw(key, default)
        if not _within(value, least, most) or value != int(value):
            self.refuse(key, f"it must be a whole number{_bounds(least, most)}")
        return int(value)

    def reals(self, key: str, default: Any = _REQUIRED, count: int | None = None, least: float = 1e-9) -> list[float]:
        values = self.raw(key, default)
        fits = isinstance(values, list) and values and count in (None, len(values))
        if not fits or not all(_within(value, least, math.inf) for value in values):
            self.refuse(key, f"it must be a list of {count or 'some'} {'positive ' * (least > 0)}numbers")
        return [float(value) for value in values]

    def wholes(self, key: str, default: Any = _REQUIRED, count: int | None = None, least: int = 1) -> list[int]:
        values = self.reals(key, default, count, least)
        if not all(value.is_integer() for value in values):
            self.refuse(key, "it must hold whole numbers")
        return [int(value) for value in values]


def four(values: Sequence[float]) -> tuple[float, float, float, float]:
    a, b, c, d = map(float, values)
    return a, b, c, d


def _as_lists(value: Any) -> Any:
    return [_as_lists(item) for item in value] if isinstance(value, list | tuple | range) else value


def _within(value: Any, least: float, most: float) -> bool:
    return (
        isinstance(value, int | float) and not isinstance(value, bool) and least <= value <= most and value < math.inf
    )


def _bounds(least: float, most: float) -> str:
    return f" from {least} to {most}" if most < math.inf else f" of at least {least}"
