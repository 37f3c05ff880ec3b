"""Finds the images and videos of `roihead detect`, and names each one's results."""

import itertools
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .._output_folder import OutputFolder, OwnOutputs
from ..data.images.files import find_images
from ..data.labels.image_list import listed_dataset, unlabelled_dataset
from ..data.range_check import MAX_SURVEYED_IMAGES, RangeCheck
from ..data.video import VIDEO_SUFFIXES, Video
from ..structures.dataset import Dataset
from ..structures.metadata import Metadata
from .input_checks import check_image_size
from .journal import Key, file_stamp
from .output_names import mirrored_stems

_SURVEY_STEP = 5  # frames, so that the survey of a video's range sees its first few seconds


class DetectInputs(NamedTuple):
    """A job's inputs, with the key of each by its path."""

    dataset: Dataset
    images: dict[str, Key]
    videos: dict[str, Key]


def find_inputs(arguments: Sequence[Path], coco: Path | None, folder: OutputFolder) -> DetectInputs:
    """Returns the inputs that the command's arguments name. With `coco`, the images are only those that it lists."""
    video_arguments = [path for path in arguments if _is_video(path)]
    image_arguments = [path for path in arguments if not _is_video(path)]
    # A result that the user has changed is the user's. But this job would move it aside with the others.
    earlier = {os.path.realpath(folder.path / name) for name in folder.files()}
    own_outputs = OwnOutputs()
    datasets = [(folder.path / name).resolve() for name in folder.datasets()]
    for path in arguments:
        is_in_dataset = any(_real_place(path).is_relative_to(dataset) for dataset in datasets)
        if is_in_dataset or (os.path.realpath(path) in earlier and path not in own_outputs):
            raise ValueError(f"{path} is among the results in {folder.path}. Give another folder with -o")

    images = find_images(image_arguments)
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


def check_video(path: str, metadata: Metadata, is_range_given: bool) -> None:
    """Raises before the work if a video's frames are too large for the model, or do not fit its range."""
    try:
        video = Video(Path(path), metadata.pixel_format)
    except (OSError, ValueError, ModuleNotFoundError):  # these are reported when its turn comes
        return
    check_image_size(metadata, video.stored_size, path)
    # A video of 9 to 15 bits states its white, which counts unless the model has a range of its own.
    is_in_doubt = video.bits >= 16 or (video.bits > 8 and metadata.value_range is not None)
    if is_in_doubt and not is_range_given:
        frames = itertools.islice(video, 0, _SURVEY_STEP * MAX_SURVEYED_IMAGES, _SURVEY_STEP)
        RangeCheck(metadata).survey((path, frame.image) for frame in frames)


def _keys(files: Sequence[Path], arguments: Sequence[Path]) -> dict[str, Key]:
    stems = mirrored_stems(files, arguments)
    return {str(file): Key(stem, *file_stamp(file)) for file, stem in zip(files, stems, strict=True)}


def _real_place(path: Path) -> Path:
    """Resolves the links to folders in a path, but not a link to a file."""
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def _is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES and not path.is_dir()
