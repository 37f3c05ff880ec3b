"""The trained detectors on real images, from torchvision to an engine."""

import json

import onnx
import pytest
import torch
from coco_folder import CocoFolder
from support.commands import assert_builds, each_kind_of_plugin, run
from support.compare import assert_same_detections, assert_same_training_step
from support.models import take_every_box
from support.null_cuda import assert_stays_on_the_gpu
from support.onnx_models import predictor_for, with_fp16_rounding

from roihead import convert
from roihead.export import Predictor


@pytest.fixture(
    scope="module", params=[pytest.param("bccd_faster_rcnn", marks=pytest.mark.full_size), "nuclei_mask_rcnn"]
)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def data(shared, name):
    return CocoFolder(shared / "data" / name.split("_")[0], "val")


@pytest.fixture(scope="module")
def source(shared, name):
    return f"{shared}/models/small_rcnn.py:{name}", "--weights", shared / "models" / f"{name}.pth"


@pytest.fixture(scope="module")
def onnx_path(source, data, tmp_path_factory):
    path = tmp_path_factory.mktemp("trained") / "m.onnx"
    result = run("export", *source, "--classes", data.folder / "val.json", "-o", path)
    assert result == (0, f"wrote {path}\n", "roihead: exporting the graph\n")
    return path


@pytest.fixture(scope="module")
def verified(onnx_path, source, data):
    status, output, errors = run("verify", onnx_path, "--model", *source, "--coco", data.folder / "val.json", "--json")
    assert (status, errors) == (0, "")
    return json.loads(output)


@pytest.fixture(scope="module")
def source_ap(verified):
    return verified["ap"]["source"]


def test_scripted_ap(data, small_rcnn, name, source_ap):
    scripted = torch.jit.script(convert(small_rcnn.trained(name)))
    assert source_ap["box"] > 0.5
    assert ("mask" in source_ap) == ("mask" in name)
    assert data.average_precision(lambda images: scripted(images)[1]) == pytest.approx(source_ap, abs=0.002)


def test_onnx_ap(verified, name):
    published = {"box": 0.558, "mask": 0.489} if "mask" in name else {"box": 0.581}
    assert verified["ap"]["source"] == pytest.approx(published, abs=0.001)
    assert verified["ap"]["export"] == pytest.approx(published, abs=0.001)
    assert verified["agreeing"] > 0.995 * verified["detections"] > 1000


@pytest.mark.full_size
def test_frames_in_half_precision(data, source, source_ap, tmp_path):
    assert run("export", *source, "--half", "--input", "frames", "-o", tmp_path / "m.onnx")[0] == 0
    onnx.save(with_fp16_rounding(tmp_path / "m.onnx"), tmp_path / "rounding.onnx")
    assert data.average_precision(Predictor(tmp_path / "rounding.onnx")) == pytest.approx(source_ap, abs=0.002)
    assert_builds(tmp_path / "m.onnx", "python")


def test_losses_and_gradients(data, small_rcnn, name):
    model = take_every_box(small_rcnn.trained(name))
    outputs = ["masks"] if "mask" in name else []
    assert_same_training_step(
        torch.jit.script(convert(model)),
        model,
        [data.image(0), data.image(1)],
        [data.target(index, outputs) for index in (0, 1)],
    )


@pytest.mark.parametrize("library", [True, False])
def test_one_file_runs_any_batch(data, small_rcnn, name, onnx_path, library):
    model = small_rcnn.trained(name)
    predictor = predictor_for(onnx_path, library)
    images = [data.image(index) for index in range(8)]
    mixed_sizes = [images[0][:, :200], images[1].transpose(1, 2), images[2][:, :427]]
    blank = images[0].flatten(1).median(1).values[:, None, None].expand(3, 480, 640)
    for batch in (images[:1], mixed_sizes, images, [blank]):
        with torch.no_grad():
            assert_same_detections(predictor(batch), model(batch))
    assert len(predictor([blank])[0]["boxes"]) == 0


@each_kind_of_plugin
def test_builds_an_engine(onnx_path, plugins):
    assert assert_builds(onnx_path, plugins).stat().st_size > 10**7


def test_stays_on_the_gpu(onnx_path):
    assert_stays_on_the_gpu(onnx_path)
