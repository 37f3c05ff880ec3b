"""Makes objects of shapely's polygons, for the formats of GIS tools."""

from typing import Any

import numpy as np
import shapely

from ...structures.annotation import Annotation
from ...structures.masks import join_rings


def polygon_object(class_name: str, area: Any, is_ignored: bool) -> Annotation:
    """Returns the object of a shapely.MultiPolygon in pixels.

    COCO's polygons cannot have holes, so each hole is joined to its outline by a slit that has no width.
    """
    polygons = []
    for part in shapely.get_parts(area):
        # shapely repeats a ring's first point at its end.
        rings = [shapely.get_coordinates(ring)[:-1] for ring in shapely.get_rings(part)]
        polygons.append(join_rings(rings).ravel().tolist())
    return Annotation.from_polygons(class_name, polygons, is_ignored)


def is_upright_rectangle(area: Any) -> bool:
    """Tells whether a shapely.MultiPolygon is a box, which is how these formats must write one."""
    return bool(shapely.get_num_coordinates(area) == 5 and np.isclose(area.area, area.envelope.area, rtol=1e-3))
