"""Our AP against pycocotools', on random cases with crowds, ties and more than 100 detections."""

import copy

import numpy as np
import pytest
from pycocotools import mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from support.datasets import put

from roihead.data.coco import CocoFile
from roihead.evaluation.metrics import Scores, match, mistakes
from roihead.structures.annotations import KINDS, Object
from roihead.structures.masks import CroppedMask, decode, encode


def random_case(seed):
    random, truth, found = np.random.default_rng(seed), [], []

    def row(box, points, **more):
        x, y, width, height = box.tolist()
        outline = [[x, y, x + width, y, x + width / 2, y + height, x, y + height]]
        return {"bbox": box.tolist(), "segmentation": outline, "keypoints": points.ravel().tolist()} | more

    for image, count in enumerate((70, 0, 9, 1)):
        for _ in range(count):
            box, ids = random.integers([0, 0, 4, 4], [50, 50, 30, 30]), {"image_id": image}
            ids["category_id"] = int(random.choice(3, p=[0.8, 0.1, 0.1]))
            points = np.c_[box[:2] + random.random((17, 2)) * box[2:], random.random(17) < random.choice([0, 0.7, 1])]
            more = {"id": len(truth) + 1, "iscrowd": int(random.random() < 0.1), "area": float(box[2] * box[3] * 0.7)}
            truth.append(row(box, points, **ids, **more, num_keypoints=int(points[:, 2].sum())))
            for _ in range(random.integers(6)):
                ids = ids if random.random() < 0.9 else {"image_id": int(random.integers(4)), "category_id": 3}
                moved = row(box + random.integers(-2, 3, 4), points + random.normal(0, 1, points.shape), **ids)
                shape = mask.merge(mask.frPyObjects(moved["segmentation"], 90, 90))
                found.append(moved | {"score": round(random.random(), 2), "segmentation": shape})
    images = [{"id": i, "file_name": f"{i}.png", "height": 90, "width": 90} for i in range(4)]
    categories = [{"id": i, "name": str(i)} for i in range(4)]
    return {"info": {}, "images": images, "annotations": truth, "categories": categories}, found


@pytest.mark.parametrize("seed", range(5))
def test_every_kind_equals_pycocotools(seed, tmp_path, monkeypatch):
    monkeypatch.setattr("roihead.evaluation.metrics._MAX_PAIRS", 999)
    stored, found = random_case(seed)
    put(tmp_path / "a.json", stored)
    ours = CocoFile(tmp_path / "a.json").average_precision(found, range(4))
    for kind, name in KINDS.items():
        truth = COCO(tmp_path / "a.json")
        evaluation = COCOeval(truth, truth.loadRes(copy.deepcopy(found)), kind)
        evaluation.params.maxDets = [999]
        evaluation.evaluate(), evaluation.accumulate()
        precision = evaluation.eval["precision"][:, :, :, 0]
        assert 0.01 < ours[name] == pytest.approx(precision[precision >= 0].mean(), abs=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_masks_score_the_same_in_the_far_corner_of_an_image_of_more_than_32_bits_of_pixels(seed):
    stored, found = random_case(seed)

    def hits(side):
        def moved(runs):
            inside, top, left = decode(runs)
            return encode(CroppedMask(inside, top + side - 90, left + side - 90), (side, side))

        objects = [
            Object(
                "a", (0, 0, 1, 1), [np.add(row["segmentation"][0], side - 90).tolist()], is_crowd=bool(row["iscrowd"])
            )
            for row in stored["annotations"]
        ]
        objects[::2] = [item._replace(shape=item.run_lengths((side, side))) for item in objects[::2]]
        rows = [row | {"category_name": "a", "segmentation": moved(row["segmentation"])} for row in found]
        return match(objects, rows, (side, side), ["segm"])["segm", "a"].hits

    near = hits(90)
    assert set(near.flat) == {-1, 0, 1}
    np.testing.assert_array_equal(hits(100_000), near)


def test_the_best_f1_and_the_mistakes_worked_by_hand():
    """Of three objects, the detections find one, none, one, and then none twice."""
    objects = [Object("a", (x, 0, x + 9, 9)) for x in (0, 20, 40)]
    places = {0.9: 0, 0.8: 70, 0.7: 20, 0.6: 80, 0.5: 0}
    rows = [{"category_name": "a", "score": score, "bbox": [x, 0, 9, 9]} for score, x in places.items()]
    matched = match(objects, rows, (9, 99), ["bbox"])
    expected = {"threshold": 0.7, "f1": 2 / 3, "precision": 2 / 3, "recall": 2 / 3}
    assert Scores([matched]).best_f1() == pytest.approx(expected)
    assert (mistakes(matched, 0.7), mistakes(matched, 0.0)) == ((1, 1), (1, 3))
