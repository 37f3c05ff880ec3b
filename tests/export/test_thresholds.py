"""A call's thresholds and classes, and the other things that a `Predictor` takes or turns down."""

import argparse
import dataclasses
import pickle

import numpy as np
import onnx
import pytest
from support.encoding import encode_image
from support.stored import RELEASE

from roihead.cli.flags import score_thresholds
from roihead.export import Predictor
from roihead.structures import metadata as metadata_module
from roihead.structures.metadata import ONNX_KEY, read_onnx

pytestmark = pytest.mark.filterwarnings("ignore:.*fills the limit")
IMAGE = np.random.default_rng(0).integers(256, size=(60, 80, 3), dtype=np.uint8)
MASK_MODEL = RELEASE / "format_1" / "detector.onnx"


def assert_equal(actual, expected):
    np.testing.assert_equal(dict(actual), dict(expected))


@pytest.fixture(scope="module")
def two_classes(tmp_path_factory):
    """The mask model, with labels that alternate from row to row."""
    model, metadata = read_onnx(MASK_MODEL)
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = ["true_labels" if name == "labels" else name for name in names]
    labels = 1 + np.arange(metadata.max_detections, dtype=np.int32) % 2
    model.graph.initializer.append(onnx.numpy_helper.from_array(labels, "alternating"))
    model.graph.node.append(onnx.helper.make_node("Shape", ["true_labels"], ["shape_of_labels"]))
    model.graph.node.append(onnx.helper.make_node("Expand", ["alternating", "shape_of_labels"], ["labels"]))
    path = tmp_path_factory.mktemp("two_classes") / "model.onnx"
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("options", [{}, {"tile": 48}])
def test_a_call_keeps_the_rows_that_it_asks_for(two_classes, options):
    predictor = Predictor(two_classes, masks="rle", **options)
    everything = predictor(IMAGE)
    middle = float(np.median(everything.scores))
    is_high = everything.scores > middle
    label = int(everything.labels[-1])
    name = everything.names[-1]
    is_named = everything.labels == label
    assert 0 < is_high.sum() < len(everything)
    assert not is_named.all()
    for arguments, rows in [
        ({"score_thresh": middle}, is_high),
        ({"score_thresh": {name: middle}}, is_high | ~is_named),
        ({"classes": [label]}, is_named),
        ({"classes": name.upper(), "score_thresh": middle}, is_high & is_named),
        ({"classes": []}, []),
    ]:
        assert_equal(predictor(IMAGE, **arguments), everything[rows])
        assert_equal(next(predictor.stream([IMAGE], **arguments)), everything[rows])
    assert_equal(predictor(IMAGE), everything)

    strict = pickle.loads(pickle.dumps(Predictor(two_classes, masks="rle", score_thresh=middle, **options)))
    assert_equal(strict(IMAGE, classes=[name]), everything[is_high & is_named])
    assert_equal(strict(IMAGE, score_thresh={name: 1}), everything[is_high & ~is_named])


@pytest.mark.parametrize("options", [{}, {"tile": 48}])
def test_only_the_masks_that_are_kept_get_pasted(options, monkeypatch):
    predictor = Predictor(MASK_MODEL, **options)
    threshold = float(predictor(IMAGE).scores[2])
    counts = []
    finish = metadata_module.finish_masks
    monkeypatch.setattr(
        metadata_module, "finish_masks", lambda masks, *rest: counts.append(len(masks)) or finish(masks, *rest)
    )
    predictor(IMAGE, score_thresh=threshold)
    assert counts == [2]


def test_a_full_limit_counts_only_if_it_cut_off_rows_that_were_asked_for():
    predictor = Predictor(MASK_MODEL)
    lowest = predictor(IMAGE).cut_score
    assert predictor(IMAGE, score_thresh=lowest - 0.001).fills_limit(0)
    assert not predictor(IMAGE, score_thresh=lowest).fills_limit(0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"score_thresh": 0.001}, "Export it again with --score-thresh 0.001, or with --threshold-inputs"),
        ({"score_thresh": {1: 0}}, "Export it again with --score-thresh 0,"),
        ({"score_thresh": 50}, "within 0..1, not 50"),
        ({"score_thresh": {1: float("nan")}}, "within 0..1"),
        ({"score_thresh": "best"}, "stores no best thresholds"),
        ({"score_thresh": {"cow": 0.5}}, r"no class 'cow'\. It has .*1.*, .*2"),
        ({"classes": [0]}, "no class 0"),
    ],
)
def test_what_cannot_be_given_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        Predictor(MASK_MODEL, **arguments)
    with pytest.raises(ValueError, match=message):
        Predictor(MASK_MODEL).stream([], **arguments)


def test_stored_thresholds_serve_pictures_and_a_call_that_asks(tmp_path):
    everything = Predictor(MASK_MODEL)(IMAGE)
    model, metadata = read_onnx(MASK_MODEL)
    thresholds = [1.0] * metadata.num_classes
    thresholds[everything.labels[0]] = float(everything.scores[:2].mean())
    metadata = dataclasses.replace(metadata, class_thresholds=thresholds, signature=None)
    onnx.helper.set_model_props(model, {ONNX_KEY: metadata.to_json()})
    onnx.save(model, tmp_path / "model.onnx")

    predictor = Predictor(tmp_path / "model.onnx")
    assert_equal(predictor(IMAGE), everything)
    assert_equal(predictor(IMAGE, score_thresh="best"), everything[:1])
    assert predictor(IMAGE).plot(IMAGE) == everything[:1].plot(IMAGE) != everything.plot(IMAGE)
    assert predictor(IMAGE)[:3].plot(IMAGE) == everything[:3].plot(IMAGE)
    assert predictor(IMAGE, score_thresh=metadata.score_threshold).plot(IMAGE) == everything.plot(IMAGE)
    assert predictor.min_scores() == dict(enumerate(thresholds[1:], start=1))
    assert set(predictor.min_scores(0.25).values()) == {0.25}


def test_the_flag_takes_a_number_pairs_or_best():
    assert score_thresholds("0.5") == 0.5
    assert score_thresholds("best") == "best"
    assert score_thresholds("cat=0.7, dog, large=.25,") == {"cat": 0.7, "dog, large": 0.25}
    for text in ("cat", "cat=", "=0.5", "cat=2", "cat=0.5,dog", "cat=0.5=1"):
        with pytest.raises(argparse.ArgumentTypeError):
            score_thresholds(text)


@pytest.mark.parametrize("options", [{}, {"bgr": True}, {"tile": 48}])
def test_bytes_give_what_their_file_gives(options, tmp_path):
    predictor = Predictor(MASK_MODEL, masks="rle", **options)
    for data in (encode_image(IMAGE, "JPEG"), encode_image(IMAGE[:, :, 0] * np.uint16(257), "TIFF")):
        (tmp_path / "image").write_bytes(data)
        expected = predictor(tmp_path / "image")
        for result in (predictor(data), *predictor([bytearray(data)]), *predictor.stream([memoryview(data)])):
            assert_equal(result, expected)


@pytest.mark.parametrize("data", [b"", b"words", encode_image(IMAGE)[:500], b"II*\0\xff\xff\0\0"], ids=range(4))
def test_bad_bytes_are_named_by_their_place(data):
    with pytest.raises(ValueError, match="cannot read image 1: "):
        Predictor(MASK_MODEL)([encode_image(IMAGE), data])


def test_a_checkpoint_must_be_exported_first():
    with pytest.raises(ValueError, match=r"Export it first: roihead export \S+checkpoint.pth\S* -o model.onnx"):
        Predictor(RELEASE / "format_1" / "checkpoint.pth")
