"""Messages among the RoIs of one image. It is plain PyTorch, and exports as standard ONNX."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from .padding import real_slots

_FEATURES_PER_FREQUENCY = 8  # a sine and a cosine of each of the four numbers that relate two boxes


class Relation(nn.Module):
    """Adds to each RoI's vector a message from the RoIs of the same image.

    Padding and the RoIs of other images never contribute to a message.

    Args:
        width: the length of an RoI's vector.
        mode: with "sum" or "mean", the message is the sum or the mean of a linear function of the other RoIs. With
            "attention", an RoI attends to all RoIs, itself included. The weights depend on appearance and on where the
            boxes lie, as in Relation Networks (Hu et al., 2018). Attention takes memory for `geometry_width` numbers
            for each pair of RoIs.
        heads: the number of attention heads, which must divide `width`.
        key_width: the length of each head's queries and keys.
        geometry_width: the length of the embedding of a pair of boxes, a multiple of 8.
    """

    # The attention layers exist only if `attends` is set. As a constant, the flag makes TorchScript skip the code that
    # uses them. See "Note: conditions in TorchScript" in head/box/stage.py.
    __constants__ = ("attends",)

    def __init__(
        self, width: int, mode: str = "attention", heads: int = 16, key_width: int = 64, geometry_width: int = 64
    ) -> None:
        super().__init__()
        if mode not in ("attention", "sum", "mean"):
            raise ValueError(f"mode must be 'attention', 'sum' or 'mean', not {mode!r}")
        self.attends = mode == "attention"
        self.averages = mode == "mean"
        self.heads = heads
        self.key_width = key_width
        self.head_width = width // heads
        self.value = nn.Linear(width, width)
        if self.attends:
            if width % heads != 0:
                raise ValueError(f"heads ({heads}) must divide width ({width})")
            if geometry_width % _FEATURES_PER_FREQUENCY != 0:
                raise ValueError(f"geometry_width ({geometry_width}) must be a multiple of {_FEATURES_PER_FREQUENCY}")
            self.query = nn.Linear(width, heads * key_width)
            self.key = nn.Linear(width, heads * key_width)
            self.geometry = nn.Linear(geometry_width, heads)
            self.frequencies = geometry_width // _FEATURES_PER_FREQUENCY

    def forward(
        self,
        x: Tensor,
        boxes: Tensor,
        count: Tensor,
        context: tuple[Tensor, Tensor, Tensor] | None = None,
    ) -> Tensor:
        """Takes vectors [B, R, width], boxes [B, R, 4] and `count` [B]. Returns [B, R, width], zero in the padding.

        `context` holds the vectors, boxes and count of a second set of RoIs. If given, that set sends the messages.
        """
        is_real = real_slots(count, x.size(1))[:, :, None]
        x = torch.where(is_real, x, 0.0)
        boxes = torch.where(is_real, boxes, 0.0)
        if context is None:
            senders = x
            sender_boxes = boxes
            is_real_sender = is_real
        else:
            senders, sender_boxes, sender_count = context
            is_real_sender = real_slots(sender_count, senders.size(1))[:, :, None]
            senders = torch.where(is_real_sender, senders, 0.0)
            sender_boxes = torch.where(is_real_sender, sender_boxes, 0.0)
        values = torch.where(is_real_sender, self.value(senders), 0.0)

        if self.attends:
            weights = self._attention_weights(x, boxes, senders, sender_boxes, is_real_sender).to(values.dtype)
            message = (weights @ self._split_heads(values, self.head_width)).transpose(1, 2).flatten(2)
        else:
            message = values.float().sum(1, keepdim=True)
            num_senders = is_real_sender.float().sum(1, keepdim=True)
            if context is None:  # an RoI sends nothing to itself
                message = message - values
                num_senders = num_senders - 1
            if self.averages:
                message = message / num_senders.clamp(min=1)
        return torch.where(is_real, x + message.to(x.dtype), 0.0)

    def _split_heads(self, vectors: Tensor, head_width: int) -> Tensor:
        """Reshapes [B, R, heads * head_width] to [B, heads, R, head_width]."""
        return vectors.reshape(vectors.size(0), vectors.size(1), self.heads, head_width).transpose(1, 2)

    def _attention_weights(
        self, receivers: Tensor, boxes: Tensor, senders: Tensor, sender_boxes: Tensor, is_real_sender: Tensor
    ) -> Tensor:
        """Returns the weights [B, heads, R, senders]. With no real sender they are uniform, and the values all zero."""
        queries = self._split_heads(self.query(receivers), self.key_width)
        keys = self._split_heads(self.key(senders), self.key_width)
        appearance_logits = (queries @ keys.transpose(2, 3)).float() / math.sqrt(self.key_width)
        embedding = self._embed_box_pairs(boxes.float(), sender_boxes.float()).to(receivers.dtype)
        geometry_weights = functional.relu(self.geometry(embedding)).float()
        # Adding the logarithm multiplies each softmax weight by its geometry weight. The clamp avoids log(0).
        logits = appearance_logits + geometry_weights.clamp(min=1e-6).log().permute(0, 3, 1, 2)
        padding_logit = -1e30  # finite, so that a row of nothing but padding gives no NaN
        return torch.where(is_real_sender.transpose(1, 2)[:, None], logits, padding_logit).softmax(3)

    def _embed_box_pairs(self, boxes: Tensor, sender_boxes: Tensor) -> Tensor:
        """Returns sines and cosines [B, R, senders, geometry_width] of each pair's log offsets and log size ratios."""
        top_left = boxes[:, :, None, :2]
        bottom_right = boxes[:, :, None, 2:]
        sender_top_left = sender_boxes[:, None, :, :2]
        sender_bottom_right = sender_boxes[:, None, :, 2:]
        size = (bottom_right - top_left).clamp(min=1.0)
        sender_size = (sender_bottom_right - sender_top_left).clamp(min=1.0)
        centre_offset = (top_left + bottom_right - sender_top_left - sender_bottom_right).abs() / (2 * size)
        # The clamp avoids log(0) for two boxes with the same centre.
        log_geometry = torch.cat([centre_offset.clamp(min=1e-3), sender_size / size], dim=3).log()

        # As in the paper's sinusoidal embedding, the frequencies fall geometrically, from 100 towards 100 / 1000.
        exponents = torch.arange(self.frequencies, dtype=torch.float32, device=boxes.device) / self.frequencies
        frequencies = 100 * torch.exp(-math.log(1000.0) * exponents)
        angles = (log_geometry[:, :, :, :, None] * frequencies).flatten(3)
        return torch.cat([angles.sin(), angles.cos()], dim=3)
