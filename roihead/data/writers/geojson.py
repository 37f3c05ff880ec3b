"""GeoJSON for QGIS and QuPath: in the image's coordinate system, or else in pixels."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import shapely

from ...structures.detections import Detections
from ...structures.masks import decode_rle, find_contours
from ..images import ImageSource
from ..records import attributes_in_row
from .protocol import LIMIT_COLUMN, ImageWriter


class GeoJsonWriter(ImageWriter):
    suffix = ".geojson"

    def write(self, path: Path, image: ImageSource, detections: Detections) -> None:
        transform = image.geo_transform()
        with path.open("w", encoding="utf-8") as file:
            file.write('{"type": "FeatureCollection", ')
            if transform and transform.crs:
                # GDAL, and so QGIS, takes WKT for the name of a coordinate system that has no code.
                code = transform.epsg
                name = f"urn:ogc:def:crs:EPSG::{code}" if code else transform.crs.to_wkt()
                file.write(f'"crs": {json.dumps({"type": "name", "properties": {"name": name}})}, ')
            elif transform:
                warnings.warn(
                    f"{image.path} has a place but names no coordinate system. Give its GeoJSON layer the image's",
                    stacklevel=2,
                )
            file.write('"features": [')
            separator = "\n"
            for row, name in enumerate(detections.names):  # one at a time, since a slide may have a million
                geometry = _geometry_of(detections, row)
                if transform:
                    geometry = shapely.transform(geometry, transform.to_map)
                feature = _feature(geometry, number=row + 1, name=name, score=float(detections.scores[row]))
                _add_attributes(feature["properties"], attributes_in_row(detections, row))
                if LIMIT_COLUMN in detections:
                    feature["properties"][LIMIT_COLUMN] = True
                file.write(separator + json.dumps(feature))
                separator = ",\n"
            file.write("\n]}\n")


def _geometry_of(detections: Detections, row: int) -> Any:
    """Returns the polygons of a detection's mask, or the box if the mask is missing or empty."""
    parts = find_contours(decode_rle(detections.masks[row])) if "masks" in detections else []
    if not parts:
        return shapely.Polygon(detections.box_kind.corners(detections.boxes[row]))
    polygons = [shapely.Polygon(outline, holes) for outline, *holes in parts]
    return polygons[0] if len(polygons) == 1 else shapely.MultiPolygon(polygons)


def _add_attributes(properties: dict[str, Any], attributes: Mapping[str, Any]) -> None:
    """Adds each attribute as a property. QuPath shows only measurements, so a number is one of those too."""
    for name, value in attributes.items():
        key = f"attribute_{name}" if name.lower() in map(str.lower, properties) else name
        properties[key] = value
        if isinstance(value, float):
            properties["measurements"][key] = value


def _feature(geometry: Any, number: int, name: str, score: float) -> dict[str, Any]:
    properties = {"number": number, "class": name, "score": score}
    for_qupath = {"objectType": "detection", "classification": {"name": name}, "measurements": {"score": score}}
    counter_clockwise = shapely.orient_polygons(geometry)  # GeoJSON wants outlines to run counter-clockwise
    return {"type": "Feature", "geometry": counter_clockwise.__geo_interface__, "properties": properties | for_qupath}
