"""Listing the real rows of padded boxes.

`roihead.ops.padding.valid_rows` documents the arguments.
"""

import torch
from torch import Tensor


def valid_rows(padded: Tensor, count: Tensor, all_rows: bool = False) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the fields of `roihead.ops.padding.Rows`. With `all_rows` it lists the padding too, as a GPU does."""
    batch_size, slots_per_image, _ = padded.shape
    is_real = torch.arange(slots_per_image) < count[:, None]
    is_listed = torch.ones_like(is_real) if all_rows else is_real
    position = torch.zeros(batch_size, slots_per_image, dtype=torch.int32)
    if not is_listed.any():  # the op always lists one row
        return torch.zeros(1, 4), torch.zeros(1, dtype=torch.int32), torch.zeros(1, dtype=torch.int32), position

    boxes = torch.where(is_real[:, :, None], padded.float(), 0)[is_listed]
    image_index, index_in_image = is_listed.nonzero().int().unbind(1)
    slot = image_index * slots_per_image + index_in_image
    position[is_listed] = torch.arange(len(boxes), dtype=torch.int32)
    return boxes, image_index, slot, position
