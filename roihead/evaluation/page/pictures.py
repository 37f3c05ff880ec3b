"""The pictures of report.html: a part of an image at a size that shows its objects, and the marks to draw on it."""

import base64
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..._numbers import ceil_div
from ...data.images import ImageSource, Pixels
from ...data.images.pixels import to_uint8
from ...data.images.source import WHOLE_IMAGE, Window
from ...structures.annotation import Annotation
from ...structures.detections import Detections
from ...structures.kinds import BOXES, ORIENTED_BOXES
from ...structures.masks import CroppedMask, decode_rle, find_contours
from ..errors import count_reached
from ..evaluator import MatchedImage
from ..matching import ANY_SIZE, CORRECT, IGNORED, VERDICTS, Matches

_MAX_SIDE = 1024  # of a picture
_MAX_WHOLE_SIDE = 2 * _MAX_SIDE  # an image up to this size is always shown whole
_MIN_OBJECT_SIDE = 12  # in a picture, for the median object
_CENTRING_STEPS = 3
_JPEG_QUALITY = 80
_MAX_MARKS = 500  # on one picture, by one IoU type
_MAX_OUTLINE_POINTS = 48
_MAX_OUTLINES = 3  # of one mask
_MAX_TRACED_SIDE = 256  # a larger mask is thinned before it is traced
_MAX_KEYPOINTS = 150


class View(NamedTuple):
    """The part of an image that a picture shows, in the image's pixels."""

    left: int
    top: int
    width: int
    height: int

    @property
    def zoom(self) -> float:
        """The picture's pixels for each of the image's."""
        return min(_MAX_SIDE / max(self.width, self.height), 1)

    def touches(self, boxes: NDArray[Any]) -> NDArray[np.bool_]:
        start = np.array([self.left, self.top])
        inside = (boxes[:, 2:] >= start) & (boxes[:, :2] <= start + np.array([self.width, self.height]))
        return np.asarray(inside.all(1))


def choose_view(image: MatchedImage, min_score: float) -> View:
    """Returns the whole image or, if its objects would be too small to see, the part with the most mistakes."""
    height, width = image.sample.size
    boxes = _boxes_of(image)[_is_mistake(image.matches["bbox"], min_score)]
    boxes = boxes[np.isfinite(boxes).all(1)]
    if max(height, width) <= _MAX_WHOLE_SIDE or len(boxes) == 0:
        return View(0, 0, width, height)
    object_side = np.median((boxes[:, 2:] - boxes[:, :2]).max(1))
    side = round(_MAX_SIDE * max(object_side / _MIN_OBJECT_SIDE, 1))
    # The view starts on the fullest cell of a grid, and then centres on the mistakes that it holds.
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    cells = centres // side
    distinct, counts = np.unique(cells, axis=0, return_counts=True)
    middle = (distinct[counts.argmax()] + 0.5) * side
    for _ in range(_CENTRING_STEPS):
        middle = centres[(np.abs(centres - middle) <= (side + 1) / 2).all(1)].mean(0)
    sides = np.minimum(side, [width, height])
    corner = np.clip(middle - sides / 2, 0, np.array([width, height]) - sides).astype(int)
    return View(*corner.tolist(), *sides.tolist())


def encode_picture(image: ImageSource, view: View) -> str:
    """Returns the view as a JPEG file in a data URL. A huge image is read a block at a time."""
    pixels = _Part(image, view).overview(ceil_div(max(view.width, view.height), _MAX_WHOLE_SIDE))
    # Clipping the indices repeats the only channel of a grey image as red, green and blue.
    picture = Image.fromarray(to_uint8(pixels).take([0, 1, 2], axis=2, mode="clip"))
    picture.thumbnail((_MAX_SIDE, _MAX_SIDE))
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=_JPEG_QUALITY)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def make_marks(
    image: MatchedImage, iou_type: str, view: View, thresholds: Sequence[float], min_score: float
) -> tuple[list[dict[str, Any]], int]:
    """Returns the marks in a view, and how many more there are than `_MAX_MARKS`.

    A mark has a `kind`, which is "missed" or one of `VERDICTS`, the index of its class, and an SVG `path` in the
    picture's pixels. `reached` is how many thresholds the detection reaches, or the one that finds the object. The
    mistakes at `min_score` are the last to be left out.
    """
    matches = image.matches[iou_type]
    detection_count = len(matches.scores)
    scores = np.concatenate([matches.scores, matches.found_scores])
    is_counted = np.concatenate([matches.verdicts != IGNORED, matches.is_counted[:, ANY_SIZE]])
    shown = np.flatnonzero(is_counted & view.touches(_boxes_of(image)))
    shown = shown[np.lexsort((np.abs(scores[shown] - min_score), ~_is_mistake(matches, min_score)[shown]))]
    reached = count_reached(scores, thresholds)
    marks = []
    for index in shown[:_MAX_MARKS].tolist():
        mark: dict[str, Any]
        if index < detection_count:
            shape = _detection_shape(image.detections, index, iou_type)
            verdict = VERDICTS[matches.verdicts[index]]
            mark = {"kind": verdict, "class": int(matches.classes[index]), "score": round(float(scores[index]), 3)}
        else:
            shape = _object_shape(image.sample.annotations[index - detection_count], iou_type, image)
            mark = {"kind": "missed", "class": int(matches.object_classes[index - detection_count])}
        marks.append(mark | {"reached": int(reached[index]), "path": _to_path(shape, view)})
    return marks, len(shown) - len(marks)


def _boxes_of(image: MatchedImage) -> NDArray[Any]:
    """Returns the upright boxes of the detections, and then of the annotations."""
    detected = image.detections.box_kind.to_upright(image.detections.boxes)
    labelled = np.reshape([annotation.box for annotation in image.sample.annotations], (-1, 4))
    return np.concatenate([detected, labelled])


def _is_mistake(matches: Matches, min_score: float) -> NDArray[np.bool_]:
    """Tells of each detection whether it is false, and then of each annotation whether it is missed."""
    is_false = (matches.scores >= min_score) & ~np.isin(matches.verdicts, [CORRECT, IGNORED])
    return np.concatenate([is_false, matches.is_counted[:, ANY_SIZE] & (matches.found_scores < min_score)])


class _Shape(NamedTuple):
    outlines: Sequence[NDArray[Any]]  # each is [P, 2]
    points: NDArray[Any] = np.zeros((0, 2))


def _detection_shape(detections: Detections, row: int, iou_type: str) -> _Shape:
    box = [detections.box_kind.corners(detections.boxes[row].astype(float))]
    if iou_type == "segm":
        return _Shape(_trace(decode_rle(detections.masks[row])) or box)
    if iou_type == "keypoints":
        return _Shape(box, detections.keypoints[row, :, :2])
    return _Shape(box)


def _object_shape(annotation: Annotation, iou_type: str, image: MatchedImage) -> _Shape:
    if image.is_oriented:
        return _Shape([ORIENTED_BOXES.corners(np.array(annotation.oriented_box, float))])
    box = [BOXES.corners(np.array(annotation.box, float))]
    if iou_type == "segm":
        return _Shape(_trace(annotation.to_cropped_mask(image.sample.size)) or box)
    if iou_type == "keypoints":
        keypoints = np.array(annotation.keypoints).reshape(-1, 3)
        return _Shape(box, keypoints[keypoints[:, 2] > 0, :2])
    return _Shape(box)


def _trace(mask: CroppedMask) -> list[NDArray[Any]]:
    """Returns the outlines of a mask's largest parts, with a bounded number of points."""
    step = max(ceil_div(max(mask.pixels.shape), _MAX_TRACED_SIDE), 1)
    parts = find_contours(CroppedMask(mask.pixels[::step, ::step], 0, 0))
    outlines = sorted((rings[0] for rings in parts), key=lambda ring: -np.ptp(ring, axis=0).prod())[:_MAX_OUTLINES]
    origin = np.array([mask.left, mask.top])
    return [ring[:: ceil_div(len(ring), _MAX_OUTLINE_POINTS)] * step + origin for ring in outlines]


def _to_path(shape: _Shape, view: View) -> str:
    """Returns the `d` of an SVG path. A keypoint becomes a small diamond."""

    def to_text(points: NDArray[Any]) -> list[str]:
        in_picture = (points[np.isfinite(points).all(1)] - [view.left, view.top]) * view.zoom
        return [f"{x:g},{y:g}" for x, y in in_picture.astype(float).round(1).tolist()]

    radius = round(max(view.width, view.height) * view.zoom / 200, 1)
    diamond = f"m0,-{radius}l{radius},{radius} -{radius},{radius} -{radius},-{radius}z"
    outlines = [f"M{' '.join(points)}z" for points in map(to_text, shape.outlines) if points]
    return "".join(outlines + [f"M{point}{diamond}" for point in to_text(shape.points[:_MAX_KEYPOINTS])])


class _Part(ImageSource):
    """A view as an image of its own."""

    def __init__(self, image: ImageSource, view: View) -> None:
        self._image = image
        self._view = view
        self.size = view.height, view.width
        self.path = None

    def values(self, window: Window = WHOLE_IMAGE) -> NDArray[Any]:
        return self._image.values(self._in_image(window))

    def read(self, window: Window = WHOLE_IMAGE) -> Pixels:
        return self._image.read(self._in_image(window))

    def _in_image(self, window: Window) -> Window:
        left, top, width, height = self._view
        rows = range(top, top + height)[window[0]]
        columns = range(left, left + width)[window[1]]
        return slice(rows.start, rows.stop), slice(columns.start, columns.stop)
