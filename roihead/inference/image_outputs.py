"""Turns one image's detections into its output files, in the command's process or in a worker."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from .._files import draft_folder
from ..data.images import ImageSource
from ..data.writers import LIMIT_COLUMN, ImageWriter, WriterSettings
from ..structures.detections import Detections
from ..structures.metadata import Metadata
from .journal import Entry
from .workers import Files, portable

WRITER_ERRORS = (RuntimeError, OSError, ValueError, MemoryError)  # these cost one file, and the job goes on


class ImageOutputs:
    """The writers of a job's files for each image, by name, and the form in which all writers get detections."""

    def __init__(self, metadata: Metadata, settings: WriterSettings, writers: Mapping[str, ImageWriter]) -> None:
        self.writers = writers
        self._metadata = metadata
        self._settings = settings
        # The names by label. A label with no category, such as the background, keeps an empty name.
        self._class_names = [""] * (max(settings.categories, default=0) + 1)
        for label, category in settings.categories.items():
            self._class_names[label] = category.name

    def to_detections(self, entry: Entry) -> Detections:
        """Returns an entry's rows that have a category, with the categories' names and any mark of the limit."""
        detections = self._metadata.make_detections(dict(entry.columns), "rle")
        detections.class_names = self._class_names
        detections.cut_score = entry.cut_score
        if detections.fills_limit(self._settings.min_score):
            detections[LIMIT_COLUMN] = np.ones(len(detections), bool)
        has_category = [label in self._settings.categories for label in detections.labels.tolist()]
        return detections if all(has_category) else detections[has_category]

    def write(self, name: str, path: Path, image: ImageSource, detections: Detections) -> None:
        """Writes one writer's file, from the detections as the predictor gave them."""
        detections = self.to_detections(Entry(detections, detections.cut_score))
        self.writers[name].write(path, image, self._settings.confident(detections))

    def render(self, image: ImageSource, detections: Detections) -> Files:
        """Returns the contents of an image's files. Only the command's process writes to the output folder."""
        files: dict[str, bytes | Exception] = {}
        for name, writer in self.writers.items():
            try:
                with draft_folder(Path(tempfile.gettempdir())) as folder:
                    path = folder / f"image{writer.suffix}"
                    self.write(name, path, image, detections)
                    files[name] = path.read_bytes()
            except WRITER_ERRORS as error:
                files[name] = portable(error)
        return files
