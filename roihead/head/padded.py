"""Targets of fixed shapes: one dict for the whole batch, with a slot for each object."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from ..structures.kinds import Masks, Values, kind_named
from .layers import FixedBatchNorm
from .packed_masks import cells_key, is_packed
from .targets import HAS_MASKS, ignored_regions, objects_with_masks, require


def stack_targets(
    targets: list[dict[str, Tensor]],
    kinds: Mapping[str, str],
    row_shapes: Mapping[str, Sequence[int]],
    max_objects: int,
    max_ignored: int,
    mask_size: tuple[int, int] | None,
) -> dict[str, Tensor]:
    """Stacks a checked list of targets into one padded dict.

    Args:
        kinds: the name of the kind (see `Branch`) of each key that the branches need.
        row_shapes: the shape of one object's values, for the keys where the head knows it.
        targets: one dict for each image.
        max_objects, max_ignored: the number of slots that each image gets for objects, and for `ignore_boxes`.
        mask_size: the height and width to pad masks to. With None, the greatest height and width of any mask.
    """
    device = targets[0]["boxes"].device
    counts = [target["labels"].numel() for target in targets]
    needed_slots = max(*counts, 1)
    if max_objects < needed_slots:
        fullest_image = counts.index(max(counts))
        raise ValueError(f"image {fullest_image} needs {needed_slots} slots, but max_objects is {max_objects}")
    slots = (len(targets), max_objects)

    padded = {"count": torch.tensor(counts, device=device)}
    for key, kind_name in {"boxes": "boxes", "labels": "values", **kinds}.items():
        kind = kind_named(kind_name)
        by_image = {image: target[key].detach() for image, target in enumerate(targets) if counts[image] > 0}
        if isinstance(kind, Masks):
            padded[key] = _stack_masks(by_image, slots, mask_size, device)
            continue
        if key in row_shapes:
            row_shape = row_shapes[key]
            dtype = torch.int64 if key == "labels" else torch.float32
        else:
            # The head does not know this key's shape. Read it from an image with objects or, if the batch has no
            # objects, from the first image's empty tensor.
            example = next(iter(by_image.values())) if by_image else require(targets[0], key, 0)
            row_shape = example.shape[1:]
            dtype = example.dtype if isinstance(kind, Values) else torch.float32
        padded[key] = torch.zeros(*slots, *row_shape, dtype=dtype, device=device)
        for image, values in by_image.items():
            padded[key][image, : len(values)] = values

    has_masks = objects_with_masks(targets, max_objects, device)
    if has_masks is not None:
        padded[HAS_MASKS] = has_masks

    regions = ignored_regions(targets, device)
    if regions is None:
        regions = torch.zeros(len(targets), 0, 4, device=device)
    if regions.size(1) > max_ignored:
        raise ValueError(f"an image has {regions.size(1)} ignore_boxes, but max_ignored is {max_ignored}")
    if max_ignored > 0:
        # `pad` takes its amounts from the last axis backwards, so this appends rows and no columns.
        padded["ignore_boxes"] = nn.functional.pad(regions, (0, 0, 0, max_ignored - regions.size(1)))
    return padded


def _stack_masks(
    by_image: Mapping[int, Tensor], slots: tuple[int, int], size: tuple[int, int] | None, device: torch.device
) -> Tensor:
    """Pads each image's masks [N, H, W] with zeros, and stacks them as [B, G, height, width]. `slots` is (B, G)."""
    min_height = max((masks.size(1) for masks in by_image.values()), default=1)
    min_width = max((masks.size(2) for masks in by_image.values()), default=1)
    height, width = size or (min_height, min_width)
    if height < min_height or width < min_width:
        raise ValueError(f"the masks need a size of {min_height}x{min_width}, but it is {height}x{width}")
    stacked = torch.zeros(*slots, height, width, dtype=torch.bool, device=device)
    for image, masks in by_image.items():
        num_objects, rows, columns = masks.shape
        destination = stacked[image, :num_objects]
        destination[:, :rows, :columns] = masks.to(torch.uint8)
        # Just past the edge of an unpadded mask, RoIAlign reads the edge's value. Copying the last row and column into
        # the padding makes a padded mask give the same crops.
        destination[:, rows : rows + 1] = destination[:, rows - 1 : rows]
        destination[:, :, columns : columns + 1] = destination[:, :, columns - 1 : columns]
    return stacked


def check_padded(padded: dict[str, Tensor], kinds: dict[str, str], num_images: int, box_width: int) -> None:
    """Checks the shapes of padded targets. It reads no value, so it costs no sync."""
    num_slots = max(padded["boxes"].size(1), 1)
    if list(padded["boxes"].shape) != [num_images, num_slots, box_width] or list(padded["count"].shape) != [num_images]:
        raise ValueError(
            f"padded targets need boxes of shape [{num_images}, G, {box_width}], with G at least 1, and a count of "
            f"shape [{num_images}], but have {list(padded['boxes'].shape)} and {list(padded['count'].shape)}"
        )
    slots = [num_images, num_slots]
    for name in ["labels"] + list(kinds.keys()):  # noqa: RUF005, since TorchScript cannot unpack
        key = cells_key(name) if is_packed(padded, name) else name
        if key not in padded:
            raise ValueError(f"the padded targets have no '{key}'")
        if list(padded[key].shape[:2]) != slots:
            raise ValueError(f"the padded '{key}' have shape {list(padded[key].shape)}, which must start with {slots}")
    if "has_masks" in padded and list(padded["has_masks"].shape) != slots:
        raise ValueError(f"the padded 'has_masks' must have shape {slots}, but have {list(padded['has_masks'].shape)}")


def uses_batch_statistics(module: nn.Module, in_any_mode: bool = False) -> bool:
    """Returns whether a layer normalises over the batch, so that padding would change the results of real rows.

    With `in_any_mode`, a BatchNorm also counts while it is in eval mode.
    """
    for layer in module.modules():
        is_batch_norm = isinstance(layer, nn.modules.batchnorm._BatchNorm) and not isinstance(layer, FixedBatchNorm)
        if is_batch_norm and (in_any_mode or layer.training):
            return True
    return False
