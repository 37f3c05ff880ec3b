"""Reads another library's config so that no key goes unnoticed, and every refusal names its key."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

_T = TypeVar("_T")
_REQUIRED: Any = object()
_UNKNOWN = "roihead does not know that key. If it cannot change a detection, vouch for it with --ignore"

Path = tuple[str, ...]


class UnsupportedSetting(ValueError):
    """`reasons` has a sentence for each key."""

    def __init__(self, reasons: Mapping[str, str]) -> None:
        super().__init__("\n".join(reasons.values()))
        self.reasons = dict(reasons)


@dataclass
class _Notes:
    gathers: bool
    read: set[Path] = field(default_factory=set)
    refused: dict[str, str] = field(default_factory=dict)
    unfollowed: list[str] = field(default_factory=list)


class Settings:
    """A section of nested dicts and lists. A key may have dots, and "" is the section itself. None counts as absent.

    With `gathers`, a refused value gives way to its default where it has one, and `finish` names all such keys at once.
    """

    def __init__(self, values: Any, path: Path = (), gathers: bool = False) -> None:
        self._values, self._path, self._notes, self._of_training = values, path, _Notes(gathers), False

    def __getitem__(self, key: str | int) -> "Settings":
        section = self
        for name in filter(None, str(key).split(".")):
            if not isinstance(section._values, Mapping | list | tuple | None):
                section._instead("", "it must be a section", None)
            section = section._child(name)
        return section

    def _child(self, name: str) -> "Settings":
        child = Settings(self._children().get(name), (*self._path, name))
        child._notes, child._of_training = self._notes, self._of_training
        return child

    def of_training(self, key: str = "") -> "Settings":
        """That section, in which nothing is refused. What would be is noted as not followed."""
        section = Settings(self[key]._values, self[key]._path)
        section._notes, section._of_training = self._notes, True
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

    def _refusal(self, key: str, reason: str) -> dict[str, str]:
        section = self[key]
        name, shown = ".".join(section._path), "missing" if section._values is None else repr(section._values)
        return {name: f"{name} is {shown if len(shown) <= 80 else f'{shown[:77]}...'}, but {reason}"}

    def refuse(self, key: str, reason: str) -> NoReturn:
        raise UnsupportedSetting(self._refusal(key, reason))

    def _instead(self, key: str, reason: str, default: Any) -> Any:
        if default is _REQUIRED or not (self._notes.gathers or self._of_training):
            self.refuse(key, reason)
        self.skip(key)
        if self._of_training:
            self._notes.unfollowed += self._refusal(key, reason)
        else:
            self._notes.refused = self._refusal(key, reason) | self._notes.refused
        return _as_lists(default)

    def part(self, read: Callable[..., _T], *arguments: Any) -> _T:
        """`read(self, *arguments)`. If it cannot go on, the result is of no use, and `finish` will say why."""
        try:
            return read(self, *arguments)
        except UnsupportedSetting as error:
            self._notes.refused = error.reasons | self._notes.refused
            self.skip("")
            return None  # type: ignore[return-value]

    def skip(self, *keys: str) -> None:
        """Marks keys, with all that is below them, as ones that cannot change a detection."""
        self._notes.read.update((*self._path, *filter(None, key.split("."))) for key in keys)

    def not_followed(self, *keys: str, usual: Any = None) -> None:
        """Notes settings that training here does not follow, unless they are absent or `usual`."""
        for key in keys:
            if self.raw(key, None) not in (None, usual):
                self._notes.unfollowed.append(".".join(self[key]._path))

    def _unread(self) -> Iterator["Settings"]:
        path, read = self._path, self._notes.read
        if path in read or self._values in (None, {}, [], ()) or path[-1:] == ("_scope_",):
            return
        if any(other[: len(path)] == path for other in read):
            for name in self._children():
                yield from self._child(name)._unread()
        else:
            yield self

    def check_all_read(self) -> None:
        for section in list(self._unread()):
            section._instead("", _UNKNOWN, None)

    def finish(self) -> list[str]:
        """Raises what was refused. Returns the keys that training does not follow."""
        if self._notes.refused:
            raise UnsupportedSetting(dict(sorted(self._notes.refused.items())))
        return sorted(set(self._notes.unfollowed))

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
            reason = f"{its_default}roihead supports only {' or '.join(map(repr, options))}"
            value = self._instead(key, reason, default if _as_lists(default) in list(options) else _REQUIRED)
        return value

    def only(self, key: str, default: Any) -> None:
        self.choice(key, default, [_as_lists(default)])

    def usual(self, **defaults: Any) -> None:
        for key, default in defaults.items():
            self.only(key, default)

    def flag(self, key: str, default: bool) -> bool:
        return bool(self.choice(key, default, [True, False]))

    def real(self, key: str, default: Any = _REQUIRED, least: float = 0, most: float = math.inf) -> float:
        value = self.raw(key, default)
        if not _within(value, least, most):
            value = self._instead(key, f"it must be a number{_bounds(least, most)}", default)
        return float(value)

    def whole(self, key: str, default: Any = _REQUIRED, least: int = 1, most: int = 1 << 20) -> int:
        value = self.raw(key, default)
        if not _within(value, least, most) or value != int(value):
            value = self._instead(key, f"it must be a whole number{_bounds(least, most)}", default)
        return int(value)

    def reals(self, key: str, default: Any = _REQUIRED, count: int | None = None, least: float = 1e-9) -> list[float]:
        values = self.raw(key, default)
        fits = isinstance(values, list) and (len(values) == count if count else values or default == [])
        if not fits or not all(_within(value, least, math.inf) for value in values):
            reason = f"it must be a list of {count or 'some'} {'positive ' * (least > 0)}numbers"
            values = self._instead(key, reason, default if key in self else _REQUIRED)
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
