"""The attribute branch: it classifies or regresses fields of the labels, such as a pose or an area."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import msgspec
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...structures.attributes import Attribute
from ..copying import copy_module
from ..layers import kaiming_init
from ..probe import probe
from ..resizing import WEIGHT_STD
from ..roi_head import RoIHead
from ..sampling.samples import Samples
from ..tensors import at_least_fp32
from .branch import Branch, RoIs

BRANCH_NAME = "attributes"
_CONV_WIDTH = 64
_HIDDEN_WIDTH = 256


class AttributePredictor(nn.Module):
    """Predicts one attribute. Its target [N] is a value's index or a number, and NaN for an object that has none.

    A length or an area is predicted as a multiple of its box's, which no resize changes. Its kind then moves it between
    the resized image's pixels and the original's.
    """

    def __init__(self, attribute: Attribute) -> None:
        super().__init__()
        self.column = attribute.column
        self.is_number = attribute.type == "number"
        self.mean = float(attribute.mean)
        self.std = float(attribute.std)
        self.size_power = attribute.size_power
        self.linear = nn.Linear(_HIDDEN_WIDTH, len(attribute.values) if attribute.values else 1)
        nn.init.normal_(self.linear.weight, std=WEIGHT_STD)
        nn.init.zeros_(self.linear.bias)

    def forward(self, x: Tensor) -> Tensor:
        return at_least_fp32(self.linear(x))

    def decode(self, raw: Tensor, boxes: Tensor) -> Tensor:
        if not self.is_number:
            return raw.argmax(1).to(torch.int32)
        # An fp16 export leaves a division in fp32, and so all that follows it. Large numbers would overflow otherwise.
        return (raw[:, 0] / (1 / self.std) + self.mean) * self._unit(boxes)

    def loss(self, raw: Tensor, target: Tensor, samples: Samples) -> Tensor:
        target = target.float()
        is_counted = ~target.isnan() & (samples.weights > 0)
        target = torch.where(is_counted, target, 0.0)
        if self.is_number:
            standardised = (target / self._unit(samples.gt_boxes) - self.mean) / self.std
            losses = functional.smooth_l1_loss(raw[:, 0], standardised, reduction="none")
        else:
            losses = functional.cross_entropy(raw, target.long(), reduction="none")
        return (losses * is_counted).sum() / is_counted.sum().clamp(min=1)

    def _unit(self, boxes: Tensor) -> Tensor:
        """Returns each box's side or area, or 1 for a number that does not grow with its object."""
        if self.size_power == 0:
            return torch.ones_like(boxes[:, 0])
        sides = boxes[:, 2:4] if boxes.size(1) == 5 else boxes[:, 2:] - boxes[:, :2]
        area = (sides[:, 0] * sides[:, 1]).clamp(min=1e-6)  # padding has boxes of no size
        return area if self.size_power == 2 else area.sqrt()


class AttributeBranch(Branch):
    """Gives each attribute as an output of its name: a number, or the index of a value.

    Args:
        pool: the pooler, whose result for one box has the shape `pooled_shape` [C, H, W].
    """

    def __init__(self, attributes: Sequence[Attribute], pool: nn.Module, pooled_shape: Sequence[int]) -> None:
        kinds = {attribute.column: attribute.kind for attribute in attributes}
        super().__init__(outputs=kinds, targets=kinds)
        # As text, which a scripted branch keeps.
        self.attributes_json = json.dumps([dataclasses.asdict(attribute) for attribute in attributes])
        channels, height, width = pooled_shape
        self.pool = pool
        self.layers = nn.Sequential(
            nn.Conv2d(channels, _CONV_WIDTH, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.Flatten(),
            nn.Linear(_CONV_WIDTH * height * width, _HIDDEN_WIDTH),
            nn.ReLU(inplace=True),
        )
        kaiming_init(self.layers[0])
        # The type is `Any` because mypy cannot see the methods of the modules in a ModuleList.
        self.predictors: Any = nn.ModuleList(AttributePredictor(attribute) for attribute in attributes)

    def forward(self, features: list[Tensor], rois: RoIs, earlier: dict[str, Tensor]) -> dict[str, Tensor]:
        x = self.layers(self.pool(features, rois.boxes, rois.image_index))
        outputs: dict[str, Tensor] = {}
        for predictor in self.predictors:
            raw = predictor(x)
            outputs[predictor.column + ".raw"] = raw
            outputs[predictor.column] = predictor.decode(raw, rois.boxes)
        return outputs

    def losses(self, outputs: dict[str, Tensor], targets: dict[str, Tensor], samples: Samples) -> dict[str, Tensor]:
        losses: dict[str, Tensor] = {}
        for predictor in self.predictors:
            column = predictor.column
            losses["loss_attribute_" + column] = predictor.loss(outputs[column + ".raw"], targets[column], samples)
        return losses


def attributes_of(head: nn.Module) -> list[Attribute]:
    """Returns the attributes that a head predicts. The head may be scripted."""
    for module in head.modules():
        if hasattr(module, "attributes_json"):
            return msgspec.json.decode(str(module.attributes_json), type=list[Attribute])
    return []


def set_attributes(head: RoIHead, attributes: Sequence[Attribute]) -> None:
    """Makes a head predict exactly these attributes. Those that it has already keep their weights, value by value."""
    pool = copy_module(head.box_roi_pool)
    pooled_shape = probe(pool, [], head.in_channels, head.coder.box_width).shape[1:]
    branch = AttributeBranch(attributes, pool, pooled_shape).train(head.training)
    others = dict(head.branches.items())
    earlier = others.pop(BRANCH_NAME, None)
    if isinstance(earlier, AttributeBranch):
        _keep_weights(earlier, branch)
    elif earlier is not None:
        raise ValueError(f"the model has a branch named {BRANCH_NAME!r}, which --attributes needs. Rename it")
    head._init_branches(others | {BRANCH_NAME: branch}, head.output_kinds["boxes"])
    head.branches.training = head.training


@torch.no_grad()
def _keep_weights(old: AttributeBranch, new: AttributeBranch) -> None:
    new.pool = old.pool
    new.layers = old.layers
    earlier = {item.name: (item, predictor) for item, predictor in zip(attributes_of(old), old.predictors, strict=True)}
    for attribute, predictor in zip(attributes_of(new), new.predictors, strict=True):
        if attribute.name not in earlier:
            continue
        old_attribute, old_predictor = earlier[attribute.name]
        if (old_attribute.type, old_attribute.size_power) != (attribute.type, attribute.size_power):
            continue
        old_rows = {value: row for row, value in enumerate(old_attribute.values or [""])}  # a number has one row
        for row, value in enumerate(attribute.values or [""]):
            if value in old_rows:
                predictor.linear.weight[row] = old_predictor.linear.weight[old_rows[value]]
                predictor.linear.bias[row] = old_predictor.linear.bias[old_rows[value]]
