"""Pascal VOC: an XML file for each image, in any folder, and perhaps its objects' masks in SegmentationObject.

The files of roLabelImg are VOC's, with oriented boxes.
"""

import os
import re

from ...structures.annotation import MIN_POLYGON_NUMBERS, Annotation
from ...structures.attributes import Fields
from ...structures.dataset import Sample
from .angles import Angles
from .builder import DatasetBuilder, check_annotation, finite_floats
from .class_spelling import clean_name
from .folder import Folder, stem_of
from .marks import is_marked_ignored
from .voc_masks import VocMasks
from .xml_file import Element, child_texts, read_xml

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def read(folder: Folder, builder: DatasetBuilder) -> bool:
    """Adds the folder's Pascal VOC files to the builder, and returns whether there were any."""
    masks = None
    for path in folder.files(".xml"):
        root = read_xml(path, "annotation")
        if root is None or next(root.iter("filename", "size", "object"), None) is None:
            continue
        masks = masks or VocMasks(folder, builder)
        try:
            sample = _read_file(root, path, folder, builder)
        except (ValueError, OverflowError) as error:
            raise ValueError(f"{path} cannot be read as Pascal VOC: {error}") from error
        if sample:
            masks.add_to(sample, path)
    if masks is None:
        return False
    builder.finish_per_image_format(folder)
    return True


def _read_file(root: Element, path: str, folder: Folder, builder: DatasetBuilder) -> Sample | None:
    children = {child.tag: child for child in root}
    sides = child_texts(children.get("size"))
    size = round(float(sides.get("height") or 0)), round(float(sides.get("width") or 0))
    name = folder.relative_stem(path)
    split = folder.split_of(path)
    stated_name = (children["filename"].text or "").strip() if "filename" in children else ""
    if stem_of(stated_name) == os.path.basename(name):
        name += os.path.splitext(stated_name)[1]  # the suffix tells a.jpg from a.png
    # The label file's name comes first, since the name inside the XML is stale once the files are renamed.
    image = folder.find_image(name, path, split) or folder.find_image(stated_name, path, split)
    sample = builder.add_image(image, f"{stated_name or name} of {path}", split, size, label_file=path)
    if sample:
        for number, node in enumerate(root.iter("object"), start=1):
            try:
                annotation = check_annotation(_to_annotation(node, path, builder.angles), sample.size)
            except ValueError as error:
                raise ValueError(f"object {number} cannot be read: {error}") from error
            if builder.keeps_fields:
                annotation = annotation._replace(attributes=_read_fields(node))
            sample.annotations.append(annotation)
    return sample


def _to_annotation(node: Element, path: str, angles: Angles) -> Annotation:
    """Reads one `object`."""
    children = {child.tag: child for child in node}
    fields = {tag: child.text for tag, child in children.items()}
    attributes = {}
    if "attributes" in children:  # CVAT's
        attributes = {texts.get("name"): texts.get("value", "") for texts in map(child_texts, children["attributes"])}
    name = clean_name(fields.get("name") or "")
    if not name:
        raise ValueError("it has no name")
    is_ignored = is_marked_ignored(fields) or is_marked_ignored(attributes)

    polygon = _read_polygon(children["polygon"]) if "polygon" in children else []
    segmentation = [polygon] if len(polygon) >= MIN_POLYGON_NUMBERS else None
    if "robndbox" in children:
        x, y, width, height, angle = _numbers(children["robndbox"], "cx", "cy", "w", "h", "angle")
        oriented_box = [x, y, abs(width), abs(height), -angles.to_degrees(angle, path, "radians")]
        return Annotation(name, (), segmentation, is_crowd=is_ignored).with_oriented_box(oriented_box)
    if "bndbox" not in children:
        if not segmentation:
            raise ValueError("it has no bndbox, robndbox or polygon")
        return Annotation.from_polygons(name, segmentation, is_ignored)

    x1, y1, x2, y2 = _numbers(children["bndbox"], "xmin", "ymin", "xmax", "ymax")
    box = min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)
    annotation = Annotation(name, box, segmentation, is_crowd=is_ignored)
    # CVAT writes a clockwise angle here. A user's attribute of the same name may hold any text.
    rotation = attributes.get("rotation")
    if rotation and not segmentation and _NUMBER.fullmatch(rotation) and float(rotation):
        angle = angles.to_degrees(float(rotation), path)
        return annotation.with_oriented_box([(x1 + x2) / 2, (y1 + y2) / 2, abs(x2 - x1), abs(y2 - y1), -angle])
    return annotation


def _read_fields(node: Element) -> Fields | None:
    """Reads an object's further tags, VOC's actions, and the attributes that CVAT writes."""
    fields = {child.tag: child.text for child in node if len(child) == 0 and child.tag not in ("name", "attributes")}
    if (fields.get("pose") or "").strip().lower() == "unspecified":
        del fields["pose"]
    for child in node.iterfind("actions/*"):
        fields[child.tag] = child.text
    for child in node.iterfind("attributes/*"):
        texts = child_texts(child)
        if "name" in texts:
            fields[texts["name"]] = texts.get("value")
        else:
            fields[child.tag] = child.text
    return {name: text for name, text in fields.items() if isinstance(name, str)} or None  # a comment has no tag


def _numbers(node: Element, *tags: str) -> list[float]:
    texts = {child.tag: child.text for child in node}
    # A missing number becomes text such as "no xmin", which then appears in the error from `float`.
    return finite_floats([texts.get(tag) or f"no {tag}" for tag in tags])


def _read_polygon(node: Element) -> list[float]:
    """Reads Roboflow's x1, y1, x2 and so on, or the `pt` elements of LabelMe's web tool."""
    points = node.findall("pt")
    if points:
        return [number for point in points for number in _numbers(point, "x", "y")]
    return finite_floats([child.text or "" for child in node])
