"""Makes objects of shapely's polygons, for the formats of GIS tools."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import shapely

from ...structures.annotation import Annotation
from ...structures.masks import join_rings

_UNNAMED_CLASS = "object"


def polygon_object(class_name: str, area: Any, is_ignored: bool) -> Annotation:
    """Returns the object of a shapely.MultiPolygon in pixels.

    COCO's polygons cannot have holes, so each hole is joined to its outline by a slit that has no width.
    """
    polygons = []
    for part in shapely.get_parts(area):
        rings = [shapely.get_coordinates(ring) for ring in shapely.get_rings(part)]
        if len(rings) == 1:
            polygons.append(rings[0][:-1].ravel().tolist())
        else:
            polygons.append(join_rings([ring[:-1] for ring in rings]).ravel().tolist())
    return Annotation.from_polygons(class_name, polygons, is_ignored)


def is_upright_rectangle(area: Any) -> bool:
    """Tells whether a shapely.MultiPolygon is a box, which is how these formats must write one."""
    return bool(shapely.get_num_coordinates(area) == 5 and np.isclose(area.area, area.envelope.area, rtol=1e-3))


def class_name_of(stated_name: str, classes: Sequence[str] | None) -> str:
    """Returns an object's class. `--classes` names it if the file states none, or only a number, counted from 0."""
    if not stated_name:
        if classes and len(classes) > 1:
            raise ValueError(f"it has no class, so --classes must give one name, and not {len(classes)}")
        return classes[0] if classes else _UNNAMED_CLASS
    if not classes or not stated_name.isdecimal():
        return stated_name
    if int(stated_name) >= len(classes):
        raise ValueError(f"its class is {stated_name}, but --classes names only 0 to {len(classes) - 1}")
    return classes[int(stated_name)]
