"""Tells whether two files label an image alike, as a file and its converted copy do."""

import bisect
from collections.abc import Sequence

from ...structures.annotation import Annotation

_TOLERANCE = 1.5  # pixels: a converter may round, and may count pixels from 1


def agree(first: Sequence[Annotation], second: Sequence[Annotation]) -> bool:
    """Tells whether the objects are the same. A copy may have lost its ignored objects, or only their marks."""
    if _pair_up(first, second):
        return True
    return _pair_up([item for item in first if not item.is_crowd], [item for item in second if not item.is_crowd])


def detail(annotations: Sequence[Annotation]) -> tuple[int, int]:
    """Returns a key by which the fullest of several readings that agree is the greatest."""
    ignored = sum(item.is_crowd for item in annotations)
    parts = sum(bool(item.segmentation) + bool(item.keypoints) + bool(item.oriented_box) for item in annotations)
    return parts, ignored


def with_marks_of(annotations: Sequence[Annotation], others: Sequence[Annotation]) -> list[Annotation]:
    """Returns the annotations, with whatever a reading that agrees marks as ignored."""
    marked = list(annotations)
    for other in others:
        if other.is_crowd:
            same = [index for index, item in enumerate(marked) if _is_same(item, other)]
            if not same:
                marked.append(other)
            elif not any(marked[index].is_crowd for index in same):
                marked[same[0]] = marked[same[0]]._replace(is_crowd=True)
    return marked


def with_fields_of(annotations: Sequence[Annotation], others: Sequence[Annotation]) -> list[Annotation]:
    """Returns the annotations, with the fields that only a reading which agrees has."""
    with_fields = sorted((other for other in others if other.attributes), key=_left)
    if not with_fields:
        return list(annotations)
    joined = []
    for annotation in annotations:
        start = bisect.bisect_left(with_fields, _left(annotation) - _TOLERANCE, key=_left)
        end = bisect.bisect_right(with_fields, _left(annotation) + _TOLERANCE, key=_left)
        same = next((other for other in with_fields[start:end] if _is_same(annotation, other)), None)
        if same and same.attributes:
            annotation = annotation._replace(attributes={**same.attributes, **(annotation.attributes or {})})
        joined.append(annotation)
    return joined


def _pair_up(first: Sequence[Annotation], second: Sequence[Annotation]) -> bool:
    if len(first) != len(second):
        return False
    if all(map(_is_same, first, second)):
        return True
    unpaired = sorted(second, key=_left)
    for annotation in sorted(first, key=_left):
        end = bisect.bisect_right(unpaired, _left(annotation) + _TOLERANCE, key=_left)
        index = next((index for index in range(end) if _is_same(annotation, unpaired[index])), None)
        if index is None:
            return False
        del unpaired[index]
    return True


def _left(annotation: Annotation) -> float:
    return annotation.box[0]


def _is_same(first: Annotation, second: Annotation) -> bool:
    if first.class_name != second.class_name or not _are_close(first.box, second.box):
        return False
    if first.oriented_box and second.oriented_box and not _are_close(first.oriented_box, second.oriented_box):
        return False
    return not (first.keypoints and second.keypoints) or _are_close(first.keypoints, second.keypoints)


def _are_close(first: Sequence[float], second: Sequence[float]) -> bool:
    return len(first) == len(second) and all(abs(a - b) <= _TOLERANCE for a, b in zip(first, second, strict=True))
