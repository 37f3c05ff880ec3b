"""Parses a table of boxes, as labelling tools write it and as spreadsheets save it."""

import csv
import io
import itertools
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..._files import read_text
from ..images.files import IMAGE_SUFFIXES
from .marks import IGNORE_MARKS
from .sniffing import read_head

CORNERS = ("xmin", "ymin", "xmax", "ymax")
UNKNOWN_COLUMN = "?"  # starts the key of a column that may hold the class under another heading
# The headings of each column, in lower case and without spaces or punctuation. The first that a table has is used.
_HEADINGS = {
    "image": "imagepath filename filepath imagename imagefile imgpath imgname image img file path imageid frame name",
    "class": "classname labelname categoryname class label category classes labels species name classid categoryid",
    "xmin": "xmin x1 left xtl minx bboxx",
    "ymin": "ymin y1 top ytl miny bboxy",
    "xmax": "xmax x2 right xbr maxx",
    "ymax": "ymax y2 bottom ybr maxy",
    "geometry": "geometry polygon wkt",
    "width": "imagewidth imgwidth width",
    "height": "imageheight imgheight height",
    "split": "split subset set",
    "angle": "angle rotation theta",
    **{name: name for name in ("x3", "y3", "x4", "y4", *sorted(IGNORE_MARKS))},
}
_SIDE_HEADINGS = (("bboxwidth", "bboxheight"), ("boxwidth", "boxheight"), ("w", "h"), ("width", "height"))
_RETINANET_COLUMNS = {name: index for index, name in enumerate(("image", *CORNERS, "class"))}
_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 20
_NUMBER = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?")
_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1.234 may be a fraction, or over a thousand
_SPACE_IN_NUMBER = re.compile(r"(?<=\d)[ '](?=\d{3}(\D|$))")


class Layout(NamedTuple):
    delimiter: str
    columns: dict[str, int]  # the index of each column, by the keys of `_HEADINGS`
    first_row: int  # the index of the first row of data
    width: int  # the number of columns
    header: Sequence[str] = ()
    has_sides: bool = False  # whether the columns xmax and ymax hold the box's width and height instead


class Row(NamedTuple):
    line: int
    cells: dict[str, str]  # by the keys of `_HEADINGS`
    fields: dict[str, str] | None = None  # the cells that say nothing of the image, the class or the shape, by heading


def find_layout(path: str) -> Layout | None:
    """Returns where a table has its images and boxes, or None if it is no table of boxes."""
    head, _ = read_head(path)
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(head, newline=None), delimiter=delimiter, skipinitialspace=True)
        rows = [[cell.strip() for cell in cells] for cells in itertools.islice(reader, _MAX_TITLE_ROWS)]
        layout = _layout_by_header(rows, delimiter) or _layout_without_header(rows, delimiter)
        if layout:
            return layout
    return None


def read_rows(path: str, layout: Layout, keeps_fields: bool = False) -> list[Row]:
    """Returns the rows of data, without empty rows and repeats of the header."""
    headings = [_plain(heading) for heading in layout.header]
    for column in layout.columns.values():
        if headings and headings.count(headings[column]) > 1:
            raise ValueError(f"{path} has two columns called {layout.header[column]}. Remove or rename one")
    reader = csv.reader(io.StringIO(read_text(path)), delimiter=layout.delimiter, skipinitialspace=True, strict=True)
    used = {column for name, column in layout.columns.items() if name in _HEADINGS and name not in IGNORE_MARKS}
    further = {heading: column for column, heading in enumerate(layout.header) if heading and column not in used}
    rows = []
    line = 1  # where the next row starts
    try:
        for index, cells in enumerate(reader):
            cells = [cell.strip() for cell in cells]
            if index >= layout.first_row and any(cells) and cells != layout.header:
                if any(cells[layout.width :]):
                    raise csv.Error(f"it has more cells than the table's {layout.width} columns")
                cells += [""] * (layout.width - len(cells))
                fields = {heading: cells[column] for heading, column in further.items()} if keeps_fields else None
                rows.append(Row(line, {name: cells[column] for name, column in layout.columns.items()}, fields))
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line} of {path} cannot be read: {error}") from error
    return rows


class NumberParser:
    """Reads numbers with a decimal point or a decimal comma. The table's other numbers say what 1,234 and 1.234 are."""

    def __init__(self, cells: Iterable[str], delimiter: str) -> None:
        marks = {_last_mark(cell) for cell in cells if not cell.isdecimal() and not _EITHER_WAY.fullmatch(cell)} - {""}
        self._decimal_mark = marks.pop() if len(marks) == 1 else ""
        self._delimiter = delimiter

    def parse(self, cell: str) -> float:
        if cell.isdecimal():
            return float(cell)
        text = _plain_number(cell)
        if not _NUMBER.fullmatch(text):
            raise ValueError(f"{cell!r} is not a number")
        decimal_mark = _last_mark(text) or "."
        if _EITHER_WAY.fullmatch(text):
            # Programs separate cells by commas or tabs, and write a decimal point.
            is_usual = decimal_mark == "." and self._delimiter != ";"
            if not self._decimal_mark and not is_usual:
                raise ValueError(f"{cell} may be a fraction, or over a thousand. Save it with no thousands separator")
            decimal_mark = self._decimal_mark or decimal_mark
        thousands_mark = "," if decimal_mark == "." else "."
        return float(text.replace(thousands_mark, "").replace(decimal_mark, "."))


def _plain_number(cell: str) -> str:
    """Returns a number in ASCII, without spaces between its thousands."""
    return _SPACE_IN_NUMBER.sub("", unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-"))


def _last_mark(number: str) -> str:
    """Returns the last point or comma of a number, or "" if it has none."""
    position = max(number.rfind("."), number.rfind(","))
    return number[position] if position >= 0 else ""


def _plain(heading: str) -> str:
    """Returns a heading's letters and digits, without a unit such as "(px)"."""
    return re.sub(r"\(.*\)|[^a-z0-9]", "", heading.lower())


def _layout_by_header(rows: list[list[str]], delimiter: str) -> Layout | None:
    for index, header in enumerate(rows):
        unused = {_plain(heading): column for column, heading in enumerate(header)}
        columns = {}
        has_far_corner = not unused.keys().isdisjoint(_HEADINGS["xmax"].split() + _HEADINGS["geometry"].split())
        sides = None if has_far_corner else next((pair for pair in _SIDE_HEADINGS if unused.keys() >= set(pair)), None)
        if sides:
            columns["xmax"], columns["ymax"] = map(unused.pop, sides)
        for name, headings in _HEADINGS.items():
            heading = next((heading for heading in headings.split() if heading in unused), None)
            if heading:
                columns[name] = unused.pop(heading)
        if "image" in columns and ("geometry" in columns or all(corner in columns for corner in CORNERS)):
            if "class" not in columns:
                others = {heading: column for heading, column in unused.items() if not heading.endswith("id")}
                columns |= {f"{UNKNOWN_COLUMN}{header[column]}": column for column in others.values() if header[column]}
            return Layout(delimiter, columns, index + 1, len(header), header, has_sides=bool(sides))
    return None


def _layout_without_header(rows: list[list[str]], delimiter: str) -> Layout | None:
    """Recognises Keras RetinaNet's rows: image, four corners and class, or an image and five empty cells."""
    for index, cells in enumerate(rows):
        if len(cells) >= len(_RETINANET_COLUMNS) and os.path.splitext(cells[0])[1].lower() in IMAGE_SUFFIXES:
            # One faulty cell is for reading to name.
            is_object = sum(bool(_NUMBER.fullmatch(_plain_number(cell))) for cell in cells[1:5]) >= 3
            is_object = is_object and not cells[1].isalpha()  # which is a class, in another order of columns
            if is_object or not any(cells[1:]):
                return Layout(delimiter, _RETINANET_COLUMNS, index, len(cells))
        if sum(map(bool, cells)) > len(CORNERS):  # no title, but a header that names other columns
            break
    return None
