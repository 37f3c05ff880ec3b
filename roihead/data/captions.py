"""Words each object's caption, and places the captions so that none covers another.

Letters never shrink to make room. In a crowd the captions get shorter, then some are left out, and a line in a corner
counts the objects of each class.
"""

import functools
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from .._files import printable
from ..structures.detections import TRACK_COLUMN, Detections
from .colours import INK, Colour, text_colour

_MAX_TEXT_LENGTH = 100
_MAX_CAPTIONS = 300
_MAX_COVERED_SHARE = 0.12  # of the picture. More would hide it
_MIN_CAPTIONS = 3  # so many are tried in full, however small the picture is
_MAX_SCORE_TO_OBJECT = 0.5  # in a crowd, a bare score is not worth more than this share of its object's area
_NOTICEABLE_SHARE = 0.2  # of an object. Hiding less is no reason to leave the usual place, which is tried first
_MISLEADING_SHARE = 0.6  # of a caption, within the box of another object
_MAX_COUNTED_CLASSES = 5


def load_font(path: Path | None, size: int = 10) -> ImageFont.FreeTypeFont:
    """Loads a font file, by default matplotlib's DejaVu Sans, which has Latin, Greek and Cyrillic letters."""
    try:
        return ImageFont.truetype(path or _default_font(), size)
    except OSError as error:
        raise ValueError(f"{path} is not a TrueType or OpenType font") from error


@functools.cache
def _default_font() -> Path:
    import matplotlib

    return Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")


class CaptionBoard:
    """Draws captions on a picture, and remembers where they are.

    Args:
        objects: [N, 4], the upright box of each object, which captions avoid where they can.
    """

    def __init__(self, picture: Image.Image, font: ImageFont.FreeTypeFont, objects: NDArray[Any]) -> None:
        self._picture = picture
        self._objects = objects
        self._pen = ImageDraw.Draw(picture)
        self._font = font
        self._margin = round(font.size / 4)
        self._height = sum(font.getmetrics()) + 2 * round(font.size / 16)
        self._taken = np.zeros((0, 4))  # the box of each caption so far

    def has_room_for(self, texts: Iterable[str]) -> bool:
        """Tells whether enough of the picture would still show with these further captions."""
        covered = _areas(self._taken).sum() + sum(self.area_of(text) for text in texts)
        return bool(covered <= _MAX_COVERED_SHARE * self._picture.width * self._picture.height)

    def area_of(self, text: str) -> int:
        return self._width_of(text) * self._height

    def add(self, text: str, row: int, corners: NDArray[Any], colour: Colour) -> bool:
        """Draws the caption of an object beside its corners [4, 2], and tells whether there was room."""
        text = self._shorten(text)
        width, height = self._width_of(text), self._height
        # On a rotated box, these are its highest and its lowest corner.
        left, top = min(corners.tolist(), key=lambda corner: (corner[1], corner[0]))
        right, bottom = max(corners.tolist(), key=lambda corner: (corner[1], corner[0]))
        if np.count_nonzero(corners[:, 1] == top) > 1:
            starts = [(x, y) for x in (left, right - width) for y in (top - height, bottom, top, bottom - height)]
        else:
            starts = [(left - width / 2, top - height), (right - width / 2, bottom), (left - width / 2, top)]
        x1, y1, x2, y2 = self._objects[row].tolist()
        starts += [(x, (y1 + y2 - height) / 2) for x in (x2, x1 - width)]
        return self._draw_at_best(text, starts, colour, row)

    def add_in_corner(self, text: str) -> None:
        width, height = self._picture.size
        self._draw_at_best(self._shorten(text), [(0, 0), (width, 0), (0, height), (width, height)], INK)

    def _draw_at_best(
        self, text: str, starts: Sequence[tuple[float, float]], colour: Colour, row: int | None = None
    ) -> bool:
        """Draws at one of these top left corners, unless other captions lie at them all.

        The best place hides least of any object, and lies least within others than that of `row`, whose caption it
        would seem to be.
        """
        places = self._within_picture(starts, self._width_of(text))
        places = places[~_shared_areas(places, self._taken).any(1)]
        if len(places) == 0:
            return False
        shared = _shared_areas(places, self._objects)
        hidden = (shared / np.maximum(_areas(self._objects), 1)).sum(1)
        within_others = shared[:, np.arange(len(self._objects)) != row].max(1, initial=0) / _areas(places)
        costs = hidden // _NOTICEABLE_SHARE + 2 * (within_others > _MISLEADING_SHARE)
        x1, y1, x2, y2 = place = places[costs.argmin()].tolist()
        self._pen.rectangle((x1, y1, x2 - 1, y2 - 1), colour)
        self._pen.text((x1 + self._margin, (y1 + y2) / 2), text, text_colour(colour), self._font, anchor="lm")
        self._taken = np.vstack([self._taken, place])
        return True

    def _width_of(self, text: str) -> int:
        return round(self._font.getlength(text)) + 2 * self._margin

    def _shorten(self, text: str) -> str:
        while len(text) > 2 and self._width_of(text) > self._picture.width:
            text = text[:-2] + "\N{HORIZONTAL ELLIPSIS}"
        return text

    def _within_picture(self, starts: Sequence[tuple[float, float]], width: int) -> NDArray[Any]:
        """Returns the boxes [N, 4] of a caption at these top left corners, each pushed into the picture."""
        size = np.array([width, self._height])
        corners = np.rint(starts).clip(0, np.maximum(self._picture.size - size, 0))
        return np.hstack([corners, corners + size])


def draw_captions(
    picture: Image.Image,
    detections: Detections,
    corners: NDArray[Any],
    colours: Sequence[Colour],
    font: ImageFont.FreeTypeFont,
    columns: Sequence[str],
) -> None:
    """Draws as many captions as the picture bears.

    Args:
        corners: [N, 4, 2], each box's corners in the picture.
        columns: further columns to show, of one value for each object.
    """
    names = [_one_line(name) for name in detections.names]
    counts = Counter(names)
    for name in counts:
        _warn_of_missing_letters(name, font)
    boxes = np.hstack([corners.min(1), corners.max(1)])
    board = CaptionBoard(picture, font, boxes)
    # A rare class comes first, since the common one is what a viewer assumes. Within a class the best comes first.
    rows = sorted(range(len(names)), key=lambda row: counts[names[row]])[:_MAX_CAPTIONS]
    details = _details(detections, columns, rows)
    scores = {row: [f"{detections.scores[row]:.2f}"] if "scores" in detections else [] for row in rows}
    texts = {row: " ".join([names[row], *scores[row], *details[row]]) for row in rows}

    if len(names) <= _MIN_CAPTIONS or (len(names) <= _MAX_CAPTIONS and board.has_room_for(texts.values())):
        were_drawn = [board.add(texts[row], row, corners[row], colours[row]) for row in rows]
        if not all(were_drawn):
            board.add_in_corner(_count_by_class(counts))
        return

    board.add_in_corner(_count_by_class(counts))
    areas = _areas(boxes)
    for row in rows:
        is_of_majority = counts[names[row]] > len(names) / 2
        text = " ".join(details[row] if is_of_majority else [names[row], *details[row]])
        if not text and scores[row] and board.area_of(scores[row][0]) <= _MAX_SCORE_TO_OBJECT * areas[row]:
            text = scores[row][0]
        if text and board.has_room_for([text]):
            board.add(text, row, corners[row], colours[row])


def _count_by_class(counts: Counter[str]) -> str:
    parts = [f"{name} \N{MULTIPLICATION SIGN} {count:,}" for name, count in counts.most_common(_MAX_COUNTED_CLASSES)]
    if len(counts) > len(parts):
        parts.append("\N{HORIZONTAL ELLIPSIS}")
    return ", ".join(parts)


def _details(detections: Detections, columns: Sequence[str], rows: Sequence[int]) -> dict[int, list[str]]:
    """Returns, for each of these rows, its track's id and its values of the attributes and `columns`, as words."""
    details: dict[int, list[str]] = {row: [] for row in rows}
    if TRACK_COLUMN in detections:
        for row in rows:
            if detections[TRACK_COLUMN][row] >= 0:
                details[row].append(f"#{detections[TRACK_COLUMN][row]}")
    for name in dict.fromkeys([*detections.attribute_columns.values(), *columns]):
        if name not in detections:
            raise ValueError(f"there is no column {name!r} to show. The detections have {', '.join(detections)}")
        values = detections.rows_of(name)
        for row in rows:
            if np.size(values[row]) != 1:
                raise ValueError(f"the column {name!r} has several values for each object, and a caption shows one")
            value = np.asarray(values[row]).item()
            text = _number_text(value) if isinstance(value, float) else str(value)
            details[row].append(_one_line(f"{name}={text}"))
    return details


def _number_text(number: float) -> str:
    return f"{number:.0f}" if 1e3 <= abs(number) < 1e9 else f"{number:.4g}"


def _one_line(text: str) -> str:
    return printable(text[:_MAX_TEXT_LENGTH], line_break="\\n")


def _areas(boxes: NDArray[Any]) -> NDArray[Any]:
    areas: NDArray[Any] = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    return areas


def _shared_areas(first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    """Returns [M, N]: the area that each of M boxes shares with each of N."""
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    areas: NDArray[Any] = sides.clip(0).prod(2)
    return areas


def _warn_of_missing_letters(name: str, font: ImageFont.FreeTypeFont) -> None:
    # No font has this code point, so it renders as the placeholder that the font shows for any missing letter.
    placeholder = bytes(font.getmask("\uffff"))
    letters = {letter for letter in name if not letter.isspace()}
    if any(bytes(font.getmask(letter)) == placeholder for letter in letters):
        warnings.warn(f"the font lacks letters of the name {name}. Give one that has them with --font", stacklevel=1)
