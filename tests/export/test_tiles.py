"""Tiles and their merge: with a detector that is never wrong, and with the trained one on a mosaic."""

import json

import numpy as np
import pytest
import tifffile
import torch
from support.commands import peak_memory, run
from support.models import tiny_mask_detector
from support.mosaics import deep_copy, mosaic

import roihead
from roihead.data.images import ArrayImage
from roihead.export import Predictor, export_onnx
from roihead.inference.tiles import Grid, detect_in_tiles
from roihead.structures.detections import Detections
from roihead.structures.masks import decode_rle
from roihead.structures.metadata import Metadata, Resize

METADATA = Metadata("detector", 3, 1, Resize(96, 96, None), paste="aligned")
MASK_SIDE = 28


def detect_exactly(tile):
    """Each value of the first band is an object. Its keypoint is its left end, and is surer at a lower last band."""
    objects = tile[:, :, 0]
    values = np.setdiff1d(objects, [0])
    count = len(values)
    columns = {
        "boxes": np.zeros((count, 4), np.float32),
        "scores": np.full(count, 0.9, np.float32),
        "labels": np.ones(count, int),
        "masks": np.zeros((count, 1, MASK_SIDE, MASK_SIDE), np.float32),
        "keypoints": np.zeros((count, 1, 3), np.float32),
        "keypoints_scores": np.zeros((count, 1), np.float32),
    }
    bin_centres = (np.arange(MASK_SIDE) + 0.5) / MASK_SIDE
    for row, value in enumerate(values):
        ys, xs = (objects == value).nonzero()
        x1, y1, x2, y2 = xs.min(), ys.min(), xs.max() + 1, ys.max() + 1
        mask_ys = (y1 + bin_centres * (y2 - y1)).astype(int)
        mask_xs = (x1 + bin_centres * (x2 - x1)).astype(int)
        columns["boxes"][row] = x1, y1, x2, y2
        columns["masks"][row] = objects[np.ix_(mask_ys, mask_xs)] == value
        columns["keypoints"][row] = x1, 0, 1
        columns["keypoints_scores"][row] = -tile[0, x1, -1]
    return Detections(columns, mask_form="unpasted")


def detect_each_exactly(tiles):
    return [detect_exactly(tile) for tile in tiles]


def discs(seed, size, radii, count):
    """They may touch, but do not overlap."""
    random = np.random.default_rng(seed)
    image = np.zeros(size, np.int32)
    ys, xs = np.indices(size)
    for _ in range(count):
        radius = random.integers(*radii)
        y, x = random.integers(radius, np.subtract(size, radius))
        inside = (ys - y) ** 2 + (xs - x) ** 2 < radius**2
        if not image[inside].any():
            image[inside] = image.max() + 1
    return np.dstack([image, xs])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("radii", "overlap"), [((3, 8), 20), ((3, 8), 0.7), ((15, 60), 16), ((70, 110), 16)])
def test_each_object_comes_once_and_whole(radii, overlap, seed):
    image = discs(seed, (250, 333), radii, 300)
    grid = Grid(image.shape, 96, overlap)
    detections = detect_in_tiles(ArrayImage(image), grid, detect_each_exactly, METADATA, "rle", batch_size=3)
    expected = detect_exactly(image)
    assert sorted(detections["boxes"].tolist()) == sorted(expected["boxes"].tolist())
    np.testing.assert_array_equal(detections["keypoints"][:, 0, 0], detections["boxes"][:, 0])
    for box, shape in zip(detections["boxes"].astype(int), detections["masks"], strict=True):
        painted = np.zeros(grid.size, bool)
        part, inside = decode_rle(shape).overlapping_views(painted)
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
    detections = [
        Detections({"boxes": np.float32([box]), "scores": np.float32([score]), "labels": np.ones(1, int)})
        for box, score in zip(boxes, scores, strict=True)
    ]
    image = ArrayImage(np.indices((96, 64)).T)
    merged = detect_in_tiles(image, Grid((64, 96), 64, 32), lambda _: detections, METADATA, "rle", batch_size=2)
    assert merged["boxes"].tolist() == [expected]


def test_tiles_without_data_are_skipped_and_a_small_image_keeps_its_scale():
    image = np.zeros((40, 300, 1), np.int32)
    seen = []

    def detect(tiles):
        seen.extend(tiles)
        return detect_each_exactly(tiles)

    for count in (0, 1):
        image[5:9, 5:9] = count
        detections = detect_in_tiles(ArrayImage(image), Grid(image.shape, 64, 0), detect, METADATA, "rle", batch_size=9)
        assert detections["boxes"].tolist() == [[5, 5, 9, 9]] * count
    assert [tile.shape for tile in seen] == [(64, 64, 1)] * 2  # the first tells the outputs' shapes


@pytest.mark.filterwarnings("ignore:.*fills the limit")
def test_predictor_tiles_arrays_and_files_alike(tiny_onnx, tmp_path, monkeypatch):
    monkeypatch.setattr("roihead.data.images.windowed_tiff._MIN_PIXELS", 99)
    pixels = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8).repeat(6, 0).repeat(6, 1)
    tifffile.imwrite(tmp_path / "a.tif", pixels, tile=(32, 32))
    tifffile.imwrite(
        tmp_path / "b.tif",
        np.dstack([pixels[:, :, :2], pixels]).astype("int16") * 4 - 20,
        planarconfig="contig",
        photometric="minisblack",
    )
    predictor = Predictor(tiny_onnx, tile=64)
    deep = Predictor(tiny_onnx, tile=64, bands=[3, 4, 5], value_range=np.array([-20, 1000]))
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
    for options, message in (({"tile": 3}, "16 to"), ({"tile": 64, "overlap": 60}, "0 to 75% of a tile")):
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
    assert status == 0
    assert "to 2000" in errors
    assert torch.jit.load(tmp_path / "m.pt").rpn.max_proposals[1] == 2000


@pytest.fixture(scope="module")
def nuclei(shared, tmp_path_factory):
    path = tmp_path_factory.mktemp("nuclei") / "m.onnx"
    name = "nuclei_mask_rcnn"
    source = f"{shared}/models/small_rcnn.py:{name}", "--weights", shared / "models" / f"{name}.pth"
    assert run("export", *source, "-o", path)[0] == 0
    return path, shared / "data" / "nuclei"


def count_confident(results):
    return sum(int((detections.scores > 0.5).sum()) for detections in results)


@pytest.fixture(scope="module")
def scored_mosaic(nuclei, tmp_path_factory):
    """A mosaic's file, and the AP50 and the count of objects that its images get one by one."""
    model, data = nuclei
    path = tmp_path_factory.mktemp("mosaic") / "a.tif"
    images, coco_path = mosaic(data, path, 7, 6)
    return path, roihead.evaluate(model, coco_path)["ap50"], count_confident(Predictor(model, masks="rle")(images))


@pytest.mark.full_size
@pytest.mark.parametrize(
    ("tile", "overlap", "max_count_error"),
    [
        (256, 0.2, 0.02),
        (256, 8, 0.022),  # docs/performance.md has 2.1% low: the model misses slivers where two images meet
        (231, 8, 0.02),
    ],
)
def test_a_mosaic_scores_as_its_images_do(nuclei, scored_mosaic, tile, overlap, max_count_error):
    """Spread evenly, the tiles share 64 to 73 pixels, 37 to 43, and 8 to 14, which is less than most nuclei."""
    model, _ = nuclei
    path, expected_ap50, expected_count = scored_mosaic
    ap50 = roihead.evaluate(model, path.with_suffix(".json"), tile=tile, overlap=overlap)["ap50"]
    count = count_confident(Predictor(model, tile=tile, overlap=overlap)([path]))
    print(f"overlap {overlap}: AP50 {expected_ap50} alone and {ap50} tiled, counts {expected_count} and {count}")
    assert ap50 == pytest.approx(expected_ap50, abs=0.02)
    assert count == pytest.approx(expected_count, rel=max_count_error)


@pytest.mark.full_size
def test_a_12_bit_copy_scores_the_same_given_its_range(nuclei, tmp_path):
    model, data = nuclei
    deep_copy(data, tmp_path, lambda grey: np.rint(grey * (4095 / 255)).astype(np.uint16))
    expected = json.loads(run("eval", model, data, "--json")[1])
    aps = json.loads(run("eval", model, tmp_path, "--range", "0,4095", "--json")[1])
    assert aps == pytest.approx(expected, abs=0.005)


@pytest.mark.full_size
def test_20000_squared_takes_under_1_gb(tmp_path):
    """To save time, the model is tiny and only every 16th row of blocks has anything in it."""
    model = tiny_mask_detector(box_score_thresh=0, box_detections_per_img=100)
    model.roi_heads.mask_predictor.mask_fcn_logits.bias.data.fill_(99)  # random masks would have many small parts
    export_onnx(model, tmp_path / "m.onnx")
    noise = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
    blocks_each_way = 79

    def blocks():
        for row in range(blocks_each_way):
            block = noise if row % 16 == 0 else np.zeros_like(noise)
            yield from [block] * blocks_each_way

    side = 256 * blocks_each_way
    layout = {"shape": (side, side, 3), "dtype": "uint8", "tile": (256, 256), "compression": "zstd"}
    tifffile.imwrite(tmp_path / "a.tif", blocks(), **layout)
    flags = "--tile", 256, "--draw-thresh", 0, "--save", "geojson", "labels", "csv", "-o", tmp_path / "out"
    output, peak = peak_memory("detect", tmp_path / "m.onnx", tmp_path / "a.tif", *flags)
    print(output, peak)
    assert int(output.split()[1]) > 30_000  # detections
    assert peak < 1e9  # the pixels alone would take 1.2 GB
