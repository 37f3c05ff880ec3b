"""The plots of `roihead train` and `roihead eval`."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from .._files import atomic_write, printable
from ..structures.annotation import IOU_TYPES
from .metrics import RECALLS, Metrics

_MAX_NAMED_CLASSES = 10
_MAX_NAME_LENGTH = 30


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


def _save(figure: Figure, path: Path) -> None:
    with atomic_write(path) as draft, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a class name may have letters that the font lacks
        figure.savefig(draft)
