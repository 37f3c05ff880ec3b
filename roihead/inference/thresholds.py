"""Holds a Predictor's thresholds against those of its file, which are either built in or inputs."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..structures.metadata import Metadata
from ..structures.selection import Classes, ScoreThresholds, Selection
from .options import PredictorOptions


def choose_selection(
    metadata: Metadata,
    inputs: Collection[str],
    options: PredictorOptions,
    score_thresh: ScoreThresholds | None,
    classes: Classes | None,
) -> Selection:
    """Returns what a call keeps. Raises if the file has dropped detections that it asks for.

    Args:
        inputs: the names of the file's inputs.
        score_thresh, classes: the call's arguments. For a class that they leave open, the options hold.
    """
    selection = Selection.parse(metadata, options.score_thresh, options.classes)
    selection = selection.updated(Selection.parse(metadata, score_thresh, classes))
    file_threshold = metadata.score_threshold or 0
    lowest = selection.lowest_threshold(metadata)
    if "score_threshold" in inputs:
        # If one class lowers the file's threshold, the others must still keep it.
        if lowest < file_threshold and selection.threshold is None:
            selection = Selection(file_threshold, selection.class_thresholds, selection.labels)
    elif np.float32(lowest) < np.float32(file_threshold):
        raise ValueError(
            f"{options.path} drops scores of up to {file_threshold:g}, so it cannot give those above {lowest:g}. "
            f"Export it again with --score-thresh {lowest:g}, or with --threshold-inputs"
        )
    if "iou_threshold" not in inputs and options.nms_thresh not in (None, metadata.iou_threshold):
        raise ValueError(
            f"the NMS threshold of {options.path} is built in. Export it again with --nms-thresh "
            f"{options.nms_thresh:g}, or with --threshold-inputs"
        )
    return selection


def threshold_inputs(
    metadata: Metadata, inputs: Collection[str], selection: Selection, nms_thresh: float | None
) -> dict[str, NDArray[Any]]:
    """Returns the value of each threshold that the file takes as an input, by the name of the input."""
    thresholds = {
        "score_threshold": selection.lowest_threshold(metadata),
        "iou_threshold": metadata.iou_threshold if nms_thresh is None else nms_thresh,
    }
    return {name: np.array([value], np.float32) for name, value in thresholds.items() if name in inputs}
