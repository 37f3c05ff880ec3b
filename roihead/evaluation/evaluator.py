"""Scores a model's detections against a data set, for `train`, `eval` and `verify`."""

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..data.categories import ClassMap, fold_name, match_categories
from ..data.labels import label_images
from ..structures.annotation import Annotation, labelled_iou_types
from ..structures.dataset import Category, Dataset, Sample, annotations_of
from ..structures.detections import Detections
from ..structures.metadata import Metadata
from .matching import ignore_classes, match_image
from .metrics import ImageMatches, Metrics

_DETECTRON2_KEYPOINT_OFFSET = 0.5  # detectron2 puts a keypoint at the centre of COCO's pixel
# The model's output that each of COCO's IoU types scores.
_SCORED_OUTPUTS = {"bbox": "boxes", "segm": "masks", "keypoints": "keypoints"}


class MatchedImage(NamedTuple):
    """One image's annotations and detections as they were compared, in the order of the rows of its matches."""

    sample: Sample
    detections: Detections
    matches: ImageMatches
    is_oriented: bool


class Evaluator:
    """Matches each image's detections with its annotations at once, so that no masks stay in memory.

    Args:
        class_names: the data set's class for each of the model's labels. Detections of other labels are left out.
        iou_types: what to score, of "bbox", "segm" and "keypoints".
        oriented: matches boxes by rotated IoU with the objects' oriented boxes.
        keypoint_offset: by how many pixels the model's keypoints lie past COCO's, in x and in y.
        unlabelled_classes: by IoU type, the classes whose detections are neither right nor wrong.

    Attributes:
        matches: each image's matches, in the order in which the images were added.
    """

    def __init__(
        self,
        class_names: Mapping[int, str],
        iou_types: Sequence[str] = ("bbox",),
        oriented: bool = False,
        keypoint_offset: float = 0,
        unlabelled_classes: Mapping[str, Collection[str]] | None = None,
    ) -> None:
        self.class_names = class_names
        self.iou_types = iou_types
        self.oriented = oriented
        self.keypoint_offset = keypoint_offset
        self.unlabelled_classes = unlabelled_classes or {}
        self.matches: list[ImageMatches] = []

    @classmethod
    def for_model(
        cls,
        metadata: Metadata,
        outputs: Collection[str],
        samples: Sequence[Sample],
        class_names: Mapping[int, str],
        oriented: bool = False,
    ) -> "Evaluator":
        """Returns an evaluator for each IoU type that the samples are annotated for and that the model predicts.

        `outputs` are the names of the model's outputs. An oriented model is always scored by rotated IoU, on boxes
        only.
        """
        oriented = oriented or metadata.oriented
        labelled = ["bbox"] if oriented else labelled_iou_types(annotations_of(samples), min_masks=1)
        iou_types = [iou_type for iou_type in labelled if _SCORED_OUTPUTS[iou_type] in outputs]
        keypoint_offset = _DETECTRON2_KEYPOINT_OFFSET if metadata.is_detectron2 else 0
        return cls(class_names, iou_types, oriented, keypoint_offset, _unlabelled_classes(annotations_of(samples)))

    def add(self, sample: Sample, detections: Detections) -> MatchedImage:
        """Matches one image's detections with its annotations. Masks must be in the form "rle"."""
        matched = self.match(sample, detections)
        self.matches.append(matched.matches)
        return matched

    def match(self, sample: Sample, detections: Detections) -> MatchedImage:
        """Matches one image as `add` does, but keeps nothing."""
        if self.oriented:
            sample = sample.to_oriented()
        labels = detections.labels.tolist()
        order = np.argsort(-detections.scores, kind="stable").tolist()
        rows = [row for row in order if labels[row] in self.class_names]
        names = [self.class_names[labels[row]] for row in rows]
        detections = detections[rows]
        if self.keypoint_offset and "keypoints" in detections:
            offset = np.array([self.keypoint_offset, self.keypoint_offset, 0], np.float32)
            detections = detections.with_columns({"keypoints": detections.keypoints - offset})
        matches = {
            iou_type: match_image(sample, detections, names, iou_type, self.oriented) for iou_type in self.iou_types
        }
        for iou_type in matches.keys() & self.unlabelled_classes.keys():
            matches[iou_type] = ignore_classes(matches[iou_type], self.unlabelled_classes[iou_type])
        return MatchedImage(sample, detections, matches, self.oriented)

    def metrics(self) -> Metrics:
        return Metrics(self.matches)


def _unlabelled_classes(annotations: Iterable[Annotation]) -> dict[str, set[str]]:
    """Returns the classes that have objects but no masks, and those that have no keypoints, by IoU type."""
    objects = [item for item in annotations if not item.is_crowd]
    names = {item.class_name for item in objects}
    return {
        "segm": names - {item.class_name for item in objects if item.segmentation is not None},
        "keypoints": names - {item.class_name for item in objects if item.has_labelled_keypoints},
    }


def match_classes(dataset: Dataset, metadata: Metadata, class_map: ClassMap | None = None) -> dict[int, str]:
    """Returns the data set's class name for each class index (label) of the model, by `match_categories`."""
    used_names = dataset.class_names()
    model_names = [fold_name(name) for name in metadata.class_names or ()]
    pairs = class_map if isinstance(class_map, Mapping) else {}
    known_names = {*model_names, *(fold_name(name) for name in pairs.values() if name)}
    shares_a_name = any(fold_name(name) in known_names for name in used_names)
    is_by_name = class_map != "order" and (shares_a_name or bool(pairs))

    # Usually only the classes that have objects count. The model may also have labels for declared classes that have
    # no objects here, which shows in their names or in their number (with the background).
    declared = dataset.declared_categories()
    ids = {name: id for id, name in declared}
    categories = [Category(ids.get(name, number), name) for number, name in enumerate(used_names, start=1)]
    if is_by_name:
        unused = [category for category in declared if category.name not in used_names]
        categories = [category for category in unused if fold_name(category.name) in known_names] + categories
    elif declared and len(used_names) + 1 != metadata.num_classes:
        categories = declared
    if used_names == [label_images.CLASS_NAME] and not shares_a_name and (metadata.num_classes or 0) > 2:
        label = 1 if metadata.background == 0 else 0
        example = metadata.class_names[label] if metadata.class_names else label
        raise ValueError(
            f"the objects of {dataset.source} have no classes, but the model has several. Name those that count, as in "
            f"--class-map '{example}={label_images.CLASS_NAME},...'"
        )
    matched = match_categories(
        categories, dataset.source, metadata.num_classes, metadata.background, metadata.class_names, class_map
    )
    class_names = {label: category.name for label, category in matched.items()}

    agree = bool(model_names) and all(model_names[label] == fold_name(name) for label, name in class_names.items())
    if not class_map and not agree and len(class_names) > 1:
        listed = ", ".join(f"{metadata.name_of(label)} is {name}" for label, name in class_names.items())
        # `stacklevel=3` points at the code that called `evaluate`.
        warnings.warn(f"one side has no class names, so they are matched by their order: {listed}", stacklevel=3)
    return class_names
