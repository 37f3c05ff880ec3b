"""Turns other libraries' detectors into ours: a file for each library."""

from torch import nn

from ..detector import Detector


def convert(model: nn.Module) -> Detector:
    """A new module with the call, the results and the state dict of a torchvision R-CNN, on roihead's ops.

    It holds copies of the model's backbone and layers, so the model stays as it was. Scripted, it returns
    (losses, detections), as torchvision's does. Raises TypeError or ValueError that names what it cannot convert.
    """
    if not any(base.__module__.startswith("torchvision.") for base in type(model).__mro__):
        raise TypeError(f"convert takes an eager torchvision R-CNN, but got a {type(model).__name__}")
    from .torchvision import from_torchvision

    return from_torchvision(model)
