"""The results as Markdown tables, printed as they come, and as a chart."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from .timing import Comparison

_MARKER = "<!-- make bench writes what lies between these marks -->\n"


def times(ratio: float) -> str:
    decimals = 1 if ratio >= 0.1 else 2
    return f"{ratio:.{decimals}f}\N{MULTIPLICATION SIGN}"


def figure(milliseconds: float) -> str:
    return f"{milliseconds:,.0f}" if milliseconds >= 100 else f"{milliseconds:.3g}"


class Page:
    def __init__(self, heading: str) -> None:
        self.text = ""
        self._add(heading)

    def _add(self, line: str) -> None:
        print(line, flush=True)
        self.text += f"{line}\n"

    def table(self, title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        for index, row in enumerate(rows):
            if index == 0:
                self._add(f"\n## {title}\n\n| {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) - 1)}")
            self._add(f"| {' | '.join(row)} |")

    def comparisons(self, title: str, results: Iterable[Comparison]) -> list[Comparison]:
        finished = []

        def rows() -> Iterator[list[str]]:
            for row in results:
                finished.append(row)
                yield [row.name, figure(row.ours), row.peer_name, figure(row.peer), times(row.peer / row.ours)]

        self.table(title, ["Workload", "roihead, ms", "Peer", "Peer, ms", "Ratio"], rows())
        return finished

    def insert_into(self, path: Path) -> None:
        before, _, after = path.read_text(encoding="utf-8").split(_MARKER)
        path.write_text(_MARKER.join([before, f"{self.text}\n", after]), encoding="utf-8")


def chart(results: Sequence[Comparison], machine: str, path: Path) -> None:
    from matplotlib.figure import Figure

    ratios = [result.peer / result.ours for result in results]
    picture = Figure((8, 1 + 0.28 * len(results)), layout="constrained")
    axes = picture.subplots()
    bars = axes.barh([result.name for result in results], [ratio - 1 for ratio in ratios], left=1, color="#2f6fb3")
    axes.bar_label(bars, list(map(times, ratios)), padding=3)
    axes.set(xscale="log", xlim=(min(1, *ratios), 2 * max(ratios)), xlabel=f"Times as fast as the peer, on {machine}")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    picture.savefig(path)
