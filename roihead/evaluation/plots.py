"""The plots of `roihead inspect`, `roihead train` and `roihead eval`."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .._files import atomic_write, printable
from ..data.survey import SplitSurvey
from ..structures.annotation import IOU_TYPES
from .metrics import RECALLS, Metrics

_MAX_NAMED_CLASSES = 10
_MAX_NAME_LENGTH = 30
_MAX_PLOTTED_CLASSES = 80
_HISTOGRAM_BINS = 40


def plot_precision(metrics: Metrics, path: Path) -> None:
    """Plots each class's precision against recall at an IoU of 0.5. The worst classes are coloured and named."""
    columns = len(metrics.precisions)
    figure = Figure((5 * columns, 4.5), layout="constrained")
    for column, (iou_type, precisions) in enumerate(metrics.precisions.items(), start=1):
        axes = figure.add_subplot(1, columns, column)
        curves = {name: precision[0] for name, precision in precisions.items()}  # row 0 is for an IoU of 0.5
        worst_first = sorted(curves, key=lambda name: curves[name].mean())
        named = worst_first[:_MAX_NAMED_CLASSES]
        for name in worst_first[_MAX_NAMED_CLASSES:]:
            axes.plot(RECALLS, curves[name], color="lightgrey", linewidth=0.7)
        lines = [axes.plot(RECALLS, curves[name])[0] for name in named]
        # The names are set afterwards, since a legend would hide one that starts with "_" and typeset one with "$".
        legend = axes.legend(lines, ["-"] * len(lines), title="AP50")
        for text, name in zip(legend.get_texts(), named, strict=True):
            text.set(text=f"{printable(name)[:_MAX_NAME_LENGTH]} {curves[name].mean():.3f}", parse_math=False)
        title = f"By {IOU_TYPES[iou_type]}, at 0.5"
        axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.02), title=title)
    _save(figure, path)


def plot_history(history: Sequence[Mapping[str, float]], path: Path) -> None:
    """Plots the losses and the APs at each validation of a run."""
    figure = Figure((10, 4), layout="constrained")
    loss_axes, ap_axes = figure.subplots(1, 2)
    steps = [record["step"] for record in history]
    for name in history[-1]:
        values = [record[name] for record in history]
        if name in IOU_TYPES:
            ap_axes.plot(steps, values, ".-", label=IOU_TYPES[name])
        elif name.startswith("loss"):
            loss_axes.plot(steps, values, ".-", label=name)
    for axes, title in ((loss_axes, "Training loss"), (ap_axes, "Validation AP")):
        axes.set(xlabel="Step", title=title, ylim=(0, None))
        axes.legend()
    _save(figure, path)


def plot_classes(surveys: Mapping[str, SplitSurvey], path: Path) -> None:
    """Plots each class's number of objects in each split. Of very many classes, the commonest and rarest are shown."""
    totals = sum((survey.class_counts for survey in surveys.values()), Counter[str]())
    names = [name for name, _ in totals.most_common()]
    title = "Objects of each class"
    if len(names) > _MAX_PLOTTED_CLASSES:
        half = _MAX_PLOTTED_CLASSES // 2
        title = f"The {half} commonest and the {half} rarest of {len(names):,} classes"
        names = names[:half] + names[-half:]
    figure = Figure((8, 1.8 + 0.25 * len(names)), layout="constrained")
    axes = figure.add_subplot()
    starts = np.zeros(len(names))
    for split, survey in surveys.items():
        counts = [survey.class_counts[name] for name in names]
        bars = axes.barh(range(len(names)), counts, left=starts, label=split)
        starts = starts + counts
    axes.bar_label(bars, [f"{totals[name]:,}" for name in names], padding=3)
    axes.set_yticks(range(len(names)), [printable(name)[:_MAX_NAME_LENGTH] for name in names], parse_math=False)
    axes.set(xlabel="Objects", title=title, xlim=(0, 1.12 * starts.max()), ylim=(len(names) - 0.4, -0.6))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside right upper")
    _save(figure, path)


def plot_sizes(surveys: Mapping[str, SplitSurvey], path: Path) -> None:
    """Plots the objects' sizes and shapes, and how many objects the images have, in each split."""
    figure = Figure((13, 4), layout="constrained")
    side_axes, shape_axes, count_axes = figure.subplots(1, 3)
    histograms = (
        (side_axes, "Square root of the box's area, in pixels", [survey.sides for survey in surveys.values()]),
        (shape_axes, "Height of the box over its width", [survey.aspect_ratios for survey in surveys.values()]),
    )
    for axes, label, columns in histograms:
        values = np.concatenate(columns)
        bins = np.geomspace(values.min() / 1.5, values.max() * 1.5, _HISTOGRAM_BINS + 1)
        axes.hist(columns, bins, stacked=True, label=list(surveys))
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set(xlabel=label, ylabel="Objects")
    counts = [survey.objects_per_image for survey in surveys.values()]
    max_count = max(max(column) for column in counts)
    bin_width = max_count // _HISTOGRAM_BINS + 1
    count_axes.hist(counts, np.arange(0, max_count + bin_width + 1, bin_width) - 0.5, stacked=True)
    count_axes.set(xlabel="Objects in the image", ylabel="Images")
    for axis in (side_axes.yaxis, shape_axes.yaxis, count_axes.yaxis, count_axes.xaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True))
    side_axes.legend()
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with atomic_write(path) as draft, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a class name may have letters that the font lacks
        figure.savefig(draft)
