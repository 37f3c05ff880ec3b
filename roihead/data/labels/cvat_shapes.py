"""Reads the shapes that CVAT's XML has for one image or frame."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ... import rotated
from ...structures.annotation import HIDDEN, VISIBLE, Annotation
from ...structures.attributes import Fields
from ...structures.metadata import Size
from .angles import Angles
from .builder import check_annotation, check_coordinates, finite_floats
from .class_spelling import clean_name
from .marks import is_marked_ignored
from .shapes import Drawing, DrawnObject, Keypoints, ellipse_polygon, painted_object
from .xml_file import Element

_AREA_TAGS = ("box", "polygon", "ellipse", "mask", "cuboid")


class Shape(NamedTuple):
    """A shape's element, with the label and the group that it has, or that its track has."""

    node: Element
    label: str
    group: str | None

    @classmethod
    def of(cls, node: Element, owner: Element) -> "Shape":
        group = owner.get("group_id", "").strip()
        return cls(node, clean_name(owner.get("label", "")), None if group in ("", "0") else group)

    @property
    def has_area(self) -> bool:
        return self.node.tag in _AREA_TAGS

    @property
    def is_outside(self) -> bool:
        """Whether the shape only marks where its track leaves the picture."""
        points = self.node.findall("points") if self.node.tag == "skeleton" else []
        return _is_set(self.node, "outside") or (bool(points) and all(_is_set(point, "outside") for point in points))

    def describe(self) -> str:
        return f"the {self.node.tag} {self.label} on line {self.node.sourceline}"


def read_shapes(
    shapes: Sequence[Shape], image_size: Size, angles: Angles, path: str, keeps_fields: bool = False
) -> tuple[list[DrawnObject], list[Shape]]:
    """Returns the objects of one image, and the shapes that are no object and no part of one."""
    drawing = Drawing(image_size)
    groups_with_areas = {shape.group for shape in shapes if shape.has_area} - {None}
    unread = []

    def to_part(shape: Shape) -> Annotation:
        annotation = _to_annotation(shape, image_size, angles, path)
        return annotation._replace(attributes=_read_fields(shape.node)) if keeps_fields else annotation

    for shape in shapes:
        try:
            if shape.has_area:
                drawing.add_part(to_part(shape), shape.group)
            elif shape.node.tag in ("skeleton", "points") and shape.group in groups_with_areas:
                drawing.add_keypoints(_read_keypoints(shape, image_size), shape.group)
            elif shape.node.tag == "skeleton":  # it is an object by itself, whatever else its group holds
                drawing.add_part(to_part(shape), shape.node)
                drawing.add_keypoints(_read_keypoints(shape, image_size), shape.node)
            else:
                unread.append(shape)
        except (ValueError, OverflowError) as error:
            raise ValueError(f"{shape.describe()} cannot be read: {error}") from error
    return drawing.objects(), unread


def _to_annotation(shape: Shape, image_size: Size, angles: Angles, path: str) -> Annotation:
    """Returns the object of one shape, without its keypoints."""
    node, name = shape.node, shape.label
    if not name:
        raise ValueError("it has no label")
    if node.tag == "box":
        x1, y1, x2, y2 = _numbers(node, "xtl", "ytl", "xbr", "ybr")
        annotation = Annotation(name, (min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)))
        clockwise = angles.to_degrees(float(node.get("rotation") or 0), path)
        if clockwise:
            centre = (x1 + x2) / 2, (y1 + y2) / 2
            annotation = annotation.with_oriented_box([*centre, abs(x2 - x1), abs(y2 - y1), -clockwise])
    elif node.tag == "ellipse":
        annotation = _read_ellipse(node, name, angles.to_degrees(float(node.get("rotation") or 0), path))
    elif node.tag == "polygon":
        annotation = Annotation.from_polygons(name, [_points(node)])
    elif node.tag == "mask":
        annotation = _read_mask(node, name, image_size)
    else:  # a cuboid or a skeleton, which gives the box around its points
        if node.tag == "cuboid":
            corners = [corner + face for face in "12" for corner in ("tl", "bl", "tr", "br")]
            points = _numbers(node, *(axis + corner for corner in corners for axis in "xy"))
        else:
            keypoints = _read_keypoints(shape, image_size).values()
            points = [number for x, y, is_labelled in keypoints if is_labelled for number in (x, y)]
        annotation = Annotation.from_polygons(name, [points])._replace(segmentation=None)
    attributes = {child.get("name", ""): child.text for child in node.iterchildren("attribute")}
    return check_annotation(annotation._replace(is_crowd=is_marked_ignored(attributes)), image_size)


def _read_fields(node: Element) -> Fields | None:
    """Reads a shape's attributes, those of its track, and whether it is occluded."""
    fields = {"occluded": node.get("occluded")} if "occluded" in node.attrib else {}
    for owner in (*node.iterancestors("track"), node):
        fields |= {child.get("name", ""): child.text for child in owner.iterchildren("attribute")}
    return fields or None


def _read_ellipse(node: Element, name: str, clockwise: float) -> Annotation:
    x, y, x_radius, y_radius = _numbers(node, "cx", "cy", "rx", "ry")
    cos, sin = math.cos(math.radians(clockwise)), math.sin(math.radians(clockwise))
    half_width = math.hypot(x_radius * cos, y_radius * sin)
    half_height = math.hypot(x_radius * sin, y_radius * cos)
    return Annotation(
        name,
        box=(x - half_width, y - half_height, x + half_width, y + half_height),
        segmentation=[ellipse_polygon(x, y, x_radius, y_radius, clockwise)],
        oriented_box=rotated.by_long_side([x, y, 2 * abs(x_radius), 2 * abs(y_radius), -clockwise]).tolist(),
    )


def _read_mask(node: Element, name: str, image_size: Size) -> Annotation:
    """CVAT's run lengths go along the rows of the mask's box, and start with the background."""
    left, top, width, height = (round(number) for number in _numbers(node, "left", "top", "width", "height"))
    check_coordinates([left, top], image_size)
    if not (0 <= height <= image_size[0] + 1 and 0 <= width <= image_size[1] + 1):
        raise ValueError(f"its size of {width} x {height} does not fit in the image")
    counts = [int(count) for count in node.get("rle", "no rle").split(",")]
    if min(counts) < 0 or sum(counts) != width * height:
        raise ValueError(f"its run lengths do not add up to {width} x {height} pixels")
    pixels = np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(height, width)
    return painted_object(name, pixels, top, left, image_size)


def _read_keypoints(shape: Shape, image_size: Size) -> Keypoints:
    """Returns a skeleton's points by their labels. The points of a `points` shape are numbered if there are several."""
    keypoints: Keypoints = {}
    for node in shape.node.findall("points") if shape.node.tag == "skeleton" else [shape.node]:
        label = node.get("label", shape.label).strip()
        if _is_set(node, "outside"):
            keypoints[label] = [0, 0, 0]
            continue
        numbers = _points(node)
        check_coordinates(numbers, image_size)
        visibility = HIDDEN if _is_set(node, "occluded") else VISIBLE
        for index in range(len(numbers) // 2):
            name = label if len(numbers) == 2 else f"{label}_{index + 1}"
            keypoints[name] = [*numbers[2 * index : 2 * index + 2], visibility]
    if not keypoints:
        raise ValueError("it has no points")
    return keypoints


def _numbers(node: Element, *names: str) -> list[float]:
    # A missing number becomes text such as "no xtl", which then appears in the error from `float`.
    return finite_floats([node.get(name, f"no {name}") for name in names])


def _points(node: Element) -> list[float]:
    pairs = [pair.split(",") for pair in node.get("points", "").split(";") if pair.strip()]
    if not pairs or any(len(pair) != 2 for pair in pairs):
        raise ValueError("its points are not written as x,y;x,y")
    return finite_floats([number for pair in pairs for number in pair])


def _is_set(node: Element, name: str) -> bool:
    return node.get(name, "").strip().lower() in ("1", "true")
