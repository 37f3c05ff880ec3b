"""Turns an image's annotations into the tensors that a model trains on."""

import itertools

import numpy as np
import torch
from torch import Tensor

from ..detector import Detector
from ..head import RoIHead
from ..head.branches.keypoint import VISIBLE
from ..head.targets import HAS_MASKS
from ..models.spec import ModelSpec
from ..structures.annotation import Annotation
from ..structures.dataset import Sample
from ..structures.kinds import BOXES, ORIENTED_BOXES, POINTS
from ..structures.masks import CroppedMask
from ..structures.metadata import Size
from .fields import FieldTargets
from .masks import resize_mask

Target = dict[str, Tensor]
_MIN_BOX_SIDE = 0.01  # pixels. Rounding can leave a sliver with no size


class TargetMaker:
    """Makes the targets of one model.

    Attributes:
        labels: the class index for each class name.
        fields: makes the targets of attributes and of custom branches.
        kinds: for each key of a target that holds geometry, the name of the kind that says how to flip it.
        packs_masks: whether the model gets packed masks. A subclass may read its targets, so it gets whole ones.
    """

    def __init__(self, model: Detector, spec: ModelSpec, fields: FieldTargets | None = None) -> None:
        first_label = 0 if model.roi_heads.background_last else 1
        self.labels = {name: label for label, name in enumerate(spec.class_names, start=first_label)}
        self.masks = spec.masks
        self.packs_masks = type(model) is Detector and type(model.roi_heads) is RoIHead
        self.keypoints = spec.keypoints
        self.visible_flag = spec.visible_flag
        self.oriented = spec.oriented
        # detectron2 puts a keypoint at the centre of COCO's pixel.
        self.keypoint_offset = 0.5 if model.transform.rounding == "detectron2" else 0.0
        self.fields = fields or FieldTargets()
        self.kinds = {
            "boxes": "oriented" if spec.oriented else "boxes",
            "ignore_boxes": "boxes",
            "keypoints": "points",
            **self.fields.kinds,
        }

    def __call__(self, sample: Sample, size: Size) -> tuple[Target, list[CroppedMask]]:
        """Returns the target for the image when it is resized to `size`, and apart from it any masks."""
        objects = []
        ignored = []
        for annotation in sample.annotations:
            if annotation.reason_not_trained(sample.size) is None:
                objects.append(annotation)
            elif annotation.has_size:
                ignored.append(annotation)
        x_scale = size[1] / sample.size[1]
        y_scale = size[0] / sample.size[0]

        if self.oriented:
            boxes = torch.tensor([item.oriented_box for item in objects], dtype=torch.float32).view(-1, 5)
            boxes = ORIENTED_BOXES.scale(boxes, x_scale, y_scale)
            box_sides = boxes[:, 2:4]
        else:
            boxes = BOXES.scale(_clipped_boxes(objects, sample.size), x_scale, y_scale)
            box_sides = boxes[:, 2:] - boxes[:, :2]
        labels = torch.tensor([self.labels[item.class_name] for item in objects], dtype=torch.int64)
        target = {"boxes": boxes, "labels": labels}
        if self.masks:
            target[HAS_MASKS] = torch.tensor([item.segmentation is not None for item in objects], dtype=torch.bool)
        if self.keypoints:
            keypoints = POINTS.shift(self._keypoints_of(objects), self.keypoint_offset, self.keypoint_offset)
            target["keypoints"] = POINTS.scale(keypoints, x_scale, y_scale)
        target |= self.fields(objects, x_scale, y_scale)

        has_size = (box_sides > _MIN_BOX_SIDE).all(1)
        target = {key: values[has_size] for key, values in target.items()}
        target["ignore_boxes"] = BOXES.scale(_clipped_boxes(ignored, sample.size), x_scale, y_scale)
        masks = []
        if self.masks:
            for item in itertools.compress(objects, has_size.tolist()):
                masks.append(_resized_mask(item, sample.size, size))
        return target, masks

    def _keypoints_of(self, objects: list[Annotation]) -> Tensor:
        """Returns [N, K, 3]: x, y and COCO's flag. An object with no keypoints gets zeros, which add no loss."""
        unlabelled = [0.0] * (3 * self.keypoints)
        rows = [item.keypoints if item.has_labelled_keypoints else unlabelled for item in objects]
        keypoints = torch.tensor(rows, dtype=torch.float32).view(-1, self.keypoints, 3)
        flags = keypoints[:, :, 2]
        flags[flags >= self.visible_flag] = VISIBLE
        return keypoints


def _clipped_boxes(annotations: list[Annotation], image_size: Size) -> Tensor:
    height, width = image_size
    boxes = torch.tensor([annotation.box for annotation in annotations], dtype=torch.float32).view(-1, 4)
    return boxes.clamp(min=0).minimum(torch.tensor([width, height, width, height]))


def _resized_mask(annotation: Annotation, image_size: Size, size: Size) -> CroppedMask:
    if annotation.segmentation is None:  # an empty mask holds the object's row
        return CroppedMask(np.zeros((0, 0), bool), 0, 0)
    mask_size = annotation.segmentation["size"] if isinstance(annotation.segmentation, dict) else image_size
    return resize_mask(annotation.to_cropped_mask(image_size), mask_size, size)
