"""`export --tune`. Each data set is labelled with a model's own detections, so the untuned AP is 1."""

import copy
import functools
import json
import shutil

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from support.commands import run
from support.library_cases import config_of, weights_of
from support.models import small_head
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import roihead
from roihead import rotated
from roihead.data.images import ArrayImage
from roihead.data.training_images import record_training
from roihead.evaluation.evaluator import Evaluator
from roihead.export import Predictor, export_onnx, load_model
from roihead.export.graph.inputs import copy_for_inference, describe, make_export_inputs
from roihead.export.graph.int8 import Calibration
from roihead.export.torch_predictor import TorchPredictor
from roihead.export.tuning import low_rank, variants
from roihead.export.tuning.arithmetic import count_flops
from roihead.export.tuning.data import TuningData
from roihead.export.tuning.options import TuningOptions
from roihead.export.tuning.scoring import Budget
from roihead.export.tuning.search import tune_detector
from roihead.head import BoxLayers, BoxPredictor, CascadeStage, KeypointLayers, MaskLayers, MaskPredictor
from roihead.structures.annotation import Annotation
from roihead.structures.dataset import Sample

SIDE = 64
NAMES = ["background", "cat", "dog"]


class Body(nn.Module):
    def __init__(self):
        super().__init__()
        self.fine = nn.Conv2d(3, 8, 4, 4)
        self.coarse = nn.Conv2d(8, 8, 2, 2)

    def forward(self, images):
        fine = self.fine(images)
        return [fine, self.coarse(fine)]


@torch.no_grad()
def wasteful_detector(rank=8, **options):
    """Returns a model that uses 12 of its 400 proposals, nothing of its finest level, and `rank` of its heads."""
    torch.manual_seed(0)
    model = roihead.build_detector(
        Body(),
        3,
        width=8,
        min_size=SIDE,
        max_size=SIDE,
        anchor_sizes=[8, 16, 24],
        proposals=(400, 400),
        box_head=BoxLayers(8 * 49, 128),
        score_thresh=0.4,
        **options,
    )
    for parameter in model.backbone.fpn.layer_blocks[0].parameters():
        parameter.zero_()
    model.rpn.head.cls_logits.weight.abs_().mul_(100)  # so only the blank level has a logit of 0
    model.rpn.score_thresh = 0.501
    model.rpn.top_per_level = (6, 6)
    for pooler in model.roi_heads.modules():
        if isinstance(pooler, roihead.ops.PyramidRoIAlign):
            pooler.level_areas = [1.0]
    for name, weight in model.roi_heads.named_parameters():
        if "_head." in name and weight.dim() > 1:
            outputs, inputs = weight.flatten(1).shape
            product = torch.randn(outputs, rank) @ torch.randn(rank, inputs) / (rank * inputs) ** 0.5
            weight.copy_(product.view_as(weight))
    predictor = model.roi_heads.box_predictor
    predictor.cls_score.weight.normal_(std=1)
    predictor.cls_score.weight[2] = -predictor.cls_score.weight[1]
    predictor.cls_score.bias[0] = -100
    model.class_names = NAMES
    return model.eval()


def write_split(folder, split, model, count=12, size=(SIDE, SIDE)):
    """Writes random images, and labels them with what the model finds."""
    model = copy_for_inference(model)
    metadata = describe(model, None)
    predictor = TorchPredictor(model, metadata)
    random = np.random.default_rng(list(split.encode()))
    labels = [label for label in range(metadata.num_classes) if label != metadata.background]
    categories = [{"id": label + 1, "name": metadata.name_of(label)} for label in labels]
    coco = {"images": [], "annotations": [], "categories": categories}
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for index in range(count):
        pixels = random.integers(256, size=(*size, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / "images" / f"{split}{index}.png")
        coco["images"].append({"id": index, "file_name": f"{split}{index}.png", "height": size[0], "width": size[1]})
        detections = predictor(ArrayImage(pixels))
        for row, (x1, y1, x2, y2) in enumerate(detections.box_kind.to_upright(detections.boxes).tolist()):
            item = {"id": len(coco["annotations"]) + 1, "image_id": index, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            item["category_id"] = int(detections.labels[row]) + 1
            if detections.is_oriented:
                item["segmentation"] = [rotated.to_corners(detections.boxes[row : row + 1]).ravel().tolist()]
            if "masks" in detections:
                item["segmentation"] = detections.masks[row]
            if "keypoints" in detections:
                item["keypoints"] = (detections.keypoints[row] * [1, 1, 2]).ravel().tolist()
            coco["annotations"].append(item)
    (folder / f"{split}.json").write_text(json.dumps(coco))
    return folder


def edit_labels(path, edit):
    coco = json.loads(path.read_text())
    edit(coco)
    path.write_text(json.dumps(coco))


def search(model, data, **options):
    """Tunes without the slow export. Returns the model, the record and the report."""
    model = copy_for_inference(model)
    options = TuningOptions(data, **options)
    lines = []
    tuning_data = TuningData(options, describe(model, None), data / "m.onnx")
    return *tune_detector(model, tuning_data, options.max_drop, lines.append), "\n".join(lines)


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    folder = write_split(tmp_path_factory.mktemp("tuning"), "val", wasteful_detector())
    return write_split(folder, "train", wasteful_detector())


@pytest.fixture
def data(labelled, tmp_path):
    return shutil.copytree(labelled, tmp_path / "data")


@pytest.fixture(scope="module")
def tuned(labelled, tmp_path_factory):
    path = tmp_path_factory.mktemp("tuned") / "m.onnx"
    status, output, errors = run("export", f"{__file__}:wasteful_detector", "--tune", labelled, "-o", path)
    assert (status, errors) == (0, "roihead: exporting the graph\nroihead: scoring the file\n")
    return path, output


def test_it_drops_what_is_not_needed_and_nothing_else(tuned, labelled):
    path, output = tuned
    metadata = Predictor(path).metadata
    assert 24 <= metadata.max_proposals <= 64
    assert set(metadata.tuning.changes) == {
        f"{metadata.max_proposals} proposals in place of 400",
        "the RPN skips the finest level of 3",
        "RoIAlign skips the finest level",
        "the box head at rank 16",
    }
    ap = roihead.evaluate(path, labelled)["ap"]
    assert ap == metadata.tuning.ap
    assert ap["bbox"] > 0.995
    assert f"The file, in float32: box AP {ap['bbox']:.4f}" in output


def test_the_file_does_not_compute_a_level_that_nothing_reads(tuned):
    names = [tensor.name for tensor in onnx.load(tuned[0]).graph.initializer]
    assert any("fpn.layer_blocks.1" in name for name in names)
    assert not any("fpn.layer_blocks.0" in name or "fpn.inner_blocks.0" in name for name in names)


def test_verify_judges_by_ap_against_the_untuned_source(tuned, labelled, tmp_path):
    command = "verify", tuned[0], "--model", f"{__file__}:wasteful_detector"
    status, output, _ = run(*command, "--data", labelled, "--json")
    report = json.loads(output)
    assert (status, report["settings_from_export"], len(report["tuning"])) == (0, {}, 4)
    assert (report["tolerances"]["share"], report["tolerances"]["ap"]) == (0, 0.007)

    torch.save(wasteful_detector(rank=9).state_dict(), tmp_path / "other.pth")
    status, output, _ = run(*command, "--weights", tmp_path / "other.pth", "--data", labelled)
    assert (status, "the box APs differ" in output) == (1, True)
    assert "judged by AP" in run(*command[:2], labelled / "images" / "val0.png", *command[2:])[2]


def test_a_head_that_needs_its_rank_keeps_it_and_the_callers_model_is_unchanged(tmp_path):
    model = wasteful_detector(rank=128)
    state = copy.deepcopy(model.state_dict())
    _, record, report = search(model, write_split(tmp_path, "val", model), max_drop=0)
    assert "no, the box AP would fall" in report
    assert not any("box head" in change for change in record.changes)
    assert record.ap["bbox"] >= record.source_ap["bbox"]
    assert (model.rpn.max_proposals, model.rpn.levels, "forward" in vars(model.backbone)) == ((400, 400), [], False)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_the_training_split_asks_for_room_and_for_the_finest_level(data):
    def add_many_small_objects(coco):
        small = {"image_id": 0, "category_id": 2}
        coco["annotations"] += [small | {"id": 9000 + x, "bbox": [x, 0, 2, 2]} for x in range(40)]

    edit_labels(data / "train.json", add_many_small_objects)
    model, record, report = search(wasteful_detector(), data)
    assert record.max_objects > 80
    assert 2 * record.max_objects <= model.rpn.max_proposals[1] < 400
    assert "skipped the RPN's levels: the other splits have smaller objects" in report
    assert model.rpn.levels == []


def test_the_mean_does_not_hide_the_loss_of_a_rare_class():
    names = [str(number) for number in range(20)]
    sample = Sample("", (SIDE, SIDE), [Annotation(name, (0, 0, 9, 9)) for name in names])
    found = sample.to_detections(names).with_columns({"scores": np.ones(20, np.float32)})

    def score(detections):
        evaluator = Evaluator(dict(enumerate(names)))
        evaluator.add(sample, detections)
        return evaluator.metrics()

    budget = Budget(score(found), max_drop=0.06)
    assert budget.excess(score(found)) is None
    assert budget.excess(score(found[:19])) == "the box AP of 19 would fall by 1.0000"


def mask_detector():
    return wasteful_detector(mask_head=MaskLayers(8, 48, 2), mask_predictor=MaskPredictor(48, 3, 4))


def test_a_branch_without_labels_is_left_alone(labelled):
    model, record, report = search(mask_detector(), labelled)
    assert "skipped the mask head: too few masks" in report
    assert list(record.ap) == ["bbox"]
    assert model.roi_heads.mask_roi_pool.levels == (0, 1)
    assert model.roi_heads.mask_head.state_dict().keys() == mask_detector().roi_heads.mask_head.state_dict().keys()


def cascade_detector():
    torch.manual_seed(0)
    stage = CascadeStage(BoxLayers(8 * 49, 32), BoxPredictor(32, 3, class_agnostic=True), 0.6, (20, 20, 10, 10))
    model = wasteful_detector(cascade=[stage])
    model.roi_heads.score_thresh = 0.3
    return model


def tiled_detector():
    model = wasteful_detector()
    model.transform.tile = SIDE
    return model


@pytest.mark.parametrize(
    ("factory", "size", "types"),
    [
        (functools.partial(wasteful_detector, oriented=True), SIDE, ["bbox"]),
        (cascade_detector, SIDE, ["bbox"]),
        (tiled_detector, 3 * SIDE, ["bbox"]),
        pytest.param(mask_detector, SIDE, ["bbox", "segm"], marks=pytest.mark.full_size),
        pytest.param(
            lambda: wasteful_detector(num_keypoints=2, keypoint_head=KeypointLayers(8, 48, 2)),
            SIDE,
            ["bbox", "keypoints"],
            marks=pytest.mark.full_size,
        ),
    ],
    ids=["oriented", "cascade", "tiles", "masks", "keypoints"],
)
def test_other_kinds_of_model(factory, size, types, tmp_path):
    model = factory()
    write_split(tmp_path, "val", model, count=14 if size == SIDE else 2, size=(size, size))
    tuned_model, record, _ = search(model, tmp_path)
    assert list(record.ap) == types
    assert all(record.ap[name] >= record.source_ap[name] - 0.005 for name in types)
    heads = {"bbox": "box", "segm": "mask", "keypoints": "keypoint"}
    assert f"the {heads[types[-1]]} head at rank 16" in record.changes
    assert tuned_model.rpn.max_proposals[1] < 200


@pytest.mark.full_size
@pytest.mark.parametrize("name", ["detectron2_c4", "detectron2_rotated", "mmdetection_cascade", "mmdetection_hrnet"])
def test_other_libraries_models(name, tmp_path):
    torch.save(weights_of(name), tmp_path / "weights.pth")
    model = load_model(str(config_of(name)), str(tmp_path / "weights.pth"))
    data = write_split(tmp_path / "data", "val", model)
    _, record, report = search(model, data, max_drop=0.1, class_map="order")
    print(report)
    assert all(record.ap[name] >= ap - 0.1 for name, ap in record.source_ap.items())
    assert "GFLOP" in report


@pytest.mark.full_size
def test_the_recorded_ap_is_that_of_the_quantised_file(labelled, tmp_path):
    path = tmp_path / "m.onnx"
    with pytest.warns(UserWarning, match="--int8 costs another"):  # any change costs AP on a model's own detections
        export_onnx(wasteful_detector(), path, tune=labelled, int8=labelled / "images", half=True)
    assert Predictor(path).metadata.tuning.ap == roihead.evaluate(path, labelled)["ap"]


def test_it_never_judges_by_training_images(data):
    for index in range(4):
        shutil.copy(data / "images" / f"train{index}.png", data / "images" / f"val{index}.png")
    with (
        pytest.warns(UserWarning, match="4 of the images are training"),
        pytest.raises(ValueError, match="in 8 images"),
    ):
        search(wasteful_detector(), data)

    model = wasteful_detector()
    model.trained_on = record_training([Sample(str(path), (SIDE, SIDE), []) for path in data.glob("images/*")])
    with pytest.raises(ValueError, match="trained on all"):
        export_onnx(model, data / "m.onnx", tune=data, digests=False)
    with pytest.raises(ValueError, match="trained on all"):
        search(model, data, split="all")
    (data / "val.json").unlink()
    with pytest.raises(ValueError, match="no validation split"):
        search(wasteful_detector(), data)


def keep_few_objects(coco):
    coco["annotations"] = coco["annotations"][::2]


def relabel_as_cats(coco):
    for item in coco["annotations"]:
        item["category_id"] = 2


def move_the_boxes(coco):
    for item in coco["annotations"]:
        item["bbox"] = [0, 0, 2, 2]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (keep_few_objects, "too little to tune by"),
        (relabel_as_cats, "objects of dog, but none to validate on.*--class-map 'dog='"),
        (move_the_boxes, "box AP on the validation images is 0.0000"),
    ],
)
def test_data_that_cannot_show_a_loss_is_refused(data, edit, message):
    edit_labels(data / "val.json", edit)
    with pytest.raises(ValueError, match=message):
        export_onnx(wasteful_detector(), data / "m.onnx", tune=data)
    assert not (data / "m.onnx").exists()


def test_a_class_may_be_given_up(data):
    edit_labels(data / "val.json", relabel_as_cats)
    with pytest.warns(UserWarning, match="no objects of dog"):
        search(wasteful_detector(), data, class_map={"dog": ""})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tune DATA --max-drop 0.5", "half a point is 0.005"),
        ("--tune DATA --max-drop inf", "from 0 to 0.1"),
        ("--max-drop 0.01", "--max-drop is for the labels of --tune"),
        ("--tune DATA --split train", "training images"),
        ("--tune DATA --torchscript", "none of the flags"),
        ("--tune DATA --head-only", "whole detector"),
        ("--tune DATA --input frames --size 32", "only frames of 32x32"),
        ("--tune DATA --classes red,white", "--class-map"),
    ],
)
def test_bad_flags(labelled, tmp_path, flags, message):
    words = [labelled if word == "DATA" else word for word in flags.split()]
    status, output, errors = run("export", f"{__file__}:wasteful_detector", *words, "-o", tmp_path / "m.onnx")
    assert (status, output) == (1, "")
    assert message in errors


@pytest.mark.parametrize(
    "options", [{"tune": ".", "max_drop": float("nan")}, {"tune": ".", "max_drop": -1}, {"max_drop": 0}]
)
def test_bad_drops_in_python(options, tmp_path):
    with pytest.raises(ValueError, match=r"max.drop"):
        export_onnx(small_head(), tmp_path / "m.onnx", **options)


@pytest.mark.parametrize("seed", range(4))
@torch.no_grad()
def test_factors_are_exact_on_inputs_of_a_low_rank(seed):
    torch.manual_seed(seed)
    layer = nn.Conv2d(20, 40, 2, stride=1 + seed % 2, padding=seed // 2, dilation=1 + seed // 2, bias=seed > 0)
    inputs = nn.functional.conv2d(torch.randn(6, 4, 7, 7), torch.randn(20, 4, 1, 1))  # each patch has 16 freedoms
    responses = low_rank.Responses(layer)
    responses.add(layer(inputs[:4]))
    torch.testing.assert_close(responses.factorise(16)(inputs[4:]), layer(inputs[4:]), rtol=0, atol=1e-3)


def test_the_arithmetic_is_what_torch_counts_less_the_unread_level():
    model = copy_for_inference(wasteful_detector()).requires_grad_(False)
    view = np.random.default_rng(0).integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8)
    with FlopCounterMode(display=False) as counter:
        model([torch.from_numpy(view).permute(2, 0, 1) / 255])
    assert count_flops(model, view).total() == counter.get_total_flops()

    levels = [variants.RpnLevel(index, 3) for index in range(3)]
    pooler = model.roi_heads.box_roi_pool
    changes = variants.fewer_rpn_levels(levels, 1), variants.fewer_pooled_levels(model, [pooler], 1)
    multiplies_per_cell = 8 * 8 + 9 * 8 * 8 + 9 * 8 * 8 + 8 * 15  # two layers of the FPN, and three of the RPN
    saved = 2 * multiplies_per_cell * (SIDE // 4) ** 2
    assert count_flops(variants.make_variant(model, changes), view).total() == counter.get_total_flops() - saved


def test_a_tiled_model_is_calibrated_on_tiles(tmp_path):
    scene = np.random.default_rng(0).integers(256, size=(SIDE, 2 * SIDE, 3), dtype=np.uint8)
    Image.fromarray(scene).save(tmp_path / "scene.png")
    model = tiled_detector()
    metadata = describe(model, None)
    calibration = Calibration(tmp_path, model, metadata, make_export_inputs(model, metadata, 1, None, False, ()), None)
    tiles = [feed["images"][0].transpose(1, 2, 0) for feed in iter(calibration.get_next, None)]
    np.testing.assert_allclose(np.hstack(tiles), scene / 255, atol=1e-6)
