"""Chooses the images on which to compare a model with its export, and which of those images are scored by AP."""

import dataclasses
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from roihead.data.categories import ClassMap
from roihead.data.images.files import find_images
from roihead.data.labels import LABEL_FILE_SUFFIXES, LabelOptions, NoLabelsError, label_images, read_dataset
from roihead.data.labels.image_list import listed_dataset, unlabelled_dataset
from roihead.data.labels.mask_files import is_label_image
from roihead.evaluation.evaluator import match_classes
from roihead.evaluation.splits import ALL, Selection, select_samples, without_trained
from roihead.structures.dataset import Dataset, Sample, Skipped
from roihead.structures.metadata import Metadata


class VerifyInputs(NamedTuple):
    """The images to compare on.

    Attributes:
        labelled: the images with annotations, on which both the detections and the APs are compared.
        unlabelled: the images on which only the detections are compared.
        class_names: the data set's class name for each class index of the model.
        left_out: how many annotated images are missing or cannot be read.
    """

    labelled: list[Sample]
    unlabelled: list[Sample]
    class_names: dict[int, str]
    left_out: int = 0


class Scoring(NamedTuple):
    """What decides which images are scored, and as which classes. `split` and `class_map` are as in `evaluate`."""

    model_path: Path
    metadata: Metadata
    split: str | None = None
    class_map: ClassMap | None = None
    labels: LabelOptions = LabelOptions()


def choose_inputs(paths: Sequence[Path], data: Path | None, scoring: Scoring) -> VerifyInputs:
    """Finds the images and the annotations that the command's arguments name.

    There are four routes:

    - Only `data`: the images that `roihead eval` would score are scored.
    - `paths` and `data`: the data set's images among `paths` are compared, and scored unless they were trained on.
    - `paths` is one folder that holds annotations: all its images are compared, and scored as by `roihead eval`.
    - Otherwise the images in `paths` are compared, and nothing is scored.

    Args:
        paths: images, or folders of images. A single annotation file here is taken as `data`.
        data: a data set.
    """
    if data is None and len(paths) == 1 and paths[0].suffix.lower() in LABEL_FILE_SUFFIXES and paths[0].is_file():
        return choose_inputs(paths=[], data=paths[0], scoring=scoring)
    if data is not None and paths:
        return _from_chosen_images(paths, data, scoring)
    if data is not None:
        dataset = read_dataset(data, scoring.labels)
        return _to_score(dataset, *_evaluation_split(dataset, scoring), scoring)
    inputs = without_labels(paths)
    if len(paths) == 1 and paths[0].is_dir():
        try:
            return _from_labelled_folder(paths[0], inputs.unlabelled, scoring)
        except NoLabelsError:  # a plain folder of images
            pass
        except ValueError as error:
            raise ValueError(f"{error}\nTo compare the detections without the APs, give --no-ap") from error
    return inputs


def without_labels(paths: Sequence[Path]) -> VerifyInputs:
    """Returns the inputs that compare the detections in these images and folders, and score nothing."""
    return VerifyInputs(labelled=[], unlabelled=unlabelled_dataset(find_images(paths)).samples(), class_names={})


def _from_chosen_images(paths: Sequence[Path], data: Path, scoring: Scoring) -> VerifyInputs:
    if scoring.split not in (None, ALL):
        raise ValueError(f"give either images or --split {scoring.split}, since each chooses what to score")
    skipped: list[Skipped] = []
    if data.suffix.lower() == ".json":  # the images may lie anywhere
        dataset = listed_dataset(find_images(paths), data, with_annotations=True, angles=scoring.labels.angles)
        if not dataset.class_names():
            raise ValueError(f"{data} has no annotations for these images, so there is no AP")
        samples = dataset.samples()
    else:
        dataset = read_dataset(data, scoring.labels)
        samples, skipped = _among(paths, dataset, data)
    record = None if scoring.split == ALL else scoring.metadata.trained_on
    labelled = without_trained(Selection(samples, splits=[]), record, str(data)).samples
    labelled_paths = {sample.path for sample in labelled}
    trained = [sample for sample in samples if sample.path not in labelled_paths]
    return _to_score(dataset, labelled, skipped, scoring)._replace(unlabelled=trained)


def _from_labelled_folder(folder: Path, images: list[Sample], scoring: Scoring) -> VerifyInputs:
    """Scores the split that `roihead eval` scores, and compares the folder's other `images` without scoring them."""
    dataset = read_dataset(folder, scoring.labels)
    # In this format the annotations are image files too, and the model must not be run on them.
    if label_images.FORMAT in dataset.format:
        images = [image for image in images if not is_label_image(os.path.relpath(image.path, folder))]
    labelled, skipped = _evaluation_split(dataset, scoring)
    paths = [sample.path for sample in labelled]
    # An annotated image that was skipped is counted in `left_out`, so it must not be tried again as unlabelled.
    paths += [file.image_path for file in skipped if file.image_path]
    labelled_paths = {os.path.realpath(path) for path in paths}
    unlabelled = [image for image in images if os.path.realpath(image.path) not in labelled_paths]
    return _to_score(dataset, labelled, skipped, scoring)._replace(unlabelled=unlabelled)


def _among(paths: Sequence[Path], dataset: Dataset, data: Path) -> tuple[list[Sample], list[Skipped]]:
    """Returns the data set's samples and skipped files whose images are in `paths`."""
    wanted = {os.path.realpath(path) for path in find_images(paths)}
    by_path = {os.path.realpath(sample.path): sample for sample in dataset.samples()}
    samples = [sample for path, sample in by_path.items() if path in wanted]
    if not samples:
        raise FileNotFoundError(f"none of the {len(wanted)} images has labels in {data}")
    skipped = [file for file in dataset.skipped if file.image_path and os.path.realpath(file.image_path) in wanted]
    return samples, skipped


def _evaluation_split(dataset: Dataset, scoring: Scoring) -> tuple[list[Sample], list[Skipped]]:
    """Returns the samples and the skipped files of the split that `roihead eval` scores."""
    selection = select_samples(dataset, scoring.split, scoring.model_path, scoring.metadata.trained_on)
    return selection.samples, [file for file in dataset.skipped if file.split in selection.splits]


def _to_score(dataset: Dataset, samples: list[Sample], skipped: list[Skipped], scoring: Scoring) -> VerifyInputs:
    """Returns the inputs that score these samples, and names the files that are skipped, which fail the check."""
    for line in dataclasses.replace(dataset, skipped=skipped).describe_skipped():
        warnings.warn(line, stacklevel=2)
    class_names = match_classes(dataset, scoring.metadata, scoring.class_map)
    return VerifyInputs(samples, unlabelled=[], class_names=class_names, left_out=len(skipped))
