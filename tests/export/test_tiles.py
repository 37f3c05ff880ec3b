"""Tiles and their merge: with a detector that is never wrong, and with the trained one on a mosaic."""

import json

import numpy as np
import pytest
import tifffile
import torch
from support.commands import assert_succeeded, python, run
from support.mosaics import deep_copy, mosaic

import roihead
from roihead.export import Predictor
from roihead.inference.tiles import Grid, detect_in_tiles, finished
from roihead.structures.masks import decode

KINDS = {"boxes": "boxes", "masks": "masks", "keypoints": "points"}


def exact(tiles):
    """Each value of the first band is an object. Its keypoint is its left end, and is surer at a lower last band."""
    results = []
    for tile in tiles:
        rows = []
        for value in np.setdiff1d(tile[:, :, 0], [0]):
            ys, xs = (tile[:, :, 0] == value).nonzero()
            box = [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]
            y, x = ((box[i] + (np.arange(28) + 0.5) / 28 * (box[i + 2] - box[i])).astype(int) for i in (1, 0))
            rows.append((box, 0.9, 1, [tile[y][:, x, 0] == value], [[box[0], 0, 1]], [-tile[0, box[0], -1]]))
        shapes = {
            "boxes": [4],
            "scores": [],
            "labels": [],
            "masks": [1, 28, 28],
            "keypoints": [1, 3],
            "keypoints_scores": [1],
        }
        results.append(
            {
                name: np.float32([row[i] for row in rows]).reshape(-1, *shape)
                for i, (name, shape) in enumerate(shapes.items())
            }
        )
    return results


def discs(seed, size, radii, count):
    """They may touch, but do not overlap."""
    random, image, (ys, xs) = np.random.default_rng(seed), np.zeros(size, np.int32), np.indices(size)
    for _ in range(count):
        radius = random.integers(*radii)
        y, x = random.integers(radius, np.subtract(size, radius))
        if not image[inside := (ys - y) ** 2 + (xs - x) ** 2 < radius**2].any():
            image[inside] = image.max() + 1
    return np.dstack([image, xs])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("radii", "overlap"), [((3, 8), 20), ((3, 8), 0.7), ((15, 60), 16), ((70, 110), 16)])
def test_each_object_comes_once_and_whole(radii, overlap, seed):
    image = discs(seed, (250, 333), radii, 300)
    grid = Grid(image.shape, 96, overlap)
    found = finished(detect_in_tiles(image, grid, exact, KINDS, 3), grid.size, KINDS, True, "rle")
    [expected] = exact([image])
    assert sorted(found["boxes"].tolist()) == sorted(expected["boxes"].tolist())
    np.testing.assert_array_equal(found["keypoints"][:, 0, 0], found["boxes"][:, 0])
    for box, shape in zip(found["boxes"].astype(int), found["masks"], strict=True):
        part, inside = decode(shape).overlap(0, 0, painted := np.zeros(grid.size, bool))
        part[...] = inside
        true = image[:, :, 0] == image[(box[1] + box[3]) // 2, (box[0] + box[2]) // 2, 0]
        assert (painted & true).sum() / (painted | true).sum() > 0.9


@pytest.mark.parametrize(
    ("first", "scores", "expected"),
    [
        ([30, 10, 56, 30], [0.9, 0.3], [30, 10, 56, 30]),  # the first tile is sure that it ends there
        ([30, 10, 56, 30], [0.3, 0.9], [30, 10, 66, 30]),
        ([30, 10, 62, 30], [0.9, 0.3], [30, 10, 66, 30]),  # which may be where the tile cuts it
    ],
)
def test_a_doubtful_part_does_not_spoil_an_object_that_is_seen_whole(first, scores, expected):
    """The tiles are from 0 to 64 and from 32 to 96."""
    boxes = first, [0, 10, 34, 30]
    found = [
        {"boxes": np.float32([box]), "scores": np.float32([score]), "labels": np.ones(1)}
        for box, score in zip(boxes, scores, strict=True)
    ]
    merged = detect_in_tiles(np.indices((96, 64)).T, Grid((64, 96), 64, 32), lambda _: found, {"boxes": "boxes"}, 2)
    assert merged["boxes"].tolist() == [expected]


def test_tiles_without_data_are_skipped_and_a_small_image_keeps_its_scale():
    image, seen = np.zeros((40, 300, 1), np.int32), []
    for count in (0, 1):
        image[5:9, 5:9] = count
        found = detect_in_tiles(image, Grid(image.shape, 64, 0), lambda x: seen.extend(x) or exact(x), KINDS, 9)
        assert found["boxes"].tolist() == [[5, 5, 9, 9]] * count
    assert [tile.shape for tile in seen] == [(64, 64, 1)] * 2  # the first tells the outputs' shapes


@pytest.mark.filterwarnings("ignore:.*fills the limit")
def test_predictor_tiles_arrays_and_files_alike(tiny_onnx, tmp_path, monkeypatch):
    monkeypatch.setattr("roihead.data.rasters._WHOLE", 99)
    pixels = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8).repeat(6, 0).repeat(6, 1)
    tifffile.imwrite(tmp_path / "a.tif", pixels, tile=(32, 32))
    tifffile.imwrite(
        tmp_path / "b.tif",
        np.dstack([pixels[:, :, :2], pixels]).astype("int16") * 4 - 20,
        planarconfig="contig",
        photometric="minisblack",
    )
    predictor, deep = (
        Predictor(tiny_onnx, tile=64),
        Predictor(tiny_onnx, tile=64, bands=[3, 4, 5], value_range=np.array([-20, 1000])),
    )
    first, *others = predictor([pixels, tmp_path / "a.tif", np.float32(pixels.transpose(2, 0, 1) / 255)])
    assert first["boxes"][:, 2].max() > 150
    for other in (
        *others,
        *predictor.stream([pixels]),
        *deep([tmp_path / "b.tif", tifffile.imread(tmp_path / "b.tif")]),
    ):
        np.testing.assert_allclose(other["boxes"], first["boxes"], atol=0.01)
    for tile in (0, 64):  # a file is RGB whatever the arrays are
        np.testing.assert_equal(
            *(Predictor(tiny_onnx, tile=tile, bgr=bgr)([tmp_path / "a.tif"]) for bgr in (True, False))
        )
    for options, message in (({"tile": 3}, "16 to"), ({"tile": 64, "overlap": 60}, "three quarters")):
        with pytest.raises(ValueError, match=message):
            Predictor(tiny_onnx, **options)


@pytest.mark.parametrize("tile", [0, 64])
@pytest.mark.parametrize("image", [np.ones((5, 70, 90), np.uint16), np.ones((70, 90, 5), np.float32)])
def test_chosen_bands_do_not_hide_axes_in_the_wrong_order(image, tile, tiny_onnx):
    with pytest.raises(ValueError, match=r"must be float \[C, H, W\]"):
        Predictor(tiny_onnx, tile=tile, bands=[1, 2, 3], value_range=(0, 1))([image])


def test_no_limit_bites_silently(tiny_onnx, tmp_path):
    with pytest.warns(UserWarning, match="3000x3000 is shrunk to .* use tiles"):
        Predictor(tiny_onnx)([np.zeros((3000, 3000), np.uint8)])
    status, _, errors = run(
        "export", "support.models:tiny_detector", "--detections", 2000, "--torchscript", "-o", tmp_path / "m.pt"
    )
    assert (status, "to 2000" in errors) == (0, True)
    assert torch.jit.load(tmp_path / "m.pt").rpn.max_proposals[1] == 2000


@pytest.fixture(scope="module")
def nuclei(shared, tmp_path_factory):
    path, name = tmp_path_factory.mktemp("nuclei") / "m.onnx", "nuclei_mask_rcnn"
    source = f"{shared}/models/small_rcnn.py:{name}", "--weights", shared / "models" / f"{name}.pth"
    assert run("export", *source, "-o", path)[0] == 0
    return path, shared / "data" / "nuclei"


@pytest.mark.full_size
@pytest.mark.parametrize(("tile", "overlap"), [(256, 0.2), (256, 8), (231, 8)])
def test_a_mosaic_scores_as_its_images_do(nuclei, tile, overlap, tmp_path, request):
    """Spread evenly, the tiles share 64 to 73 pixels, 37 to 43, and 8 to 14, which is less than most nuclei."""
    model, data = nuclei
    images, listed = mosaic(data, tmp_path / "a.tif", 7, 6)
    alone, tiled = (
        roihead.evaluate(model, listed),
        roihead.evaluate(model, tmp_path / "a.json", tile=tile, overlap=overlap),
    )
    found = Predictor(model, masks="rle")(images), Predictor(model, tile=tile, overlap=overlap)([tmp_path / "a.tif"])
    counts = [sum(int((own["scores"] > 0.5).sum()) for own in side) for side in found]
    print(f"overlap {overlap}: AP50 {alone['ap50']} alone and {tiled['ap50']} tiled, counts {counts}")
    assert tiled["ap50"] == pytest.approx(alone["ap50"], abs=0.02)
    if (tile, overlap) == (256, 8):
        request.applymarker(pytest.mark.xfail(reason="2.1% low: the model misses slivers where two images meet"))
    assert counts[1] == pytest.approx(counts[0], rel=0.02)


@pytest.mark.full_size
def test_a_12_bit_copy_scores_the_same_given_its_range(nuclei, tmp_path):
    model, data = nuclei
    deep_copy(data, tmp_path, lambda grey: np.rint(grey * (4095 / 255)).astype(np.uint16))
    scores = [
        json.loads(run("eval", model, *given, "--json")[1]) for given in ([data], [tmp_path, "--range", "0,4095"])
    ]
    print(scores)
    assert scores[1] == pytest.approx(scores[0], abs=0.005)


@pytest.mark.full_size
def test_20000_squared_takes_under_2_gb(nuclei, tmp_path):
    mosaic(nuclei[1], tmp_path / "a.tif", 79, 79, labelled=False)
    script = """
from roihead import cli
assert cli.main() == 0
print(next(line for line in open("/proc/self/status") if "VmHWM" in line))
"""
    flags = "--tile", 256, "--save", "geojson", "labels", "csv", "-o", tmp_path / "out"
    assert_succeeded(result := python(script, "detect", nuclei[0], tmp_path / "a.tif", *flags))
    print(result.stdout)
    assert int(result.stdout.split()[-2]) * 1024 < 2e9
