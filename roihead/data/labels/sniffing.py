"""Looks at the start of a file, to tell whether it is of a format before parsing it."""

_HEAD_BYTES = 1 << 16


def read_head(path: str) -> tuple[str, bytes | None]:
    """Returns the start of a file as text, and the file's bytes if the start is all of it.

    The text has the ASCII letters of a file in any encoding, so that the format's parser can say what is wrong with it.
    It is empty for a file that cannot be opened.
    """
    try:
        with open(path, "rb") as file:
            data = file.read(_HEAD_BYTES)
    except OSError:
        return "", None
    return data.replace(b"\0", b"").decode("utf-8-sig", "replace"), data if len(data) < _HEAD_BYTES else None
