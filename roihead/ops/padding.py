"""From padded rows to a flat list and back, so that layers need not run on the padding.

Kernels: csrc/kernels/valid_rows/. Twin: reference/valid_rows.py.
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
    position: Tensor  # [B, R] int32: a slot's row. That of a padded slot is some row, so mask what it fetches


def valid_rows(boxes: Tensor, count: Tensor) -> Rows:
    """Lists at least the first `count` [B] of each image's `boxes` [B, R, 4], and at least one row.

    On a CPU those are all it lists, since padding is costly there. On a GPU and under `torch.compile` it lists every
    slot, so that no shape depends on data. Computed in csrc/kernels/valid_rows/.
    """
    if not torch.jit.is_scripting():  # noqa: SIM102, since TorchScript must skip the whole block
        if torch.compiler.is_dynamo_compiling() and boxes.numel() > 0:
            return _all_rows(boxes, count)
    flat, image_index, slot, position = torch.ops.roihead.valid_rows(boxes, count)
    return Rows(flat, image_index, slot, position)


def valid_rows_of_any_width(boxes: Tensor, count: Tensor) -> Rows:
    """`valid_rows` for `boxes` [B, R, n]."""
    rows = valid_rows(boxes[:, :, :1].expand(-1, -1, 4), count)
    real = torch.where(real_slots(count, boxes.size(1)).unsqueeze(2), boxes.detach().float(), 0.0).flatten(0, 1)
    spare = real.new_zeros(1, boxes.size(2))  # there may be no slots at all
    return Rows(torch.cat([real, spare]).index_select(0, rows.slot), rows.image_index, rows.slot, rows.position)


def real_slots(count: Tensor, rows: int) -> Tensor:
    """[B, rows] bool: which slots lie within their image's `count` [B]."""
    return torch.arange(rows, device=count.device) < count.unsqueeze(1)


def into_slots(values: Tensor, rows: Rows, count: Tensor) -> Tensor:
    """From the rows' results [N, ...] to [B, R, ...], with zeros past each image's `count`."""
    position = torch.where(real_slots(count, rows.position.size(1)), rows.position.long() + 1, 0)
    return torch.cat([torch.zeros_like(values[:1]), values])[position]


def _all_rows(boxes: Tensor, count: Tensor) -> Rows:
    images, rows, _ = boxes.shape
    slot = torch.arange(images * rows, dtype=torch.int32, device=boxes.device)
    flat = torch.where(real_slots(count, rows).unsqueeze(2), boxes.detach().float(), 0).flatten(0, 1)
    return Rows(flat, slot // rows, slot, slot.view(images, rows))
