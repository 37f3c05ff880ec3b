"""A YOLO data set, as CVAT and Label Studio import it."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from ....structures.annotation import Annotation
from ....structures.masks import join_rings
from ....structures.metadata import Metadata, Size
from .base import DatasetWriter, LabelledImage, one_line, outline, write_lines


class YoloWriter(DatasetWriter):
    """Writes labels/, data.yaml and, for Label Studio, classes.txt. An image with no objects gets an empty file."""

    images_folder = "images"

    def describe_losses(self, outputs: Collection[str], metadata: Metadata) -> list[str]:
        losses = []
        if "keypoints" in outputs and ("masks" in outputs or metadata.oriented):
            losses.append("YOLO's poses have upright boxes and no masks. --save coco keeps both")
        if metadata.attributes:
            losses.append("YOLO's labels have no attributes. --save coco, voc and labelme keep them")
        return losses

    def write_labels(self, folder: Path, images: Iterable[LabelledImage]) -> None:
        keypoint_count = 0
        for image in images:
            keypoint_count = image.keypoint_count
            lines = [self._line(annotation, image.size) for annotation in image.annotations]
            write_lines(folder / "labels" / f"{image.stem}.txt", lines)

        config: dict[str, Any] = {"train": self.images_folder, "names": dict(enumerate(self.class_names))}
        if keypoint_count:  # with no kpt_names, which CVAT would take for a split
            config["kpt_shape"] = [keypoint_count, 3]
        write_lines(folder / "data.yaml", [yaml.safe_dump(config, allow_unicode=True, sort_keys=False).rstrip("\n")])
        write_lines(folder / "classes.txt", map(one_line, self.class_names))

    def _line(self, annotation: Annotation, image_size: Size) -> str:
        """Returns the class, and then a box, a box with its keypoints, or one polygon, as shares of the image."""
        height, width = image_size
        polygons = outline(annotation)
        if polygons and not annotation.keypoints:
            points = join_rings([np.reshape(polygon, (-1, 2)) for polygon in polygons])
            numbers = (points / [width, height]).ravel().tolist()
        else:
            x1, y1, x2, y2 = annotation.box
            numbers = [(x1 + x2) / 2 / width, (y1 + y2) / 2 / height, (x2 - x1) / width, (y2 - y1) / height]
            keypoints = np.reshape(annotation.keypoints or [], (-1, 3))
            numbers += (keypoints / [width, height, 1]).ravel().tolist()
        words = [np.format_float_positional(number, precision=8, trim="-") for number in numbers]
        return " ".join([str(self.class_indices[annotation.class_name]), *words])
