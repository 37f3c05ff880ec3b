"""What a command prints. File names and class names may hold anything."""

import sys

from .._files import printable


def say(*lines: str) -> None:
    for line in lines:
        print(printable(line, line_break="\\n"))


def note(text: object) -> None:
    print(printable(f"roihead: {text}"), file=sys.stderr)
