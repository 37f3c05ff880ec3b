"""Our AP against pycocotools', on random cases with crowds, ties and more than 100 detections."""

import copy

import numpy as np
import pytest
from pycocotools import mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from support.datasets import detections_of, put

from roihead import rotated
from roihead.data.labels.coco_file import CocoFile
from roihead.evaluation.errors import confusion_matrix, count_confusions, count_errors, count_mistakes
from roihead.evaluation.evaluator import Evaluator
from roihead.structures.annotation import IOU_TYPES, Annotation
from roihead.structures.dataset import Sample
from roihead.structures.masks import CroppedMask, decode_rle, encode_rle

SIDE = 90


def coco_shapes(box, points):
    x, y, width, height = box.tolist()
    outline = [[x, y, x + width, y, x + width / 2, y + height, x, y + height]]
    return {"bbox": box.tolist(), "segmentation": outline, "keypoints": points.ravel().tolist()}


def random_case(seed, scale=1):
    """Returns the contents of a COCO file, and results for it."""
    random = np.random.default_rng(seed)
    side = SIDE * scale
    annotations = []
    results = []
    for image, count in enumerate((70, 0, 9, 1)):
        for _ in range(count):
            box = random.integers([0, 0, 4, 4], [50, 50, 30, 30]) * scale
            ids = {"image_id": image, "category_id": int(random.choice(3, p=[0.8, 0.1, 0.1]))}
            points = np.c_[box[:2] + random.random((17, 2)) * box[2:], random.random(17) < random.choice([0, 0.7, 1])]
            details = {
                "id": len(annotations) + 1,
                "iscrowd": int(random.random() < 0.1),
                "area": float(box[2] * box[3] * 0.7),
                "num_keypoints": int(points[:, 2].sum()),
            }
            annotations.append(coco_shapes(box, points) | ids | details)
            for _ in range(random.integers(6)):
                if random.random() >= 0.9:
                    ids = {"image_id": int(random.integers(4)), "category_id": 3}
                moved = coco_shapes(
                    box + random.integers(-2, 3, 4) * scale, points + random.normal(0, scale, points.shape)
                )
                rle = mask.merge(mask.frPyObjects(moved["segmentation"], side, side))
                results.append(moved | ids | {"score": round(random.random(), 2), "segmentation": rle})
    images = [{"id": i, "file_name": f"{i}.png", "height": side, "width": side} for i in range(4)]
    categories = [{"id": i, "name": str(i)} for i in range(4)]
    return {"info": {}, "images": images, "annotations": annotations, "categories": categories}, results


def metrics_of(stored, results, folder):
    put(folder / "a.json", stored)
    coco = CocoFile(folder / "a.json")
    evaluator = Evaluator(dict(coco.categories), list(IOU_TYPES))
    for image in coco.images:
        image_results = [result for result in results if result["image_id"] == image.id]
        evaluator.add(Sample(image.file_name, image.size, coco.annotations(image)), detections_of(image_results))
    return evaluator.metrics()


def coco_evaluation(folder, results, iou_type):
    truth = COCO(folder / "a.json")
    evaluation = COCOeval(truth, truth.loadRes(copy.deepcopy(results)), iou_type)
    evaluation.params.maxDets = [999]
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation


@pytest.mark.parametrize("seed", range(5))
def test_every_kind_equals_pycocotools(seed, tmp_path, monkeypatch):
    monkeypatch.setattr("roihead.evaluation.overlaps._MAX_PAIRS", 20)
    stored, results = random_case(seed)
    metrics = metrics_of(stored, results, tmp_path)
    aps = metrics.ap()

    for iou_type in IOU_TYPES:
        evaluation = coco_evaluation(tmp_path, results, iou_type)
        precision = evaluation.eval["precision"][:, :, :, 0]
        assert aps[iou_type] > 0.01
        assert aps[iou_type] == pytest.approx(precision[precision >= 0].mean(), abs=1e-9)

        images = [image for image in evaluation.evalImgs if image and image["aRng"] == evaluation.params.areaRng[0]]
        for threshold in (0, 0.3, 0.77):
            kept = [(np.array(image["dtScores"]) >= threshold) & ~image["dtIgnore"][0].astype(bool) for image in images]
            matched = np.concatenate(
                [image["dtMatches"][0][rows] > 0 for image, rows in zip(images, kept, strict=True)]
            )
            objects = sum(np.count_nonzero(image["gtIgnore"] == 0) for image in images)
            assert count_errors(metrics.matches[iou_type], threshold)["correct"] == matched.sum()
            assert count_mistakes(metrics.matches[iou_type], threshold) == (objects - matched.sum(), (~matched).sum())


@pytest.mark.parametrize("seed", range(2))
def test_the_aps_by_size_equal_pycocotools(seed, tmp_path):
    stored, results = random_case(seed, scale=5)
    metrics = metrics_of(stored, results, tmp_path)
    for iou_type, key in (("bbox", "bbox"), ("segm", "segmentation"), ("keypoints", "keypoints")):
        # pycocotools takes a result's area from its box if it has one, so each kind gets only its own shape.
        shapes = [{name: result[name] for name in ("image_id", "category_id", "score", key)} for result in results]
        evaluation = coco_evaluation(tmp_path, shapes, iou_type)
        for index, size in list(enumerate(evaluation.params.areaRngLbl))[1:]:
            precision = evaluation.eval["precision"][:, :, :, index]
            assert metrics.size_ap(size)[iou_type] == pytest.approx(precision[precision >= 0].mean(), abs=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_the_confusion_matrix_counts_each_object_and_each_detection_once(seed, tmp_path):
    thresholds = [0, 0.25, 0.5, 0.9, 1]
    for matches in metrics_of(*random_case(seed), tmp_path).matches.values():
        names = [*matches.class_names, None]
        matrices = confusion_matrix(matches, np.arange(len(names) - 1), thresholds)
        assert matrices.min() == 0
        for threshold, matrix in zip(thresholds, matrices.transpose(2, 0, 1), strict=True):
            counts = count_errors(matches, threshold)
            missed, wrong = count_mistakes(matches, threshold)
            assert matrix.trace() == counts["correct"]
            assert matrix[:-1].sum() == counts["correct"] + missed
            assert matrix[:, :-1].sum() == counts["correct"] + wrong
            cells = {(names[row], names[column]): matrix[row, column] for row, column in np.argwhere(matrix)}
            assert cells == count_confusions(matches, threshold)


@pytest.mark.parametrize("seed", range(3))
def test_masks_score_the_same_in_the_far_corner_of_an_image_of_more_than_32_bits_of_pixels(seed):
    stored, results = random_case(seed)

    def outcomes_in_corner(side):
        size = side, side
        offset = side - SIDE
        annotations = []
        for index, record in enumerate(stored["annotations"]):
            polygon = np.add(record["segmentation"][0], offset).tolist()
            annotation = Annotation("a", (0, 0, 1, 1), [polygon], is_crowd=bool(record["iscrowd"]))
            if index % 2 == 0:
                annotation = annotation._replace(segmentation=annotation.to_rle(size))
            annotations.append(annotation)
        moved = []
        for result in results:
            pixels, top, left = decode_rle(result["segmentation"])
            rle = encode_rle(CroppedMask(pixels, top + offset, left + offset), size)
            moved.append(result | {"category_id": 1, "segmentation": rle})
        evaluator = Evaluator({1: "a"}, ["segm"])
        evaluator.add(Sample("a.png", size, annotations), detections_of(moved))
        return evaluator.matches[0]["segm"].outcomes

    expected = outcomes_in_corner(SIDE)
    assert set(expected.flat) == {-1, 0, 1}
    np.testing.assert_array_equal(outcomes_in_corner(100_000), expected)


def test_the_best_f1_and_the_mistakes_worked_by_hand():
    """Of three objects, the detections find one, none, one, and then none twice."""
    annotations = [Annotation("a", (x, 0, x + 9, 9)) for x in (0, 20, 40)]
    x_by_score = {0.9: 0, 0.8: 70, 0.7: 20, 0.6: 80, 0.5: 0}
    results = [{"category_id": 1, "score": score, "bbox": [x, 0, 9, 9]} for score, x in x_by_score.items()]
    evaluator = Evaluator({1: "a"})
    evaluator.add(Sample("a.png", (9, 99), annotations), detections_of(results))
    expected = {"threshold": 0.7, "f1": 2 / 3, "precision": 2 / 3, "recall": 2 / 3}
    assert evaluator.metrics().best_f1()._asdict() == pytest.approx(expected)
    assert count_mistakes(evaluator.matches[0]["bbox"], 0.7) == (1, 1)
    assert count_mistakes(evaluator.matches[0]["bbox"], 0.0) == (1, 3)


@pytest.mark.parametrize("oriented", [False, True])
def test_an_object_is_compared_with_few_others_however_many_there_are(oriented, monkeypatch):
    pairs = []
    module, name = (rotated, "box_iou") if oriented else (mask, "iou")
    iou = getattr(module, name)
    monkeypatch.setattr(module, name, lambda a, b, crowds: pairs.append(len(a) * len(b)) or iou(a, b, crowds))
    corners = [(20 * x, 20 * y) for x in range(60) for y in range(50)]
    annotations = [Annotation("a", (x, y, x + 10, y + 10)) for x, y in corners]
    results = [{"category_id": 1, "score": 0.9, "bbox": [x + 1, y, 10, 10]} for x, y in corners]
    evaluator = Evaluator({1: "a"}, oriented=oriented)
    evaluator.add(Sample("a.png", (1000, 1200), annotations), detections_of(results))
    assert evaluator.metrics().ap() == {"bbox": pytest.approx(0.7)}  # each IoU is 9 / 11
    assert sum(pairs) < 200 * len(corners)
