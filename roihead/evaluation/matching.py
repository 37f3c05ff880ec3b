"""Matches one image's detections with its annotations as COCO does, but with no limit on their number."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..structures.dataset import Sample
from ..structures.detections import Detections
from .attributes import AttributePairs, join_pairs, pair_attributes
from .overlaps import Overlaps, find_overlaps
from .sizes import SIZES, detection_areas, has_size, object_areas

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
AT_IOU_50 = 0  # the index of 0.5 in IOU_THRESHOLDS
ANY_SIZE = 0  # the index of "all" in SIZES
TRUE_POSITIVE = 1
FALSE_POSITIVE = 0
IGNORED = -1
NO_OBJECT = -1

# What a detection is at an IoU of 0.5, unless it is IGNORED. All but the first are the causes of a false detection.
VERDICTS = ("correct", "wrong_class", "badly_placed", "duplicate", "background")
CORRECT, WRONG_CLASS, BADLY_PLACED, DUPLICATE, BACKGROUND = range(len(VERDICTS))


class Matches(NamedTuple):
    """The outcome for D detections and A annotations, by one IoU type.

    Matching goes from the highest score down, so no outcome depends on the detections that a threshold would remove.
    """

    class_names: Sequence[str]  # what the two arrays of classes index
    classes: NDArray[np.int32]  # [D]
    scores: NDArray[Any]  # [D]
    outcomes: NDArray[np.int8]  # [D, SIZES, IOU_THRESHOLDS]: TRUE_POSITIVE, FALSE_POSITIVE or IGNORED
    verdicts: NDArray[np.int8]  # [D]: an index of VERDICTS, or IGNORED
    confused_with: NDArray[np.int32]  # [D]: the object that it is the first to give a wrong class, or NO_OBJECT
    object_classes: NDArray[np.int32]  # [A]
    is_counted: NDArray[np.bool_]  # [A, SIZES]: whether it has that size, and is not ignored
    found_scores: NDArray[Any]  # [A]: the score of its correct detection, or -inf
    attributes: Mapping[str, AttributePairs] | None = None  # by name. Only boxes have them


def match_image(sample: Sample, detections: Detections, names: Sequence[str], iou_type: str, oriented: bool) -> Matches:
    """Matches greedily, from the highest score down.

    Args:
        sample: the image's size and annotations.
        detections: sorted by falling score.
        names: the data set's class for each detection.
        iou_type: "bbox", "segm" or "keypoints".
        oriented: compares boxes by rotated IoU. The annotations must then have oriented boxes.
    """
    annotations = sample.annotations
    class_numbers: dict[str, int] = {}
    object_classes = _number_classes([item.class_name for item in annotations], class_numbers)
    classes = _number_classes(names, class_numbers)
    # A crowd may match any number of detections. When masks are scored, an object with no mask counts as a crowd.
    is_crowd = [item.is_crowd or (iou_type == "segm" and item.segmentation is None) for item in annotations]
    is_ignored = is_crowd
    if iou_type == "keypoints":
        is_ignored = [item.is_crowd or not item.has_labelled_keypoints for item in annotations]
    is_counted = has_size(object_areas(sample, iou_type, oriented)) & ~np.array(is_ignored, bool)[:, None]

    overlaps = find_overlaps(detections, annotations, is_crowd, sample.size, iou_type, oriented)
    is_same_class = classes[overlaps.rows] == object_classes[overlaps.columns]
    candidates = overlaps.select(is_same_class & (overlaps.ious >= IOU_THRESHOLDS[AT_IOU_50]))
    partners = _find_partners(candidates, len(detections), is_counted, is_crowd)

    # As in COCO, a detection counts for the size of its object, and for its own size if it has no object.
    outcomes = np.full(partners.shape, FALSE_POSITIVE, np.int8)
    outcomes[~has_size(detection_areas(detections, iou_type))] = IGNORED
    rows, sizes, levels = np.nonzero(partners != NO_OBJECT)
    outcomes[rows, sizes, levels] = np.where(is_counted[partners[rows, sizes, levels], sizes], TRUE_POSITIVE, IGNORED)

    scores = detections.scores.astype(float)
    with_objects = is_counted[overlaps.columns, ANY_SIZE]
    verdicts, confused_with = _judge(
        outcomes[:, ANY_SIZE, AT_IOU_50], overlaps.select(with_objects), is_same_class[with_objects]
    )
    found_scores = np.full(len(annotations), -np.inf)
    correct_rows = np.flatnonzero(verdicts == CORRECT)
    found_objects = partners[correct_rows, ANY_SIZE, AT_IOU_50]
    found_scores[found_objects] = scores[correct_rows]
    attributes = None
    if iou_type == "bbox" and detections.attribute_columns:
        row_of_object = dict(zip(found_objects.tolist(), correct_rows.tolist(), strict=True))
        attributes = pair_attributes(annotations, detections, row_of_object)
    return Matches(
        tuple(class_numbers),
        classes,
        scores,
        outcomes,
        verdicts,
        confused_with,
        object_classes,
        is_counted,
        found_scores,
        attributes,
    )


def ignore_classes(matches: Matches, names: Collection[str]) -> Matches:
    """Returns the matches with every detection of these classes ignored."""
    is_ignored = np.array([name in names for name in matches.class_names], bool)[matches.classes]
    return matches._replace(
        outcomes=np.where(is_ignored[:, None, None], IGNORED, matches.outcomes),
        verdicts=np.where(is_ignored, IGNORED, matches.verdicts),
        confused_with=np.where(is_ignored, NO_OBJECT, matches.confused_with),
    )


def concatenate(images: Sequence[Matches]) -> Matches:
    """Joins the matches of several images, in their order."""
    class_numbers: dict[str, int] = {}
    classes = []
    object_classes = []
    confused_with = []
    first_object = 0
    for image in images:
        new_numbers = _number_classes(image.class_names, class_numbers)
        classes.append(new_numbers[image.classes])
        object_classes.append(new_numbers[image.object_classes])
        confused_with.append(np.where(image.confused_with == NO_OBJECT, NO_OBJECT, image.confused_with + first_object))
        first_object += len(image.object_classes)
    return Matches(
        class_names=tuple(class_numbers),
        classes=np.concatenate(classes),
        scores=np.concatenate([image.scores for image in images]),
        outcomes=np.concatenate([image.outcomes for image in images]),
        verdicts=np.concatenate([image.verdicts for image in images]),
        confused_with=np.concatenate(confused_with),
        object_classes=np.concatenate(object_classes),
        is_counted=np.concatenate([image.is_counted for image in images]),
        found_scores=np.concatenate([image.found_scores for image in images]),
        attributes=join_pairs(image.attributes or {} for image in images),
    )


def _number_classes(names: Sequence[str], numbers: dict[str, int]) -> NDArray[np.int32]:
    """Returns each name's number. A new name is added to `numbers`."""
    return np.array([numbers.setdefault(name, len(numbers)) for name in names], np.int32)


def _find_partners(
    candidates: Overlaps, detection_count: int, is_counted: NDArray[np.bool_], is_crowd: Sequence[bool]
) -> NDArray[np.int32]:
    """Returns [D, SIZES, IOU_THRESHOLDS]: the annotation that each detection takes, or NO_OBJECT."""
    rows, columns, ious = candidates
    partners = np.empty((detection_count, len(SIZES), len(IOU_THRESHOLDS)), np.int32)
    by_order: dict[bytes, NDArray[np.int32]] = {}  # the sizes mostly agree on the order, and so on the partners
    for size in range(len(SIZES)):
        # As in pycocotools, a detection prefers an object to an ignored one, then the higher IoU, then the later one.
        order = np.lexsort((-columns, -ious, ~is_counted[columns, size], rows))
        key = order.tobytes()
        if key not in by_order:
            by_order[key] = _take_in_order(candidates.select(order), detection_count, is_crowd)
        partners[:, size] = by_order[key]
    return partners


def _take_in_order(candidates: Overlaps, detection_count: int, is_crowd: Sequence[bool]) -> NDArray[np.int32]:
    """Returns [D, IOU_THRESHOLDS]: each detection's first candidate that no earlier detection has taken."""
    partners = np.full((detection_count, len(IOU_THRESHOLDS)), NO_OBJECT, np.int32)
    pairs = list(zip(candidates.rows.tolist(), candidates.columns.tolist(), candidates.ious.tolist(), strict=True))
    for level, threshold in enumerate(IOU_THRESHOLDS.tolist()):
        taken = set()
        matched_row = None
        for row, column, iou in pairs:
            if iou >= threshold and row != matched_row and (is_crowd[column] or column not in taken):
                matched_row = row
                taken.add(column)
                partners[row, level] = column
    return partners


def _judge(
    outcomes: NDArray[np.int8], overlaps: Overlaps, is_same_class: NDArray[np.bool_]
) -> tuple[NDArray[np.int8], NDArray[np.int32]]:
    """Returns the `verdicts` and `confused_with` of `Matches`, from the overlaps with objects that are not ignored."""
    verdicts = np.full(len(outcomes), BACKGROUND, np.int8)
    verdicts[overlaps.rows[is_same_class]] = BADLY_PLACED
    # A false detection that lies well on some objects is judged by the one that it overlaps most.
    is_false = outcomes[overlaps.rows] == FALSE_POSITIVE
    pairs = np.flatnonzero(is_false & (overlaps.ious >= IOU_THRESHOLDS[AT_IOU_50]))
    pairs = pairs[np.lexsort((~is_same_class[pairs], -overlaps.ious[pairs]))]
    rows, firsts = np.unique(overlaps.rows[pairs], return_index=True)
    pairs = pairs[firsts]
    verdicts[rows] = np.where(is_same_class[pairs], DUPLICATE, WRONG_CLASS)
    verdicts[outcomes == TRUE_POSITIVE] = CORRECT
    verdicts[outcomes == IGNORED] = IGNORED

    confusions = overlaps.select(pairs[~is_same_class[pairs]])  # in the order of the rows, so the best score first
    objects, firsts = np.unique(confusions.columns, return_index=True)
    confused_with = np.full(len(outcomes), NO_OBJECT, np.int32)
    confused_with[confusions.rows[firsts]] = objects
    return verdicts, confused_with
