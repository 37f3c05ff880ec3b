"""DOTA's result format: a file for each class, with each detection's image, score and four corners."""

import re
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

from ..._files import atomic_write
from .protocol import ImageResult, SummaryWriter

# Matches the characters that are unsafe in a file name, or within one word of a line.
_UNSAFE_LETTERS = re.compile(r'[\s\x00-\x1f%/\\:*?"<>|]')


class DotaWriter(SummaryWriter):
    """Writes dota/Task1_CLASS.txt for every class, including the classes that have no detections."""

    def write(self, folder: Path, results: Iterable[ImageResult]) -> None:
        lines_by_class: dict[str, list[str]] = {category.name: [] for category in self.settings.categories.values()}
        for image in results:
            detections = image.detections
            all_corners = detections.box_kind.corners(detections.boxes)
            for name, score, corners in zip(detections.names, detections.scores, all_corners, strict=True):
                coordinates = " ".join(f"{number:.2f}" for number in corners.ravel())
                lines_by_class[name].append(f"{_escape(image.stem)} {score:.6f} {coordinates}\n")
        (folder / "dota").mkdir(exist_ok=True)
        for name, lines in lines_by_class.items():
            with atomic_write(folder / "dota" / f"Task1_{_escape(name)}.txt") as draft:
                draft.write_text("".join(lines), encoding="utf-8", errors="backslashreplace")


def _escape(text: str) -> str:
    """Percent-encodes the characters that would break a file name, or split a word of a line."""
    return _UNSAFE_LETTERS.sub(lambda match: quote(match[0], safe=""), text)
