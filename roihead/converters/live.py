"""What converting a live model takes, whatever its library."""

import inspect
import warnings
from collections.abc import Collection, Iterable
from typing import Any

from torch import nn

from ..detector import Detector

# What only sets values is free to differ, since the values are read.
_SETTERS = {"__init__", "__repr__", "extra_repr", "generate_anchors"}


def require_stock(part: Any, path: str, stock: type, methods: Collection[str] | None = None) -> None:
    """Refuses a part that our code replaces, if it has behaviour of its own in `methods`: by default, in any."""
    if not isinstance(part, stock):
        library = stock.__module__.split(".")[0]
        raise TypeError(f"cannot convert {path}: it is a {type(part).__name__}, not {library}'s {stock.__name__}")
    if methods is None:
        methods = [name for name, value in vars(stock).items() if inspect.isfunction(value) and name not in _SETTERS]
    for name in methods:
        if inspect.getattr_static(part, name, None) is not inspect.getattr_static(stock, name, None):
            raise ValueError(f"cannot convert {path}: {type(part).__name__} overrides {stock.__name__}.{name}")
    if isinstance(part, nn.Module) and (part._forward_hooks or part._forward_pre_hooks):
        raise ValueError(f"cannot convert {path}: it has forward hooks, which would not run")


def take_mode(detector: Detector, training: bool, copies: Iterable[nn.Module]) -> Detector:
    """Sets the mode of our own modules. The copied layers keep theirs, such as that of a frozen BatchNorm."""
    for module in set(detector.modules()) - {module for layer in copies for module in layer.modules()}:
        module.training = training
    return detector


def require_all_weights(model: nn.Module, detector: Detector) -> None:
    """`detector` is made of the parts of `model`."""
    used = {id(parameter) for parameter in detector.parameters()}
    if lost := [name for name, parameter in model.named_parameters() if id(parameter) not in used]:
        raise ValueError(f"cannot convert this model: it has weights that no R-CNN part uses, such as {lost[0]}")


def assume_usual_sizes() -> None:
    warnings.warn(
        "this model does not hold its resize rule, so images get a shorter side of 800 and a longer one of at most "
        "1333. Pass the config to convert, or set the result's transform.min_size and max_size",
        stacklevel=4,
    )
