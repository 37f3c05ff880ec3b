"""The transformer block of Swin and ViTDet, whose attention stays within square windows.

torchvision's and timm's branch on the map's size, so that they export for one size alone.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import MLP, StochasticDepth


class WindowBlock(nn.Module):
    """On [B, H, W, C], which it pads to whole windows.

    Args:
        positions: from queries [B, windows, heads, side * side, d] to what their positions add to the attention.
        shift: moves the windows down and right. What wraps around attends only to itself.
    """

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
        self.heads, self.side, self.shift, self.scale = heads, side, shift, (width // heads) ** -0.5
        self.norm1, self.norm2 = nn.LayerNorm(width, eps), nn.LayerNorm(width, eps)
        self.qkv, self.proj, self.positions = nn.Linear(width, 3 * width, qkv_bias), nn.Linear(width, width), positions
        self.mlp = MLP(width, [int(width * mlp_ratio), width], activation_layer=nn.GELU, inplace=None)
        self.drop_path = StochasticDepth(drop_path, "row")

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop_path(self._attend(self.norm1(x)))
        result: Tensor = x + self.drop_path(self.mlp(self.norm2(x)))
        return result

    def _attend(self, x: Tensor) -> Tensor:
        (images, height, width, channels), side = x.shape, self.side
        down, across = (height + side - 1) // side, (width + side - 1) // side
        x = functional.pad(x, [0, 0, 0, across * side - width, 0, down * side - height])
        if self.shift > 0:
            x = _rolled(x, self.shift)
        parts = self.qkv(self._into_windows(x, down, across)).unflatten(3, [3, self.heads, -1])
        query, key, value = parts.permute(3, 0, 1, 4, 2, 5).unbind(0)
        logits = (query * self.scale) @ key.transpose(3, 4) + self.positions(query)
        if self.shift > 0:
            rows = torch.arange(down * side, 0, -1, device=x.device).float() <= self.shift
            columns = torch.arange(across * side, 0, -1, device=x.device).float() <= self.shift
            region = 2 * rows.to(x.dtype)[None, :, None, None] + columns.to(x.dtype)[None, None, :, None]
            region = self._into_windows(region, down, across).unsqueeze(2)
            logits = logits - 100 * (region - region.transpose(3, 4)).abs().clamp(max=1)
        x = self.proj((logits.softmax(4) @ value).transpose(2, 3).flatten(3))
        x = x.reshape(images, down, across, side, side, channels).transpose(2, 3)
        x = x.reshape(images, down * side, across * side, channels)
        if self.shift > 0:
            x = _rolled(x, -self.shift)
        return x.narrow(1, 0, height).narrow(2, 0, width)

    def _into_windows(self, x: Tensor, down: int, across: int) -> Tensor:
        """[B, windows, side * side, C]."""
        images, channels, side = x.size(0), x.size(3), self.side
        x = x.reshape(images, down, side, across, side, channels).transpose(2, 3)
        return x.reshape(images, down * across, side * side, channels)


def _rolled(x: Tensor, start: int) -> Tensor:
    x = torch.cat([x[:, start:], x[:, :start]], dim=1)
    return torch.cat([x[:, :, start:], x[:, :, :start]], dim=2)


def distances(side: int) -> Tensor:
    """[side, side]: from 0, how far each place of a row lies past each other."""
    return torch.arange(side)[:, None] - torch.arange(side) + side - 1
