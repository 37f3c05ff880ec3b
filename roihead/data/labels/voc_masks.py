"""Gives VOC's objects their masks, from the label images in SegmentationObject."""

import os
import re
from collections import defaultdict

import numpy as np
import pycocotools.mask

from ...structures.annotation import Annotation
from ...structures.dataset import UNUSED, Sample
from .builder import DatasetBuilder
from .folder import Folder
from .label_values import annotations_by_value, read_label_image

_MASK_FILE = re.compile(r"(?i)(?<=/)segmentation(object|class)/(.+)\.(png|tiff?)$")
_MIN_SHARE_IN_BOX = 0.7  # of the box around a mask. Boxes and masks are drawn apart, so they differ a little
_MIN_IOU = 0.3


class VocMasks:
    """The label images of a folder, which lie beside the folder of XML files, and have the XML files' names."""

    def __init__(self, folder: Folder, builder: DatasetBuilder) -> None:
        self._builder = builder
        # The "object" and the "class" image, by the folder that holds both folders and by their name below those.
        self._files: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
        for path in folder.images:
            match = _MASK_FILE.search(path, len(folder.root) - 1) if "egmentation" in path.lower() else None
            if match:
                self._files[path[: match.start() - 1], match[2]][match[1].lower()] = path

    def add_to(self, sample: Sample, label_file: str) -> None:
        """Gives a mask to each object that has none, if the XML file has a label image."""
        files = self._find(label_file) if self._files else {}
        path = files.get("object")
        if not path:
            return
        self._builder.use(*files.values())  # the image of classes says nothing more
        if sample.annotations and all(annotation.segmentation for annotation in sample.annotations):
            return
        values = read_label_image(path).values
        if values.shape != sample.size:
            self._builder.used.discard(path)
            self._builder.skip(UNUSED, "the label image has another size than its image", path)
            return
        masks = annotations_by_value(values, "")
        owners = _find_owners(masks, sample.annotations)
        for value, index in owners.items():
            if not sample.annotations[index].segmentation:
                sample.annotations[index] = sample.annotations[index]._replace(segmentation=masks[value].segmentation)
        if len(owners) < len(masks):
            self._builder.skip_shape(sample, "mask with no object in the XML file", path)

    def _find(self, label_file: str) -> dict[str, str]:
        parts = os.path.splitext(label_file)[0].split("/")
        for index in range(len(parts) - 1, 0, -1):
            # The XML file lies in a folder such as Annotations, or else directly beside SegmentationObject.
            for name in (parts[index + 1 :], parts[index:]):
                files = self._files.get(("/".join(parts[:index]), "/".join(name)))
                if files:
                    return files
        return {}


def _find_owners(masks: dict[int, Annotation], objects: list[Annotation]) -> dict[int, int]:
    """Returns the index of each mask's object, by the mask's value.

    VOC numbers the masks as the XML file orders the objects. Other tools do not, and their masks go by their boxes.
    """
    if not masks or not objects:
        return {}
    mask_boxes, boxes = (
        np.array([[x1, y1, x2 - x1, y2 - y1] for x1, y1, x2, y2 in (item.box for item in items)], float)
        for items in (masks.values(), objects)
    )
    # For a crowd, pycocotools divides the overlap by the first box's area.
    shares = pycocotools.mask.iou(mask_boxes, boxes, [True] * len(boxes))
    if all(value <= len(objects) and shares[row, value - 1] >= _MIN_SHARE_IN_BOX for row, value in enumerate(masks)):
        return {value: value - 1 for value in masks}
    ious = pycocotools.mask.iou(mask_boxes, boxes, [False] * len(boxes))
    values = list(masks)
    owners: dict[int, int] = {}
    taken = set()
    for row, index in sorted(np.argwhere(ious >= _MIN_IOU).tolist(), key=lambda pair: -ious[pair[0], pair[1]]):
        if values[row] not in owners and index not in taken:
            owners[values[row]] = index
            taken.add(index)
    return owners
