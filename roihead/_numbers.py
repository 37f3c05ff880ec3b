"""Integer arithmetic that several folders need."""

from collections.abc import Sequence
from typing import TypeVar

Item = TypeVar("Item")


def ceil_div(numerator: int, denominator: int) -> int:
    """Divides and rounds up, exactly at any size."""
    return (numerator + denominator - 1) // denominator


def round_up(number: int, multiple: int) -> int:
    """Returns the smallest multiple of `multiple` that is at least `number`."""
    return ceil_div(number, multiple) * multiple


def evenly_spaced(items: Sequence[Item], max_count: int) -> Sequence[Item]:
    """Returns every n-th item, with n just large enough to leave at most `max_count`."""
    step = max(ceil_div(len(items), max_count), 1)
    return items[::step]
