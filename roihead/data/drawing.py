"""Pictures of detections."""

import colorsys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from pycocotools.mask import decode

from .._files import printable
from .coco import Row

_MOST_LETTERS = 100
_LEAST_SIDE = 800  # a smaller image is enlarged, so that the names do not cover it


def draw(pixels: NDArray[np.uint8], rows: Sequence[Row], labels: Mapping[Any, int]) -> Image.Image:
    """Boxes, names, masks and keypoints of COCO result rows. `labels` numbers the category ids, to colour them."""
    canvas = np.array(np.broadcast_to(pixels[:, :, :3], (*pixels.shape[:2], 3)))
    colours = [_colour(labels[row["category_id"]]) for row in rows]
    for row, colour in zip(rows, colours, strict=True):
        if "segmentation" in row:
            inside = decode(row["segmentation"]).view(bool)
            canvas[inside] = canvas[inside] // 2 + np.array(colour, np.uint8) // 2

    zoom = -(-_LEAST_SIDE // max(pixels.shape[:2]))
    picture = Image.fromarray(canvas).resize((zoom * pixels.shape[1], zoom * pixels.shape[0]))
    line = max(picture.size) // 600 + 1
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(6 * line + 1)
    for row, colour in reversed(list(zip(rows, colours, strict=True))):  # the best ends up on top
        x, y, width, height = (zoom * number for number in row["bbox"])
        pen.rectangle((x, y, x + width, y + height), outline=colour, width=line)
        for point_x, point_y, _ in zoom * np.reshape(row.get("keypoints", []), (-1, 3)):
            pen.circle((point_x, point_y), 2 * line, fill=colour, outline="black")
        text, corner = (
            f"{printable(row['category_name'])[:_MOST_LETTERS]} {row['score']:.2f}",
            (x + line, max(y - 8 * line, 0)),
        )
        pen.text(corner, text, fill=colour, font=font, stroke_width=line, stroke_fill="black")
    return picture


def _colour(label: int) -> tuple[int, int, int]:
    red, green, blue = colorsys.hsv_to_rgb(label * 0.618 % 1, 0.7, 255)  # the golden ratio keeps neighbours apart
    return round(red), round(green), round(blue)
