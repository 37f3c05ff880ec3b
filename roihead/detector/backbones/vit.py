"""ViTDet's vision transformer (Li et al., 2022), for images that are padded to one square."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .attention import product
from .staged import drop_rates
from .windows import WindowBlock, distances


class _Positions(nn.Module):
    index: Tensor

    def __init__(self, side: int, width: int) -> None:
        super().__init__()
        self.side = side
        self.rel_pos_h, self.rel_pos_w = (nn.Parameter(torch.zeros(2 * side - 1, width)) for _ in range(2))
        self.register_buffer("index", distances(side), persistent=False)

    def forward(self, query: Tensor) -> Tensor:
        grid = query.flatten(0, 2).unflatten(1, [self.side, self.side])
        down = product(grid, self.rel_pos_h[self.index].transpose(1, 2))
        across = product(grid.transpose(1, 2), self.rel_pos_w[self.index].transpose(1, 2)).transpose(1, 2)
        area = self.side * self.side
        both: Tensor = down.unsqueeze(4) + across.unsqueeze(3)
        return both.reshape(query.size(0), -1, query.size(2), area, area)


class ViT(nn.Module):
    """It gives one map.

    Args:
        patch, grid: a patch's side in pixels, and the image's in patches.
        side, windowed: a window's side in patches, and the blocks that have windows.
        stored_grid, stored_tokens: the side of the stored positions, and how many others come before them.
        options: `WindowBlock`'s.
    """

    def __init__(
        self,
        width: int,
        depth: int,
        heads: int,
        *,
        patch: int,
        grid: int,
        side: int,
        windowed: Collection[int],
        stored_grid: int,
        stored_tokens: int,
        drop_path: float,
        **options: Any,
    ) -> None:
        super().__init__()
        self.grid, self.stored_grid, self.stored_tokens, self.channels = grid, stored_grid, stored_tokens, [width]
        self.projection = nn.Conv2d(3, width, patch, patch)
        self.pos_embed = nn.Parameter(torch.zeros(1, stored_tokens + stored_grid**2, width))
        self.blocks = nn.Sequential()
        for index, rate in enumerate(drop_rates(drop_path, [depth])[0]):
            own = side if side and index in windowed else grid
            positions = _Positions(own, width // heads)
            self.blocks.append(WindowBlock(width, heads, own, 0, positions, drop_path=rate, **options))

    def forward(self, images: Tensor) -> list[Tensor]:
        stored = self.pos_embed[:, self.stored_tokens :].transpose(1, 2).unflatten(2, [self.stored_grid, -1])
        x = self.projection(images)
        if x.size(2) != self.grid or x.size(3) != self.grid:
            raise ValueError("an image is larger than the square that this ViT was made for. Lower the max_size")
        x = x.reshape(-1, x.size(1), self.grid, self.grid)  # so that an export's later shapes are constants
        x = x + functional.interpolate(stored.float(), [self.grid, self.grid], mode="bicubic").to(x.dtype)
        return [self.blocks(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)]
