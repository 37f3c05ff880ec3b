"""`convert` on the libraries' own modules. These run where the library is installed beside roihead."""

import importlib.util

import pytest
import torch
from support import recordings
from support.library_cases import PLAIN, assert_as_recorded, config_of, detector_on_bytes, weights_of
from support.models import random_targets

from roihead import convert
from roihead.export import Predictor, export_onnx


def live(name):
    library = "detectron2" if name.startswith("detectron2") else "mmdet"
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
    model, config, _ = getattr(recordings, f"open_{name.split('_')[0]}")(config_of(name))
    model.load_state_dict(weights_of(name))
    return model, config


@pytest.mark.parametrize("name", [name for name in PLAIN if not name.startswith("mmdetection2")])
def test_a_live_model_detects_exports_and_trains(name, tmp_path):
    source, config = live(name)
    model = convert(source, config)
    assert not {id(parameter) for parameter in model.parameters()} & set(map(id, source.parameters()))
    assert_as_recorded(detector_on_bytes(model), name)
    export_onnx(model, tmp_path / "m.onnx")
    assert_as_recorded(Predictor(tmp_path / "m.onnx"), name)
    [target] = random_targets([4], keypoints=4)
    sum(model.train()([torch.rand(3, 128, 160)], [target | {"labels": target["labels"] * 0}]).values()).backward()
    assert all(parameter.grad is not None for parameter in model.parameters() if parameter.requires_grad)


@pytest.mark.parametrize(
    ("name", "part", "method"),
    [("detectron2_mask", "roi_heads", "_forward_mask"), ("mmdetection_mask", "roi_head", "predict_mask")],
)
def test_what_would_be_lost_is_named(name, part, method):
    source, config = live(name)
    source.cfg = None
    with pytest.warns(UserWarning, match="does not hold its resize rule"):
        assert convert(source).transform.min_size == [800]
    source.extra = torch.nn.Linear(1, 1)
    with pytest.raises(ValueError, match=r"no R-CNN part uses, such as extra\.weight"):
        convert(source, config)
    setattr(getattr(source, part), method, print)
    with pytest.raises(ValueError, match=f"cannot convert {part}: .* overrides .*{method}"):
        convert(source, config)
