"""Label images: stored values, void and no data, backgrounds, classes, and a file for each object."""

import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image

from roihead.data.labels import LabelOptions, read_dataset
from roihead.structures.masks import decode_rle

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
FIRST, SECOND, THIRD = (4, 6, 14, 16), (20, 3, 28, 9), (32, 20, 38, 28)


def painted(values_by_box, background=0, dtype=np.uint8):
    values = np.full((30, 40, *np.shape(background)), background, dtype)
    for (left, top, right, bottom), value in values_by_box.items():
        values[top:bottom, left:right] = value
    return values


def save(path, values, palette=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(values)
    if palette is not None:
        image.putpalette(palette)
    image.save(path, **options)


@pytest.fixture
def root(tmp_path):
    save(tmp_path / "images/a.png", painted({}))
    (tmp_path / "masks").mkdir()
    return tmp_path


def annotations_in(root, classes=None):
    dataset = read_dataset(root, LabelOptions(classes=classes))
    assert not dataset.skipped
    return [annotation for sample in dataset.samples() for annotation in sample.annotations]


def boxes_in(root, ignored=False):
    return sorted(annotation.box for annotation in annotations_in(root) if annotation.is_crowd == ignored)


def voc_palette():
    """VOC deals an index's bits out to red, green and blue in turn, from their highest bit down."""
    return [
        sum((index >> 3 * bit + band & 1) << 7 - bit for bit in range(3)) for index in range(256) for band in range(3)
    ]


@pytest.mark.parametrize("suffix", ["tif", "png", "bmp"])
def test_a_palette_is_never_looked_up(suffix, root):
    save(root / f"masks/a.{suffix}", painted({FIRST: 1, SECOND: 2}), palette=[255, 255, 255] + [0, 0, 0] * 255)
    assert boxes_in(root) == [FIRST, SECOND]


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_255_is_void_only_with_vocs_palette(suffix, root):
    border = (2, 4, 16, 18)
    values = painted({border: 255, FIRST: 1, SECOND: 2, THIRD: 255})
    save(root / f"masks/a.{suffix}", values, voc_palette())
    assert boxes_in(root) == [FIRST, SECOND]
    assert boxes_in(root, ignored=True) == [THIRD]
    save(root / f"masks/a.{suffix}", np.array(voc_palette(), np.uint8).reshape(256, 3)[values])
    assert boxes_in(root) == [FIRST, SECOND]
    save(root / f"masks/a.{suffix}", painted({FIRST: 1, THIRD: 255}), voc_palette()[::-1])
    assert boxes_in(root) == [FIRST, THIRD]


@pytest.mark.parametrize(("dtype", "mark"), [("uint8", 255), ("uint16", 9999), ("int16", -1), ("float32", np.nan)])
def test_no_data_is_no_object(dtype, mark, root):
    for background, ignored in [(0, [THIRD]), (mark, [])]:
        with rasterio.open(root / "masks/a.tif", "w", "GTiff", 40, 30, 1, dtype=dtype, nodata=mark) as file:
            file.write(painted({FIRST: 1, SECOND: 2, THIRD: mark}, background, dtype), 1)
        assert boxes_in(root) == [FIRST, SECOND]
        assert boxes_in(root, ignored=True) == ignored


def test_a_pngs_transparent_value_is_no_object(root):
    save(root / "masks/a.png", painted({FIRST: 1, SECOND: 2, THIRD: 7}), transparency=7)
    assert boxes_in(root) == [FIRST, SECOND]


@pytest.mark.parametrize(
    ("background", "first", "second"),
    [
        ((255, 255, 255), (255, 0, 0), (0, 0, 255)),
        ((255, 255, 255), (0, 0, 0), (0, 0, 255)),
        ((0, 0, 0), (255, 255, 255), (0, 0, 255)),
        ((68, 1, 84), (33, 145, 140), (253, 231, 37)),
        ((9, 9, 200, 0), (1, 2, 3, 255), (3, 2, 1, 255)),
        (255, 1, 2),
        (255, 0, 0),
    ],
)
def test_no_background_becomes_an_object(background, first, second, root):
    save(root / "masks/a.png", painted({FIRST: first, SECOND: second}, background))
    assert boxes_in(root) == [FIRST, SECOND]


def test_regions_are_objects_only_where_every_mask_has_two_values(root):
    save(root / "masks/a.png", painted({FIRST: 255, SECOND: 255}))
    assert boxes_in(root) == [FIRST, SECOND]
    save(root / "images/b.png", painted({}))
    save(root / "masks/b.png", painted({FIRST: 1, THIRD: 2}))
    assert boxes_in(root) == [(4, 3, 28, 16), FIRST, THIRD]


@pytest.mark.parametrize("seed", range(3))
def test_the_regions_of_a_random_mask_are_opencvs(seed, root):
    cv2 = pytest.importorskip("cv2")
    values = (np.random.default_rng(seed).random((30, 40)) < 0.35).astype(np.uint8)
    save(root / "masks/a.png", values)
    count, numbers = cv2.connectedComponents(values, connectivity=8)
    annotations = annotations_in(root)
    assert len(annotations) == count - 1
    for annotation in annotations:
        numbers_view, mask = decode_rle(annotation.segmentation).overlapping_views(numbers)
        [number] = np.unique(numbers_view[mask])
        assert mask.sum() == (numbers == number).sum()


def test_values_are_classes_where_a_table_or_the_flag_names_them(root):
    save(root / "masks/a.png", painted({FIRST: 1, SECOND: 2, THIRD: 1}))
    expected = [("cat", FIRST), ("cat", THIRD), ("dog", SECOND)]
    assert [annotation[:2] for annotation in annotations_in(root, ["cat", "dog"])] == expected
    assert {annotation.class_name for annotation in annotations_in(root, ["cell"])} == {"cell"}
    (root / "_classes.csv").write_text("Pixel Value, Class\n0, background\n1, cat\n2, dog\n")
    assert [annotation[:2] for annotation in annotations_in(root)] == expected
    save(root / "masks/a.png", painted({FIRST: 3}))
    with pytest.raises(ValueError, match=r"has the value 3, but _classes\.csv"):
        read_dataset(root)


@pytest.mark.parametrize(
    ("image", "masks"),
    [
        ("{0}/images/{0}.png", "{0}/masks/{1}.png"),
        ("s{0}/images/photo.png", "s{0}/masks/m{1}.png"),
        ("images/{0}.png", "masks/{0}/{1}.png"),
        ("images/{0}.png", "masks/{0}_{1}.png"),
    ],
)
def test_a_file_for_each_object(image, masks, tmp_path):
    overlapping = (8, 8, 18, 20)
    for name, objects in enumerate([[[FIRST], [overlapping]], [[SECOND, THIRD]]]):
        save(tmp_path / image.format(name), painted({}))
        for number, pieces in enumerate(objects):
            save(tmp_path / masks.format(name, number), painted(dict.fromkeys(pieces, 255)))
    objects = [annotation[:2] for annotation in annotations_in(tmp_path, ["nucleus"])]
    assert objects == [("nucleus", FIRST), ("nucleus", overlapping), ("nucleus", (20, 3, 38, 28))]


def test_the_mask_of_a_missing_image_is_not_an_object_of_another(root):
    save(root / "masks/a.png", painted({FIRST: 1}))
    save(root / "masks/a_1.png", painted({SECOND: 1}))
    dataset = read_dataset(root)
    assert [annotation.box for annotation in dataset.samples()[0].annotations] == [FIRST]
    assert "a_1.png" in dataset.describe_skipped()[0]


@pytest.mark.parametrize(
    ("values", "options", "cause"),
    [
        (np.stack([painted({FIRST: 1})] * 5), {}, "5 planes"),
        (np.stack([painted({FIRST: 1})] * 3), {"photometric": "minisblack", "planarconfig": "separate"}, "3 planes"),
        (painted({FIRST: 0.7}, dtype=np.float32), {}, "not whole numbers"),
        (painted({FIRST: 1}), {"compression": "jpeg"}, "JPEG does not keep"),
    ],
)
def test_what_is_no_label_image_is_refused(values, options, cause, root):
    tifffile.imwrite(root / "masks/a.tif", values, **options)
    with pytest.raises(ValueError, match=rf"a\.tif: .*{cause}"):
        read_dataset(root)
