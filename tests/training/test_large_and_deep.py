"""Training on windows of large images, and on deep and multi-band ones."""

import dataclasses
import json
from unittest import mock

import numpy as np
import onnx
import pytest
import tifffile
import torch
from pycocotools import mask
from support.commands import run
from support.datasets import SPLITS, coco_of, painted, put, written
from support.mosaics import deep_copy

import roihead
from roihead.data.labels import read_labels
from roihead.export import Predictor, load_model
from roihead.structures.annotations import Example, Object
from roihead.training.band_statistics import measure_bands, telling_mix, weigh_bands
from roihead.training.crops import Crops

NOISE = np.random.default_rng(0)


def in_the_low_bits(rgb):
    return rgb[:, :, 0].astype(np.uint16) + 40_000


def in_the_fifth_band(rgb):
    return np.dstack([NOISE.integers(900, 1100, (*rgb.shape[:2], 4)), rgb[:, :, 0] * 16.0]).astype(np.uint16)


@pytest.mark.parametrize("as_runs", [False, True])
def test_a_window_has_what_is_left_of_its_objects(as_runs):
    ell = [[10, 10, 20, 10, 20, 30, 40, 30, 40, 50, 10, 50]]
    whole = mask.merge(mask.frPyObjects(ell, 99, 99))
    objects = [Object("a", (10, 10, 40, 50), whole if as_runs else ell, [30, 40, 2]), Object("b", (0, 0, 26, 22))]
    cut, scrap = Crops(32)(Example("", (99, 99), [*objects, Object("c", (70, 0, 80, 9))]), 20, 24).objects
    assert (cut.box, cut.keypoints, cut.is_crowd, scrap.is_crowd) == ([0, 10, 16, 30], [6, 20, 2], False, True)
    np.testing.assert_array_equal(mask.decode(cut.shape), mask.decode(whole)[20:52, 24:56])


@pytest.mark.parametrize(
    ("change", "bands", "limits"),
    [
        (lambda rgb: rgb, None, None),
        (in_the_low_bits, None, [40_000, 40_240]),
        (in_the_fifth_band, [1, 2, 3, 4, 5], [0, 3840]),
        (
            lambda rgb: np.where(np.eye(64, 128), -9999, rgb[:, :, 0] / 99 + NOISE.random((64, 128)) / 99),
            None,
            [0, 2.43],
        ),
    ],
)
def test_bands_and_range_are_measured(change, bands, limits, tmp_path):
    deep_copy(written(tmp_path / "plain"), tmp_path, change)
    measured = measure_bands(read_labels(tmp_path / "train.json").splits["train"], None, None)
    assert (measured.get("bands"), measured.get("value_range")) == (bands, limits and pytest.approx(limits, abs=0.01))


@pytest.mark.parametrize("value", [7, 4000])
def test_the_range_holds_an_object_however_rare(value, tmp_path):
    image = NOISE.integers(900, 1100, (2000, 2000), np.uint16)
    image[1001:1007, 1001:1007] = value
    tifffile.imwrite(path := str(tmp_path / "a.tif"), image)
    example = Example(path, image.shape, [Object("a", (1001, 1001, 1007, 1007))])
    assert measure_bands([example], None, None)["value_range"] == pytest.approx(
        [min(value, 900), max(value, 1099)], abs=1
    )


@pytest.mark.parametrize(
    ("contrasts", "expected"),
    [
        ([0, 0, 0, 0, 1], [0, 0, 0, 0, 1]),
        ([1, 1, 0, 1], [1 / 3, 1 / 3, 0, 1 / 3]),
        ([-1, 0], [1, 0]),  # dark objects stay dark
        ([1, -1, 1], [1 / 3, -1 / 3, 1 / 3]),  # which a mean would partly cancel
    ],
)
@pytest.mark.parametrize("box", [[16, 0, 48, 64], [32, 32, 64, 32, 90]])
def test_the_bands_that_show_the_objects_get_the_weight(contrasts, expected, box):
    torch.manual_seed(0)
    signs, stripe = torch.tensor(contrasts)[:, None, None], torch.tensor([-1.0, 1, 1, -1]).repeat_interleave(16)
    spreads = torch.rand(len(signs)) + 0.1
    images = [torch.where(signs == 0, torch.randn(len(signs), 64, 64), signs * stripe) for _ in range(4)]
    mix = telling_mix([(image * spreads[:, None, None] + 7, torch.tensor([box]).float()) for image in images], spreads)
    assert mix.tolist() == pytest.approx(expected, abs=0.02)


def test_every_process_starts_from_the_same_mix(tmp_path):
    deep_copy(written(tmp_path / "plain"), tmp_path, in_the_fifth_band)
    with mock.patch("roihead.training.job.weigh_bands", side_effect=KeyError) as call, pytest.raises(KeyError):
        roihead.train(tmp_path / "train.json", tmp_path / "run", model="timm:test_resnet", weights="none", size=64)
    model, batches = call.call_args.args
    layer, starts = next(x for x in model.backbone.modules() if isinstance(x, torch.nn.Conv2d)), []
    for rank in (0, 1):
        torch.nn.init.ones_(layer.weight)
        weigh_bands(model, dataclasses.replace(batches, rank=rank, ranks=2))
        starts.append(layer.weight[0, :, 0, 0].tolist())
    assert (starts[0], np.argmax(starts[0])) == (starts[1], 4)


def test_a_run_on_tiles_of_five_bands_learns_and_its_file_says_so(tmp_path):
    for split, own in SPLITS.items():
        stored, shapes = coco_of(own, "masks"), list(own.values())
        for row in stored["annotations"]:
            top, row["image_id"] = 64 * row["image_id"], 0
            row["bbox"][1] += top
            row["segmentation"] = [
                np.add(row["segmentation"][0], np.resize([0, top], len(row["segmentation"][0]))).tolist()
            ]
        put(tmp_path / f"{split}.json", stored | {"images": [{"id": 0, "file_name": f"{split}.tif"}]})
        grey = np.vstack([painted(own, [120 + 120 * shape.label for shape in own]) for own in shapes])
        tifffile.imwrite(tmp_path / f"{split}.tif", in_the_fifth_band(grey[:, :, None]))
    flags = "--model", "support.runs:small_detector", "--tile", 64, "--steps", 200, "--lr", 0.005
    status, output, _ = run("train", tmp_path, *flags, "-o", tmp_path / "run")
    assert (status, "bands: 1, 2, 3, 4, 5" in output) == (0, True)
    model = tmp_path / "run" / "model.onnx"
    assert roihead.evaluate(model, tmp_path)["ap50"]["segm"] > 0.4
    metadata = json.loads(onnx.load(model).metadata_props[0].value)
    assert (metadata["format"], metadata["tile"], metadata["channels"]) == (2, 64, 5)
    by_path, by_array = Predictor(model)([tmp_path / "val.tif", tifffile.imread(tmp_path / "val.tif")])
    np.testing.assert_equal(by_path, by_array)
    with pytest.raises(ValueError, match="frames are 8-bit RGB"):
        roihead.export.export_onnx(load_model(flags[1], model.with_name("checkpoint.pth")), model, input="frames")


@pytest.mark.full_size
@pytest.mark.parametrize("change", [in_the_low_bits, in_the_fifth_band])
def test_nuclei_that_show_only_in_depth_or_in_one_band(change, shared, tmp_path):
    deep_copy(shared / "data" / "nuclei", tmp_path, change)
    roihead.train(tmp_path, tmp_path / "run", model="timm:resnet18.a1_in1k", steps=250, size=256)
    print(scores := roihead.evaluate(tmp_path / "run" / "model.onnx", tmp_path)["ap"])
    assert min(scores.values()) > 0.45
