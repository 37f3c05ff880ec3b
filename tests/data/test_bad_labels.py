"""Labels that would hang or crash pycocotools, or a parser, are refused by name as they are read."""

import numpy as np
import pycocotools.mask
import pytest
from support.datasets import put

from roihead.data.class_names import parse_class_names
from roihead.data.labels import read_dataset

IMAGE = np.zeros((20, 30), np.uint8)
DEEP = "[" * 100_000 + "]" * 100_000


def rle(counts):
    return {"segmentation": {"size": [20, 30], "counts": counts}}


def compressed(counts):
    return rle(pycocotools.mask.frPyObjects({"size": [20, 30], "counts": counts}, 20, 30)["counts"].decode())


def write_coco(folder, annotation):
    put(folder / "a.png", IMAGE)
    annotations = [{"id": 77, "image_id": 1, "category_id": 1, "bbox": [1, 1, 5, 5], "area": 25} | annotation]
    images = [{"id": 1, "file_name": "a.png"}]
    put(folder / "a.json", {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "a"}]})


@pytest.mark.parametrize(
    ("annotation", "cause"),
    [
        (rle([10, 10]), "add up to 20, and not to 20 x 30"),
        (rle([10, 10, 10**6]), "add up to 1,000,020"),
        (compressed([10, 10]), "add up to 20"),
        (compressed([10, 10]) | {"bbox": None}, "add up to 20"),
        (rle([]), "add up to 0"),
        (rle([700, -100]), "whole numbers"),
        (rle([0.5, 599.5]), "whole numbers"),
        (rle(None), "whole numbers"),
        (rle("o" * 999 + "0"), "not COCO's compressed"),
        (rle("0 0"), "not COCO's compressed"),
        ({"segmentation": [[1, 1, 5, 1, float("nan"), 5]]}, "not all finite"),
        ({"segmentation": [[1, 1, 5, 1, 3e9, 5]]}, r"3e\+09 lies more than 65,536 pixels outside"),
        ({"segmentation": [[1, 1, 5, 1, 5, -1e8]]}, "outside"),
        ({"bbox": [1, 1, 3e9, 5]}, "outside"),
        ({"keypoints": [1, float("nan"), 2]}, "not all finite"),
        ({"attributes": {"occluded": False, "rotation": "nan"}}, "angle is nan"),
    ],
)
def test_a_broken_coco_annotation_is_named(annotation, cause, tmp_path):
    write_coco(tmp_path, annotation)
    with pytest.raises(ValueError, match=f"annotation 77 of .*a.json cannot be read: .*{cause}"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    "annotation",
    [
        rle([10.0, 0, 0, 590]),
        compressed([300, 100, 2, 1, 190, 7]),
        {"segmentation": [[-5000, 1, 5, 1, 9000, 5]]},
        {"keypoints": [1, 1, 2, float("nan"), float("nan"), 0]},
    ],
)
def test_odd_but_sound_annotations_are_read(annotation, tmp_path):
    write_coco(tmp_path, annotation)
    [sample] = read_dataset(tmp_path).samples()
    assert pycocotools.mask.area(sample.annotations[0].to_rle(sample.size)) > 0


def labelme(shape_type, points):
    return "a.json", {"shapes": [{"label": "a", "shape_type": shape_type, "points": points}]}, "shape 1"


def voc(xmax, polygon=""):
    box = f"<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>{xmax}</xmax><ymax>5</ymax></bndbox>"
    return "a.xml", f"<annotation><object><name>a</name>{box}{polygon}</object></annotation>", "object 1"


FORMATS = {
    "LabelMe polygon": lambda x: labelme("polygon", [[1, 1], [5, 1], [x, 5]]),
    "LabelMe circle": lambda x: labelme("circle", [[1, 1], [x, 5]]),
    "LabelMe rectangle": lambda x: labelme("rectangle", [[1, 1], [x, 5]]),
    "VOC box": voc,
    "VOC polygon": lambda x: voc(
        5, f"<polygon><x1>1</x1><y1>1</y1><x2>5</x2><y2>1</y2><x3>{x}</x3><y3>5</y3></polygon>"
    ),
    "DOTA": lambda x: ("labelTxt/a.txt", f"1 1 5 1 {x} 5 1 5 a 0", "line 1"),
    "YOLO polygon": lambda x: ("a.txt", f"0 .1 .1 .5 .1 {x} .5", "line 1"),
}


@pytest.mark.parametrize("x", [float("nan"), 3e9])
@pytest.mark.parametrize("form", FORMATS)
def test_a_vertex_at_nan_or_far_away_is_named_in_every_format(form, x, tmp_path):
    name, contents, place = FORMATS[form](x)
    put(tmp_path / name, contents)
    put(tmp_path / "a.png", IMAGE)
    put(tmp_path / "classes.txt", "a")
    with pytest.raises(ValueError, match=place) as error:
        read_dataset(tmp_path)
    assert name in str(error.value)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", f'{{"images": {DEEP}, "categories": []}}'),
        ("a.json", f'{{"shapes": {DEEP}}}'),
        ("data.yaml", "names:\n" + "- " * 5000 + "a"),
    ],
    ids=["COCO", "LabelMe", "YOLO"],
)
def test_deep_nesting_names_its_file(name, text, tmp_path):
    put(tmp_path / name, text)
    with pytest.raises(ValueError, match=f"{name} cannot be read: .* nested too deeply"):
        read_dataset(tmp_path)
    with pytest.raises(ValueError, match=f"{name} cannot be read: .* nested too deeply"):
        parse_class_names(str(tmp_path / name), num_classes=2, background=0)


def test_deep_nesting_in_xml_names_its_file(tmp_path):
    name, text, _ = voc(5, "<a>" * 100_000 + "</a>" * 100_000)
    put(tmp_path / name, text)
    put(tmp_path / "a.png", IMAGE)
    with pytest.raises(ValueError, match=r"a\.xml"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("kpt_shape: [1000000, 3]", "1,000,000 keypoints, but must have 1 to 65,536"),
        ("kpt_shape: [-1, 3]", "-1 keypoints"),
        ("x: &x [a, a]\npath: [*x, *x]", "itself a list"),  # with more levels, this would take for ever to print
        ("val: [[a]]", "itself a list"),
    ],
)
def test_a_data_yaml_of_absurd_sizes_is_named(line, cause, tmp_path):
    put(tmp_path / "data.yaml", f"names: [a]\ntrain: .\n{line}")
    with pytest.raises(ValueError, match=f"data.yaml .*{cause}"):
        read_dataset(tmp_path)
