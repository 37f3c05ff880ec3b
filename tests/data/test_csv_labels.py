"""Tables of boxes, as tools write them and as spreadsheets save them."""

import pytest
from support.datasets import put
from support.label_checks import BLANK, CAT, annotations, objects, pixels, read, splits

HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"
ROW = "a.png,64,48,cat,10,10,30,30\n"


def write(root, text, name="labels.csv", encoding="utf-8"):
    for image in "ab":
        put(root / f"{image}.png", BLANK)
    (root / name).write_bytes(text.encode(encoding))
    return root


TABLES = {
    "Roboflow and TensorFlow": HEADER + ROW,
    "DeepForest": "image_path,xmin,ymin,xmax,ymax,label\na.png,10,10,30,30,cat",
    "WKT": 'image_path,label,geometry\na.png,cat,"POLYGON ((30 10, 30 30, 10 30, 10 10, 30 10))"',
    "Keras RetinaNet": "/home/me/a.png,10,10,30,30,cat",
    "an index from pandas": ",Image,Label,x1,x2,y1,y2\n0,a.png,cat,10,30,10,30",
    "Open Images": "ImageID,LabelName,XMin,XMax,YMin,YMax\na,cat,0.15625,0.46875,0.208333,0.625",
    "the box's size": "filename,width,height,class,xmin,ymin,xmax,ymax\na.png,20,20,cat,10,10,30,30",
    "Windows": "\ufeff" + (HEADER + ROW).replace("\n", "\r\n"),
    "decimal commas": "sep=;\n" + HEADER.replace(",", ";") + "a.png;64;48;cat;10,0;10,000;30;30",
    "tabs": (HEADER + ROW).replace(",", "\t"),
    "a title and gaps": "My labels,,\n\n" + HEADER + ",,,,,,,\n" + HEADER + ROW + "\n",
    "spaces and quotes": 'File Name, Class, X Min (px), Y Min, X Max, Y Max,\n "a.png", "cat", 10, 10, 30, 30,',
}


@pytest.mark.parametrize("kind", TABLES)
def test_every_kind_of_table_gives_the_same_box(kind, tmp_path):
    assert objects(write(tmp_path, TABLES[kind])) == {"a": [CAT]}
    assert annotations(tmp_path)[0].segmentation is None
    assert "b.png" in "".join(read(tmp_path).describe_skipped())


@pytest.mark.parametrize(
    "text",
    ["b.png,,,,,\na.png,10,10,30,30,cat", HEADER + ROW + "b.png,64,48", HEADER + ROW + "b.png,64,48,cat,0,0,0,0"],
)
def test_a_row_with_no_box_lists_a_background_image(text, tmp_path):
    assert objects(write(tmp_path, text)) == {"a": [CAT], "b": []}


def test_rows_of_one_image_may_lie_apart_and_be_marked(tmp_path):
    text = "file,class,xmin,ymin,xmax,ymax,difficult\n"
    text += "a.png,cat,10,10,30,30,0\nb.png,cat,10,10,30,30,\n./a.png,cat,1,2,3,4,TRUE"
    assert objects(write(tmp_path, text)) == {"a": [CAT, ("ignored", [1, 2, 3, 4])], "b": [CAT]}


def test_splits_come_from_the_files_names_or_from_a_column(tmp_path):
    write(tmp_path / "x", HEADER + ROW, "train_labels.csv")
    write(tmp_path / "x", HEADER + ROW.replace("a.png", "b.png"), "val_labels.csv")
    write(tmp_path / "y", "split," + HEADER + "train," + ROW + "valid," + ROW.replace("a.png", "b.png"))
    assert splits(tmp_path / "x") == splits(tmp_path / "y") == {"train": ["a"], "val": ["b"]}


def test_classes_names_a_class_that_is_missing_or_a_number(tmp_path):
    write(tmp_path, "filename,xmin,ymin,xmax,ymax\na.png,10,10,30,30")
    assert read(tmp_path).class_names() == ["object"]
    assert objects(tmp_path, classes=["cat"]) == {"a": [CAT]}
    with pytest.raises(ValueError, match="--classes must give one name"):
        read(tmp_path, classes=["dog", "cat"])
    write(tmp_path, "a.png,10,10,30,30,1")
    assert objects(tmp_path, classes=["dog", "cat"]) == {"a": [CAT]}


@pytest.mark.parametrize(
    "text",
    [
        'image,wkt\na.png,"POLYGON ((0 0, 20 0, 20 10, 10 10, 0 0))"',
        "file,x1,y1,x2,y2,x3,y3,x4,y4\na,0,0,20,0,20,10,10,10",
    ],
)
def test_a_polygon_is_a_mask(text, tmp_path):
    assert pixels(annotations(write(tmp_path, text))[0]).sum() == pytest.approx(150, abs=5)


def test_a_table_of_something_else_is_listed_and_changes_nothing(tmp_path):
    write(tmp_path, "epoch,loss\n1,0.5", "history.csv", "utf-16")
    write(tmp_path, "file,number,class,score,x,y,area\nb.png,1,cat,0.9,5,5,20", "counts.csv")
    write(tmp_path, "file,cx,cy,w,h,class\nb.png,10,10,30,30,cat", "centres.csv")
    assert objects(write(tmp_path, HEADER + ROW)) == {"a": [CAT]}
    skipped = "".join(read(tmp_path).describe_skipped())
    assert all(name in skipped for name in ("history.csv", "counts.csv", "centres.csv"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HEADER + ROW + "a.png,64,48,cat,10,5,10,30,30", "line 3 .* more cells"),
        (HEADER + 'a.png,64,48,"cat,10,10,30,30\n' + ROW, "line 2 "),
        (HEADER + "a.png,64,48,cat,10,,30,30", "line 2 .* not a number"),
        (HEADER + "a.png,64,48,cat,10,10,1e999,30", "line 2 .* finite"),
        (HEADER + "a.png,64,48,cat,10,10,3e9,30", "line 2 .* outside the image"),
        (HEADER + "a.png,64,48,,10,10,30,30", "line 2 .* no class"),
        (HEADER + ROW + ",,,cat,10,10,30,30", "line 3 .* no image"),
        (HEADER + 'a.png,64,48,cat,10,10,"1,030",30', "1,030 may be a fraction"),
        ("angle," + HEADER + "20," + ROW, "line 2 .* angle"),
        ("xmin," + HEADER + "5," + ROW, "two columns called xmin"),
        (HEADER.replace("class", "Tierart") + ROW + ROW.replace("cat", "dog"), "Tierart.*--classes"),
        ("a.png,30,30,10,10,cat", "Add a header"),
        ("a.png,0,10,10,30,30", "first number of a row, or the last"),
    ],
)
def test_a_faulty_or_ambiguous_row_is_named(text, cause, tmp_path):
    with pytest.raises(ValueError, match=cause) as error:
        read(write(tmp_path, text))
    assert "labels.csv" in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named(encoding, tmp_path):
    with pytest.raises(ValueError, match=r"labels\.csv is not UTF-8"):
        read(write(tmp_path, HEADER + ROW.replace("cat", "café"), encoding=encoding))


@pytest.mark.parametrize("spelling", ["Cat", "cat.", "\uff43\uff41\uff54"])
def test_two_spellings_of_a_class_stop_until_classes_decides(spelling, tmp_path):
    write(tmp_path, HEADER + ROW + f"b.png,64,48,{spelling},10,10,30,30")
    with pytest.raises(ValueError, match=r"line 3 .* nearly 'cat'.*--classes"):
        read(tmp_path)
    assert objects(tmp_path, classes=["cat"]) == {"a": [CAT], "b": [CAT]}
    assert set(read(tmp_path, classes=["cat", spelling]).class_names()) == {"cat", spelling}


def test_names_that_look_the_same_are_one_class(tmp_path):
    write(tmp_path, HEADER + ROW.replace("cat", "caf\u00e9 cup") + "b.png,64,48,cafe\u0301\u00a0cup\u200b,1,1,5,5")
    assert read(tmp_path).class_names() == ["café cup"]
