"""Checks a list of target dicts, and pads it into tensors."""

from typing import NamedTuple

import torch
from torch import Tensor


class GroundTruth(NamedTuple):
    """A batch's objects, padded."""

    boxes: Tensor  # [B, G, 4], with G at least 1
    labels: Tensor  # [B, G] int64
    count: Tensor  # type: ignore[assignment]  # [B]


def require(target: dict[str, Tensor], key: str, image: int) -> Tensor:
    if key not in target:
        raise ValueError(f"the target of image {image} has no '{key}'")
    return target[key]


def check_shapes(targets: list[dict[str, Tensor]], images: int, width: int) -> None:
    """What can be checked without reading a value."""
    if len(targets) != images:
        raise ValueError(f"got {images} images but {len(targets)} targets")
    for image, target in enumerate(targets):
        boxes, labels = require(target, "boxes", image), require(target, "labels", image)
        if "ignore_boxes" in target and target["ignore_boxes"].numel() > 0:
            shape = list(target["ignore_boxes"].shape)
            if shape[1:] != [4]:
                raise ValueError(f"the ignore_boxes of image {image} must have shape [M, 4], but have {shape}")
        if boxes.numel() == 0 and labels.numel() == 0:  # whatever their shapes and dtypes: torch.tensor([]) will do
            continue
        if boxes.dim() != 2 or boxes.size(1) != width:
            raise ValueError(f"the boxes of image {image} must have shape [N, {width}], but have {list(boxes.shape)}")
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


def check_kind(targets: list[dict[str, Tensor]], key: str, kind: str) -> None:
    """`kind` is one of branch.KINDS."""
    check_per_object(targets, key, [-1, -1] if kind == "masks" else None)
    first: list[int] = []
    for image, target in enumerate(targets):
        if target["labels"].numel() == 0 or kind == "masks":
            continue
        shape = list(target[key].shape)
        if kind != "values" and (len(shape) < 2 or (shape[-1] != 4 if kind == "boxes" else shape[-1] < 2)):
            ending = "4" if kind == "boxes" else "2 or more"
            raise ValueError(f"the '{key}' of image {image} are {kind}, so their shape {shape} must end in {ending}")
        if len(first) > 0 and shape[1:] != first[1:]:
            raise ValueError(
                f"the '{key}' of image {image} have shape {shape}, and those of an earlier one {first}. If they are "
                "masks, say so in the `targets` of a roihead.head.Branch"
            )
        first = shape


def is_padded(targets: list[dict[str, Tensor]]) -> bool:
    """Whether they are one dict for the whole batch, as `RoIHead.pad` makes it."""
    return len(targets) == 1 and "count" in targets[0] and "boxes" in targets[0] and targets[0]["boxes"].dim() == 3


def pad_targets(targets: list[dict[str, Tensor]], device: torch.device, width: int = 4) -> GroundTruth:
    if is_padded(targets):
        padded = targets[0]
        return GroundTruth(padded["boxes"].detach().float(), require(padded, "labels", 0).long(), padded["count"])
    counts = [target["labels"].numel() for target in targets]
    boxes = torch.zeros(len(targets), max(max(counts), 1), width, device=device)
    labels = torch.zeros(boxes.shape[:2], dtype=torch.int64, device=device)
    for image, target in enumerate(targets):
        if counts[image] > 0:
            boxes[image, : counts[image]] = target["boxes"].detach()
            labels[image, : counts[image]] = target["labels"]
    return GroundTruth(boxes, labels, torch.tensor(counts, device=device))


def ignored_regions(targets: list[dict[str, Tensor]], device: torch.device) -> Tensor | None:
    """[B, M, 4], padded with boxes of no size. None if there are none."""
    if is_padded(targets):
        return targets[0].get("ignore_boxes")
    counts = [target["ignore_boxes"].numel() // 4 if "ignore_boxes" in target else 0 for target in targets]
    if max(counts) == 0:
        return None
    regions = torch.zeros(len(targets), max(counts), 4, device=device)
    for image, target in enumerate(targets):
        if counts[image] > 0:
            regions[image, : counts[image]] = target["ignore_boxes"].detach()
    return regions


def all_boxes(targets: list[dict[str, Tensor]], width: int) -> Tensor:
    return torch.cat([target["boxes"].reshape(-1, width).float() for target in targets])


def check_values(
    targets: list[dict[str, Tensor]], boxes: Tensor, has_size: Tensor, first_label: int, last_label: int
) -> None:
    """`boxes` are `all_boxes`. It costs one sync for the whole batch, unless something is wrong."""
    labels = torch.cat([target["labels"].reshape(-1).long() for target in targets])
    bad_box = ~(boxes.isfinite().all(1) & has_size)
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
        need = "finite x1 < x2 and y1 < y2" if len(corners) == 4 else "finite numbers, and a width and a height"
        raise ValueError(f"object {index} of image {image} has the box {corners}. It needs {need}")
    raise ValueError(
        f"object {index} of image {image} has the label {int(labels[row])}. "
        f"Labels run from {first_label} to {last_label}, since num_classes includes the background"
    )
