"""A JPEG of each image with its detections."""

from pathlib import Path

from ...structures.detections import Detections
from ..drawing import draw, load_font
from ..images import ImageSource
from .protocol import ImageWriter, WriterSettings

_MAX_JPEG_SIDE = 65500


class PictureWriter(ImageWriter):
    suffix = ".jpg"

    def __init__(self, settings: WriterSettings) -> None:
        super().__init__(settings)
        load_font(settings.font)  # loading the font now reports a bad file before any work is done

    def write(self, path: Path, image: ImageSource, detections: Detections) -> None:
        picture = draw(image, detections, self.settings.font, full_size=not self.settings.is_tiled)
        picture.thumbnail((_MAX_JPEG_SIDE, _MAX_JPEG_SIDE))
        picture.save(path, quality=90)
