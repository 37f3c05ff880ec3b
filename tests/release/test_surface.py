"""A program that was written against a release keeps working: surface.txt only ever gains lines."""

from support.surface import pinned, surface


def test_nothing_that_was_released_has_changed():
    assert sorted(set(pinned()) - set(surface())) == []


def test_nothing_is_public_by_accident():
    assert sorted(set(surface()) - set(pinned())) == [], "to release these, run `make surface`"
