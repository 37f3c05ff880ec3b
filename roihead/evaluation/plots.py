"""The plots of `roihead train` and `roihead eval`."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from .._files import atomic_write, printable
from ..structures.annotations import KINDS
from .metrics import RECALLS, Scores

_MAX_CLASSES = 10


def plot_precision(scores: Scores, path: Path) -> None:
    """Each class has a curve. The worst are coloured and named."""
    figure = Figure((5 * len(scores.curves), 4.5), layout="constrained")
    for place, (kind, curves) in enumerate(scores.curves.items(), start=1):
        axes, names = (
            figure.add_subplot(1, len(scores.curves), place),
            sorted(curves, key=lambda x: curves[x][0].mean()),
        )
        for name in names[_MAX_CLASSES:]:
            axes.plot(RECALLS, curves[name][0], color="lightgrey", linewidth=0.7)
        lines = [axes.plot(RECALLS, curves[name][0])[0] for name in names[:_MAX_CLASSES]]
        legend = [f"{printable(name)[:30]} {curves[name][0].mean():.3f}" for name in names[:_MAX_CLASSES]]
        for text, name in zip(axes.legend(lines, ["-"] * len(lines), title="AP50").get_texts(), legend, strict=True):
            text.set(text=name, parse_math=False)
        axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.02), title=f"By {KINDS[kind]}, at 0.5")
    _save(figure, path)


def plot_metrics(rows: Sequence[Mapping[str, float]], path: Path) -> None:
    figure = Figure((10, 4), layout="constrained")
    losses, aps = figure.subplots(1, 2)
    for name in (name for name in rows[-1] if name.startswith("loss") or name in KINDS):
        axes, label = (aps, KINDS[name]) if name in KINDS else (losses, name)
        axes.plot([row["step"] for row in rows], [row[name] for row in rows], ".-", label=label)
    for axes, title in ((losses, "Training loss"), (aps, "Validation AP")):
        axes.set(xlabel="Step", title=title, ylim=(0, None))
        axes.legend()
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with atomic_write(path) as draft, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(draft)
