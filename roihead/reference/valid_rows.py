"""The real rows of padded boxes. With `all_rows`, what a GPU gives instead."""

import torch
from torch import Tensor


def valid_rows(padded: Tensor, count: Tensor, all_rows: bool = False) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    real = torch.arange(padded.size(1)) < count[:, None]
    listed = real | all_rows
    position = torch.zeros(real.shape, dtype=torch.int32)
    if not listed.any():
        return torch.zeros(1, 4), torch.zeros(1, dtype=torch.int32), torch.zeros(1, dtype=torch.int32), position
    image, row = listed.nonzero().int().unbind(1)
    position[listed] = torch.arange(len(row), dtype=torch.int32)
    return torch.where(real[..., None], padded.float(), 0)[listed], image, image * padded.size(1) + row, position
