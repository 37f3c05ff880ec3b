"""A program that follows a release's docs keeps working. A line leaves surface.txt only with an upgrade step."""

from support.surface import all_facts, pinned_lines, promised_lines


def test_what_was_promised_still_holds():
    assert sorted(set(pinned_lines()) - {fact.line for fact in all_facts()}) == []


def test_what_the_docs_show_is_pinned():
    assert sorted(set(promised_lines()) - set(pinned_lines())) == [], "to promise these, run `make surface`"
