"""Finds the state-dict keys under which another library stores the tensors of a built detector."""

import re
from collections.abc import Sequence

from torch import nn

from ..detector import Detector
from ..head.layers import ConvBlock
from .description import Rename


def library_keys(detector: Detector, renames: Sequence[Rename]) -> dict[str, str]:
    """Returns a dict from each state-dict key of the detector to the library's key for that tensor.

    Each key is normalised, and then goes through `renames` in order. Normalising does three things. A layer that the
    model holds twice goes by its first path. The layers of a `ConvBlock` are called `conv` and `bn` in place of their
    indices. A GroupNorm is called `gn` in place of `bn`.
    """
    paths = {module: path for path, module in detector.named_modules()}
    for module in detector.modules():
        if isinstance(module, ConvBlock):
            for layer in module:
                name = "conv" if isinstance(layer, nn.Conv2d) else "bn"
                paths[layer] = f"{paths[module]}.{name}"

    keys = {}
    for key in detector.state_dict():
        layer_path, _, tensor_name = key.rpartition(".")
        layer = detector.get_submodule(layer_path)
        # A C4 model's heads have two children, "shared" and "own". The libraries have no level for "own".
        path = paths[layer].replace("_head.own", "_head")
        if isinstance(layer, nn.GroupNorm):
            path = re.sub(r"\bbn(\d*)$", r"gn\1", path)
        keys[key] = apply_renames(f"{path}.{tensor_name}", renames)
    return keys


def apply_renames(key: str, renames: Sequence[Rename]) -> str:
    """Returns the key after each of the renames in turn."""
    for pattern, replacement in renames:
        key = re.sub(pattern, replacement, key)
    return key
