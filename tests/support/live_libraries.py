"""Opens the live models of detectron2 and MMDetection beside roihead's torch.

The builds of those libraries on conda-forge are for older versions of torch. Their Python still runs on ours, so it is
enough to put links to their packages on PYTHONPATH. Their compiled ops then do not load, and this module stands in.
"""

import importlib
import importlib.machinery
import importlib.util
import sys
import types

import pytest
import torchvision

from . import recordings
from .library_cases import config_of, weights_of

_NEED_RECENT_DETECTRON2 = ("detectron2_dc5", "detectron2_swin", "detectron2_vitdet")


class _MissingOps(types.ModuleType):
    """A compiled extension that has every op, and fails if one is called."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def fail(*arguments, **keywords):
            raise NotImplementedError(f"{self.__name__}.{name} was not built for this torch")

        return fail


def _stand_in_unless_it_loads(extension):
    """Returns whether the extension is a stand-in."""
    try:
        importlib.import_module(extension)
    except ImportError:
        package, _, name = extension.rpartition(".")
        stand_in = _MissingOps(extension)
        stand_in.__spec__ = importlib.machinery.ModuleSpec(extension, loader=None)
        sys.modules[extension] = stand_in
        setattr(importlib.import_module(package), name, stand_in)
    return isinstance(sys.modules[extension], _MissingOps)


def _deform_conv(maps, offset, weight, stride, padding, dilation, *_):
    return torchvision.ops.deform_conv2d(maps, offset, weight, None, stride, padding, dilation)


def _modulated_deform_conv(maps, offset, mask, weight, bias, stride, padding, dilation, *_):
    return torchvision.ops.deform_conv2d(maps, offset, weight, bias, stride, padding, dilation, mask)


def _prepare_mmcv():
    """Of the compiled ops, a converted model calls only deformable convolution, which torchvision has too."""
    if _stand_in_unless_it_loads("mmcv._ext"):
        importlib.import_module("mmcv.ops")
        sys.modules["mmcv.ops.deform_conv"].deform_conv2d = _deform_conv
        sys.modules["mmcv.ops.saconv"].deform_conv2d = _deform_conv
        sys.modules["mmcv.ops.modulated_deform_conv"].modulated_deform_conv2d = _modulated_deform_conv


def _require(package):
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")


def open_live_model(name):
    """Returns the library's model with the recorded weights, and its config. Skips the test without the library."""
    if name.startswith("detectron2"):
        _require("detectron2")
        _stand_in_unless_it_loads("detectron2._C")
        is_recent = importlib.util.find_spec("detectron2.modeling.backbone.vit") is not None
        if name in _NEED_RECENT_DETECTRON2 and not is_recent:
            pytest.skip("needs a detectron2 from after the release 0.6")
        model, config, _ = recordings.open_detectron2(config_of(name))
    else:
        _require("mmdet")
        if "convnext" in name:
            _require("mmpretrain")
        _prepare_mmcv()
        model, config, _ = recordings.open_mmdetection(config_of(name))
    # The model computes its own indices and counters, and not every release stores them.
    computed = {key: value for key, value in model.state_dict().items() if key.endswith(("_index", "_tracked"))}
    model.load_state_dict(weights_of(name) | computed)
    return model, config
