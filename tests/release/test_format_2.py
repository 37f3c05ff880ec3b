"""A detector with bands and a range, as it was stored when format 2 was new."""

import json
from pathlib import Path

import onnx
import pytest
import torch

from roihead.export import Predictor, load_model

pytestmark = [pytest.mark.not_emulated, pytest.mark.filterwarnings("ignore:.*fills the limit")]
FOLDER = Path(__file__).parent / "format_2"
STORED = torch.load(FOLDER / "expected.pth")


def assert_as_stored(detections):
    first = {name: torch.as_tensor(value[:5]) for name, value in detections.items()}
    torch.testing.assert_close(first, STORED["detections"], rtol=1e-4, atol=1e-3)


def test_an_onnx_file():
    assert json.loads(onnx.load(FOLDER / "detector.onnx").metadata_props[0].value)["format"] == 2
    assert_as_stored(Predictor(FOLDER / "detector.onnx")([STORED["image"].numpy()])[0])


@torch.no_grad()
def test_a_runs_checkpoint():
    model = load_model("support.models:tiny_mask_detector", FOLDER / "checkpoint.pth")
    assert (model.transform.bands, model.transform.value_range) == ([5, 1], [100, 4100])
    image = ((STORED["image"].float()[:, :, [4, 0]] - 100) / 4000).clamp(0, 1).permute(2, 0, 1)
    assert_as_stored(model([image])[0])


@torch.no_grad()
def test_an_oriented_file_and_its_checkpoint():
    stored = torch.load(FOLDER / "oriented.pth")
    for detect in (
        Predictor(FOLDER / "oriented.onnx"),
        load_model("support.runs:upright_detector", FOLDER / "oriented.pth"),
    ):
        first = {name: torch.as_tensor(value[:5]) for name, value in detect([stored["image"]])[0].items()}
        torch.testing.assert_close(first, stored["detections"], rtol=1e-4, atol=1e-2)
