"""How `roihead train` made a model and adapted it to its data. Its checkpoints store this. No torch."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from .._files import PathLike
from ..structures.attributes import Attribute
from ..structures.training_record import TrainingRecord

SPEC_KEY = "roihead_plan"  # the key under which a checkpoint stores its `ModelSpec`


@dataclass(frozen=True)
class ModelSpec:
    """How a run's model was built and adapted. Checkpoints store these fields by name, so the names cannot change."""

    source: str  # the MODEL that it started from
    class_names: list[str]  # the background is not listed
    masks: bool
    keypoints: int  # how many each object has, or 0
    aspect_ratios: list[float]  # the aspect ratios of a timm model's anchors
    detections: int  # the model's limit on detections is raised to this. Only `lowers_detections` lowers it
    size: tuple[int, int] | None  # the shorter side and the limit on the longer one, or None to keep the model's
    anchor: float | None  # the side of the smallest anchor. Other anchors and the poolers' levels scale with it
    config: str | None = None  # the config as JSON, if the source is a config
    tile: int | None = None
    bands: list[int] | None = None
    value_range: list[float] | None = None
    mean: list[float] | None = None  # each channel's mean, if the model has bands or a range
    std: list[float] | None = None
    oriented: bool = False
    # The long side over the short side of an oriented model's rotated anchors. Without them its anchors are upright.
    anchor_elongations: list[float] | None = None
    trained_on: TrainingRecord | None = None
    nms_across_classes: bool | None = None  # None keeps the model's
    class_thresholds: list[float] | None = None  # for each of `class_names`, from the best weights' validation
    skeleton: list[list[int]] | None = None  # the pairs of keypoints that the labels join, counted from 0
    keypoint_names: list[str] | None = None
    keypoint_visibility: bool = False  # whether the model predicts which keypoints can be seen
    visible_flag: float = 2  # a keypoint of the labels is visible if its third number is at least this
    max_objects: int | None = None  # in the fullest training image or tile
    lowers_detections: bool = False  # whether the limit is exactly `detections`, as for keypoints
    frozen_branches: list[str] | None = None  # "masks" or "keypoints", if the model has them and the labels do not
    classes_without_masks: list[str] | None = None  # they never trained on a mask, and borrow the others' weights
    attributes: list[Attribute] | None = None  # the fields of the labels that the model learns

    @classmethod
    def stored_in(cls, contents: Mapping[str, Any], path: PathLike) -> "ModelSpec | None":
        """Returns the spec among a checkpoint's contents, or None if `roihead train` did not write it."""
        if SPEC_KEY not in contents:
            return None
        try:
            return msgspec.convert(contents[SPEC_KEY], cls)
        except msgspec.ValidationError as error:
            raise ValueError(f"{path} does not describe its model: {error}") from error

    def without_digests(self) -> "ModelSpec":
        """Returns a copy for people to read, without the digests of the training images."""
        return dataclasses.replace(self, trained_on=self.trained_on and self.trained_on.without_digests())

    def thresholds_by_label(self, background_last: bool) -> list[float] | None:
        """Returns the classes' thresholds, with 1 for the background."""
        if self.class_thresholds is None:
            return None
        return [*self.class_thresholds, 1.0] if background_last else [1.0, *self.class_thresholds]

    def names_by_label(self, background_last: bool) -> list[str]:
        return [*self.class_names, "background"] if background_last else ["background", *self.class_names]
