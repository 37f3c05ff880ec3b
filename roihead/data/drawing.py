"""Draws detections on their image."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .._numbers import ceil_div
from ..structures.detections import Detections
from ..structures.mask_columns import cropped_masks
from .captions import draw_captions, load_font
from .colours import Colour, colours_of
from .images import ImageSource
from .images.pixels import to_uint8
from .outlines import COCO_KEYPOINTS, COCO_SKELETON, draw_box, draw_keypoints, draw_mask, zoom_mask

__all__ = ["draw", "load_font"]

_MAX_OVERVIEW_SIDE = 6000
# Lines and letters grow with the picture's side, so that they look alike once it is fitted to a screen.
_SIDE_PER_LINE_WIDTH = 250
_SIDE_PER_FONT_SIZE = 44
_MIN_FONT_SIZE = 11
_OBJECT_PER_LINE_WIDTH = 12  # the typical object's side. Wider lines would fill it


def draw(
    image: ImageSource,
    detections: Detections,
    font_file: Path | None = None,
    full_size: bool = False,
    fit: int | None = None,
    columns: Sequence[str] = (),
    by_class: bool = False,
) -> Image.Image:
    """Returns a picture of the image's own size, with each object's outline, caption and keypoints.

    Args:
        image: the image to draw on. It is not changed.
        detections: sorted best first.
        font_file: the font of the captions, or None for the default.
        full_size: keeps every pixel of a huge image. By default such an image is drawn as a smaller overview.
        fit: the longer side of the picture, if it is not to be the image's.
        columns: further columns to show in the captions, of one value for each object.
        by_class: gives objects without tracks the colour of their class, which holds from frame to frame.
    """
    step = 1 if full_size else ceil_div(max(image.size), _MAX_OVERVIEW_SIDE)
    # Clipping the indices repeats the only channel of a grey image as red, green and blue.
    picture = Image.fromarray(to_uint8(image.overview(step)).take([0, 1, 2], axis=2, mode="clip"))
    zoom = 1 / step
    if fit:
        zoom = fit / max(image.size)
        height, width = image.size
        picture = picture.resize((max(round(zoom * width), 1), max(round(zoom * height), 1)))
    is_finite = np.isfinite(detections.boxes).all(-1)
    if not is_finite.all():
        detections = detections[is_finite]
    if len(detections) == 0:
        return picture

    corners = zoom * detections.box_kind.corners(np.asarray(detections.boxes, float))
    side = math.sqrt(picture.width * picture.height)
    object_side = np.median(np.linalg.norm(corners[:, 2] - corners[:, 0], axis=1)) / math.sqrt(2)
    line_width = max(round(min(side / _SIDE_PER_LINE_WIDTH, object_side / _OBJECT_PER_LINE_WIDTH)), 1)
    colours = colours_of(detections, by_class)
    _draw_outlines(picture, detections, image.size, corners, colours, zoom, line_width)
    for name in detections:
        if name == "keypoints" or detections.kinds.get(name) == "points":
            _draw_points(picture, detections, name, colours, zoom, line_width)
    font = load_font(font_file, max(round(side / _SIDE_PER_FONT_SIZE), _MIN_FONT_SIZE))
    draw_captions(picture, detections, corners, colours, font, columns)
    return picture


def _draw_outlines(
    picture: Image.Image,
    detections: Detections,
    image_size: tuple[int, int],
    corners: NDArray[Any],
    colours: Sequence[Colour],
    zoom: float,
    line_width: int,
) -> None:
    """Draws each object's mask, or its box if it has none. The best is drawn last, so that it ends up on top."""
    worst_first = detections[::-1]
    mask_columns = sorted(detections.mask_columns, key=lambda name: name != "masks")
    masks = cropped_masks(worst_first, mask_columns[0], image_size) if mask_columns else [None] * len(detections)
    for mask, box, colour in zip(masks, corners[::-1], reversed(colours), strict=True):
        zoomed = mask and zoom_mask(mask, zoom)
        if zoomed and zoomed.pixels.any():
            draw_mask(picture, zoomed, colour, line_width)
        else:
            draw_box(picture, box, colour, line_width)


def _draw_points(
    picture: Image.Image, detections: Detections, name: str, colours: Sequence[Colour], zoom: float, line_width: int
) -> None:
    """Draws a column of points. Only `keypoints` have a skeleton, and a third number that says which are present."""
    for values, colour in zip(detections[name][::-1], reversed(colours), strict=True):
        if values is None:
            continue
        points = np.array(values, float).reshape(-1, np.shape(values)[-1])
        points[:, :2] *= zoom
        if name == "keypoints":
            skeleton = detections.conventions.skeleton or (COCO_SKELETON if len(points) == COCO_KEYPOINTS else ())
            draw_keypoints(picture, points[:, :3], skeleton, colour, line_width)
        else:
            draw_keypoints(picture, points[:, :2], (), colour, line_width)
