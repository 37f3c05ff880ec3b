"""A CSV file with a row for each box, as Roboflow, TensorFlow's scripts, DeepForest and Keras RetinaNet have it."""

import contextlib
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import shapely

from ...structures.annotation import Annotation
from ...structures.dataset import UNKNOWN_SIZE, Sample
from ...structures.metadata import Size
from .builder import DatasetBuilder, check_annotation, finite_floats
from .class_spelling import ClassNamer
from .csv_file import CORNERS, UNKNOWN_COLUMN, Layout, NumberParser, Row, find_layout, read_rows
from .folder import Folder
from .marks import is_marked_ignored
from .polygons import is_upright_rectangle, polygon_object
from .split_names import split_named

_QUADRILATERAL = (*CORNERS, "x3", "y3", "x4", "y4")  # x1, y1, x2 and y2 are then its first two corners


def read(folder: Folder, builder: DatasetBuilder) -> bool:
    """Adds the folder's tables of boxes to the builder, and returns whether there were any."""
    has_files = False
    namer = ClassNamer(builder.options.classes)
    for path in folder.files(".csv", ".tsv"):
        layout = find_layout(path)
        if layout:
            has_files = True
            builder.use(path)
            _Table(path, layout, builder, namer).add_images(folder.split_of_file(path))
    if has_files:
        builder.finish_per_image_format(folder)
    return has_files


class _Table:
    def __init__(self, path: str, layout: Layout, builder: DatasetBuilder, namer: ClassNamer) -> None:
        self._path = path
        self._namer = namer
        self._has_sides = layout.has_sides
        self._builder = builder
        self._rows = read_rows(path, layout, builder.keeps_fields)
        has_all = {columns: all(name in layout.columns for name in columns) for columns in (_QUADRILATERAL, CORNERS)}
        self._corner_columns = next((columns for columns, is_there in has_all.items() if is_there), ())
        cells = [row.cells[name] for row in self._rows for name in self._corner_columns]
        self._numbers = NumberParser(cells, layout.delimiter)
        if builder.keeps_fields:
            _convert_decimal_commas(self._rows, layout.delimiter)
        self._corners = {row.line: self._read_corners(row) for row in self._rows}
        numbers = [number for corners in self._corners.values() for number in corners]
        # Open Images, for one, gives shares of the image's sides.
        self._is_normalised = any(number % 1 for number in numbers) and max(numbers) <= 1.01
        if not layout.header:
            self._check_order_of_columns()
        if not builder.options.classes:
            self._check_no_class_is_missed(layout)

    def add_images(self, file_split: str) -> None:
        rows_by_image = defaultdict(list)
        for row in self._rows:
            if not row.cells["image"]:
                raise self._error(row, "it names no image")
            rows_by_image[row.cells["image"], split_named(row.cells.get("split", "")) or file_split].append(row)
        samples: dict[tuple[str, str], Sample] = {}  # rows may spell one image's name in several ways
        for (name, split), rows in rows_by_image.items():
            image = self._builder.find_listed_image(name, self._path, split)
            key = image.path or name, split
            sample = samples.get(key) or self._builder.add_listed_image(image, self._image_size(rows))
            if sample is None:
                continue
            samples[key] = sample
            for row in rows:
                try:
                    annotation = self._to_annotation(row, sample)
                    if annotation and row.fields:
                        annotation = annotation._replace(attributes=row.fields)
                    if annotation:
                        sample.annotations.append(check_annotation(annotation, sample.size))
                except ValueError as error:
                    raise self._error(row, error) from error

    def _to_annotation(self, row: Row, sample: Sample) -> Annotation | None:
        """Reads one row. Returns None for a row with no object, by which a table lists a background image."""
        corners = self._corners[row.line]
        stated_name = row.cells.get("class")
        wkt = row.cells.get("geometry", "")
        if not any(corners) and not wkt:  # DeepForest gives a background image a box of zeros
            if stated_name and not corners:
                raise ValueError("it has a class, but no box")
            return None
        if stated_name == "":
            raise ValueError("it has no class")
        if row.cells.get("angle") and self._numbers.parse(row.cells["angle"]):
            raise ValueError("it has an angle, whose direction a table does not tell. Give four corners, x1 to y4")
        name = self._namer.name(stated_name or "")
        is_ignored = is_marked_ignored(row.cells)
        if self._is_normalised:
            height, width = sample.size
            corners = [number * (height if index % 2 else width) for index, number in enumerate(corners)]
        if len(corners) == len(_QUADRILATERAL):
            return Annotation.from_polygons(name, [corners], is_ignored)
        # DeepForest writes a box both ways, and may leave the geometry in map coordinates.
        area = _parse_wkt(wkt) if wkt else None
        if area is not None and (not corners or _has_bounds(area, corners)):
            if area.is_empty:
                self._builder.skip_shape(sample, wkt.split("(")[0].strip().lower(), self._path)
                return None
            annotation = polygon_object(name, area, is_ignored)
            return annotation._replace(segmentation=None) if is_upright_rectangle(area) else annotation
        x1, y1, x2, y2 = corners
        return Annotation(name, (min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)), is_crowd=is_ignored)

    def _read_corners(self, row: Row) -> list[float]:
        cells = [row.cells[name] for name in self._corner_columns]
        try:
            numbers = finite_floats([self._numbers.parse(cell) for cell in cells]) if any(cells) else []
        except ValueError as error:
            raise self._error(row, error) from error
        if numbers and self._has_sides:
            x, y, width, height = numbers[:4]
            return [x, y, x + width, y + height]
        return numbers

    def _image_size(self, rows: list[Row]) -> Size:
        """Returns the size that an image's rows state. Some tables have the box's size under the same headings."""
        sizes = set()
        for row in rows:
            if not row.cells.get("width") or not row.cells.get("height"):
                continue
            try:
                width, height = finite_floats([self._numbers.parse(row.cells[side]) for side in ("width", "height")])
            except ValueError as error:
                raise self._error(row, error) from error
            x1, y1, x2, y2 = self._corners[row.line][:4] or (0, 0, 0, 0)
            if abs(x2 - x1 - width) > 1 or abs(y2 - y1 - height) > 1:
                sizes.add((round(height), round(width)))
            if len(sizes) > 1:
                raise self._error(row, f"it gives {row.cells['image']} another size than an earlier line does")
        return sizes.pop() if sizes else UNKNOWN_SIZE

    def _check_order_of_columns(self) -> None:
        """Raises unless the rows of a table with no header can only be image, xmin, ymin, xmax, ymax and class."""
        advice = "Add a header with the names filename, xmin, ymin, xmax, ymax and class, in the order of the columns"
        rows = [row for row in self._rows if self._corners[row.line]]
        may_start_with_class = bool(rows)
        for row in rows:
            x1, y1, x2, y2 = self._corners[row.line]
            if x2 < x1 or y2 < y1:
                raise self._error(row, f"its numbers are not xmin, ymin, xmax and ymax. {advice}")
            last = row.cells["class"]
            may_start_with_class &= last.replace(".", "", 1).isdecimal() and y2 > y1 and float(last) > x2
        if may_start_with_class:
            raise ValueError(f"the class in {self._path} may be the first number of a row, or the last. {advice}")

    def _check_no_class_is_missed(self, layout: Layout) -> None:
        """Raises if a table with no class has a column of differing words, which may be the classes."""
        for name in layout.columns:
            if not name.startswith(UNKNOWN_COLUMN):
                continue
            if len({row.cells[name] for row in self._rows if row.cells[name][:1].isalpha()}) > 1:
                raise ValueError(
                    f"{self._path} has no column `class`, but has `{name.removeprefix(UNKNOWN_COLUMN)}`. Rename the "
                    "column that holds the class, or give --classes NAME if all objects are of one class"
                )

    def _error(self, row: Row, cause: object) -> ValueError:
        return ValueError(f"line {row.line} of {self._path} cannot be read: {cause}")


def _convert_decimal_commas(rows: Sequence[Row], delimiter: str) -> None:
    """Rewrites, in place, each further column of numbers that a spreadsheet has saved as 1,5 or as 1,234.5."""
    all_fields = [row.fields for row in rows if row.fields]
    for heading in all_fields[0] if all_fields else ():
        stated = [fields for fields in all_fields if any(map(str.isdecimal, fields[heading]))]
        if not any("," in fields[heading] for fields in stated):
            continue
        parser = NumberParser([fields[heading] for fields in stated], delimiter)
        with contextlib.suppress(ValueError):  # the column then stays text
            numbers = [parser.parse(fields[heading]) for fields in stated]
            for fields, number in zip(stated, numbers, strict=True):
                fields[heading] = repr(number)


def _parse_wkt(text: str) -> Any:
    """Returns the polygons of a geometry in WKT, as a shapely.MultiPolygon."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # about NaN, which is refused below
            geometry = shapely.from_wkt(text)
    except (shapely.errors.GEOSException, NotImplementedError) as error:
        raise ValueError(f"its geometry is not WKT: {error}") from error
    finite_floats(shapely.get_coordinates(geometry).ravel().tolist())
    parts = shapely.get_parts(shapely.get_parts(geometry))  # a collection may hold multipolygons
    return shapely.MultiPolygon([part for part in parts if part.geom_type == "Polygon"])


def _has_bounds(area: Any, box: Sequence[float]) -> bool:
    return all(abs(side - stated) <= 1 for side, stated in zip(area.bounds, box, strict=True))
