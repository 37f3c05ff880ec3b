"""Makes a model agree with a pickled whole model in all that is not a tensor of its state dict.

The pickle holds each module's attributes, such as the anchors, the sizes and the thresholds, and the model takes those.
It holds no code, so a part of another class, or one with a hook, is refused.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..converters import convert
from ..detector import Detector
from . import unpickling
from .checkpoints import Checkpoint, list_a_few

# Attributes that are not settings: torch's own bookkeeping, and what a model changes as it is used.
_SKIPPED_ATTRIBUTES = {
    *vars(nn.Module()),
    "map_levels",
    "class_names",
    "_has_warned",
    "trained_on",
    "class_thresholds",
    "skeleton",
}
# Each set holds classes that compute the same in eval mode.
_EQUIVALENT_CLASSES = (
    {"BatchNorm2d", "FrozenBatchNorm2d", "SyncBatchNorm"},
    {"Conv2dNormActivation", "ConvNormActivation", "ConvBNActivation", "ConvBNReLU"},
    {"Identity", "Dropout", "Dropout2d"},
)
_DECIMALS = 6  # rounding makes a float32 equal to the float64 that it came from


@dataclass
class _Difference:
    """An attribute that was pickled with another value than the model has."""

    owner: object
    path: str
    name: str
    stored: Any

    def __str__(self) -> str:
        live = vars(self.owner)[self.name]
        return f"{self.path}{self.name} is {_comparable(self.stored)}, not {_comparable(live)}"


def follow_pickled_model(model: nn.Module, checkpoint: Checkpoint, name: str) -> nn.Module:
    """Returns the model with the settings of the checkpoint's pickled model, if it holds one.

    Args:
        name: the model's name, for messages.
    """
    if "" not in checkpoint.modules:
        return model
    stored_libraries = {_class_of(attributes).split(".")[0] for attributes in checkpoint.modules.values()}
    if _class_of(checkpoint.modules.get("rpn.", {})).startswith("roihead.") and not isinstance(model, Detector):
        model = convert(model)
    elif isinstance(model, Detector) and stored_libraries & {"detectron2", "mmdet"}:
        return model  # that library's config has the settings, and the modules have other paths here

    other_code: list[str] = []
    differences: list[_Difference] = []
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        if prefix in checkpoint.modules and not path.startswith("rescaler"):  # scripting fills the rescaler
            attributes = checkpoint.modules[prefix]
            other_code += _other_code(attributes, module, path or "the model")
            differences += _differences(attributes, module, prefix)
    other_code += [str(difference) for difference in differences if not _is_plain(difference.stored)]
    if other_code:
        raise ValueError(
            f"the model in {checkpoint.path} is not built as {name} is: {list_a_few(other_code)}. As MODEL, give a "
            f"file.py:factory that builds it as training did. To use only its tensors, save its state_dict()"
        )
    for difference in differences:
        # This passes over `__setattr__`, which would take a stored value for a user's change.
        vars(difference.owner)[difference.name] = difference.stored
    return model


def other_settings(model: nn.Module, checkpoint: Checkpoint) -> list[str]:
    """Returns a phrase for each setting that the checkpoint's pickled model has otherwise than `model`."""
    phrases: list[str] = []
    for path, module in model.named_modules():
        phrases += map(str, _differences(checkpoint.modules.get(f"{path}.", {}), module, f"{path}."))
    return phrases


def _class_of(attributes: dict[str, Any]) -> str:
    name: str = attributes.get(unpickling.CLASS_KEY, "")
    return name


def _other_code(attributes: dict[str, Any], live: nn.Module, path: str) -> Iterator[str]:
    """Yields a phrase if a pickled module computes with other code than `live` does."""
    stored_children = [name for name, child in attributes["_modules"].items() if child is not None]
    live_children = [name for name, child in live._modules.items() if child is not None]
    stored_class = _class_of(attributes).rpartition(".")[2]
    live_class = type(live).__name__
    # torch.fx replaces a module's class and keeps its behaviour. Older torchvisions had a bare convolution where there
    # is now a block, and a flat list of mask layers.
    is_traced = _class_of(attributes).startswith("torch.fx.")
    is_older = (stored_class == "Conv2d" and isinstance(live, nn.Sequential)) or "mask_fcn1" in stored_children
    if is_traced or is_older:
        return
    both_classes = {stored_class, live_class}
    if len(both_classes) > 1 and not any(both_classes <= classes for classes in _EQUIVALENT_CLASSES):
        yield f"{path} is a {stored_class}, not a {live_class}"
    elif set(stored_children) != set(live_children):
        yield f"{path} has the parts {', '.join(stored_children)}, not {', '.join(live_children)}"
    elif any(name not in vars(live) and callable(getattr(type(live), name, None)) for name in attributes):
        yield f"{path} has a replaced method"
    elif _has_hooks(attributes) and not (live._forward_hooks or live._forward_pre_hooks):
        yield f"{path} has a forward hook"


def _has_hooks(attributes: dict[str, Any]) -> bool:
    """Returns whether a pickled module has a forward hook other than a pruning mask, which is in its tensors."""
    hooks = [*attributes.get("_forward_hooks", {}).values(), *attributes.get("_forward_pre_hooks", {}).values()]
    return any(not getattr(hook, "name", "").startswith("torch.nn.utils.prune.") for hook in hooks)


def _differences(stored_attributes: dict[str, Any], live: object, path: str) -> Iterator[_Difference]:
    """Yields each attribute of `live` that was pickled with another value, also within objects such as a box coder."""
    for name, value in vars(live).items():
        if name not in stored_attributes or name in _SKIPPED_ATTRIBUTES:
            continue
        if name == "scales" and hasattr(live, "featmap_names"):  # torchvision's pooler finds them on its first call
            continue
        if isinstance(live, nn.Module) and f"{name}_orig" in live._parameters:  # a hook computes this weight
            continue
        stored = unpickling.arrays_to_tensors(stored_attributes[name])
        if isinstance(stored, torch.device | torch.dtype):  # where the model ran is no setting of it
            continue
        if _comparable(stored) != _comparable(value):
            yield _Difference(live, path, name, stored)
        elif isinstance(stored, unpickling.Inert) and isinstance(stored.state, dict) and hasattr(value, "__dict__"):
            yield from _differences(stored.state, value, f"{path}{name}.")


def _is_plain(value: Any) -> bool:
    """Returns whether the value is made of numbers, text, tensors, lists and dicts alone."""
    if type(value) is dict:
        return all(_is_plain(item) for item in value.values())
    if isinstance(value, list | tuple):
        return all(_is_plain(item) for item in value)
    return isinstance(value, int | float | str | Tensor | None)


def _comparable(value: Any) -> Any:
    """Returns the value as numbers, text, lists and dicts. An object becomes the name of its class."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, unpickling.Inert):
        return f"a {value.name.rpartition('.')[2]}"
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_comparable(item) for item in value]
    if isinstance(value, float):
        return round(value, _DECIMALS)
    if isinstance(value, int | str | None):
        return value
    if isinstance(value, type) and issubclass(value, unpickling.Inert):  # a pickled function or class
        return value.name.rpartition(".")[2]
    return getattr(value, "__name__", f"a {type(value).__name__}")
