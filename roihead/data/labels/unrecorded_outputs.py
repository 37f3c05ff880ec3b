"""Recognises what roihead wrote before its output folders had a record, by the files' names and contents."""

import os
import re
from collections.abc import Iterator, Sequence

from .split_names import split_named

# The file that marks each command's folder, and the paths that the command wrote there.
_DETECT_FILES = r"results\.\w+|unfinished.*\.jsonl|pictures/.*\.jpg|geojson/.*\.geojson|dota/.*\.txt|videos/.*"
OUTPUT_MARKS = {
    "checkpoint.pth": re.compile(r"metrics\.(png|csv)|settings\.json"),
    "precision_recall.png": re.compile(r"precision_recall\.png|report\.json|worst/\d+\.jpg"),
    "results.json": re.compile(_DETECT_FILES),
    "unfinished.jsonl": re.compile(_DETECT_FILES),
}
_LABEL_IMAGE = re.compile(r"labels/.*\.tif")
_HEAD_BYTES = 1 << 20  # enough for the first result, with its mask


def unrecorded_outputs(mark: str, paths: Sequence[str]) -> Iterator[str]:
    """Yields the files that roihead wrote beside a file of `OUTPUT_MARKS`. `paths` are all those below its folder."""
    folder, name = os.path.split(mark)
    pattern = OUTPUT_MARKS[name]
    start = len(folder) + 1
    outputs = [path for path in paths if pattern.fullmatch(path, start)]
    if name not in ("results.json", "unfinished.jsonl"):
        yield from outputs
        return
    # Other programs write a results.json too, and users have folders called `pictures` and `labels`.
    label_images = [path for path in paths if _LABEL_IMAGE.fullmatch(path, start)]
    holds_nothing_else = len(outputs) + len(label_images) == len(paths)
    with open(mark, "rb") as file:
        head = file.read(_HEAD_BYTES).strip()
    has_our_rows = b'"category_name"' in head and b'"score"' in head
    may_be_empty_run = (head == b"[]" or name != "results.json") and not split_named(os.path.basename(folder))
    if holds_nothing_else and (has_our_rows or may_be_empty_run):
        yield from paths
    elif has_our_rows:
        yield from outputs
