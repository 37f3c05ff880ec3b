"""DOTA: a text file for each image. A line has four corners in pixels, a class, and perhaps whether it is difficult."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ... import rotated
from ..._files import read_text
from ...structures.annotation import Annotation
from ...structures.dataset import UNUSED, Sample
from .builder import DatasetBuilder, check_coordinates, finite_floats
from .class_spelling import clean_name
from .folder import CLASS_LIST_NAMES, Folder
from .sniffing import read_head

_HEADER = re.compile(r"(?im)^[ \t]*(imagesource|gsd|acquisition dates)[ \t]*:")
_LABEL_FOLDER = re.compile(r"(?i)/(labeltxt[^/]*|annfiles)/")
_UPRIGHT_COPY_FOLDER = re.compile(r"(?i)(_hbb|_reclabeltxt)/")  # the same objects, for DOTA's second task
_VERSION = re.compile(r"(?i)(?:version|(?<![a-z])v)(\d+(?:\.\d+)?)[^/]*/")
_OBJECT_LINE = re.compile(r"(?m)^[ \t]*(-?\d[\d.e+-]*[ \t]+){8}[^\W\d]")  # eight numbers, and then a word
_DIFFICULTIES = ("0", "1", "2")
_PROBED_FILES = 20  # so many texts of other kinds show that a folder is not DOTA's
_LINES_AT_ONCE = 10_000


class _Line(NamedTuple):
    sample: Sample
    corners: list[float]
    class_name: str
    is_difficult: bool


def read(folder: Folder, builder: DatasetBuilder) -> bool:
    """Adds the folder's DOTA labels to the builder, and returns whether there were any."""
    files_by_image = defaultdict(list)
    has_files = False
    for path in _files_of_label_folders(folder):
        image = folder.find_image(folder.relative_stem(path), path, folder.split_of(path))
        head, _ = read_head(path)
        # In a folder that is named for DOTA, any text of an image is its labels, even a damaged one.
        if _is_dota(head) or (image and (not head.strip() or _is_in_label_folder(path, folder))):
            has_files = True
            files_by_image[image or path].append((path, image))
    lines: list[_Line] = []
    for files in files_by_image.values():
        best_rank = max(_rank(folder.relative(path)) for path, _ in files) if len(files) > 1 else None
        for path, image in files:
            if best_rank and _rank(folder.relative(path)) < best_rank:
                builder.skip(UNUSED, "the image has oriented labels, or labels of a later version of DOTA", path)
                continue
            sample = builder.add_image(image, f"the image of {path}", folder.split_of(path), label_file=path)
            if sample:
                lines += _read_lines(path, sample)
        if len(lines) >= _LINES_AT_ONCE:
            _add_objects(lines)
            lines = []
    _add_objects(lines)
    if has_files:
        builder.finish_per_image_format(folder)
    return has_files


def _files_of_label_folders(folder: Folder) -> Iterator[str]:
    """Yields the text files of each folder that is named for DOTA's labels, or that holds some."""
    texts_by_folder = defaultdict(list)
    for path in folder.files(".txt"):
        parent, _, name = path.rpartition("/")
        if name.lower() not in CLASS_LIST_NAMES:
            texts_by_folder[parent].append(path)
    for texts in texts_by_folder.values():
        heads = filter(str.strip, (read_head(path)[0] for path in texts))
        if _is_in_label_folder(texts[0], folder) or any(map(_is_dota, itertools.islice(heads, _PROBED_FILES))):
            yield from texts


def _is_in_label_folder(path: str, folder: Folder) -> bool:
    return bool(_LABEL_FOLDER.search(f"/{folder.relative(path)}"))


def _is_dota(text: str) -> bool:
    return bool(_OBJECT_LINE.search(text) or _HEADER.match(text))


def _rank(relative_path: str) -> tuple[bool, float]:
    """Orders the label files of one image: oriented ones over their upright copies, and then later versions."""
    versions = _VERSION.findall(relative_path)
    return not _UPRIGHT_COPY_FOLDER.search(relative_path), float(versions[-1]) if versions else 0


def _read_lines(path: str, sample: Sample) -> Iterator[_Line]:
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        words = line.split()
        if not words or _HEADER.match(line):
            continue
        name_words = words[8:]
        try:
            corners = finite_floats(words[:8])
            check_coordinates(corners, sample.size)
            if not name_words:
                raise ValueError("it needs 8 coordinates, and then a class")
        except ValueError as error:
            raise ValueError(f"line {number} of {path} cannot be read: {error}") from error
        difficulty = "0"
        if len(name_words) > 1 and name_words[-1] in _DIFFICULTIES:
            difficulty = name_words.pop()
        yield _Line(sample, corners, clean_name(" ".join(name_words)), is_difficult=difficulty != "0")


def _add_objects(lines: list[_Line]) -> None:
    """Fits the rectangles of many lines at once, which is far quicker than one by one."""
    points = np.reshape([line.corners for line in lines], (-1, 4, 2))
    oriented_boxes = rotated.from_corners(points).tolist()
    # The corners need not form a rectangle, so the box around them may be smaller than that around the fitted one.
    boxes = np.hstack([points.min(1), points.max(1)]).tolist()
    for line, box, oriented_box in zip(lines, boxes, oriented_boxes, strict=True):
        annotation = Annotation(line.class_name, box, is_crowd=line.is_difficult, oriented_box=oriented_box)
        line.sample.annotations.append(annotation)
