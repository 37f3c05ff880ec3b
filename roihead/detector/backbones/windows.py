"""The transformer block of Swin and ViTDet, whose attention stays within square windows.

torchvision's and timm's blocks branch on the map's size, so an export of those blocks works for only one image size.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import MLP, StochasticDepth


class WindowBlock(nn.Module):
    """Attention within windows and then an MLP, on a map [B, H, W, C] that it pads to whole windows.

    Args:
        side: the side of a window, in pixels of the map.
        shift: moves the windows down and right by this many pixels. The pixels that wrap around the map's edge attend
            only to each other.
        positions: takes the queries [B, windows, heads, side * side, head width], and returns the attention's bias.
        width, heads: the number of channels, and the number of attention heads.
        mlp_ratio: the MLP's hidden width, divided by `width`.
        qkv_bias: whether the layer that computes queries, keys and values has a bias.
        eps: the epsilon of both LayerNorms.
        drop_path: the probability that training skips the attention, or the MLP, for an image.
    """

    # TorchScript treats the listed attributes as constants. See "Note: conditions in TorchScript" in head/box/stage.py.
    __constants__ = ("side", "shift")

    def __init__(
        self,
        width: int,
        heads: int,
        side: int,
        shift: int,
        positions: nn.Module,
        *,
        mlp_ratio: float,
        qkv_bias: bool,
        eps: float,
        drop_path: float,
    ) -> None:
        super().__init__()
        self.heads = heads
        self.side = side
        self.shift = shift
        self.scale = (width // heads) ** -0.5
        self.norm1 = nn.LayerNorm(width, eps)
        self.norm2 = nn.LayerNorm(width, eps)
        self.qkv = nn.Linear(width, 3 * width, qkv_bias)
        self.proj = nn.Linear(width, width)
        self.positions = positions
        self.mlp = MLP(width, [int(width * mlp_ratio), width], activation_layer=nn.GELU, inplace=None)
        self.drop_path = StochasticDepth(drop_path, "row")

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop_path(self._attend(self.norm1(x)))
        result: Tensor = x + self.drop_path(self.mlp(self.norm2(x)))
        return result

    def _attend(self, x: Tensor) -> Tensor:
        _, height, width, _ = x.shape
        window_rows = _ceil_div(height, self.side)
        window_columns = _ceil_div(width, self.side)
        # `pad` takes (before, after) pairs from the last axis backwards: channels, columns, rows.
        x = functional.pad(x, [0, 0, 0, window_columns * self.side - width, 0, window_rows * self.side - height])
        if self.shift > 0:
            x = _roll(x, self.shift)

        qkv = self.qkv(self._split_windows(x, window_rows, window_columns)).unflatten(3, [3, self.heads, -1])
        query, key, value = qkv.permute(3, 0, 1, 4, 2, 5).unbind(0)  # each [B, windows, heads, side * side, head width]
        logits = (query * self.scale) @ key.transpose(3, 4) + self.positions(query)
        if self.shift > 0:
            logits = logits - self._wrap_penalty(x, window_rows, window_columns)
        windows = self.proj((logits.softmax(4) @ value).transpose(2, 3).flatten(3))

        x = self._join_windows(windows, window_rows, window_columns)
        if self.shift > 0:
            x = _roll(x, -self.shift)
        return x.narrow(1, 0, height).narrow(2, 0, width)

    def _wrap_penalty(self, like: Tensor, window_rows: int, window_columns: int) -> Tensor:
        """Returns what to subtract from the logits of pixels that share a window only because one wrapped around."""
        penalty = 100  # as in the original Swin
        # The last `shift` rows and columns are the ones that wrapped. Counting down to 1 gives them the lowest numbers.
        row_wrapped = torch.arange(window_rows * self.side, 0, -1, device=like.device).float() <= self.shift
        column_wrapped = torch.arange(window_columns * self.side, 0, -1, device=like.device).float() <= self.shift
        # They divide the map into four regions, numbered 0 to 3.
        region = 2 * row_wrapped.to(like.dtype)[None, :, None, None]
        region = region + column_wrapped.to(like.dtype)[None, None, :, None]
        region = self._split_windows(region, window_rows, window_columns).unsqueeze(2)
        # The regions are whole numbers, so this is 1 where two positions are in different regions, and otherwise 0.
        regions_differ = (region - region.transpose(3, 4)).abs().clamp(max=1)
        return penalty * regions_differ

    def _split_windows(self, x: Tensor, window_rows: int, window_columns: int) -> Tensor:
        """Reshapes a map [B, H, W, C] to [B, windows, side * side, C]."""
        batch_size, _, _, channels = x.shape
        x = x.reshape(batch_size, window_rows, self.side, window_columns, self.side, channels).transpose(2, 3)
        return x.reshape(batch_size, window_rows * window_columns, self.side * self.side, channels)

    def _join_windows(self, windows: Tensor, window_rows: int, window_columns: int) -> Tensor:
        """Undoes `_split_windows`."""
        batch_size, _, _, channels = windows.shape
        x = windows.reshape(batch_size, window_rows, window_columns, self.side, self.side, channels).transpose(2, 3)
        return x.reshape(batch_size, window_rows * self.side, window_columns * self.side, channels)


def _ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def _roll(x: Tensor, start: int) -> Tensor:
    """Rolls a map [B, H, W, C] so that row and column `start` come first."""
    x = torch.cat([x[:, start:], x[:, :start]], dim=1)
    return torch.cat([x[:, :, start:], x[:, :, :start]], dim=2)


def relative_position_index(side: int) -> Tensor:
    """Returns each query's position minus each key's [side, side], along one axis, shifted to start from 0."""
    return torch.arange(side)[:, None] - torch.arange(side) + side - 1
