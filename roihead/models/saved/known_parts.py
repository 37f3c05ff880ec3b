"""The classes and functions that a stored model may name. Nothing else is imported, built or called for a file."""

import dataclasses
import importlib
import re
from typing import Any

from torch import nn

_LAYER_PACKAGES = ("torch.nn.modules", "torchvision.ops", "timm.layers")
_OUR_PACKAGES = ("roihead.detector", "roihead.head", "roihead.ops", "roihead.converters")
_MODULE_PACKAGES = (*_LAYER_PACKAGES, *_OUR_PACKAGES, "torchvision.models", "timm.models")
# Classes that hold settings and are no torch modules. So are the dataclasses of `_OUR_PACKAGES`.
_SETTINGS_CLASSES = {
    "timm.layers.format.Format",
    "timm.models._features.FeatureInfo",
    "torchvision.models.detection._utils.BalancedPositiveNegativeSampler",
    "torchvision.models.detection._utils.BoxCoder",
    "torchvision.models.detection._utils.Matcher",
    "torchvision.ops.poolers.LevelMapper",
}
_ACTIVATIONS = ("elu", "gelu", "hardsigmoid", "hardswish", "leaky_relu", "mish", "relu", "relu6", "sigmoid", "silu")
_FUNCTIONS = (
    *(f"torch.nn.functional.{name}" for name in _ACTIVATIONS),
    "torch.relu",
    "torch.sigmoid",
    "torch.tanh",
    "torchvision.ops.boxes.box_iou",
)
# All that Python puts into a class whose body has only a constructor.
_CONSTRUCTOR_ONLY = {
    "__annotations__",
    "__doc__",
    "__firstlineno__",
    "__init__",
    "__module__",
    "__static_attributes__",
}


def known_class(name: str) -> Any:
    """Returns the class with this dotted name, or None if a file may not name it."""
    if name in _SETTINGS_CLASSES:
        return _import(name)
    if not _is_within(name, _MODULE_PACKAGES):
        return None
    found = _import(name)
    if not isinstance(found, type) or dotted_name(found) != name:  # it may be one that the package has imported
        return None
    is_our_dataclass = dataclasses.is_dataclass(found) and _is_within(name, _OUR_PACKAGES)
    return found if issubclass(found, nn.Module) or is_our_dataclass else None


def known_callable(name: str) -> Any:
    """Returns the function, or the class of a single layer, that a module may hold as a setting. Or None."""
    if name in _FUNCTIONS:
        return _import(name)
    return known_class(name) if _is_within(name, _LAYER_PACKAGES) else None


def class_name(cls: type) -> str | None:
    """Returns the name to store for a class, or None. A subclass that adds only a constructor counts as its base."""
    if known_class(dotted_name(cls)) is cls:
        return dotted_name(cls)
    if len(cls.__bases__) == 1 and vars(cls).keys() <= _CONSTRUCTOR_ONLY:
        return class_name(cls.__bases__[0])
    return None


def callable_name(value: object) -> str | None:
    """Returns the name under which `known_callable` finds this function or class, or None."""
    names = [dotted_name(value)] if isinstance(value, type) else _FUNCTIONS
    return next((name for name in names if known_callable(name) is value), None)


def dotted_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _is_within(name: str, packages: tuple[str, ...]) -> bool:
    is_dotted_name = re.fullmatch(r"\w+(\.\w+)+", name) is not None
    return is_dotted_name and any(name.startswith(f"{package}.") for package in packages)


def _import(name: str) -> Any:
    module_name, _, attribute = name.rpartition(".")
    try:
        return vars(importlib.import_module(module_name)).get(attribute)
    except ModuleNotFoundError as error:
        if error.name in ("timm", "torchvision"):
            raise ImportError(f"this model needs {error.name}. Run pip install {error.name}") from error
        return None
