"""Writes the files of a report: the page, the figures, a plot and the worst images."""

import dataclasses
import json
from collections.abc import Iterable

from PIL import Image

from .._output_folder import OutputFolder
from ..data.drawing import draw
from ..data.images import ImageSource, open_image
from ..structures.bands import Bands
from .evaluator import MatchedImage
from .metrics import Metrics
from .page import Page, Subject
from .summary import MAX_WORST_IMAGES, EvaluationReport

PAGE_NAME = "report.html"
_REPORT_NAME = "report.json"
_PLOT_NAME = "precision_recall.png"
_PICTURE_NAMES = [f"worst/{number:02}.jpg" for number in range(1, MAX_WORST_IMAGES + 1)]
FILE_NAMES = [PAGE_NAME, _REPORT_NAME, _PLOT_NAME, *_PICTURE_NAMES]
_MAX_PICTURE_SIZE = 4000, 4000
_JPEG_QUALITY = 90


def write_report(
    folder: OutputFolder,
    subject: Subject,
    report: EvaluationReport,
    metrics: Metrics,
    worst: Iterable[MatchedImage],
    bands: Bands,
) -> None:
    """Writes `FILE_NAMES`. The worst images are opened one at a time, with the model's `bands`."""
    from .plots import plot_precision  # matplotlib is slow to import

    with folder.write(_REPORT_NAME) as draft:
        draft.write_text(json.dumps(dataclasses.asdict(report), indent=2), encoding="utf-8")
    with folder.write(_PLOT_NAME) as draft:
        plot_precision(metrics, draft)
    page = Page(subject, report, metrics)
    for name, matched in zip(_PICTURE_NAMES, worst, strict=False):
        image = open_image(matched.sample.path, bands, windowed=True)
        page.add_image(image, matched)
        with folder.write(name) as draft:
            _side_by_side(image, matched, report.best_f1["threshold"]).save(draft, quality=_JPEG_QUALITY)
    with folder.write(PAGE_NAME) as draft:
        draft.write_bytes(page.to_html().encode())


def _side_by_side(image: ImageSource, matched: MatchedImage, min_score: float) -> Image.Image:
    """Draws an image's annotations on the left, and its detections on the right, under the data set's class names."""
    matches = matched.matches["bbox"]
    detections = matched.detections.with_columns({"labels": matches.classes})[matches.scores >= min_score]
    detections.class_names = matches.class_names
    is_oriented = any(annotation.oriented_box for annotation in matched.sample.annotations)
    left = draw(image, matched.sample.to_detections(matches.class_names, is_oriented))
    right = draw(image, detections)
    picture = Image.new("RGB", (left.width + right.width, left.height))
    picture.paste(left, (0, 0))
    picture.paste(right, (left.width, 0))
    picture.thumbnail(_MAX_PICTURE_SIZE)
    return picture
