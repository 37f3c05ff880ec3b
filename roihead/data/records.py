"""Detections as plain Python values, and as the tables of pandas and supervision."""

import importlib
from typing import Any

import numpy as np

from ..structures.detections import TRACK_COLUMN, Detections
from ..structures.mask_columns import cropped_masks, mask_size, rle_masks

# What one object calls its value of a built-in column.
_SINGULAR = {"labels": "label", "scores": "score", "boxes": "box", "masks": "mask"}
_UPRIGHT_FIELDS = ("x1", "y1", "x2", "y2")
_ORIENTED_FIELDS = ("centre_x", "centre_y", "width", "height", "angle")


def with_rle_masks(detections: Detections) -> Detections:
    """Returns the detections with every column of masks as COCO's run lengths."""
    return detections.with_columns({name: rle_masks(detections, name) for name in detections.mask_columns}, "rle")


def to_plain(value: Any) -> Any:
    """Converts a value for JSON, with None in place of NaN and infinity."""
    if isinstance(value, dict):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    array = np.asarray(value)
    if array.dtype.kind == "f":
        return np.where(np.isfinite(array), array.astype(object), np.array(None)).tolist()
    return array.tolist()


def attributes_in_row(detections: Detections, row: int) -> dict[str, Any]:
    """Returns one detection's attributes as plain values, by their names in the labels."""
    values = {name: to_plain(detections[column][row]) for name, column in detections.attribute_columns.items()}
    return {name: float(f"{value:.7g}") if isinstance(value, float) else value for name, value in values.items()}


def to_dicts(detections: Detections) -> list[dict[str, Any]]:
    fields = _fields(detections)
    return [{name: to_plain(values[row]) for name, values in fields.items()} for row in range(len(detections))]


def to_pandas(detections: Detections) -> Any:
    pandas = _import_extra("pandas")
    box_fields = _ORIENTED_FIELDS if detections.is_oriented else _UPRIGHT_FIELDS
    table: dict[str, Any] = {}
    for name, values in _fields(detections, reserved=box_fields).items():
        if name == "box":
            table |= dict(zip(box_fields, np.reshape(values, (-1, len(box_fields))).T, strict=True))
        elif name == "name":
            table[name] = pandas.Series(values, dtype=str)
        elif isinstance(values, np.ndarray) and values.shape[1:] in ((), (1,)):
            table[name] = values.reshape(-1)
        else:
            table[name] = pandas.Series(list(values))
    return pandas.DataFrame(table)


def to_supervision(detections: Detections) -> Any:
    supervision = _import_extra("supervision")
    boxes = np.asarray(detections.boxes, np.float32)
    own_fields = ("boxes", "labels", "scores", "masks", TRACK_COLUMN)
    data = {
        name: detections.rows_of(name) for name in detections if name not in own_fields + tuple(detections.mask_columns)
    }
    masks = {name: _dense_masks(detections, name) for name in detections.mask_columns}
    mask = masks.pop("masks", None)
    data |= masks
    data["class_name"] = np.array(detections.names, str)
    if detections.is_oriented:
        data["xyxyxyxy"] = detections.box_kind.corners(boxes)
    return supervision.Detections(
        xyxy=detections.box_kind.to_upright(boxes),
        mask=mask,
        confidence=detections.get("scores"),
        class_id=detections.labels,
        tracker_id=np.asarray(detections[TRACK_COLUMN]) if TRACK_COLUMN in detections else None,
        data=data,
    )


def _fields(detections: Detections, reserved: tuple[str, ...] = ()) -> dict[str, Any]:
    """Returns the columns by the names that one object's values have. A name that is taken gets a prefix."""
    detections = with_rle_masks(detections)
    fields: dict[str, Any] = {"name": detections.names}
    fields |= {field: detections[name] for name, field in _SINGULAR.items() if name in detections}
    for name in detections:
        if name not in _SINGULAR:
            is_taken = name in ("name", *_SINGULAR.values(), *reserved)
            fields[f"branch_{name}" if is_taken else name] = detections.rows_of(name)
    return fields


def _dense_masks(detections: Detections, name: str) -> Any:
    """Returns a column's masks as bool [N, H, W]."""
    if len(detections) == 0:
        return np.zeros((0, *(detections.image_size or (0, 0))), bool)
    size = mask_size(detections, name)
    dense = np.zeros((len(detections), *size), bool)
    for image, mask in zip(dense, cropped_masks(detections, name, size), strict=True):
        if mask:
            image_view, mask_view = mask.overlapping_views(image)
            image_view[...] = mask_view
    return dense


def _import_extra(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"to_{package} needs {package}. Install it with: pip install {package}") from error
