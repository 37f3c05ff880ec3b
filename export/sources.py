"""Builds the model that the command line names, and loads its weights."""

import importlib
import importlib.machinery
import sys
import types
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

# A builder's options that the length of a weight gives away.
_COUNTED = {
    "num_classes": "roi_heads.box_predictor.cls_score.bias",
    "num_keypoints": "roi_heads.keypoint_predictor.kps_score_lowres.bias",
}


def load_model(source: str, weights: str | None) -> tuple[nn.Module, list[str] | None]:
    """Returns the model, and its class names where they are known.

    Args:
        source: a torchvision name, `module:factory` or `file.py:factory`.
        weights: a file with a state dict, bare or under `model`. For a torchvision name, also the name of
            its published weights.
    """
    if ":" in source:
        state, notes = _read_checkpoint(weights)
        model = _call_factory(*source.rsplit(":", 1))
    else:
        models = _torchvision_models(source)
        published = models.get_model_weights(source)
        if weights in (*published.__members__, "DEFAULT"):
            return models.get_model(source, weights=weights), list(published[weights].meta["categories"])
        state, notes = _read_checkpoint(weights)
        counts = {option: len(state[key]) for option, key in _COUNTED.items() if state and key in state}
        model = models.get_model(source, weights=None, weights_backbone=None, **counts)
        _restore_norm_eps(model, source, state, notes)
    if state is not None:
        try:
            model.load_state_dict(state)
        except RuntimeError as error:
            raise ValueError(f"{weights} does not fit {source}. {str(error)[:1500]}") from error
    return model, notes.get("class_names")


def _restore_norm_eps(model: nn.Module, name: str, state: dict[str, Tensor] | None, notes: dict[str, Any]) -> None:
    """torchvision sets eps to 0 with its first ResNet-50 detectors' COCO weights, and no state dict says so."""
    if notes.get("frozen_norm_eps") is not None:
        for path, layer in model.named_modules():
            if isinstance(layer, nn.BatchNorm2d) and f"{path}.num_batches_tracked" not in (state or {}):
                layer.eps = notes["frozen_norm_eps"]
    elif state and name.endswith("resnet50_fpn") and "backbone.body.bn1.num_batches_tracked" not in state:
        warnings.warn(
            f"taking BatchNorm's eps to be 1e-5. If training started from {name}'s COCO weights it was 0, and results "
            "will differ a little: to be exact, give a file.py:factory that builds the model as training did",
            stacklevel=3,
        )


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
        loader = importlib.machinery.SourceFileLoader(f"_roihead_source_{Path(home).stem}", home)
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


def _read_checkpoint(path: str | None) -> tuple[dict[str, Tensor] | None, dict[str, Any]]:
    """The state dict, and whatever is stored beside it."""
    if path is None:
        return None, {}
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no file {path}")
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file can raise nearly anything
        raise ValueError(f"{path} is damaged, or holds more than tensors. Save the model's state_dict()") from error
    if not isinstance(state, dict):
        raise ValueError(f"{path} holds a {type(state).__name__}, not a state dict")
    return (state["model"], state) if isinstance(state.get("model"), dict) else (state, {})
