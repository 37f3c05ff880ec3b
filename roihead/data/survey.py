"""Counts and measures a data set's objects, and finds images that are in two splits."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..structures.dataset import Dataset, Sample, annotations_of


class SplitSurvey(NamedTuple):
    """The figures of one split. Regions to ignore and boxes of no size are not among its objects."""

    class_counts: Counter[str]
    objects_per_image: list[int]
    sides: NDArray[Any]  # the square root of each box's area
    aspect_ratios: NDArray[Any]  # each box's height over its width


def survey_split(samples: Sequence[Sample]) -> SplitSurvey:
    objects = [annotation for annotation in annotations_of(samples) if annotation.is_object]
    boxes = np.array([annotation.box for annotation in objects], float).reshape(-1, 4)
    widths, heights = (boxes[:, 2:] - boxes[:, :2]).T
    return SplitSurvey(
        class_counts=Counter(annotation.class_name for annotation in objects),
        objects_per_image=[sum(annotation.is_object for annotation in sample.annotations) for sample in samples],
        sides=np.sqrt(widths * heights),
        aspect_ratios=heights / widths,
    )


def find_duplicates(dataset: Dataset, file_digests: Mapping[str, bytes]) -> list[list[tuple[str, str]]]:
    """Returns each group of equal files that spans two splits or more, as the split and the path of each file."""
    groups = defaultdict(list)
    for split, samples in dataset.splits.items():
        for sample in samples:
            groups[file_digests[sample.path]].append((split, sample.path))
    return [group for group in groups.values() if len({split for split, _ in group}) > 1]
