"""Layers that add to each pixel what it gathers from the whole map."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class GlobalContext(nn.Module):
    """GCNet's block (Cao et al., 2019)."""

    def __init__(self, width: int, ratio: float) -> None:
        super().__init__()
        hidden = int(width * ratio)
        self.conv_mask = nn.Conv2d(width, 1, 1)
        self.channel_add_conv = nn.Sequential(
            nn.Conv2d(width, hidden, 1), nn.LayerNorm([hidden, 1, 1]), nn.ReLU(), nn.Conv2d(hidden, width, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        context = x.flatten(2) @ self.conv_mask(x).flatten(2).softmax(2).transpose(1, 2)
        result: Tensor = x + self.channel_add_conv(context.unsqueeze(3))
        return result


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, with `right` spread first. To broadcast, ONNX Runtime makes uploads that no CUDA graph holds."""
    return left @ right.expand(list(left.shape[:-2]) + [-1, -1])  # noqa: RUF005, for TorchScript


class SpatialAttention(nn.Module):
    """The generalised attention of Zhu et al. (2019), over every `stride`th pixel.

    Args:
        terms: four digits, which say whether a weight comes from the query and the key, from the query and their
            distance, from the key alone, and from the distance alone.
    """

    def __init__(self, width: int, heads: int, stride: int, terms: str) -> None:
        super().__init__()
        self.terms = both, moved, key, distance = tuple(digit == "1" for digit in terms)
        self.heads, self.stride, inner = heads, stride, width // heads * heads
        self.query_conv: Any = nn.Conv2d(width, inner, 1, bias=False) if both or moved else None
        self.key_conv: Any = nn.Conv2d(width, inner, 1, bias=False) if both or key else None
        self.appr_geom_fc_x: Any = nn.Linear(width // 2, inner, bias=False) if moved or distance else None
        self.appr_geom_fc_y: Any = nn.Linear(width // 2, inner, bias=False) if moved or distance else None
        self.register_parameter("appr_bias", nn.Parameter(torch.zeros(inner)) if key else None)
        self.register_parameter("geom_bias", nn.Parameter(torch.zeros(inner)) if distance else None)
        self.value_conv, self.proj_conv = nn.Conv2d(width, inner, 1, bias=False), nn.Conv2d(inner, width, 1)
        self.gamma = nn.Parameter(torch.zeros(1))
        self.register_buffer("rates", 1000 ** (torch.arange(width / 4) * (-4 / width)), persistent=False)

    if TYPE_CHECKING:  # tensors or None
        appr_bias: Any
        geom_bias: Any
        rates: Tensor

    def forward(self, x: Tensor) -> Tensor:
        """Its shapes have n images, m heads of width d, queries in y rows and x columns, and k keys."""
        few = functional.avg_pool2d(x, 1, self.stride)
        query = x.new_zeros(1, self.heads, 1, 1, 1)  # [n, m, y, x, d], or 1 where it does not vary
        if self.query_conv is not None:
            query = self.query_conv(x).unflatten(1, [self.heads, -1]).permute(0, 1, 3, 4, 2)
        energy = x.new_zeros(1)
        if self.key_conv is not None:
            keys = self.key_conv(few).flatten(2).unflatten(1, [self.heads, 1, -1])
            energy = product(self._asking(query, self.terms[0], self.appr_bias).expand(x.size(0), -1, -1, -1, -1), keys)
        if self.appr_geom_fc_x is not None:
            asking = self._asking(query, self.terms[1], self.geom_bias).expand(-1, -1, x.size(2), x.size(3), -1)
            # Without the last term MMDetection transposes the queries here, and its models have learnt that.
            rows = asking if self.terms[3] else asking.transpose(2, 3)
            down = product(rows, self._by_head(self.appr_geom_fc_y(self._waves(x.size(2), few.size(2), x))))
            waves = self._by_head(self.appr_geom_fc_x(self._waves(x.size(3), few.size(3), x)))
            across = product(asking.transpose(2, 3), waves)
            energy = energy + (down.unsqueeze(5) + across.transpose(2, 3).unsqueeze(4)).flatten(4)
        values = self.value_conv(few).flatten(2).unflatten(1, [self.heads, 1, -1])
        weights = energy.softmax(4).expand(x.size(0), -1, -1, -1, -1)
        gathered = product(weights, values.transpose(3, 4)).permute(0, 1, 4, 2, 3).flatten(1, 2)
        result: Tensor = x + self.gamma * self.proj_conv(gathered)
        return result

    def _asking(self, query: Tensor, takes_query: bool, bias: Tensor | None) -> Tensor:
        if bias is None:
            return query
        return query + bias.view(1, self.heads, 1, 1, -1) if takes_query else bias.view(1, self.heads, 1, 1, -1)

    def _waves(self, queries: int, keys: int, like: Tensor) -> Tensor:
        own, theirs = torch.arange(queries, device=like.device), torch.arange(keys, device=like.device)
        angles = (own.float()[:, None] - theirs.float() * self.stride).unsqueeze(2) * self.rates.float()
        return torch.cat([angles.sin(), angles.cos()], dim=2).to(like.dtype)

    def _by_head(self, distances: Tensor) -> Tensor:
        """From [y, k, m * d] to [m, y, d, k]."""
        return torch.unflatten(distances, 2, [self.heads, -1]).permute(2, 0, 3, 1) / math.sqrt(2)
