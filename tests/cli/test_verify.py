import json
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from support.commands import run
from support.datasets import LAYOUTS, NAMES, written
from support.models import tiny_detector, tiny_mask_detector
from support.stored import RELEASE

import roihead
from roihead.cli import make_parser
from roihead.evaluation.comparison import pair_up
from roihead.structures.annotation import IOU_TYPES
from roihead.structures.detections import Detections

SOURCE = "support.models:tiny_detector"


@pytest.fixture
def images(tmp_path):
    for index, size in enumerate([(60, 80), (120, 70)]):
        Image.fromarray(torch.randint(256, (*size, 3), dtype=torch.uint8).numpy()).save(tmp_path / f"{index}.png")
    return tmp_path


def make_detections(*rows):
    table = np.array(rows, np.float32).reshape(-1, 6)
    return Detections({"boxes": table[:, :4], "labels": table[:, 4].astype(int), "scores": table[:, 5]})


def test_partners_are_found_by_overlap_and_label():
    source = make_detections(
        [0, 0, 10, 10, 1, 0.9], [1, 0, 11, 10, 1, 0.8], [50, 50, 60, 60, 1, 0.5], [5, 5, 5, 9, 3, 0.1]
    )
    export = make_detections(
        [1, 0, 11, 10.5, 1, 0.8], [0, 0, 10, 10, 1, 0.65], [50, 50, 60, 60, 2, 0.5], [5, 5, 5, 9, 3, 0.1]
    )
    assert [(pair.label, pair.only_in, pair.differences) for pair in pair_up(source, export)] == [
        (1, None, {"box": 0, "score": pytest.approx(0.25)}),
        (3, None, {"box": 0, "score": 0}),
        (1, None, {"box": 0.5, "score": 0}),
        (1, "source", {}),
        (2, "export", {}),
    ]
    assert [pair.only_in for pair in pair_up(make_detections(), export)] == ["export"] * 4


def test_passes_on_its_own_source_until_the_tolerance_is_nothing(tiny_onnx, images):
    status, output, _ = run("verify", tiny_onnx, images, "--model", SOURCE, "--json")
    report = json.loads(output)
    assert status == 0
    assert report["passed"]
    assert report["images"] == 2
    assert report["agreeing"] == report["detections"]
    assert min(report["latency_ms"].values()) > 0
    assert run("verify", tiny_onnx, images, "--model", SOURCE, "--box-tol", 0, "--score-tol", 0)[0] == 1


@pytest.mark.parametrize("tolerance", ["box", "angle", "keypoint"])
def test_a_tolerance_must_be_a_number_of_0_or_more(tolerance, capsys):
    flag = f"--{tolerance}-tol"
    command = ["verify", "model.onnx", "--model", SOURCE]
    for text in ("-1", "-inf", "nan", "wide"):
        with pytest.raises(SystemExit):
            make_parser().parse_args([*command, f"{flag}={text}"])
        assert f"{flag}: {text!r} is not a number of 0 or more" in capsys.readouterr().err
    for text in ("0", "2.5", "1e3"):
        arguments = make_parser().parse_args([*command, flag, text])
        assert getattr(arguments, tolerance) == float(text)


def test_fails_on_other_weights(tiny_onnx, images):
    model = tiny_detector()
    model.roi_heads.box_predictor.bbox_pred.bias.data += 0.2
    torch.save(model.state_dict(), images / "other.pth")
    status, output, _ = run("verify", tiny_onnx, images, "--model", SOURCE, "--weights", images / "other.pth")
    assert status == 1
    assert "worst box" in output
    assert "Failed: fewer than 95%" in output


def test_the_source_takes_the_limits_of_the_export(images):
    source = "support.models:tiny_keypoint_detector"
    flags = ["--min-size", 80, "--detections", 5, "--size", "96x96"]
    assert run("export", source, *flags, "-o", images / "m.onnx")[0] == 0
    status, output, _ = run("verify", images / "m.onnx", images, "--model", source)
    assert status == 0
    assert "the export's min_size, 80" in output
    assert "worst keypoint" in output
    assert (
        "only one of the source and the export has keypoints"
        in run("verify", images / "m.onnx", images, "--model", SOURCE)[2]
    )


def test_an_unreadable_image_fails_it(tiny_onnx, images):
    (images / "empty.png").touch()
    status, output, errors = run("verify", tiny_onnx, images, "--model", SOURCE)
    assert status == 1
    assert errors.count("empty.png") == 1
    assert "1 of the images could not be read" in output


def test_json_stays_json_and_a_coco_file_needs_no_sizes(images):
    factory = (
        "from support.models import tiny_mask_detector\ndef build(): print('building'); return tiny_mask_detector()"
    )
    (images / "noisy.py").write_text(factory)
    square = {
        "id": 1,
        "image_id": 1,
        "category_id": 1,
        "bbox": [0, 0, 9, 9],
        "segmentation": [[0, 0, 9, 0, 9, 9, 0, 9]],
    }
    coco = {"images": [{"id": 1, "file_name": "0.png"}], "categories": [{"id": 1, "name": "cat"}]}
    (images / "val.json").write_text(json.dumps(coco | {"annotations": [square]}))
    stored = RELEASE / "format_1"
    source = "--model", f"{images / 'noisy.py'}:build", "--weights", stored / "checkpoint.pth"
    status, output, errors = run("verify", stored / "detector.onnx", *source, "--coco", images / "val.json", "--json")
    assert status == 0
    assert errors == "building\n"
    assert json.loads(output)["ap"]["export"].keys() == {"box", "mask"}


def test_what_the_cuda_provider_prints_stays_out_of_the_json(tiny_onnx, images, monkeypatch):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr("onnxruntime.preload_dlls", lambda: print("Failed to load libcudnn"), raising=False)
    open_session = onnxruntime.InferenceSession

    def open_noisily(*arguments, providers):
        print("EP Error")
        return open_session(*arguments)

    monkeypatch.setattr("onnxruntime.InferenceSession", open_noisily)
    _, output, errors = run("verify", tiny_onnx, images, "--model", SOURCE, "--json")
    assert json.loads(output)["passed"]
    assert "libcudnn" in errors
    assert "EP Error" in errors


def test_a_file_that_takes_frames_passes_on_16_bits(tmp_path):
    imagecodecs.imwrite(tmp_path / "a.png", np.random.default_rng(0).integers(65536, size=(60, 80, 3), dtype=np.uint16))
    source = "--model", "support.models:tiny_mask_detector", "--weights", RELEASE / "format_1/checkpoint.pth"
    assert run("verify", RELEASE / "format_1/frames.onnx", tmp_path, *source, "--score-tol", "1e-5")[0] == 0


SHAPES_FACTORY = """
from support.models import tiny_mask_detector
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNPredictor
import torch

def build(classes={classes}):
    torch.manual_seed(0)
    model = tiny_mask_detector(
        rpn_anchor_generator=AnchorGenerator(((40,), (50,), (60,)), ((0.7, 1.3),) * 3),  # about the shapes' size
        rpn_pre_nms_top_n_test=2000,
        rpn_post_nms_top_n_test=100,
        box_score_thresh=0,
        box_nms_thresh=0.7,
        box_detections_per_img=100,
    )
    heads = model.roi_heads
    heads.box_predictor = FastRCNNPredictor(heads.box_predictor.cls_score.in_features, classes)
    heads.mask_predictor = MaskRCNNPredictor(8, 8, classes)
    heads.mask_predictor.mask_fcn_logits.bias.data.fill_(9)  # each mask fills its box
    return model.eval()
"""


@pytest.fixture(scope="module")
def model_for(tmp_path_factory):
    """Gives the file and the source of a model that has a layout's classes, and enough detections to hit a few."""
    folder = tmp_path_factory.mktemp("shapes")

    def export_once(layout):
        names = ["object"] if "label images" in layout else NAMES
        factory = folder / f"shapes_{len(names)}.py"
        path = factory.with_suffix(".onnx")
        if not path.exists():
            factory.write_text(SHAPES_FACTORY.format(classes=len(names) + 1))
            assert run("export", f"{factory}:build", "--classes", ",".join(names), "-o", path)[0] == 0
        return path, f"{factory}:build"

    return export_once


def write_layout(root, layout):
    _, kinds = LAYOUTS[layout]
    written(root, layout, "masks" if "masks" in kinds else "boxes")
    random = np.random.default_rng(0)
    for path in sorted(root.rglob("[ab][0-9].png")):  # in flat images, too many scores would tie
        pixels = np.asarray(Image.open(path))
        Image.fromarray(pixels // 2 + random.integers(128, size=pixels.shape, dtype=np.uint8)).save(path)


@pytest.mark.parametrize("flags", [[], ["--data"]], ids=["positional", "data"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_gives_the_aps_of_eval_in_every_format(layout, flags, model_for, tmp_path):
    path, source = model_for(layout)
    write_layout(tmp_path, layout)
    status, output, _ = run("eval", path, tmp_path, "--json")
    assert status == 0
    expected = {IOU_TYPES[iou_type]: ap for iou_type, ap in json.loads(output).items()}
    assert min(expected.values()) > 0

    status, output, errors = run("verify", path, *flags, tmp_path, "--model", source, "--json")
    assert status == 0, output + errors
    aps = json.loads(output)["ap"]
    assert aps["export"] == pytest.approx(expected)
    assert aps["source"] == pytest.approx(expected, abs=0.002)


def test_a_damaged_image_among_the_chosen_images_of_a_data_set_fails_it(model_for, tmp_path):
    path, source = model_for("YOLO")
    write_layout(tmp_path, "YOLO")
    [image] = tmp_path.rglob("b1.png")
    image.write_text("not an image")
    status, output, errors = run("verify", path, tmp_path, "--data", tmp_path, "--model", source, "--json")
    assert status == 1
    assert json.loads(output)["failures"] == ["1 of the images could not be read"]
    assert "b1" in errors


@pytest.mark.parametrize("flags", [[], ["--data"]], ids=["positional", "data"])
@pytest.mark.parametrize("damage", ["no image", "cut short", "missing"])
@pytest.mark.parametrize("layout", ["plain COCO", "YOLO", "VOC"])
def test_a_labelled_image_that_cannot_be_read_fails_it(layout, damage, flags, model_for, tmp_path):
    path, source = model_for(layout)
    write_layout(tmp_path, layout)
    [image] = [file for file in tmp_path.rglob("b1.png") if "Segmentation" not in str(file)]
    if damage == "missing":
        image.unlink()
    elif damage == "cut short":
        image.write_bytes(image.read_bytes()[:60])
    else:
        image.write_text("not an image")
    status, output, errors = run("verify", path, *flags, tmp_path, "--model", source, "--json")
    assert status == 1
    assert json.loads(output)["failures"] == ["1 of the images could not be read"]
    assert "b1" in errors


@pytest.fixture(scope="module")
def mask_onnx(tmp_path_factory):
    path = tmp_path_factory.mktemp("masks") / "m.onnx"
    assert run("export", "support.models:tiny_mask_detector", "-o", path)[0] == 0
    return path


@pytest.mark.parametrize("library", ["torchvision", "roihead"])
def test_a_large_image_changes_nothing_for_other_threads(library, mask_onnx, tmp_path, monkeypatch):
    """In the middle of verify's call, another thread runs the same model and another one. Both must paste masks."""

    def build():
        model = tiny_mask_detector()
        return model if library == "torchvision" else roihead.convert(model).eval()

    model = build()
    other_model = build()
    image = torch.rand(3, 60, 80)
    expected = other_model([image])
    results = []
    started = []

    def detect_in_another_thread(*_):
        if started:
            return
        started.append(True)
        with ThreadPoolExecutor(1) as pool:
            results.append(pool.submit(model, [image]).result())
            results.append(pool.submit(other_model, [image]).result())

    def build_watched():
        model.backbone.register_forward_hook(detect_in_another_thread)
        return model

    monkeypatch.setitem(sys.modules, "watched_factory", types.SimpleNamespace(build=build_watched))
    Image.effect_noise((80, 60), 60).resize((2400, 1800)).save(tmp_path / "large.jpg")
    status, output, errors = run("verify", mask_onnx, tmp_path, "--model", "watched_factory:build", "--json")
    assert status == 0, output + errors
    assert not json.loads(output)["settings_from_export"]  # or torchvision's model would have been converted
    assert expected[0]["masks"].shape[1:] == (1, 60, 80)
    assert len(results) == 2
    for result in [*results, model([image])]:
        torch.testing.assert_close(result, expected)
