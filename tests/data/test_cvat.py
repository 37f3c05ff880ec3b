"""CVAT's own XML, for images and for video."""

import itertools
import math

import numpy as np
import pytest
from support.datasets import put
from support.label_checks import BLANK, CAT, SIZE, annotations, filled, objects, pixels, read, splits

from roihead import rotated


def box(extra='label="cat"', inner=""):
    return f'<box xtl="10" ytl="10" xbr="30" ybr="30" {extra}>{inner}</box>'


def write(root, body, images=("a",), meta=""):
    put(root / "annotations.xml", f"<annotations><version>1.1</version><meta>{meta}</meta>{body}</annotations>")
    for name in images:
        put(root / "images" / f"{name}.png", BLANK)
    return root


def image(shapes, name="a", extra=""):
    return f'<image id="0" name="{name}.png" width="64" height="48" {extra}>{shapes}</image>'


def test_boxes_keep_the_order_of_classes_and_their_marks(tmp_path):
    meta = "<job><labels><label><name>dog</name></label><label><name>cat</name></label></labels></job>"
    hard = box(inner='<attribute name="Difficult">true</attribute>')
    easy = box('label="dog" occluded="1"', '<attribute name="difficult">false</attribute>')
    write(tmp_path, image(box() + hard + easy) + image('<tag label="night"/>', "b"), "ab", meta)
    assert objects(tmp_path) == {"a": [CAT, ("ignored", CAT[1]), ("dog", CAT[1])], "b": []}
    assert read(tmp_path / "annotations.xml").class_names() == ["dog", "cat"]


def test_a_box_and_an_ellipse_turn_clockwise(tmp_path):
    turned = '<box label="cat" xtl="10" ytl="20" xbr="50" ybr="24" rotation="30"/>'
    write(tmp_path, image(turned + '<ellipse label="cat" cx="30" cy="22" rx="20" ry="4" rotation="30"/>'))
    rectangle, ellipse = annotations(tmp_path)
    corners = rotated.to_corners(rectangle.oriented_box)
    assert corners[corners[:, 0].argmax(), 1] > 22  # the right end has gone down
    assert rectangle.oriented_box == pytest.approx([30, 22, 40, 4, -30])
    assert pixels(ellipse)[30, 44]
    assert not pixels(ellipse)[13, 44]
    assert pixels(ellipse).sum() == pytest.approx(math.pi * 20 * 4, rel=0.04)
    assert ellipse.box[2] == pytest.approx(30 + math.sqrt(300 + 4))


def test_small_angles_stop_until_their_unit_is_given(tmp_path):
    write(tmp_path, image('<box label="cat" xtl="10" ytl="20" xbr="50" ybr="24" rotation="0.5"/>' + box()))
    with pytest.raises(ValueError, match=r"annotations.xml.*--angles degrees\|radians"):
        read(tmp_path)
    assert annotations(tmp_path, angles="degrees")[0].oriented_box[4] == pytest.approx(-0.5)
    assert annotations(tmp_path, angles="radians")[0].oriented_box[4] == pytest.approx(-28.648, abs=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_a_painted_mask_keeps_its_pixels(seed, tmp_path):
    rng = np.random.default_rng(seed)
    height, width = SIZE if seed == 0 else rng.integers(2, SIZE)
    top, left = rng.integers(0, [SIZE[0] - height + 1, SIZE[1] - width + 1])
    crop = rng.random((height, width)) < 0.6
    counts = [0] * int(crop[0, 0]) + [len(list(run)) for _, run in itertools.groupby(crop.ravel())]
    place = f'left="{left}" top="{top}" width="{width}" height="{height}"'
    write(tmp_path, image(f'<mask label="cat" rle="{str(counts)[1:-1]}" {place}/>'))
    expected = np.zeros(SIZE, bool)
    expected[top : top + height, left : left + width] = crop
    assert (pixels(annotations(tmp_path)[0]) == expected).all()


def test_a_group_of_one_label_is_one_object(tmp_path):
    polygon = '<polygon label="cat" points="0,0;4,0;4,5;0,5" group_id="3"/>'
    mask = '<mask label="cat" rle="0, 6" left="10" top="1" width="3" height="2" group_id="3"/>'
    write(tmp_path, image(polygon + mask + box('label="hat" group_id="3"') + 2 * box('label="dog" group_id="0"')))
    cat, *others = annotations(tmp_path)
    assert (pixels(cat) == filled(0, 0, 4, 5) | filled(10, 1, 13, 3)).all()
    assert [item.class_name for item in others] == ["hat", "dog", "dog"]


def test_a_skeleton_gives_keypoints_to_its_group_or_is_an_object(tmp_path):
    points = (
        '<points label="nose" outside="0" occluded="0" points="12,13"/>'
        '<points label="ear" outside="0" occluded="1" points="20,25"/>'
        '<points label="tail" outside="1" occluded="0" points="60,40"/>'
    )
    grouped = box('label="cat" group_id="1"') + f'<skeleton label="pose" group_id="1">{points}</skeleton>'
    write(tmp_path, image(grouped + f'<skeleton label="dog">{points}</skeleton>'))
    assert objects(tmp_path) == {"a": [CAT, ("dog", [12, 13, 20, 25])]}
    assert read(tmp_path).keypoint_names == ["nose", "ear", "tail"]
    assert [item.keypoints for item in annotations(tmp_path)] == 2 * [[12, 13, 2, 20, 25, 1, 0, 0, 0]]


def test_points_count_in_a_group_and_an_image_of_lines_is_no_background(tmp_path):
    grouped = box('label="cat" group_id="1"') + '<points label="eye" points="12,13;20,13" group_id="1"/>'
    write(tmp_path, image(grouped) + image('<polyline label="cat" points="1,1;9,9"/>', "b"), "ab")
    assert objects(tmp_path) == {"a": [CAT]}
    assert annotations(tmp_path)[0].keypoints == [12, 13, 2, 20, 13, 2]
    assert "b.png" in "".join(read(tmp_path).describe_skipped())


def test_the_subsets_of_a_project_are_its_splits(tmp_path):
    body = image(box(), extra='subset="Train"') + image(box('label="dog"'), extra='subset="Validation"')
    dataset = read(write(tmp_path, body, ["Train/a", "Validation/a"]))
    assert dataset.splits["train"][0].path.endswith("Train/a.png")
    assert dataset.splits["val"][0].path.endswith("Validation/a.png")
    assert dataset.splits["val"][0].annotations[0].class_name == "dog"


def track(outside_by_frame, extra=""):
    shapes = "".join(box(f'frame="{frame}" outside="{outside}"') for frame, outside in outside_by_frame.items())
    return f'<track id="0" label="cat" {extra}>{shapes}</track>'


def task(last, extra=""):
    size = "<original_size><width>64</width><height>48</height></original_size>"
    return f"<task><labels/><start_frame>0</start_frame><stop_frame>{last}</stop_frame>{size}{extra}</task>"


def frames(*numbers):
    return [f"frame_{number:06}" for number in numbers]


def test_a_track_labels_its_frames_until_it_leaves(tmp_path):
    write(tmp_path, track({1: 0, 2: 0, 3: 1}), frames(0, 1, 2, 3, 4), task(3))
    assert objects(tmp_path) == dict(zip(frames(0, 1, 2, 3), [[], [CAT], [CAT], []], strict=True))
    assert "frame_000004" in "".join(read(tmp_path).describe_skipped())


def test_frames_between_the_steps_of_a_task_were_never_labelled(tmp_path):
    write(tmp_path, track({0: 0, 2: 0}), frames(0, 1, 2), task(2, "<frame_filter>step=2</frame_filter>"))
    assert list(objects(tmp_path)) == frames(0, 2)


def test_tracks_over_named_images_follow_their_order(tmp_path):
    write(tmp_path, track({1: 0}), "ab", task(1, "<size>2</size>"))
    assert objects(tmp_path) == {"a": [], "b": [CAT]}


def test_each_video_of_a_project_has_its_own_frames(tmp_path):
    tasks = task(1, "<id>7</id><subset>train</subset>") + task(0, "<id>8</id><subset>val</subset>")
    body = track({1: 0}, 'task_id="7" subset="train"') + track({0: 0}, 'task_id="8" subset="val"')
    names = ["train/frame_000000", "train/frame_000001", "val/frame_000000"]
    write(tmp_path, body, names, f"<project><tasks>{tasks}</tasks></project>")
    assert splits(tmp_path) == {"train": frames(0, 1), "val": frames(0)}
    assert [len(sample.annotations) for sample in read(tmp_path).splits["train"]] == [0, 1]


@pytest.mark.parametrize(
    ("body", "images", "cause"),
    [
        (track({0: 0, 2: 0}), frames(0, 1, 2), "no shape in frame 1"),
        (track({0: 0}), frames(1, 2, 3), "count from 0"),
        (track({0: 0}), [], "Save images"),
        (image('<box label="cat" xtl="1" ytl="1" xbr="nan" ybr="5"/>'), "a", "box cat on line 1.*finite"),
        (image('<box label="cat" xtl="1" ytl="1" ybr="5"/>'), "a", "no xbr"),
        (image('<polygon label="cat" points="1,5,1,5;9,5,1,5;3,3"/>'), "a", "x,y;x,y"),
        (image('<polygon label="cat" points="1,1;3e9,1;3,3"/>'), "a", "outside the image"),
        (image('<mask label="cat" rle="1, 2" left="0" top="0" width="2" height="2"/>'), "a", "add up"),
        (image('<mask label="cat" rle="0, 1" left="0" top="0" width="9e5" height="9e5"/>'), "a", "does not fit"),
        (image("<box"), "a", "XML"),
    ],
)
def test_a_faulty_file_is_named(body, images, cause, tmp_path):
    with pytest.raises(ValueError, match=f"annotations.xml.*{cause}"):
        read(write(tmp_path, body, images, task(2)))
