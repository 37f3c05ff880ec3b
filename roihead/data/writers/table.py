"""A CSV file that measures each object."""

import csv
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..._files import name_in_errors
from ...structures.detections import Detections
from ...structures.kinds import MASKS, POINTS
from ...structures.masks import decode_rle
from ..images.geo import read_geo_transform_or_warn
from ..records import to_plain
from .protocol import LIMIT_COLUMN, ImageResult, SummaryWriter

_COLUMNS = ("file", "number", "class", "score", "x", "y", "area", "map_x", "map_y", "map_area", LIMIT_COLUMN)
# No reader of labels knows these headings, so the table is never taken for labels, wherever it is copied to.
UPRIGHT_COLUMNS = ("box_x1", "box_y1", "box_x2", "box_y2")
ORIENTED_COLUMNS = ("box_cx", "box_cy", "box_width", "box_height", "box_angle")
_MEASURED_OUTPUTS = ("boxes", "labels", "scores", "masks", LIMIT_COLUMN)
_MAX_COLUMNS_PER_OUTPUT = 512  # a larger output is one cell of JSON
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class TableWriter(SummaryWriter):
    """Writes objects.csv."""

    def file_names(self) -> list[str]:
        return ["objects.csv"]

    def write(self, folder: Path, results: Iterable[ImageResult]) -> None:
        rows = (row for image in results for row in _measure(image.path, self.settings.confident(image.detections)))
        # The first object tells which outputs the model has.
        first_rows = list(itertools.islice(rows, 1))
        columns = list(dict.fromkeys([*_COLUMNS, *(first_rows[0] if first_rows else UPRIGHT_COLUMNS)]))
        path = folder / "objects.csv"
        with name_in_errors(path), path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            writer = csv.DictWriter(file, columns)
            writer.writerow({column: _escape_formula(column) for column in columns})
            writer.writerows(itertools.chain(first_rows, rows))


def _measure(path: Path, detections: Detections) -> Iterator[dict[str, Any]]:
    """Yields the table's row for each detection in the image at `path`. The map columns need a place."""
    transform = read_geo_transform_or_warn(path, "the map columns are empty")
    box_columns = ORIENTED_COLUMNS if detections.is_oriented else UPRIGHT_COLUMNS
    outputs = [name for name in detections if name not in _MEASURED_OUTPUTS]
    for row, name in enumerate(detections.names):
        x, y, area = _centre_and_area(detections, row)
        cells = {
            "file": _escape_formula(str(path)),
            "number": row + 1,
            "class": _escape_formula(name),
            "score": round(float(detections.scores[row]), 4),
            "x": round(x, 2),
            "y": round(y, 2),
            "area": round(area, 2),
        }
        if transform:
            map_x, map_y = transform.to_map([x, y]).tolist()
            cells |= {"map_x": map_x, "map_y": map_y, "map_area": area * transform.pixel_area}
        if LIMIT_COLUMN in detections:
            cells[LIMIT_COLUMN] = "true"
        box = [round(number, 2) for number in detections.boxes[row].tolist()]
        cells |= dict(zip(box_columns, box, strict=True))
        for output in outputs:
            for column, value in _output_cells(detections, output, row).items():
                while column in cells or column in _COLUMNS:
                    column = f"branch_{column}"
                cells[column] = value
        yield cells


def _output_cells(detections: Detections, name: str, row: int) -> dict[str, Any]:
    """Returns one detection's cells for a further output: one for each of its numbers, or the area of a mask."""
    value = detections.rows_of(name)[row]
    if detections.kind_of(name) is MASKS:
        return {f"{name}_area": int(decode_rle(value).pixels.sum())}
    values = np.asarray(value)
    if values.size > _MAX_COLUMNS_PER_OUTPUT:
        return {name: json.dumps(to_plain(values))}
    if values.size == 1:
        values = values.reshape(())
    cells = {}
    for index in np.ndindex(values.shape):
        words = [str(position) for position in index]
        if detections.kind_of(name) is POINTS and index[-1] < 2:
            words[-1] = "xy"[index[-1]]
        cells["_".join([name, *words])] = _to_cell(values[index])
    return cells


def _to_cell(value: Any) -> Any:
    """Converts a NumPy scalar. A number that is not finite leaves the cell empty."""
    if isinstance(value, str):
        return _escape_formula(value)
    if isinstance(value, np.bool_):
        return str(value).lower()
    return value if np.isfinite(value) else None


def _centre_and_area(detections: Detections, row: int) -> tuple[float, float, float]:
    """Returns the centre's x and y and the area, in pixels, of a detection's mask or else of its box."""
    # An oriented box starts with its centre and its sides, so this conversion serves upright boxes too.
    x, y, width, height, _angle = detections.box_kind.to_oriented(detections.boxes[row]).tolist()
    if "masks" not in detections:
        return x, y, width * height
    mask = decode_rle(detections.masks[row])
    ys, xs = mask.pixels.nonzero()
    if len(xs) == 0:
        return x, y, 0
    # The centre of the pixel with index i lies at i + 0.5.
    return mask.left + 0.5 + xs.mean(), mask.top + 0.5 + ys.mean(), len(xs)


def _escape_formula(text: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text
