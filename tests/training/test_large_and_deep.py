"""Training on windows of large images, and on deep and multi-band ones."""

import dataclasses
import json

import numpy as np
import onnx
import pytest
import tifffile
import torch
from pycocotools import mask
from support.commands import run
from support.datasets import SPLITS, coco_of, painted, put, written
from support.mosaics import deep_copy
from support.recipe import in_the_fifth_band, in_the_low_bits

import roihead
from roihead.data.labels import read_dataset
from roihead.export import Predictor, load_model
from roihead.structures.annotation import Annotation
from roihead.structures.dataset import Sample
from roihead.training.band_statistics import measure_bands
from roihead.training.band_weights import best_band_mix, weigh_bands
from roihead.training.config import TrainConfig
from roihead.training.crops import Cropper
from roihead.training.prepare import prepare_run

FACTORY = "support.runs:small_detector"
NOISE = np.random.default_rng(0)


def as_floats_with_no_data(rgb):
    values = rgb[:, :, 0] / 99 + NOISE.random((64, 128)) / 99
    return np.where(np.eye(64, 128), -9999, values)


@pytest.mark.parametrize("as_rle", [False, True])
def test_a_crop_has_what_is_left_of_its_objects(as_rle):
    polygons = [[10, 10, 20, 10, 20, 30, 40, 30, 40, 50, 10, 50]]
    rle = mask.merge(mask.frPyObjects(polygons, 99, 99))
    annotations = [
        Annotation("cut", (10, 10, 40, 50), rle if as_rle else polygons, [30, 40, 2]),
        Annotation("sliver", (0, 0, 26, 22)),
        Annotation("outside", (70, 0, 80, 9)),
    ]
    cut, sliver = Cropper(32).crop(Sample("", (99, 99), annotations), 20, 24).annotations
    assert (cut.box, cut.keypoints, cut.is_crowd) == ([0, 10, 16, 30], [6, 20, 2], False)
    assert sliver.is_crowd
    np.testing.assert_array_equal(mask.decode(cut.segmentation), mask.decode(rle)[20:52, 24:56])


def measure_copy(folder, change):
    deep_copy(written(folder / "plain"), folder, change)
    return measure_bands(read_dataset(folder / "train.json").splits["train"])


def test_plain_images_have_no_bands_or_range(tmp_path):
    assert measure_copy(tmp_path, lambda rgb: rgb) is None


@pytest.mark.parametrize(
    ("change", "bands", "value_range"),
    [
        (in_the_low_bits, None, [40_000, 40_240]),
        (in_the_fifth_band, [1, 2, 3, 4, 5], [0, 3840]),
        (as_floats_with_no_data, None, [0, 2.43]),
    ],
)
def test_bands_and_range_are_measured(change, bands, value_range, tmp_path):
    statistics = measure_copy(tmp_path, change)
    assert statistics.bands == bands
    assert statistics.value_range == pytest.approx(value_range, abs=0.01)


@pytest.mark.parametrize(("value", "value_range"), [(7, [7, 1099]), (4000, [900, 4000])])
def test_the_range_holds_an_object_however_rare(value, value_range, tmp_path):
    image = NOISE.integers(900, 1100, (2000, 2000), np.uint16)
    image[1001:1007, 1001:1007] = value
    path = str(tmp_path / "a.tif")
    tifffile.imwrite(path, image)
    sample = Sample(path, image.shape, [Annotation("a", (1001, 1001, 1007, 1007))])
    assert measure_bands([sample]).value_range == pytest.approx(value_range, abs=1)


@pytest.mark.parametrize(
    ("contrasts", "expected"),
    [
        ([0, 0, 0, 0, 1], [0, 0, 0, 0, 1]),
        ([1, 1, 0, 1], [1 / 3, 1 / 3, 0, 1 / 3]),
        ([-1, 0], [1, 0]),  # dark objects stay dark
        ([1, -1, 1], [1 / 3, -1 / 3, 1 / 3]),  # which a mean would partly cancel
    ],
)
def test_the_bands_that_show_the_objects_get_the_weight(contrasts, expected):
    torch.manual_seed(0)
    signs = torch.tensor(contrasts)[:, None, None]
    stripe = torch.tensor([-1.0, 1, 1, -1]).repeat_interleave(16)
    std = torch.rand(len(signs)) + 0.1
    images_and_boxes = []
    for _ in range(4):
        image = torch.where(signs == 0, torch.randn(len(signs), 64, 64), signs * stripe)
        images_and_boxes.append((image * std[:, None, None] + 7, torch.tensor([[16.0, 0, 48, 64]])))
    assert best_band_mix(images_and_boxes, std).tolist() == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("oriented", [False, True])
def test_every_process_starts_from_the_same_mix(oriented, tmp_path):
    deep_copy(written(tmp_path / "plain"), tmp_path, in_the_fifth_band)
    config = TrainConfig(model="timm:test_resnet", weights="none", size=64, oriented=oriented)
    prepared = prepare_run(tmp_path / "train.json", tmp_path / "run", config)
    model = prepared.trainer.model
    first_layer = next(layer for layer in model.backbone.modules() if isinstance(layer, torch.nn.Conv2d))
    assert first_layer.weight.abs().sum((0, 2, 3)).argmax() == 4
    mixes = []
    for rank in (0, 1):
        torch.nn.init.ones_(first_layer.weight)
        weigh_bands(model, dataclasses.replace(prepared.batches, rank=rank, world_size=2))
        mixes.append(first_layer.weight[0, :, 0, 0].tolist())
    assert mixes[0] == mixes[1]
    assert np.divide(mixes[0], np.abs(mixes[0]).sum()) == pytest.approx([0, 0, 0, 0, 1], abs=0.1)


def write_as_one_tall_image(folder, split):
    """Stacks a split's images into one TIFF of five bands."""
    coco = coco_of(SPLITS[split], "masks")
    for annotation in coco["annotations"]:
        top = 64 * annotation["image_id"]
        annotation["image_id"] = 0
        annotation["bbox"][1] += top
        points = np.reshape(annotation["segmentation"], (-1, 2))
        annotation["segmentation"] = [np.add(points, [0, top]).ravel().tolist()]
    put(folder / f"{split}.json", coco | {"images": [{"id": 0, "file_name": f"{split}.tif"}]})
    images = [painted(shapes, [120 + 120 * shape.label for shape in shapes]) for shapes in SPLITS[split].values()]
    tifffile.imwrite(folder / f"{split}.tif", in_the_fifth_band(np.vstack(images)[:, :, None]))


@pytest.mark.full_size
def test_a_run_on_tiles_of_five_bands_learns_and_its_file_says_so(tmp_path):
    for split in SPLITS:
        write_as_one_tall_image(tmp_path, split)
    flags = "--model", FACTORY, "--tile", 64, "--steps", 200, "--lr", 0.005, "--amp", "float32"
    status, output, _ = run("train", tmp_path, *flags, "-o", tmp_path / "run")
    assert status == 0
    assert "bands: 1, 2, 3, 4, 5" in output
    model = tmp_path / "run" / "model.onnx"
    assert roihead.evaluate(model, tmp_path)["ap50"]["segm"] > 0.4
    metadata = json.loads(onnx.load(model).metadata_props[0].value)
    assert (metadata["format"], metadata["tile"], metadata["channels"]) == (2, 64, 5)
    by_path, by_array = Predictor(model)([tmp_path / "val.tif", tifffile.imread(tmp_path / "val.tif")])
    np.testing.assert_equal(dict(by_path), dict(by_array))
    with pytest.raises(ValueError, match="frames are 8-bit RGB"):
        roihead.export.export_onnx(load_model(FACTORY, model.with_name("checkpoint.pth")), model, input="frames")
