"""Recovers the eager model of one that `torch.jit.script` compiled in this process."""

import copy
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.ops import box_iou

from ...head.copying import copy_module
from .modules import UndescribableError
from .trial import pattern_image

_DEFAULT_SIDE = 256  # of the test image, for a model that does not resize


def unscript(scripted: Any) -> nn.Module:
    """Returns an eager model of the original classes, with the script's present attributes and its very tensors."""
    concrete_type = scripted._concrete_type
    if concrete_type.py_class is None:
        raise UndescribableError("it was loaded from a TorchScript file, which keeps no Python classes")
    module: nn.Module = object.__new__(concrete_type.py_class)
    nn.Module.__init__(module)
    for name, value in scripted._parameters.items():
        is_parameter = isinstance(value, nn.Parameter)
        module._parameters[name] = value if is_parameter else nn.Parameter(value.detach(), value.requires_grad)
    module._buffers.update(scripted._buffers.items())
    module._modules.update((name, unscript(child)) for name, child in scripted._modules.items())
    module._forward_hooks.update(scripted._forward_hooks)
    module._forward_pre_hooks.update(scripted._forward_pre_hooks)

    attributes = vars(module)
    attributes.update(concrete_type.get_constants())
    for name in sorted(concrete_type.get_attributes().keys() - module._parameters.keys() - module._buffers.keys()):
        attributes[name] = scripted._c.getattr(name)
    attributes.update(
        {name: value for name, value in vars(scripted).items() if concrete_type.is_ignored_attribute(name)}
    )
    # A script has compiled its functions into its code.
    if isinstance(module, RegionProposalNetwork) and "ops.boxes.box_iou" in scripted.assign_targets_to_anchors.code:
        attributes["box_similarity"] = box_iou
    return module


def check_unscripted(eager: Any, scripted: nn.Module) -> None:
    """Raises unless the two give the same detections on a test image."""
    # The image needs no resizing, which torchvision rounds otherwise in a script.
    transform = eager.transform
    side = min(transform.min_size[-1], transform.max_size) or _DEFAULT_SIDE
    image = pattern_image((len(transform.image_mean), side, side))
    detections: list[list[dict[str, Tensor]]] = []
    with torch.no_grad(), torch.jit.optimized_execution(False), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*RCNN always returns")
        for model in (copy_module(eager), copy.deepcopy(scripted)):
            result = model.to("cpu", torch.float32).eval()([image])
            detections.append(result[1] if isinstance(result, tuple) else result)
    try:
        torch.testing.assert_close(detections[0], detections[1], rtol=1e-4, atol=1e-3, equal_nan=True)
    except AssertionError as error:
        raise UndescribableError(
            "its script detects otherwise than its classes do. Save the model that you gave to torch.jit.script"
        ) from error
