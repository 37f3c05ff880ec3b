import copy

import onnx
import pytest
import torch
from support.cases import assert_agree
from support.commands import assert_builds, each_kind_of_plugin
from support.models import head_inputs, small_head, tiny_detector
from support.onnx_models import run_session, session

import roihead
from roihead.export import Predictor, export_onnx


def signature(values):
    def shape(value):
        return [size.dim_param or size.dim_value for size in value.type.tensor_type.shape.dim]

    return {
        value.name: (onnx.TensorProto.DataType.Name(value.type.tensor_type.elem_type), shape(value)) for value in values
    }


def test_the_contract(tiny_onnx):
    model = onnx.load(tiny_onnx)
    onnx.checker.check_model(model, full_check=True)
    assert signature(model.graph.input) == {
        "images": ("FLOAT", ["batch", 3, "height", "width"]),
        "image_sizes": ("INT32", ["batch", 2]),
    }
    assert signature(model.graph.output) == {
        "boxes": ("FLOAT", ["batch", 25, 4]),
        "scores": ("FLOAT", ["batch", 25]),
        "labels": ("INT32", ["batch", 25]),
        "count": ("INT32", ["batch"]),
    }
    assert not {node.op_type for node in model.graph.node} & {"If", "Loop", "NonZero", "NonMaxSuppression"}
    assert b"onnx_file.py" not in tiny_onnx.read_bytes()


@pytest.mark.parametrize("library", [True, False])
def test_the_graph_ignores_the_padding_and_zeroes_unused_rows(tiny_onnx, library):
    loaded = session(tiny_onnx, library)
    images = torch.rand(2, 3, 96, 128)
    sizes = torch.tensor([[96, 100], [9, 12]], dtype=torch.int32)
    outputs = run_session(loaded, [images, sizes])
    boxes, scores, labels, count = outputs
    images[0, :, :, 100:] = torch.nan
    images[1, :, 9:] = torch.nan
    assert_agree(run_session(loaded, [images, sizes]), outputs)
    assert 0 < count[1] < 25
    assert not any(output[1, count[1] :].any() for output in (boxes, scores, labels))


@pytest.fixture(scope="module", params=["eager", "scripted"])
def exported_head(request, tmp_path_factory):
    head = small_head().train()
    path = tmp_path_factory.mktemp("head") / "head.onnx"
    export_onnx(torch.jit.script(head) if request.param == "scripted" else head, path)
    assert head.training
    return head.eval(), path


@pytest.mark.parametrize("library", [True, False])
@pytest.mark.parametrize(
    "shapes",
    [{"counts": [5]}, {"counts": [30, 0, 9], "size": (64, 200)}, {"counts": [0]}, {"counts": [0, 0], "rows": 0}],
)
def test_a_bare_head_at_any_shape(exported_head, shapes, library):
    head, path = exported_head
    features, *rest = head_inputs(**shapes)
    loaded = session(path, library)
    expected = head(features, *rest)
    assert [output.shape for output in loaded.get_outputs()][:2] == [["batch", 20, 4], ["batch", 20]]
    assert_agree(run_session(loaded, [*features, *rest]), [expected[output.name] for output in loaded.get_outputs()])
    assert (expected["count"] > 0).tolist() == [count > 0 for count in shapes["counts"]]


@each_kind_of_plugin
def test_a_bare_head_builds(exported_head, plugins):
    assert_builds(exported_head[1], plugins)


def test_predictor_refuses_a_bare_head(exported_head):
    with pytest.raises(ValueError, match="bare RoIHead"):
        Predictor(exported_head[1])


def test_a_failed_export_keeps_the_old_file_and_the_model(tmp_path):
    path = tmp_path / "m.onnx"
    model = roihead.convert(tiny_detector()).train()
    path.write_text("old")
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(TypeError, match=r"scripted detector cannot be exported.*eager module"):
        export_onnx(torch.jit.script(model), path)
    with pytest.raises(ValueError, match="class_names has 2 names, but the model has 3 classes"):
        export_onnx(model, path, class_names=["a", "b"])
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
    assert model.training
    torch.testing.assert_close(model.state_dict(), before)
