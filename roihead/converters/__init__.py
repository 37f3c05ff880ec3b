"""Turns other libraries' detectors into ours, from a live model or from a config."""

from typing import Any

from torch import nn

from ..detector import Detector


def library_of(model: object) -> str | None:
    """The package that the model's class comes from or derives from, if it is one that `convert` knows."""
    packages = [base.__module__.split(".")[0] for base in type(model).__mro__]
    return next((package for package in packages if package in ("torchvision", "detectron2", "mmdet")), None)


def convert(model: nn.Module, config: Any = None) -> Detector:
    """A new module with the call and the results of a torchvision R-CNN, on roihead's ops.

    It holds copies of the model's backbone and layers, so the model stays as it was. Scripted, it returns
    (losses, detections), as torchvision's does. Raises TypeError or ValueError that names what it cannot convert.

    Args:
        model: from torchvision, whose state dict the result also has. Or from detectron2 or MMDetection 3, whose
            labels it keeps.
        config: for those two, the config that says how images are resized. By default `model.cfg`.
    """
    library = library_of(model)
    if library is None:
        raise TypeError(
            f"convert takes an eager torchvision R-CNN, or one of detectron2 or MMDetection, "
            f"but got a {type(model).__name__}"
        )
    if library == "torchvision":
        if config is not None:
            raise ValueError("a torchvision model holds all of its settings, so convert takes no config with it")
        from .torchvision import from_torchvision

        return from_torchvision(model)
    from .detectron2 import live as detectron2
    from .mmdetection import live as mmdetection

    source = detectron2 if library == "detectron2" else mmdetection
    detector: Detector = source.from_model(model, getattr(model, "cfg", None) if config is None else config)
    return detector
