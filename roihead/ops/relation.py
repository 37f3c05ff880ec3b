"""Messages among the RoIs of one image. It is plain PyTorch, and exports as standard ONNX."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from .padding import real_slots


class Relation(nn.Module):
    """Adds to each RoI's vector a message from the RoIs of its own image. Padding and other images never reach it.

    Args:
        width: of an RoI's vector.
        mode: "sum" or "mean" of a linear function of the other RoIs. Or "attention" over all of them, itself included,
            weighted by appearance and by where their boxes lie, as in Relation Networks (Hu et al., 2018). That holds
            `geometry_width` numbers for each pair of RoIs.
        heads: of the attention. They divide `width`.
        key_width: of each head's queries and keys.
        geometry_width: of the embedding of a pair of boxes, a multiple of 8.
    """

    __constants__ = ("attends",)

    def __init__(
        self, width: int, mode: str = "attention", heads: int = 16, key_width: int = 64, geometry_width: int = 64
    ) -> None:
        super().__init__()
        if mode not in ("attention", "sum", "mean"):
            raise ValueError(f"mode must be 'attention', 'sum' or 'mean', not {mode!r}")
        self.attends, self.averages = mode == "attention", mode == "mean"
        self.heads, self.key_width, self.head_width = heads, key_width, width // heads
        self.value = nn.Linear(width, width)
        if self.attends:
            if width % heads or geometry_width % 8:
                raise ValueError(
                    f"heads ({heads}) must divide width ({width}), and 8 geometry_width ({geometry_width})"
                )
            self.query, self.key = nn.Linear(width, heads * key_width), nn.Linear(width, heads * key_width)
            self.geometry = nn.Linear(geometry_width, heads)
            self.frequencies = geometry_width // 8

    def forward(
        self,
        x: Tensor,
        boxes: Tensor,
        count: Tensor,
        context: tuple[Tensor, Tensor, Tensor] | None = None,
    ) -> Tensor:
        """Takes vectors [B, R, width], boxes [B, R, 4] and `count` [B]. Gives [B, R, width], zero in the padding.

        With `context`, the same three for a second set of RoIs, the messages come from those instead.
        """
        real = real_slots(count, x.size(1))[:, :, None]
        x, boxes = torch.where(real, x, 0.0), torch.where(real, boxes, 0.0)
        senders, sender_boxes, sends = x, boxes, real
        if context is not None:
            sends = real_slots(context[2], context[0].size(1))[:, :, None]
            senders, sender_boxes = torch.where(sends, context[0], 0.0), torch.where(sends, context[1], 0.0)
        values = torch.where(sends, self.value(senders), 0.0)

        if self.attends:
            weights = self._attention(x, boxes, senders, sender_boxes, sends).to(values.dtype)
            message = (weights @ self._by_head(values, self.head_width)).transpose(1, 2).flatten(2)
        else:
            message, others = values.float().sum(1, keepdim=True), sends.float().sum(1, keepdim=True)
            if context is None:
                message, others = message - values, others - 1
            if self.averages:
                message = message / others.clamp(min=1)
        return torch.where(real, x + message.to(x.dtype), 0.0)

    def _by_head(self, x: Tensor, width: int) -> Tensor:
        return x.reshape(x.size(0), x.size(1), self.heads, width).transpose(1, 2)

    def _attention(self, x: Tensor, boxes: Tensor, senders: Tensor, sender_boxes: Tensor, sends: Tensor) -> Tensor:
        """[B, heads, R, senders]. With no real sender the weights are even, and the values all zero."""
        queries, keys = self._by_head(self.query(x), self.key_width), self._by_head(self.key(senders), self.key_width)
        affinity = (queries @ keys.transpose(2, 3)).float() / math.sqrt(self.key_width)
        closeness = functional.relu(self.geometry(self._embed(boxes.float(), sender_boxes.float()).to(x.dtype))).float()
        logits = affinity + closeness.clamp(min=1e-6).log().permute(0, 3, 1, 2)
        return torch.where(sends.transpose(1, 2)[:, None], logits, -1e30).softmax(3)

    def _embed(self, boxes: Tensor, sender_boxes: Tensor) -> Tensor:
        """[B, R, senders, geometry_width]: waves of the logs of a pair's offsets and size ratios."""
        own, other = boxes[:, :, None], sender_boxes[:, None]
        size = (own[:, :, :, 2:] - own[:, :, :, :2]).clamp(min=1.0)
        other_size = (other[:, :, :, 2:] - other[:, :, :, :2]).clamp(min=1.0)
        offset = (own[:, :, :, :2] + own[:, :, :, 2:] - other[:, :, :, :2] - other[:, :, :, 2:]).abs() / (2 * size)
        pair = torch.cat([offset.clamp(min=1e-3), other_size / size], dim=3).log()
        steps = torch.arange(self.frequencies, dtype=torch.float32, device=boxes.device) / self.frequencies
        angles = (pair[:, :, :, :, None] * (100 * torch.exp(-math.log(1000.0) * steps))).flatten(3)
        return torch.cat([angles.sin(), angles.cos()], dim=3)
