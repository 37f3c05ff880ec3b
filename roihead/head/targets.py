"""Checks a list of target dicts, and pads its boxes and labels into tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from .packed_masks import cells_key, is_packed

HAS_MASKS = "has_masks"  # the optional key that says which objects have a mask. A script must spell it out


class GroundTruth(NamedTuple):
    """A batch's objects, padded."""

    boxes: Tensor  # [B, G, 4], with G at least 1
    labels: Tensor  # [B, G] int64
    count: Tensor  # type: ignore[assignment]  # [B]


def require(target: dict[str, Tensor], key: str, image: int) -> Tensor:
    """Returns `target[key]`, or raises an error that names the image."""
    if key not in target:
        raise ValueError(f"the target of image {image} has no '{key}'")
    return target[key]


def check_shapes(targets: list[dict[str, Tensor]], num_images: int, box_width: int) -> None:
    """Checks the shapes of the boxes, the labels and the regions to ignore. It reads no value."""
    if len(targets) != num_images:
        raise ValueError(f"got {num_images} images but {len(targets)} targets")
    for image, target in enumerate(targets):
        boxes = require(target, "boxes", image)
        labels = require(target, "labels", image)
        if "ignore_boxes" in target and target["ignore_boxes"].numel() > 0:
            shape = list(target["ignore_boxes"].shape)
            if shape[1:] != [4]:
                raise ValueError(f"the ignore_boxes of image {image} must have shape [M, 4], but have {shape}")
        if boxes.numel() == 0 and labels.numel() == 0:  # whatever their shapes and dtypes: torch.tensor([]) will do
            continue
        if boxes.dim() != 2 or boxes.size(1) != box_width:
            raise ValueError(
                f"the boxes of image {image} must have shape [N, {box_width}], but have {list(boxes.shape)}"
            )
        if labels.dim() != 1 or labels.size(0) != boxes.size(0):
            raise ValueError(f"image {image} has {boxes.size(0)} boxes, but labels of shape {list(labels.shape)}")
        if labels.is_floating_point():
            raise ValueError(f"the labels of image {image} must be integers, but are floats")
        if "has_masks" in target and list(target["has_masks"].shape) != [boxes.size(0)]:
            shape = list(target["has_masks"].shape)
            raise ValueError(f"image {image} has {boxes.size(0)} boxes, but has_masks of shape {shape}")


def check_per_object(targets: list[dict[str, Tensor]], key: str, row_shape: list[int] | None = None) -> None:
    """Checks that each target's `key` has one row for each object.

    If `row_shape` is given, every row must have that shape. A size of -1 in `row_shape` allows any size.
    """
    for image, target in enumerate(targets):
        num_objects = target["labels"].numel()
        if num_objects == 0:
            continue
        packed = is_packed(target, key)
        shape = list(require(target, cells_key(key) if packed else key, image).shape)
        if len(shape) == 0 or shape[0] != num_objects:
            raise ValueError(f"image {image} has {num_objects} boxes, but '{key}' of shape {shape}")
        if row_shape is not None and not packed:
            fits = len(shape) == len(row_shape) + 1
            for axis, size in enumerate(row_shape):
                fits = fits and size in [-1, shape[axis + 1]]
            if not fits:
                expected = ", ".join([str(size) if size >= 0 else "_" for size in row_shape])
                raise ValueError(f"the '{key}' of image {image} must have shape [N, {expected}], but have {shape}")


def check_row_shapes(targets: list[dict[str, Tensor]], key: str, kind: str, width_limits: tuple[int, int]) -> None:
    """Checks that the rows of `key` have a width that suits their kind, and one shape across all images.

    `width_limits` are the kind's `min_width` and `max_width`, as `has_width` takes them.
    """
    earlier_shape: list[int] = []
    for image, target in enumerate(targets):
        if target["labels"].numel() == 0:
            continue
        shape = list(target[key].shape)
        if not has_width(shape, width_limits):
            raise ValueError(
                f"the '{key}' of image {image} are {kind}, so their shape {shape} must end in "
                f"{describe_width(width_limits)}"
            )
        if len(earlier_shape) > 0 and shape[1:] != earlier_shape[1:]:
            raise ValueError(
                f"the '{key}' of image {image} have shape {shape}, and those of an earlier one {earlier_shape}. If "
                "they are masks, say so in the `targets` of a roihead.head.Branch"
            )
        earlier_shape = shape


def has_width(shape: list[int], width_limits: tuple[int, int]) -> bool:
    """Returns whether `shape` [N, ..., width] is within a kind's `min_width` and `max_width`, where 0 is no limit."""
    min_width, max_width = width_limits
    if min_width == 0 and max_width == 0:
        return True
    if len(shape) < 2 or shape[-1] < min_width:
        return False
    return max_width == 0 or shape[-1] <= max_width


def describe_width(width_limits: tuple[int, int]) -> str:
    """Returns a kind's `min_width` and `max_width` in words, for an error message."""
    min_width, max_width = width_limits
    if max_width == 0:
        return f"{min_width} or more"
    if min_width == max_width:
        return str(min_width)
    return f"{min_width} to {max_width}"


def is_padded(targets: list[dict[str, Tensor]]) -> bool:
    """Returns whether the targets are one dict for the whole batch, as `RoIHead.pad` makes it."""
    return len(targets) == 1 and "count" in targets[0] and "boxes" in targets[0] and targets[0]["boxes"].dim() == 3


def pad_targets(targets: list[dict[str, Tensor]], device: torch.device, box_width: int = 4) -> GroundTruth:
    """Returns the boxes and labels of a list of targets, or of padded ones, as padded tensors."""
    if is_padded(targets):
        padded = targets[0]
        return GroundTruth(padded["boxes"].detach().float(), require(padded, "labels", 0).long(), padded["count"])
    counts = [target["labels"].numel() for target in targets]
    boxes = torch.zeros(len(targets), max(max(counts), 1), box_width, device=device)
    labels = torch.zeros(boxes.shape[:2], dtype=torch.int64, device=device)
    for image, target in enumerate(targets):
        if counts[image] > 0:
            boxes[image, : counts[image]] = target["boxes"].detach()
            labels[image, : counts[image]] = target["labels"]
    return GroundTruth(boxes, labels, torch.tensor(counts, device=device))


def objects_with_masks(targets: list[dict[str, Tensor]], num_slots: int, device: torch.device) -> Tensor | None:
    """Returns the `has_masks` as [B, num_slots]. Returns None if no target has that key, so that all objects count."""
    if is_padded(targets):
        return targets[0].get("has_masks")
    if not any(["has_masks" in target for target in targets]):  # noqa: C419, since TorchScript needs the list
        return None
    has_masks = torch.ones(len(targets), num_slots, dtype=torch.bool, device=device)
    for image, target in enumerate(targets):
        count = target["labels"].numel()
        if count > 0 and "has_masks" in target:
            has_masks[image, :count] = target["has_masks"] != 0
    return has_masks


def ignored_regions(targets: list[dict[str, Tensor]], device: torch.device) -> Tensor | None:
    """Returns the `ignore_boxes` as [B, M, 4], padded with boxes of no size. Returns None if there are none."""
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


def all_boxes(targets: list[dict[str, Tensor]], box_width: int) -> Tensor:
    """Concatenates the boxes of all images."""
    return torch.cat([target["boxes"].reshape(-1, box_width).float() for target in targets])


def check_values(
    targets: list[dict[str, Tensor]], boxes: Tensor, has_size: Tensor, first_label: int, last_label: int
) -> None:
    """Raises an error that names the first object with a bad box or label. Valid targets cost one sync in all.

    Args:
        boxes: the boxes of all targets, from `all_boxes`.
        has_size: a bool for each box, which says whether the box has a positive width and height.
        first_label, last_label: the lowest and the highest label of a foreground class.
    """
    labels = torch.cat([target["labels"].reshape(-1).long() for target in targets])
    has_bad_box = ~(boxes.isfinite().all(1) & has_size)
    is_bad = has_bad_box | (labels < first_label) | (labels > last_label)
    if not bool(is_bad.any()):
        return
    # Find the first bad row of the batch, and then the image that the row belongs to.
    row = int(is_bad.nonzero()[0])
    image = 0
    index = row  # within its image
    while index >= targets[image]["labels"].numel():
        index -= targets[image]["labels"].numel()
        image += 1
    if bool(has_bad_box[row]):
        box: list[float] = boxes[row].tolist()
        requirement = "finite x1 < x2 and y1 < y2" if len(box) == 4 else "finite numbers, and a width and a height"
        raise ValueError(f"object {index} of image {image} has the box {box}. It needs {requirement}")
    raise ValueError(
        f"object {index} of image {image} has the label {int(labels[row])}. "
        f"Labels run from {first_label} to {last_label}, since num_classes includes the background"
    )
