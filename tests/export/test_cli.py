import pytest
import torch
from roihead.export import cli
from roihead.export.sources import load_model
from support.commands import assert_succeeded, roihead
from support.models import tiny_detector


def test_info_and_help_import_no_framework():
    heavy = ["torch", "onnx", "onnxruntime", "tensorrt_rtx", "numpy"]
    assert_succeeded(roihead("--help", without=heavy))
    info = roihead("info", without=heavy)
    assert_succeeded(info)
    assert torch.__version__.split("+")[0] in info.stdout
    assert "libroihead_torch.so" in info.stdout


def test_info_says_how_to_get_a_missing_library(monkeypatch, capsys):
    monkeypatch.setattr("roihead.export.info.find_library", lambda stem: None)
    assert cli.main(["info"]) == 0
    assert "TENSORRT_ROOT" in capsys.readouterr().out


def test_a_factory_in_a_module_or_a_file(tmp_path):
    model = tiny_detector()
    model.roi_heads.box_head.fc7.bias.data.fill_(3)
    torch.save(model.state_dict(), tmp_path / "w.pth")
    (tmp_path / "neighbour_of_mine.py").write_text("from support.models import tiny_detector")
    (tmp_path / "mine.py").write_text("from neighbour_of_mine import tiny_detector as build")
    for source in ("support.models:tiny_detector", f"{tmp_path}/mine.py:build"):
        torch.testing.assert_close(load_model(source, str(tmp_path / "w.pth"))[0].state_dict(), model.state_dict())


def test_a_torchvision_name_takes_its_class_count_from_the_weights(tmp_path):
    from torchvision.models import get_model

    name = "fasterrcnn_mobilenet_v3_large_320_fpn"
    torch.save(get_model(name, weights_backbone=None, num_classes=5).state_dict(), tmp_path / "w.pth")
    assert load_model(name, str(tmp_path / "w.pth"))[0].roi_heads.box_predictor.cls_score.out_features == 5


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("export resnet50 -o m.onnx", "fasterrcnn_resnet50_fpn"),
        ("export missing.py:build -o m.onnx", "missing.py"),
        ("export support.models:nothing -o m.onnx", "has no function nothing"),
        ("export torch.nn:ReLU -o m.onnx", "got a ReLU"),
        ("export support.models:tiny_detector --weights absent.pth -o m.onnx", "no file absent.pth"),
        ("export support.models:tiny_detector --weights junk -o m.onnx", "junk is damaged"),
        ("export support.models:tiny_detector --weights other.pth -o m.onnx", "does not fit"),
        ("export support.models:tiny_detector -o nowhere/m.onnx", "the folder nowhere does not exist"),
        ("engine junk -o m.engine", "junk is not an ONNX file"),
    ],
)
def test_mistakes_get_a_message_and_leave_no_file(command, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "junk").write_text("not a model")
    torch.save({"weight": torch.zeros(1)}, "other.pth")
    assert cli.main(command.split()) == 1
    assert message in capsys.readouterr().err
    assert sorted(file.name for file in tmp_path.iterdir()) == ["junk", "other.pth"]
