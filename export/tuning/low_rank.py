"""Replaces a layer by two thin ones, from a truncated SVD of its responses (Zhang et al., 2015).

The SVD is of what the layer gives on real images, and not of its weights. That allows far lower ranks, since a data set
uses few of the directions that the weights span.
"""

import functools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from roihead.data.images import Pixels
from roihead.detector import Detector

from .arithmetic import model_inputs, observing

Layer = nn.Linear | nn.Conv2d
_RANK_MULTIPLE = 16  # runtimes work on blocks of this many channels
_GEOMETRY = ("kernel_size", "stride", "padding", "dilation", "padding_mode")


def can_factorise(layer: nn.Module) -> bool:
    """Tells whether this is a plain linear layer or convolution, with no groups, hook or override."""
    is_plain = type(layer) is nn.Linear or (type(layer) is nn.Conv2d and layer.groups == 1)
    return is_plain and not (layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer))


def rank_for(layer: Layer, share: float) -> int | None:
    """Returns the rank at which a layer does about this share of its arithmetic, or None if no rank saves any."""
    outputs, inputs = layer.weight.flatten(1).shape
    break_even = inputs * outputs / (inputs + outputs)
    rank = max(round(share * break_even / _RANK_MULTIPLE), 1) * _RANK_MULTIPLE
    return rank if rank < break_even else None


class Responses:
    """The mean and the principal directions of one layer's outputs."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        channels = len(layer.weight)
        self._count = 0
        self._sum = torch.zeros(channels, dtype=torch.float64)
        self._products = torch.zeros(channels, channels, dtype=torch.float64)

    def add(self, output: Tensor) -> None:
        if isinstance(self._layer, nn.Conv2d):
            output = output.movedim(1, -1)
        rows = output.reshape(-1, len(self._sum))
        self._count += len(rows)
        self._sum += rows.sum(0)
        self._products += rows.T @ rows

    @property
    def _mean(self) -> Tensor:
        return self._sum / max(self._count, 1)

    @functools.cached_property
    def _directions(self) -> Tensor:
        """[channels, channels], with a column for each direction, by falling variance."""
        covariance = self._products / max(self._count, 1) - torch.outer(self._mean, self._mean)
        directions: Tensor = torch.linalg.eigh(covariance).eigenvectors.flip(1)
        return directions

    def factorise(self, rank: int) -> nn.Sequential:
        """Returns two layers that give the layer's output, projected onto its first `rank` directions."""
        layer = self._layer
        # The first directions have far larger values than the last, and INT8 has one scale for all of them. A rotation
        # spreads them evenly over the channels between the two layers, and does not change the result.
        noise = torch.randn(rank, rank, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
        basis = self._directions[:, :rank] @ torch.linalg.qr(noise).Q
        bias = torch.zeros_like(self._mean) if layer.bias is None else layer.bias.double()

        first: Layer
        second: Layer
        # On the meta device they draw no random weights, which would advance the caller's generator.
        if isinstance(layer, nn.Linear):
            first = nn.Linear(layer.in_features, rank, device="meta")
            second = nn.Linear(rank, layer.out_features, device="meta")
        else:
            geometry = {name: getattr(layer, name) for name in _GEOMETRY}
            first = nn.Conv2d(layer.in_channels, rank, **geometry, device="meta")
            second = nn.Conv2d(rank, layer.out_channels, 1, device="meta")
        _set_parameters(first, basis.T @ layer.weight.flatten(1).double(), basis.T @ (bias - self._mean))
        _set_parameters(second, basis, self._mean)
        return nn.Sequential(first, second).eval()


def _set_parameters(layer: Layer, weight: Tensor, bias: Tensor) -> None:
    layer.weight = nn.Parameter(weight.float().reshape(layer.weight.shape).contiguous(), requires_grad=False)
    layer.bias = nn.Parameter(bias.float(), requires_grad=False)


def measure_responses(model: Detector, layers: Sequence[Layer], views: Iterable[Pixels]) -> dict[Layer, Responses]:
    """Runs the model on these views, and returns the responses of each of these layers."""
    responses = {layer: Responses(layer) for layer in layers}
    with observing(layers, lambda layer, _, output: responses[layer].add(output)):
        for view in views:
            model.detect(*model_inputs(model, view))
    return responses
