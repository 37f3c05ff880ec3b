"""One image's COCO result rows as GeoJSON, as a label image, as rows of a table and in DOTA's format."""

import csv
import json
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np
import shapely
from numpy.typing import NDArray
from tifffile import TiffFile, imwrite

from .. import rotated
from .._files import atomic_write
from ..structures.masks import CroppedMask, decode, rings
from .coco import Row, outline_of
from .pixels import is_tiff, main_page

_GEO_TAGS = (33550, 33922, 34264, 34735, 34736, 34737)
_OWN_DEFINITION = 32767  # in place of an EPSG code
_TILE = 512
COLUMNS = ("file", "number", "class", "score", "x", "y", "area", "map_x", "map_y", "map_area")


class GeoTransform(NamedTuple):
    """Where a GeoTIFF lies."""

    matrix: NDArray[Any]  # [2, 3], from x, y and 1 at a pixel's top left corner to the map's coordinates
    epsg: int | None
    tags: list[tuple[int, Any, int, Any, bool]]

    def of(self, points: Any) -> NDArray[Any]:
        moved: NDArray[Any] = np.asarray(points) @ self.matrix[:, :2].T + self.matrix[:, 2]
        return moved


def place_of(path: Path) -> GeoTransform | None:
    if not is_tiff(path):
        return None
    with TiffFile(path) as file:
        page = main_page(file)
        keys, (scale, ties, whole) = page.geotiff_tags or {}, map(page.tags.valueof, _GEO_TAGS[:3])
        tags = [(tag.code, tag.dtype, tag.count, tag.value, True) for tag in page.tags if tag.code in _GEO_TAGS]
    if whole is not None:
        matrix = np.reshape(whole, (4, 4))[:2, [0, 1, 3]]
    elif scale is not None and ties is not None:
        column, row, _, x, y, _ = np.ravel(ties)[:6]
        matrix = np.array([[scale[0], 0, x - column * scale[0]], [0, -scale[1], y + row * scale[1]]])
    else:
        if ties is not None:
            warnings.warn(
                f"{path} is placed by control points, so results are in its pixels. Warp it first", stacklevel=2
            )
        return None
    if keys.get("GTRasterTypeGeoKey") == 2:  # its coordinates are those of the pixels' centres
        matrix[:, 2] -= matrix[:, :2].sum(1) / 2
    code = int(keys.get("GeographicTypeGeoKey" if keys.get("GTModelTypeGeoKey") == 2 else "ProjectedCSTypeGeoKey", 0))
    return GeoTransform(matrix, None if code in (0, _OWN_DEFINITION) else code, tags)


def _window(row: Row) -> CroppedMask:
    """Its mask or, if it has none, its box."""
    if "segmentation" in row:
        return decode(row["segmentation"])
    if len(row["bbox"]) == 5:
        corners = outline_of(row)
        (left, top), (right, bottom) = np.floor(corners.min(0)).astype(int), np.ceil(corners.max(0)).astype(int)
        y, x = np.ogrid[top:bottom, left:right]
        return CroppedMask(shapely.contains_xy(shapely.Polygon(corners), x + 0.5, y + 0.5), top, left)
    x, y, width, height = row["bbox"]
    return CroppedMask(
        np.broadcast_to(True, (round(y + height) - round(y), round(x + width) - round(x))), round(y), round(x)
    )


def write_geojson(path: Path, rows: Sequence[Row], place: GeoTransform | None) -> None:
    """With the properties that QuPath reads too."""
    start: dict[str, Any] = {"type": "FeatureCollection"}
    if place and place.epsg:
        start["crs"] = {"type": "name", "properties": {"name": f"urn:ogc:def:crs:EPSG::{place.epsg}"}}
    elif place:
        warnings.warn(
            f"the coordinate system of {path.name} has no EPSG code. Give its layer the image's", stacklevel=2
        )
    with path.open("w", encoding="utf-8") as file:
        file.write(f'{json.dumps(start)[:-1]}, "features": [')
        for number, row in enumerate(rows, start=1):
            parts = (rings(_window(row)) if "segmentation" in row else []) or [[outline_of(row)]]
            closed = [
                [_closed(place.of(x) if place else x, not index) for index, x in enumerate(part)] for part in parts
            ]
            shape = ("Polygon", closed[0]) if len(closed) == 1 else ("MultiPolygon", closed)
            own = {"number": number, "class": row["category_name"], "score": row["score"], "objectType": "detection"}
            own |= {"classification": {"name": row["category_name"]}, "measurements": {"score": row["score"]}}
            feature = {"type": "Feature", "geometry": {"type": shape[0], "coordinates": shape[1]}, "properties": own}
            file.write(f"{',' * (number > 1)}\n{json.dumps(feature)}")
        file.write("\n]}\n")


def _closed(ring: NDArray[Any], is_outline: bool) -> list[list[float]]:
    """GeoJSON's outlines run counter-clockwise, and its holes clockwise."""
    x, y = (ring - ring[0]).T
    points: list[list[float]] = (ring if (x[:-1] @ y[1:] > y[:-1] @ x[1:]) == is_outline else ring[::-1]).tolist()
    return [*points, points[0]]


def write_labels(path: Path, rows: Sequence[Row], size: Sequence[int], place: GeoTransform | None) -> None:
    """A tiled TIFF that numbers the rows from 1. The first wins a pixel. It is never whole in memory."""
    reached, dtype = defaultdict(list), np.uint16 if len(rows) < 1 << 16 else np.uint32
    for number, row in enumerate(rows, start=1):
        inside, top, left = _window(row)
        for y in range(top - top % _TILE, top + inside.shape[0], _TILE):
            for x in range(left - left % _TILE, left + inside.shape[1], _TILE):
                reached[y, x].append(number)

    def tiles() -> Iterator[NDArray[Any]]:
        for y in range(0, size[0], _TILE):
            for x in range(0, size[1], _TILE):
                tile = np.zeros((_TILE, _TILE), dtype)
                for number in reversed(reached.get((y, x), ())):
                    part, inside = _window(rows[number - 1]).overlap(y, x, tile)
                    part[inside] = number
                yield tile

    layout: dict[str, Any] = {"tile": (_TILE, _TILE), "compression": "zlib", "bigtiff": size[0] * size[1] > 1 << 32}
    imwrite(path, tiles(), shape=tuple(size[:2]), dtype=dtype, extratags=place.tags if place else (), **layout)


def measure(path: Path, rows: Iterable[Row], place: GeoTransform | None) -> Iterator[list[Any]]:
    """The COLUMNS. The centre and the area are those of the mask, or else of the box."""
    for number, row in enumerate(rows, start=1):
        x, y, width, height, _ = rotated.from_coco(row["bbox"]).tolist()
        centre, area = [x, y], width * height
        if "segmentation" in row:
            inside, top, left = _window(row)
            ys, xs = inside.nonzero()
            centre, area = [left + 0.5 + xs.mean(), top + 0.5 + ys.mean()] if len(xs) else centre, len(xs)
        on_map = [*place.of(centre), area * abs(np.linalg.det(place.matrix[:, :2]))] if place else [""] * 3
        yield [
            str(path),
            number,
            row["category_name"],
            round(row["score"], 4),
            *(round(n, 2) for n in (*centre, area)),
            *on_map,
        ]


def write_table(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    """A name that a spreadsheet would take for a formula gets an apostrophe before it."""
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(COLUMNS)
        for row in rows:
            writer.writerow(f"'{x}" if isinstance(x, str) and x.startswith(tuple("=+-@\t\r")) else x for x in row)


def write_dota(folder: Path, images: Mapping[str, Sequence[Row]], names: Iterable[str]) -> None:
    """A file for each class, with a line for each detection: its image's name, its score and its four corners.

    What cannot stand in a file's name or in a word is percent-encoded.
    """

    def escaped(text: str) -> str:
        return re.sub(r'[\s\x00-\x1f%/\\:*?"<>|]', lambda found: quote(found[0], ""), text)

    lines = defaultdict[str, list[str]](list, {name: [] for name in names})
    for stem, rows in images.items():
        for row in rows:
            corners = " ".join(f"{number:.2f}" for number in outline_of(row).ravel())
            lines[row["category_name"]].append(f"{escaped(stem)} {row['score']:.6f} {corners}\n")
    folder.mkdir(exist_ok=True)
    for name, own in lines.items():
        with atomic_write(folder / f"Task1_{escaped(name)}.txt") as draft:
            draft.write_text("".join(own), encoding="utf-8", errors="backslashreplace")
