"""What `Detections.plot` draws."""

import itertools

import numpy as np
import pytest
from PIL import Image, ImageDraw
from support.stored import RELEASE

from roihead import Detections
from roihead.export import Predictor
from roihead.structures.detections import Conventions

BLACK = np.zeros((300, 400, 3), np.uint8)
APART = [[20, 100, 100, 200], [150, 100, 230, 200], [280, 100, 360, 200]]


def cats(boxes, **columns):
    count = len(boxes)
    builtin = {"boxes": np.float32(boxes), "labels": np.ones(count, int), "scores": np.full(count, 0.75)}
    return Detections(builtin | columns, class_names=["background", "cat", "dog"], mask_form="bool")


def edge_colours(detections, **options):
    picture = detections.plot(BLACK, **options)
    return [picture.getpixel((x1, 150)) for x1 in detections.boxes[:, 0].astype(int).tolist()]


@pytest.fixture
def captions(monkeypatch):
    """The text, the box of the letters and the font's size of all that Pillow is asked to write."""
    written = []
    write = ImageDraw.ImageDraw.text

    def watch(pen, position, text, fill, font, anchor):
        written.append((text, pen.textbbox(position, text, font, anchor), font.size))
        write(pen, position, text, fill, font, anchor)

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", watch)
    return written


def test_a_colour_follows_the_instance_the_class_or_the_track(captions):
    assert len(set(edge_colours(cats(APART)))) == 3
    assert len(set(edge_colours(cats(APART), by_class=True))) == 1
    tracked = cats(APART, track_id=np.array([4, 17, -1]))
    captions.clear()
    assert edge_colours(tracked)[::-1] == edge_colours(tracked[::-1])
    assert [text for text, _, _ in captions[:3]] == ["cat 0.75 #4", "cat 0.75 #17", "cat 0.75"]


def test_a_mask_is_tinted_within_its_outline():
    masks = np.zeros((1, 1, 300, 400), bool)
    masks[..., 120:180, 40:80] = True
    picture = np.asarray(cats(APART[:1], masks=masks).plot(BLACK)).sum(2)
    assert picture[150, 40] == picture[150, 79] == picture[179, 60] > 2 * picture[150, 60] > 0
    assert picture[150, 39] == picture[150, 80] == picture[180, 60] == 0


@pytest.mark.parametrize(("side", "count"), [(48, 2), (256, 5), (256, 150), (700, 30), (2000, 400)])
def test_captions_are_legible_apart_and_within_the_picture(side, count, captions):
    generator = np.random.default_rng(count)
    corners = generator.uniform(-0.05, 0.9, (count, 2)) * side
    detections = cats(np.hstack([corners, corners + generator.uniform(0.03, 0.2, (count, 2)) * side]))
    detections["labels"][-1] = 2
    assert detections.plot(np.zeros((side, side), np.uint8)).size == (side, side)
    assert any(text.startswith("dog") for text, _, _ in captions)  # the rare class
    for _, box, size in captions:
        assert size >= max(11, side / 50)
        assert 0 <= min(box) <= max(box) <= side
    for (_, first, _), (_, second, _) in itertools.combinations(captions, 2):
        assert (np.minimum(first[2:], second[2:]) <= np.maximum(first[:2], second[:2])).any()
    if count > 100:
        assert captions[0][0] == f"cat \N{MULTIPLICATION SIGN} {count - 1}, dog \N{MULTIPLICATION SIGN} 1"


def test_captions_show_columns_of_single_values(captions):
    detections = cats(APART[:1], age=np.float32([[2.5]]), mood=["calm\nnow"])
    detections.plot(BLACK, show=["age", "mood"])
    assert captions[0][0] == r"cat 0.75 age=2.5 mood=calm\nnow"
    with pytest.raises(ValueError, match="no column 'size'"):
        detections.plot(BLACK, show="size")
    with pytest.raises(ValueError, match="several values"):
        detections.plot(BLACK, show="boxes")


@pytest.mark.parametrize(
    ("count", "skeleton", "visibility", "is_joined"),
    [
        (17, None, 1, True),
        (17, None, 0, False),
        (16, None, 1, False),
        (16, [[5, 6]], 1, True),
        (17, [[0, 1]], 1, False),
    ],
)
def test_limbs_are_those_of_the_labels_or_of_coco(count, skeleton, visibility, is_joined):
    keypoints = np.zeros((1, count, 3))
    keypoints[0, 5:7] = [[100, 150, 1], [300, 150, visibility]]  # COCO's shoulders
    detections = cats([[50, 50, 350, 250]], keypoints=keypoints)
    detections.conventions = Conventions(skeleton=skeleton)
    picture = np.asarray(detections.plot(BLACK))
    assert picture[150, 100].any()
    assert picture[148:152, 200].any() == is_joined


@pytest.mark.filterwarnings("ignore:.*fills the limit")
def test_any_form_of_the_image_gives_the_same_picture(tmp_path):
    image = np.random.default_rng(0).integers(256, size=(60, 80, 3), dtype=np.uint8)
    path = tmp_path / "a.png"
    Image.fromarray(image).save(path)
    predictor = Predictor(RELEASE / "format_1" / "detector.onnx", bgr=True)
    detections = predictor(path)
    expected = detections.plot(path)
    for form in (image, Image.open(path), path.read_bytes(), image.transpose(2, 0, 1) / 255, image * np.uint16(257)):
        np.testing.assert_array_equal(detections.plot(form), expected)
    bgr = image[:, :, ::-1]
    for result in (predictor(bgr), next(predictor.stream([bgr]))):
        np.testing.assert_array_equal(result.plot(bgr), expected)
        np.testing.assert_array_equal(result.plot(path), expected)


@pytest.mark.parametrize("mode", ["1", "P", "LA", "RGBA", "CMYK", "YCbCr", "HSV"])
def test_a_pil_image_of_any_mode_is_drawn_in_its_colours(mode):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8)).convert(mode)
    no_detections = cats([[5, 5, 20, 20]])[:0]
    np.testing.assert_array_equal(no_detections.plot(image, bgr=True), image.convert("RGB"))
