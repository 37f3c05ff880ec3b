"""GeoJSON from QuPath, QGIS and our own writer, in pixels and on the map."""

import json

import numpy as np
import pytest
import rasterio
from rasterio.control import GroundControlPoint
from support.datasets import put
from support.label_checks import BLANK, CAT, SIZE, annotations, filled, objects, pixels, read

from roihead.data.images import open_image
from roihead.data.writers.geojson import GeoJsonWriter
from roihead.data.writers.protocol import WriterSettings
from roihead.structures.detections import BUILTIN_KINDS, Detections
from roihead.structures.masks import CroppedMask, encode_rle

# Pixels of 2 m in UTM zone 33, whose point (500000, 0) lies on the equator at 15 degrees east.
UTM = {"crs": "EPSG:32633", "transform": rasterio.Affine(2, 0, 499980, 0, -2, 60)}
CAT_IN_UTM = (500000, 0, 500040, 40)
CAT_IN_DEGREES = (15, 0, 15 + 40 / 0.9996 / 111319.49, 40 / 0.9996 / 110574.28)


def ring(x1, y1, x2, y2):
    return [[x1, y1], [x2, y1], [x2, y2], [x1, y2], [x1, y1]]


def feature(box=CAT[1], geometry=None, **properties):
    geometry = geometry or {"type": "Polygon", "coordinates": [ring(*box)]}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def qupath(name, box=CAT[1], kind="annotation", **more):
    return feature(box, objectType=kind, **({"classification": {"name": name}} if name else {}), **more)


def collection(*features, crs=None):
    named = {"crs": {"type": "name", "properties": {"name": crs}}} if crs else {}
    return {"type": "FeatureCollection", **named, "features": features}


def write(root, *features, name="a"):
    put(root / f"{name}.png", BLANK)
    put(root / f"{name}.geojson", collection(*features))
    return root


def write_raster(path, **place):
    with rasterio.open(path, "w", "GTiff", width=64, height=48, count=1, dtype="uint8", **place) as raster:
        raster.write(BLANK, 1)


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("a.geojson", collection(qupath("cat", name_of_object="Tom"))),
        ("a.png.geojson", qupath("cat")),
        ("a.json", json.dumps([feature(classification={"name": "cat"}) | {"id": "PathAnnotationObject"}])),
        ("a_annotations.geojson", collection(feature(Label="cat"))),
        ("a.geojson", collection(feature(name="cat"))),
        ("drawn.geojson", collection(feature(classification='{ "name": "cat" }'))),
        ("a.geojson", collection(feature(classification={"name": "dog"}, **{"class": "cat"}))),  # corrected in QGIS
    ],
)
def test_each_tool_names_its_file_and_its_class(name, contents, tmp_path):
    put(tmp_path / "a.png", BLANK)
    put(tmp_path / name, contents)
    assert objects(tmp_path) == {"a": [CAT]}
    assert annotations(tmp_path)[0].segmentation is None  # since all are upright rectangles


def test_holes_and_pieces_make_one_mask(tmp_path):
    polygons = [[ring(10, 10, 30, 30), ring(12, 13, 16, 18), ring(20, 20, 27, 25)], [ring(40, 5, 44, 9)]]
    write(tmp_path, feature(geometry={"type": "MultiPolygon", "coordinates": polygons}, label="cat"))
    expected = filled(10, 10, 30, 30) & ~filled(12, 13, 16, 18) & ~filled(20, 20, 27, 25) | filled(40, 5, 44, 9)
    assert (pixels(annotations(tmp_path)[0]) == expected).all()


def test_qupaths_regions_are_no_objects_and_its_starred_classes_are_ignored(tmp_path):
    derived = feature((1, 1, 5, 5), objectType="cell", classification={"names": ["Tumor", "Positive"]})
    regions = [qupath("", (0, 0, 35, 35), childObjects=[derived]), qupath("Region*", (0, 0, 64, 48))]
    write(tmp_path, *regions, qupath("cat"), qupath("Ignore*", (40, 0, 50, 9)), qupath("", (40, 20, 50, 29)))
    ignored = [("ignored", [40, 0, 50, 9]), ("ignored", [40, 20, 50, 29])]
    assert objects(tmp_path) == {"a": [("Tumor: Positive", [1, 1, 5, 5]), CAT, *ignored]}
    assert objects(tmp_path, classes=["dog"])["a"][-1] == ("dog", [40, 20, 50, 29])


def test_classes_names_the_class_of_features_that_have_none(tmp_path):
    write(tmp_path, feature(id=1))
    assert read(tmp_path).class_names() == ["object"]
    write(tmp_path, feature(species="oak"), feature((1, 1, 5, 5), species="ash"))
    with pytest.raises(ValueError, match=r"species.*--classes"):
        read(tmp_path)
    assert read(tmp_path, classes=["tree"]).class_names() == ["tree"]


def test_an_image_of_points_is_no_background_but_one_of_no_features_is(tmp_path):
    write(tmp_path, qupath("cat"), feature((1, 1, 5, 5), label="cat", difficult=True))
    write(tmp_path, feature(geometry={"type": "Point", "coordinates": [5, 5]}, label="cat"), name="b")
    write(tmp_path, name="c")
    put(tmp_path / "study_area.geojson", collection(feature((0, 0, 64, 48))))
    assert objects(tmp_path) == {"a": [CAT, ("ignored", [1, 1, 5, 5])], "c": []}
    assert all(name in "".join(read(tmp_path).describe_skipped()) for name in ("b.png", "study_area.geojson"))


@pytest.mark.parametrize(
    ("box", "crs"),
    [
        (CAT_IN_UTM, "urn:ogc:def:crs:EPSG::32633"),
        (CAT_IN_UTM, None),
        (CAT_IN_DEGREES, "urn:ogc:def:crs:OGC:1.3:CRS84"),
        (CAT_IN_DEGREES, "EPSG:4326"),
        (CAT_IN_DEGREES, None),
        ((500000, 10_000_000, 500040, 10_000_040), "EPSG:32733"),  # the same zone, as the south counts it
        (CAT[1], None),
    ],
)
def test_map_coordinates_come_to_the_rasters_pixels(box, crs, tmp_path):
    write_raster(tmp_path / "a.tif", **UTM)
    put(tmp_path / "a.geojson", collection(feature(box, label="cat"), crs=crs))
    assert objects(tmp_path) == {"a": [CAT]}


def test_one_layer_labels_the_rasters_that_it_lies_on(tmp_path):
    for name, left in (("a", 499980), ("b", 499980 + 128), ("c", 600000)):
        write_raster(tmp_path / f"{name}.tif", crs=UTM["crs"], transform=rasterio.Affine(2, 0, left, 0, -2, 60))
    across = feature((500100, 0, 500120, 40), label="dog")
    put(tmp_path / "layer.geojson", collection(feature(CAT_IN_UTM, label="cat"), across, crs="EPSG:32633"))
    assert objects(tmp_path) == {"a": [CAT, ("dog", [60, 10, 64, 30])], "b": [("dog", [0, 10, 6, 30])]}


CONTROL_POINTS = [GroundControlPoint(row, column, column, -row) for row, column in ((0, 0), (0, 64), (48, 0))]


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize(
    ("place", "box", "crs", "cause"),
    [
        ({}, CAT[1], "EPSG:32633", "no place on the map"),
        ({}, CAT_IN_UTM, None, "needs its place"),
        ({}, CAT_IN_DEGREES, None, "needs its place"),
        ({}, (10, 10, 3e9, 30), None, "pixel"),
        ({}, (10, 10, float("nan"), 30), None, "finite"),
        ({"gcps": CONTROL_POINTS, "crs": "EPSG:32633"}, CAT[1], None, "place on the map cannot be read"),
        (UTM, CAT_IN_UTM, "EPSG:32634", "none of its objects"),
        (UTM, CAT_IN_UTM, "EPSG:4326", "coordinate system"),
        (UTM, CAT_IN_UTM, "a.prj", "neither a known EPSG code nor WKT"),
        ({"transform": rasterio.Affine(1, 0, 0, 0, -1, 48)}, CAT[1], None, "fits the image in pixels and in"),
    ],
)
def test_coordinates_that_cannot_be_placed_are_an_error(place, box, crs, cause, tmp_path):
    write_raster(tmp_path / "a.tif", **place)
    put(tmp_path / "a.geojson", collection(feature(box, label="cat"), crs=crs))
    with pytest.raises(ValueError, match=f"a.geojson.*{cause}"):
        read(tmp_path)


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning", "ignore:.*names no coordinate system")
@pytest.mark.parametrize(
    "place",
    [
        {},
        UTM,
        {"crs": "+proj=laea +lat_0=12 +lon_0=34", "transform": rasterio.Affine(0.3, 0.1, 900, 0.1, -0.3, 70)},
        {"transform": rasterio.Affine(1, 0, 0, 0, -1, 48)},
    ],
)
def test_our_own_file_gives_the_masks_that_were_written(place, tmp_path):
    rng = np.random.default_rng(0)
    masks = [filled(x, 5, x + 15, 25) & (rng.random(SIZE) < 0.85) for x in (0, 20, 49)]
    columns = {"boxes": np.zeros((3, 4)), "labels": np.array([0, 1, 0]), "scores": np.ones(3)}
    columns["masks"] = [encode_rle(CroppedMask(mask, 0, 0), SIZE) for mask in masks]
    write_raster(tmp_path / "a.tif", **place)
    detections = Detections(columns, BUILTIN_KINDS, ["cat", "dog"], "rle")
    GeoJsonWriter(WriterSettings({})).write(tmp_path / "a.geojson", open_image(tmp_path / "a.tif"), detections)
    read_back = annotations(tmp_path)
    assert [item.class_name for item in read_back] == ["cat", "dog", "cat"]
    for annotation, mask in zip(read_back, masks, strict=True):
        assert (pixels(annotation) == mask).all()
