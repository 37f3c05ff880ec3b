"""The figures of report.json."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..structures.dataset import Sample
from .errors import Mistakes, count_confusions, count_errors, count_mistakes
from .metrics import ImageMatches, Metrics
from .sizes import SIZES

MAX_WORST_IMAGES = 12

Ap = dict[str, float]  # the AP for each IoU type


@dataclass(frozen=True)
class WorstImage:
    """An image with many mistakes: its counts of missed objects and of wrong detections."""

    file: str
    missed: int
    wrong: int


@dataclass(frozen=True)
class EvaluationReport:
    """The keys of report.json. `evaluate` explains them."""

    images: int
    left_out: int
    trained_on: int
    at_limit: list[str]
    ap: Ap
    ap50: Ap
    ap75: Ap
    sizes: dict[str, Ap]
    classes: dict[str, Ap]
    best_f1: dict[str, float]
    class_thresholds: dict[str, float]
    errors: dict[str, dict[str, int]]
    confusion: dict[str, list[dict[str, Any]]]
    worst: list[WorstImage]
    attributes: dict[str, dict[str, Any]]


def find_worst(images: Sequence[ImageMatches], min_score: float) -> dict[int, Mistakes]:
    """Returns the indices of the images with the most mistakes by boxes, the worst first, and their mistakes."""
    mistakes = [count_mistakes(matches["bbox"], min_score) for matches in images]
    with_mistakes = [index for index, counts in enumerate(mistakes) if sum(counts) > 0]
    worst = sorted(with_mistakes, key=lambda index: sum(mistakes[index]), reverse=True)[:MAX_WORST_IMAGES]
    return {index: mistakes[index] for index in worst}


def summarise(
    metrics: Metrics,
    samples: Sequence[Sample],
    worst: dict[int, Mistakes],
    class_names: Sequence[str],
    left_out: int,
    trained_on: int,
    at_limit: list[str],
) -> EvaluationReport:
    """Gathers the figures of the scored samples. Classes are listed in the order of `class_names`."""
    best_f1 = metrics.best_f1()
    thresholds = metrics.class_thresholds()
    confusion = {
        iou_type: [
            cell._asdict() | {"count": count}
            for cell, count in count_confusions(matches, best_f1.threshold).most_common()
        ]
        for iou_type, matches in metrics.matches.items()
    }
    return EvaluationReport(
        images=len(samples),
        left_out=left_out,
        trained_on=trained_on,
        at_limit=at_limit,
        ap=metrics.ap(),
        ap50=metrics.ap(0.5),
        ap75=metrics.ap(0.75),
        sizes={size: metrics.size_ap(size) for size in SIZES if size != "all"},
        classes={name: metrics.class_ap(name) for name in class_names if name in metrics.precisions["bbox"]},
        best_f1=best_f1._asdict(),
        class_thresholds={name: thresholds[name] for name in class_names if name in thresholds},
        errors={iou_type: count_errors(matches, best_f1.threshold) for iou_type, matches in metrics.matches.items()},
        confusion=confusion,
        worst=[WorstImage(samples[index].path, *mistakes) for index, mistakes in worst.items()],
        attributes=metrics.attributes(),
    )
