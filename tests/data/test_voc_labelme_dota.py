"""What the tools that write VOC's, LabelMe's and DOTA's files put into them beside plain boxes."""

import base64
import io
import math

import numpy as np
import pytest
from PIL import Image
from support.datasets import put
from support.label_checks import BLANK, CAT, SIZE, annotations, filled, objects, pixels, read

from roihead.data.images import open_image


def voc_object(name="cat", box=CAT[1], extra=""):
    sides = "".join(f"<{tag}>{side}</{tag}>" for tag, side in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True))
    return f"<object><name>{name}</name><bndbox>{sides}</bndbox>{extra}</object>"


def write_voc(root, body, prologue="", encoding="utf-8"):
    put(root / "JPEGImages" / "a.png", BLANK)
    (root / "Annotations").mkdir(exist_ok=True)
    (root / "Annotations" / "a.xml").write_bytes(f"{prologue}<annotation>{body}</annotation>".encode(encoding))
    return root


@pytest.mark.parametrize("encoding", ["GBK", "Shift_JIS", "UTF-16"])
def test_xml_is_read_in_the_encoding_that_it_declares(encoding, tmp_path):
    write_voc(tmp_path, voc_object("猫"), f'<?xml version="1.0" encoding="{encoding}"?><!-- <b> -->', encoding)
    assert objects(tmp_path) == {"a": [("猫", CAT[1])]}


def test_xml_neither_grows_without_bound_nor_opens_other_files(tmp_path):
    entities = '<!ENTITY e0 "cat">' + "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
    put(tmp_path / "name.dat", "cat")
    for declarations in (entities, f'<!ENTITY e9 SYSTEM "{tmp_path / "name.dat"}">'):
        with pytest.raises(ValueError, match=r"a\.xml cannot be read as XML"):
            read(write_voc(tmp_path, voc_object("&e9;"), f"<!DOCTYPE annotation [{declarations}]>"))


def robndbox(angle):
    numbers = f"<cx>20</cx><cy>20</cy><w>20</w><h>8</h><angle>{angle}</angle>"
    return f"<object><type>robndbox</type><name>ship</name><robndbox>{numbers}</robndbox></object>"


def test_rolabelimg_turns_clockwise_by_radians(tmp_path):
    ship, cat = annotations(write_voc(tmp_path, robndbox(math.pi / 6) + voc_object()))
    assert ship.oriented_box == pytest.approx([20, 20, 20, 8, -30])
    assert ship.box[3] == pytest.approx(20 + 10 / 2 + 4 * math.sqrt(3) / 2)
    assert cat.oriented_box is None
    with pytest.raises(ValueError, match=r"--angles degrees\|radians"):
        read(write_voc(tmp_path, robndbox(30)))
    assert annotations(tmp_path, angles="degrees")[0].oriented_box == pytest.approx(ship.oriented_box)


def attribute(name, value):
    return f"<attributes><attribute><name>{name}</name><value>{value}</value></attribute></attributes>"


def test_cvats_angles_in_voc_are_judged_together(tmp_path):
    small, large = (voc_object(box=(10, 10, 30, 14), extra=attribute("rotation", angle)) for angle in (2, 40))
    assert [item.oriented_box[4] for item in annotations(write_voc(tmp_path, small + large))] == [-2, -40]
    assert objects(write_voc(tmp_path, voc_object(extra=attribute("rotation", "0.0")))) == {"a": [CAT]}
    with pytest.raises(ValueError, match=r"--angles degrees\|radians"):
        read(write_voc(tmp_path, small))


@pytest.mark.parametrize(
    "mark", ["<difficult>1</difficult>", "<Difficult>True</Difficult>", attribute("ignore", "true")]
)
def test_vocs_marks_ignore_an_object(mark, tmp_path):
    write_voc(tmp_path, voc_object(extra="<difficult>0</difficult>") + voc_object(box=(1, 2, 3, 4), extra=mark))
    assert objects(tmp_path) == {"a": [CAT, ("ignored", [1, 2, 3, 4])]}


@pytest.mark.parametrize("values", [(1, 2), (2, 1), (40, 7)])
def test_vocs_objects_take_their_masks_by_number_or_else_by_box(values, tmp_path):
    write_voc(tmp_path, voc_object() + voc_object("dog", (35, 5, 60, 40)) + voc_object("rat", (0, 40, 5, 45)))
    masks = filled(10, 10, 30, 28), filled(36, 5, 60, 40)
    put(tmp_path / "SegmentationObject" / "a.png", (masks[0] * values[0] + masks[1] * values[1]).astype(np.uint8))
    put(tmp_path / "SegmentationClass" / "a.png", BLANK)
    cat, dog, rat = annotations(tmp_path)
    assert (list(cat.box), rat.segmentation) == (CAT[1], None)
    assert (pixels(cat) == masks[0]).all()
    assert (pixels(dog) == masks[1]).all()
    assert read(tmp_path).describe_skipped() == []


def shape(shape_type="rectangle", points=((10, 10), (30, 30)), **more):
    return {"label": "cat", "shape_type": shape_type, "points": points, **more}


def write_labelme(root, *shapes, name="a"):
    put(root / f"{name}.png", BLANK)
    put(root / f"{name}.json", {"shapes": shapes, "imagePath": f"{name}.png"})
    return root


def png_in_base64(array):
    file = io.BytesIO()
    Image.fromarray(array).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


@pytest.mark.parametrize(("corner", "box"), [(9.8, (10, 10, 15, 14)), (9.3, (9, 9, 14, 13)), (-2, (0, 0, 3, 2))])
def test_labelme_rounds_the_corner_of_a_mask(corner, box, tmp_path):
    points = [[corner, corner], [corner + 4, corner + 3]]
    write_labelme(tmp_path, shape("mask", points, mask=png_in_base64(np.ones((4, 5), np.uint8))))
    assert (pixels(annotations(tmp_path)[0]) == filled(*box)).all()


def test_a_quadrilateral_is_a_polygon_and_an_unknown_shape_is_never_background(tmp_path):
    corners = [[10, 10], [30, 10], [30, 30], [10, 30]]
    write_labelme(tmp_path, shape("quadrilateral", corners), shape("spline", [[40, 1], [50, 9], [45, 3]]))
    write_labelme(tmp_path, shape("spline", corners), name="b")
    write_labelme(tmp_path, shape("point", [[5, 5]], group_id=1), name="c")
    write_labelme(tmp_path, name="d")
    assert objects(tmp_path) == {"a": [CAT, ("ignored", [40, 1, 50, 9])], "d": []}
    assert (pixels(annotations(tmp_path)[0]) == filled(*CAT[1])).all()


@pytest.mark.parametrize("mark", [{"difficult": True}, {"flags": {"ignore": True}}, {"attributes": {"iscrowd": "1"}}])
def test_labelmes_marks_ignore_an_object(mark, tmp_path):
    write_labelme(tmp_path, shape(difficult=False, flags={"ignore": False}), shape(points=[[1, 2], [3, 4]], **mark))
    assert objects(tmp_path) == {"a": [CAT, ("ignored", [1, 2, 3, 4])]}


def test_an_embedded_image_is_read_where_it_is(tmp_path):
    image = np.random.default_rng(0).integers(0, 256, (*SIZE, 3), np.uint8)
    put(tmp_path / "a.json", {"shapes": [shape()], "imagePath": "gone.png", "imageData": png_in_base64(image)})
    assert objects(tmp_path) == {"a": [CAT]}
    assert (open_image(read(tmp_path).samples()[0].path).values() == image).all()
    assert [path.name for path in tmp_path.iterdir()] == ["a.json"]


def test_files_of_other_programs_are_listed_and_change_nothing(tmp_path):
    strays = {"plot.json": {"shapes": [{"type": "line"}]}, "cut.json": '{"shapes": [1', "cut.xml": "<project><na"}
    for name, contents in strays.items():
        put(tmp_path / name, contents)
    assert objects(write_labelme(tmp_path, shape())) == {"a": [CAT]}
    assert {skipped.path for skipped in read(tmp_path).skipped} == {str(tmp_path / name) for name in strays}


def test_dotas_upright_box_lies_around_the_corners(tmp_path):
    put(tmp_path / "images" / "a.png", BLANK)
    put(tmp_path / "labelTxt" / "a.txt", "gsd:0.1\n10 24 30 14 54 24 30 34 plane 0\n1 2 3 2 3 4 1 4 plane 2")
    assert objects(tmp_path) == {"a": [("plane", [10, 14, 54, 34]), ("ignored", [1, 2, 3, 4])]}


def test_dotas_labels_are_known_by_their_lines_and_the_latest_version_counts(tmp_path):
    for name in "ab":
        put(tmp_path / "images" / f"{name}.png", BLANK)
    put(tmp_path / "annotations/version1.0/a.txt", "10 10 30 10 30 30 10 30 dog 0")
    put(tmp_path / "annotations/version1.5/a.txt", "10 10 30 10 30 30 10 30 cat 0")
    put(tmp_path / "annotations/version1.5/b.txt", "")
    put(tmp_path / "annotations/version1.5/README.txt", "Labels of 2019")
    assert objects(tmp_path) == {"a": [CAT], "b": []}
    assert "version1.0/a.txt" in "".join(read(tmp_path).describe_skipped())
