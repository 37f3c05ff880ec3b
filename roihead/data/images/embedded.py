"""The image that a LabelMe file holds in `imageData`. Such a file stands for its image wherever one is opened."""

import base64
import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..._files import PathLike, read_text


def is_embedded(path: PathLike) -> bool:
    return os.fspath(path)[-5:].lower() == ".json"


@contextlib.contextmanager
def extract_image(path: PathLike) -> Iterator[Path]:
    """Yields a temporary file with a LabelMe file's image, so that it is decoded like any other."""
    content = json.loads(read_text(path))
    data = content.get("imageData") if isinstance(content, dict) else None
    if not data or not isinstance(data, str):
        raise ValueError("it is not an image, and holds none in `imageData`")
    with tempfile.NamedTemporaryFile() as file:
        file.write(base64.b64decode(data))
        file.flush()
        yield Path(file.name)
