"""Warnings that point at the user's line, however deep in roihead they arise."""

import inspect
import warnings


class ShrunkImageWarning(UserWarning):
    """Says that an image is shrunk a lot. A job gives it once, however many workers it has."""


def warn_user(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns, and attributes the warning to the nearest caller outside roihead."""
    stacklevel = 1
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "roihead":
        frame = frame.f_back
        stacklevel += 1
    warnings.warn(message, category, stacklevel=stacklevel)
