"""The plot of mask AP against latency, drawn from the table of the designed models."""

from collections.abc import Sequence
from pathlib import Path

from .designed import BASELINE, INT8_SUFFIX, PEER
from .journal import Row

_DESIGNED_COLOR = "#2f6fb3"
_BASELINE_COLOR = "#666666"
_PEER_COLOR = "#c2571a"


def plot(rows: Sequence[Row], machine: str, path: Path) -> None:
    """Joins each model's two points. The peer has no AP, so it is a vertical line."""
    from matplotlib.figure import Figure

    cells = {row.cells[0]: dict(zip(row.columns, row.cells, strict=True)) for row in rows}
    ms = {name: float(row["ms"].replace(",", "")) for name, row in cells.items()}
    ap = {name: float(row["Mask AP"]) for name, row in cells.items() if name != PEER}

    picture = Figure((8, 4.8), layout="constrained")
    axes = picture.subplots()
    for name in ap:
        if name.endswith(INT8_SUFFIX):
            continue
        int8 = name + INT8_SUFFIX
        color = _BASELINE_COLOR if name == BASELINE else _DESIGNED_COLOR
        axes.plot([ms[int8], ms[name]], [ap[int8], ap[name]], color=color, linewidth=1, alpha=0.5)
        axes.plot(ms[name], ap[name], "o", color=color)
        axes.plot(ms[int8], ap[int8], "o", color=color, markerfacecolor="white")
        axes.annotate(name, (ms[name], ap[name]), (3, 7), textcoords="offset points", ha="right", color=color)
    axes.plot([], [], "o", color="black", label="float32")
    axes.plot([], [], "o", color="black", markerfacecolor="white", label="INT8")
    if PEER in ms:
        label = f"{PEER}, its bare session in float32.\nUntrained, with no COCO weights, so it has no AP"
        axes.axvline(ms[PEER], color=_PEER_COLOR, linestyle="--", linewidth=1)
        at_the_foot = axes.get_xaxis_transform()
        axes.annotate(label, (ms[PEER], 0), (6, 8), xycoords=at_the_foot, textcoords="offset points", color=_PEER_COLOR)
    axes.margins(y=0.3)
    axes.set_xlim(0, 1.1 * max(ms.values()))
    axes.set(xlabel=f"Milliseconds from a frame to its masks, on {machine}", ylabel="Mask AP on the nuclei")
    axes.legend(loc="upper right", ncols=2)
    axes.spines[["top", "right"]].set_visible(False)
    picture.savefig(path)
