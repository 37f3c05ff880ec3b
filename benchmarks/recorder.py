"""Measures groups of workloads. Each row is recorded as it comes, and a row that fails costs no other."""

import contextlib
import itertools
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from . import cuda_context, report
from .journal import Entry, Journal, Outcome, Row
from .timing import compare
from .workloads import LeftOut, Setup, Unavailable, Workload

_COMPARISON_COLUMNS = ("Workload", "roihead, ms", "Peer", "Peer, ms", "Ratio")


class BrokenContextError(Exception):
    """Nothing more can be measured in this process."""


@dataclass(frozen=True)
class Group:
    """Some rows of one table. `rows` yields workloads to time, or the cells of rows that it has measured itself."""

    name: str
    table: str
    rows: Callable[[Setup], Iterator[Workload | list[str] | LeftOut]]
    columns: tuple[str, ...] = _COMPARISON_COLUMNS
    runs_on_gpu: bool = True
    max_repeats: int | None = None  # for a group whose calls take seconds

    def repeats(self, setup: Setup) -> int:
        return min(setup.repeats, self.max_repeats or setup.repeats)


class Recorder:
    """Prints the tables, and keeps the file `output` up to date. It skips what `journal` has as finished."""

    def __init__(self, setup: Setup, heading: str, journal: Journal, output: Path | None) -> None:
        self._setup = setup
        self._heading = heading
        self._journal = journal
        self._output = output
        self._printed_length = 0
        self._publish()

    def tables(self) -> str:
        return f"{self._heading}\n{report.tables(self._journal.rows())}"

    def notes(self) -> str:
        left_out = report.left_out_section(self._journal.with_outcome(Outcome.LEFT_OUT))
        return left_out + report.failures_section(self._journal.with_outcome(Outcome.FAILED))

    def measure(self, group: Group) -> None:
        name = f"{group.name} ({group.table})"
        if self._journal.is_finished(name):
            return
        with self._recording_errors(name):
            if self._setup.gpu and not group.runs_on_gpu:
                raise Unavailable("is measured only on a CPU")
            rows = group.rows(replace(self._setup, repeats=group.repeats(self._setup)))
            for index in itertools.count(1):
                self._journal.add(Entry(name, Outcome.STARTED))  # so that a crash between rows is the group's
                row = next(rows, None)
                if row is None:
                    break
                if isinstance(row, Workload):
                    self._time(group, row)
                elif isinstance(row, LeftOut):
                    self._journal.add(Entry(row.name, Outcome.LEFT_OUT, row.reason))
                    self._publish()
                else:
                    self._add_row(f"{name}, row {index}", Row(group.table, list(group.columns), row))
            self._journal.add(Entry(name, Outcome.PASSED))

    def _time(self, group: Group, workload: Workload) -> None:
        if self._journal.is_finished(workload.name):
            return
        self._journal.add(Entry(workload.name, Outcome.STARTED))
        with self._recording_errors(workload.name):
            ours, peer = compare(workload, self._setup.gpu, group.repeats(self._setup))
            speedup = peer / ours
            cells = [workload.name, report.figure(ours), workload.peer_name, report.figure(peer), report.times(speedup)]
            self._add_row(workload.name, Row(group.table, list(group.columns), cells, speedup))

    def _add_row(self, name: str, row: Row) -> None:
        self._journal.add(Entry(name, Outcome.PASSED, row=row))
        self._publish()

    @contextlib.contextmanager
    def _recording_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except BrokenContextError:
            raise
        except Exception as error:
            reason = _reason_to_leave_out(error)
            if reason:
                self._journal.add(Entry(name, Outcome.LEFT_OUT, reason))
            else:
                self._journal.add(Entry(name, Outcome.FAILED, traceback.format_exc()))
                print(f"{name} failed, with {type(error).__name__}", file=sys.stderr)
            self._publish()
            if cuda_context.is_broken():
                raise BrokenContextError from error

    def _publish(self) -> None:
        tables = self.tables()
        print(tables[self._printed_length :], end="", flush=True)
        self._printed_length = len(tables)
        if self._output:
            self._output.write_text(tables + self.notes(), encoding="utf-8")


def _reason_to_leave_out(error: Exception) -> str | None:
    """Returns what the machine lacks, or None if the error is a failure."""
    if isinstance(error, Unavailable):
        return str(error)
    if isinstance(error, ModuleNotFoundError) and error.name:
        package = error.name.partition(".")[0]
        if not sys.modules.get(package):  # or the package is there, and the fault lies in what is asked of it
            return f"needs {package}"
    return None
