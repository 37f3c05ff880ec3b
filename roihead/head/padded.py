"""Targets of fixed shapes: one dict for the whole batch, with a slot for each object."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from .targets import ignored_regions, require


def stack_targets(
    targets: list[dict[str, Tensor]],
    kinds: Mapping[str, str],
    row_shapes: Mapping[str, Sequence[int]],
    max_objects: int,
    max_ignored: int,
    size: tuple[int, int] | None,
) -> dict[str, Tensor]:
    """Takes checked targets. `row_shapes` has the shape of one object's values, for the keys where that is known."""
    device, counts = targets[0]["boxes"].device, [target["labels"].numel() for target in targets]
    if max_objects < max(*counts, 1):
        raise ValueError(
            f"image {counts.index(max(counts))} needs {max(*counts, 1)} slots, but max_objects is {max_objects}"
        )
    padded = {"count": torch.tensor(counts, device=device)}
    for key, kind in {"boxes": "boxes", "labels": "values", **kinds}.items():
        present = {image: target[key].detach() for image, target in enumerate(targets) if counts[image]}
        if kind == "masks":
            padded[key] = _stack_masks(present, (len(targets), max_objects), size, device)
            continue
        if key in row_shapes:
            shape, dtype = row_shapes[key], torch.int64 if key == "labels" else torch.float32
        else:
            example = next(iter(present.values())) if present else require(targets[0], key, 0)
            shape, dtype = example.shape[1:], example.dtype if kind == "values" else torch.float32
        padded[key] = torch.zeros(len(targets), max_objects, *shape, dtype=dtype, device=device)
        for image, values in present.items():
            padded[key][image, : len(values)] = values

    regions = ignored_regions(targets, device)
    regions = torch.zeros(len(targets), 0, 4, device=device) if regions is None else regions
    if regions.size(1) > max_ignored:
        raise ValueError(f"an image has {regions.size(1)} ignore_boxes, but max_ignored is {max_ignored}")
    if max_ignored:
        padded["ignore_boxes"] = torch.nn.functional.pad(regions, (0, 0, 0, max_ignored - regions.size(1)))
    return padded


def _stack_masks(
    present: Mapping[int, Tensor], slots: tuple[int, int], size: tuple[int, int] | None, device: torch.device
) -> Tensor:
    least = [max((masks.size(axis) for masks in present.values()), default=1) for axis in (1, 2)]
    height, width = size or least
    if height < least[0] or width < least[1]:
        raise ValueError(f"the masks need a size of {least[0]}x{least[1]}, but it is {height}x{width}")
    stacked = torch.zeros(*slots, height, width, dtype=torch.bool, device=device)
    for image, masks in present.items():
        own, (rows, columns) = stacked[image, : len(masks)], masks.shape[1:]
        own[:, :rows, :columns] = masks.to(torch.uint8)
        # RoIAlign repeats the edge of a mask by one pixel, and must still find that within the padding.
        own[:, rows : rows + 1] = own[:, rows - 1 : rows]
        own[:, :, columns : columns + 1] = own[:, :, columns - 1 : columns]
    return stacked


def check_padded(padded: dict[str, Tensor], kinds: dict[str, str], images: int, width: int) -> None:
    """Reads only shapes, so that it costs no sync."""
    slots = [images, max(padded["boxes"].size(1), 1)]
    if list(padded["boxes"].shape) != slots + [width] or list(padded["count"].shape) != [images]:  # noqa: RUF005
        raise ValueError(
            f"padded targets need boxes of shape [{images}, G, {width}], with G at least 1, and a count of shape "
            f"[{images}], but have {list(padded['boxes'].shape)} and {list(padded['count'].shape)}"
        )
    for key in ["labels"] + list(kinds.keys()):  # noqa: RUF005, since TorchScript cannot unpack
        if key not in padded:
            raise ValueError(f"the padded targets have no '{key}'")
        if list(padded[key].shape[:2]) != slots:
            raise ValueError(f"the padded '{key}' have shape {list(padded[key].shape)}, which must start with {slots}")


def uses_batch_statistics(module: nn.Module, in_any_mode: bool = False) -> bool:
    """Whether padding would change what its layers make of the real rows."""
    norms = [layer for layer in module.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]
    return any((in_any_mode or layer.training) and not hasattr(layer, "is_fixed") for layer in norms)
