"""Damaged metadata, through everything that reads it. Run it to fuzz with Atheris, which takes libFuzzer's flags."""

import contextlib
import copy
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from roihead.export import bundle
from roihead.export.trt import profile
from roihead.inference import batch, on_host
from roihead.structures import limits
from roihead.structures.metadata import Metadata

INTACT = json.loads((Path(__file__).parents[1] / "release/format_1/sidecar.json").read_text())
INTACT["builder"]["name"] = "tensorrt"
ODD = [None, True, 0, -1, 1, 2.5, 2**31, 2**63 - 1, 10**400, 5e-324, 1e308, float("inf"), float("nan"), "", "batch"]
ODD += ["head", "pillow", "opencv", "detectron2", "\udcff\n", [], [[]], [1], [0, 0], [9, 2**62], [7, 5], [5e-324], {}]
ODD += [{"": 1}, ["a", "b"], [3, 2, 1], [1, 1, 1, 1]]
ABSENT = object()


def places(value, path=()):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield (*path, key)
        yield from places(value[key], (*path, key))


def changed(stored, place, value):
    stored = holder = copy.deepcopy(stored)
    for key in place[:-1]:
        holder = holder[key]
    if value is ABSENT:
        del holder[place[-1]]
    else:
        holder[place[-1]] = value
    return stored


def use(text, folder):
    """Returns whether the metadata was taken. Any error but a ValueError is a finding."""
    try:
        metadata = Metadata.from_json(text, "fuzzed")
    except ValueError:
        return False
    assert Metadata.from_json(metadata.to_json(), "again").to_json() == metadata.to_json()
    assert all(isinstance(metadata.name_of(label), str) for label in (0, 3, 99))
    with contextlib.suppress(ValueError):
        profile.axis_ranges(metadata, profile.ProfileOptions())
    with contextlib.suppress(ValueError):
        if metadata.kind == "detector":
            frame = np.zeros((5, 7, 3), np.uint8)
            on_host.make_inputs(batch.Batch.plan([frame], metadata, (1, 1, 1, 1), False, False))
    (folder / "m.engine").touch()
    (folder / "m.engine.json").write_text(text)
    with contextlib.suppress(ValueError):
        bundle.bundle(folder / "m.engine", folder, "m", None, None)
    return True


def lighten(set_attribute):
    """Keeps each try quick: no large batch is filled, and no library copied."""
    set_attribute(limits, "MAX_INPUT_VALUES", 2**18)
    set_attribute(bundle, "library_path", lambda runtime: __file__)


def fuzz():
    import atheris

    def one_input(data):
        choices = atheris.FuzzedDataProvider(data)
        stored = INTACT
        makers = [
            lambda: choices.PickValueInList([*ODD, ABSENT]),
            lambda: choices.ConsumeInt(choices.ConsumeIntInRange(1, 9)),
            choices.ConsumeFloat,
            lambda: choices.ConsumeUnicode(9),
        ]
        for _ in range(choices.ConsumeIntInRange(0, 5)):
            stored = changed(stored, choices.PickValueInList(list(places(stored))), choices.PickValueInList(makers)())
        text = json.dumps(stored)
        at = choices.ConsumeIntInRange(0, len(text))
        use(text[:at] + choices.ConsumeUnicodeNoSurrogates(20) + text[at:], Path(folder))

    lighten(setattr)
    with tempfile.TemporaryDirectory() as folder:
        atheris.instrument_all()
        atheris.Setup(sys.argv, one_input)
        atheris.Fuzz()


if __name__ == "__main__":
    fuzz()
