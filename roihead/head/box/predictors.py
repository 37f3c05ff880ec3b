"""The predictors of other libraries, whose background is the last class and has no deltas and no mask."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .layers import init_predictor


class ClassAndBox(nn.Module):
    """Predicts logits [K, classes + 1] and deltas from [K, features].

    Args:
        background_logits: how many outputs `cls_score` has for the background. A softmax classifier has 1 and a sigmoid
            classifier 0. A Seesaw classifier has 2, for "object" and "no object". `forward` always returns exactly one
            background logit.
        box_features: if not 0, the first `box_features` features predict only the deltas, and the rest only the logits.
        features: the number of input features.
        classes: the number of classes, without the background.
        class_agnostic: whether one set of deltas serves all classes.
        classifier: makes `cls_score` from its numbers of inputs and outputs.
        width: how many deltas a box has.
    """

    def __init__(
        self,
        features: int,
        classes: int,
        class_agnostic: bool = False,
        classifier: Callable[[int, int], nn.Linear] = nn.Linear,
        background_logits: int = 1,
        box_features: int = 0,
        width: int = 4,
    ) -> None:
        super().__init__()
        self.cls_score = classifier(features - box_features, classes + background_logits)
        self.bbox_pred = nn.Linear(box_features or features, width if class_agnostic else width * classes)
        self.background_logits = background_logits
        self.box_features = box_features
        init_predictor(self.cls_score, self.bbox_pred)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = x.flatten(1)
        if self.box_features > 0:
            logits = self.cls_score(x[:, self.box_features :])
            deltas = self.bbox_pred(x[:, : self.box_features])
        else:
            logits = self.cls_score(x)
            deltas = self.bbox_pred(x)
        if self.background_logits == 0:
            logits = functional.pad(logits, [0, 1])  # appends a background logit of 0, which a sigmoid ignores
        elif self.background_logits == 2:
            # A softmax over two logits equals the sigmoid of their difference, here "no object" minus "object".
            logits = torch.cat([logits[:, :-2], logits[:, -1:] - logits[:, -2:-1]], dim=1)
        return logits, deltas


def _normalise(values: Tensor, power: float, eps: float) -> Tensor:
    """Divides by the norm over the channels, raised to `power`. It works in fp32, since squares overflow fp16."""
    values_fp32 = values.float()
    # The tiny lower limit keeps the gradient of the root finite for a vector of zeros.
    squared_norm = values_fp32.square().sum(1, keepdim=True).clamp(min=1e-30)
    return (values_fp32 / (squared_norm.pow(power / 2) + eps)).to(values.dtype)


class NormalisedLinear(nn.Linear):
    """Gives the cosine of the features and each class's weights, times `temperature`.

    `sizes` are the arguments of `nn.Linear`. The features and the weights are each divided by `norm ** power + eps`, so
    the result is a true cosine when `power` is 1.
    """

    def __init__(self, *sizes: Any, temperature: float, power: float, eps: float) -> None:
        super().__init__(*sizes)
        self.temperature = temperature
        self.power = power
        self.eps = eps

    def forward(self, input: Tensor) -> Tensor:
        x = _normalise(input, self.power, self.eps)
        weight = _normalise(self.weight, self.power, self.eps)
        return functional.linear(x * self.temperature, weight, self.bias)


class NormalisedConv2d(nn.Conv2d):
    """Applies `NormalisedLinear` at each pixel."""

    def __init__(self, in_width: int, width: int, *, temperature: float, power: float, eps: float) -> None:
        super().__init__(in_width, width, 1)
        self.temperature = temperature
        self.power = power
        self.eps = eps

    def forward(self, input: Tensor) -> Tensor:
        x = _normalise(input, self.power, self.eps)
        weight = _normalise(self.weight, self.power, self.eps)
        return functional.conv2d(x * self.temperature, weight, self.bias)
