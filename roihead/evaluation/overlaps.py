"""Finds the pairs of a detection and an annotation that overlap, without comparing each with each."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pycocotools.mask
from numpy.typing import NDArray

from .. import rotated
from ..structures.annotation import Annotation
from ..structures.detections import Detections
from ..structures.kinds import BOXES
from ..structures.masks import MAX_RUN_LENGTH, CroppedMask, decode_rle
from ..structures.metadata import Size

MIN_IOU = 0.1  # below this a detection has nothing to do with an object, and is not even badly placed
# COCO's sigmas for the 17 keypoints of a person. A larger sigma tolerates a larger error.
_PERSON_SIGMAS = np.array([26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89]) / 1000
_MAX_PAIRS = 1 << 14  # a group with no more pairs than this is compared whole

Indices = NDArray[np.intp]


class Overlaps(NamedTuple):
    """The pairs with an IoU of at least `MIN_IOU`, in no order."""

    rows: Indices  # of the detections
    columns: Indices  # of the annotations
    ious: NDArray[Any]

    def select(self, pairs: NDArray[Any]) -> "Overlaps":
        """Returns the pairs that a mask or indices pick."""
        return Overlaps(self.rows[pairs], self.columns[pairs], self.ious[pairs])


def find_overlaps(
    detections: Detections,
    annotations: Sequence[Annotation],
    is_crowd: Sequence[bool],
    image_size: Size,
    iou_type: str,
    oriented: bool,
) -> Overlaps:
    """Compares by one of COCO's IoU types. For keypoints, the "IoU" is the object keypoint similarity."""
    no_overlaps = Overlaps(np.zeros(0, np.intp), np.zeros(0, np.intp), np.zeros(0))
    if not annotations or len(detections) == 0:
        return no_overlaps
    shapes: _Shapes
    if iou_type == "keypoints":
        shapes = _Keypoints(detections, annotations)
    elif iou_type == "segm" and math.prod(image_size) > MAX_RUN_LENGTH:
        shapes = _CroppedMasks(detections, annotations, image_size)
    elif iou_type == "segm":
        shapes = _RunLengths(detections, annotations, image_size)
    elif oriented:
        shapes = _OrientedBoxes(detections, annotations)
    else:
        shapes = _Boxes(detections, annotations)

    crowds = np.array(is_crowd, bool)
    rows = np.arange(len(detections))
    columns = np.arange(len(annotations))
    is_small = len(rows) * len(columns) <= _MAX_PAIRS
    parts = [no_overlaps]
    for group_rows, group_columns in [(rows, columns)] if is_small else _groups(*shapes.extents(), rows, columns):
        ious = np.asarray(shapes.iou(group_rows, group_columns, crowds[group_columns].tolist()))
        i, j = np.nonzero(ious >= MIN_IOU)
        parts.append(Overlaps(group_rows[i], group_columns[j], ious[i, j]))
    return Overlaps(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))


def _groups(
    predicted: NDArray[Any], true: NDArray[Any], rows: Indices, columns: Indices
) -> Iterator[tuple[Indices, Indices]]:
    """Yields groups of nearby detections, each with the annotations that reach into it.

    As in a k-d tree, the detections are halved along their longer extent until a group has few pairs.
    """
    start = np.fmin.reduce(predicted[rows, :2])  # these skip NaN
    end = np.fmax.reduce(predicted[rows, 2:])
    columns = columns[((true[columns, :2] <= end) & (true[columns, 2:] >= start)).all(1)]
    if len(columns) == 0:
        return
    if len(rows) == 1 or len(rows) * len(columns) <= _MAX_PAIRS:
        yield rows, columns
        return
    axis = int(np.argmax(end - start))
    order = np.argsort(predicted[rows, axis] + predicted[rows, axis + 2])
    for half in np.array_split(rows[order], 2):
        yield from _groups(predicted, true, half, columns)


class _Shapes(ABC):
    """The detections and the annotations in the form in which one IoU type compares them."""

    @abstractmethod
    def extents(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """Returns an upright box for each detection and each annotation. Two can match only if their boxes touch."""

    @abstractmethod
    def iou(self, rows: Indices, columns: Indices, is_crowd: list[bool]) -> Any:
        """Returns the IoU [rows, columns] of some detections with some annotations."""


class _Boxes(_Shapes):
    def __init__(self, detections: Detections, annotations: Sequence[Annotation]) -> None:
        self._predicted = np.asarray(BOXES.to_xywh(detections.boxes), float)
        self._true = BOXES.to_xywh(np.array([annotation.box for annotation in annotations], float))

    def extents(self) -> tuple[NDArray[Any], NDArray[Any]]:
        return _from_xywh(self._predicted), _from_xywh(self._true)

    def iou(self, rows: Indices, columns: Indices, is_crowd: list[bool]) -> Any:
        return pycocotools.mask.iou(self._predicted[rows], self._true[columns], is_crowd)


class _OrientedBoxes(_Shapes):
    def __init__(self, detections: Detections, annotations: Sequence[Annotation]) -> None:
        self._predicted = detections.box_kind.to_oriented(detections.boxes)
        self._true = np.array([annotation.oriented_box for annotation in annotations], float)

    def extents(self) -> tuple[NDArray[Any], NDArray[Any]]:
        return rotated.enclosing_boxes(self._predicted), rotated.enclosing_boxes(self._true)

    def iou(self, rows: Indices, columns: Indices, is_crowd: list[bool]) -> Any:
        return rotated.box_iou(self._predicted[rows], self._true[columns], is_crowd)


class _RunLengths(_Shapes):
    def __init__(self, detections: Detections, annotations: Sequence[Annotation], image_size: Size) -> None:
        self._predicted = detections.masks
        self._true = [annotation.to_rle(image_size) for annotation in annotations]

    def extents(self) -> tuple[NDArray[Any], NDArray[Any]]:
        predicted = [pycocotools.mask.toBbox(rle) for rle in self._predicted]
        true = [pycocotools.mask.toBbox(rle) for rle in self._true]
        return _from_xywh(predicted), _from_xywh(true)

    def iou(self, rows: Indices, columns: Indices, is_crowd: list[bool]) -> Any:
        predicted = [self._predicted[row] for row in rows]
        return pycocotools.mask.iou(predicted, [self._true[column] for column in columns], is_crowd)


class _CroppedMasks(_Shapes):
    """Gives what `_RunLengths` would, for an image of more pixels than pycocotools can count."""

    def __init__(self, detections: Detections, annotations: Sequence[Annotation], image_size: Size) -> None:
        self._predicted = detections.masks
        self._true = [annotation.to_cropped_mask(image_size) for annotation in annotations]

    def extents(self) -> tuple[NDArray[Any], NDArray[Any]]:
        predicted = [_xywh_of(decode_rle(rle)) for rle in self._predicted]
        return _from_xywh(predicted), _from_xywh([_xywh_of(mask) for mask in self._true])

    def iou(self, rows: Indices, columns: Indices, is_crowd: list[bool]) -> Any:
        predicted = [decode_rle(self._predicted[row]) for row in rows]
        true = [self._true[column] for column in columns]
        # Two masks can overlap only if their boxes do. So start from the boxes' IoUs, and replace each IoU that is not
        # 0 with the masks' IoU.
        ious = pycocotools.mask.iou(list(map(_xywh_of, predicted)), list(map(_xywh_of, true)), is_crowd)
        for row, column in np.argwhere(ious):
            first, second = predicted[row], true[column]
            intersection = np.logical_and(*first.overlapping_views(second.pixels, second.top, second.left)).sum()
            area = first.pixels.sum()
            union = area + second.pixels.sum() - intersection
            ious[row, column] = intersection / (area if is_crowd[column] else union)
        return ious


class _Keypoints(_Shapes):
    """Compares by COCO's object keypoint similarity.

    COCO defines sigmas only for the 17 keypoints of a person. If the model has another number of keypoints, every
    keypoint gets the mean of those sigmas.
    """

    def __init__(self, detections: Detections, annotations: Sequence[Annotation]) -> None:
        self._predicted = detections.keypoints[:, :, :2].astype(float)
        count = self._predicted.shape[1]
        self._true = np.zeros((len(annotations), count, 3))
        for index, annotation in enumerate(annotations):
            if annotation.keypoints:
                if len(annotation.keypoints) != 3 * count:
                    raise ValueError(
                        f"the model has {count} keypoints, and the labels {len(annotation.keypoints) // 3}"
                    )
                self._true[index] = np.reshape(annotation.keypoints, (-1, 3))
        boxes = np.array([annotation.box for annotation in annotations], float)
        box_sizes = boxes[:, 2:] - boxes[:, :2]
        # For an object with no labelled keypoint, each point's distance to this region counts.
        self._regions = boxes + np.hstack([-box_sizes, box_sizes])
        stated_areas = np.array([annotation.area for annotation in annotations], float)
        areas = np.where(stated_areas > 0, stated_areas, box_sizes.prod(1))
        sigmas = _PERSON_SIGMAS if count == len(_PERSON_SIGMAS) else np.full(count, _PERSON_SIGMAS.mean())
        # As in pycocotools, a keypoint's similarity is a Gaussian of its distance, with a variance of
        # (2 * sigma) ** 2 times the object's area. `np.spacing(1)` avoids a division by 0.
        self._variances = (2 * sigmas) ** 2 * (areas[:, None] + np.spacing(1))

    def extents(self) -> tuple[NDArray[Any], NDArray[Any]]:
        predicted = np.hstack([self._predicted.min(1), self._predicted.max(1)])
        is_labelled = self._true[:, :, 2:] > 0
        points = self._true[:, :, :2]
        starts = points.min(1, where=is_labelled, initial=np.inf)
        ends = points.max(1, where=is_labelled, initial=-np.inf)
        hulls = np.where(is_labelled.any(1), np.hstack([starts, ends]), self._regions)
        # The mean similarity reaches `MIN_IOU` only if some keypoint's does, and that one lies within this distance.
        reach = np.sqrt(-2 * math.log(MIN_IOU) * np.abs(self._variances).max(1, keepdims=True)) + 1
        return predicted, hulls + reach * [-1, -1, 1, 1]

    def iou(self, rows: Indices, columns: Indices, is_crowd: list[bool]) -> Any:
        points = self._predicted[rows]
        similarities = []
        for column in columns:
            is_labelled = self._true[column, :, 2] > 0
            if is_labelled.any():
                offsets = points - self._true[column, :, :2]
            else:
                offsets = points - points.clip(self._regions[column, :2], self._regions[column, 2:])
                is_labelled[:] = True
            errors = np.square(offsets).sum(2) / (2 * self._variances[column])
            similarities.append(np.exp(-errors[:, is_labelled]).mean(1))
        return np.column_stack(similarities)


def _xywh_of(mask: CroppedMask) -> list[int]:
    return [mask.left, mask.top, mask.pixels.shape[1], mask.pixels.shape[0]]


def _from_xywh(boxes: Any) -> NDArray[Any]:
    xywh = np.asarray(boxes, float)
    return np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]])
