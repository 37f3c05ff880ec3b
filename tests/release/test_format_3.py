"""A checkpoint of a designed model stores only its name, so the name must always give the same model."""

import json
from pathlib import Path

import pytest
from support.designs import NAMES, PINNED_KINDS, describe_checkpoint, write_checkpoint

from roihead.detector.designs import DESIGNS

PINS = Path(__file__).parent / "format_3" / "designs.json"


def test_every_design_is_pinned():
    assert set(DESIGNS) == set(NAMES)


@pytest.mark.parametrize("kind", PINNED_KINDS)
@pytest.mark.parametrize("name", NAMES)
def test_a_checkpoint_gives_what_it_gave(name, kind, tmp_path):
    expected = json.loads(PINS.read_text())[f"{name}, {kind}"]
    actual = describe_checkpoint(write_checkpoint(tmp_path / "checkpoint.pth", name, kind))
    assert actual["keys and shapes"] == expected["keys and shapes"]
    assert actual["detections"].keys() == expected["detections"].keys()
    assert len(expected["detections"]["scores"]) == 3
    for output, values in expected["detections"].items():
        tolerance = 0.01 if output in ("boxes", "keypoints") else 2e-4
        assert actual["detections"][output] == pytest.approx(values, abs=tolerance), output
