"""Where a GeoTIFF lies on the map."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import tiff

_PIXEL_SCALE_TAG = 33550
_TIE_POINTS_TAG = 33922
_TRANSFORMATION_TAG = 34264
_GEO_KEY_TAGS = (34735, 34736, 34737)
_GEO_TAGS = (_PIXEL_SCALE_TAG, _TIE_POINTS_TAG, _TRANSFORMATION_TAG, *_GEO_KEY_TAGS)
_PIXEL_IS_POINT = 2  # the raster type whose coordinates are those of the pixels' centres
_GEOGRAPHIC = 2  # the model type with latitude and longitude
_USER_DEFINED = 32767  # GeoTIFF writes this in place of an EPSG code for a custom coordinate system


class GeoTransform(NamedTuple):
    """The affine map from a GeoTIFF's pixels to its map coordinates."""

    matrix: NDArray[Any]  # [2, 3], from x, y and 1 at a pixel's top left corner to the map's coordinates
    epsg: int | None  # the code of the coordinate system, if it has one
    # The GeoTIFF tags in the form that tifffile writes, so that another file can be given the same location.
    tags: list[tuple[int, Any, int, Any, bool]]

    def to_map(self, points: ArrayLike) -> NDArray[Any]:
        """Turns [..., 2] points in pixels into the map's coordinates."""
        on_map: NDArray[Any] = np.asarray(points) @ self.matrix[:, :2].T + self.matrix[:, 2]
        return on_map

    @property
    def pixel_area(self) -> float:
        return float(abs(np.linalg.det(self.matrix[:, :2])))


def read_geo_transform(path: Path) -> GeoTransform | None:
    """Returns a GeoTIFF's transform, or None if the file has no affine transform to the map."""
    if not tiff.is_tiff(path):
        return None
    with tiff.open_tiff(path) as file:
        page = tiff.main_page(file)
        keys = page.geotiff_tags or {}
        scale = page.tags.valueof(_PIXEL_SCALE_TAG)
        tie_points = page.tags.valueof(_TIE_POINTS_TAG)
        transformation = page.tags.valueof(_TRANSFORMATION_TAG)
        # The last item is tifffile's `writeonce`, which writes the tag to the first page only.
        tags = [(tag.code, tag.dtype, tag.count, tag.value, True) for tag in page.tags if tag.code in _GEO_TAGS]
    if transformation is not None:
        # The tag holds a 4x4 matrix for x, y, z and 1. Drop the row and the column of z.
        matrix = np.reshape(transformation, (4, 4))[:2, [0, 1, 3]]
    elif tie_points is None:
        return None
    elif scale is None:
        warnings.warn(f"{path} is placed by control points, so results are in its pixels. Warp it first", stacklevel=2)
        return None
    else:
        # A tie point says that the pixel (column, row) lies at (x, y) on the map. The map's y grows upwards, while rows
        # count downwards, so the scale of y is negated.
        column, row, _, x, y, _ = np.ravel(tie_points)[:6]
        matrix = np.array([[scale[0], 0, x - column * scale[0]], [0, -scale[1], y + row * scale[1]]])
    if keys.get("GTRasterTypeGeoKey") == _PIXEL_IS_POINT:
        # The file's coordinates are for pixel centres. Move the origin by half a pixel each way, to the corner.
        matrix[:, 2] -= matrix[:, :2].sum(1) / 2
    is_geographic = keys.get("GTModelTypeGeoKey") == _GEOGRAPHIC
    code = int(keys.get("GeographicTypeGeoKey" if is_geographic else "ProjectedCSTypeGeoKey", 0))
    return GeoTransform(matrix, None if code in (0, _USER_DEFINED) else code, tags)
