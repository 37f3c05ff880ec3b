"""Draws detections on their image."""

import colorsys
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from .._files import printable
from .._numbers import ceil_div
from ..structures.detections import Detections
from ..structures.masks import CroppedMask, decode_rle
from .images import ImageSource
from .images.pixels import to_uint8

Colour = tuple[int, int, int]

_MAX_NAME_LENGTH = 100
_MAX_CAPTIONS = 300  # more would hide the image
_MAX_OVERVIEW_SIDE = 6000
_MIN_PICTURE_SIDE = 800  # a smaller image is enlarged, so that the captions do not cover it
_PIXELS_PER_LINE_WIDTH = 600
_FONT_SIZE_IN_LINE_WIDTHS = 6
_CAPTION_HEIGHT_IN_LINE_WIDTHS = 8  # the font's size, and the black outline above and below the letters
_GOLDEN_RATIO = 0.618  # as a step of hue, it keeps neighbouring labels far apart


def draw(
    image: ImageSource,
    detections: Detections,
    font_file: Path | None = None,
    full_size: bool = False,
    fit: int | None = None,
) -> Image.Image:
    """Returns a picture with the boxes, names, scores, masks and keypoints.

    Args:
        image: the image to draw on. It is not changed.
        detections: sorted best first, and with any masks in the form "rle".
        font_file: the font of the captions, or None for the default.
        full_size: keeps every pixel of a huge image. By default such an image is drawn as a smaller overview.
        fit: the longer side of the picture. By default it follows the image's.
    """
    step = 1 if full_size else ceil_div(max(image.size), _MAX_OVERVIEW_SIDE)
    # Clipping the indices repeats the only channel of a grey image as red, green and blue.
    canvas = to_uint8(image.overview(step)).take([0, 1, 2], axis=2, mode="clip")
    colours = [_colour_of(label) for label in detections.labels.tolist()]
    for rle, colour in zip(detections.get("masks", ()), colours, strict=False):
        if rle is not None:
            canvas_view, mask_view = _subsample(decode_rle(rle), step).overlapping_views(canvas)
            # Blend the image and the colour equally. Halving each before adding keeps the sum within uint8.
            canvas_view[mask_view] = canvas_view[mask_view] // 2 + np.array(colour, np.uint8) // 2

    height, width, _ = canvas.shape
    zoom = fit / max(height, width) if fit else ceil_div(_MIN_PICTURE_SIDE, max(image.size))
    picture = Image.fromarray(canvas).resize((max(round(zoom * width), 1), max(round(zoom * height), 1)))
    _draw_shapes(picture, detections, colours, zoom / step, font_file)
    return picture


def _draw_shapes(
    picture: Image.Image, detections: Detections, colours: list[Colour], zoom: float, font_file: Path | None
) -> None:
    """Draws the boxes, keypoints and captions. `zoom` converts the image's coordinates to the picture's."""
    has_captions = len(detections) <= _MAX_CAPTIONS
    line_width = max(*picture.size, _MIN_PICTURE_SIDE) // _PIXELS_PER_LINE_WIDTH + 1 if has_captions else 1
    pen = ImageDraw.Draw(picture)
    font = load_font(font_file, size=_FONT_SIZE_IN_LINE_WIDTHS * line_width + 1)
    all_corners = zoom * detections.box_kind.corners(detections.boxes.astype(float))
    names = detections.names
    # The best detection is drawn last, so that it ends up on top.
    for row in reversed(range(len(detections))):
        corners = [(x, y) for x, y in all_corners[row].tolist()]
        # The line repeats its first edge, so that the joint at the first corner is rounded too.
        pen.line(corners + corners[:2], colours[row], line_width, joint="curve")
        if "keypoints" in detections and detections.keypoints[row] is not None:
            for x, y, is_labelled in detections.keypoints[row].tolist():
                if is_labelled:
                    pen.circle((zoom * x, zoom * y), 2 * line_width, fill=colours[row], outline="black")
        if has_captions:
            caption = printable(names[row])[:_MAX_NAME_LENGTH]
            _warn_of_missing_letters(caption, font)
            if "scores" in detections:
                caption += f" {detections.scores[row]:.2f}"
            # The caption goes above the box's highest corner.
            top, left = min((y, x) for x, y in corners)
            position = left + line_width, max(top - _CAPTION_HEIGHT_IN_LINE_WIDTHS * line_width, 0)
            pen.text(position, caption, fill=colours[row], font=font, stroke_width=line_width, stroke_fill="black")


def load_font(path: Path | None, size: int = 10) -> ImageFont.FreeTypeFont:
    """Loads a font file, by default matplotlib's DejaVu Sans, which has Latin, Greek and Cyrillic letters."""
    if path is None:
        import matplotlib

        path = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    try:
        return ImageFont.truetype(path, size)
    except OSError as error:
        raise ValueError(f"{path} is not a TrueType or OpenType font") from error


def _warn_of_missing_letters(name: str, font: ImageFont.FreeTypeFont) -> None:
    # No font has this code point, so it renders as the placeholder that the font shows for any missing letter.
    placeholder = bytes(font.getmask("\uffff"))
    letters = {letter for letter in name if not letter.isspace()}
    if any(bytes(font.getmask(letter)) == placeholder for letter in letters):
        warnings.warn(f"the font lacks letters of the name {name}. Give one that has them with --font", stacklevel=1)


def _subsample(mask: CroppedMask, step: int) -> CroppedMask:
    """Keeps the pixels whose row and column in the image are multiples of `step`."""
    top = ceil_div(mask.top, step)
    left = ceil_div(mask.left, step)
    return CroppedMask(mask.pixels[top * step - mask.top :: step, left * step - mask.left :: step], top, left)


def _colour_of(label: int) -> Colour:
    red, green, blue = colorsys.hsv_to_rgb(h=label * _GOLDEN_RATIO % 1, s=0.7, v=255)
    return round(red), round(green), round(blue)
