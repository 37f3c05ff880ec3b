"""What GDAL says of a raster: its place, its band colours and its no-data. Also files with unusual pixels."""

import base64
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import tifffile
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.enums import ColorInterp

from roihead.data.images import open_image, read_size
from roihead.data.images.depth import read_depth
from roihead.data.images.geo import PlaceError, read_geo_transform
from roihead.data.range_check import is_dark
from roihead.data.writers import WRITERS, WriterSettings
from roihead.structures.annotation import Annotation
from roihead.structures.bands import AS_STORED, Bands
from roihead.structures.dataset import Sample
from roihead.training.band_statistics import measure_bands

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
RGB = np.random.default_rng(0).integers(1, 256, (48, 64, 3), dtype=np.uint8)
TRANSFORM = rasterio.Affine(2, 0, 1000, 0, -2, 5000)
WORLD_FILE = "2\n0\n0\n-2\n1001\n4999\n"  # the same place, by the centre of the first pixel
BLUE_GREEN_RED = [ColorInterp.blue, ColorInterp.green, ColorInterp.red]


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    monkeypatch.setattr("roihead.data.images.windowed_tiff._MIN_PIXELS", 99)


def write_raster(path, values=RGB, colours=None, has_data=None, **options):
    """Writes a GeoTIFF or a lossless JPEG 2000 file with GDAL."""
    height, width, count = values.shape
    tiff_path = path.with_suffix(".tif")
    with rasterio.open(tiff_path, "w", "GTiff", width, height, count, dtype=values.dtype, **options) as file:
        if colours:
            file.colorinterp = colours
        file.write(values.transpose(2, 0, 1))
        if has_data is not None:
            file.write_mask(has_data)
    if path.suffix == ".jp2":
        rasterio.shutil.copy(tiff_path, path, driver="JP2OpenJPEG", reversible=True, quality=100)
    return path


def write_geojson(path):
    """Writes a box of 10 pixels at the image's corner, and returns the file's content."""
    sample = Sample(str(path), (48, 64), [Annotation("cat", (0, 0, 10, 10))])
    detections = sample.to_detections(["cat"])
    detections["scores"] = np.ones(1)
    output = path.parent / "out.geojson"
    WRITERS["geojson"](WriterSettings(categories={})).write(output, open_image(path), detections)
    return json.loads(output.read_text())


@pytest.mark.parametrize("names", [("a.tif", "a.tfw"), ("a.png", "a.pgw"), ("a.JPG", "a.JGW"), ("a.bmp", "a.wld")])
def test_a_world_file_places_any_image(names, tmp_path):
    image, world_file = (tmp_path / name for name in names)
    Image.fromarray(RGB).save(image)
    assert read_geo_transform(image) is None
    world_file.write_text(WORLD_FILE)
    with pytest.warns(UserWarning, match="names no coordinate system"):
        [feature] = write_geojson(image)["features"]
    assert [1020, 4980] in feature["geometry"]["coordinates"][0]
    world_file.write_text("2\n0\n")
    with pytest.raises(PlaceError, match=names[1]):
        write_geojson(image)


@pytest.mark.parametrize("name", ["a.tif", "a.jp2", "a.png"])
@pytest.mark.parametrize("crs", ["EPSG:32633", "+proj=laea +lat_0=12 +lon_0=34 +datum=WGS84"])
def test_geojson_names_the_coordinate_system(name, crs, tmp_path):
    path = write_raster(tmp_path / name, crs=crs, transform=TRANSFORM)
    if name == "a.png":  # whose place GDAL keeps in a.png.aux.xml
        rasterio.shutil.copy(tmp_path / "a.tif", path, driver="PNG")
    stored = write_geojson(path)
    assert rasterio.CRS.from_user_input(stored["crs"]["properties"]["name"]) == rasterio.CRS.from_user_input(crs)
    assert [1020, 4980] in stored["features"][0]["geometry"]["coordinates"][0]


def test_a_files_name_need_not_be_utf8(tmp_path):
    path = write_raster(tmp_path / "a.tif", transform=TRANSFORM).rename(tmp_path / os.fsdecode(b"\xff!?.tif"))
    assert read_geo_transform(path).to_pixels([1020, 4980]).tolist() == [10, 10]


def test_control_points_are_an_error_for_geojson(tmp_path):
    points = [GroundControlPoint(row, column, column, -row) for row, column in [(0, 0), (0, 64), (48, 0)]]
    path = write_raster(tmp_path / "a.tif", gcps=points, crs="EPSG:32633")
    with pytest.raises(PlaceError, match="control points"):
        write_geojson(path)
    assert not (tmp_path / "out.geojson").exists()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_turned_images_pixels_keep_their_place(orientation, tmp_path):
    values = np.zeros((48, 64), np.uint8)
    values[5, 20] = 255
    tifffile.imwrite(tmp_path / "a.tif", values, extratags=[(274, "H", 1, orientation)])
    (tmp_path / "a.tfw").write_text(WORLD_FILE)
    [(y, x)] = np.argwhere(open_image(tmp_path / "a.tif").read()[:, :, 0])
    assert read_geo_transform(tmp_path / "a.tif").to_map([x + 0.5, y + 0.5]).tolist() == [1041, 4989]


def test_gdal_is_not_led_to_other_files(tmp_path):
    other = write_raster(tmp_path / "other.tif", np.zeros_like(RGB), transform=TRANSFORM)
    rasterio.shutil.copy(other, tmp_path / "virtual.tif", driver="VRT")
    assert read_geo_transform(tmp_path / "virtual.tif") is None
    (tmp_path / "virtual.tfw").write_text(WORLD_FILE)
    with pytest.raises(PlaceError, match="does not read its format"):
        read_geo_transform(tmp_path / "virtual.tif")

    path = write_raster(tmp_path / "a.jp2")
    overviews = f'<Metadata domain="OVERVIEWS"><MDI key="OVERVIEW_FILE">{other}</MDI></Metadata>'
    (tmp_path / "a.jp2.aux.xml").write_text(f"<PAMDataset>{overviews}</PAMDataset>")
    with pytest.raises(ValueError, match="names another file"):
        open_image(path)


def test_ordinary_images_do_not_import_rasterio(tmp_path):
    paths = [tmp_path / name for name in ("a.jpg", "a.png", "a.tif")]
    for path in paths:
        Image.fromarray(RGB).save(path)
    script = """
import sys
from roihead.data.images import open_image, read_size
for path in sys.argv[1:]:
    read_size(path), open_image(path).geo_transform()
assert "rasterio" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, *paths], check=True)


@pytest.mark.parametrize(("name", "extra_bands"), [("a.tif", 0), ("a.tif", 2), ("a.jp2", 0)])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_band_colours_are_followed_unless_bands_are_named(name, dtype, extra_bands, tmp_path):
    stored = np.dstack([RGB[:, :, ::-1], RGB[:, :, :extra_bands]]).astype(dtype)
    colours = BLUE_GREEN_RED + [ColorInterp.undefined] * extra_bands
    path = write_raster(tmp_path / name, stored, colours, photometric="minisblack")
    for windowed in (False, True):
        np.testing.assert_array_equal(open_image(path, windowed=windowed).read(), RGB)
        by_number = open_image(path, Bands(3, [1, 2, 3], (0, 255)), windowed).read()
        np.testing.assert_allclose(by_number * 255, RGB[:, :, ::-1], atol=1e-3)


def test_statistics_are_in_the_order_that_the_model_gets(tmp_path):
    values = RGB.astype(np.uint16) + np.array([0, 1000, 2000], np.uint16)
    path = write_raster(tmp_path / "a.tif", values, BLUE_GREEN_RED, photometric="minisblack")
    measured = measure_bands([Sample(str(path), (48, 64), [])])
    pixels = open_image(path, Bands(3, measured.bands, measured.value_range)).read()
    assert measured.mean == pytest.approx(pixels.mean((0, 1)), abs=1e-4)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("mark", ["value", "nan", "mask", "alpha"])
def test_no_data_stays_out_of_the_statistics(mark, is_large, tmp_path, monkeypatch):
    if not is_large:
        monkeypatch.undo()
    values = RGB.astype(np.float32 if mark == "nan" else np.uint16) + 1000
    has_data = np.broadcast_to(np.arange(64) < 24, (48, 64))
    whole = write_raster(tmp_path / "whole.tif", values[:, :24])
    values[~has_data] = np.nan if mark == "nan" else 60000
    options = {"value": {"nodata": 60000}, "mask": {"has_data": has_data}}.get(mark, {})
    if mark == "alpha":
        values = np.dstack([values, has_data * np.uint16(65535)])
        options = {"photometric": "rgb", "alpha": "yes"}
    marked = write_raster(tmp_path / "marked.tif", values, **options)
    expected = measure_bands([Sample(str(whole), (48, 24), [])])
    measured = measure_bands([Sample(str(marked), (48, 64), [Annotation("cat", (40, 10, 60, 30))])])
    assert measured.bands is None
    for field in ("value_range", "mean", "std"):
        assert getattr(measured, field) == pytest.approx(getattr(expected, field))


def test_no_data_does_not_make_a_dark_image_bright(tmp_path):
    values = RGB.astype(np.uint16)
    values[:20] = 65535
    bands = Bands(value_range=(0, 65535))
    assert is_dark(open_image(write_raster(tmp_path / "a.tif", values, nodata=65535), bands), bands)


@pytest.mark.parametrize(("dtype", "count"), [("uint16", 1), ("uint16", 3), ("uint16", 4), ("int16", 2), ("uint8", 6)])
def test_jpeg_2000_keeps_its_depth_and_bands(dtype, count, tmp_path):
    limits = np.iinfo(dtype)
    values = np.random.default_rng(0).integers(limits.min, limits.max, (48, 64, count), dtype)
    path = write_raster(tmp_path / "a.jp2", values)
    assert read_size(path)[0] == (48, 64)
    assert read_depth(path).dtype == dtype
    np.testing.assert_array_equal(open_image(path, AS_STORED).values(), values)


@pytest.mark.parametrize("tiled", [False, True])
def test_a_tiff_with_a_jpeg_for_each_band(tiled, tmp_path):
    layout = {"tiled": tiled, "blockxsize": 32, "blockysize": 32, "interleave": "band"}
    path = write_raster(tmp_path / "a.tif", compress="jpeg", photometric="rgb", **layout)
    with rasterio.open(path) as file:
        expected = file.read().transpose(1, 2, 0)
    for windowed in (False, True):
        np.testing.assert_allclose(open_image(path, windowed=windowed).read(), expected, atol=2)


@pytest.mark.parametrize("has_a_page_per_band", [False, True])
def test_a_slides_photographs_may_come_first(has_a_page_per_band, tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as file:
        file.write(RGB[:9, :30], metadata={"Name": "label image"})
        file.write(np.zeros((90, 70, 3), np.uint8), metadata={"Name": "Macro"})
        if has_a_page_per_band:
            file.write(RGB.transpose(2, 0, 1), photometric="minisblack", metadata={"Name": "40x", "axes": "CYX"})
        else:
            file.write(RGB, metadata={"Name": "40x"})
    assert read_size(tmp_path / "a.ome.tif")[0] == (48, 64)
    for windowed in (False, True):
        np.testing.assert_array_equal(open_image(tmp_path / "a.ome.tif", windowed=windowed).read(), RGB)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_a_labelme_file_stands_for_its_embedded_image(suffix, tmp_path):
    values = RGB[:, :, 0] * np.uint16(257)
    image = tmp_path / f"a{suffix}"
    Image.fromarray(values).save(image)
    path = tmp_path / "b.json"
    path.write_text(json.dumps({"imageData": base64.b64encode(image.read_bytes()).decode()}))
    assert read_size(path)[0] == (48, 64)
    assert read_depth(path).dtype == "uint16"
    np.testing.assert_array_equal(open_image(path, windowed=True).read()[:, :, 0], values)
