"""The results as Markdown, and as a chart."""

import itertools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from .journal import Entry, Row

_MARKER = "<!-- make bench writes what lies between these marks -->\n"
_TABLE_START = re.compile(r"^(?=## )", re.MULTILINE)
_MAX_NAMES = 6  # that are listed for one reason
_MAX_FAILURES = 40  # that are shown in full
_MAX_FAILURE_LINES = 25


def times(ratio: float) -> str:
    decimals = 1 if ratio >= 0.1 else 2
    return f"{ratio:.{decimals}f}\N{MULTIPLICATION SIGN}"


def figure(milliseconds: float) -> str:
    return f"{milliseconds:,.0f}" if milliseconds >= 100 else f"{milliseconds:.3g}"


def table_line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |\n"


def tables(rows: Sequence[Row], caption: str = "") -> str:
    """Returns a section for each table, with `caption` between its title and its rows."""
    text = ""
    for (title, columns), table_rows in itertools.groupby(rows, key=lambda row: (row.table, row.columns)):
        text += f"\n## {title}\n\n"
        if caption:
            text += f"{caption}\n\n"
        text += f"{table_line(columns)}|---|{'--:|' * (len(columns) - 1)}\n"
        text += "".join(table_line(row.cells) for row in table_rows)
    return text


def left_out_section(entries: Sequence[Entry]) -> str:
    """Lists each reason once, with what it kept from running."""
    names_by_reason = defaultdict(list)
    for entry in entries:
        names_by_reason[entry.reason].append(entry.name)
    text = "\n## Left out\n\n" if entries else ""
    for reason, names in names_by_reason.items():
        listed = names[:_MAX_NAMES]
        if len(names) > _MAX_NAMES:
            listed.append(f"and {len(names) - _MAX_NAMES} more")
        text += f"- {reason}: {'; '.join(listed)}\n"
    return text


def failures_section(entries: Sequence[Entry]) -> str:
    """Shows the end of each failure's message."""
    text = "\n## Failures\n" if entries else ""
    for entry in entries[:_MAX_FAILURES]:
        ending = "\n".join(entry.reason.splitlines()[-_MAX_FAILURE_LINES:])
        text += f"\n### {entry.name}\n\n```\n{ending}\n```\n"
    if len(entries) > _MAX_FAILURES:
        text += "\n### Further failures\n\n"
        text += "".join(f"- {entry.name}\n" for entry in entries[_MAX_FAILURES:])
    return text


def replace_tables(path: Path, sections: Mapping[str, str], titles: Sequence[str]) -> None:
    """Puts each of `sections` between the page's marks, by its title, and keeps the other tables there.

    Args:
        titles: the order of the tables. Any others come last.
    """
    before, old_text, after = path.read_text(encoding="utf-8").split(_MARKER)
    introduction, *old_sections = _TABLE_START.split(old_text)
    by_title = {section.partition("\n")[0].removeprefix("## "): section for section in old_sections}
    by_title.update(sections)
    ordered = [by_title[title] for title in dict.fromkeys([*titles, *by_title]) if title in by_title]
    text = introduction + "".join(f"{section.strip()}\n\n" for section in ordered)
    path.write_text(_MARKER.join([before, text, after]), encoding="utf-8")


def chart(rows: Sequence[Row], machine: str, path: Path) -> None:
    from matplotlib.figure import Figure

    speedups = {row.cells[0]: row.speedup for row in rows if row.speedup}
    ratios = list(speedups.values())
    picture = Figure((8, 1 + 0.28 * len(ratios)), layout="constrained")
    axes = picture.subplots()
    bars = axes.barh(list(speedups), [ratio - 1 for ratio in ratios], left=1, color="#2f6fb3")
    axes.bar_label(bars, list(map(times, ratios)), padding=3)
    axes.set(xscale="log", xlim=(min(1, *ratios), 2 * max(ratios)), xlabel=f"Times as fast as the peer, on {machine}")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    picture.savefig(path)
