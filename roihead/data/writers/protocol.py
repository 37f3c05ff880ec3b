"""What a result writer gets, and the two kinds of writer."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ...structures.dataset import Category
from ...structures.detections import Detections
from ..images import ImageSource

# A column, all True, that the detections have only if confident ones filled the model's limit, so that more may exist.
LIMIT_COLUMN = "limit_reached"
MAX_NAME_BYTES = 255  # of a file, on the usual file systems


@dataclass(frozen=True)
class WriterSettings:
    """What all writers of one job share.

    Attributes:
        categories: the id and the name to write for each of the model's labels.
        min_score: the lowest score to draw or save, or that of each label. results.json and DOTA's files are for
            scoring, and ignore it.
        font: a file for the names in pictures, or None for the default.
        is_tiled: whether images may be too large to draw at their full size.
        is_detectron2: whether keypoints are to be written as detectron2 writes them.
    """

    categories: Mapping[int, Category]
    min_score: float | Mapping[int, float] = 0.5
    font: Path | None = None
    is_tiled: bool = False
    is_detectron2: bool = False

    def confident(self, detections: Detections) -> Detections:
        """Returns the detections that score at least `min_score`."""
        return detections.at_least(self.min_score)


class ImageResult(NamedTuple):
    """One image's detections, with the names by which result files refer to the image."""

    path: Path
    id: Any  # the `image_id` of its COCO results
    stem: str  # a name that no other image has: the file's stem if that is enough, and otherwise with its folders
    detections: Detections  # with any masks in the form "rle"


class ImageWriter(ABC):
    """Writes a file for each image as soon as its detections are ready, in a folder named by the key in `WRITERS`."""

    suffix: str

    def __init__(self, settings: WriterSettings) -> None:
        self.settings = settings

    @abstractmethod
    def write(self, path: Path, image: ImageSource, detections: Detections) -> None:
        """Writes one image's confident detections to `path`."""


class SummaryWriter(ABC):
    """Writes files that cover all images, after the last image's detections are ready."""

    def __init__(self, settings: WriterSettings) -> None:
        self.settings = settings

    def file_names(self) -> list[str]:
        """Returns the files that `write` will make, so that one of the user's in the way stops the job at its start."""
        return []

    @abstractmethod
    def write(self, folder: Path, results: Iterable[ImageResult]) -> None:
        """Writes into `folder`, whose files then move to the output folder. `results` can be read once."""
