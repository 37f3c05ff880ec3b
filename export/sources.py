"""Builds the model that the command line names, and loads its weights."""

import importlib
import importlib.machinery
import sys
import types
import warnings
from pathlib import Path
from typing import Any

from torch import nn

from .checkpoints import Checkpoint
from .files import require_file

# A builder's options that the length of a weight gives away.
_COUNTED = {
    "num_classes": "roi_heads.box_predictor.cls_score.bias",
    "num_keypoints": "roi_heads.keypoint_predictor.kps_score_lowres.bias",
}


def load_model(source: str, weights: str | None) -> tuple[nn.Module, list[str] | None]:
    """Returns the model, and its class names where they are known.

    Args:
        source: a torchvision name, `module:factory` or `file.py:factory`.
        weights: a checkpoint. For a torchvision name, also the name of its published weights.
    """
    if ":" in source:
        checkpoint = None if weights is None else Checkpoint.read(weights)
        model = _call_factory(*source.rsplit(":", 1))
        if checkpoint:
            checkpoint.strip_prefix(model.state_dict())
    else:
        models = _torchvision_models(source)
        published = models.get_model_weights(source)
        if weights in (*published.__members__, "DEFAULT"):
            return models.get_model(source, weights=weights), list(published[weights].meta["categories"])
        checkpoint = None if weights is None else Checkpoint.read(weights)
        model = _build_for(checkpoint, models, source)
    if checkpoint is None:
        return model, None
    checkpoint.load_into(model, source)
    return model, checkpoint.notes.get("class_names")


def _build_for(checkpoint: Checkpoint | None, models: Any, name: str) -> nn.Module:
    counts = {}
    if checkpoint:
        checkpoint.strip_prefix(_COUNTED.values())
        counts = {option: checkpoint.state[key].numel() for option, key in _COUNTED.items() if key in checkpoint.state}
    model: nn.Module = models.get_model(name, weights=None, weights_backbone=None, **counts)
    if checkpoint and (eps := _frozen_norm_eps(checkpoint, name)) is not None:
        for path, layer in model.named_modules():
            if isinstance(layer, nn.BatchNorm2d) and f"{path}.num_batches_tracked" not in checkpoint.state:
                layer.eps = eps
    return model


def _frozen_norm_eps(checkpoint: Checkpoint, name: str) -> float | None:
    """torchvision sets eps to 0 with its first ResNet-50 detectors' COCO weights, and no state dict says so."""
    eps: float | None = checkpoint.notes.get("frozen_norm_eps")
    is_frozen = "backbone.body.bn1.running_var" in checkpoint.state and not any(
        "num_batches" in k for k in checkpoint.state
    )
    if eps is not None or not (is_frozen and name.endswith("resnet50_fpn")):
        return eps
    flags = getattr(checkpoint.notes.get("args"), "state", None)  # those of torchvision's reference training script
    if isinstance(flags, dict) and "weights" in flags:
        return 0.0 if flags["weights"] and "LEGACY" not in str(flags["weights"]) else None
    warnings.warn(
        f"taking BatchNorm's eps to be 1e-5. If training started from {name}'s COCO weights it was 0, and results "
        "will differ a little: to be exact, give a file.py:factory that builds the model as training did",
        stacklevel=4,
    )
    return None


def _torchvision_models(name: str) -> Any:
    try:
        from torchvision import models
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"the model name {name} needs torchvision. Install it with pip") from error
    known = [model for model in models.list_models(models.detection) if "rcnn" in model]
    if name not in known:
        raise ValueError(f"{name} is not module:factory, file.py:factory, or one of torchvision's {', '.join(known)}")
    return models


def _call_factory(home: str, name: str) -> nn.Module:
    # The code may import its neighbours, as it could under `python file.py` or `python -m module`.
    is_file = home.endswith(".py")
    sys.path.insert(0, str(Path(home).parent.resolve() if is_file else Path.cwd()))
    if is_file:
        loader = importlib.machinery.SourceFileLoader(f"_roihead_source_{Path(home).stem}", str(require_file(home)))
        module = sys.modules[loader.name] = types.ModuleType(loader.name)
        module.__file__ = home
        loader.exec_module(module)
    else:
        module = importlib.import_module(home)
    names = vars(module)
    if not callable(names.get(name)):
        raise ValueError(f"{home} has no function {name}")
    model = names[name]()
    if not isinstance(model, nn.Module):
        raise TypeError(f"{home}:{name} must return a model, but returned a {type(model).__name__}")
    return model
