"""`roihead export --int8`."""

import collections
import json

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image
from support.commands import assert_builds, each_kind_of_plugin, run
from support.models import small_head, tiny_detector
from support.null_cuda import assert_stays_on_the_gpu
from support.onnx_models import predictor_for

import roihead
from roihead.evaluation.comparison import TOLERANCES, pair_up
from roihead.export import Predictor, export_onnx
from roihead.export.trt.signed import use_signed


@pytest.fixture(
    scope="module", params=[pytest.param("bccd_faster_rcnn", marks=pytest.mark.full_size), "nuclei_mask_rcnn"]
)
def quantised(request, shared, tmp_path_factory):
    """The file, the arguments that name its source, and the data."""
    name = request.param
    path = tmp_path_factory.mktemp("int8") / "m.onnx"
    source = f"{shared}/models/small_rcnn.py:{name}", "--weights", shared / "models" / f"{name}.pth"
    data = shared / "data" / name.split("_")[0]
    calibration = path.parent / "images"
    calibration.mkdir()
    for image in json.loads((data / "train.json").read_text())["images"][::8]:
        name = image["file_name"].rpartition("/")[2]
        (calibration / name).symlink_to(data / "images" / name)
    assert run("export", *source, "--int8", calibration, "-o", path) == (0, f"wrote {path}\n", "")
    return path, source, data


def some_images(data):
    return sorted((data / "images").iterdir())[:3]


def test_keeps_the_ap_in_a_third_of_the_size(quantised, small_rcnn):
    path, source, data = quantised
    status, output, _ = run("eval", path, data, "--json")
    published = {"bbox": 0.581} if data.name == "bccd" else {"bbox": 0.558, "segm": 0.489}
    assert status == 0
    assert json.loads(output) == pytest.approx(published, abs=0.01)
    floats = 4 * sum(x.numel() for x in small_rcnn.trained(source[0].rpartition(":")[2]).parameters())
    assert path.stat().st_size < 0.35 * floats


def test_every_layer_but_the_last_runs_in_integers(quantised, tmp_path):
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(roihead.library_path("onnxruntime"))
    options.log_severity_level = 3
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(quantised[0], options)
    before, after = (
        collections.Counter(node.op_type for node in onnx.load(path).graph.node)
        for path in (quantised[0], options.optimized_model_filepath)
    )
    assert after["QLinearConv"] == before["Conv"] > 30
    assert (after["QGemm"], after["Gemm"] + after["FusedGemm"]) == (2, 2)  # the classifier and the regressor
    assert after["quantised_roi_align"] > after["pyramid_roi_align"] == 0


def test_verify_knows_the_precision(quantised):
    path, source, data = quantised
    arguments = "verify", path, *some_images(data), "--model", *source
    status, output, _ = run(*arguments)
    assert status == 0
    assert "judge it by AP" in output
    status, output, _ = run(*arguments, "--box-tol", "0.001")
    assert status == 1
    assert "Calibrate it" in output
    assert "weights" not in output


@pytest.mark.parametrize("change", ["no library", "signed"])
def test_the_fallback_bodies_and_tensorrt_s_form_find_the_same(quantised, change, tmp_path):
    model = onnx.load(quantised[0])
    images = some_images(quantised[2])
    expected = Predictor(quantised[0], masks="rle")(images)
    if change == "signed":
        use_signed(model.graph)
        zeros = {node.input[2] for node in model.graph.node if "uantizeLinear" in node.op_type and node.input[2:]}
        values = [onnx.numpy_helper.to_array(x) for x in model.graph.initializer if x.name in zeros]
        assert {(str(x.dtype), bool(x.any())) for x in values} == {("int8", False)}
    onnx.save(model, tmp_path / "m.onnx")
    predictor = predictor_for(tmp_path / "m.onnx", library=change == "signed", masks="rle")
    pairs = [pair for sides in zip(expected, predictor(images), strict=True) for pair in pair_up(*sides)]
    assert np.mean([pair.agrees(TOLERANCES["int8"]) for pair in pairs if pair.score > 0.3]) > 0.85


@each_kind_of_plugin
def test_builds_an_engine(quantised, plugins):
    assert_builds(quantised[0], plugins, op="quantised_roi_align")


def test_stays_on_the_gpu(quantised):
    assert_stays_on_the_gpu(quantised[0])


@pytest.mark.full_size
def test_goes_with_frames_and_a_fixed_batch(quantised, tmp_path):
    path, source, data = quantised
    flags = "--int8", path.parent / "images", "--input", "frames", "--batch", 2
    assert run("export", *source, *flags, "-o", tmp_path / "m.onnx")[0] == 0
    assert run("verify", tmp_path / "m.onnx", *some_images(data), "--model", *source)[0] == 0


def test_what_cannot_be_calibrated_is_refused_at_once(tmp_path):
    with pytest.raises(FileNotFoundError, match="no images"):
        export_onnx(tiny_detector(), tmp_path / "m.onnx", int8=tmp_path)
    Image.new("RGB", (40, 30)).save(tmp_path / "a.png")
    with pytest.raises(ValueError, match="does not go with --half"):
        export_onnx(tiny_detector(), tmp_path / "m.onnx", int8=tmp_path, half=True)
    with pytest.raises(ValueError, match="whole detector"):
        export_onnx(small_head(), tmp_path / "m.onnx", int8=tmp_path)
    assert not (tmp_path / "m.onnx").exists()
