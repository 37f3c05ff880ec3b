"""Asks GDAL, through rasterio, what a raster's tags and sidecar files say.

rasterio is slow to import, so it is imported only for a file that has something to tell. GDAL gets one driver, chosen
by the file's first bytes, and sees only the image and its sidecars. So no content can lead it to the network or to
other files, as a VRT would.
"""

import contextlib
import os
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._files import PathLike
from . import tiff

JPEG2000 = "JP2OpenJPEG"
JPEG2000_SIGNATURES = (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51")  # a JP2 file, and a bare codestream
_DRIVERS = {
    tiff.SIGNATURES: "GTiff",
    JPEG2000_SIGNATURES: JPEG2000,
    (b"\x89PNG",): "PNG",
    (b"\xff\xd8",): "JPEG",
    (b"BM",): "BMP",
    (b"GIF8",): "GIF",
    (b"RIFF",): "WEBP",
}
_METADATA_SUFFIX = ".aux.xml"  # of the sidecar in which GDAL and QGIS keep what a format has no room for
_METADATA_TAG = 42112
_NO_DATA_TAG = 42113
_RGB = ["red", "green", "blue"]


def driver_of(path: PathLike) -> str | None:
    """Returns the name of GDAL's driver for an image file, or None for a format that GDAL is not asked about."""
    with open(path, "rb") as file:
        header = file.read(8)
    return next((driver for signatures, driver in _DRIVERS.items() if header.startswith(signatures)), None)


def metadata_file(path: PathLike) -> str | None:
    """Returns the path of an image's .aux.xml file, if it has one."""
    sidecar = os.fspath(path) + _METADATA_SUFFIX
    return sidecar if os.path.isfile(sidecar) else None


def place_files(path: PathLike) -> list[str]:
    """Returns the sidecars that exist only to place an image: world files, MapInfo's table and a sensor's model."""
    stem, suffix = os.path.splitext(path)
    endings = [".wld", ".tab", ".rpb", "_rpc.txt"]
    if suffix:
        endings += [f"{suffix[:2]}{suffix[-1]}w", f"{suffix}w"]  # such as .tfw and .tifw
    names = [stem + cased for ending in endings for cased in (ending.lower(), ending.upper())]
    return [name for name in dict.fromkeys(names) if os.path.isfile(name)]


@contextlib.contextmanager
def open_raster(path: PathLike) -> Iterator[Any]:
    """Opens an image as a rasterio dataset. Raises ValueError if GDAL cannot read it."""
    import rasterio
    from rasterio._err import CPLE_BaseError
    from rasterio.errors import CRSError, NotGeoreferencedWarning, RasterioError

    driver = driver_of(path)
    if driver is None:
        raise ValueError("GDAL does not read its format")
    with tempfile.TemporaryDirectory() as folder, rasterio.Env():
        link = _link_with_sidecars(path, folder)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", NotGeoreferencedWarning)
                raster = rasterio.open(link, driver=driver)
            with raster:
                if raster.tags(ns="OVERVIEWS"):  # GDAL would open that file, wherever it is, as soon as it reads pixels
                    raise ValueError("its metadata names another file for its overviews. Remove OVERVIEW_FILE from it")
                yield raster
        except (RasterioError, CRSError, CPLE_BaseError) as error:
            cause = str(error).replace(link, os.path.basename(path))
            raise ValueError(f"GDAL cannot read it: {cause}") from error


def _link_with_sidecars(path: PathLike, folder: str) -> str:
    """Links an image and its sidecars into an empty folder, under a plain name, and returns the image's link.

    Beside the image itself, GDAL would open any .ovr, .msk or .aux file with whichever driver that file asks for. And
    rasterio takes only names in UTF-8.
    """
    stem, suffix = os.path.splitext(path)
    new_stem = os.path.join(folder, "image")
    link = new_stem + (suffix if suffix.isascii() else "")
    os.symlink(os.path.abspath(path), link)
    if metadata := metadata_file(path):
        os.symlink(os.path.abspath(metadata), link + _METADATA_SUFFIX)
    for sidecar in place_files(path):
        os.symlink(os.path.abspath(sidecar), new_stem + sidecar.removeprefix(stem))
    return link


def read_rgb_bands(path: PathLike) -> list[int] | None:
    """Returns the bands, from 1, that a TIFF or JPEG 2000 file declares as red, green and blue.

    Returns None if it declares none, or if its bands are plainly RGB or RGBA.
    """
    driver = driver_of(path)
    if driver != JPEG2000 and not (driver == "GTiff" and _may_state(path, _METADATA_TAG)):
        return None
    with open_raster(path) as raster:
        colours = [colour.name for colour in raster.colorinterp]
    is_plain = len(colours) <= 4 and colours[:3] == _RGB
    if is_plain or any(colours.count(colour) != 1 for colour in _RGB):
        return None
    return [colours.index(colour) + 1 for colour in _RGB]


def read_no_data_value(path: PathLike) -> float | None:
    """Returns the value by which a file marks pixels that have no data, if it has one."""
    if not _may_state(path, _NO_DATA_TAG):
        return None
    with open_raster(path) as raster:
        value: float | None = raster.nodata
    return value


def read_no_data(path: PathLike, window: tuple[slice, slice] | None = None) -> NDArray[np.bool_] | None:
    """Returns [H, W, bands], true where a file's no-data value or its mask says that a band has no data.

    Returns None for a file with neither. An alpha band does not count, since GDAL takes near infrared for one too.
    `window` and the result are in the stored pixels, before any orientation.
    """
    if not _may_state(path, _NO_DATA_TAG) and not tiff.has_mask_page(path):
        return None
    from rasterio.enums import MaskFlags
    from rasterio.windows import Window

    with open_raster(path) as raster:
        if all(MaskFlags.all_valid in flags or MaskFlags.alpha in flags for flags in raster.mask_flag_enums):
            return None
        part = Window.from_slices(*window, height=raster.height, width=raster.width) if window else None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*shadowing the alpha band")
            return np.asarray(np.moveaxis(raster.read_masks(window=part), 0, 2) == 0)


def _may_state(path: PathLike, tag: int) -> bool:
    """Tells whether an image has this TIFF tag, or a sidecar that may stand for it."""
    return tiff.has_any_tag(path, [tag]) or bool(metadata_file(path) and driver_of(path))
