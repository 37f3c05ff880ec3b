"""Pictures of detections."""

import colorsys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from font_roboto import Roboto
from PIL import Image, ImageDraw, ImageFont

from .._files import printable
from ..structures.masks import CroppedMask, decode
from .coco import Row, outline_of
from .pixels import Pixels, to_bytes
from .rasters import Raster, overview

_MAX_LETTERS = 100
_MAX_NAMES = 300  # more would hide the image
_OVERVIEW = 6000  # the longest side of a picture
_MIN_SIDE = 800  # a smaller image is enlarged, so that the names do not cover it


def draw(
    image: Raster | Pixels,
    rows: Sequence[Row],
    labels: Mapping[Any, int],
    font_file: Path | None = None,
    whole: bool = False,
) -> Image.Image:
    """Boxes, names, masks and keypoints of COCO result rows. `labels` numbers the category ids, to colour them.

    A huge image gets an overview, unless it is wanted `whole`.
    """
    step = 1 if whole else -(-max(image.shape[:2]) // _OVERVIEW)
    canvas = np.array(to_bytes(overview(image, step)).take([0, 1, 2], 2, mode="clip"))
    colours = [_colour(labels[row["category_id"]]) for row in rows]
    for row, colour in zip(rows, colours, strict=True):
        if "segmentation" in row:
            mask, top, left = decode(row["segmentation"])
            part, inside = CroppedMask(
                mask[-top % step :: step, -left % step :: step], -(-top // step), -(-left // step)
            ).overlap(0, 0, canvas)
            part[inside] = part[inside] // 2 + np.array(colour, np.uint8) // 2

    enlarged = -(-_MIN_SIDE // max(image.shape[:2]))
    picture, zoom = (
        Image.fromarray(canvas).resize((enlarged * canvas.shape[1], enlarged * canvas.shape[0])),
        enlarged / step,
    )
    line = max(picture.size) // 600 + 1 if len(rows) <= _MAX_NAMES else 1
    pen, font = ImageDraw.Draw(picture), load_font(font_file, 6 * line + 1)
    blank = bytes(font.getmask("\uffff"))  # which no font has
    for row, colour in reversed(list(zip(rows, colours, strict=True))):  # the best ends up on top
        corners = (zoom * outline_of(row)).tolist()
        x, y = min(corners, key=lambda corner: corner[::-1])
        pen.line([tuple(corner) for corner in corners + corners[:2]], colour, line, "curve")
        for point_x, point_y, _ in zoom * np.reshape(row.get("keypoints", []), (-1, 3)):
            pen.circle((point_x, point_y), 2 * line, fill=colour, outline="black")
        if len(rows) > _MAX_NAMES:
            continue
        name, corner = printable(row["category_name"])[:_MAX_LETTERS], (x + line, max(y - 8 * line, 0))
        if any(bytes(font.getmask(letter)) == blank for letter in set("".join(name.split()))):
            warnings.warn(
                f"the font lacks letters of the name {name}. Give one that has them with --font", stacklevel=1
            )
        text = f"{name} {row['score']:.2f}" if "score" in row else name
        pen.text(corner, text, fill=colour, font=font, stroke_width=line, stroke_fill="black")
    return picture


def load_font(path: Path | None, size: int = 10) -> ImageFont.FreeTypeFont:
    """The default has Latin, Greek and Cyrillic letters."""
    try:
        return ImageFont.truetype(path or Roboto, size)
    except OSError as error:
        raise ValueError(f"{path} is not a TrueType or OpenType font") from error


def _colour(label: int) -> tuple[int, int, int]:
    red, green, blue = colorsys.hsv_to_rgb(label * 0.618 % 1, 0.7, 255)  # the golden ratio keeps neighbours apart
    return round(red), round(green), round(blue)
