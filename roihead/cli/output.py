"""What a command prints. File names and class names may hold anything, so all text is escaped."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

from .._addresses import hide_secrets
from .._files import name_in_errors, printable


def say(*lines: str) -> None:
    """Prints results to stdout."""
    for line in lines:
        _print(printable(line, line_break="\\n"))


def say_json(report: Any) -> None:
    """Prints a dataclass or a dict to stdout as JSON."""
    _print(json.dumps(report if isinstance(report, dict) else dataclasses.asdict(report), indent=2))


def _print(text: str) -> None:
    with name_in_errors(Path("stdout")):  # which may go to a file on a full disk
        print(text, flush=True)


def note(text: object) -> None:
    """Prints a warning or an error to stderr, without the password of any address."""
    print(printable(hide_secrets(f"roihead: {text}")), file=sys.stderr)
