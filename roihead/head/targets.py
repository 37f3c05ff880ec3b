"""Checks a list of target dicts, and pads it into tensors."""

from typing import NamedTuple

import torch
from torch import Tensor


class GroundTruth(NamedTuple):
    boxes: Tensor  # [B, G, 4], with G at least 1
    labels: Tensor  # [B, G] int64
    count: Tensor  # type: ignore[assignment]  # [B]


def require(target: dict[str, Tensor], key: str, image: int) -> Tensor:
    if key not in target:
        raise ValueError(f"the target of image {image} has no '{key}'")
    return target[key]


def check_shapes(targets: list[dict[str, Tensor]], images: int) -> None:
    """What can be checked without reading a value."""
    if len(targets) != images:
        raise ValueError(f"got {images} images but {len(targets)} targets")
    for image, target in enumerate(targets):
        boxes, labels = require(target, "boxes", image), require(target, "labels", image)
        if boxes.numel() == 0 and labels.numel() == 0:  # whatever their shapes and dtypes: torch.tensor([]) will do
            continue
        if boxes.dim() != 2 or boxes.size(1) != 4:
            raise ValueError(f"the boxes of image {image} must have shape [N, 4], but have {list(boxes.shape)}")
        if labels.dim() != 1 or labels.size(0) != boxes.size(0):
            raise ValueError(f"image {image} has {boxes.size(0)} boxes, but labels of shape {list(labels.shape)}")
        if labels.is_floating_point():
            raise ValueError(f"the labels of image {image} must be integers, but are floats")


def check_per_object(targets: list[dict[str, Tensor]], key: str, shape: list[int] | None = None) -> None:
    """An image with objects has a row of `key` for each, of `shape` if that is given. There -1 is any size."""
    for image, target in enumerate(targets):
        objects = target["labels"].numel()
        if objects == 0:
            continue
        actual = list(require(target, key, image).shape)
        if len(actual) == 0 or actual[0] != objects:
            raise ValueError(f"image {image} has {objects} boxes, but '{key}' of shape {actual}")
        if shape is not None:
            fits = len(actual) == len(shape) + 1
            for axis, size in enumerate(shape):
                fits = fits and size in [-1, actual[axis + 1]]
            if not fits:
                wanted = ", ".join([str(size) if size >= 0 else "_" for size in shape])
                raise ValueError(f"the '{key}' of image {image} must have shape [N, {wanted}], but have {actual}")


def pad_targets(targets: list[dict[str, Tensor]], device: torch.device) -> GroundTruth:
    counts = [target["labels"].numel() for target in targets]
    boxes = torch.zeros(len(targets), max(max(counts), 1), 4, device=device)
    labels = torch.zeros(boxes.shape[:2], dtype=torch.int64, device=device)
    for image, target in enumerate(targets):
        if counts[image] > 0:
            boxes[image, : counts[image]] = target["boxes"].detach()
            labels[image, : counts[image]] = target["labels"]
    return GroundTruth(boxes, labels, torch.tensor(counts, device=device))


def check_values(targets: list[dict[str, Tensor]], first_label: int, last_label: int) -> None:
    """Costs one sync for the whole batch, unless something is wrong."""
    boxes = torch.cat([target["boxes"].reshape(-1, 4).float() for target in targets])
    labels = torch.cat([target["labels"].reshape(-1).long() for target in targets])
    bad_box = ~(boxes.isfinite().all(1) & (boxes[:, 2:] > boxes[:, :2]).all(1))
    bad = bad_box | (labels < first_label) | (labels > last_label)
    if not bool(bad.any()):
        return
    row = int(bad.nonzero()[0])
    image, index = 0, row
    while index >= targets[image]["labels"].numel():
        index -= targets[image]["labels"].numel()
        image += 1
    if bool(bad_box[row]):
        corners: list[float] = boxes[row].tolist()
        raise ValueError(f"object {index} of image {image} has the box {corners}. It needs finite x1 < x2 and y1 < y2")
    raise ValueError(
        f"object {index} of image {image} has the label {int(labels[row])}. "
        f"Labels run from {first_label} to {last_label}, since num_classes includes the background"
    )
