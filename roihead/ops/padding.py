"""From padded rows to a flat list and back, so that layers need not run on the padding.

A padded batch has R slots for each of its B images, and only the first `count` slots of an image are real. A "row" here
is an entry of the flat list.

Kernels: csrc/kernels/valid_rows/.
Reference implementation: reference/valid_rows.py.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from . import _library  # noqa: F401


class Rows(NamedTuple):
    """N rows taken from padded [B, R] slots. `values[position]` puts [N, ...] results back in their slots."""

    boxes: Tensor  # [N, 4] float32, zero for a row that is not real
    image_index: Tensor  # [N] int32
    slot: Tensor  # [N] int32: image * R + row
    position: Tensor  # [B, R] int32: each slot's row. For padding it is arbitrary, so mask what it fetches


def valid_rows(boxes: Tensor, count: Tensor) -> Rows:
    """Flattens padded `boxes` [B, R, 4] into a list that holds the first `count` [B] boxes of each image.

    On a CPU the list has only the real boxes, since running layers on padding is costly there. On a GPU and under
    `torch.compile` the list has every slot, so that no shape depends on data. The list always has at least one row.
    Computed in csrc/kernels/valid_rows/.
    """
    if not torch.jit.is_scripting():  # noqa: SIM102, since TorchScript must skip the whole block
        if torch.compiler.is_dynamo_compiling() and boxes.numel() > 0:
            return _all_rows(boxes, count)
    flat_boxes, image_index, slot, position = torch.ops.roihead.valid_rows(boxes, count)
    return Rows(flat_boxes, image_index, slot, position)


def valid_rows_of_any_width(boxes: Tensor, count: Tensor) -> Rows:
    """Does what `valid_rows` does, for `boxes` [B, R, n] of any n."""
    # The op takes exactly four columns. It is given dummy boxes, and only its choice of slots is used.
    rows = valid_rows(boxes[:, :, :1].expand(-1, -1, 4), count)
    # The op lists slot 0 even if there are no slots at all, so a spare row gives that index something to read.
    spare_row = boxes.new_zeros([1, boxes.size(2)], dtype=torch.float32)
    all_boxes = torch.cat([_flatten_with_zero_padding(boxes, count), spare_row])
    return Rows(all_boxes.index_select(0, rows.slot), rows.image_index, rows.slot, rows.position)


def real_slots(count: Tensor, rows: int) -> Tensor:
    """Returns a bool mask [B, rows] of the slots that lie within their image's `count` [B]."""
    return torch.arange(rows, device=count.device) < count.unsqueeze(1)


def into_slots(values: Tensor, rows: Rows, count: Tensor) -> Tensor:
    """Puts the rows' results [N, ...] back in their slots [B, R, ...], with zeros past each image's `count`."""
    # A row of zeros is put before the values. Padding reads that row, and each real slot's position moves up by 1.
    position = torch.where(real_slots(count, rows.position.size(1)), rows.position.long() + 1, 0)
    return torch.cat([torch.zeros_like(values[:1]), values])[position]


def _all_rows(boxes: Tensor, count: Tensor) -> Rows:
    """Lists every slot, real or not, in plain torch, so that no shape depends on `count`."""
    batch_size, slots_per_image, _ = boxes.shape
    slot = torch.arange(batch_size * slots_per_image, dtype=torch.int32, device=boxes.device)
    image_index = slot // slots_per_image
    return Rows(_flatten_with_zero_padding(boxes, count), image_index, slot, slot.view(batch_size, slots_per_image))


def _flatten_with_zero_padding(boxes: Tensor, count: Tensor) -> Tensor:
    is_real = real_slots(count, boxes.size(1)).unsqueeze(2)
    return torch.where(is_real, boxes.detach().float(), 0.0).flatten(0, 1)
