"""A Parquet file with a row for each object, written a row group at a time."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._files import name_in_errors
from ...structures.detections import Detections
from .protocol import LIMIT_COLUMN, ImageResult, SummaryWriter, WriterSettings
from .table import ORIENTED_COLUMNS, UPRIGHT_COLUMNS

# A row group ends at whichever of these comes first. They bound the memory.
_GROUP_ROWS = 65536
_GROUP_IMAGES = 8192
_GROUP_BYTES = 32 * 2**20
_FILE_NAME = "objects.parquet"
_FIXED_COLUMNS = ("file", "number", "class", "class_id", "score", *UPRIGHT_COLUMNS, *ORIENTED_COLUMNS)


class ParquetWriter(SummaryWriter):
    """Writes objects.parquet."""

    def __init__(self, settings: WriterSettings) -> None:
        super().__init__(settings)
        import pyarrow.parquet  # noqa: F401  # importing it now reports a missing package before any work is done

    def file_names(self) -> list[str]:
        return [_FILE_NAME]

    def write(self, folder: Path, results: Iterable[ImageResult]) -> None:
        import pyarrow.parquet

        confident = (image._replace(detections=self.settings.confident(image.detections)) for image in results)
        tables = map(self._table, _row_groups(confident))
        first = next(tables)
        path = folder / _FILE_NAME
        with (
            name_in_errors(path),
            path.open("wb") as file,
            pyarrow.parquet.ParquetWriter(file, first.schema, compression="zstd") as writer,
        ):
            for table in itertools.chain([first], tables):
                writer.write_table(table)

    def _table(self, images: Sequence[ImageResult]) -> Any:
        """Returns the Arrow table of these images' objects."""
        import pyarrow

        counts = [len(image.detections) for image in images]
        is_full = [LIMIT_COLUMN in image.detections for image in images]
        detections = Detections.concatenate([_without_limit(image.detections) for image in images])
        categories = [self.settings.categories[label] for label in detections.labels.tolist()]
        files = pyarrow.array([_valid_text(str(image.path)) for image in images], pyarrow.string())
        id_type = pyarrow.array([category.id for category in self.settings.categories.values()]).type
        columns = {
            "file": files.take(np.repeat(np.arange(len(images)), counts)),
            "number": np.concatenate([np.arange(1, count + 1, dtype=np.int32) for count in counts]),
            "class": pyarrow.array([_valid_text(category.name) for category in categories], pyarrow.string()),
            "class_id": pyarrow.array([category.id for category in categories], id_type),
            "score": detections.scores,
        }
        box_columns = ORIENTED_COLUMNS if detections.is_oriented else UPRIGHT_COLUMNS
        columns |= zip(box_columns, detections.boxes.T, strict=True)
        mask_type = pyarrow.struct([("size", pyarrow.list_(pyarrow.int32())), ("counts", pyarrow.string())])
        for name, column in detections.items():
            if name not in ("boxes", "labels", "scores"):
                key = f"branch_{name}" if name in _FIXED_COLUMNS else name
                is_mask = name in detections.mask_columns
                columns[key] = pyarrow.array(column, mask_type) if is_mask else _nested_lists(column)
        columns[LIMIT_COLUMN] = np.repeat(is_full, counts)
        return pyarrow.table(columns)


def _row_groups(results: Iterable[ImageResult]) -> Iterator[list[ImageResult]]:
    """Yields the images of each row group. An image's objects stay in one group."""
    group: list[ImageResult] = []
    rows = size = 0
    for image in results:
        group.append(image)
        rows += len(image.detections)
        size += _size_in_bytes(image.detections)
        if rows >= _GROUP_ROWS or len(group) >= _GROUP_IMAGES or size >= _GROUP_BYTES:
            yield group
            group = []
            rows = size = 0
    if group:
        yield group


def _size_in_bytes(detections: Detections) -> int:
    return sum(
        column.nbytes if isinstance(column, np.ndarray) else sum(len(mask["counts"]) for mask in column)
        for column in detections.values()
    )


def _without_limit(detections: Detections) -> Detections:
    if LIMIT_COLUMN in detections:
        detections = detections.copy()
        del detections[LIMIT_COLUMN]
    return detections


def _nested_lists(column: NDArray[Any]) -> Any:
    """Returns an Arrow array with a level of lists for each axis after the first."""
    import pyarrow

    array = pyarrow.array(column.ravel())
    for axis in reversed(range(1, column.ndim)):
        lists = int(np.prod(column.shape[:axis]))
        offsets = np.arange(lists + 1, dtype=np.int32) * column.shape[axis]
        array = pyarrow.ListArray.from_arrays(offsets, array)
    return array


def _valid_text(text: str) -> str:
    """Escapes the bytes of a name that are not UTF-8, as objects.csv does."""
    return text.encode(errors="backslashreplace").decode()
