"""The colour of each object, and of the text on it."""

import colorsys

import numpy as np

from ..structures.detections import TRACK_COLUMN, Detections

Colour = tuple[int, int, int]

WHITE = (255, 255, 255)
INK = (20, 20, 24)
_UNTRACKED = (170, 170, 170)
_FIRST_HUE = 0.36  # green, which few scenes are full of
_GOLDEN_RATIO = 0.618034  # as a step of hue, it keeps any run of numbers far apart
_SHADES = ((0.85, 0.95), (0.6, 1.0), (0.95, 0.8))  # saturation and value
_LUMINANCE_WEIGHTS = (0.2126, 0.7152, 0.0722)
_GAMMA = 2.2
_EQUAL_CONTRAST = 0.19  # on a ground of this luminance, white and dark letters stand out equally


def colours_of(detections: Detections, by_class: bool) -> list[Colour]:
    """Returns a colour for each row. It follows the row's track if there are tracks, and else its place or class."""
    if TRACK_COLUMN in detections:
        return [_UNTRACKED if id < 0 else _colour(id) for id in np.asarray(detections[TRACK_COLUMN]).tolist()]
    return [_colour(number) for number in (detections.labels.tolist() if by_class else range(len(detections)))]


def text_colour(ground: Colour) -> Colour:
    luminance = np.dot((np.array(ground) / 255) ** _GAMMA, _LUMINANCE_WEIGHTS)
    return INK if luminance > _EQUAL_CONTRAST else WHITE


def _colour(number: int) -> Colour:
    saturation, value = _SHADES[int(number) % len(_SHADES)]
    red, green, blue = colorsys.hsv_to_rgb((_FIRST_HUE + number * _GOLDEN_RATIO) % 1, saturation, 255 * value)
    return round(red), round(green), round(blue)
