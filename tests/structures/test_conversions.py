"""`Detections` as crops, JSON, COCO's results and the tables of pandas and supervision."""

import json
import sys

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_masks
from support.stored import RELEASE

from roihead import Detections
from roihead.export import Predictor
from roihead.structures.mask_forms import MASK_FORMS

pytestmark = pytest.mark.filterwarnings("ignore:.*fills the limit", "ignore:__array__ implementation")
IMAGE = np.random.default_rng(0).integers(256, size=(60, 80, 3), dtype=np.uint8)
MASK_MODEL = RELEASE / "format_1" / "detector.onnx"


@pytest.fixture
def two():
    columns = {
        "boxes": np.float32([[1, 2, 11, 7], [70.5, 50.5, 90, 70]]),
        "labels": np.array([2, 1]),
        "scores": np.float32([0.75, 0.5]),
        "keypoints": np.float32([[[1, 2, 1]], [[3, 4, 1]]]),
        "age": np.float32([3, np.nan]),
        "name": ["Rex", "Tom"],
        "file": "a.png",
        "track_id": np.array([7, 9]),
    }
    return Detections(columns, class_names=["background", "cat", "dog"])


def oriented(*box):
    return Detections({"boxes": np.float32([box]), "labels": np.array([1])}, {"boxes": "oriented"})


@pytest.fixture(scope="module")
def expected_masks():
    masks = Predictor(MASK_MODEL, masks="bool")(IMAGE).masks[:, 0]
    assert masks.any()
    return masks


def test_json_worked_by_hand(two):
    first, second = json.loads(two.to_json())
    assert first == {
        "name": "dog",
        "label": 2,
        "score": 0.75,
        "box": [1, 2, 11, 7],
        "keypoints": [[1, 2, 1]],
        "age": 3,
        "branch_name": "Rex",
        "file": "a.png",
        "track_id": 7,
    }
    assert second["age"] is None
    result = json.loads(json.dumps(two.to_coco(np.int64(5)), allow_nan=False))[0]
    assert (result["image_id"], result["category_id"], result["bbox"]) == (5, 2, [1, 2, 10, 5])
    assert (result["keypoints"], result["name"], result["file"]) == ([1, 2, 1], "Rex", "a.png")


def test_a_dataframe_has_a_row_for_each_object(two):
    pytest.importorskip("pandas", reason="needs pandas")
    table = two.to_pandas()
    assert table[["name", "score", "x1", "y2", "file"]].to_numpy().tolist()[0] == ["dog", 0.75, 1, 7, "a.png"]
    assert table.keypoints[1].tolist() == [[3, 4, 1]]
    assert list(two[:0].to_pandas()) == list(table)
    assert oriented(5, 6, 4, 2, 30).to_pandas().iloc[0, 2:].to_dict() == {
        "centre_x": 5,
        "centre_y": 6,
        "width": 4,
        "height": 2,
        "angle": 30,
    }


def test_supervision_gets_ids_names_and_corners(two):
    pytest.importorskip("supervision", reason="needs supervision")
    converted = two.to_supervision()
    cat = converted[converted.class_id == 1]
    assert (cat.tracker_id.tolist(), cat["class_name"].tolist(), cat["name"]) == ([9], ["cat"], ["Tom"])
    turned = oriented(5, 6, 4, 2, 90).to_supervision()
    np.testing.assert_allclose(turned.xyxy, [[4, 4, 6, 8]], atol=1e-5)
    assert turned["xyxyxyxy"].shape == (1, 4, 2)


@pytest.mark.parametrize("package", ["pandas", "supervision"])
def test_a_missing_package_is_named(two, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ModuleNotFoundError, match=f"pip install {package}"):
        getattr(two, f"to_{package}")()


@pytest.mark.parametrize("form", MASK_FORMS)
def test_masks_of_any_form_convert_to_the_same_pixels(form, expected_masks):
    expected = expected_masks
    if form == "labels":  # the better detection wins a pixel
        expected = expected & (expected.cumsum(0) == 1)
    detections = Predictor(MASK_MODEL, masks=form)(IMAGE)
    results = json.loads(json.dumps(detections.to_coco()))
    np.testing.assert_array_equal([coco_masks.decode(result["segmentation"]) for result in results], expected)
    assert [item["mask"] for item in detections.to_dicts()] == [result["segmentation"] for result in results]
    reference = detections.with_columns({"masks": expected[:, None]}, "bool")
    np.testing.assert_array_equal(detections.plot(IMAGE), reference.plot(IMAGE))
    nothing = detections[:0]
    assert (nothing.to_coco(), nothing.to_json(), nothing.crops(IMAGE)) == ([], "[]", [])
    np.testing.assert_array_equal(nothing.plot(IMAGE), IMAGE)

    pytest.importorskip("supervision", reason="the rest needs supervision")
    np.testing.assert_array_equal(detections.to_supervision().mask, expected)
    assert len(nothing.to_supervision()) == 0


def test_crops_keep_the_form_of_their_image(two, tmp_path):
    Image.fromarray(IMAGE).save(tmp_path / "a.png")
    expected = [IMAGE[2:7, 1:11], IMAGE[50:, 70:]]
    for image in (IMAGE, Image.fromarray(IMAGE), tmp_path / "a.png", (tmp_path / "a.png").read_bytes()):
        np.testing.assert_equal(two.crops(image), expected)
    assert not np.shares_memory(two.crops(IMAGE)[0], IMAGE)
    np.testing.assert_equal(two.crops(IMAGE[:, :, 0])[0], expected[0][:, :, 0])
    np.testing.assert_equal(two.crops(IMAGE.transpose(2, 0, 1) / 255)[0], expected[0].transpose(2, 0, 1) / 255)


def test_an_oriented_crop_is_turned_upright():
    np.testing.assert_equal(oriented(20, 30, 10, 4, 0).crops(IMAGE), [IMAGE[28:32, 15:25]])
    # The box is turned counter-clockwise, so its pixels turn back clockwise.
    np.testing.assert_equal(oriented(20, 30, 10, 4, 90).crops(IMAGE), [np.rot90(IMAGE[25:35, 18:22], -1)])


def test_another_image_is_refused():
    detections = Predictor(MASK_MODEL)(IMAGE)
    for method in (detections.plot, detections.crops):
        with pytest.raises(ValueError, match="the image is 30x80, but the detections are from one of 60x80"):
            method(IMAGE[:30])
