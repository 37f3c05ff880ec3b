"""ViTDet's vision transformer (Li et al., 2022), for images that are padded to one square."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .attention import expanded_matmul
from .staged import drop_path_rates
from .windows import WindowBlock, relative_position_index


class _DecomposedPositions(nn.Module):
    """An attention bias from each query's products with embeddings of the vertical and the horizontal offset."""

    index: Tensor

    def __init__(self, side: int, width: int) -> None:
        super().__init__()
        self.side = side
        self.rel_pos_h = nn.Parameter(torch.zeros(2 * side - 1, width))
        self.rel_pos_w = nn.Parameter(torch.zeros(2 * side - 1, width))
        self.register_buffer("index", relative_position_index(side), persistent=False)

    def forward(self, query: Tensor) -> Tensor:
        queries = query.flatten(0, 2).unflatten(1, [self.side, self.side])  # [B * windows * heads, side, side, width]
        # Each embedding is [query position, width, key position] along its axis.
        y_embedding = self.rel_pos_h[self.index].transpose(1, 2)
        x_embedding = self.rel_pos_w[self.index].transpose(1, 2)
        y_bias = expanded_matmul(queries, y_embedding)
        x_bias = expanded_matmul(queries.transpose(1, 2), x_embedding).transpose(1, 2)
        # The sum is [B * windows * heads, query row, query column, key row, key column].
        bias: Tensor = y_bias.unsqueeze(4) + x_bias.unsqueeze(3)
        area = self.side * self.side
        return bias.reshape(query.size(0), -1, query.size(2), area, area)


class ViT(nn.Module):
    """A plain vision transformer, which returns a list of one map.

    Args:
        patch: a patch's side in pixels.
        grid: the image's side in patches.
        side: a window's side in patches, or 0 for no windows.
        windowed: the indices of the blocks that have windows. The other blocks attend to the whole image.
        stored_grid: the side of the grid of stored position embeddings, which is resized to `grid`.
        stored_tokens: how many embeddings of other tokens, such as a class token, come before that grid.
        options: further keyword arguments of `WindowBlock`.
        width, depth, heads: the numbers of channels, of blocks, and of attention heads.
        drop_path: the probability that training skips the last block. See `drop_path_rates`.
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
        self.grid = grid
        self.stored_grid = stored_grid
        self.stored_tokens = stored_tokens
        self.channels = [width]
        self.projection = nn.Conv2d(3, width, patch, stride=patch)
        self.pos_embed = nn.Parameter(torch.zeros(1, stored_tokens + stored_grid**2, width))
        self.blocks = nn.Sequential()
        for index, rate in enumerate(drop_path_rates(drop_path, [depth])[0]):
            window_side = side if side > 0 and index in windowed else grid
            positions = _DecomposedPositions(window_side, width // heads)
            self.blocks.append(
                WindowBlock(width, heads, window_side, shift=0, positions=positions, drop_path=rate, **options)
            )

    def forward(self, images: Tensor) -> list[Tensor]:
        positions = self.pos_embed[:, self.stored_tokens :].transpose(1, 2).unflatten(2, [self.stored_grid, -1])
        x = self.projection(images)
        if x.size(2) != self.grid or x.size(3) != self.grid:
            raise ValueError("an image is larger than the square that this ViT was made for. Lower the max_size")
        # This reshape changes nothing, but makes the height and width constants in an exported graph.
        x = x.reshape(-1, x.size(1), self.grid, self.grid)
        x = x + functional.interpolate(positions.float(), [self.grid, self.grid], mode="bicubic").to(x.dtype)
        return [self.blocks(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)]
