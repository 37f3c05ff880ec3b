"""export_onnx's options."""

import numpy as np
import onnx
import pytest
import torch
from support.commands import assert_builds, each_kind_of_plugin
from support.compare import assert_same_detections, share_matched
from support.models import full_head, head_inputs, tiny_detector, tiny_keypoint_detector, tiny_mask_detector
from support.null_cuda import assert_stays_on_the_gpu
from support.onnx_models import predictor_for, run_session, session

from roihead import _native, convert
from roihead.export import Predictor, export_onnx
from roihead.structures.metadata import read_onnx


def random_frames(*sizes):
    return [torch.randint(256, (*size, 3), dtype=torch.uint8).numpy() for size in sizes]


@torch.no_grad()
def run_source(model, pictures):
    return [model([torch.from_numpy(picture).permute(2, 0, 1) / 255])[0] for picture in pictures]


@pytest.fixture(scope="module")
def frames_onnx(tmp_path_factory):
    path = tmp_path_factory.mktemp("frames") / "m.onnx"
    export_onnx(tiny_keypoint_detector(), path, input="frames", threshold_inputs=True)
    return path


@pytest.fixture(scope="module")
def half_onnx(tmp_path_factory):
    path = tmp_path_factory.mktemp("half") / "m.onnx"
    export_onnx(tiny_mask_detector(), path, half=True, outputs=["roi_features"])
    return path


def test_frames_of_any_size_get_answers_in_their_own_pixels(frames_onnx):
    pictures = random_frames((60, 80), (60, 80), (427, 640), (131, 47), (98, 147))
    assert_same_detections(Predictor(frames_onnx)(pictures), run_source(tiny_keypoint_detector(), pictures), 0.02)
    as_floats = [picture.transpose(2, 0, 1) / 255 for picture in pictures]
    assert_same_detections(Predictor(frames_onnx)(as_floats), Predictor(frames_onnx)(pictures))
    assert read_onnx(frames_onnx)[1].signature["inputs"]["frames"] == {
        "dtype": "uint8",
        "shape": ["batch", "frame_height", "frame_width", 3],
    }


def test_thresholds_at_run_time(frames_onnx, tiny_onnx):
    pictures = random_frames((70, 90))
    detections = Predictor(frames_onnx, score_thresh=0.6, nms_thresh=0.1)(pictures)
    assert_same_detections(
        detections, run_source(tiny_keypoint_detector(box_score_thresh=0.6, box_nms_thresh=0.1), pictures)
    )
    assert 0 < len(detections[0]["boxes"]) < len(Predictor(frames_onnx)(pictures)[0]["boxes"])
    with pytest.raises(ValueError, match="--threshold-inputs"):
        Predictor(tiny_onnx, nms_thresh=0.1)


@pytest.mark.filterwarnings("ignore:.*fills the limit")
def test_a_call_lowers_the_threshold_of_a_file_that_takes_it(frames_onnx):
    [picture] = random_frames((70, 90))
    everything = Predictor(frames_onnx)(picture)
    strict = Predictor(frames_onnx, score_thresh=float(np.median(everything.scores)))
    assert len(strict(picture)) < len(everything)
    assert_same_detections([strict(picture, score_thresh=strict.metadata.score_threshold)], [everything])


@pytest.mark.parametrize("library", [True, False])
def test_half_keeps_fp32_at_the_ends_and_in_the_boxes(half_onnx, library):
    model, metadata = read_onnx(half_onnx)
    assert {value["dtype"] for side in metadata.signature.values() for value in side.values()} == {"float32", "int32"}
    types = {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    layers = [node for node in model.graph.node if node.op_type in ("Conv", "ConvTranspose", "Gemm")]
    assert {types[node.input[1]] for node in layers} == {onnx.TensorProto.FLOAT16}
    poolers = [node for node in model.graph.node if node.op_type == "pyramid_roi_align"]
    for node in poolers:
        assert [name.endswith(".half") for name in node.input] == [False, False, True, True]

    pictures = random_frames((96, 128))
    [detections] = predictor_for(half_onnx, library)(pictures)
    [expected] = run_source(tiny_mask_detector(), pictures)
    assert share_matched(detections["boxes"], expected["boxes"], 0.5) > 0.8


def test_half_refuses_a_weight_that_would_overflow(tmp_path):
    head = full_head()
    head.box_head.fc7.weight.data[0, 0] = 1e5
    with pytest.raises(ValueError, match=r"holds 1e\+05.*without --half"):
        export_onnx(torch.jit.script(head), tmp_path / "m.onnx", half=True)


@each_kind_of_plugin
def test_frames_and_half_build_into_engines(frames_onnx, half_onnx, plugins):
    assert_builds(frames_onnx, plugins)
    assert_builds(half_onnx, plugins)


def test_frames_and_half_stay_on_the_gpu(frames_onnx, half_onnx):
    assert_stays_on_the_gpu(frames_onnx, half_onnx)


def test_a_fixed_size_and_batch_take_any_images_and_need_no_bodies(tmp_path, monkeypatch):
    export_onnx(tiny_detector(), tmp_path / "m.onnx", size=(96, 128), batch=2, fallback=False)
    proto, metadata = read_onnx(tmp_path / "m.onnx")
    shapes = [value["shape"] for side in metadata.signature.values() for value in side.values()]
    assert shapes == [[2, 3, 96, 128], [2, 2], [2, 25, 4], [2, 25], [2, 25], [2]]
    pictures = random_frames((48, 64), (48, 64), (200, 100))
    detections = Predictor(tmp_path / "m.onnx")(pictures)
    assert_same_detections(detections[:2], run_source(tiny_detector(), pictures[:2]))
    fitted = convert(tiny_detector())
    fitted.transform.canvas = 96, 128
    assert fitted.transform([torch.zeros(3, 200, 100)])[1] == [(96, 48)]
    assert_same_detections(detections, run_source(fitted, pictures))
    assert_builds(tmp_path / "m.onnx", "python")
    assert_stays_on_the_gpu(tmp_path / "m.onnx")

    assert not proto.functions
    monkeypatch.setattr(_native, "find_library", lambda stem: None)
    with pytest.raises(ValueError, match=r"no fallback bodies.*ONNXRUNTIME_ROOT"):
        Predictor(tmp_path / "m.onnx")


def test_frames_of_a_fixed_size(tmp_path):
    export_onnx(tiny_detector(), tmp_path / "m.onnx", input="frames", size=(90, 160), batch=1)
    pictures = random_frames((90, 160), (90, 160))
    predictor = Predictor(tmp_path / "m.onnx")
    assert_same_detections(predictor(pictures), run_source(tiny_detector(), pictures))
    with pytest.raises(ValueError, match=r"the frame is 50x60, but the model takes 90x160. Export"):
        predictor(random_frames((50, 60)))
    assert_stays_on_the_gpu(tmp_path / "m.onnx")


@pytest.mark.parametrize("script", [False, True])
def test_class_scores_and_roi_features_follow_their_detections(tmp_path, script):
    head = full_head(cascade=False, detections_per_img=60)
    (features, *rest) = head_inputs(counts=(30, 4))
    outputs = ["roi_features", "class_scores"]
    export_onnx(torch.jit.script(head) if script else head, tmp_path / "m.onnx", outputs=outputs, threshold_inputs=True)
    thresholds = torch.tensor([0.2]), torch.tensor([0.5])
    results = run_session(session(tmp_path / "m.onnx", True), [*features, *rest, *thresholds])
    _, scores, labels, source, count, *_, vectors, class_scores = results
    assert 0 < count[1] < 60
    assert scores[0, : count[0]].min() > 0.2
    torch.testing.assert_close(class_scores.gather(2, labels.long()[..., None])[..., 0], scores)
    pooled = head.box_roi_pool(features, rest[0][1, source[1].long()], torch.ones(60, dtype=torch.int32))
    expected = head.box_head(pooled).detach() * (torch.arange(60) < count[1])[:, None]
    torch.testing.assert_close(vectors[1], expected, rtol=0, atol=1e-4)
    assert_stays_on_the_gpu(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": (100, 128)}, "multiple of 32"),
        ({"batch": 0}, "at least 1"),
        ({"input": "video"}, "'frames', not 'video'"),
        ({"outputs": ["logits"]}, "class_scores and roi_features"),
    ],
)
def test_bad_options_are_named(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        export_onnx(tiny_detector(), tmp_path / "m.onnx", **options)
