"""Reads another library's config so that no key goes unnoticed.

Each key ends in one of four ways. It is read, and its value is used. It is skipped, because it cannot matter. It is
refused with an error that names it, because roihead would detect differently. Or, if roihead would only train
differently, the key is listed in a warning that the detector gives when it is trained.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

_T = TypeVar("_T")
_REQUIRED: Any = object()  # the default of a key that has none
_UNKNOWN_KEY = "roihead does not know that key. If it cannot change a detection, skip it with --ignore"
_MAX_SHOWN_CHARACTERS = 80  # a message shows at most this much of a value
_MAX_INT = 1 << 20  # far above any real width or count, so a larger number is a typing error
_POSITIVE = 1e-9  # a minimum that excludes 0

KeyPath = tuple[str, ...]


class UnsupportedSetting(ValueError):
    """Raised for settings that roihead cannot follow. `reasons` has a sentence for each key."""

    def __init__(self, reasons: Mapping[str, str]) -> None:
        super().__init__("\n".join(reasons.values()))
        self.reasons = dict(reasons)


@dataclass
class _Log:
    """What has happened to the keys of one config. All sections of the config share one log."""

    collect_errors: bool
    read: set[KeyPath] = field(default_factory=set)
    refused: dict[str, str] = field(default_factory=dict)
    unsupported_training_keys: list[str] = field(default_factory=list)


class Settings:
    """A section of a config, which is made of nested dicts and lists.

    A key may have dots, and the key "" is the section itself. A value of None counts as absent. Each `get` method marks
    its key as read, and `check_all_read` refuses the keys that were never read. The argument after a `get` method's key
    is the library's default for that key.

    Args:
        path: where the section is, for messages.
        collect_errors: lets reading go on with the default of a refused key, so that `finish` can name all at once.
    """

    def __init__(self, values: Any, path: KeyPath = (), collect_errors: bool = False) -> None:
        self._values = values
        self._path = path
        self._log = _Log(collect_errors)
        self._only_warns = False

    # Finding sections. None of these marks a key as read.

    def __getitem__(self, key: str | int) -> "Settings":
        section = self
        for name in _split(str(key)):
            if not isinstance(section._values, Mapping | list | tuple | None):
                section._refuse_or_default("", "it must be a section", default=None)
            section = section._child(name)
        return section

    def __contains__(self, key: str) -> bool:
        return self[key].is_present

    @property
    def is_present(self) -> bool:
        return self._values is not None

    def peek(self) -> Any:
        """Returns the section's value without marking it as read."""
        return _as_lists(self._values)

    def sections(self, key: str) -> list["Settings"]:
        """Returns the sections in the list at `key`, or the single section that stands in place of a list."""
        section = self[key]
        if isinstance(section._values, list | tuple) and section._values:
            return [section[index] for index in range(len(section._values))]
        return [section]

    def warn_only_section(self, key: str = "") -> "Settings":
        """Returns the section at `key`, in a mode for settings that only affect training.

        In this mode a bad or unknown key is not refused. It gives its default, and is listed in the warning that
        training gives. Subsections inherit the mode.
        """
        strict = self[key]
        section = self._make_section(strict._values, strict._path)
        section._only_warns = True
        return section

    def attach(self, path: str, values: Any) -> "Settings":
        """Returns a section of outside values, such as a live module's attributes, that reports as this config does.

        `path` is the dotted name that messages give to the new section.
        """
        return self._make_section(values, tuple(_split(path)))

    def first_present(self, *keys: str) -> str:
        """Returns the key in use, among the names that different releases have for one setting.

        If several are present, their values must agree. If none is present, the first key is returned.
        """
        present = [key for key in keys if key in self]
        if not present:
            return keys[0]
        for key in present[1:]:
            self.get_choice(key, None, [self.get(present[0])])
        return present[0]

    # Reading values. A key without a default is required.

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        """Returns the value unchecked, with its tuples as lists."""
        self.skip(key)
        if key in self:
            return self[key].peek()
        if default is _REQUIRED:
            self.refuse(key, "roihead needs a value for it")
        return _as_lists(default)

    def get_choice(self, key: str, default: Any, options: Collection[_T]) -> _T:
        """Returns the value, which must be one of `options`.

        `default` is what the library takes an absent key to mean. If roihead does not support that default, an absent
        key is refused. Callers often drop the result, and so only check the key.
        """
        value: _T = self.get(key, default)
        if value in list(options):
            return value
        reason = f"roihead supports only {' or '.join(map(repr, options))}"
        if key not in self and default is not None:
            reason = f"that means {default!r}, and {reason}"
        fallback = default if _as_lists(default) in list(options) else _REQUIRED
        value = self._refuse_or_default(key, reason, fallback)
        return value

    def get_bool(self, key: str, default: bool) -> bool:
        return bool(self.get_choice(key, default, [True, False]))

    def get_float(self, key: str, default: Any = _REQUIRED, *, minimum: float = 0, maximum: float = math.inf) -> float:
        value = self.get(key, default)
        if not _is_number_within(value, minimum, maximum):
            value = self._refuse_or_default(key, f"it must be a number {_describe_range(minimum, maximum)}", default)
        return float(value)

    def get_int(self, key: str, default: Any = _REQUIRED, *, minimum: int = 1, maximum: int = _MAX_INT) -> int:
        value = self.get(key, default)
        if not _is_number_within(value, minimum, maximum) or value != int(value):
            value = self._refuse_or_default(key, f"it must be an integer {_describe_range(minimum, maximum)}", default)
        return int(value)

    def get_floats(
        self, key: str, default: Any = _REQUIRED, *, length: int | None = None, minimum: float = _POSITIVE
    ) -> list[float]:
        """Returns a list of numbers. Without a `length`, it may be empty only if the default is."""
        values = self.get(key, default)
        if not isinstance(values, list):
            has_valid_length = False
        elif length:
            has_valid_length = len(values) == length
        else:
            has_valid_length = len(values) > 0 or default == []

        if not has_valid_length or not all(_is_number_within(value, minimum, math.inf) for value in values):
            numbers = "positive numbers" if minimum > 0 else "numbers"
            fallback = default if key in self else _REQUIRED
            values = self._refuse_or_default(key, f"it must be a list of {length or 'some'} {numbers}", fallback)
        return [float(value) for value in values]

    def get_ints(self, key: str, default: Any = _REQUIRED, *, length: int | None = None, minimum: int = 1) -> list[int]:
        values = self.get_floats(key, default, length=length, minimum=minimum)
        if not all(value.is_integer() for value in values):
            self.refuse(key, "it must hold integers")
        return [int(value) for value in values]

    # Keys whose values roihead does not use.

    def require_default(self, key: str, default: Any) -> None:
        """Checks that the key is absent or has the library's default, which is all that roihead supports."""
        self.get_choice(key, default, [_as_lists(default)])

    def require_defaults(self, **defaults: Any) -> None:
        """Applies `require_default` to each keyword."""
        for key, default in defaults.items():
            self.require_default(key, default)

    def skip(self, *keys: str) -> None:
        """Marks keys as read, with all that is below them, because they cannot change a detection."""
        for key in keys:
            self._log.read.add((*self._path, *_split(key)))

    def warn_in_training(self, *keys: str, supported_value: Any = None) -> None:
        """Marks keys as read, and lists those that are present in the warning that training gives.

        Args:
            supported_value: the one value that roihead's training does follow. A key with this value is not listed.
        """
        for key in keys:
            if self.get(key, None) not in (None, supported_value):
                self._log.unsupported_training_keys.append(self[key]._name)

    # Refusing.

    def refuse(self, key: str, reason: str) -> NoReturn:
        """Raises the error "KEY is VALUE, but REASON"."""
        section = self[key]
        raise UnsupportedSetting({section._name: section._refusal(reason)})

    def reject(self, key: str, reason: str) -> None:
        """Reports a key as the `get` methods report a bad value: as a training warning, a saved refusal or an error."""
        self._refuse_or_default(key, reason, default=None)

    def try_read(self, read: Callable[..., _T], *arguments: Any) -> _T | None:
        """Returns `read(self, *arguments)`, or None if `read` refuses a key.

        The refusal is saved for `finish` to raise, and the rest of this section is skipped. The caller can then go on
        to check the other sections, so that one error lists every problem.
        """
        try:
            return read(self, *arguments)
        except UnsupportedSetting as error:
            for name, reason in error.reasons.items():
                self._log.refused.setdefault(name, reason)
            self.skip("")
            return None

    def check_all_read(self) -> None:
        """Refuses each key within the section that nothing has read or skipped."""
        for section in list(self._unread_sections()):
            section._refuse_or_default("", _UNKNOWN_KEY, default=None)

    def finish(self) -> list[str]:
        """Raises all the collected refusals. If there are none, returns the keys that training does not follow."""
        if self._log.refused:
            raise UnsupportedSetting(dict(sorted(self._log.refused.items())))
        return sorted(set(self._log.unsupported_training_keys))

    @property
    def _name(self) -> str:
        return ".".join(self._path)

    def _make_section(self, values: Any, path: KeyPath) -> "Settings":
        section = Settings(values, path)
        section._log = self._log
        section._only_warns = self._only_warns
        return section

    def _child(self, name: str) -> "Settings":
        return self._make_section(self._children().get(name), (*self._path, name))

    def _children(self) -> dict[str, Any]:
        if isinstance(self._values, Mapping):
            return {str(name): value for name, value in self._values.items()}
        if isinstance(self._values, list | tuple):
            return {str(index): item for index, item in enumerate(self._values)}
        return {}

    def _refusal(self, reason: str) -> str:
        shown = repr(self._values) if self.is_present else "missing"
        if len(shown) > _MAX_SHOWN_CHARACTERS:
            shown = shown[: _MAX_SHOWN_CHARACTERS - 3] + "..."
        return f"{self._name} is {shown}, but {reason}"

    def _refuse_or_default(self, key: str, reason: str, default: Any) -> Any:
        """Logs a bad value and returns `default`, or raises if reading cannot go on without the value."""
        may_go_on = self._log.collect_errors or self._only_warns
        if default is _REQUIRED or not may_go_on:
            self.refuse(key, reason)
        self.skip(key)
        section = self[key]
        if self._only_warns:
            self._log.unsupported_training_keys.append(section._name)
        else:
            self._log.refused.setdefault(section._name, section._refusal(reason))
        return _as_lists(default)

    def _unread_sections(self) -> Iterator["Settings"]:
        """Yields the outermost sections of which nothing has been read."""
        is_empty = self._values in (None, {}, [], ())
        # mmengine's `_scope_` only says in which package to look types up.
        is_mmengine_scope = self._path[-1:] == ("_scope_",)
        if self._path in self._log.read or is_empty or is_mmengine_scope:
            return
        is_partly_read = any(path[: len(self._path)] == self._path for path in self._log.read)
        if not is_partly_read:
            yield self
            return
        for name in self._children():
            yield from self._child(name)._unread_sections()


def _split(key: str) -> list[str]:
    """Returns the names in a dotted key. The key "" has none."""
    return [name for name in key.split(".") if name]


def _as_lists(value: Any) -> Any:
    """Returns the value with a list in place of each tuple and range, so that these compare equal."""
    if isinstance(value, list | tuple | range):
        return [_as_lists(item) for item in value]
    return value


def _is_number_within(value: Any, minimum: float, maximum: float) -> bool:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    return minimum <= value <= maximum and value != math.inf


def _describe_range(minimum: float, maximum: float) -> str:
    if maximum == math.inf:
        return f"of at least {minimum}"
    return f"from {minimum} to {maximum}"
