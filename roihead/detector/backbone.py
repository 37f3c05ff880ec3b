"""Puts a feature pyramid on a timm model, or on any module that gives feature maps."""

import functools
import importlib
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._files import require_file
from ..head.probe import dry_run
from ..ops.pyramid import guess_octave

_MIN_STRIDE = 4  # a standard FPN starts here, and finer maps would cost much time and memory


def timm_backbone(name: str, pretrained: bool, channels: int, file: str | None = None) -> nn.Module:
    """Creates a timm model that returns its feature maps.

    Args:
        name: timm's name for the model, with or without the prefix "timm:".
        pretrained: whether timm loads pretrained weights.
        channels: the number of channels in the images.
        file: a local file of the pretrained weights, which timm then does not download.
    """
    timm_name = name.removeprefix("timm:")
    create = functools.partial(from_timm("models", name).create_model, timm_name, features_only=True, in_chans=channels)
    logger = logging.getLogger("timm.models._builder")
    logger.addFilter(_is_not_about_the_classifier)
    try:
        model: nn.Module = _create_from_file(create, timm_name, file) if pretrained and file else create(pretrained)
    finally:
        logger.removeFilter(_is_not_about_the_classifier)
    return model


def _create_from_file(create: Callable[..., nn.Module], name: str, file: str) -> nn.Module:
    """Creates a backbone with a file's weights, and raises if they are those of another model."""
    overlay = {"file": str(require_file(file))}
    problem = f"{file} does not hold the weights of the backbone {name}. Name the model that they belong to"
    try:
        model = create(True, pretrained_cfg_overlay=overlay)
    except RuntimeError as error:
        if "state_dict" not in str(error):
            raise
        raise ValueError(problem) from error
    # For some families timm passes over missing keys. Those layers stay random, and so differ in a second copy.
    with torch.random.fork_rng(devices=[]):
        second = create(True, pretrained_cfg_overlay=overlay)
    pairs = zip(model.parameters(), second.parameters(), strict=True)
    is_loaded = [torch.equal(weight, second_weight) for weight, second_weight in pairs if weight.dim() > 1]
    if sum(is_loaded) < len(is_loaded) / 2:
        raise ValueError(problem)
    return model


def _is_not_about_the_classifier(record: logging.LogRecord) -> bool:
    """Filters out timm's warning that the weights hold a classifier, which a backbone has no use for."""
    message = record.getMessage()
    return not (message.startswith("Unexpected keys") and "classifier.weight" in message)


def from_timm(module: str, backbone: str) -> Any:
    """Imports a module of timm. Without timm, the error names the `backbone` that needs it."""
    try:
        importlib.import_module("timm")
    except ImportError as error:
        raise ImportError(f"the backbone {backbone!r} needs timm: pip install 'roihead[timm]'") from error
    return importlib.import_module(f"timm.{module}")


class Pyramid(nn.Module):
    """An FPN on a body's maps, with the state-dict keys of torchvision's. The FPN adds one coarser map, for the RPN.

    If several maps have the same stride, the pyramid uses the last. It leaves out maps with a stride below 4, unless
    the body has no other maps.

    Args:
        body: from [B, C, H, W] images to a map, or to a list, a tuple or a dict of them.
        shape: the C, H and W of an image that the body accepts. A dry run on such an image finds the maps' strides.
        neck: makes the FPN from the channels of those maps.

    Attributes:
        strides: the stride of each map that the pyramid uses, finest first.
        levels: the index of each of those maps in the body's output.
        channels_last: whether the body's maps are [B, H, W, C], as those of timm's Swin are.
    """

    def __init__(self, body: nn.Module, shape: tuple[int, int, int], neck: Callable[[list[int]], nn.Module]) -> None:
        super().__init__()
        self.body = body
        self.channels_last = getattr(body, "output_fmt", None) == "NHWC"
        maps = _as_list(dry_run(body, torch.zeros(1, *shape, dtype=torch.float32, device="cpu")))
        if not maps or not all(isinstance(level, Tensor) and level.dim() == 4 for level in maps):
            shapes = [list(getattr(level, "shape", ())) for level in maps]
            raise ValueError(f"the backbone must give [B, C, H, W] maps, but gives {shapes}. Leave out its classifier")
        if self.channels_last:
            maps = [level.permute(0, 3, 1, 2) for level in maps]
        # `guess_octave` gives the base-2 logarithm of a map's stride. A later map replaces an earlier one of its
        # stride.
        index_by_stride = {2.0 ** guess_octave(level.size(2), shape[1]): index for index, level in enumerate(maps)}
        coarse_strides = [stride for stride in index_by_stride if stride >= _MIN_STRIDE]
        self.strides = sorted(coarse_strides or index_by_stride)
        self.levels = tuple(index_by_stride[stride] for stride in self.strides)
        self.fpn = neck([maps[level].size(1) for level in self.levels])

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        output = self.body(images)
        # This repeats `_as_list`, since a scripted function takes only one type of argument.
        if isinstance(output, Tensor):
            maps = [output]
        elif isinstance(output, (list, tuple)):
            maps = list(output)
        else:
            maps = list(output.values())
        fpn_inputs: dict[str, Tensor] = {}
        for index, level in enumerate(self.levels):
            fpn_inputs[str(index)] = maps[level].permute(0, 3, 1, 2) if self.channels_last else maps[level]
        pyramid: dict[str, Tensor] = self.fpn(fpn_inputs)
        return pyramid


def _as_list(output: Any) -> list[Any]:
    if isinstance(output, Tensor):
        return [output]
    if isinstance(output, dict):
        return list(output.values())
    return list(output)
