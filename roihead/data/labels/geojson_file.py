"""Parses a GeoJSON file, as QuPath, QGIS and roihead write it."""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import shapely

from ..._files import read_text
from ...structures.attributes import Fields
from .builder import nested_too_deeply
from .fields import fields_of
from .marks import is_marked_ignored

# The properties that may hold the class. QGIS edits our `class` and keeps the old `classification`, while QuPath
# edits `classification` and drops `class`. So `class` comes first.
_CLASS_PROPERTIES = ("class", "class_name", "classname", "classification", "label", "category", "class_id")
_QUPATH_PROPERTIES = ("classification", "objecttype", "object_type", "childobjects", "islocked", "color", "colorrgb")
_QUPATH_REGIONS = ("tile", "tmacore", "root", "pathtileobject", "tmacoreobject", "pathrootobject")
_QUPATH_ANNOTATIONS = ("annotation", "pathannotationobject")
_GEOMETRY_TYPES = {"Point", "MultiPoint", "LineString", "MultiLineString", "Polygon", "MultiPolygon"}
_OLD_QUPATH_ID = re.compile(r"(Path|TMA)\w+Object")
_ID_PROPERTY = re.compile(r"(id|date|time)$")


class Feature(NamedTuple):
    """One feature, in the file's coordinates."""

    number: int  # from 1, in the file's order
    geometry_type: str
    area: Any  # a shapely.MultiPolygon, which is empty for points and lines
    class_name: str  # empty if it has none
    qupath_type: str  # in lower case, or empty if QuPath did not write the feature
    properties: dict[str, Any]  # by their names in lower case

    @property
    def has_ignored_class(self) -> bool:
        """QuPath leaves a class out of its measurements if the name ends in a star, as its own "Ignore*" does."""
        return self.class_name.endswith("*") or self.class_name == "__ignore__"

    @property
    def is_ignored(self) -> bool:
        return self.has_ignored_class or is_marked_ignored(self.properties)

    @property
    def is_from_qupath(self) -> bool:
        return bool(self.qupath_type or self.properties.get("classification")) and not self.is_from_roihead

    @property
    def is_from_roihead(self) -> bool:
        return {"number", "class", "score"} <= self.properties.keys()

    @property
    def plain_name(self) -> str:
        """Its `name`, unless that is QuPath's, which names one object and not its class."""
        return "" if self.qupath_type else _class_name(self.properties.get("name"))


class GeoJsonFile:
    """A FeatureCollection, a single Feature or, as QuPath may write, a list of features.

    Attributes:
        crs_name: the coordinate system that the file names, or None.
        features: those with a geometry, and QuPath's child objects too.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self.features: list[Feature] = []
        self._property_names: set[str] = set()
        text = read_text(path)
        place = ""
        try:
            contents = json.loads(text)
            self.crs_name = _crs_name(contents.get("crs")) if isinstance(contents, dict) else None
            for number, record in enumerate(_records(contents), start=1):
                place = f"feature {number} cannot be read: "
                if record["geometry"]:
                    self.features.append(_to_feature(record, number))
                    self._property_names.update(record.get("properties") or ())
        except RecursionError as error:
            raise nested_too_deeply(path) from error
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
            raise ValueError(f"{path} is not a GeoJSON file: {place}{error!r}") from error

    @functools.cached_property
    def _spellings(self) -> dict[str, str]:
        return {name.strip().lower(): name.strip() for name in sorted(self._property_names)}

    def further_fields(self, feature: Feature) -> Fields | None:
        """Returns the properties that do not give the feature's class, by their names as the file spells them."""
        class_key = next((name for name in _CLASS_PROPERTIES if feature.properties.get(name) is not None), "")
        fields = fields_of(feature.properties, (class_key, *_QUPATH_PROPERTIES))
        return fields and {self._spellings.get(name, name): value for name, value in fields.items()}

    def regions(self) -> set[int]:
        """Returns the numbers of the features that only mark where QuPath's objects were looked for."""
        numbers = {
            feature.number
            for feature in self.features
            if feature.qupath_type in _QUPATH_REGIONS or feature.class_name == "Region*"
        }
        # An annotation with no class is a region if it holds a detection, or an object that has a class.
        unclassified = [feature for feature in self.features if _is_plain_annotation(feature)]
        if unclassified:
            others = shapely.STRtree([item.area.envelope for item in self.features if not _is_plain_annotation(item)])
            holders, _ = others.query([feature.area.envelope for feature in unclassified], "contains")
            numbers.update(unclassified[index].number for index in holders)
        return numbers

    def varying_text_properties(self) -> list[str]:
        """Returns the properties that may hold classes under another name."""
        values = defaultdict(set)
        for feature in self.features:
            for name, value in feature.properties.items():
                if isinstance(value, str) and not feature.qupath_type and not _ID_PROPERTY.search(name):
                    values[name].add(value)
        return [name for name in values if len(values[name]) > 1]


def _is_plain_annotation(feature: Feature) -> bool:
    return feature.qupath_type in _QUPATH_ANNOTATIONS and not feature.class_name


def _crs_name(crs: Any) -> str | None:
    if not crs:
        return None
    properties = crs["properties"]
    return f"EPSG:{properties['code']}" if "code" in properties else str(properties["name"])


def _records(contents: Any) -> Iterator[dict[str, Any]]:
    if isinstance(contents, list):
        for record in contents:
            yield from _records(record)
    elif "features" in contents:
        yield from _records(list(contents["features"]))
    elif contents["type"] in (*_GEOMETRY_TYPES, "GeometryCollection"):
        yield {"geometry": contents}
    else:
        yield contents
        yield from _records((contents.get("properties") or {}).get("childObjects") or [])


def _to_feature(record: dict[str, Any], number: int) -> Feature:
    """Reads one feature's geometry and properties."""
    properties = {name.strip().lower(): value for name, value in (record.get("properties") or {}).items()}
    geometry = record["geometry"]
    plane = geometry.get("plane") or {}
    if plane.get("z") or plane.get("t"):
        raise ValueError("it lies in a later plane of a stack. Export each plane, and its objects, by itself")
    qupath_type = properties.get("objecttype") or properties.get("object_type") or ""
    if _OLD_QUPATH_ID.fullmatch(str(record.get("id"))):
        qupath_type = record["id"]
    names = (_class_name(properties.get(name)) for name in _CLASS_PROPERTIES)
    class_name = next((name for name in names if name), "")
    area = shapely.MultiPolygon(list(_polygons(geometry)))
    return Feature(number, geometry["type"], area, class_name, str(qupath_type).lower(), properties)


def _class_name(value: Any) -> str:
    if isinstance(value, str) and value.lstrip().startswith("{"):  # GDAL may keep a nested object as text
        value = json.loads(value)
    if isinstance(value, dict):
        value = value.get("names") or value.get("name")
    if isinstance(value, list):  # QuPath's derived classes, which it shows as "Tumor: Positive"
        value = ": ".join(map(str, value))
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else str(value).strip()


def _polygons(geometry: dict[str, Any]) -> Iterator[Any]:
    kind = geometry["type"]
    if kind == "GeometryCollection":
        for part in geometry["geometries"]:
            yield from _polygons(part)
    elif kind in ("Polygon", "MultiPolygon"):
        for rings in [geometry["coordinates"]] if kind == "Polygon" else geometry["coordinates"]:
            if rings:
                outline, *holes = map(_ring, rings)
                yield shapely.Polygon(outline, holes)
    elif kind not in _GEOMETRY_TYPES:
        raise ValueError(f"{kind!r} is no type of geometry")


def _ring(points: Any) -> Any:
    ring = np.array([point[:2] for point in points], float)  # without any height
    if ring.ndim != 2 or ring.shape[1] != 2 or len(ring) < 3:
        raise ValueError("a ring of its polygon is not a list of at least three points")
    if not np.isfinite(ring).all():
        raise ValueError("its coordinates are not all finite")
    return ring
