"""A Pascal VOC data set, as CVAT imports it."""

import json
import math
import warnings
from collections.abc import Collection, Iterable
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from ...._files import name_in_errors
from ....structures.annotation import Annotation
from ....structures.attributes import as_text
from ....structures.dataset import list_some
from ....structures.masks import join_rings
from ....structures.metadata import Metadata
from .base import DatasetWriter, LabelledImage, one_line, rounded, write_lines

_MAX_PAINTED_OBJECTS = 254  # a picture of the objects has a byte for each pixel, and 0 and 255 are taken
_MAX_PAINTED_PIXELS = 8192**2


class VocWriter(DatasetWriter):
    """Writes Annotations/, ImageSets/ and the list of classes.

    A mask is written twice: exactly, as a polygon in the XML file, and in the pictures from which CVAT takes masks.
    There the better of two objects gets the pixels that they share.
    """

    images_folder = "JPEGImages"

    def describe_losses(self, outputs: Collection[str], metadata: Metadata) -> list[str]:
        if "keypoints" in outputs:
            return ["Pascal VOC has no keypoints. --save coco, yolo and labelme keep them"]
        return []

    def write_labels(self, folder: Path, images: Iterable[LabelledImage]) -> None:
        names = dict.fromkeys(["background", *map(one_line, self.class_names)])
        colours = {name: _voc_colour(index) for index, name in enumerate(names)}
        stems = []
        painted_stems = []
        unpainted = []
        for image in images:
            stems.append(image.stem)
            write_lines(folder / "Annotations" / f"{image.stem}.xml", [_to_xml(image)])
            if not any(annotation.segmentation for annotation in image.annotations):
                continue
            if len(image.annotations) > _MAX_PAINTED_OBJECTS or math.prod(image.size) > _MAX_PAINTED_PIXELS:
                unpainted.append(image.file_name)
            else:
                _paint_masks(folder, image, colours)
                painted_stems.append(image.stem)

        write_lines(folder / "ImageSets" / "Main" / "default.txt", stems)
        if painted_stems:
            write_lines(folder / "ImageSets" / "Segmentation" / "default.txt", painted_stems)
        _write_classes(folder, colours)
        if unpainted:
            warnings.warn(
                f"VOC's pictures of masks cannot hold so many objects or pixels as in {list_some(unpainted)}, so CVAT "
                "would import only their boxes. --save coco keeps the masks",
                stacklevel=2,
            )


def _to_xml(image: LabelledImage) -> str:
    height, width = image.size
    root = ElementTree.Element("annotation")
    _add_texts(root, folder=VocWriter.images_folder, filename=image.file_name)
    _add_texts(ElementTree.SubElement(root, "size"), width=width, height=height, depth=3)
    for annotation in image.annotations:
        _add_object(root, annotation)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode")


def _add_object(root: ElementTree.Element, annotation: Annotation) -> None:
    node = ElementTree.SubElement(root, "object")
    _add_texts(node, name=one_line(annotation.class_name), truncated=0, occluded=0, difficult=0)
    for name, value in (annotation.attributes or {}).items():
        text = one_line(as_text(value) or "")
        if name == "rotation":  # which among CVAT's attributes would rotate the box
            _add_texts(node, rotation=text)
        else:
            _add_attribute(node, one_line(name), text)
    box = annotation.box
    if annotation.oriented_box and not annotation.segmentation:
        # CVAT takes the box before it is rotated, and a clockwise angle.
        x, y, width, height, angle = annotation.oriented_box
        box = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        clockwise = -angle % 360
        if 0 < clockwise <= math.tau:  # a reader could take it for radians, and half a turn gives the same rectangle
            clockwise += 180
        _add_attribute(node, "rotation", f"{clockwise:.3f}")
    xmin, ymin, xmax, ymax = rounded(box)
    _add_texts(ElementTree.SubElement(node, "bndbox"), xmin=xmin, ymin=ymin, xmax=xmax, ymax=ymax)
    if annotation.segmentation:
        polygon = ElementTree.SubElement(node, "polygon")
        points = join_rings([np.reshape(piece, (-1, 2)) for piece in annotation.segmentation])
        for number, (x, y) in enumerate(points.tolist(), start=1):
            _add_texts(polygon, **{f"x{number}": x, f"y{number}": y})


def _add_attribute(node: ElementTree.Element, name: str, value: str) -> None:
    attributes = node.find("attributes")
    if attributes is None:
        attributes = ElementTree.SubElement(node, "attributes")
    _add_texts(ElementTree.SubElement(attributes, "attribute"), name=name, value=value)


def _add_texts(node: ElementTree.Element, **texts: object) -> None:
    for tag, text in texts.items():
        ElementTree.SubElement(node, tag).text = str(text)


def _paint_masks(folder: Path, image: LabelledImage, colours: dict[str, list[int]]) -> None:
    """Writes two pictures, whose colours tell each pixel's object and its class."""
    numbers = np.zeros(image.size, np.uint8)
    for number, annotation in enumerate(image.annotations, start=1):
        view, mask = annotation.to_cropped_mask(image.size).overlapping_views(numbers)
        view[mask & (view == 0)] = number
    objects = Image.fromarray(numbers)
    objects.putpalette([value for number in range(256) for value in _voc_colour(number)])
    class_colours = [colours["background"], *(colours[one_line(item.class_name)] for item in image.annotations)]
    classes = Image.fromarray(np.array(class_colours, np.uint8)[numbers])
    for subfolder, picture in (("SegmentationObject", objects), ("SegmentationClass", classes)):
        path = folder / subfolder / f"{image.stem}.png"
        path.parent.mkdir(exist_ok=True)
        with name_in_errors(path):
            picture.save(path)


def _write_classes(folder: Path, colours: dict[str, list[int]]) -> None:
    """Writes labelmap.txt or, for names that its lines cannot hold, the JSON file that CVAT takes in its place."""
    if any(":" in name or name.startswith("#") for name in colours):
        meta = {"label_map": dict(enumerate(colours)), "segmentation_colors": list(colours.values())}
        write_lines(folder / "dataset_meta.json", [json.dumps(meta)])
    else:
        lines = [f"{name}:{red},{green},{blue}::" for name, (red, green, blue) in colours.items()]
        write_lines(folder / "labelmap.txt", ["# label:color_rgb:parts:actions", *lines])


def _voc_colour(index: int) -> list[int]:
    """Returns a colour of VOC's palette, which deals the index's bits to red, green and blue, from their top bit."""
    colour = [0, 0, 0]
    for bit in range(index.bit_length()):
        if index >> bit & 1:
            colour[bit % 3] |= 128 >> bit // 3
    return colour
