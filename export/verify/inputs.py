"""Chooses the images to compare on, and those among them whose labels give an AP."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from roihead.data.images.files import find_images
from roihead.data.labels import LABEL_FILE_SUFFIXES, NoLabelsError, coco, label_images, read_dataset
from roihead.data.labels.image_list import listed_dataset, unlabelled_dataset
from roihead.evaluation.evaluator import match_classes
from roihead.evaluation.splits import select_samples
from roihead.structures.dataset import Sample
from roihead.structures.metadata import Metadata


class VerifyInputs(NamedTuple):
    labelled: list[Sample]
    unlabelled: list[Sample]
    class_names: dict[int, str]  # the labels' class for each of the model's labels
    left_out: int = 0  # labelled images that are missing or cannot be read


def choose_inputs(paths: Sequence[Path], data: Path | None, model_path: Path, metadata: Metadata) -> VerifyInputs:
    """Reads the command's arguments.

    Args:
        paths: images, or folders of them. A single one may also be a data set in any format.
        data: a data set. If there are `paths` too, only those of its images are used.
    """
    if data is None and len(paths) == 1 and paths[0].suffix.lower() in LABEL_FILE_SUFFIXES and paths[0].is_file():
        return choose_inputs([], paths[0], model_path, metadata)
    if data is not None and data.suffix.lower() == ".json":
        return _from_coco_file(paths, data, metadata)
    if data is not None:
        return _from_dataset(paths, data, model_path, metadata)
    images = unlabelled_dataset(find_images(paths)).samples()
    if len(paths) == 1 and paths[0].is_dir():
        try:
            return _from_labelled_folder(paths[0], images, model_path, metadata)
        except NoLabelsError:
            pass
        except ValueError as error:  # the detections can be compared all the same
            warnings.warn(f"the APs are not compared, since {error}", stacklevel=2)
    return VerifyInputs([], images, {})


def _from_coco_file(paths: Sequence[Path], coco_path: Path, metadata: Metadata) -> VerifyInputs:
    """Takes the listed images among `paths`, or else among those around the file."""
    images = find_images(paths or [coco.root_of(coco_path)])
    dataset = listed_dataset(images, coco_path, with_annotations=True)
    if not dataset.class_names():
        raise ValueError(f"{coco_path} has no annotations for these images, so there is no AP")
    return VerifyInputs(dataset.samples(), [], match_classes(dataset, metadata))


def _from_dataset(paths: Sequence[Path], data: Path, model_path: Path, metadata: Metadata) -> VerifyInputs:
    """Takes the labelled images among `paths`, or else those that `eval` would score."""
    dataset = read_dataset(data)
    if paths:
        wanted = {os.path.realpath(path) for path in find_images(paths)}
        by_path = {os.path.realpath(sample.path): sample for sample in dataset.samples()}
        samples = [sample for path, sample in by_path.items() if path in wanted]
        if not samples:
            raise FileNotFoundError(f"none of the {len(wanted)} images has labels in {data}")
        return VerifyInputs(samples, [], match_classes(dataset, metadata))
    samples, splits = select_samples(dataset, None, model_path)
    for line in dataset.describe_skipped(splits):
        warnings.warn(line, stacklevel=2)
    return VerifyInputs(samples, [], match_classes(dataset, metadata), dataset.count_skipped(splits))


def _from_labelled_folder(folder: Path, images: list[Sample], model_path: Path, metadata: Metadata) -> VerifyInputs:
    """Compares on all of a folder's images, and scores those that `eval` would."""
    dataset = read_dataset(folder)
    if dataset.format == label_images.FORMAT:
        images = [image for image in images if not label_images.is_label_image(os.path.relpath(image.path, folder))]
    labelled, splits = select_samples(dataset, None, model_path)
    for line in dataset.describe_skipped(splits):
        warnings.warn(line, stacklevel=2)
    paths = [sample.path for sample in labelled]
    paths += [skipped.image_path for skipped in dataset.skipped if skipped.image_path and skipped.split in splits]
    labelled_paths = {os.path.realpath(path) for path in paths}
    unlabelled = [image for image in images if os.path.realpath(image.path) not in labelled_paths]
    return VerifyInputs(labelled, unlabelled, match_classes(dataset, metadata), dataset.count_skipped(splits))
