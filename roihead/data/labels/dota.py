"""DOTA: a text file for each image. A line has four corners in pixels, a class, and perhaps whether it is difficult."""

import os
import re

import numpy as np

from ... import rotated
from ..._files import read_text
from ...structures.annotations import Object
from .folder import CLASS_LISTS, Folder
from .labels import Labels, numbers

_HEADER = re.compile(r"(?i)\s*(imagesource|gsd|acquisition dates)\s*:")
_OWN_FOLDER = re.compile(r"(?i)/(labeltxt[^/]*|annfiles)/")
_UPRIGHT_COPY = re.compile(r"(?i)(_hbb|_reclabeltxt)/")  # for DOTA's second task
_LINE = re.compile(r"(?m)^\s*(-?[\d.]+[ \t]+){8}[^\W\d]")


def read(folder: Folder, labels: Labels) -> bool:
    texts = [path for path in folder.files(".txt") if os.path.basename(path).lower() not in CLASS_LISTS]
    files = [path for path in texts if _OWN_FOLDER.search(path, len(folder.root) - 1)]
    if not files:  # then the first with any text says whose they are
        keys = set(map(folder.key, folder.images)) if texts else set()
        files = [path for path in texts if folder.key(path) in keys]
        if not _LINE.search(next(filter(str.strip, map(read_text, files)), "")):
            return False
    for path in [path for path in files if not _UPRIGHT_COPY.search(path, len(folder.root))] or files:
        split = folder.split_of(path)
        image = folder.image(os.path.splitext(path[len(folder.root) :])[0], path, split)
        if example := labels.add(image, f"that of {path}", split):
            example.objects.extend(_objects(path))
    labels.finish_files(folder)
    return True


def _objects(path: str) -> list[Object]:
    corners, objects = [], []
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        if (words := line.split()) and not _HEADER.match(line):
            try:
                corners.append(numbers(words[:8]))
                if not (name := words[8:]):
                    raise ValueError("it needs 8 coordinates, and then a class")
            except ValueError as error:
                raise ValueError(f"line {number} of {path} cannot be read: {error}") from error
            is_difficult = len(name) > 1 and name[-1] in ("0", "1", "2") and name.pop() != "0"
            objects.append(Object(" ".join(name), (), is_crowd=is_difficult))
    rectangles = rotated.from_corners(np.reshape(corners, (-1, 4, 2)))
    return [
        item._replace(box=box, rectangle=rectangle)
        for item, box, rectangle in zip(
            objects, rotated.enclosing_boxes(rectangles).tolist(), rectangles.tolist(), strict=True
        )
    ]
