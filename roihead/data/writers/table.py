"""A CSV file that measures each object."""

import csv
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ..._files import name_in_errors
from ...structures.detections import Detections
from ...structures.masks import decode_rle
from ..images.geo import read_geo_transform_or_warn
from .protocol import LIMIT_COLUMN, ImageResult, SummaryWriter

_COLUMNS = ("file", "number", "class", "score", "x", "y", "area", "map_x", "map_y", "map_area", LIMIT_COLUMN)
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class TableWriter(SummaryWriter):
    """Writes objects.csv."""

    def file_names(self) -> list[str]:
        return ["objects.csv"]

    def write(self, folder: Path, results: Iterable[ImageResult]) -> None:
        path = folder / "objects.csv"
        with name_in_errors(path), path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            writer = csv.DictWriter(file, _COLUMNS)
            writer.writeheader()
            for image in results:
                writer.writerows(_measure(image.path, self.settings.confident(image.detections)))


def _measure(path: Path, detections: Detections) -> Iterator[dict[str, Any]]:
    """Yields the table's row for each detection in the image at `path`. The map columns need a place."""
    transform = read_geo_transform_or_warn(path, "the map columns are empty")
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
        yield cells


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
