import json
import re

import pytest
from support.metadata_fuzz import ABSENT, INTACT, ODD, changed, lighten, places, use

from roihead.structures.metadata import Metadata


def test_any_odd_value_in_any_place_is_taken_or_refused(tmp_path, monkeypatch):
    lighten(monkeypatch.setattr)
    shallow = [place for place in places(INTACT) if place[:2] != ("signature", "outputs") or "count" in place]
    taken = [use(json.dumps(changed(INTACT, place, value)), tmp_path) for place in shallow for value in [*ODD, ABSENT]]
    assert 0 < sum(taken) < len(taken) / 2


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (("size_multiple",), 0, "Expected `int` >= 1 - at `$.size_multiple`"),
        (("resize", "min_size"), "800", "Expected `int`, got `str` - at `$.resize.min_size`"),
        (("resize", "filter"), "cubic", "Invalid enum value 'cubic' - at `$.resize.filter`"),
        (("resize",), None, "a detector has a resize rule"),
        (("class_names",), "cat,dog", "Expected `array | null`, got `str` - at `$.class_names`"),
        (("class_names",), ["cat"], "got 1 class names, but the model has 4"),
        (("format",), ABSENT, "it has no 'format'"),
    ],
)
def test_a_refusal_names_the_field(place, value, message):
    with pytest.raises(ValueError, match=re.escape(f"m.onnx is damaged: {message}")):
        Metadata.from_json(json.dumps(changed(INTACT, place, value)), "m.onnx")


def test_endless_nesting():
    with pytest.raises(ValueError, match="damaged"):
        Metadata.from_json("[" * 10**6, "m.onnx")
