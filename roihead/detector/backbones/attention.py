"""Layers that add to each pixel what it gathers from the whole map."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class GlobalContext(nn.Module):
    """GCNet's block (Cao et al., 2019): adds a function of an attention-weighted mean of the map to every pixel.

    `width` is the map's number of channels. The function's hidden layer has `ratio` times that many channels.
    """

    def __init__(self, width: int, ratio: float) -> None:
        super().__init__()
        hidden = int(width * ratio)
        self.conv_mask = nn.Conv2d(width, 1, 1)
        self.channel_add_conv = nn.Sequential(
            nn.Conv2d(width, hidden, 1), nn.LayerNorm([hidden, 1, 1]), nn.ReLU(), nn.Conv2d(hidden, width, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        weights = self.conv_mask(x).flatten(2).softmax(2)  # [B, 1, H * W]
        context = x.flatten(2) @ weights.transpose(1, 2)  # [B, C, 1]
        result: Tensor = x + self.channel_add_conv(context.unsqueeze(3))
        return result


def expanded_matmul(left: Tensor, right: Tensor) -> Tensor:
    """Returns `left @ right`, with `right` first expanded to the batch dimensions of `left`.

    If ONNX Runtime has to broadcast `right`, it copies from the host at every run, which a CUDA graph cannot capture.
    """
    return left @ right.expand(list(left.shape[:-2]) + [-1, -1])  # noqa: RUF005, for TorchScript


class SpatialAttention(nn.Module):
    """The generalised attention of Zhu et al. (2019). Every pixel is a query, and every `stride`th pixel a key.

    Shape letters: B images, M heads of width D, queries in H rows and W columns, and keys in h rows and w columns.

    Args:
        terms: four digits, such as "0010". A "1" adds a term to the attention logits. In order, the terms come from the
            query and the key, from the query and the distance to the key, from the key alone, and from the distance
            alone.
        width, heads: the number of channels, and the number of attention heads.
        stride: the distance between keys, in pixels of the map.
    """

    if TYPE_CHECKING:  # the first two are tensors or None
        appr_bias: Any
        geom_bias: Any
        frequencies: Tensor

    def __init__(self, width: int, heads: int, stride: int, terms: str) -> None:
        super().__init__()
        self.heads = heads
        self.stride = stride
        self.has_query_key_term = terms[0] == "1"
        self.has_query_distance_term = terms[1] == "1"
        self.has_key_term = terms[2] == "1"
        self.has_distance_term = terms[3] == "1"
        needs_queries = self.has_query_key_term or self.has_query_distance_term
        needs_keys = self.has_query_key_term or self.has_key_term
        needs_distances = self.has_query_distance_term or self.has_distance_term

        inner_width = width // heads * heads  # rounded down to a multiple of `heads`
        # The layers have MMDetection's names, where "appr" is appearance (content) and "geom" is geometry (distance).
        self.query_conv = nn.Conv2d(width, inner_width, 1, bias=False) if needs_queries else None
        self.key_conv = nn.Conv2d(width, inner_width, 1, bias=False) if needs_keys else None
        self.appr_geom_fc_x = nn.Linear(width // 2, inner_width, bias=False) if needs_distances else None
        # This layer exists whenever `appr_geom_fc_x` does. Its type is `Any` because mypy cannot know that.
        self.appr_geom_fc_y: Any = nn.Linear(width // 2, inner_width, bias=False) if needs_distances else None
        # In the two terms that have no query, these learned vectors take the query's place.
        self.register_parameter("appr_bias", nn.Parameter(torch.zeros(inner_width)) if self.has_key_term else None)
        self.register_parameter("geom_bias", nn.Parameter(torch.zeros(inner_width)) if self.has_distance_term else None)
        self.value_conv = nn.Conv2d(width, inner_width, 1, bias=False)
        self.proj_conv = nn.Conv2d(inner_width, width, 1)
        self.gamma = nn.Parameter(torch.zeros(1))
        # The frequencies of the sinusoidal distance encoding: width / 4 of them, falling geometrically from 1 towards 1
        # / 1000, as in MMDetection.
        self.register_buffer("frequencies", 1000 ** (torch.arange(width / 4) * (-4 / width)), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        key_pixels = functional.avg_pool2d(x, kernel_size=1, stride=self.stride)  # every `stride`th pixel
        queries = x.new_zeros(1, self.heads, 1, 1, 1)  # [B, M, H, W, D], with 1 where it does not vary
        if self.query_conv is not None:
            queries = self.query_conv(x).unflatten(1, [self.heads, -1]).permute(0, 1, 3, 4, 2)

        logits = x.new_zeros(1)  # grows to [B, M, H, W, h * w]
        if self.key_conv is not None:
            keys = self.key_conv(key_pixels).flatten(2).unflatten(1, [self.heads, 1, -1])
            key_queries = self._query_plus_bias(queries, self.has_query_key_term, self.appr_bias)
            logits = expanded_matmul(key_queries.expand(x.size(0), -1, -1, -1, -1), keys)
        if self.appr_geom_fc_x is not None:
            y_embedding = self.appr_geom_fc_y(self._encode_distances(x.size(2), key_pixels.size(2), x))
            x_embedding = self.appr_geom_fc_x(self._encode_distances(x.size(3), key_pixels.size(3), x))
            distance_queries = self._query_plus_bias(queries, self.has_query_distance_term, self.geom_bias)
            distance_queries = distance_queries.expand(-1, -1, x.size(2), x.size(3), -1)
            logits = logits + self._distance_logits(distance_queries, y_embedding, x_embedding)

        values = self.value_conv(key_pixels).flatten(2).unflatten(1, [self.heads, 1, -1])
        weights = logits.softmax(4).expand(x.size(0), -1, -1, -1, -1)
        attended = expanded_matmul(weights, values.transpose(3, 4)).permute(0, 1, 4, 2, 3).flatten(1, 2)
        result: Tensor = x + self.gamma * self.proj_conv(attended)
        return result

    def _query_plus_bias(self, queries: Tensor, uses_queries: bool, bias: Tensor | None) -> Tensor:
        """Returns what multiplies the keys or the distances: the queries, the bias, or their sum."""
        if bias is None:
            return queries
        bias_per_head = bias.view(1, self.heads, 1, 1, -1)
        return queries + bias_per_head if uses_queries else bias_per_head

    def _encode_distances(self, num_queries: int, num_keys: int, like: Tensor) -> Tensor:
        """Returns sines and cosines [queries, keys, width / 2] of the distances along one axis."""
        query_positions = torch.arange(num_queries, device=like.device).float()
        key_positions = torch.arange(num_keys, device=like.device).float() * self.stride
        angles = (query_positions[:, None] - key_positions).unsqueeze(2) * self.frequencies.float()
        return torch.cat([angles.sin(), angles.cos()], dim=2).to(like.dtype)

    def _distance_logits(self, queries: Tensor, y_embedding: Tensor, x_embedding: Tensor) -> Tensor:
        """Returns [B, M, H, W, h * w], the sum of a term for the vertical distance and one for the horizontal."""
        # Without the distance term MMDetection transposes the queries here, and its models have learnt that.
        row_queries = queries if self.has_distance_term else queries.transpose(2, 3)
        y_logits = expanded_matmul(row_queries, self._split_heads(y_embedding))
        x_logits = expanded_matmul(queries.transpose(2, 3), self._split_heads(x_embedding)).transpose(2, 3)
        return (y_logits.unsqueeze(5) + x_logits.unsqueeze(4)).flatten(4)

    def _split_heads(self, embedding: Tensor) -> Tensor:
        """Reshapes [queries, keys, M * D] to [M, queries, D, keys].

        Dividing by the square root of 2 keeps the variance unchanged when the vertical and horizontal terms are added.
        """
        return torch.unflatten(embedding, 2, [self.heads, -1]).permute(2, 0, 3, 1) / math.sqrt(2)
