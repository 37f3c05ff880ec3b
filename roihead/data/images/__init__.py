"""Opens image files. Whatever the format, an image is an `ImageSource` of height, width and channels."""

from pathlib import Path

from ..._files import PathLike
from ...structures.bands import Bands
from .decoding import decode_image, read_size
from .embedded import extract_image, is_embedded
from .gdal import read_rgb_bands
from .pixels import Pixels
from .source import ArrayImage, ImageError, ImageSource
from .tiff import is_tiff
from .windowed_tiff import open_windowed

__all__ = ["ArrayImage", "ImageError", "ImageSource", "Pixels", "open_image", "read_size"]

_RGB = Bands()


def open_image(path: PathLike, bands: Bands = _RGB, windowed: bool = False) -> ImageSource:
    """Opens an image upright, and at its full bit depth.

    Args:
        path: the image file.
        bands: how its values become a model's pixels. With `AS_STORED`, its `values` are exactly the file's.
            Unless it names bands, a colour or grey model gets those that the file declares as red, green and blue.
        windowed: leaves a large TIFF on disk, to read it a window at a time. Any other image is decoded at once.
    """
    path = Path(path)
    if is_embedded(path):
        with extract_image(path) as file:
            return ArrayImage(open_image(file, bands).values(), bands, path)
    rgb_bands = read_rgb_bands(path) if bands.takes_colours else None
    if windowed and is_tiff(path):
        image = open_windowed(path, bands, rgb_bands)
        if image is not None:
            return image
    return ArrayImage(decode_image(path, bands, rgb_bands), bands, path)
