"""`roihead inspect`: what was read from a data set and what training would make of it, as text, JSON and pictures."""

import contextlib
import os
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from .._output_folder import OutputFolder
from ..data.contact_sheet import draw_contact_sheet
from ..data.fields import describe_fields, survey_fields
from ..data.records import to_plain
from ..data.sample_reader import SampleReader, print_problem
from ..data.survey import find_duplicates, survey_split
from ..structures.annotation import Annotation
from ..structures.bands import Bands
from ..structures.dataset import NO_SPLIT, Dataset, Sample, list_some
from ..structures.training_record import digest_file
from . import planning
from .band_statistics import BandStatistics, measure_bands
from .config import TrainConfig
from .preview import RunPreview, preview_run

PICTURES = ("labels.png", "classes.png", "sizes.png")
_PERCENTILES = {"min": 0, "p5": 5, "median": 50, "p95": 95, "max": 100}


class Inspection:
    """The findings about one data set.

    Attributes:
        preview: the plan, or None if `roihead train` would refuse the data.
        refusal: why it would.
        splits: the samples as training divides them, or else as the files do.
        duplicates: the groups of equal files that span the splits which the files name.
        fields: what the objects have beside their classes and shapes, by name.
    """

    def __init__(self, dataset: Dataset, config: TrainConfig) -> None:
        self.dataset = dataset
        self.config = config
        samples = tqdm(dataset.samples(), "reading the images", unit="image", disable=None, leave=False, delay=1)
        file_digests = {sample.path: digest_file(sample.path) for sample in samples}
        self.duplicates = find_duplicates(dataset, file_digests)
        self.fields = survey_fields(dataset.samples())
        self.preview: RunPreview | None = None
        self.refusal: str | None = None
        try:
            self.preview = preview_run(dataset, config, file_digests)
        except ValueError as error:
            self.refusal = str(error)
        self.splits = self._divide()
        self._surveys = {split: survey_split(samples) for split, samples in self.splits.items()}

    def _divide(self) -> dict[str, list[Sample]]:
        if self.preview is None:
            return {split or "no split": samples for split, samples in self.dataset.splits.items() if samples}
        splits = {"train": self.preview.splits.train, "val": self.preview.splits.val}
        used = {sample.path for samples in splits.values() for sample in samples}
        for split, samples in self.dataset.splits.items():
            for sample in samples:
                if sample.path not in used:
                    splits.setdefault("test" if split == "test" else "left out", []).append(sample)
        return splits

    def describe(self) -> list[str]:
        """Returns the report for people."""
        lines = planning.describe_dataset(self.dataset, self.splits)
        if self.preview:
            lines += self.preview.splits.notes
        if sizes := self._object_sizes():
            lines.append(
                "Objects, by the square root of their box's area: {min:.0f} to {max:.0f} pixels, with a median of "
                "{median:.0f}, and 90% from {p5:.0f} to {p95:.0f}".format(**sizes)
            )
        lines += describe_fields(list(self.fields.values()))
        if self.duplicates:
            groups = [" = ".join(self._relative(path) for _, path in group[:3]) for group in self.duplicates]
            lines.append(f"Duplicates across splits: {len(groups):,}: {list_some(groups)}")
        elif len(self.dataset.splits) > 1:
            lines.append("No image is in two splits")
        if self.preview:
            return [*lines, "The plan of `roihead train`:", *self.preview.describe()]
        return [*lines, f"`roihead train` would stop: {self.refusal}"]

    def to_json(self) -> dict[str, Any]:
        """Returns the report for programs, with every image and every skipped file. docs/labels.md has its keys."""
        dataset = self.dataset
        uses = {}
        if self.preview:
            uses = {sample.path: split for split in ("train", "val") for sample in self.splits[split]}
        images = [
            {
                "file": self._relative(sample.path),
                "split": None if split == NO_SPLIT else split,
                "used_for": uses.get(sample.path),
                "height": sample.size[0],
                "width": sample.size[1],
                "objects": [_object_json(annotation, sample) for annotation in sample.annotations],
            }
            for split, samples in dataset.splits.items()
            for sample in samples
        ]
        return {
            "format": dataset.format,
            "classes": dataset.class_names(),
            "fields": {name: field.to_json() for name, field in self.fields.items()},
            "images": images,
            "skipped": [{"file": self._relative(item.path), "reason": item.reason} for item in dataset.skipped],
            "notes": [{"file": self._relative(note.path), "note": note.text} for note in dataset.notes],
            "duplicates": [[self._relative(path) for _, path in group] for group in self.duplicates],
            "object_sizes": self._object_sizes(),
            "plan": self.preview.to_json() if self.preview else None,
            "refusal": self.refusal,
        }

    def write_pictures(self, folder: OutputFolder, font_file: Path | None = None) -> list[str]:
        """Writes those of `PICTURES` that have something to show, and returns their names."""
        from ..evaluation.plots import plot_classes, plot_sizes  # matplotlib is slow to import

        sheet_name, classes_name, sizes_name = PICTURES
        reader = SampleReader(self._bands_to_show(), windowed=True, report=print_problem)
        sheet = draw_contact_sheet(self.splits, reader, bool(self.config.oriented), font_file, self.dataset.skeleton)
        with folder.write_several() as drafts:
            if sheet:
                sheet.save(drafts / sheet_name)
            if self._object_sizes():
                plot_classes(self._surveys, drafts / classes_name)
                plot_sizes(self._surveys, drafts / sizes_name)
        return [name for name in PICTURES if folder.wrote(name)]

    def _bands_to_show(self) -> Bands:
        """Returns the bands and the range with which the model would see the images."""
        measured = self.preview.spec if self.preview else self._measure_all_images()
        if measured is None or not measured.mean:
            return Bands()
        return Bands(len(measured.mean), measured.bands, measured.value_range)

    def _measure_all_images(self) -> BandStatistics | None:
        with contextlib.suppress(ValueError):  # each image that cannot be shown is then reported
            return measure_bands(self.dataset.samples(), self.config.bands, self.config.value_range)
        return None

    def _object_sizes(self) -> dict[str, float] | None:
        sides = np.concatenate([[], *(survey.sides for survey in self._surveys.values())])
        if len(sides) == 0:
            return None
        return dict(zip(_PERCENTILES, np.percentile(sides, list(_PERCENTILES.values())).tolist(), strict=True))

    def _relative(self, path: str) -> str:
        return os.path.relpath(path, self.dataset.root)


def _object_json(annotation: Annotation, sample: Sample) -> dict[str, Any]:
    record = {"class": annotation.class_name, "box": _numbers(annotation.box), "ignored": bool(annotation.is_crowd)}
    if annotation.segmentation:
        record["mask_area"] = int(annotation.to_cropped_mask(sample.size).pixels.sum())
    if annotation.oriented_box:
        record["oriented_box"] = _numbers(annotation.oriented_box)
    if annotation.keypoints:
        record["keypoints"] = _numbers(np.reshape(annotation.keypoints, (-1, 3)))
    if annotation.attributes:
        record["fields"] = to_plain(dict(annotation.attributes))
    return record


def _numbers(values: Any) -> Any:
    """Returns plain floats, without the rounding errors that come from shares of an image."""
    return np.asarray(values, float).round(4).tolist()
