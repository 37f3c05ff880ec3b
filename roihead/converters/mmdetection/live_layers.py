"""Modules that give the layers of a live MMDetection model the calls that roihead's detector makes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class Backbone(nn.Module):
    """Runs a backbone and its neck. Each of HTC's and SCNet's context heads then appends a map."""

    def __init__(self, body: nn.Module, neck: nn.Module, context_heads: Sequence[nn.Module]) -> None:
        super().__init__()
        self.body = body
        self.neck = neck
        self.context_heads = nn.ModuleList(context_heads)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        pyramid = self.neck(self.body(images))
        maps = list(pyramid)
        for head in self.context_heads:
            _logits, context = head(pyramid)
            maps.append(context)
        return {str(level): feature_map for level, feature_map in enumerate(maps)}


class OneBackgroundLogit(nn.Module):
    """Gives a predictor's background exactly one logit, as `ClassAndBox` does.

    A sigmoid classifier has no background logit, so a zero is appended. Seesaw's last two logits are for "object" and
    "no object". Only their difference affects the softmax over the two, so that difference replaces them.
    """

    def __init__(self, predictor: nn.Module, num_background_logits: int) -> None:
        super().__init__()
        self.predictor = predictor
        self.num_background_logits = num_background_logits

    def forward(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        logits, deltas = self.predictor(pooled)
        if self.num_background_logits == 0:
            # Append a background logit of 0 as the last column.
            return functional.pad(logits, [0, 1]), deltas
        class_logits = logits[:, :-2]
        object_logit = logits[:, -2:-1]
        no_object_logit = logits[:, -1:]
        return torch.cat([class_logits, no_object_logit - object_logit], dim=1), deltas


class DoubleHead(nn.Module):
    """Splits the output of `DoublePooler` into the two inputs of a `DoubleConvFCBBoxHead`."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head = head

    def forward(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        enlarged_box, box = pooled.chunk(2, dim=1)
        logits, deltas = self.head(box.contiguous(), enlarged_box)
        return logits, deltas


class HtcMaskHeads(nn.Module):
    """Runs HTC's mask heads, each on the features of the previous head, and returns the last head's logits."""

    def __init__(self, heads: Sequence[nn.Module]) -> None:
        super().__init__()
        self.earlier_heads = nn.ModuleList(heads[:-1])
        self.last_head = heads[-1]

    def forward(self, pooled: Tensor) -> Tensor:
        features = None
        for head in self.earlier_heads:
            features = head(pooled, features, return_logits=False)
        logits: Tensor = self.last_head(pooled, features, return_feat=False)
        return logits


class RelayPooler(nn.Module):
    """Adds to the pooled mask features what SCNet's relay head makes of the last box head's features."""

    def __init__(self, mask_pool: nn.Module, box_pool: nn.Module, box_head: nn.Module, relay_head: Any) -> None:
        super().__init__()
        self.mask_pool = mask_pool
        self.box_pool = box_pool
        self.box_head = box_head
        self.relay = relay_head.fc
        self.upsample = relay_head.upsample
        self.shape = [relay_head.out_conv_channels, relay_head.roi_feat_size, relay_head.roi_feat_size]

    def forward(self, features: list[Tensor], boxes: Tensor, image_index: Tensor) -> Tensor:
        _logits, _deltas, box_features = self.box_head(
            self.box_pool(features, boxes, image_index), return_shared_feat=True
        )
        # These are the relay head's own steps. Its `forward` returns None when there are no boxes.
        relayed = self.upsample(self.relay(box_features).unflatten(1, self.shape))
        pooled: Tensor = self.mask_pool(features, boxes, image_index) + relayed
        return pooled
