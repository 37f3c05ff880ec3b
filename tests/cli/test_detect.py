import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.commands import roihead, run
from support.datasets import detections_of
from support.output_files import files_in

from roihead.data.categories import match_categories
from roihead.data.drawing import draw
from roihead.data.images import ArrayImage, open_image
from roihead.data.images.files import find_images
from roihead.data.images.pixels import to_uint8
from roihead.data.labels.coco_file import CocoFile
from roihead.data.labels.image_list import listed_dataset
from roihead.export import Predictor
from roihead.structures.mask_forms import run_lengths

COLOURS = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
GREYS = COLOURS[:, :, :1].repeat(3, 2)


def save_each_kind(folder):
    """Returns the pixels that each file stands for."""
    image = Image.fromarray(COLOURS)
    turned = Image.Exif()
    turned[0x0112] = 6  # the camera was on its side
    folder.mkdir(exist_ok=True)
    image.save(folder / "plain.PNG")
    image.convert("RGBA").save(folder / "alpha.png")
    image.quantize(256).save(folder / "palette.png", transparency=b"\x80\x40")
    image.convert("CMYK").save(folder / "cmyk.tif")
    image.convert("CMYK").save(folder / "print.JPG", quality=100)
    Image.fromarray(np.rot90(COLOURS)).save(folder / "turned.jpeg", exif=turned, quality=100, subsampling=0)
    Image.fromarray(GREYS[:, :, 0]).save(folder / "grey.bmp")
    for name in ("deep.png", "deep.tiff"):
        Image.fromarray(GREYS[:, :, 0].astype(np.uint16) * 257).save(folder / name)
    (folder / "deep.pgm").write_bytes(b"P5 64 48 65535 " + GREYS[:, :, :2].tobytes())
    return {path: GREYS if path.stem in ("grey", "deep") else COLOURS for path in sorted(folder.iterdir())}


@pytest.mark.filterwarnings("error")
def test_each_kind_of_image_reads_as_the_clean_one(tmp_path):
    for path, expected in save_each_kind(tmp_path).items():
        tolerance = 3 if path.suffix.lower() in (".jpg", ".jpeg") else 0
        pixels = to_uint8(open_image(path).read())
        np.testing.assert_allclose(pixels.astype(int), expected, atol=tolerance, err_msg=path.name)


def test_a_folder_without_torch_goes_on_past_unreadable_files(tiny_onnx, tmp_path):
    kinds = save_each_kind(tmp_path / "in")
    out = tmp_path / "in" / "out"
    (tmp_path / "in" / "cut\x1b[2J.png").write_bytes((tmp_path / "in" / "alpha.png").read_bytes()[:99])
    for name in ("empty.jpg", "notes.txt", "._plain.PNG"):
        (tmp_path / "in" / name).touch()
    for _ in range(2):  # the second run must not take the first's pictures for images
        result = roihead(
            "detect",
            tiny_onnx,
            tmp_path / "in",
            "-o",
            out,
            "--overwrite",
            "--draw-thresh",
            1,
            without=["torch", "onnx"],
        )
        assert result.returncode == 1
        assert len(list((out / "pictures").iterdir())) == len(kinds)
    provider, cut, empty, summary = result.stderr.splitlines()
    assert provider.endswith("provider cpu")
    assert "cut\\x1b[2J.png: image file is truncated" in cut
    assert "empty.jpg: it is not an image" in empty
    assert summary.endswith("skipped 2 of 12 files")

    rows = [row for row in json.loads((out / "results.json").read_text()) if row["file_name"].endswith("alpha.png")]
    [detections] = Predictor(tiny_onnx)([COLOURS])
    assert [row["category_id"] for row in rows] == detections["labels"].tolist() != []
    np.testing.assert_allclose(
        [np.add(row["bbox"][:2], row["bbox"][2:]) for row in rows], detections["boxes"][:, 2:], 1e-5
    )


def write_coco(folder, names, categories):
    images = [{"id": 70 + index, "file_name": name} for index, name in enumerate(names)]
    records = [{"id": number, "name": name} for number, name in categories.items()]
    (folder / "val.json").write_text(json.dumps({"images": images, "categories": records}), encoding="utf-8-sig")
    return folder / "val.json"


def category_ids(coco_path, num_classes, background, class_names=None):
    """Returns the category id of each of a model's labels."""
    categories = match_categories(CocoFile(coco_path).categories, coco_path, num_classes, background, class_names)
    return {label: category.id for label, category in categories.items()}


def image_ids(coco_path, *paths):
    dataset = listed_dataset([Path(path) for path in paths], coco_path, with_annotations=False)
    return {sample.path: sample.id for sample in dataset.samples()}


def test_results_take_the_ids_of_a_coco_file(tiny_onnx, tmp_path):
    save_each_kind(tmp_path / "in")
    coco_path = write_coco(tmp_path, ["in\\grey.bmp"], {9: "dog", 5: "cat"})
    assert (
        run("detect", tiny_onnx, tmp_path / "in", "--coco", coco_path, "--no-pictures", "-o", tmp_path / "out")[0] == 0
    )
    [results] = (tmp_path / "out").glob("[!.]*")
    ids = {(row["image_id"], row["category_id"], row["category_name"]) for row in json.loads(results.read_text())}
    assert set() < ids <= {(70, 5, "cat"), (70, 9, "dog")}


@pytest.mark.parametrize(
    ("ids", "classes", "background", "expected"),
    [([7, 3], 3, 0, {1: 3, 2: 7}), ([7, 3], 3, 2, {0: 3, 1: 7}), ([1, 4], 6, 0, {1: 1, 4: 4}), ([0, 1], 2, 0, {1: 1})],
)
def test_labels_without_names(tmp_path, ids, classes, background, expected):
    coco_path = write_coco(tmp_path, [], {number: f"c{number}" for number in ids})
    assert category_ids(coco_path, classes, background) == expected
    with pytest.raises(ValueError, match="with --classes"):
        category_ids(coco_path, classes + 2, classes + 1)


def test_images_of_one_name_are_told_apart_by_their_folders(tmp_path):
    coco_path = write_coco(tmp_path, ["day/1.png", "night/1.png"], {})
    with pytest.warns(match="1 of the images .* were not given"):
        assert image_ids(coco_path, "x/night/1.png", "x/2.png") == {"x/night/1.png": 71}
    with pytest.raises(ValueError, match="from another image of that name"):
        image_ids(coco_path, "dusk/1.png")


def test_a_name_that_two_folders_share_goes_to_the_listed_one(tmp_path):
    coco_path = write_coco(tmp_path, ["val/1.png"], {})
    assert image_ids(coco_path, "train/1.png", "val/1.png") == {"val/1.png": 70}
    with pytest.warns(match="another folder"):
        assert image_ids(coco_path, "train/1.png") == {"train/1.png": 70}
    with pytest.raises(ValueError, match="from another image of that name"):
        image_ids(coco_path, "train/1.png", "test/1.png")


def test_names_match_past_a_supercategory_and_case_but_order_never_overrules_them(tmp_path):
    names = ["nothing", "cat", "dog", "owl"]
    coco_path = write_coco(tmp_path, [], {0: "pets", 1: "Owl", 2: "cat", 3: "dog"})
    assert category_ids(coco_path, 4, 0, names) == {1: 2, 2: 3, 3: 1}
    coco_path = write_coco(tmp_path, [], {1: "owls", 2: "cat", 3: "dog"})
    with pytest.raises(ValueError, match=r"owl are not in .* which has owls"):
        category_ids(coco_path, 4, 0, names)


def test_linked_folders_are_searched_and_each_image_runs_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("data", "elsewhere"):
        Path(folder).mkdir()
    Path("elsewhere/1.png").touch()
    Path("data/images").symlink_to("../elsewhere")
    Path("elsewhere/loop").symlink_to("../data")
    assert find_images([Path("data"), tmp_path / "data/images/1.png"]) == [Path("data/images/1.png")]


def test_an_image_too_wide_for_a_jpeg_gets_a_smaller_picture(tiny_onnx, tmp_path):
    Image.new("RGB", (66000, 500)).save(tmp_path / "wide.bmp")
    assert run("detect", tiny_onnx, tmp_path / "wide.bmp", "-o", tmp_path)[0] == 0
    with Image.open(tmp_path / "pictures" / "wide.jpg") as picture:
        assert picture.width == 65500


def test_floats_up_to_255_are_refused(tiny_onnx):
    with pytest.raises(ValueError, match=r"value_range=\(0, 255\)"):
        Predictor(tiny_onnx)([COLOURS.transpose(2, 0, 1).astype(np.float32)])


def test_a_failed_run_keeps_the_old_results(tiny_onnx, tmp_path):
    Image.fromarray(COLOURS).save(tmp_path / "a.png")
    assert run("detect", tiny_onnx, tmp_path / "a.png", "-o", tmp_path)[0] == 0
    before = files_in(tmp_path, hidden=True)
    status, _, errors = run("detect", tiny_onnx, tmp_path / "absent.png", "--overwrite", "-o", tmp_path)
    assert status == 1
    assert files_in(tmp_path, hidden=True) == before
    assert "absent.png: No such file" in errors


def draw_one(name, **more):
    result = {"category_id": 0, "score": 0.9, "bbox": [200, 200, 300, 300]} | more
    return draw(ArrayImage(np.zeros((800, 800, 3), np.uint8)), detections_of([result], [name]))


def test_a_picture_has_the_box_the_name_the_mask_and_the_keypoints():
    mask = np.zeros((800, 800), bool)
    mask[300:350, 300:350] = True
    is_drawn = np.asarray(draw_one("cat", segmentation=run_lengths(mask), keypoints=[400, 450, 1])).any(2)
    assert np.asarray(draw_one("cat"))[200, 350].any()  # the box
    assert not is_drawn[200, 350]  # a mask's outline takes its place
    assert is_drawn[185:198, 200:250].any()  # the name
    assert is_drawn[320, 320]  # the mask
    assert is_drawn[450, 400]  # the keypoint
    assert not is_drawn[210:290, 210:490].any()


def test_names_are_drawn_in_their_own_letters():
    assert len({draw_one(name).tobytes() for name in ("Größe", "Grüße", "кошка", "мышка", "γάτα", "λύκο")}) == 6
    with pytest.warns(match="lacks letters of the name 猫. Give one that has them with --font"):
        draw_one("猫")


def test_unlisted_images_of_a_listed_name_are_left_out(tmp_path):
    coco_path = write_coco(tmp_path, ["case1/image.png", "case2/image.png"], {})
    paths = [f"case{number}/image.png" for number in range(4)]
    assert image_ids(coco_path, *paths) == {"case1/image.png": 70, "case2/image.png": 71}


def test_an_image_never_stands_in_for_a_listed_one_that_is_there(tmp_path):
    for folder in ("day", "night"):
        (tmp_path / "images" / folder).mkdir(parents=True)
        (tmp_path / "images" / folder / "1.png").write_text(folder)
    with pytest.raises(ValueError, match=r"lists .*day/1.png, and not .*night/1.png"):
        image_ids(write_coco(tmp_path, ["day/1.png"], {}), tmp_path / "images/night/1.png")
