"""The rows of a YOLO label file: boxes, polygons or poses, in shares of the image's width and height."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..._files import read_text
from ...structures.annotation import Annotation
from ...structures.metadata import Size
from .builder import DatasetBuilder, check_coordinates, finite_floats

# A class index and at least four numbers. DOTA's rows have a word after their numbers.
_ROW = re.compile(rb"(?im)^(\xef\xbb\xbf)?[ \t]*\d+(\.0*)?([ \t]+([-+.\d][-+.,\de]*|nan|inf)){4,}[ \t\r]*(#.*)?$")
_HEAD_BYTES = 1 << 20
# A coordinate that lies outside the image by more than this share of the image's side cannot be normalised.
_MAX_OVERHANG = 0.5
_VISIBLE = 2.0  # COCO's flag for a keypoint that is labelled and visible
_CHECKED_POLYGONS = 200
_MIN_TRIANGLES = 5  # fewer do not tell triangles from boxes with one keypoint
_MAX_CHECKED_POINTS = 150
_MARGIN = 0.02  # by how much of the image a box may leave it, or a keypoint its box

Point = tuple[float, float]


class PoseShape(NamedTuple):
    """A data.yaml's kpt_shape."""

    keypoints: int
    numbers: int  # 2 for x and y, or 3 with a visibility


def has_yolo_rows(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return bool(_ROW.search(file.read(_HEAD_BYTES).replace(b"\0", b"")))  # UTF-16 is refused by name later
    except OSError:
        return False


class RowReader:
    """Reads the label files that share their class names and their kpt_shape."""

    def __init__(self, names: Mapping[int, str], pose: PoseShape | None, builder: DatasetBuilder) -> None:
        self._names = names
        self._pose = pose
        self._builder = builder
        self._polygons: list[tuple[list[float], str]] = []  # the first rows that were read as polygons, and their files

    def read(self, path: str, image_size: Size) -> list[Annotation]:
        """Returns a file's objects. A row that is repeated counts once."""
        annotations = {}
        rows = 0
        for number, line in enumerate(read_text(path).splitlines(), start=1):
            words = line.partition("#")[0].split()
            if not words:
                continue
            rows += 1
            try:
                numbers = finite_floats(words)
                annotations[tuple(numbers)] = self._parse(words, numbers[0], numbers[1:], image_size)
            except ValueError as error:
                raise ValueError(f"line {number} of {path} cannot be read: {error}") from error
            if len(words) > 6 and not self._pose and len(self._polygons) < _CHECKED_POLYGONS:
                self._polygons.append((numbers[1:], path))
        if len(annotations) < rows:
            self._builder.note("Rows that are repeated count once", path)
        return list(annotations.values())

    def check_polygons(self) -> None:
        """Raises if the polygons all have one length, and most look like a box with keypoints."""
        lengths = {len(values) for values, _ in self._polygons}
        if len(lengths) != 1 or (lengths == {6} and len(self._polygons) < _MIN_TRIANGLES):
            return
        files = [path for values, path in self._polygons if _looks_like_pose(values)]
        if len(files) > len(self._polygons) / 2:
            raise ValueError(
                f"the rows of {files[0]} look like boxes with keypoints, and not like polygons. Poses need kpt_shape "
                "in a data.yaml"
            )

    def _parse(self, words: list[str], label: float, values: list[float], image_size: Size) -> Annotation:
        """Parses one object, whose `values` follow its class index.

        They are a box (centre x, centre y, width, height), or a box and its keypoints if there is a kpt_shape, or a
        polygon (x, y, x, y and so on). CVAT adds the number of the object's track.
        """
        height, width = image_size
        pose = self._pose
        if label not in self._names:
            raise ValueError(f"its class is {words[0]}, but the names run from 0 to {max(self._names, default=0)}")
        name = self._names[int(label)]
        pose_length = 4 + pose.keypoints * pose.numbers if pose else 0
        has_one_more = len(values) - 1 in (4, pose_length) if pose else len(values) % 2 == 1
        if has_one_more and words[-1].isdecimal():
            values = values[:-1]
        keypoints = None
        if pose and len(values) != 4:
            if len(values) != pose_length:
                raise ValueError(f"it has {len(words)} numbers, but kpt_shape needs {pose_length + 1}")
            keypoints = _parse_keypoints(values[4:], pose, image_size)
            check_coordinates(keypoints, image_size)
            values = values[:4]
        elif len(values) < 4 or len(values) % 2 == 1:
            raise ValueError(
                f"it has {len(words)} numbers, but a box has 5 and a polygon an odd count. Poses need kpt_shape"
            )
        if min(values) < -_MAX_OVERHANG or max(values) > 1 + _MAX_OVERHANG:
            raise ValueError("its coordinates must be shares of the image, from 0 to 1. Poses need kpt_shape")
        if len(values) > 4:
            polygon = []
            for x, y in zip(values[0::2], values[1::2], strict=True):
                polygon += [x * width, y * height]
            check_coordinates(polygon, image_size)
            return Annotation.from_polygons(name, [polygon])
        x, y, box_width, box_height = values
        left, right = (x - box_width / 2) * width, (x + box_width / 2) * width
        top, bottom = (y - box_height / 2) * height, (y + box_height / 2) * height
        return Annotation(name, (left, top, right, bottom), keypoints=keypoints)


def _parse_keypoints(values: list[float], pose: PoseShape, image_size: Size) -> list[float]:
    height, width = image_size
    keypoints = []
    for start in range(0, len(values), pose.numbers):
        x, y = values[start : start + 2]
        if pose.numbers == 3:
            visibility = values[start + 2]
        elif _is_labelled((x, y)):
            visibility = _VISIBLE
        else:
            visibility = 0.0
        keypoints += [x * width, y * height, visibility]
    return keypoints


def _is_labelled(point: Point) -> bool:
    """Where there is no visibility, an unlabelled point is written as 0, 0 or with a negative coordinate."""
    return min(point) >= 0 and max(point) > 0


def _looks_like_pose(values: list[float]) -> bool:
    """Tells whether the numbers make a box that holds its points, while they make no likely polygon."""
    x, y, width, height = values[:4]
    rest = values[4:]

    def is_in_box(point: Point) -> bool:
        return abs(point[0] - x) <= width / 2 + _MARGIN and abs(point[1] - y) <= height / 2 + _MARGIN

    if max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) > 0.5 + _MARGIN:
        return False
    if len(rest) % 3 == 0 and set(rest[2::3]) <= {0, 1, 2}:
        triples = zip(rest[0::3], rest[1::3], rest[2::3], strict=True)
        return all(is_in_box((point_x, point_y)) for point_x, point_y, visibility in triples if visibility)
    points = list(zip(values[0::2], values[1::2], strict=False))
    if len(points) > _MAX_CHECKED_POINTS or not all(map(is_in_box, filter(_is_labelled, points[2:]))):
        return False
    if len(points) == 4 and all(abs(a + c - b - d) < 1e-3 for a, b, c, d in zip(*points, strict=True)):
        return False  # the corners of a rotated box
    return not is_in_box(points[1]) or points[0] == points[1] or _crosses_itself(points)


def _crosses_itself(points: Sequence[Point]) -> bool:
    def separates(a: Point, b: Point, others: Sequence[Point]) -> bool:
        first, second = [(b[0] - a[0]) * (y - a[1]) - (b[1] - a[1]) * (x - a[0]) for x, y in others]
        return first * second < 0

    edges = list(itertools.pairwise([*points, points[0]]))
    return any(separates(*one, other) and separates(*other, one) for one, other in itertools.combinations(edges, 2))
