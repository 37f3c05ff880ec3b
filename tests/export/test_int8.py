"""`roihead export --int8`."""

import collections
import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from support import cases
from support.commands import assert_builds, assert_succeeded, each_kind_of_plugin, python, run
from support.models import small_head, tiny_detector
from support.null_cuda import assert_stays_on_the_gpu
from support.onnx_models import one_node_model, predictor_for, run_session
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign

import roihead
from roihead.evaluation.comparison import TOLERANCES, pair_up
from roihead.export import Predictor, attach_fallbacks, export_onnx
from roihead.export.graph.half import use_half
from roihead.export.trt.graph import adapt_for_tensorrt
from roihead.structures.metadata import read_onnx

PROGRESS = "roihead: exporting the graph\nroihead: calibrating the 8-bit layers\n"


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
    assert run("export", *source, "--int8", calibration, "-o", path) == (0, f"wrote {path}\n", PROGRESS)
    return path, source, data


@pytest.fixture(scope="module")
def with_half(quantised):
    """The same file with the step that --half adds, which spares a second export."""
    model = onnx.load(quantised[0])
    use_half(model)
    path = quantised[0].with_name("half.onnx")
    onnx.save(model, path)
    return path


@pytest.fixture
def literal_sessions(monkeypatch):
    """Makes ONNX Runtime run each QuantizeLinear and DequantizeLinear where it stands. Its fusions misread fp16."""

    class Options(onnxruntime.SessionOptions):
        def __init__(self):
            super().__init__()
            self.add_session_config_entry("session.disable_quant_qdq", "1")

    monkeypatch.setattr(onnxruntime, "SessionOptions", Options)


@pytest.fixture(params=["float32", "float16"])
def either_file(request, quantised):
    return request.getfixturevalue("with_half") if request.param == "float16" else quantised[0]


def as_tensorrt_gets_it(path):
    model, metadata = read_onnx(path)
    adapt_for_tensorrt(model, metadata)
    return model


class Wiring:
    """A graph's nodes, by what they write and read."""

    def __init__(self, graph):
        self.nodes = list(graph.node)
        self.constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self.producers = {name: node for node in graph.node for name in node.output}

    def of_type(self, *op_types):
        return [node for node in self.nodes if node.op_type in op_types]

    def source_type(self, name):
        return self.producers[name].op_type if name in self.producers else None

    def readers(self, node):
        return [other for other in self.nodes if node.output[0] in other.input and other.op_type != "Shape"]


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


def test_the_file_is_valid_onnx(either_file):
    onnx.checker.check_model(either_file)


def test_every_layer_but_the_last_runs_in_integers(either_file, tmp_path):
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(roihead.library_path("onnxruntime"))
    options.log_severity_level = 3
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(either_file, options)
    before, after = (
        collections.Counter(node.op_type for node in onnx.load(path).graph.node)
        for path in (either_file, options.optimized_model_filepath)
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


def test_verify_passes_the_combination_with_half(quantised, with_half):
    _, source, data = quantised
    status, output, _ = run("verify", with_half, *some_images(data), "--model", *source, "--json")
    assert status == 0
    assert json.loads(output)["tolerances"] == TOLERANCES["int8"]


@pytest.mark.filterwarnings("ignore:an image fills the limit")
def test_the_command_takes_half_and_int8_together(tmp_path):
    for index, frame in enumerate(np.random.default_rng(0).integers(256, size=(2, 96, 128, 3), dtype=np.uint8)):
        Image.fromarray(frame).save(tmp_path / f"{index}.png")
    path = tmp_path / "m.onnx"
    flags = "--half", "--int8", tmp_path, "--input", "frames"
    assert run("export", "support.models:tiny_detector", *flags, "-o", path) == (0, f"wrote {path}\n", PROGRESS)
    model, metadata = read_onnx(path)
    assert metadata.precision == "int8"
    graph = Wiring(model.graph)
    weights = [graph.constants.get(node.input[1]) for node in graph.of_type("Conv", "Gemm")]
    assert [str(weight.dtype) for weight in weights if weight is not None] == ["float16"] * 2  # the last two layers
    assert len(Predictor(path)(tmp_path / "0.png")) > 0
    assert_builds(path, "python", op="quantised_roi_align")


def share_that_agrees(expected, detections):
    pairs = [pair for sides in zip(expected, detections, strict=True) for pair in pair_up(*sides)]
    return np.mean([pair.agrees(TOLERANCES["int8"]) for pair in pairs if pair.score > 0.3])


def test_the_fallback_bodies_find_the_same(quantised):
    path, _, data = quantised
    expected = Predictor(path, masks="rle")(some_images(data))
    assert share_that_agrees(expected, predictor_for(path, library=False, masks="rle")(some_images(data))) > 0.85


@pytest.mark.usefixtures("literal_sessions")
def test_tensorrt_s_form_finds_the_same(quantised, either_file, tmp_path):
    images = some_images(quantised[2])
    onnx.save(as_tensorrt_gets_it(either_file), tmp_path / "m.onnx")
    expected = Predictor(either_file, masks="rle")(images)
    assert share_that_agrees(expected, predictor_for(tmp_path / "m.onnx", library=True, masks="rle")(images)) > 0.85


@pytest.mark.full_size
@pytest.mark.usefixtures("literal_sessions")
def test_tensorrt_s_form_keeps_the_ap(quantised, either_file, tmp_path):
    _, source, data = quantised
    onnx.save(as_tensorrt_gets_it(either_file), tmp_path / "m.onnx")
    status, output, _ = run("verify", tmp_path / "m.onnx", "--data", data / "val.json", "--model", *source)
    assert status == 0, output


def test_tensorrt_gets_the_placement_that_it_can_fuse(either_file):
    graph = Wiring(as_tensorrt_gets_it(either_file).graph)
    for node in graph.of_type("QuantizeLinear", "DequantizeLinear"):
        zero_point = graph.constants[node.input[2]]
        assert (zero_point.dtype, zero_point.any()) == (np.int8, False)

    layers = [node for node in graph.of_type("Conv", "Gemm") if node.input[1] not in graph.constants]
    assert len(layers) == len(graph.of_type("Conv")) + 2
    assert {graph.source_type(name) for node in layers for name in node.input[:2]} == {"DequantizeLinear"}

    # Six blocks of a ResNet, and two merges of its FPN. Each adds a quantised residual to a convolution's own output.
    sums = [sorted(map(graph.source_type, node.input), key=str) for node in graph.of_type("Add")]
    assert [types for types in sums if {"Conv", "DequantizeLinear"} & set(types)] == [["Conv", "DequantizeLinear"]] * 8
    for node in graph.of_type("Add"):
        for convolution in (graph.producers[name] for name in node.input if graph.source_type(name) == "Conv"):
            assert graph.readers(convolution) == [node]
            is_in_a_block = graph.readers(node)[0].op_type == "Relu"
            assert graph.constants[graph.producers[convolution.input[1]].input[0]].shape[-1] == 3 or not is_in_a_block

    # Nothing is quantised on its way to an activation, to a float layer or to the proposals, or quantised twice.
    for node in graph.of_type("DequantizeLinear"):
        for reader in graph.readers(node):
            assert reader in layers or reader.op_type in ("Add", "MaxPool", "Resize", "Reshape"), reader
    assert {graph.source_type(node.input[0]) for node in graph.of_type("Relu")} == {"Conv", "Gemm", "Add"}


def test_with_half_tensorrt_gets_fp16_features_and_fp32_boxes(quantised, with_half):
    model = as_tensorrt_gets_it(with_half)
    onnx.checker.check_model(model, full_check=True)
    graph = Wiring(model.graph)
    inferred = onnx.shape_inference.infer_shapes(model).graph
    dtypes = {value.name: value.type.tensor_type.elem_type for value in (*inferred.value_info, *inferred.output)}
    dense = graph.of_type("Conv", "Gemm", "DequantizeLinear", "MaxPool", "Resize", "Relu")
    assert {dtypes[node.output[0]] for node in dense} == {onnx.TensorProto.FLOAT16}
    boxes = [node.input[0] for node in graph.of_type("quantised_roi_align", "valid_rows")]
    boxes += [name for node in graph.of_type("detections") for name in (node.input[0], *node.input[3:5])]
    assert {dtypes[name] for name in (*boxes, "boxes", "scores")} == {onnx.TensorProto.FLOAT}
    casts_to_half = [node for node in graph.of_type("Cast") if node.attribute[0].i == onnx.TensorProto.FLOAT16]
    assert len(casts_to_half) == 1  # of the image

    without_half = as_tensorrt_gets_it(quantised[0]).graph
    assert onnx.TensorProto.FLOAT16 not in {tensor.data_type for tensor in without_half.initializer}


def with_scale(path, is_weight, factor, new_path):
    """Saves the file with the first scale of a weight, or of an activation, multiplied by `factor`."""
    model = onnx.load(path)
    graph = Wiring(model.graph)
    node = next(node for node in graph.of_type("DequantizeLinear") if (node.input[0] in graph.constants) == is_weight)
    [scale] = [tensor for tensor in model.graph.initializer if tensor.name == node.input[1]]
    scale.CopyFrom(onnx.numpy_helper.from_array(graph.constants[scale.name] * np.float32(factor), scale.name))
    onnx.save(model, new_path)
    return node


@pytest.mark.parametrize("factor", [1e-4, 1e-9])
def test_weights_whose_scales_are_too_fine_for_fp16_keep_their_values(with_half, factor, tmp_path):
    def weights(model):
        graph = Wiring(model.graph)
        [node] = [node for node in graph.nodes if node.name.endswith(changed.name)]
        integers, scale, _ = (graph.constants[name].astype(float) for name in node.input)
        assert scale.min() > 0  # or TensorRT's parser refuses it
        step = scale.reshape(-1, 1, 1, 1)
        return integers * step, step

    changed = with_scale(with_half, True, factor, tmp_path / "m.onnx")
    expected, _ = weights(onnx.load(tmp_path / "m.onnx"))
    actual, step = weights(as_tensorrt_gets_it(tmp_path / "m.onnx"))
    assert (np.abs(actual - expected) <= 0.501 * step).all()


def test_half_refuses_activations_that_would_overflow(with_half, tmp_path):
    with_scale(with_half, False, 1e6, tmp_path / "m.onnx")
    with pytest.raises(ValueError, match=r"too large for fp16.*without --half"):
        as_tensorrt_gets_it(tmp_path / "m.onnx")


@each_kind_of_plugin
def test_builds_an_engine(either_file, plugins):
    assert_builds(either_file, plugins, op="quantised_roi_align")


def test_the_unsorted_nodes_of_earlier_releases_give_tensorrt_the_same_graph(quantised, tmp_path):
    model = onnx.load(quantised[0])
    model.graph.node.sort(key=lambda node: "uantizeLinear" in node.op_type)
    onnx.save(model, tmp_path / "m.onnx")
    forms = [as_tensorrt_gets_it(path).graph.node for path in (quantised[0], tmp_path / "m.onnx")]
    assert sorted(map(str, forms[0])) == sorted(map(str, forms[1]))


def test_tensorrt_s_form_needs_no_package_of_the_exporter():
    assert_succeeded(python("import roihead.export.trt.engine", without=["torch", "onnxscript", "onnxruntime"]))


def test_stays_on_the_gpu(quantised, with_half):
    assert_stays_on_the_gpu(quantised[0], with_half)


@pytest.mark.full_size
@pytest.mark.parametrize("precision", [(), ("--half",)])
def test_goes_with_frames_and_a_fixed_batch(quantised, precision, tmp_path):
    path, source, data = quantised
    flags = "--int8", path.parent / "images", "--input", "frames", "--batch", 2, *precision
    assert run("export", *source, *flags, "-o", tmp_path / "m.onnx")[0] == 0
    assert run("verify", tmp_path / "m.onnx", *some_images(data), "--model", *source)[0] == 0


def test_deformable_poolers_run_as_calibration_runs_them():
    """That is in their fallback bodies, with no optimisation. The poolers of two levels have different bodies."""
    arguments = cases.as_deployed("deform_roi_pool", cases.arguments("deform_roi_pool"))
    tensors, values = cases.split("deform_roi_pool", arguments)
    model = one_node_model("deform_roi_pool", tensors, values)
    second = model.graph.node.add()
    second.CopyFrom(model.graph.node[0])
    second.output[0] = "second"
    next(attribute for attribute in second.attribute if attribute.name == "spatial_scale").f /= 2
    attach_fallbacks(model)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    cases.assert_agree(run_session(session, tensors), cases.run_reference("deform_roi_pool", arguments))


def test_a_relu6_is_merged_and_a_relu_before_the_pooler_still_clips(tmp_path):
    backbone = nn.Sequential(nn.Conv2d(3, 8, 4, stride=4), nn.ReLU6(), nn.Conv2d(8, 8, 3, padding=1), nn.ReLU())
    backbone[0].weight.data *= 10  # so that values pass 6
    backbone.out_channels = 8
    anchors, pooler = AnchorGenerator([[16]], [[1]]), MultiScaleRoIAlign(["0"], 3, 2)
    model = FasterRCNN(backbone, 3, 64, 64, rpn_anchor_generator=anchors, box_roi_pool=pooler).eval()
    model.roi_heads.box_predictor.cls_score.weight.data *= 5
    pixels = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    export_onnx(model, tmp_path / "m.onnx", int8=tmp_path)
    counts = collections.Counter(node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node)
    assert (counts["Clip"], counts["Relu"]) == (0, 1)
    onnx.save(as_tensorrt_gets_it(tmp_path / "m.onnx"), tmp_path / "engine.onnx")
    [expected] = model([torch.from_numpy(pixels).permute(2, 0, 1) / 255])
    for name in ("m.onnx", "engine.onnx"):
        scores = predictor_for(tmp_path / name, library=True)(pixels).scores
        np.testing.assert_allclose(scores[:30], expected["scores"][:30].detach(), atol=0.02)


def test_what_cannot_be_calibrated_is_refused_at_once(tmp_path):
    with pytest.raises(FileNotFoundError, match="no images"):
        export_onnx(tiny_detector(), tmp_path / "m.onnx", int8=tmp_path)
    Image.new("RGB", (40, 30)).save(tmp_path / "a.png")
    with pytest.raises(ValueError, match="whole detector"):
        export_onnx(small_head(), tmp_path / "m.onnx", int8=tmp_path)
    assert not (tmp_path / "m.onnx").exists()
