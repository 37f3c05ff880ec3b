"""LabelMe: a JSON file for each image. Shapes of one group are one object, and its points are its keypoints."""

import base64
import io
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ...structures.annotation import VISIBLE, Annotation
from ...structures.dataset import Sample
from ...structures.metadata import Size
from .builder import DatasetBuilder, check_annotation, check_coordinates, finite_floats, nested_too_deeply
from .class_spelling import clean_name
from .fields import fields_of
from .folder import Folder
from .marks import is_marked_ignored
from .shapes import Drawing, DrawnObject, add_objects, ellipse_polygon, painted_object
from .sniffing import read_head

Shape = dict[str, Any]

# These include the shapes of X-AnyLabeling, which writes LabelMe's files.
_BOX_TYPES = ("rectangle", "cuboid")
_AREA_TYPES = (*_BOX_TYPES, "polygon", "quadrilateral", "oriented_rectangle", "rotation", "circle", "mask")
_THIN_TYPES = ("point", "points", "line", "linestrip")
_STANDARD_KEYS = ("label", "points", "group_id", "shape_type", "mask", "line_color", "fill_color", "kie_linking")
_TELLING_KEYS = ('"imagePath"', '"imageData"', '"shape_type"', '"label"')


def read(folder: Folder, builder: DatasetBuilder) -> bool:
    """Adds the folder's LabelMe files to the builder, and returns whether there were any."""
    has_files = False
    objects: list[tuple[Sample, DrawnObject]] = []
    for path in folder.files(".json"):
        try:
            contents = _parse(path)
            if contents is not None:
                has_files = True
                objects += _read_file(contents, path, folder, builder)
        except RecursionError as error:
            raise nested_too_deeply(path) from error
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8") from error
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError, OSError) as error:
            raise ValueError(f"{path} is not a LabelMe file: {error!r}") from error
    if not has_files:
        return False
    # Only now are the names of all keypoints known.
    builder.dataset.keypoint_names = sorted({name for _, drawn in objects for name in drawn.keypoints})
    add_objects(objects, builder.dataset.keypoint_names)
    builder.finish_per_image_format(folder)
    return True


def _parse(path: str) -> dict[str, Any] | None:
    """Returns the contents of a LabelMe file, or None for any other file."""
    head, data = read_head(path)
    # With sorted keys, the shapes follow an embedded image.
    if '"shapes"' not in head and '"imageData"' not in head:
        return None
    has_telling_key = any(key in head for key in _TELLING_KEYS)
    try:
        contents = json.loads(data or Path(path).read_bytes())
    except ValueError:
        if has_telling_key:
            raise
        return None
    if not isinstance(contents, dict) or "shapes" not in contents:
        return None
    return contents if has_telling_key or contents["shapes"] == [] else None


def _read_file(
    contents: dict[str, Any], path: str, folder: Folder, builder: DatasetBuilder
) -> list[tuple[Sample, DrawnObject]]:
    """Adds one file's image to the builder, and returns its objects."""
    split = folder.split_of(path)
    image_name = str(contents.get("imagePath", ""))
    size = round(float(contents.get("imageHeight") or 0)), round(float(contents.get("imageWidth") or 0))
    image = folder.find_image(folder.relative_stem(path), path, split) or folder.find_image(image_name, path, split)
    if image is None and contents.get("imageData"):
        image = path  # `open_image` reads the embedded image
    sample = builder.add_image(image, f"{image_name} of {path}", split, size, label_file=path)
    if sample is None:
        return []

    drawing = Drawing(sample.size)
    for number, shape in enumerate(contents["shapes"], start=1):
        shape_type = shape.get("shape_type") or "polygon"
        name = clean_name("" if shape["label"] is None else str(shape["label"]))
        group = _group_of(shape)
        try:
            if not name:
                raise ValueError("it has no label")
            if name == "_background_":
                builder.note("Shapes called _background_ are no objects", path)
            elif shape_type in _AREA_TYPES:
                part = _to_annotation(shape, shape_type, name, sample.size)
                if builder.keeps_fields:
                    part = part._replace(attributes=fields_of(shape, _STANDARD_KEYS))
                drawing.add_part(part, group)
            elif shape_type == "point" and group is not None:
                x, y = finite_floats(shape["points"][0])
                check_coordinates([x, y], sample.size)
                drawing.add_keypoints({name: [x, y, VISIBLE]}, group)
            else:
                builder.skip_shape(sample, str(shape_type), path)
                if shape_type not in _THIN_TYPES and shape.get("points"):  # an object may be there
                    region = _to_annotation(shape, "rectangle", name, sample.size)
                    drawing.add_part(region._replace(is_crowd=True), None)
        except ValueError as error:
            raise ValueError(f"shape {number}, the {shape_type} {name}, cannot be read: {error}") from error
    if drawing.has_stray_keypoints():
        builder.skip_shape(sample, "point", path)
    return [(sample, drawn) for drawn in drawing.objects()]


def _group_of(shape: Shape) -> str | None:
    group = shape.get("group_id")
    return None if group in (None, "") else str(group).removesuffix(".0")


def _to_annotation(shape: Shape, shape_type: str, name: str, image_size: Size) -> Annotation:
    """Returns the object of one shape, without its keypoints."""
    polygon = finite_floats([number for x, y in shape["points"] for number in (x, y)])
    if not polygon:
        raise ValueError("it has no points")
    if shape_type == "circle":
        radius = math.dist(polygon[:2], polygon[2:])
        polygon = ellipse_polygon(polygon[0], polygon[1], radius, radius)
    annotation = check_annotation(Annotation.from_polygons(name, [polygon]), image_size)
    if shape_type in _BOX_TYPES and annotation.segmentation:
        annotation = annotation._replace(segmentation=None)
    elif shape_type == "mask":  # a PNG of the box, in base64
        with Image.open(io.BytesIO(base64.b64decode(shape["mask"]))) as image:
            pixels = np.asarray(image.convert("L") if len(image.getbands()) > 1 else image) > 0
        annotation = painted_object(name, pixels, round(annotation.box[1]), round(annotation.box[0]), image_size)
    marks = (shape, shape.get("flags"), shape.get("attributes"))
    if name == "__ignore__" or any(isinstance(fields, dict) and is_marked_ignored(fields) for fields in marks):
        return annotation._replace(is_crowd=True)
    return annotation
