"""Ids that follow objects from frame to frame."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.commands import run
from support.onnx_models import watch_batches
from support.skips import leave_out
from support.videos import CROSSING_FRAMES, crossing_frame, write_crossing

from roihead import Detections
from roihead.data.video import Video
from roihead.inference.tracking import Tracker, import_trackers


@pytest.fixture(autouse=True)
def _needs_trackers():
    try:
        import_trackers()
    except ModuleNotFoundError as error:
        leave_out(str(error))


def make_tracker():
    return Tracker(lambda detections: detections[detections.scores >= 0.5])


def squares(*rows):
    """Each row has a square's x, label and score."""
    x, labels, scores = np.array(rows, float).reshape(-1, 3).T
    boxes = np.column_stack([x, 0 * x, x + 20, 0 * x + 20])
    return Detections({"boxes": boxes, "labels": labels.astype(int), "scores": scores})


def saved_ids(folder):
    lines = Path(folder, "videos/clip.jsonl").read_text().splitlines()
    return [[row["track_id"] for row in json.loads(line)["detections"]] for line in lines]


@pytest.mark.parametrize("is_file", [True, False])
def test_ids_hold_where_squares_of_one_class_cross(is_file, predictor):
    frames = write_crossing("clip.mp4") if is_file else map(crossing_frame, range(CROSSING_FRAMES))
    # The model's rows are always red, green and blue. The tracker sees only their boxes.
    assert [row.track_id.tolist() for row in predictor.stream(frames, track=True)] == [[1, 2, 3]] * CROSSING_FRAMES


def test_ids_hold_with_rows_in_any_order_and_frames_dropped(predictor):
    generator = np.random.default_rng(0)
    for _ in range(10):
        tracker = make_tracker()
        ids = set()
        steps = generator.integers(1, 4, 13)
        for number in np.cumsum(steps) - steps[0]:
            order = generator.permutation(3)
            tracked = tracker.update(predictor(crossing_frame(number))[order], number / 25)
            ids.add(tuple(tracked.track_id[np.argsort(order)]))
        assert len(ids) == 1
        assert sorted(*ids) == [1, 2, 3]


def test_a_weak_detection_continues_a_track_and_starts_none():
    tracker = make_tracker()
    assert tracker.update(squares((0, 1, 0.9), (50, 1, 0.2)), 0).track_id.tolist() == [1, -1]
    assert tracker.update(squares((50, 1, 0.3), (1, 1, 0.2)), 0.04).track_id.tolist() == [-1, 1]


def test_an_id_stays_with_its_class_and_is_never_used_again():
    tracker = make_tracker()
    assert tracker.update(squares((0, 1, 0.9)), 0).track_id.tolist() == [1]
    assert tracker.update(squares((0, 2, 0.9)), 0.1).track_id.tolist() == [2]
    assert tracker.update(squares((0, 1, 0.9)), 0.5).track_id.tolist() == [1]
    for step in range(6, 20):
        assert tracker.update(squares(), step / 10).track_id.tolist() == []
    assert tracker.update(squares((0, 1, 0.9)), 2).track_id.tolist() == [3]


@pytest.mark.filterwarnings("error")
def test_ids_hold_across_times_that_are_far_apart_equal_or_falling():
    tracker = make_tracker()
    assert [tracker.update(squares((0, 1, 0.9)), time).track_id[0] for time in (0, 5, 10, 10, 3)] == [1] * 5


def test_oriented_boxes_are_tracked_with_their_masks_and_boxes_of_nan_are_not():
    tracker = make_tracker()
    for step in range(3):
        boxes = np.array([[30.0 + step, 30, 40, 10, 0.5], [np.nan] * 5])
        columns = {"boxes": boxes, "labels": np.ones(2, int), "scores": np.ones(2), "masks": np.ones((2, 1, 4, 4))}
        tracked = tracker.update(Detections(columns, {"boxes": "oriented", "masks": "masks"}), step / 25)
        assert list(tracked) == [*columns, "track_id"]
        assert tracked.track_id.tolist() == [1, -1]


def test_detect_saves_and_draws_the_ids_and_resumes_with_the_same(finder, monkeypatch):
    command = "detect", finder, write_crossing("clip.mp4")
    assert run(*command, "-o", "plain")[0] == 0
    batches = []

    def fail_midway(size):
        batches.append(size)
        if len(batches) == 5:
            raise RuntimeError("the runtime failed")

    watch_batches(monkeypatch, fail_midway)
    assert run(*command, "--track")[0] == 1
    assert run(*command, "--track", "--resume")[0] == 0
    assert sum(batches) < 1.5 * CROSSING_FRAMES
    assert saved_ids("detections") == [[1, 2, 3]] * CROSSING_FRAMES
    plain, tracked = (next(iter(Video(Path(folder, "videos/clip.mp4")))).pixels for folder in ("plain", "detections"))
    assert np.abs(plain.astype(int) - tracked).max() > 100


def test_tracking_stops_before_the_work_without_a_video_or_its_library(finder, predictor, monkeypatch):
    Image.fromarray(crossing_frame(0)).save("a.png")
    assert "--track needs a video" in run("detect", finder, "a.png", "--track")[2]
    monkeypatch.setitem(sys.modules, "trackers", None)
    assert "pip install trackers" in run("detect", finder, write_crossing("clip.mp4", 1), "--track")[2]
    assert not Path("detections").exists()
    with pytest.raises(ModuleNotFoundError, match="pip install trackers"):
        predictor.stream("clip.mp4", track=True)
