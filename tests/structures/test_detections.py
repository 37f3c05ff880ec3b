"""`Detections` behaves as a DataFrame does, and as the dict that `Predictor` has always returned."""

import copy
import pickle

import numpy as np
import pytest
from PIL import Image
from support.stored import RELEASE

import roihead
from roihead import Detections
from roihead.export import Predictor

pytestmark = pytest.mark.filterwarnings("ignore:.*fills the limit")
IMAGE = np.random.default_rng(0).integers(256, size=(60, 80, 3), dtype=np.uint8)
MASK_MODEL = RELEASE / "format_1" / "detector.onnx"


@pytest.fixture
def three():
    columns = {
        "boxes": np.float32([[0, 0, 10, 10], [10, 20, 30, 40], [5, 5, 6, 6]]),
        "labels": np.array([2, 1, 7]),
        "scores": np.float32([0.9, 0.6, 0.3]),
        "keypoints": np.float32([[[1, 2, 1]], [[3, 4, 1]], [[5, 6, 1]]]),
    }
    return Detections(columns, class_names=["background", "cat", "dog"])


def test_a_name_gives_a_column_and_len_counts_rows(three):
    assert three["boxes"] is three.boxes
    assert list(three) == list(three.keys()) == list(dict(three)) == ["boxes", "labels", "scores", "keypoints"]
    assert [column.shape[0] for _, column in three.items()] == [3] * 4
    assert "scores" in three
    assert "masks" not in three
    assert three.get("masks") is None
    assert len(three) == 3
    assert three.names == ["dog", "cat", "label 7"]
    with pytest.raises(KeyError):
        three["masks"]
    with pytest.raises(AttributeError, match=r"no column 'masks'\. They have boxes, labels"):
        _ = three.masks


@pytest.mark.parametrize(
    ("rows", "labels"),
    [
        (np.array([True, False, True]), [2, 7]),
        ([False, True, False], [1]),
        ([2, 0], [7, 2]),
        (slice(1, None), [1, 7]),
        (-1, [7]),
        ([], []),
        (np.zeros(3, bool), []),
    ],
)
def test_a_mask_or_indices_give_rows(three, rows, labels):
    three["note"] = ["a", "b", "c"]
    three["file"] = "photo.jpg"
    selected = three[rows]
    assert selected.labels.tolist() == labels
    assert selected.boxes.shape == (len(selected), 4)
    assert selected["note"] == [{2: "a", 1: "b", 7: "c"}[label] for label in labels]
    assert selected["file"] == "photo.jpg"
    assert selected.class_names == three.class_names


def test_rows_that_do_not_fit_are_refused(three):
    with pytest.raises(IndexError):
        three[np.array([True, False])]
    three["short"] = np.zeros(2)
    with pytest.raises(ValueError, match="'short' has 2 rows, but there are 3 detections"):
        three[:1]


def test_columns_can_be_filtered_one_by_one_as_in_a_dict(three):
    keep = three["scores"] > 0.5
    for name in three:
        three[name] = three[name][keep]
    assert len(three) == 2


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, Detections.copy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_keeps_its_type_and_names(three, duplicate):
    other = duplicate(three)
    other["extra"] = 1
    assert other.names == three.names
    assert "extra" not in three


def test_scale_shift_and_concatenate_worked_by_hand(three):
    both = Detections.concatenate([three[1], three[1].scale(2, 0.5).shift(100, 1)])
    assert both.boxes.tolist() == [[10, 20, 30, 40], [120, 11, 160, 21]]
    assert both.keypoints.tolist() == [[[3, 4, 1]], [[106, 3, 1]]]
    assert both.labels.tolist() == [1, 1]
    with pytest.raises(ValueError, match="same columns"):
        Detections.concatenate([three, three.with_columns({"extra": three.scores})])


def test_one_image_gives_one_result_and_a_list_gives_a_list(tiny_onnx, tmp_path):
    Image.fromarray(IMAGE).save(tmp_path / "a.png")
    predictor = Predictor(tiny_onnx)
    [expected] = predictor([IMAGE])
    assert isinstance(expected, roihead.Detections)
    assert len(expected) == len(expected.boxes) > 3
    assert set(expected.names) <= set(predictor.class_names)
    for image in (IMAGE, Image.fromarray(IMAGE), tmp_path / "a.png", str(tmp_path / "a.png")):
        np.testing.assert_equal(dict(predictor(image)), dict(expected))
    assert isinstance(predictor(IMAGE[:, :, 0]), Detections)
    assert [type(result) for result in predictor(np.stack([IMAGE, IMAGE]))] == [Detections, Detections]


@pytest.mark.parametrize("form", ["float", "bool", "rle", "polygons", "unpasted"])
def test_masks_follow_their_rows(form):
    detections = Predictor(MASK_MODEL, masks=form)(IMAGE)
    selected = detections[[3, 1]]
    np.testing.assert_equal(list(selected.masks), [detections.masks[3], detections.masks[1]])


def test_a_label_image_is_numbered_again_for_the_selected_rows():
    detections = Predictor(MASK_MODEL, masks="labels")(IMAGE)
    first, second = np.unique(detections.masks)[-2:]
    selected = detections[[second - 1, first - 1]]
    np.testing.assert_array_equal(selected.masks, (detections.masks == second) + 2 * (detections.masks == first))


def test_pasted_masks_do_not_move_in_silence():
    with pytest.raises(ValueError, match="pasted masks cannot follow"):
        Predictor(MASK_MODEL)(IMAGE).shift(1, 1)


@pytest.mark.parametrize(
    ("options", "mask_type"), [({}, np.ndarray), ({"tile": 48}, dict), ({"tile": 48, "masks": "float"}, np.ndarray)]
)
def test_masks_are_floats_by_default_and_run_lengths_with_tiles(options, mask_type):
    assert type(Predictor(MASK_MODEL, **options)(IMAGE).masks[0]) is mask_type
