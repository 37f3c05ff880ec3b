"""A trained detector on real images, from torchvision to an engine."""

import pytest
import torch
from roihead.export import Predictor
from support.commands import assert_builds, assert_succeeded, each_kind_of_plugin, roihead
from support.compare import CocoFolder, assert_same_detections, assert_same_training_step
from support.models import take_every_box
from support.onnx_models import session

from roihead import convert

NAME = "bccd_faster_rcnn"


@pytest.fixture(scope="module")
def data(shared):
    return CocoFolder(shared / "data" / "bccd")


@pytest.fixture(scope="module")
def stock_ap(data, small_rcnn):
    return data.average_precision(small_rcnn.trained(NAME))


@pytest.fixture(scope="module")
def onnx_path(shared, tmp_path_factory):
    path, models = tmp_path_factory.mktemp("trained") / "m.onnx", shared / "models"
    result = roihead("export", f"{models}/small_rcnn.py:{NAME}", "--weights", models / f"{NAME}.pth", "-o", path)
    assert_succeeded(result)
    assert result.stderr == ""
    return path


def test_scripted_ap(data, small_rcnn, stock_ap):
    scripted = torch.jit.script(convert(small_rcnn.trained(NAME)))
    assert stock_ap > 0.5
    assert data.average_precision(lambda images: scripted(images)[1]) == pytest.approx(stock_ap, abs=0.002)


def test_onnx_ap(data, onnx_path, stock_ap):
    assert data.average_precision(Predictor(onnx_path)) == pytest.approx(stock_ap, abs=0.002)


def test_losses_and_gradients(data, small_rcnn):
    model = take_every_box(small_rcnn.trained(NAME))
    assert_same_training_step(
        torch.jit.script(convert(model)), model, data.images[:2], [data.target(0), data.target(1)]
    )


@pytest.mark.parametrize("library", [True, False])
def test_one_file_runs_any_batch(data, small_rcnn, onnx_path, library):
    model, predictor = small_rcnn.trained(NAME), Predictor(onnx_path)
    predictor._runner._session = session(onnx_path, library)
    odd = [data.images[0][:, :200], data.images[1].transpose(1, 2), data.images[2][:, :427]]
    blank = data.images[0].flatten(1).median(1).values[:, None, None].expand(3, 480, 640)
    for batch in (data.images[:1], odd, data.images[:8], [blank]):
        with torch.no_grad():
            assert_same_detections(predictor(batch), model(batch))
    assert len(predictor([blank])[0]["boxes"]) == 0


@each_kind_of_plugin
def test_builds_an_engine(onnx_path, plugins):
    assert assert_builds(onnx_path, plugins).stat().st_size > 10**7
