"""The fields of labelled objects: reading them, planning attributes from them, and scoring those."""

import json

import numpy as np
import pytest
from support import commands
from support.datasets import put

from roihead.data.labels import read_dataset
from roihead.evaluation.evaluator import Evaluator
from roihead.structures.annotation import Annotation
from roihead.structures.attributes import Attribute
from roihead.structures.dataset import Sample
from roihead.structures.kinds import KINDS
from roihead.structures.metadata import Metadata
from roihead.training.attributes import plan_attributes

ATTRIBUTES = [
    Attribute("Pose", "text", ["sit"]),
    Attribute("ripe", "boolean", [False, True]),
    Attribute("kg", "number"),
]
BOX = "<bndbox><xmin>2</xmin><ymin>2</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
CVAT_BOX = '<box label="cat" xtl="2" ytl="2" xbr="9" ybr="9">'
SQUARE = {"type": "Polygon", "coordinates": [[[2, 2], [9, 2], [9, 9], [2, 9], [2, 2]]]}
RECTANGLE = {"label": "cat", "shape_type": "rectangle", "points": [[2, 2], [9, 9]]}
RECORD = {"image_id": 1, "category_id": 1, "bbox": [2, 2, 7, 7]}
# In each, the first object has the three fields, and the second has none.
FILES = {
    "coco.json": {
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [RECORD | {"kg": 1.5, "attributes": {"Pose": "sit", "ripe": True}}, RECORD | {"kg": np.nan}],
    },
    "a.json": {
        "imagePath": "a.png",
        "shapes": [RECTANGLE | {"flags": {"ripe": True}, "attributes": {"Pose": "sit"}, "kg": "1.5"}, RECTANGLE],
    },
    "a.xml": f"<annotation><object><name>cat</name><!-- a --><Pose>sit</Pose><actions><ripe>1</ripe></actions>{BOX}"
    "<attributes><attribute><name>kg</name><value>1.5</value></attribute></attributes></object>"
    f"<object><name>cat</name><pose>Unspecified</pose>{BOX}</object></annotation>",
    "cvat.xml": f'<annotations><image name="a.png">{CVAT_BOX}<attribute name="Pose">sit</attribute>'
    '<attribute name="ripe">true</attribute><attribute name="kg">1.5</attribute></box>'
    f'{CVAT_BOX}<attribute name="Pose">__undefined__</attribute></box></image></annotations>',
    "a.geojson": {
        "type": "FeatureCollection",
        "features": [
            {"type": "Feature", "geometry": SQUARE, "properties": {"class": "cat", **properties}}
            for properties in ({"Pose": "sit", "ripe": True, "measurements": {"kg": 1.5}}, {"Pose": None})
        ],
    },
    "boxes.csv": "filename;xmin;ymin;xmax;ymax;class;Pose;ripe;kg\n"
    "a.png;2;2;9;9;cat;sit;TRUE;1,5\na.png;2;2;9;9;cat;;;n/a\n",
}


def write(folder, name):
    put(folder / "a.png", np.zeros((20, 20), np.uint8))
    put(folder / name, FILES[name])
    return folder


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_its_fields_only_when_asked(tmp_path, name):
    [sample] = read_dataset(write(tmp_path, name), keeps_fields=True).samples()
    values = [[attribute.value_in(item.attributes) for attribute in ATTRIBUTES] for item in sample.annotations]
    assert values == [["sit", True, 1.5], [None, None, None]]
    assert [item.attributes for item in read_dataset(tmp_path).samples()[0].annotations] == [None, None]


def test_a_copy_in_another_format_does_not_hide_the_fields(tmp_path):
    put(write(tmp_path, "a.xml") / "coco.json", FILES["coco.json"] | {"annotations": [RECORD, RECORD]})
    assert read_dataset(tmp_path, keeps_fields=True).samples()[0].annotations[0].attributes["Pose"] == "sit"


def test_inspect_lists_the_fields(tmp_path):
    data = write(tmp_path / "data", "coco.json")
    _, output, _ = commands.run("inspect", data, "--json")
    fields = json.loads(output)["fields"]
    assert {name: field["type"] for name, field in fields.items()} == {
        "Pose": "text",
        "kg": "number",
        "ripe": "boolean",
    }
    assert fields["kg"]["objects"] == 1
    _, output, _ = commands.run("inspect", data, "-o", tmp_path / "out")
    assert "text: sit (1)" in output


def plan(argument, values, name="x"):
    annotations = [
        Annotation("cat", (0, 0, side, side), attributes={name: value}) for side, value in enumerate(values, 9)
    ]
    [attribute] = plan_attributes([argument], [Sample("a.png", (99, 99), annotations)])
    return attribute


@pytest.mark.parametrize(
    ("argument", "values", "type", "expected"),
    [
        ("x", ["b", "a", "", None, "none"], "text", ["a", "b", "none"]),
        ("x", [True, "False", 1], "boolean", [False, True]),
        ("x", ["0", "1"], "boolean", [False, True]),
        ("x", ["3", 1, "n/a", float("nan"), float("inf")], "number", 2),
        ("x:number", [3, 1, "big"], "number", 2),
        ("x:class", [3, 1.0, "3"], "text", ["1", "3"]),
        ("x:left=right", ["left"], "text", ["left", "right"]),
    ],
)
def test_a_fields_values_decide_its_type(argument, values, type, expected):
    attribute = plan(argument, values)
    assert (attribute.type, attribute.values or attribute.mean) == (type, expected)


@pytest.mark.parametrize("power", [0, 1, 2])
def test_a_size_is_recognised(power):
    values = np.arange(9, 90) ** power * np.random.default_rng(0).uniform(0.8, 1.2, 81)
    assert plan("x", values.tolist()).size_power == power


def test_names_may_hold_colons_or_be_taken():
    assert plan("roof:levels:fixed", [1, 2], "roof:levels").on_flip == "fixed"
    assert plan("scores", [1, 2], "scores").column == "attribute_scores"


@pytest.mark.parametrize(
    ("argument", "values", "message"),
    [
        ("X", [1, 2], "Did you mean 'x'"),
        ("x", [None, float("nan")], "no object to train on has a field 'x'"),
        ("x", ["a", "a"], "is a on every training object"),
        ("x", [2, "2.0"], "is 2 on every training object"),
        ("x", [f"v{number}" for number in range(2000)] * 3, "2,000 different values"),
        ("x", [f"v{number}" for number in range(100)], "must recur"),
        ("x", [1, 2, "big"], "x:number.*x:class"),
        ("x", [[1, 2]], "holds lists"),
        ("x:fixd", [1, 2], "is no mark"),
        ("x:area", ["a", "b"], "holds no numbers"),
        ("x:fixed,a=b", ["a", "b"], "contradict"),
        ("x:a=c", ["a", "b"], "has no value 'c'"),
    ],
)
def test_what_cannot_be_learned_is_refused(argument, values, message):
    with pytest.raises(ValueError, match=message):
        plan(argument, values)


def test_scores_of_a_case_worked_by_hand():
    attributes = [Attribute("pose", "text", ["a", "b"]), Attribute("kg", "number")]
    metadata = Metadata("head", channels=1, size_multiple=1, attributes=attributes)
    boxes = np.array([[20 * number, 0, 20 * number + 10, 10] for number in range(6)], np.float32)
    labels = [("a", 1), ("b", 2), ("new", 3), ("a", 6), (None, None), ("a", 9)]  # the last object is missed
    objects = [
        Annotation("cat", box, attributes={"pose": pose, "kg": kg})
        for box, (pose, kg) in zip(boxes.tolist(), labels, strict=True)
    ]
    columns = {"boxes": boxes[:5], "labels": np.ones(5, int), "scores": np.linspace(0.5, 0.9, 5)}
    columns |= {"pose": np.array([0, 1, 0, 0, 1]), "kg": np.array([2.0, 1, 3, 6, 50])}
    evaluator = Evaluator({1: "cat"})
    for _ in range(2):
        evaluator.add(Sample("a.png", (20, 200), objects), metadata.make_detections(columns, "rle"))
    assert evaluator.metrics().attributes() == {
        "pose": {"accuracy": 0.75, "objects": 8, "missed": 2},
        "kg": {"explained_variance": 1 - 0.5 / 3.5, "mean_absolute_error": 0.5, "objects": 8, "missed": 2},
    }


def test_a_size_that_tiles_cut_grows_to_the_whole_object():
    boxes, union = np.array([[0, 0, 30, 10], [20, 0, 40, 10]]), np.array([0, 0, 40, 10])
    assert KINDS["areas"].merge(np.array([150, 100], np.float32), boxes, union) == 200
