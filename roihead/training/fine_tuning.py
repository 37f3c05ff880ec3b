"""Says which weights a run starts from, and freezes those that it is to keep."""

from torch import nn

from ..models.sources import ModelSource
from ..models.sources.base import RANDOM_WEIGHTS
from ..models.sources.config import CheckpointSource
from .model import StartingModel


def describe_weights(start: StartingModel, source: ModelSource, weights: str | None) -> str:
    """Returns the line that says what was loaded, and from where."""
    if weights not in (None, RANDOM_WEIGHTS):
        origin = str(weights)
    elif isinstance(source, CheckpointSource):
        origin = source.name
    elif source.is_name and weights is None:
        origin = f"the published weights of {source.name}"
    elif source.is_code:
        return "  weights: none loaded, so they are as the factory sets them"
    else:
        return "  weights: none loaded, so all are random"
    if start.kept:
        return f"  weights: loaded the backbone, the pyramid, the RPN and the head from {origin}"
    return f"  weights: loaded the backbone from {origin}. The pyramid, the RPN and the head are random"


def freeze_backbone(start: StartingModel) -> str:
    """Keeps the backbone's weights and statistics as they are. Returns the line that says so.

    The pyramid is frozen with it if it was loaded too. A new pyramid has to learn.
    """
    backbone = start.model.backbone
    frozen: nn.Module = backbone if start.kept else getattr(backbone, "body", backbone)
    frozen.requires_grad_(False)
    for layer in frozen.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.eval()
    parameters = list(start.model.parameters())
    total = sum(parameter.numel() for parameter in parameters)
    trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    part = "the backbone and its pyramid" if frozen is backbone else "the backbone"
    return f"  frozen: {part}, so {trained:,} of {total:,} parameters train"
