"""Finds which coordinates a GeoJSON file has, and brings its polygons into the pixels of an image."""

import functools
import re
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from ...structures.metadata import Size
from ..images.geo import GeoTransform
from .builder import check_coordinates
from .geojson_file import GeoJsonFile

Areas = NDArray[Any]  # a shapely.MultiPolygon for each feature

_LONGITUDE_LATITUDE = "EPSG:4326"  # what GeoJSON's standard means by a file that names no coordinate system
_EPSG_NAME = re.compile(r"(?i)(?:urn:ogc:def:crs:|https?://www\.opengis\.net/def/crs/)?EPSG[:/]+(?:[\d.]+[:/])?(\d+)")
_MIN_AREA = 0.01  # in pixels. Less is rounding error, as where a polygon ends at the next raster's edge
_PIXELS = "pixels"
_ON_MAP = "the image's coordinate system"
_IN_DEGREES = "longitude and latitude"


def to_pixels(file: GeoJsonFile, place: GeoTransform | None, size: Size) -> Areas:
    """Returns the features' polygons in an image's pixels. Raises ValueError unless just one reading fits the image."""
    areas = _areas_of(file)
    if shapely.is_empty(areas).all():
        return areas
    if file.crs_name and not place:
        raise ValueError(f"it is in {file.crs_name[:60]}, but the image has no place on the map")
    readings: dict[str, Areas]
    if place and file.crs_name:
        readings = {file.crs_name[:60]: shapely.transform(_reproject(areas, file.crs_name, place.crs), place.to_pixels)}
    elif place:
        readings = {_PIXELS: areas, _ON_MAP: shapely.transform(areas, place.to_pixels)}
        if place.crs and place.epsg != 4326 and _are_degrees(areas):
            readings[_IN_DEGREES] = shapely.transform(_reproject(areas, None, place.crs), place.to_pixels)
    else:
        readings = {_PIXELS: areas}
    fitting = [name for name, pixels in readings.items() if _fits(pixels, size)]
    if not fitting:
        advice = "" if place else ". If it is in map coordinates, the image needs its place on the map"
        raise ValueError(f"read in {' or in '.join(readings)}, none of its objects covers a pixel of the image{advice}")
    if not place:
        check_coordinates(shapely.total_bounds(areas).tolist(), size)
    if _ON_MAP in fitting and any(feature.is_from_roihead for feature in file.features):
        return readings[_ON_MAP]
    if _PIXELS in fitting and any(feature.is_from_qupath for feature in file.features):
        return readings[_PIXELS]
    first, *others = (shapely.get_coordinates(readings[name]) for name in fitting)
    if not all(np.allclose(first, other, rtol=0, atol=0.01) for other in others):
        raise ValueError(
            f"it names no coordinate system, and fits the image in {' and in '.join(fitting)}. Save it with its `crs`, "
            'or, for pixels, give its features the property "objectType": "annotation", as QuPath does'
        )
    return readings[fitting[0]]


class Layer:
    """A file in map coordinates that lies on several rasters."""

    def __init__(self, file: GeoJsonFile) -> None:
        self._crs_name = file.crs_name
        self._areas = _areas_of(file)
        self._is_on_raster_map = not file.crs_name and not _are_degrees(self._areas)
        self._trees: dict[str, Any] = {}  # an index of the polygons in each coordinate system that rasters have

    def on_raster(self, place: GeoTransform, size: Size) -> tuple[NDArray[Any], Areas]:
        """Returns the indices of the features that lie on a raster, and their polygons in its pixels."""
        key = str(place.crs)
        if key not in self._trees:
            on_map = self._areas if self._is_on_raster_map else _reproject(self._areas, self._crs_name, place.crs)
            self._trees[key] = shapely.STRtree(on_map)
        tree = self._trees[key]
        indices = np.sort(tree.query(shapely.transform(shapely.box(0, 0, size[1], size[0]), place.to_map)))
        areas = shapely.transform(tree.geometries[indices], place.to_pixels)
        areas = cut_to_image(areas, size)
        is_inside = ~shapely.is_empty(areas)
        return indices[is_inside], areas[is_inside]


def cut_to_image(areas: Areas, size: Size) -> Areas:
    """Returns the parts of these polygons that lie in the image, since a map goes on past a raster's edge."""
    height, width = size
    x1, y1, x2, y2 = shapely.bounds(areas).reshape(-1, 4).T
    cut = areas.copy()
    for index in np.flatnonzero((x1 < 0) | (y1 < 0) | (x2 > width) | (y2 > height)):
        inside = shapely.intersection(shapely.make_valid(areas[index]), shapely.box(0, 0, width, height))
        parts = shapely.get_parts(shapely.get_parts(inside))
        cut[index] = shapely.MultiPolygon([part for part in parts if part.area >= _MIN_AREA])
    return cut


def _areas_of(file: GeoJsonFile) -> Areas:
    return np.array([feature.area for feature in file.features], object)


def _are_degrees(areas: Areas) -> bool:
    return bool((np.abs(shapely.get_coordinates(areas)) <= [180, 90]).all())


def _reproject(areas: Areas, crs_name: str | None, target: Any) -> Areas:
    """Returns the polygons in the coordinate system `target`, or as they are if that is None, as for a world file."""
    source = _parse_crs(crs_name or _LONGITUDE_LATITUDE)
    if target is None or source == target:
        return areas
    from rasterio import warp

    def transform(points: NDArray[Any]) -> NDArray[Any]:
        moved = np.column_stack(warp.transform(source, target, points[:, 0], points[:, 1]))
        if not np.isfinite(moved).all():
            raise ValueError("some have no place there")
        return moved

    try:
        return np.asarray(shapely.transform(areas, transform))
    except Exception as error:  # rasterio keeps the classes of GDAL's errors private
        raise ValueError(f"its points cannot be brought into the image's coordinate system: {error}") from error


def _fits(areas: Areas, size: Size) -> bool:
    """Tells whether some polygon lies in the image, and is at least half a pixel long but not far longer than it."""
    x1, y1, x2, y2 = shapely.bounds(areas).T
    lengths = np.maximum(x2 - x1, y2 - y1)
    overlaps = (x2 > 0) & (y2 > 0) & (x1 < size[1]) & (y1 < size[0])
    return bool((overlaps & (lengths >= 0.5) & (lengths <= 100 * max(size))).any())


@functools.lru_cache(maxsize=16)
def _parse_crs(name: str) -> Any:
    """Takes only codes and WKT, since GDAL would open a name that is a path or a URL."""
    import rasterio

    code = _EPSG_NAME.fullmatch(name.strip())
    try:
        with rasterio.Env():  # which keeps GDAL from printing its errors
            if name.upper().endswith("CRS84"):
                return rasterio.CRS.from_epsg(4326)
            return rasterio.CRS.from_epsg(int(code[1])) if code else rasterio.CRS.from_wkt(name)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"its coordinate system {name[:60]!r} is neither a known EPSG code nor WKT") from error
