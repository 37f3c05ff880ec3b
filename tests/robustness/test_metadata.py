import json

import pytest
from roihead.export.format.metadata import Metadata
from support.metadata_fuzz import ABSENT, INTACT, ODD, changed, lighten, places, use


def test_any_odd_value_in_any_place_is_taken_or_refused(tmp_path, monkeypatch):
    lighten(monkeypatch.setattr)
    shallow = [place for place in places(INTACT) if place[:2] != ("signature", "outputs") or "count" in place]
    taken = [use(json.dumps(changed(INTACT, place, value)), tmp_path) for place in shallow for value in [*ODD, ABSENT]]
    assert 0 < sum(taken) < len(taken) / 2


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (("size_multiple",), 0, "size_multiple must be a whole number of 1 or more, not 0"),
        (("resize", "min_size"), "800", "min_size must be a whole number of 1 or more, not '800'"),
        (("resize", "filter"), "cubic", "filter must be one of bilinear, pillow, opencv"),
        (("resize",), None, "a detector has a resize rule"),
        (("class_names",), "cat,dog", "class_names must be a list of names"),
        (("class_names",), ["cat"], "got 1 class names, but the model has 4"),
        (("format",), ABSENT, "it has no 'format'"),
    ],
)
def test_a_refusal_names_the_field(place, value, message):
    with pytest.raises(ValueError, match=f"m.onnx is damaged: {message}"):
        Metadata.from_json(json.dumps(changed(INTACT, place, value)), "m.onnx")


def test_endless_nesting():
    with pytest.raises(ValueError, match="damaged"):
        Metadata.from_json("[" * 10**6, "m.onnx")
