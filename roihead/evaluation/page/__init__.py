"""report.html: one page that holds its style, its script, its figures and its pictures.

Every count is made here, for each position of the slider. The script only shows them, and sets all names as text.
"""

import base64
import hashlib
import json
import os
from collections import Counter
from importlib import resources
from string import Template
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._files import printable
from ...data.images import ImageSource
from ..attributes import describe_score
from ..errors import confusion_matrix, count_confusions, count_objects, count_verdicts
from ..evaluator import MatchedImage
from ..matching import AT_IOU_50, CORRECT, VERDICTS, Matches
from ..metrics import RECALLS, Metrics
from ..summary import EvaluationReport
from .pictures import choose_view, encode_picture, make_marks

__all__ = ["Page", "Subject"]

_SLIDER_STEPS = 100
_MAX_LISTED_CLASSES = 1000
_MAX_MATRIX_CLASSES = 20
_MAX_NAME_LENGTH = 300


class Subject(NamedTuple):
    """What was scored on what."""

    model: str
    data: str
    image_folder: str  # images are named by their paths from here
    is_oriented: bool


class Page:
    """Gathers what the page shows. Its size has a limit, whatever the number of images, classes and objects."""

    def __init__(self, subject: Subject, report: EvaluationReport, metrics: Metrics) -> None:
        self._subject = subject
        self._report = report
        self._metrics = metrics
        self._best_threshold = report.best_f1["threshold"]
        steps = [step / _SLIDER_STEPS for step in range(_SLIDER_STEPS + 1)]
        self._thresholds = sorted({*steps, self._best_threshold})
        self._images: list[dict[str, Any]] = []

    def add_image(self, image: ImageSource, matched: MatchedImage) -> None:
        """Adds one of the worst images."""
        view = choose_view(matched, self._best_threshold)
        by_type = {}
        for iou_type in self._metrics.matches:
            matches = matched.matches[iou_type]
            marks, unmarked = make_marks(matched, iou_type, view, self._thresholds, self._best_threshold)
            names = {mark["class"]: _to_text(matches.class_names[mark["class"]]) for mark in marks}
            totals = _totals(count_objects(matches), count_verdicts(matches, self._thresholds))
            by_type[iou_type] = totals | {"marks": marks, "unmarked": unmarked, "names": names}
        self._images.append(
            {
                "name": _to_text(os.path.relpath(matched.sample.path, self._subject.image_folder)),
                "size": image.size,
                "view": view._asdict() | {"zoom": view.zoom},
                "picture": encode_picture(image, view),
                "types": by_type,
            }
        )

    def to_html(self) -> str:
        report = self._report
        data = {
            "model": _to_text(self._subject.model),
            "data": _to_text(self._subject.data),
            "isOriented": self._subject.is_oriented,
            "imageCount": report.images,
            "leftOut": report.left_out,
            "trainedOn": report.trained_on,
            "atLimit": len(report.at_limit),
            "thresholds": self._thresholds,
            "bestLevel": self._thresholds.index(self._best_threshold),
            "types": {iou_type: self._figures(iou_type) for iou_type in self._metrics.matches},
            "attributes": [[_to_text(name), describe_score(score)] for name, score in report.attributes.items()],
            "images": self._images,
        }
        style = _read("report.css")
        script = _read("report.js")
        return Template(_read("report.html")).substitute(
            style=style,
            style_hash=_hash(style),
            script=script,
            script_hash=_hash(script),
            # With no "<" in it, no name can end the element that holds the data.
            data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        )

    def _figures(self, iou_type: str) -> dict[str, Any]:
        """Returns all that the page shows for one IoU type, but for the images."""
        report = self._report
        matches = self._metrics.matches[iou_type]
        precisions = self._metrics.precisions[iou_type]
        aps = {"all": report.ap, "at50": report.ap50, "at75": report.ap75, **report.sizes}
        objects = count_objects(matches)
        counts = count_verdicts(matches, self._thresholds)
        return _totals(objects, counts) | {
            "aps": {name: ap.get(iou_type) for name, ap in aps.items()},
            "curve": _in_thousandths(np.mean([precision[AT_IOU_50] for precision in precisions.values()], 0)),
            "classCount": len(matches.class_names),
            "classes": self._classes(iou_type, objects, counts),
            "matrix": self._matrix(matches),
        }

    def _classes(self, iou_type: str, objects: NDArray[Any], counts: NDArray[Any]) -> list[dict[str, Any]]:
        """Returns the classes with the lowest AP first. Those without objects have no AP, and come last."""
        matches = self._metrics.matches[iou_type]
        precisions = self._metrics.precisions[iou_type]
        aps = {name: float(precision.mean()) for name, precision in precisions.items()}
        best_thresholds = self._metrics.class_thresholds(iou_type)
        classes = []
        by_ap = sorted(enumerate(matches.class_names), key=lambda item: aps.get(item[1], np.inf))
        for index, name in by_ap[:_MAX_LISTED_CLASSES]:
            curve = precisions[name][AT_IOU_50] if name in aps else np.zeros(len(RECALLS))
            classes.append(
                {
                    "name": _to_text(name),
                    "objects": int(objects[index]),
                    "ap": aps.get(name),
                    "ap50": float(curve.mean()) if name in aps else None,
                    "bestThreshold": best_thresholds.get(name),
                    "curve": _in_thousandths(curve),
                    "correct": counts[index, CORRECT].tolist(),
                    "detections": counts[index].sum(0).tolist(),
                }
            )
        return classes

    def _matrix(self, matches: Matches) -> dict[str, Any]:
        """Returns the confusion matrix. Of many classes the most confused are named, and the rest share a row."""
        names = matches.class_names
        confusions = Counter[str | None]()
        other_errors = Counter[str | None]()
        for (labelled, detected), count in count_confusions(matches, self._best_threshold).items():
            if labelled != detected:
                totals = other_errors if None in (labelled, detected) else confusions
                totals.update({labelled: count, detected: count})
        worst_first = sorted(names, key=lambda name: (-confusions[name], -other_errors[name]))
        shown = sorted(worst_first[:_MAX_MATRIX_CLASSES])
        groups = np.array([shown.index(name) if name in shown else len(shown) for name in names])
        return {
            "names": [_to_text(name) for name in shown],
            "otherClasses": len(names) - len(shown),
            "cells": confusion_matrix(matches, groups, self._thresholds).tolist(),
        }


def _totals(objects: NDArray[Any], counts: NDArray[Any]) -> dict[str, Any]:
    """Sums the results of `count_objects` and `count_verdicts` over the classes."""
    return {"objects": int(objects.sum()), "counts": dict(zip(VERDICTS, counts.sum(0).tolist(), strict=True))}


def _to_text(name: str) -> str:
    """Returns a name with its invisible characters spelt out. A very long one loses its middle."""
    text = printable(name, line_break="\\n")
    half = _MAX_NAME_LENGTH // 2
    return text if len(text) <= _MAX_NAME_LENGTH else f"{text[:half]}…{text[-half:]}"


def _in_thousandths(values: Any) -> Any:
    return np.rint(1000 * values).astype(int).tolist()


def _read(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    """Returns the hash by which the page's content security policy allows this style or script, and no other."""
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
