"""Finds the images and videos of `roihead detect`, and names each one's results."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .._output_folder import OutputFolder, OwnOutputs
from ..data.images.files import find_images
from ..data.labels.image_list import listed_dataset, unlabelled_dataset
from ..data.video import is_video_file
from ..structures.dataset import Dataset
from .journal import Key, file_stamp
from .output_names import mirrored_stems


class DetectInputs(NamedTuple):
    """A job's inputs, with the key of each by its path."""

    dataset: Dataset
    images: dict[str, Key]
    videos: dict[str, Key]


def find_inputs(arguments: Sequence[Path], coco: Path | None, folder: OutputFolder) -> DetectInputs:
    """Returns the inputs that the command's arguments name. With `coco`, the images are only those that it lists."""
    video_arguments = [path for path in arguments if is_video_file(path)]
    image_arguments = [path for path in arguments if not is_video_file(path)]
    # A result that the user has changed is the user's. But this job would move it aside with the others.
    earlier = {os.path.realpath(folder.path / name) for name in folder.files()}
    own_outputs = OwnOutputs()
    datasets = [(folder.path / name).resolve() for name in folder.datasets()]
    for path in arguments:
        is_in_dataset = any(_real_place(path).is_relative_to(dataset) for dataset in datasets)
        if is_in_dataset or (os.path.realpath(path) in earlier and path not in own_outputs):
            raise ValueError(f"{path} is among the results in {folder.path}. Give another folder with -o")

    images = _find_images(image_arguments)
    if earlier:
        images = [path for path in images if os.path.realpath(path) not in earlier]
    dataset = listed_dataset(images, coco, with_annotations=False) if coco else unlabelled_dataset(images)
    images = [Path(sample.path) for sample in dataset.samples()]
    videos = []
    for path in {os.path.abspath(path): path for path in video_arguments}.values():
        if path in own_outputs:
            warnings.warn(f"left out {path}, since roihead's own results are never its input", stacklevel=2)
        else:
            videos.append(path)
    return DetectInputs(dataset, _keys(images, image_arguments), _keys(videos, videos))


def _find_images(arguments: Sequence[Path]) -> list[Path]:
    """Adds to the error for a folder without images what to do about its videos."""
    try:
        return find_images(arguments)
    except FileNotFoundError as error:
        files = (file for path in arguments if path.is_dir() for file in sorted(path.glob("[!.]*")))
        video = next(filter(is_video_file, files), None)
        if video is None:
            raise
        pattern = video.with_name(f"*{video.suffix}")
        raise FileNotFoundError(f"{error}. Videos run only if you name them, as in {pattern}") from None


def _keys(files: Sequence[Path], arguments: Sequence[Path]) -> dict[str, Key]:
    stems = mirrored_stems(files, arguments)
    return {str(file): Key(stem, *file_stamp(file)) for file, stem in zip(files, stems, strict=True)}


def _real_place(path: Path) -> Path:
    """Resolves the links to folders in a path, but not a link to a file."""
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name
