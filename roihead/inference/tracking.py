"""Gives each object an id that it keeps from frame to frame, through ByteTrack from the library `trackers`."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..structures.detections import TRACK_COLUMN, Detections

NO_TRACK = -1
_ROW = "row before tracking"  # a column that finds the rows again after a selection
# ByteTrack forgets an object after a second unseen. Where frames are far apart, as with a slow model on a live source,
# it would forget all of them at each frame. So its clock runs by at most this much from one frame to the next.
_MAX_STEP = 0.25
_MIN_STEP = 0.001  # it warns of a clock that stands still


def import_trackers() -> tuple[Any, Any]:
    """Returns the modules `trackers` and `supervision`."""
    try:
        import supervision
        import trackers
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("tracking needs the library trackers. Run pip install trackers") from error
    return trackers, supervision


class Tracker:
    """Follows the objects of one video. Each class is tracked by itself, and ids count from 1 across all classes.

    Args:
        confident: selects the detections that may start a track. The others can only continue one.
    """

    def __init__(self, confident: Callable[[Detections], Detections]) -> None:
        self._trackers, self._supervision = import_trackers()
        self._confident = confident
        self._by_label: dict[int, Any] = {}
        self._new_ids = itertools.count(1)
        self._last_time = 0.0
        self._clock = 0.0

    def update(self, detections: Detections, time: float) -> Detections:
        """Returns the next frame's detections with the column `track_id`. `time` is the frame's, in seconds."""
        self._clock += min(max(time - self._last_time, _MIN_STEP), _MAX_STEP)
        self._last_time = time
        boxes = detections.box_kind.to_upright(detections.boxes.astype(float))
        is_confident = np.zeros(len(detections), bool)
        is_confident[self._confident(_without_masks(detections))[_ROW]] = True

        ids = np.full(len(detections), NO_TRACK, np.int64)
        is_finite = np.isfinite(boxes).all(axis=1)
        for label in sorted({*self._by_label, *detections.labels[is_confident].tolist()}):
            rows = np.flatnonzero((detections.labels == label) & is_finite)
            ids[rows] = self._update_class(label, boxes[rows], is_confident[rows])
        return detections.with_columns({TRACK_COLUMN: ids})

    def _update_class(self, label: int, boxes: NDArray[Any], is_confident: NDArray[np.bool_]) -> NDArray[np.int64]:
        if label not in self._by_label:
            self._by_label[label] = self._trackers.ByteTrackTracker()
        tracker = self._by_label[label]
        # ByteTrack only compares scores with its thresholds, so 1 and 0 make it follow ours. It reorders the rows.
        candidates = self._supervision.Detections(
            boxes, confidence=is_confident.astype(float), data={_ROW: np.arange(len(boxes))}
        )
        tracked = tracker.update(candidates, timestamp=self._clock)
        ids = np.full(len(boxes), NO_TRACK, np.int64)
        if len(tracked):
            ids[tracked.data[_ROW]] = tracked.tracker_id

        # It has started a track for each confident row that matched none, in their order, and would number it only in
        # the next frame. Numbering it here gives an object its id from the start, and one that no other class has.
        new_rows = np.flatnonzero(is_confident & (ids == NO_TRACK))
        new_tracks = [track for track in tracker.tracks if track.tracker_id == NO_TRACK]
        for row, track in zip(new_rows, new_tracks, strict=True):
            track.tracker_id = next(self._new_ids)
            ids[row] = track.tracker_id
        if not tracker.tracks:
            del self._by_label[label]
        return ids


def _without_masks(detections: Detections) -> Detections:
    """Returns the detections with their rows numbered, and without the masks, which a selection would copy."""
    numbered = detections.with_columns({_ROW: np.arange(len(detections))})
    for name in detections.mask_columns:
        del numbered[name]
    return numbered
