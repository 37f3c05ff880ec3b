"""Where an image lies on the map, as GDAL gives it."""

import io
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..._files import PathLike
from . import gdal, tiff
from .decoding import read_stored_size
from .embedded import is_embedded
from .pixels import to_stored_pixels

_GEOTIFF_TAGS = (33550, 33922, 34264, 34735, 34736, 34737)
_PLACING_TAGS = (33922, 34264, 34735, 50844)  # tie points, a matrix, a coordinate system and a sensor's model


class PlaceError(ValueError):
    """Raised for an image that has a place on the map, which cannot be read as an affine transform."""


class GeoTransform(NamedTuple):
    """The affine map from an upright image's pixels to its map coordinates."""

    matrix: NDArray[Any]  # [2, 3], from x, y and 1 at a pixel's top left corner to the map's coordinates
    crs: Any  # a rasterio.CRS, or None if the file names no coordinate system, as a world file does not

    def to_map(self, points: ArrayLike) -> NDArray[Any]:
        """Turns [..., 2] points in pixels into the map's coordinates."""
        on_map: NDArray[Any] = np.asarray(points) @ self.matrix[:, :2].T + self.matrix[:, 2]
        return on_map

    def to_pixels(self, points: ArrayLike) -> NDArray[Any]:
        """Turns [..., 2] points in the map's coordinates into pixels."""
        pixels: NDArray[Any] = (np.asarray(points) - self.matrix[:, 2]) @ np.linalg.inv(self.matrix[:, :2]).T
        return pixels

    @property
    def pixel_area(self) -> float:
        return float(abs(np.linalg.det(self.matrix[:, :2])))

    @property
    def epsg(self) -> int | None:
        """The code of the coordinate system, if it has one."""
        return self.crs.to_epsg() if self.crs else None

    def tiff_tags(self) -> list[tuple[int, Any, int, Any, bool]]:
        """Returns the tags that GDAL writes for this place, in the form that tifffile writes."""
        import rasterio
        import tifffile

        with rasterio.MemoryFile() as memory:
            transform = rasterio.Affine(*self.matrix.ravel())
            memory.open("GTiff", width=1, height=1, count=1, dtype="uint8", crs=self.crs, transform=transform).close()
            data = memory.read()
        with tifffile.TiffFile(io.BytesIO(data)) as file:
            tags = [tag for tag in file.pages.first.tags if tag.code in _GEOTIFF_TAGS]
            # The last item is tifffile's `writeonce`. It writes text only if that is ASCII or bytes.
            values = [tag.value.encode() if isinstance(tag.value, str) else tag.value for tag in tags]
            return [(tag.code, tag.dtype, tag.count, value, True) for tag, value in zip(tags, values, strict=True)]


def read_geo_transform(path: PathLike) -> GeoTransform | None:
    """Returns an image's place, or None if it has none. Raises `PlaceError` if it has one that cannot be read."""
    if is_embedded(path):
        return None
    sources = [os.path.basename(sidecar) for sidecar in gdal.place_files(path)]
    if tiff.has_any_tag(path, _PLACING_TAGS):
        sources.append("its GeoTIFF tags")
    metadata = gdal.metadata_file(path)
    if metadata and b"<GeoTransform" in Path(metadata).read_bytes():
        sources.append(os.path.basename(metadata))
    erdas_file = Path(path).with_suffix(".aux")  # which GDAL is not shown
    if erdas_file.is_file():
        sources.append(erdas_file.name)
    if not sources and not metadata and gdal.driver_of(path) != gdal.JPEG2000:
        return None
    try:
        transform = _ask_gdal(path)
    except ValueError as error:
        raise PlaceError(f"its place on the map cannot be read: {error}") from error
    if transform is None and sources:
        raise PlaceError(f"its place on the map cannot be read from {sources[0]}")
    return transform


def read_geo_transform_or_warn(path: PathLike | None, consequence: str) -> GeoTransform | None:
    """Returns an image's place, for a result that is right without one too."""
    try:
        return read_geo_transform(path) if path else None
    except PlaceError as error:
        warnings.warn(f"{consequence} for {path}, since {error}", stacklevel=2)
        return None


def _ask_gdal(path: PathLike) -> GeoTransform | None:
    with gdal.open_raster(path) as raster:
        if raster.transform.is_identity:  # which is what GDAL gives where there is no transform
            if raster.gcps[0] or raster.tags(ns="RPC"):
                raise ValueError("it is placed by control points or a sensor's model. Warp it first, with gdalwarp")
            if raster.crs:
                raise ValueError("it has a coordinate system, but no transform")
            return None
        matrix = np.reshape(raster.transform[:6], (2, 3))
        crs = raster.crs or None
    if not np.isfinite(matrix).all() or np.linalg.det(matrix[:, :2]) == 0:
        raise ValueError("its pixels have no size on the map")
    # GDAL places the pixels as they are stored, whatever their orientation.
    return GeoTransform(matrix @ to_stored_pixels(*read_stored_size(path)), crs)
