import json
import os
import stat

import pytest
import torch
from support.commands import assert_succeeded, python, roihead, run
from support.compare import assert_same_detections
from support.models import random_images, tiny_detector
from support.stored import RELEASE

from roihead import cli
from roihead._files import atomic_write
from roihead.data.class_names import parse_class_names
from roihead.models.sources import model_source
from roihead.structures.metadata import read_onnx


def test_info_and_help_import_no_framework():
    heavy = ["torch", "onnx", "onnxruntime", "tensorrt_rtx", "numpy"]
    assert_succeeded(roihead("--help", without=heavy))
    info = roihead("info", without=heavy)
    assert_succeeded(info)
    assert torch.__version__.split("+")[0] in info.stdout
    assert "libroihead_torch.so" in info.stdout


def test_info_says_how_to_get_a_missing_library(monkeypatch, capsys):
    monkeypatch.setattr("roihead.cli.info.find_library", lambda stem: None)
    assert cli.main(["info"]) == 0
    assert "TENSORRT_ROOT" in capsys.readouterr().out


def test_a_factory_in_a_module_or_a_file(tmp_path):
    model = tiny_detector()
    model.roi_heads.box_head.fc7.bias.data.fill_(3)
    torch.save(model.state_dict(), tmp_path / "w.pth")
    (tmp_path / "neighbour_of_mine.py").write_text("from support.models import tiny_detector")
    (tmp_path / "mine.py").write_text("from neighbour_of_mine import tiny_detector as build")
    for source in ("support.models:tiny_detector", f"{tmp_path}/mine.py:build"):
        loaded = model_source(source).build(str(tmp_path / "w.pth")).model
        torch.testing.assert_close(loaded.state_dict(), model.state_dict())


def test_a_torchvision_name_takes_its_class_count_from_the_weights(tmp_path):
    from torchvision.models import get_model

    name = "fasterrcnn_mobilenet_v3_large_320_fpn"
    torch.save(get_model(name, weights_backbone=None, num_classes=5).state_dict(), tmp_path / "w.pth")
    model = model_source(name).build(str(tmp_path / "w.pth")).model
    assert model.roi_heads.box_predictor.cls_score.out_features == 5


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
        ("export support.models:tiny_detector --weights other.pth -o other.pth", "is also an input"),
        ("export support.models:tiny_detector --torchscript --half -o m.pt", "none of the flags for the ONNX file"),
        ("export support.models:tiny_detector --classes a,b -o m.onnx", "2 names, but the model has 3 classes"),
        ("export support.models:tiny_detector --classes names.txt -o m.onnx", "no file names.txt"),
        ("detect absent.onnx .", "no file absent.onnx"),
        ("detect junk .", "junk is not an ONNX file, or it is cut short"),
        ("detect junk . --provider cuda", "no CUDA provider. Install"),
        ("verify junk --model x", "give images"),
        ("verify {detector} a.png --model x --coco labels.json", "labels.json is not COCO JSON"),
        ("verify {detector} --model x --data junk", "junk is not a COCO file or a data.yaml"),
        ("bundle junk -o repository", "junk is not an ONNX file"),
        ("engine junk -o m.engine", "junk is not an ONNX file"),
    ],
)
def test_mistakes_get_a_message_and_leave_no_file(command, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    (tmp_path / "junk").write_text("not a model")
    (tmp_path / "labels.json").write_text("not labels")
    torch.save({"weight": torch.zeros(1)}, "other.pth")
    detector = RELEASE / "format_1" / "detector.onnx"
    assert cli.main([word.format(detector=detector) for word in command.split()]) == 1
    assert message in capsys.readouterr().err
    assert sorted(file.name for file in tmp_path.iterdir()) == ["junk", "labels.json", "other.pth"]


@pytest.mark.parametrize(
    ("command", "missing", "message"),
    [
        ("detect {} .", ["onnxruntime"], "Install roihead's extra `cpu` or `gpu`"),
        ("detect {} .", ["PIL"], "pip install pillow"),
        ("engine {} -o {}.engine", ["tensorrt", "tensorrt_rtx"], "extra `gpu` or `rtx`"),
        ("export support.models:tiny_detector -o {}.2", ["torch"], "pip install torch"),
    ],
)
def test_a_missing_package_is_named(tiny_onnx, command, missing, message):
    result = roihead(*command.replace("{}", str(tiny_onnx)).split(), without=missing)
    assert result.returncode == 1
    assert len(result.stderr.splitlines()) == 1
    assert message in result.stderr


@pytest.mark.parametrize("signal", ["SIGINT", "SIGTERM"])
def test_an_interrupted_command_keeps_the_old_file(tiny_onnx, tmp_path, signal):
    (tmp_path / "m.engine").write_text("old")
    script = f"""
import signal
from roihead import cli
from roihead.export.trt import engine
signal.signal(signal.SIGINT, signal.default_int_handler)
engine.load_tensorrt = lambda *_: signal.raise_signal(signal.{signal})
sys.exit(cli.main())"""
    result = python(script, "engine", tiny_onnx, "-o", tmp_path / "m.engine")
    assert result.returncode == 130
    assert result.stderr == ""
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_torchscript_with_other_limits(tmp_path):
    flags = "--min-size 64 --max-size 100 --score-thresh 0.3 --nms-thresh 0.2 --detections 6 --classes a,b,c"
    assert (
        run("export", "support.models:tiny_detector", "--torchscript", *flags.split(), "-o", tmp_path / "m.pt")[0] == 0
    )
    extras = {"roihead": ""}
    images = random_images((70, 90), (50, 130))
    loaded = torch.jit.load(tmp_path / "m.pt", _extra_files=extras)
    limits = {
        "min_size": 64,
        "max_size": 100,
        "box_score_thresh": 0.3,
        "box_nms_thresh": 0.2,
        "box_detections_per_img": 6,
    }
    with torch.no_grad():
        assert_same_detections(loaded(images)[1], tiny_detector(**limits)(images))
    assert json.loads(extras["roihead"])["class_names"] == ["background", "a", "b", "c"]


def test_the_head_alone_at_a_fixed_size(tmp_path):
    flags = ["--head-only", "--size", "96x128", "--batch", "1", "--half"]
    assert run("export", "support.models:tiny_detector", *flags, "-o", tmp_path / "m.onnx")[0] == 0
    shapes = [value["shape"] for value in read_onnx(tmp_path / "m.onnx")[1].signature["inputs"].values()]
    assert shapes == [[1, 8, 24, 32], [1, 8, 12, 16], [1, 1000, 4], [1], [1, 2]]


@pytest.mark.parametrize(
    "text",
    ["cat\nbig dog, brown\n", "\N{BYTE ORDER MARK}cat \r\n\r\nbig dog, brown", "background\ncat\nbig dog, brown"],
)
def test_class_files_as_people_save_them(tmp_path, text):
    (tmp_path / "names").write_bytes(text.encode())
    assert parse_class_names(str(tmp_path / "names"), 3, 0) == ["background", "cat", "big dog, brown"]


def test_class_names_around_the_background():
    assert parse_class_names("cat, dog", 3, 2) == ["cat", "dog", "background"]
    with pytest.raises(ValueError, match="2 names, one of them the background"):
        parse_class_names("__background__,dog", 3, 0)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.json", '["cat", "no"]'),
        ("data.yaml", "path: here\r\nnames:\r\n- cat\r\n- no\r\n"),
        ("data.YML", "names:\n  1: no\n  0: cat\n"),
        ("column.csv", "cat\r\nno\r\n\r\n"),
    ],
)
def test_class_lists_in_other_formats(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8-sig")
    assert parse_class_names(str(tmp_path / name), 3, 2) == ["cat", "no", "background"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("names.txt", "__background__\ncat\ndog", "the label 0, but the model's is 2"),
        ("table.csv", "id,name\n1,cat\n2,dog", "several columns"),
        ("data.yaml", "nc: 2\ntrain: a\nval: b", "no list of names"),
        ("cut.json", '["cat", ', "cannot read"),
    ],
)
def test_class_lists_that_would_shift_the_names(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        parse_class_names(str(tmp_path / name), 3, 2)


def test_an_output_that_is_a_link_stays_one_and_a_pipe_is_refused(tmp_path):
    (tmp_path / "latest").symlink_to("v1")
    with atomic_write(tmp_path / "latest") as draft:
        draft.write_text("new")
    assert (tmp_path / "latest").is_symlink()
    assert (tmp_path / "v1").read_text() == "new"
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="a device or a pipe"), atomic_write(tmp_path / "pipe"):
        pass


def test_a_new_file_is_synced_before_it_replaces_the_old_one(tmp_path, monkeypatch):
    path = tmp_path / "m.onnx"
    path.write_text("old")
    syncs = []

    def record_sync(descriptor):
        status = os.fstat(descriptor)
        synced = "the folder" if stat.S_ISDIR(status.st_mode) else os.pread(descriptor, status.st_size, 0)
        syncs.append({"synced": synced, "under the name": path.read_text()})

    monkeypatch.setattr(os, "fsync", record_sync)
    with atomic_write(path) as draft:
        draft.write_text("new")
    assert syncs == [{"synced": b"new", "under the name": "old"}, {"synced": "the folder", "under the name": "new"}]


def test_a_mistyped_module_is_not_sent_to_pip(tmp_path):
    assert run("export", "mymodle:build", "-o", tmp_path / "m.onnx") == (1, "", "roihead: No module named 'mymodle'\n")


def test_sizes_that_would_have_no_effect(tmp_path):
    command = "export", "support.models:tiny_detector", "--min-size", 800, "--torchscript", "-o", tmp_path / "m.pt"
    assert "takes neither --min-size" in run(*command, "--head-only")[2]
    assert "keeps images below the min_size" in run(*command)[2]
