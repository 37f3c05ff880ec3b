"""What the writers of data sets share: detections as annotations, and the names of images, classes and keypoints."""

import contextlib
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
from PIL import Image

from .... import rotated
from ...._files import name_in_errors
from ....structures.annotation import HIDDEN, VISIBLE, Annotation, Polygons
from ....structures.detections import Detections
from ....structures.masks import decode_rle, to_polygons
from ....structures.metadata import Metadata, Size
from ...images import read_size
from ...images.files import IMAGE_SUFFIXES
from ...records import attributes_in_row
from ..protocol import ImageResult, WriterSettings

_DECIMALS = 3  # of a coordinate in pixels
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")


class LabelledImage(NamedTuple):
    """One image of a data set."""

    stem: str
    file_name: str
    size: Size  # once EXIF has rotated the image
    annotations: list[Annotation]  # best first, and with any masks as polygons
    keypoint_count: int  # the model's, which an image with no objects has too


class DatasetWriter(ABC):
    """Writes the labels of a data set, in a folder named by the key in `WRITERS`. The job links the images into it."""

    images_folder: str

    def __init__(self, settings: WriterSettings) -> None:
        self.settings = settings
        categories = settings.categories.items()
        self._name_of_label = {label: category.name.strip() or f"label {label}" for label, category in categories}
        # A model may repeat a name, as torchvision's do with "N/A". No labelling tool takes that.
        self.class_names = list(dict.fromkeys(self._name_of_label.values()))
        self.class_indices = {name: index for index, name in enumerate(self.class_names)}

    def image_file(self, path: Path, stem: str) -> str:
        """Returns where the labels expect the image at `path`, below the data set's folder."""
        return str(PurePosixPath(self.images_folder, stem + _image_suffix(path)))

    def describe_losses(self, outputs: Collection[str], metadata: Metadata) -> list[str]:
        """Returns a sentence for each thing that the format cannot hold, of a model with outputs of these names."""
        return []

    def write(self, folder: Path, results: Iterable[ImageResult]) -> None:
        """Writes the confident detections into an empty folder. The stems of `results` must have no folders."""
        self.write_labels(folder, map(self._labelled_image, results))

    @abstractmethod
    def write_labels(self, folder: Path, images: Iterable[LabelledImage]) -> None:
        """Writes the label files. `images` can be read once."""

    def _labelled_image(self, result: ImageResult) -> LabelledImage:
        detections = self.settings.confident(result.detections)
        size, _ = read_size(result.path)
        keypoint_count = detections.keypoints.shape[1] if "keypoints" in detections else 0
        annotations = [annotation for annotation in self._annotations(detections) if annotation.has_size]
        return LabelledImage(result.stem, result.stem + _image_suffix(result.path), size, annotations, keypoint_count)

    def _annotations(self, detections: Detections) -> Iterator[Annotation]:
        for row, label in enumerate(detections.labels.tolist()):
            box = rounded(detections.boxes[row])
            annotation = Annotation(
                self._name_of_label[label], box, attributes=attributes_in_row(detections, row) or None
            )
            if detections.is_oriented:
                annotation = annotation.with_oriented_box(box)
            if "masks" in detections:
                # The box stands in for an empty mask, so that there is something to correct.
                corners = rounded(detections.box_kind.corners(detections.boxes[row]))
                polygons = to_polygons(decode_rle(detections.masks[row])) or [corners]
                annotation = annotation._replace(segmentation=polygons)
            if "keypoints" in detections:
                keypoints: list[float] = []
                for x, y, is_visible in detections.keypoints[row].tolist():
                    if is_visible:
                        keypoints += [*rounded([x, y]), VISIBLE]
                    elif "keypoints_visible" in detections:
                        keypoints += [*rounded([x, y]), HIDDEN]
                    else:
                        keypoints += [0, 0, 0]
                annotation = annotation._replace(keypoints=keypoints)
            yield annotation


def outline(annotation: Annotation) -> Polygons:
    """Returns the polygons of an object's mask, or the corners of its oriented box, or else no polygon."""
    if annotation.oriented_box and not annotation.segmentation:
        return [rounded(rotated.to_corners(annotation.oriented_box))]
    return annotation.segmentation or []


def rounded(coordinates: Iterable[float]) -> list[float]:
    """Returns coordinates in pixels as a flat list, without the digits that mean nothing."""
    numbers: list[float] = np.asarray(coordinates, float).round(_DECIMALS).ravel().tolist()
    return numbers


def keypoint_names(count: int) -> list[str]:
    """Numbers the keypoints, since an exported model has no names for them. Sorting the names keeps their order."""
    return [f"point{number:0{len(str(count))}}" for number in range(1, count + 1)]


def one_line(name: str) -> str:
    """Escapes the line breaks and other control characters of a name, which XML and lists of classes cannot hold."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], name)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with name_in_errors(path), path.open("w", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in lines)


def _image_suffix(path: Path) -> str:
    """Returns an image's suffix. A file that was named without an image's suffix gets that of its format."""
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return path.suffix
    with contextlib.suppress(OSError), Image.open(path) as image:
        return {"JPEG2000": ".jp2", "MPO": ".jpg"}.get(str(image.format), f".{image.format}".lower())
    return path.suffix
