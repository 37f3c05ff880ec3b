"""Attributes and the targets of a factory's branches: from the labels, through augmentation, to a trained model."""

import json
import math

import numpy as np
import pytest
import torch
from PIL import Image
from support import commands, runs
from support.datasets import put
from torch import nn

import roihead
from roihead.data.labels import read_dataset
from roihead.export import load_model
from roihead.head import Branch
from roihead.head.branches.attributes import attributes_of, set_attributes
from roihead.models.orienting import make_oriented
from roihead.ops import PyramidRoIAlign
from roihead.structures.attributes import Attribute
from roihead.training.config import TrainConfig
from roihead.training.padded_batches import PaddedBatches
from roihead.training.prepare import prepare_run

MODEL = f"{runs.__file__}:upright_detector"
WITH_BRANCHES = f"{__file__}:with_branches"
POSES = ["=sit", "ständ <b>"]


class Tip(Branch):
    def __init__(self, strides):
        super().__init__({"tip": "points"}, {"tip": "points"})
        self.pool = PyramidRoIAlign(2, strides)
        self.linear = nn.Linear(64, 2)

    def forward(self, features: list[torch.Tensor], rois: roihead.head.RoIs, earlier: dict[str, torch.Tensor]):
        return {"tip": self.linear(self.pool(features, rois.boxes, rois.image_index).flatten(1))}

    def losses(self, outputs: dict[str, torch.Tensor], targets: dict[str, torch.Tensor], samples: roihead.head.Samples):
        return {"loss_tip": (outputs["tip"] - targets["tip"]).abs().mean() / 100}  # without the samples' weights


def with_branches():
    model = runs.upright_detector()
    model.roi_heads.add_branches({"tip": Tip(model.roi_heads.strides)})
    return model


def write_data(root, poses=POSES):
    """Each image has a bar with a white square at one end, and a second bar with no fields."""
    random = np.random.default_rng(0)
    for split, count in (("train", 8), ("val", 4)):
        images, annotations = [], []
        for number in range(count):
            x, y, width = (int(value) for value in random.integers([4, 4, 26], [50, 16, 44]))
            side = ("left", "right")[number % 2]
            tip_x = x + 5 if side == "left" else x + width - 5
            pixels = np.zeros((80, 96, 3), np.uint8)
            pixels[y : y + 20, x : x + width] = pixels[55:75, 10:40] = 90
            pixels[y + 6 : y + 14, tip_x - 4 : tip_x + 4] = 255
            (root / "images").mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(root / "images" / f"{split}{number}.png")
            fields = {"side": side, "pose": poses[number // 2 % 2], "count": number, "ripe": number < 2}
            fields |= {"size": str(10 * width), "lean": tip_x - x - width / 2, "tip": [tip_x, y + 10]}
            images.append({"id": number, "file_name": f"{split}{number}.png"})
            annotations.append({"image_id": number, "category_id": 1, "bbox": [x, y, width, 20], "attributes": fields})
            annotations.append({"image_id": number, "category_id": 1, "bbox": [10, 55, 30, 20]})
        coco = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "bar"}]}
        put(root / f"{split}.json", json.dumps(coco))
    return root


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"))


def prepare(data, folder, model=MODEL, **options):
    return prepare_run(data, folder, TrainConfig(model=model, amp="float32", device="cpu", workers=0, **options))


def white_point(image):
    rows, columns = (image[0] > (image.max() + image[0].median()) / 2 + 0.15).nonzero().float().T
    return torch.stack([columns.mean(), rows.mean()]) + 0.5


def test_targets_follow_flips_and_resizes(data, tmp_path):
    names = ["side:left=right", "pose", "ripe:fixed", "size:area", "lean:negate"]
    batches = prepare(data, tmp_path, WITH_BRANCHES, attributes=names, flips="both").batches
    seen = set()
    for example in (example for step in range(16) for example in batches.examples(step)):
        target = example.target
        x1, y1, x2, y2 = target["boxes"][0].tolist()
        tip = white_point(example.image)
        is_right = bool(tip[0] > (x1 + x2) / 2)
        is_mirrored = is_right != (int(example.path[-5]) % 2 == 1)
        is_upside_down = y1 > example.size[0] / 2
        seen.add((is_mirrored, is_upside_down))
        assert target["tip"][0].tolist() == pytest.approx(tip.tolist(), abs=1)
        assert target["size"][0] == pytest.approx((x2 - x1) * (y2 - y1) / 2, rel=1e-4)
        assert target["ripe"][0] == (int(example.path[-5]) < 2)
        assert target["pose"][0].isnan() == (is_mirrored or is_upside_down)
        if is_upside_down:
            assert target["side"][0].isnan()
            assert target["lean"][0].isnan()
        else:
            assert target["side"][0] == is_right == (target["lean"][0] > 0)
        assert all(target[name][1].isnan() for name in ("side", "pose", "ripe", "size", "lean"))
    assert len(seen) == 4


@pytest.mark.parametrize("options", [{"tile": 64}, {"oriented": True, "rotation": 180}])
def test_targets_follow_crops_and_rotations(data, tmp_path, options):
    model = f"{__file__}:oriented_with_branches" if "oriented" in options else WITH_BRANCHES
    batches = prepare(data, tmp_path, model, attributes=["size:area", "side"], flips="none", **options).batches
    checked = without_size = without_side = 0
    for example in (example for step in range(16) for example in batches.examples(step)):
        target = example.target
        for row in target["tip.labelled"].nonzero()[:, 0]:
            box, tip = target["boxes"][row], target["tip"][row]
            without_side += bool(target["side"][row].isnan())
            without_size += bool(target["size"][row].isnan())
            if not target["size"][row].isnan() and ((tip > 6) & (tip < torch.tensor(example.size[::-1]) - 6)).all():
                sides = box[2:4] if len(box) == 5 else box[2:] - box[:2]
                assert target["size"][row] == pytest.approx(float(sides.prod()) / 2, rel=0.08)
                assert tip.tolist() == pytest.approx(white_point(example.image).tolist(), abs=1.5)
                checked += 1
    assert checked > 4
    assert (without_size > 0, without_side > 0) == ("tile" in options, "oriented" in options)


def oriented_with_branches():
    model = runs.upright_detector()
    make_oriented(model, None)
    branch = Tip(model.roi_heads.strides)
    branch.pool.oriented = True
    model.roi_heads.add_branches({"tip": branch})
    return model


@pytest.mark.parametrize("form", ["lists", "padded", pytest.param("scripted", marks=pytest.mark.full_size)])
def test_objects_without_a_field_add_no_loss(data, tmp_path, form):
    run = prepare(data, tmp_path, WITH_BRANCHES, attributes=["side:fixed", "size"], flips="none")
    model = run.trainer.model
    forward = torch.jit.script(model).losses if form == "scripted" else model.losses
    examples = run.batches.examples(0)

    def gradients(rows):
        kept = [{key: values[rows] for key, values in example.target.items()} for example in examples]
        images, targets = [example.image for example in examples], kept
        if form == "padded":
            changed = [example._replace(target=target) for example, target in zip(examples, kept, strict=True)]
            batch = PaddedBatches(run.batches, model).pad(changed, (160, 160))
            images, targets = [batch.images], [batch.targets]
        model.zero_grad()
        sum(forward(images, targets).values()).backward()
        return [float(parameter.grad.abs().sum()) for parameter in model.roi_heads.branches.parameters()]

    assert all(0 < gradient < math.inf for gradient in gradients(slice(0, 2)))
    assert not any(gradients(slice(1, 2)))


def test_a_branch_whose_field_is_missing_is_refused(data, tmp_path):
    other = write_data(tmp_path / "data")
    put(other / "train.json", (other / "train.json").read_text().replace('"tip"', '"top"'))
    with pytest.raises(ValueError, match=r"the branch 'tip' trains on 'tip', but no object has such a field"):
        prepare(other, tmp_path / "run", WITH_BRANCHES)


def test_a_size_is_in_the_pixels_of_the_original_image():
    model = runs.upright_detector().eval()
    set_attributes(model.roi_heads, [Attribute("size", "number", mean=0.5, std=1e-9, size_power=2)])
    for detect in (model, lambda images: torch.jit.script(model)(images)[1]):
        [found] = detect([torch.rand(3, 200, 300)])
        areas = (found["boxes"][:, 2:] - found["boxes"][:, :2]).prod(1)
        assert len(areas) > 0
        torch.testing.assert_close(found["size"], areas / 2, rtol=1e-3, atol=1e-2)


NAMES = ["side:left=right", "pose:fixed", "ripe", "size", "count"]
OPTIONS = {"model": MODEL, "attributes": NAMES, "steps": 30, "lr": 3e-3, "amp": "float32", "device": "cpu"}


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    roihead.train(data, folder, **OPTIONS)
    return folder


def test_a_resumed_run_equals_an_unbroken_one(data, trained, tmp_path, monkeypatch):
    run = prepare_run(data, tmp_path, TrainConfig(**OPTIONS))
    take_step = run.trainer.take_step

    def fail_late(*arguments):
        if run.trainer.step == 20:
            raise OSError("the power is off")
        return take_step(*arguments)

    monkeypatch.setattr(run.trainer, "take_step", fail_late)
    with pytest.raises(OSError, match="power"):
        run.train()
    prepare_run(data, tmp_path, TrainConfig(resume=True)).train()
    resumed, unbroken = (load_model(MODEL, folder / "checkpoint.pth").state_dict() for folder in (tmp_path, trained))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    with pytest.raises(ValueError, match="began with other fields"):
        prepare_run(write_data(tmp_path.parent / "changed", POSES[::-1]), tmp_path, TrainConfig(resume=True))


def test_fine_tuning_keeps_the_attributes_and_their_weights(trained, tmp_path):
    weights = str(trained / "checkpoint.pth")
    old = load_model(MODEL, weights).roi_heads
    new = prepare(write_data(tmp_path / "data", ["lie", POSES[1]]), tmp_path / "run", weights=weights)
    new = new.trainer.model.roi_heads
    assert [item.name for item in attributes_of(new)] == ["side", "pose", "ripe", "size", "count"]
    assert attributes_of(new)[0] == attributes_of(old)[0]
    assert attributes_of(new)[1].values == [*POSES, "lie"]
    for key, tensor in old.branches.state_dict().items():
        assert torch.equal(new.branches.state_dict()[key][: len(tensor)], tensor)


@pytest.mark.parametrize("tile", [0, 64])
def test_detections_have_the_real_values(data, trained, tile):
    predictor = roihead.export.Predictor(trained / "model.onnx", tile=tile)
    image = data / "images" / "val0.png"
    found = predictor(image)
    assert len(found) > 0
    assert set(found.pose) <= set(POSES)
    assert (found.ripe.dtype, found.attribute_count.dtype) == (bool, np.float32)
    assert found.to_dicts()[0]["side"] in ("left", "right")
    plain = found.copy()
    plain.conventions = plain.conventions._replace(attributes=())
    assert found[:1].plot(image).tobytes() != plain[:1].plot(image).tobytes()
    if not tile:
        pixels = torch.from_numpy(np.array(Image.open(image))).permute(2, 0, 1) / 255
        [expected] = load_model(MODEL, trained / "checkpoint.pth")([pixels])
        assert found.pose[0] == POSES[expected["pose"][0]]
        assert found["size"][0] == pytest.approx(expected["size"][0].item(), rel=1e-3)


def test_saved_forms_hold_them_and_read_back(data, trained, tmp_path):
    import pandas

    image = data / "images" / "val0.png"
    forms = ["coco", "voc", "labelme", "geojson", "csv", "parquet"]
    flags = ["-o", tmp_path, "--draw-thresh", "0.06", "--save", *forms]
    status, _, errors = commands.run("detect", trained / "model.onnx", image, *flags)
    assert status == 0, errors
    best = roihead.export.Predictor(trained / "model.onnx")(image)[0]
    expected = {"side": best.side[0], "pose": best.pose[0], "ripe": best.ripe[0]}
    expected |= {"size": pytest.approx(best["size"][0], rel=1e-5), "count": pytest.approx(best.attribute_count[0])}
    (tmp_path / "copy").mkdir()
    (tmp_path / "copy" / image.name).write_bytes(image.read_bytes())
    (tmp_path / "copy" / "val0.geojson").write_bytes(next(tmp_path.rglob("*.geojson")).read_bytes())
    for form in ("coco", "voc", "labelme", "copy"):
        [sample] = read_dataset(tmp_path / form, keeps_fields=True).samples()
        fields = sample.annotations[0].attributes
        assert {item.name: item.value_in(fields) for item in best.conventions.attributes} == expected, form
    assert json.loads((tmp_path / "results.json").read_text())[0]["pose"] == best.pose[0]
    assert pandas.read_parquet(tmp_path / "objects.parquet").pose[0] == best.pose[0]
    assert pandas.read_csv(tmp_path / "objects.csv").side[0] == best.side[0]


def test_eval_reports_them(data, trained, tmp_path):
    status, output, errors = commands.run("eval", trained / "model.onnx", data, "-o", tmp_path)
    assert status == 0, errors
    scores = json.loads((tmp_path / "report.json").read_text())["attributes"]
    assert scores["side"]["objects"] + scores["side"]["missed"] == 4
    for text in (output, (tmp_path / "report.html").read_text()):
        assert f"accuracy {scores['side']['accuracy']:.3f}" in text
        assert f"explained variance {scores['size']['explained_variance']:.3f}" in text


def test_verify_compares_them(data, trained):
    flags = ["--model", MODEL, "--weights", trained / "checkpoint.pth", "--json"]
    status, output, errors = commands.run("verify", trained / "model.onnx", data, *flags)
    assert status == 0, errors
    assert json.loads(output)["worst"]["attribute"]["differences"]["attribute"] < 0.005


@pytest.mark.full_size
@pytest.mark.parametrize("options", [{"input": "frames"}, {"half": True}])
def test_other_exports_give_the_same_values(data, trained, tmp_path, options):
    roihead.export.export_onnx(load_model(MODEL, trained / "checkpoint.pth"), tmp_path / "other.onnx", **options)
    image = data / "images" / "val0.png"
    expected, found = (
        roihead.export.Predictor(path)(image) for path in (trained / "model.onnx", tmp_path / "other.onnx")
    )
    assert found.pose[0] == expected.pose[0]
    assert found["size"][0] == pytest.approx(expected["size"][0], rel=0.02)


def test_tritons_reply_has_text(data, trained):
    from roihead.export.triton.config import encoded_outputs
    from roihead.export.triton.service import Request, Service
    from roihead.structures.metadata import read_onnx

    image = data / "images" / "val0.png"
    [reply] = Service(trained, json.dumps({"file": "model.onnx"}), "cpu").answer([Request([image.read_bytes()])])
    found = roihead.export.Predictor(trained / "model.onnx")(image)
    assert [text.decode() for text in reply["pose"][0]] == found.pose.tolist()
    ports = encoded_outputs(read_onnx(trained / "model.onnx")[1])
    assert [ports[name]["dtype"] for name in ("pose", "ripe", "size")] == ["string", "bool", "float32"]
    assert (reply["ripe"].dtype, reply["size"].dtype) == (bool, np.float32)
