"""Reads a column of masks, whichever of `MASK_FORMS` it has."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .detections import Detections
from .mask_forms import paste_cropped
from .masks import CroppedMask, Rle, decode_rle, encode_rle

_EMPTY = CroppedMask(np.zeros((0, 0), bool), 0, 0)


def cropped_masks(detections: Detections, name: str, size: tuple[int, int]) -> Iterator[CroppedMask | None]:
    """Yields each row's binary mask in an image of this height and width, or None for a row that has none."""
    column = detections[name]
    form = detections.mask_form
    conventions = detections.conventions
    for row in range(len(detections)):
        if form == "labels":
            yield crop_to_object(column == row + 1)
        elif column[row] is None:
            yield None
        elif isinstance(column[row], dict):
            yield decode_rle(column[row])
        elif form == "polygons":
            yield _fill_polygons(column[row], size)
        elif form == "unpasted":
            mask = np.asarray(column[row][0], np.float32)
            box = np.asarray(detections.boxes[row], np.float32)
            yield paste_cropped(mask, box, size, conventions.aligned_masks, conventions.mask_threshold)
        else:
            yield crop_to_object(np.asarray(column[row]).reshape(size) >= conventions.mask_threshold)


def rle_masks(detections: Detections, name: str) -> list[Rle | None]:
    """Returns each row's mask as COCO's run lengths."""
    if detections.mask_form == "rle" or len(detections) == 0:
        return list(detections[name][: len(detections)])
    size = mask_size(detections, name)
    return [mask and encode_rle(mask, size) for mask in cropped_masks(detections, name, size)]


def mask_size(detections: Detections, name: str) -> tuple[int, int]:
    """Returns the height and width of the image that a column's masks lie in."""
    column = detections[name]
    if detections.mask_form in ("float", "bool", "labels") and isinstance(column, np.ndarray):
        height, width = column.shape[-2:]
    elif detections.image_size:
        height, width = detections.image_size
    elif len(column) and isinstance(column[0], dict):
        height, width = column[0]["size"]
    else:
        raise ValueError("these masks do not say how large their image is. Set `image_size` to its height and width")
    return height, width


def crop_to_object(mask: NDArray[Any]) -> CroppedMask:
    """Returns a view of the part of an image's mask [H, W] that holds the object."""
    rows = np.flatnonzero(mask.any(1))
    if len(rows) == 0:
        return _EMPTY
    strip = mask[rows[0] : rows[-1] + 1]
    columns = np.flatnonzero(strip.any(0))
    return CroppedMask(strip[:, columns[0] : columns[-1] + 1], int(rows[0]), int(columns[0]))


def _fill_polygons(polygons: list[list[float]], size: tuple[int, int]) -> CroppedMask:
    from pycocotools.mask import frPyObjects, merge

    return decode_rle(merge(frPyObjects(polygons, *size))) if polygons else _EMPTY
