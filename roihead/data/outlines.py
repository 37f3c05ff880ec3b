"""Draws one object's mask, box or keypoints. All positions are in the picture's pixels."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from ..structures.masks import CroppedMask
from .colours import WHITE, Colour

_MASK_OPACITY = 80  # of 255
_SUPERSAMPLING = 3
_MAX_SUPERSAMPLED_WIDTH = 4  # the steps of a wider line do not show

# The limbs among COCO's 17 keypoints, counted from 0.
COCO_KEYPOINTS = 17
COCO_SKELETON = (
    *((15, 13), (13, 11), (16, 14), (14, 12), (11, 12), (5, 11), (6, 12), (5, 6), (5, 7), (6, 8)),
    *((7, 9), (8, 10), (1, 2), (0, 1), (0, 2), (1, 3), (2, 4), (3, 5), (4, 6)),
)


def zoom_mask(mask: CroppedMask, zoom: float) -> CroppedMask:
    """Returns the mask in a picture that is `zoom` times as large as the image."""
    if zoom == 1 or mask.pixels.size == 0:
        return mask
    height, width = mask.pixels.shape
    top = math.floor(mask.top * zoom)
    left = math.floor(mask.left * zoom)
    size = math.ceil((mask.left + width) * zoom) - left, math.ceil((mask.top + height) * zoom) - top
    to_source = (1 / zoom, 0, left / zoom - mask.left + 1, 0, 1 / zoom, top / zoom - mask.top + 1)
    padded = Image.fromarray(np.pad(mask.pixels, 1) * np.uint8(255))
    zoomed = padded.transform(size, Image.Transform.AFFINE, to_source, Image.Resampling.BILINEAR)
    return CroppedMask(np.asarray(zoomed) > 127, top, left)


def draw_mask(picture: Image.Image, mask: CroppedMask, colour: Colour, line_width: int) -> None:
    """Tints a mask, and draws its outline just inside it, so that neighbours keep an outline each."""
    inside = mask.pixels
    for _ in range(line_width):
        padded = np.pad(inside, 1)
        inside = inside & padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
    opacity = np.where(inside, np.uint8(_MASK_OPACITY), mask.pixels * np.uint8(255))
    picture.paste(colour, (mask.left, mask.top), Image.fromarray(opacity))


def draw_box(picture: Image.Image, corners: NDArray[Any], colour: Colour, line_width: int) -> None:
    """Draws the outline through four corners [4, 2]."""
    low, high = corners.min(0), corners.max(0)
    is_upright = ((corners == low) | (corners == high)).all()
    if is_upright:
        x1, y1, x2, y2 = np.rint([*low, *high]).clip(-line_width, max(picture.size) + line_width).tolist()
        ImageDraw.Draw(picture).rectangle((x1, y1, max(x2 - 1, x1), max(y2 - 1, y1)), outline=colour, width=line_width)
    else:
        _draw_strokes(picture, np.stack([corners, np.roll(corners, 1, 0)], 1), colour, line_width)


def draw_keypoints(
    picture: Image.Image, keypoints: NDArray[Any], skeleton: Sequence[Sequence[int]], colour: Colour, line_width: int
) -> None:
    """Draws the keypoints [K, 3] that are present, and the limbs between them."""
    points = keypoints[:, :2]
    is_present = (keypoints[:, 2:] > 0).all(1) & np.isfinite(points).all(1)
    limbs = [list(limb) for limb in skeleton if max(limb) < len(points) and is_present[list(limb)].all()]
    if limbs:
        _draw_strokes(picture, points[limbs], colour, line_width)
    if is_present.any():
        dots = points[is_present, None].repeat(2, 1)  # a stroke of no length is a dot
        _draw_strokes(picture, dots, WHITE, 2.5 * line_width + 3)
        _draw_strokes(picture, dots, colour, 2 * line_width + 1)


def _draw_strokes(picture: Image.Image, strokes: NDArray[Any], colour: Colour, width: float) -> None:
    """Draws lines [N, 2 ends, 2] with round ends. Pillow does not smooth edges, so thin ones are drawn larger first."""
    corner = np.floor(strokes.min((0, 1)) - width).clip(0, picture.size).astype(int)
    size = np.ceil(strokes.max((0, 1)) + width).clip(0, picture.size).astype(int) - corner
    if not size.all():
        return
    factor = _SUPERSAMPLING if width <= _MAX_SUPERSAMPLED_WIDTH or size.prod() * _SUPERSAMPLING**2 < 1e6 else 1
    opacity = Image.new("L", (size * factor).tolist())
    pen = ImageDraw.Draw(opacity)
    for start, end in ((strokes - corner) * factor).tolist():
        pen.line([*start, *end], 255, round(width * factor))
        pen.circle(start, (width * factor - 1) / 2, 255)
        pen.circle(end, (width * factor - 1) / 2, 255)
    picture.paste(colour, tuple(corner.tolist()), opacity.reduce(factor))
